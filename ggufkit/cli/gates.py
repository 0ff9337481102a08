"""The options that `verify` and `validate` share, and how they present a report."""

import functools
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ggufkit.cli import options
from ggufkit.cli.output import say, say_json

if TYPE_CHECKING:
    from ggufkit.check.findings import Report


def gate(command: options.Command) -> options.Command:
    """`command` gets a `policy`, and returns a report."""

    @click.option(
        "--fail-on", type=click.Choice(["error", "warning", "note"]), default="error",
        help="The least severity that fails.", show_default=True,
    )  # fmt: skip
    @click.option("--ignore", multiple=True, metavar="ID", help="Pass over a finding. Repeatable.")
    @click.option("--junit", type=options.PATH, metavar="FILE", help="Also write JUnit XML.")
    @options.as_json
    @functools.wraps(command)
    def gated(
        fail_on: str, ignore: tuple[str, ...], junit: Path | None, as_json: bool, **rest: Any
    ) -> None:
        from ggufkit.check.findings import Policy
        from ggufkit.check.junit import check_destination, write_junit

        if junit:
            check_destination(junit)
        report = command(policy=Policy(fail_on, ignore), **rest)
        if junit:
            write_junit(report, junit)
        say_json(report.to_json()) if as_json else _say_report(report)
        sys.exit(0 if report.passed else 1)

    return gated


def _say_report(report: "Report") -> None:
    for verdict in report.verdicts:
        say(f"{verdict.model}: {'passed' if verdict.passed else 'FAILED'}")
        for check in verdict.checks:
            say(f"  {check.name:<9}  {check.status:<7}  {check.summary}")
            for finding in check.findings:
                say(f"    {finding.severity} [{finding.id}] {finding.message}")
        if report.command == "validate" and verdict.files:
            say("  Upload all of these:")
            for name in verdict.files:
                say(f"    {name}")
