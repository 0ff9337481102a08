"""`verify`: proving outputs against their original."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from ggufkit.check.data import DataComparison
from ggufkit.check.findings import Finding, Policy, Report, Verdict, finding_of
from ggufkit.check.structure import compare_structure
from ggufkit.container.model import Model
from ggufkit.errors import ModelError
from ggufkit.job import Job
from ggufkit.ngram.paged import files_of
from ggufkit.rewrite.locate import ModelPath, find_model
from ggufkit.rewrite.manifest import manifest_of


def verify(original: ModelPath, outputs: Sequence[ModelPath], *, job: Job = Job()) -> Report:
    """A defect in an output is a finding; an unusable original is an error."""
    model = find_model(original)
    files_of(model)
    return Report("verify", [_verdict(model, Path(path), job) for path in outputs], str(model.path))


def _guarded(findings: Iterable[Finding]) -> Iterator[Finding]:
    try:
        yield from findings
    except (ModelError, OSError) as error:
        yield finding_of(error)


def _verdict(original: Model, path: Path, job: Job) -> Verdict:
    policy = Policy()
    try:
        output = find_model(path)
        manifest, files = manifest_of(output), list(map(str, files_of(output)))
    except (ModelError, OSError) as error:
        return Verdict(str(path), [policy.check("structure", "unreadable", [finding_of(error)])])
    summary = f"{len(output.metadata)} keys and {len(output.tensors)} tensors"
    structure = policy.check(
        "structure", summary, _guarded(compare_structure(original, output, manifest))
    )
    comparison = DataComparison(original, output, manifest, job)
    found = list(_guarded(comparison.findings()))
    return Verdict(
        str(output.path), [structure, policy.check("data", comparison.summary, found)], files
    )
