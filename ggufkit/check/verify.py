"""`verify`: proving outputs against their original, in three levels."""

import logging
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ggufkit.check import behaviour
from ggufkit.check.changes import Changes, changes_between
from ggufkit.check.data import DataComparison
from ggufkit.check.findings import (
    Check,
    Finding,
    Policy,
    Report,
    Verdict,
    finding_of,
    guarded,
    unreadable,
)
from ggufkit.check.structure import compare_structure
from ggufkit.container.fused import unfused
from ggufkit.container.model import Model
from ggufkit.container.roles import TABLE, is_table_only
from ggufkit.errors import ModelError, UsageError, unused
from ggufkit.given import several
from ggufkit.job import Job
from ggufkit.ngram.paged import files_of
from ggufkit.runner.model import Runner
from ggufkit.store.locate import ModelPath, existing, find_model
from ggufkit.store.manifest import Manifest, manifest_of
from ggufkit.text.corpus import SAMPLE_TEXT, Corpus

LEVELS = ("structure", "data", "behaviour")
_TABLE_SHARE = 1 / 8  # a table matters far less than other weights of the same precision
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Output:
    model: Model
    manifest: Manifest | None
    changes: Changes
    files: list[str]


def verify(
    original: ModelPath,
    outputs: ModelPath | Sequence[ModelPath],
    *,
    text: ModelPath | None = None,
    max_kld: float | None = None,
    skip: str | Collection[str] = (),
    tokens: int = 2048,
    context: int = 512,
    field: str | None = None,
    tokenizer: ModelPath | None = None,
    policy: Policy = Policy(),
    job: Job = Job(),
) -> Report:
    """A defect in an output is a finding; an unusable original or text is an error."""
    skip = several(skip)
    if not set(skip) < set(LEVELS):
        raise UsageError(f"--skip takes some of {', '.join(LEVELS)}, but not all")
    if field and not text:
        raise unused("--field", "--text")
    if "behaviour" in skip and (text or tokenizer or max_kld is not None):
        log.warning("--text, --tokenizer and --max-kld serve only the level that is skipped")
    model, paths = find_model(original), list(map(existing, several(outputs)))
    files_of(model)
    corpus = Corpus((Path(text or SAMPLE_TEXT),), field, Path(tokenizer) if tokenizer else None)
    opened = [_open(model, path) for path in paths]
    sound = [each for each in opened if isinstance(each, _Output)]
    # First, because it refuses a bad text at once, and the data level may take minutes.
    runs: Iterator[Check] = iter(())
    if "behaviour" not in skip:
        runs = iter(_behaviour(model, sound, corpus, (tokens, context), max_kld, policy, job))

    def check(level: str, output: _Output) -> Check:
        if level in skip:
            return Check(level, "skipped", "not checked, as asked")
        if level == "behaviour":
            return next(runs)
        return (_structure if level == "structure" else _data)(model, output, policy, job)

    verdicts = []
    for path, output in zip(paths, opened, strict=True):
        if isinstance(output, Finding):
            verdicts.append(unreadable(path, output))
        else:
            checks = [check(level, output) for level in LEVELS]
            verdicts.append(Verdict(str(output.model.path), checks, output.files))
    return Report("verify", verdicts, str(model.path))


def default_max_kld(output: Model, changes: Changes) -> float:
    """Three times as much for each bit fewer, averaged over the weights that changed."""

    def allowance(bits: float) -> float:
        return 1.2 * math.pow(3, 3.5 - bits)

    tensors = unfused(output)
    weights = {name: math.prod(tensors[name].shape) for name in changes.bits if name != TABLE}
    limit = 0.01 + _TABLE_SHARE * allowance(changes.bits.get(TABLE, math.inf))
    if total := sum(weights.values()):
        limit += sum(allowance(changes.bits[name]) * n for name, n in weights.items()) / total
    return limit


def _open(original: Model, path: Path) -> _Output | Finding:
    try:
        model = find_model(path)
        files = list(map(str, files_of(model)))
        manifest = manifest_of(model)
        return _Output(model, manifest, changes_between(original, model, manifest), files)
    except (ModelError, OSError) as error:
        return finding_of(error)


def _structure(original: Model, output: _Output, policy: Policy, job: Job) -> Check:
    model, kind = output.model, "exact" if output.changes.exact else "lossy"
    summary = f"{len(model.metadata)} keys and {len(model.tensors)} tensors; the change is {kind}"
    found = guarded(compare_structure(original, model, output.changes))
    return policy.check("structure", summary, found, exact=output.changes.exact)


def _data(original: Model, output: _Output, policy: Policy, job: Job) -> Check:
    comparison = DataComparison(original, output.model, output.changes, output.manifest, job)
    found = list(guarded(comparison.findings()))
    return policy.check(
        "data", comparison.summary, found, errors=comparison.errors, worst_block=comparison.worst
    )


def _behaviour(
    original: Model,
    outputs: list[_Output],
    corpus: Corpus,
    size: tuple[int, int],
    max_kld: float | None,
    policy: Policy,
    job: Job,
) -> list[Check]:
    if not outputs:
        return []
    try:
        runner = Runner(original)
        chunks = behaviour.chunks_of(original, corpus, *size)
        comparisons = [_comparison(runner, each.model) for each in outputs]
        behaviour.compare(runner, comparisons, chunks, job)
    except (UsageError, ModelError) as error:  # the original cannot be run
        return [_unchecked(each, str(error), policy) for each in outputs]
    return [_judged(*pair, max_kld, policy) for pair in zip(outputs, comparisons, strict=True)]


def _comparison(original: Runner, output: Model) -> behaviour.Comparison:
    try:
        if is_table_only(output):
            return behaviour.Comparison(Runner(original.model, table_from=output))
        return behaviour.Comparison(Runner(output))
    except (UsageError, ModelError) as error:
        return behaviour.Comparison(original, failure=error)


def _unchecked(output: _Output, reason: str, policy: Policy) -> Check:
    summary = f"not checked: {reason}"
    if output.changes.exact:
        return Check("behaviour", "skipped", summary)
    message = "a lossy output's behaviour was not checked. To accept that, add --skip behaviour"
    return policy.check("behaviour", summary, [Finding("behaviour.unchecked", message)])


def _judged(
    output: _Output, run: behaviour.Comparison, max_kld: float | None, policy: Policy
) -> Check:
    if run.failure:
        return policy.check(
            "behaviour", "it cannot be run", [Finding("behaviour.run", str(run.failure))]
        )
    m, found = run.measures(), []
    layer = m["first_diverging_layer"]
    where = "at the output" if layer is None else f"from layer {layer}"
    summary = (
        f"KLD mean {m['mean_kld']:.4f}, p99 {m['p99_kld']:.4f}; top-1 {m['top1_agreement']:.1%}; "
        f"perplexity x{m['perplexity_ratio']:.4f}; diverges {where}; {m['tokens']:,} tokens"
    )
    limit = None
    if run.identical:
        summary = f"identical logits on {m['tokens']:,} tokens; perplexity {m['perplexity']:.2f}"
    elif output.changes.exact:
        found.append(
            Finding("behaviour.differs", f"an exact output computes other values, {where}")
        )
    else:
        limit = default_max_kld(output.model, output.changes) if max_kld is None else max_kld
        if not m["mean_kld"] <= limit:
            message = f"the mean KL divergence {m['mean_kld']:.4f} is over --max-kld {limit:.4g}"
            found.append(Finding("behaviour.kld", message))
    return policy.check("behaviour", summary, found, **m, max_kld=limit)
