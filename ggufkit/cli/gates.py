"""How `verify` and `validate` present a report."""

import sys
from typing import TYPE_CHECKING

from ggufkit.cli.output import say, say_json

if TYPE_CHECKING:
    from ggufkit.check.findings import Report


def conclude(report: "Report", as_json: bool) -> None:
    if as_json:
        say_json(report.to_json())
    for verdict in () if as_json else report.verdicts:
        say(f"{verdict.model}: {'passed' if verdict.passed else 'FAILED'}")
        for check in verdict.checks:
            say(f"  {check.name:<9}  {check.status:<7}  {check.summary}")
            for finding in check.findings:
                say(f"    {finding.severity} [{finding.id}] {finding.message}")
    sys.exit(0 if report.passed else 1)
