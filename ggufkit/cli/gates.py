"""The options that `verify` and `validate` share, and how they present a report."""

import functools
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ggufkit.cli import options
from ggufkit.cli.output import say, say_json

if TYPE_CHECKING:
    from ggufkit.check.findings import Verdict

engine = click.option(
    "--engine", type=options.PATH, metavar="DIR",
    help="The folder of your own llama.cpp's programs, to judge any architecture.",
)  # fmt: skip


def gate(command: options.Command) -> options.Command:
    """`command` gets a `policy` and an `on_verdict` that prints, and returns a report."""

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
        if as_json and rest.get("markdown"):
            raise click.UsageError("--json and --markdown both fill the output. Give one.")
        printing = None if as_json else functools.partial(_say, aside=rest.get("markdown", False))
        report = command(policy=Policy(fail_on, ignore), on_verdict=printing, **rest)
        if junit:
            write_junit(report, junit)
        if as_json:
            say_json(report.to_json())
        sys.exit(0 if report.passed else 1)

    return gated


def _say(verdict: "Verdict", aside: bool) -> None:
    say(f"{verdict.model}: {'passed' if verdict.passed else 'FAILED'}", aside)
    for check in verdict.checks:
        say(f"  {check.name:<9}  {check.status:<7}  {check.summary}", aside)
        for finding in check.findings:
            say(f"    {finding.severity} [{finding.id}] {finding.message}", aside)
    if verdict.passed and verdict.kind:  # only `validate` has judged it as a release
        say("  Upload all of these:")
        for name in verdict.files:
            say(f"    {name}")
