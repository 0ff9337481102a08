"""A report as JUnit XML: a suite for each model, and a case for each check."""

from pathlib import Path
from xml.etree import ElementTree

from ggufkit.check.findings import Report
from ggufkit.container.atomic import check_targets, write_file
from ggufkit.errors import OutputError
from ggufkit.units import printable


def junit_xml(report: Report) -> bytes:
    root = ElementTree.Element("testsuites", name=f"ggufkit {report.command}")
    for verdict in report.shareable().verdicts:
        statuses, model = [check.status for check in verdict.checks], printable(verdict.model)
        counts = {
            "tests": len(statuses),
            "failures": statuses.count("failed"),
            "skipped": statuses.count("skipped"),
        }
        suite = ElementTree.SubElement(
            root, "testsuite", {k: str(n) for k, n in counts.items()}, name=model
        )
        for check in verdict.checks:
            case = ElementTree.SubElement(suite, "testcase", classname=model, name=check.name)
            lines = [printable(f"{f.severity} [{f.id}] {f.message}") for f in check.findings]
            if tag := {"failed": "failure", "skipped": "skipped"}.get(check.status):
                message = lines[0] if lines else printable(check.summary)
                ElementTree.SubElement(case, tag, message=message).text = "\n".join(lines)
            ElementTree.SubElement(case, "system-out").text = "\n".join(
                [printable(check.summary), *lines]
            )
    ElementTree.indent(root)
    document: bytes = ElementTree.tostring(root, "utf-8", xml_declaration=True)
    return document


def check_destination(path: Path) -> None:
    """A report replaces an earlier report, as CI expects, but nothing else."""
    check_targets([path], (), force=True)
    if path.exists() and path.stat().st_size:
        with open(path, "rb") as file:
            if b"<testsuite" not in file.read(256):
                raise OutputError(
                    f"{path} exists, and is no JUnit report. Give --junit another name"
                )


def write_junit(report: Report, path: Path) -> None:
    write_file(path, [junit_xml(report)], (), force=True)
