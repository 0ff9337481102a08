"""`verify`: proving outputs against their original, in three levels."""

import contextlib
import logging
import math
import os
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ggufkit.check.behaviour import Behaviour
from ggufkit.check.changes import Changes, changes_between
from ggufkit.check.data import DataComparison
from ggufkit.check.engine import Engine
from ggufkit.check.findings import Check, Policy, Report, Verdict, finding_of, guarded, unreadable
from ggufkit.check.passage import Passage
from ggufkit.check.structure import compare_structure, shapes_of
from ggufkit.container.files import InputFiles, closing_files
from ggufkit.container.model import Model
from ggufkit.errors import Finding, ModelError, UsageError, unused
from ggufkit.job import Job
from ggufkit.store.locate import ModelPath, existing, find_model
from ggufkit.store.manifest import Manifest, manifest_of
from ggufkit.table.paged import files_of
from ggufkit.text.corpus import SAMPLE_TEXT, Corpus
from ggufkit.units import several

LEVELS = ("structure", "data", "behaviour")
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Output:
    model: Model
    manifest: Manifest | None
    changes: Changes
    files: list[str]
    size: dict[str, float]


@closing_files()
def verify(
    original: ModelPath,
    outputs: ModelPath | Sequence[ModelPath],
    *,
    text: ModelPath | None = None,
    public_corpus: bool = False,
    max_kld: float | None = None,
    skip: str | Collection[str] = (),
    tokens: int = 2048,
    context: int = 512,
    field: str | None = None,
    encoding: str | None = None,
    tokenizer: ModelPath | None = None,
    policy: Policy = Policy(),
    job: Job = Job(),
    engine: ModelPath | None = None,
    on_verdict: Callable[[Verdict], object] | None = None,
) -> Report:
    """A defect in an output is a finding; an unusable original or text is an error.

    `engine` is a folder of llama.cpp's programs. `on_verdict` gets each verdict as it comes.
    The report names `text` only with `public_corpus`."""
    skip = several(skip)
    if not set(skip) < set(LEVELS):
        raise UsageError(f"--skip takes some of {', '.join(LEVELS)}, but not all")
    about_text = {"--field": field, "--encoding": encoding, "--public-corpus": public_corpus}
    for option, given in about_text.items():
        if given and not text:
            raise unused(option, "--text")
    if "behaviour" in skip and (engine or max_kld is not None):
        log.warning("--engine and --max-kld serve only the level that is skipped")
    if {"behaviour", "data"} <= set(skip) and (text or tokenizer):
        log.warning("--text and --tokenizer serve only the levels that are skipped")
    model, paths = find_model(original), list(map(existing, several(outputs)))
    files_of(model)
    corpus = Corpus(
        (Path(text or SAMPLE_TEXT),), field, Path(tokenizer) if tokenizer else None, encoding
    )
    passage = Passage(model, corpus, tokens, context, public_corpus, job)
    verdicts, originals, behaviour = [], InputFiles(), None
    with contextlib.ExitStack() as stack:
        if "behaviour" not in skip:
            judge = Engine(engine, job) if engine else None
            behaviour = Behaviour(model, passage, judge, max_kld, policy, job)
            stack.callback(behaviour.close)
        for path in paths:
            output = _open(model, path)
            if isinstance(output, Finding):
                verdicts.append(unreadable(path, output))
            else:
                data = DataComparison(
                    model, output.model, output.changes, output.manifest, job, originals
                )
                verdicts.append(_verdict(passage, output, data, behaviour, skip, policy))
            if on_verdict:
                on_verdict(verdicts[-1])
    return Report("verify", verdicts, str(model.path))


def _open(original: Model, path: Path) -> _Output | Finding:
    try:
        model = find_model(path)
        files, manifest = list(map(str, files_of(model))), manifest_of(model)
        weights = sum(map(math.prod, shapes_of(model).values()))
        size = sum(map(os.path.getsize, files))
        sizes = {"bytes": size, "bits_per_weight": 8 * size / max(weights, 1)}
        return _Output(model, manifest, changes_between(original, model, manifest), files, sizes)
    except (ModelError, OSError) as error:
        return finding_of(error)


def _verdict(
    passage: Passage,
    output: _Output,
    data: DataComparison,
    behaviour: Behaviour | None,
    skip: Collection[str],
    policy: Policy,
) -> Verdict:
    checks = {level: Check(level, "skipped", "not checked, as asked") for level in LEVELS}
    if "structure" not in skip:
        checks["structure"] = _structure(passage.original, output, policy)
    structure = checks["structure"]
    checks["structure"] = replace(structure, measures=structure.measures | output.size)
    if "data" not in skip:
        found = [*guarded(data.findings()), *data.doubts(passage)]
        measures = {"errors": data.errors, "worst_block": data.worst, "shares": data.shares}
        checks["data"] = policy.check("data", data.summary, found, **measures)
    if behaviour:
        checks["behaviour"] = behaviour.check(output.model, output.changes)
    return Verdict(str(output.model.path), list(checks.values()), output.files)


def _structure(original: Model, output: _Output, policy: Policy) -> Check:
    model, kind = output.model, "exact" if output.changes.exact else "lossy"
    summary = f"{len(model.metadata)} keys and {len(model.tensors)} tensors; the change is {kind}"
    found = guarded(compare_structure(original, model, output.changes))
    return policy.check("structure", summary, found, exact=output.changes.exact)
