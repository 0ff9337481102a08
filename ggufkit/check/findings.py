"""What the gates report. docs/gates.md lists the ids and the JSON form."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from ggufkit.container.atomic import check_targets, write_file
from ggufkit.errors import Finding, InputError, ModelError, OutputError
from ggufkit.paths import folders_of, without_folders
from ggufkit.units import printable, require_choice, several
from ggufkit.version import __version__

FORMAT, VERSION = "ggufkit-check", 1
SEVERITIES = ("note", "warning", "error")
PRIVATE_TEXT = "a private text"  # A report gives this in place of the name of its text.
MAX_ALIKE = 20  # findings with one id, after which the rest are only counted


def finding_of(error: ModelError | InputError | OSError) -> Finding:
    if isinstance(error, InputError):
        return Finding("profile.damaged", str(error))
    if isinstance(error, ModelError):
        return Finding(error.rule, str(error))
    return Finding("file.unreadable", f"{error.filename} cannot be read: {error.strerror}")


def guarded(findings: Iterable[Finding]) -> Iterator[Finding]:
    """What stops a check from reading an artifact is one more finding."""
    try:
        yield from findings
    except (ModelError, InputError, OSError) as error:
        yield finding_of(error)


@dataclass(frozen=True)
class Check:
    name: str
    status: str  # passed, failed or skipped
    summary: str
    findings: list[Finding] = field(default_factory=list)
    measures: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Policy:
    """Which findings count, and which of them fail a gate."""

    fail_on: str = "error"
    ignore: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        require_choice("fail_on", self.fail_on, SEVERITIES)
        object.__setattr__(self, "ignore", several(self.ignore))

    def check(self, name: str, summary: str, found: Iterable[Finding], **measures: Any) -> Check:
        by_id: dict[str, list[Finding]] = {}
        for finding in dict.fromkeys(found):
            if finding.id not in self.ignore:
                by_id.setdefault(finding.id, []).append(finding)
        findings = []
        for rule, alike in by_id.items():
            limit = (
                len(alike) if rule.startswith("target.") else MAX_ALIKE
            )  # that list is the point
            findings += alike[:limit]
            if more := alike[limit:]:
                findings.append(Finding(rule, f"and {len(more)} more like it", more[0].severity))
        failed = any(f.severity in SEVERITIES[SEVERITIES.index(self.fail_on) :] for f in findings)
        return Check(name, "failed" if failed else "passed", summary, findings, measures)


@dataclass(frozen=True)
class Verdict:
    model: str
    checks: list[Check]
    files: list[str] = field(default_factory=list)  # all that a release must include, if it may
    kind: str | None = None  # of file: one of `container.kinds.KINDS`, if it was looked at

    @property
    def passed(self) -> bool:
        return all(check.status != "failed" for check in self.checks)

    @property
    def findings(self) -> list[Finding]:
        return [finding for check in self.checks for finding in check.findings]


def unreadable(path: object, finding: Finding) -> Verdict:
    return Verdict(str(path), [Check("structure", "failed", "unreadable", [finding])])


@dataclass(frozen=True)
class Report:
    command: str
    verdicts: list[Verdict]
    original: str | None = None
    folders: Sequence[Path] | None = None  # To leave out of its JSON; by default, the models' own.

    @property
    def passed(self) -> bool:
        return all(verdict.passed for verdict in self.verdicts)

    def shareable(self) -> "Report":
        """Return a copy that holds no local path, for documents that may be published."""
        folders = self.folders
        if folders is None:
            folders = folders_of([verdict.model for verdict in self.verdicts])
        if self.original:
            folders = [*folders, Path(self.original).parent]
        verdicts = without_folders(list(map(asdict, self.verdicts)), folders)
        return Report(
            self.command,
            [_verdict_from(**verdict) for verdict in verdicts],
            self.original and Path(self.original).name,
        )

    def to_json(self) -> dict[str, Any]:
        report = self.shareable()
        return {
            "format": FORMAT,
            "version": VERSION,
            "tool": __version__,
            "command": self.command,
            "passed": self.passed,
            "original": report.original,
            "models": [{"passed": each.passed, **asdict(each)} for each in report.verdicts],
        }


def _verdict_from(checks: list[dict[str, Any]], **fields: Any) -> Verdict:
    for check in checks:
        check["findings"] = [Finding(**finding) for finding in check["findings"]]
    return Verdict(checks=[Check(**check) for check in checks], **fields)


# A report as JUnit XML: a suite for each model, and a case for each check.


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
                    f"{path} exists, and is no JUnit report", "Give --junit another name"
                )


def write_junit(report: Report, path: Path) -> None:
    write_file(path, [junit_xml(report)], (), force=True)
