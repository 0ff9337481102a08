"""The reports of `verify` and `validate`, and their JSON and JUnit XML forms.

A `Report` has a `Verdict` for each model, a verdict has a `Check` for each group of tests, and a
check lists the defects that it found as `Finding`s. docs/gates.md lists the finding ids.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import msgspec

from ggufkit.container.atomic import check_targets, write_file
from ggufkit.errors import Finding, InputError, ModelError, OutputError
from ggufkit.paths import folders_to_strip, without_folders
from ggufkit.units import as_tuple, printable, require_choice
from ggufkit.version import __version__

FORMAT, VERSION = "ggufkit-check", 1
SEVERITIES = ("note", "warning", "error")
PRIVATE_TEXT = "a private text"  # Replaces the name of a --text file that is not declared public.
MAX_ALIKE = 20  # Further findings with the same id are only counted.


def finding_of(error: ModelError | InputError | OSError) -> Finding:
    if isinstance(error, InputError):
        return Finding("profile.damaged", str(error))
    if isinstance(error, ModelError):
        return Finding(error.rule, str(error))
    return Finding("file.unreadable", f"{error.filename} cannot be read: {error.strerror}")


def guarded(findings: Iterable[Finding]) -> Iterator[Finding]:
    """Yield the findings, and turn an exception about a damaged file into a final finding."""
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
    """Decides which findings fail a check: those of severity `fail_on` or higher, unless their id
    is in `ignore`."""

    fail_on: str = "error"
    ignore: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        require_choice("fail_on", self.fail_on, SEVERITIES)
        object.__setattr__(self, "ignore", as_tuple(self.ignore))

    def check(self, name: str, summary: str, found: Iterable[Finding], **measures: Any) -> Check:
        """Build a passed or failed `Check`, with the findings deduplicated and grouped by id."""
        by_id: dict[str, list[Finding]] = {}
        for finding in dict.fromkeys(found):
            if finding.id not in self.ignore:
                by_id.setdefault(finding.id, []).append(finding)
        findings = []
        for rule, alike in by_id.items():
            # --target exists to list everything that an engine cannot load, so it is not cut short.
            limit = len(alike) if rule.startswith("target.") else MAX_ALIKE
            findings += alike[:limit]
            if more := alike[limit:]:
                findings.append(Finding(rule, f"and {len(more)} more like it", more[0].severity))
        failed = any(f.severity in SEVERITIES[SEVERITIES.index(self.fail_on) :] for f in findings)
        return Check(name, "failed" if failed else "passed", summary, findings, measures)

    def partial_check(self, name: str, summary: str, found: Iterable[Finding]) -> Check:
        """Build a `Check` that could not run in full, and so is marked skipped unless it failed."""
        check = self.check(name, summary, found)
        return check if check.status == "failed" else replace(check, status="skipped")


@dataclass(frozen=True)
class Verdict:
    model: str
    checks: list[Check]
    files: list[str] = field(default_factory=list)  # To upload. Empty if they leak private data.
    kind: str | None = None  # The kind of file, such as model or adapter. Only `validate` sets it.

    @property
    def passed(self) -> bool:
        return all(check.status != "failed" for check in self.checks)

    @property
    def findings(self) -> list[Finding]:
        return [finding for check in self.checks for finding in check.findings]


def unreadable(path: Path, error: ModelError | OSError) -> Verdict:
    """Return the verdict on a model that cannot be opened. It fails under every policy."""
    return Verdict(str(path), [Check("structure", "failed", "unreadable", [finding_of(error)])])


@dataclass(frozen=True)
class Report:
    command: str
    verdicts: list[Verdict]
    original: str | None = None
    # The local folders that `shareable` strips from paths. By default, those of the models.
    folders: Sequence[Path] | None = None

    @property
    def passed(self) -> bool:
        return all(verdict.passed for verdict in self.verdicts)

    def shareable(self) -> "Report":
        """Return a copy with local folders stripped from all paths, so that it can be published."""
        folders = self.folders
        if folders is None:
            folders = folders_to_strip([verdict.model for verdict in self.verdicts])
        if self.original:
            folders = [*folders, Path(self.original).parent]
        verdicts = without_folders(list(map(asdict, self.verdicts)), folders)
        original = self.original and Path(self.original).name
        return Report(self.command, msgspec.convert(verdicts, list[Verdict]), original)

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


def check_junit_path(path: Path) -> None:
    """Refuse to overwrite any file but an empty one or a JUnit report, as an earlier run leaves."""
    check_targets([path], (), force=True)
    if path.exists() and path.stat().st_size:
        with open(path, "rb") as file:
            start = file.read(256)
        if b"<testsuite" not in start:
            raise OutputError(f"{path} exists, and is no JUnit report", "Give --junit another name")


def write_junit(report: Report, path: Path) -> None:
    """Write a report as JUnit XML, with a suite for each model and a case for each check."""
    root = ElementTree.Element("testsuites", name=f"ggufkit {report.command}")
    for verdict in report.shareable().verdicts:
        statuses, model = [check.status for check in verdict.checks], printable(verdict.model)
        suite = ElementTree.SubElement(root, "testsuite", tests=str(len(statuses)))
        suite.set("failures", str(statuses.count("failed")))
        suite.set("skipped", str(statuses.count("skipped")))
        suite.set("name", model)
        for check in verdict.checks:
            case = ElementTree.SubElement(suite, "testcase", classname=model, name=check.name)
            summary = printable(check.summary)
            lines = [printable(f"{f.severity} [{f.id}] {f.message}") for f in check.findings]
            if tag := {"failed": "failure", "skipped": "skipped"}.get(check.status):
                message = lines[0] if lines else summary
                ElementTree.SubElement(case, tag, message=message).text = "\n".join(lines)
            ElementTree.SubElement(case, "system-out").text = "\n".join([summary, *lines])
    ElementTree.indent(root)
    write_file(path, [ElementTree.tostring(root, "utf-8", xml_declaration=True)], (), force=True)
