"""The behaviour level of `verify` runs the original and each output on the same text.

The reference runner does that if it can, and otherwise the user's llama-perplexity. The runner cuts
and scores the text as that program does, so their figures are comparable: in chunks of one context,
of which the second half counts.
"""

import logging
import pickle
import tempfile
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from blake3 import blake3

from ggufkit.check.findings import PRIVATE_TEXT, Check, Policy
from ggufkit.check.rounding import usual_error
from ggufkit.container.atomic import require_room
from ggufkit.container.model import Model
from ggufkit.container.tensors import is_table_only, parts_of
from ggufkit.container.types import TensorType
from ggufkit.decoding import is_text, open_text
from ggufkit.errors import Finding, InputError, ModelError, UsageError
from ggufkit.job import Job, ordered_map, progress
from ggufkit.kernels import Array
from ggufkit.llamacpp.kinds import KINDS, kind_of
from ggufkit.llamacpp.tensors import needs_float
from ggufkit.llamacpp.tools import KLD_RESOLUTION, Perplexity, ToolFolder
from ggufkit.quant.codec import Floats
from ggufkit.quant.formats import Preserves, row_of
from ggufkit.quant.prior import sensitivities
from ggufkit.runner.model import Runner
from ggufkit.table.model import is_paged
from ggufkit.text import records
from ggufkit.text.corpus import SAMPLE_TEXT, STDIN, Corpus, as_prompts, first_tokens
from ggufkit.text.tokenizer import Tokenizer
from ggufkit.units import MIB

HIGHEST_MAX_KLD = 1.0  # Beyond this, the perplexity is about three times the original's.
_LEAST_MAX_KLD = 0.01  # The least error can tip a router, and an engine rounds its inputs too.
# The margin is for models and texts that are more sensitive than usual. Large models lose less than
# is predicted, so a publisher should set a tighter limit.
_KLD_MARGIN = 3.0
_TOTAL_SENSITIVITY = 30.0  # This is a Llama's. More kinds of matrix share it, and do not add to it.
# A codebook has no zero, so it inflates the tiny weights that meet a model's few huge inputs. In
# SmolLM2 with no imatrix, 14 columns cause most of IQ3_S's divergence.
_CODEBOOK_FACTOR = 3.0

_LEAST_TOKENS = 8
_WINDOWS, _WINDOW_TOKENS = 4, 128  # This much text is run for the test of calibrated weights.
_CHARACTERS_PER_TOKEN = 32  # This is more than any text has.
_TRACED_ONE_IN = 32  # Only these tokens' activations are kept, to measure each layer's error.
_KEPT_IN_MEMORY = 32 * MIB  # More of the original's activations go to a temporary file.
_LOGITS_AT_ONCE = 1 << 17  # All the passes over so few stay in the CPU's cache.
_Baseline: TypeAlias = "_RunnerBaseline | _EngineBaseline"
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SampleText:
    """This is the text that `verify` runs. It is tokenized once, and only if a level needs it."""

    original: Model
    corpus: Corpus
    tokens: int
    context: int
    public: bool
    job: Job

    @property
    def name(self) -> str | None:
        """Return what a report may call the text, or None for the built-in one."""
        if (path := self.corpus.paths[0]) == SAMPLE_TEXT:
            return None
        return path.name if self.public else PRIVATE_TEXT

    def chunks(self) -> Array:
        """Return the first tokens as [sequence, token], cut as llama-perplexity cuts them."""
        return self._cut(self._ids[: self.tokens], self.context)

    def windows(self) -> Array:
        """Return a few short sequences from evenly spaced places, as [sequence, token]."""
        windows = self._cut(self._ids, _WINDOW_TOKENS)
        count = min(len(windows), _WINDOWS)
        return windows[np.arange(count) * len(windows) // count]

    def plain(self) -> str:
        """Return the text for llama-perplexity, which knows neither records nor chats."""
        path, encoding = self.corpus.paths[0], self.corpus.encoding
        if self.corpus.field or self.corpus.tokenizer_file:
            cause = "--field and --tokenizer do not reach llama-perplexity"
            raise UsageError(cause, "Leave them out")
        if path != STDIN and not path.is_dir():
            with path.open("rb") as raw:
                if is_text(raw.peek(), encoding):
                    size = _CHARACTERS_PER_TOKEN * 2 * self.tokens
                    text = open_text(raw, path, encoding).read(size)
                    if not records.looks_like_records(text, None):
                        return text
        cause = f"llama-perplexity reads one file of plain text, and {path} is none"
        raise InputError(cause, "Give one")

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        return Tokenizer(self.original, self.corpus.tokenizer_file)

    @cached_property
    def _ids(self) -> Array:
        wanted = max(self.tokens, _WINDOWS * _WINDOW_TOKENS)
        return first_tokens(self.corpus, self._tokenizer, wanted, self.job)

    def _cut(self, ids: Array, length: int) -> Array:
        if len(ids) < _LEAST_TOKENS:
            path = self.corpus.paths[0]
            raise InputError(f"{path} has only {len(ids)} tokens", "Give a longer --text")
        length = min(length, len(ids))  # A shorter text makes one short sequence.
        sequences = ids[: len(ids) // length * length].reshape(-1, length).copy()
        return as_prompts(sequences, self._tokenizer.prefix)


def default_max_kld(original: Model, new_types: Mapping[str, TensorType]) -> float:
    """Return the default of --max-kld, from the KL divergence that the new types usually cause.

    It ignores the output's keys and measured errors, so neither a claim nor damage can raise it.
    Nor does it allow for an edited key or for dropped table rows."""
    predicted = total = 0.0
    for name, sensitivity in sensitivities(original).items():
        tensor = original.tensors[name]
        if not needs_float(tensor, original, mixed=True):
            total += sensitivity
        for part in parts_of(original, tensor):
            if kind := new_types.get(part.name):
                factor = 1 if row_of(kind).preserves == Preserves.ORDER else _CODEBOOK_FACTOR
                predicted += sensitivity * part.rows / tensor.rows * (usual_error(kind) * factor)
    allowed = _KLD_MARGIN * predicted * _TOTAL_SENSITIVITY / max(total, _TOTAL_SENSITIVITY)
    return min(_LEAST_MAX_KLD + allowed, HIGHEST_MAX_KLD)


class BehaviourComparison:
    """Compare the predictions of outputs with those of one original. A bad text is refused at
    once, but the original is not run until the first output needs that."""

    def __init__(
        self, text: SampleText, tools: ToolFolder | None, max_kld: float | None, policy: Policy
    ) -> None:
        self._text, self._max_kld, self._policy = text, max_kld, policy
        self._kind = kind_of(text.original)
        self._tools = tools if self._kind == "model" else None
        if self._tools:
            self._tools.require("perplexity")
        self._obstacle, self._original_has_run = "", False
        self._candidates = self._open_baselines()
        self._baseline = next(self._candidates, None)

    def close(self) -> None:
        self._candidates.close()

    def check(self, output: Model, exact: bool, new_types: Mapping[str, TensorType]) -> Check:
        if not (baseline := self._run_original()):
            return self._not_checked(exact)
        try:
            identical, measures = baseline.compare(output)
        except (UsageError, ModelError, OSError) as error:
            found = [Finding("behaviour.run", str(error))]
            return self._policy.check("behaviour", "it cannot be run", found)
        limit, found = None, []
        if not exact:
            limit = self._max_kld
            if limit is None:
                limit = default_max_kld(self._text.original, new_types)
            if not (identical or (kld := measures["mean_kld"]) <= limit):
                message = f"the mean KL divergence {kld:.4f} is over --max-kld {limit:.4g}"
                found.append(Finding("behaviour.kld", message))
        elif not identical:
            message = f"an exact output computes other values, {_first_difference(measures)}"
            found.append(Finding("behaviour.differs", message))
        measures |= {"max_kld": limit, "text": self._text.name, "judge": baseline.name}
        return self._policy.check("behaviour", _summary(identical, measures), found, **measures)

    def _open_baselines(self) -> Generator[_Baseline, None, None]:
        """Yield the runner and then llama-perplexity, unless they refuse the original at once."""
        text, tools = self._text, self._tools
        choices: list[Callable[[], _Baseline]] = [lambda: _RunnerBaseline(text)]
        if tools:
            choices.append(lambda: _EngineBaseline(text, tools))
        for open_baseline in choices:
            try:
                with closing(open_baseline()) as baseline:
                    yield baseline
            except (UsageError, ModelError) as error:
                self._obstacle = str(error)

    def _run_original(self) -> "_Baseline | None":
        """Return the first baseline that gets through the original, which is run only once."""
        while self._baseline and not self._original_has_run:
            try:
                self._baseline.run_original()
            except (UsageError, ModelError) as error:
                self._obstacle, self._baseline = str(error), next(self._candidates, None)
                continue
            self._original_has_run = True
            if self._tools and isinstance(self._baseline, _RunnerBaseline):
                log.info("the reference runner can run this model, so --engine is not needed")
        return self._baseline

    def _not_checked(self, exact: bool) -> Check:
        if self._kind != "model":  # No option could measure it.
            summary = f"not checked: {KINDS[self._kind]} predicts no text by itself"
            return Check("behaviour", "skipped", summary)
        summary, remedy = f"not checked: {self._obstacle}", "To accept that, add --skip behaviour"
        if not self._tools:
            summary += ". With --engine DIR, your own llama.cpp measures it"
            remedy = "Add --engine DIR, or to accept that, --skip behaviour"
        message = f"a lossy output's behaviour was not checked. {remedy}"
        found = [] if exact else [Finding("behaviour.unchecked", message)]
        return self._policy.partial_check("behaviour", summary, found)


def _first_difference(measures: Mapping[str, Any]) -> str:
    layer = measures["first_diverging_layer"]
    return "at the output" if layer is None else f"from layer {layer}"


def _summary(identical: bool, m: Mapping[str, Any]) -> str:
    by_runner = m["judge"] == _RunnerBaseline.name
    if by_runner and identical:
        return f"identical logits on {m['tokens']:,} tokens; perplexity {m['perplexity']:.2f}"
    how = f"diverges {_first_difference(m)}" if by_runner else f"by {m['judge']}"
    return (
        f"KLD mean {m['mean_kld']:.4f}, p99 {m['p99_kld']:.4f}; top-1 {m['top1_agreement']:.1%}; "
        f"perplexity x{m['perplexity_ratio']:.4f}; {how}; {m['tokens']:,} tokens"
    )


class _EngineBaseline:
    """Compare outputs with the original in llama-perplexity, which shows nothing of the layers."""

    name = "llama-perplexity"

    def __init__(self, text: SampleText, tools: ToolFolder) -> None:
        self._original = text.original
        vocabulary = text.original.metadata.get("tokenizer.ggml.tokens")
        sizes = text.tokens, text.context, vocabulary.count if vocabulary else 0
        self._program = Perplexity(tools, text.plain(), text.corpus.paths[0], *sizes)

    def close(self) -> None:
        self._program.close()

    def run_original(self) -> None:
        self._program.save_base(self._original.path, is_paged(self._original))

    def compare(self, output: Model) -> tuple[bool, dict[str, Any]]:
        """Return whether the output is as close as this program can tell, and the measures."""
        model, table = (self._original, output.path) if is_table_only(output) else (output, None)
        measures = self._program.compare(model.path, is_paged(model), table)
        measures |= {"first_diverging_layer": None, "layer_errors": []}
        return abs(measures["mean_kld"]) <= KLD_RESOLUTION, measures


class _RunnerBaseline:
    """Keep the original's activations from the reference runner, and compare outputs with them."""

    name = "the reference runner"

    def __init__(self, text: SampleText) -> None:
        self._original, self._job = Runner(text.original), text.job
        self._chunks = text.chunks()
        self._context = self._chunks.shape[1]
        self._batch_size = max(self._original.tokens_at_once(text.job) // self._context, 1)
        self._kept = tempfile.SpooledTemporaryFile(_KEPT_IN_MEMORY)

    def close(self) -> None:
        self._kept.close()

    def run_original(self) -> None:
        for number, (batch, *activations) in enumerate(self._run(self._original)):
            data = pickle.dumps(activations)
            size = len(data) * self._chunks.size // batch.size
            if number == 0 and size > _KEPT_IN_MEMORY:
                folder = Path(tempfile.gettempdir())
                remedy = "Set TMPDIR to a folder that has room, or lower --tokens"
                require_room(folder, size, "keeping the original's run", remedy)
            self._kept.write(data)

    def compare(self, output: Model) -> tuple[bool, dict[str, Any]]:
        """Return whether the output computes exactly the same values, and the measures."""
        table_only = is_table_only(output)
        runner = Runner(self._original.model, table_from=output) if table_only else Runner(output)
        scores, differing, identical = [], set(), True
        sums = np.zeros((min(runner.layers, self._original.layers), 2))
        self._kept.seek(0)
        with runner.checked():
            for batch, hidden, layers in self._run(runner):
                old_hidden, old_layers = pickle.load(self._kept)
                for i, (old, new) in enumerate(zip(old_layers, layers, strict=False)):
                    if old[0] != new[0]:
                        differing.add(i)
                    sums[i] += np.square(old[1]).sum(), np.square(old[1] - new[1]).sum()
                targets = batch[:, self._context // 2 + 1 :].ravel()
                for same, found in self._score_logits(runner, old_hidden, hidden, targets):
                    identical &= same
                    scores += found
            measures = _summarize(np.concatenate(scores, axis=1)) | {
                "context": self._context,
                "first_diverging_layer": min(differing, default=None),
                "layer_errors": np.sqrt(sums[:, 1] / sums[:, 0]).tolist(),
            }
        return identical and not differing, measures

    def _run(self, runner: Runner) -> Iterator[tuple[Array, Floats, list[tuple[bytes, Floats]]]]:
        """Yield each batch, the final activations of its scored tokens, and for each layer a digest
        and a sample of the activations."""

        def on_layer(number: int, x: Floats) -> None:
            digest = blake3(np.ascontiguousarray(x).view(np.uint8).ravel().data).digest()
            layers.append((digest, x[:, 1::_TRACED_ONE_IN].copy()))
            advance(batch.size)

        total = self._chunks.size * runner.layers
        with progress(f"running {runner.model.path.name}", total, " token-layers") as advance:
            for start in range(0, len(self._chunks), self._batch_size):
                batch = self._chunks[start : start + self._batch_size]
                layers: list[tuple[bytes, Floats]] = []
                hidden = runner.hidden(batch, on_layer=on_layer)
                runner.require_all_used()
                hidden = hidden[:, self._context // 2 : -1].reshape(-1, hidden.shape[-1])
                yield batch, hidden, layers

    def _score_logits(
        self, runner: Runner, old_hidden: Floats, hidden: Floats, targets: Array
    ) -> Iterator[tuple[bool, list[Array]]]:
        """Compute both models' logits in parts. Yield whether they are equal, and the scores."""
        vocabulary = self._original.weights.tensor("token_embd.weight").rows
        # Three arrays of f32 logits may take half of the memory.
        step = max(self._job.spare_memory() // 2 // (3 * 4 * vocabulary), 1)
        for at in range(0, len(targets), step):
            part = slice(at, at + step)
            old = new = self._original.logits(old_hidden[part])
            same_input = np.array_equal(hidden[part], old_hidden[part])
            if not same_input or runner.head_digest != self._original.head_digest:
                new = runner.logits(hidden[part])
            yield np.array_equal(old, new), _scores(old, new, targets[part], self._job.threads)


def _scores(old: Floats, new: Floats, targets: Array, threads: int) -> list[Array]:
    step = max(_LOGITS_AT_ONCE // old.shape[1], 1)
    parts = (slice(at, at + step) for at in range(0, len(targets), step))
    return list(ordered_map(lambda p: _score(old[p], new[p], targets[p]), parts, threads))


@np.errstate(all="ignore")  # NaN in a damaged model should reach the measures.
def _score(old: Floats, new: Floats, targets: Array) -> Array:
    """Return each token's KL divergence, whether the top choices agree, and both models' losses."""
    tokens = np.arange(len(targets))
    old_best, new_best = old.argmax(axis=1), new.argmax(axis=1)
    old, new = old - old[tokens, old_best, None], new - new[tokens, new_best, None]
    odds = np.exp(old)
    old_sum, new_sum = (each.sum(axis=1).astype(np.float64) for each in (odds, np.exp(new)))
    kld = np.einsum("tv,tv->t", odds, old - new) / old_sum + np.log(new_sum / old_sum)
    losses = np.log(old_sum) - old[tokens, targets], np.log(new_sum) - new[tokens, targets]
    return np.stack([kld, old_best == new_best, *losses])


@np.errstate(all="ignore")
def _summarize(scores: Array) -> dict[str, Any]:
    kld, agreement, old_loss, new_loss = scores
    return {
        "tokens": len(kld),
        "mean_kld": float(kld.mean()),
        "kld_error": float(kld.std() / np.sqrt(len(kld) - 1)),
        "p99_kld": float(np.percentile(kld, 99)),
        "top1_agreement": float(agreement.mean()),
        "original_perplexity": float(np.exp(old_loss.mean())),
        "perplexity": float(np.exp(new_loss.mean())),
        "perplexity_ratio": float(np.exp(new_loss.mean() - old_loss.mean())),
    }
