"""The behaviour level of `verify`: run the original and each output on the same text.

The models run in ggufkit's NumPy runner if it supports them, and otherwise in the user's
llama-perplexity. So that the figures are comparable, the runner scores text as that program does:
in chunks of one context length, of which only the second half counts.
"""

import logging
import pickle
import tempfile
import textwrap
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from blake3 import blake3

from ggufkit.check.findings import PRIVATE_TEXT, Check, Policy
from ggufkit.check.rounding import typical_error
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

RUNNER = "the reference runner"  # the `judge` in a report's measures
HIGHEST_MAX_KLD = 1.0  # Beyond this, the perplexity is about three times the original's.
# Even a tiny error can change a router's choice, and llama.cpp rounds activations too.
_LOWEST_MAX_KLD = 0.01
# The default limit is this multiple of the predicted divergence, to allow for sensitive models and
# texts. Large models lose less than predicted, so a publisher should set a tighter limit.
_KLD_MARGIN = 3.0
# The sum of a Llama's sensitivities. A model with more matrices per block is no more sensitive as a
# whole, so a larger sum is scaled down to this.
_TOTAL_SENSITIVITY = 30.0
# Codebook types cannot store zero, so they inflate the tiny weights that multiply a model's outlier
# activations. In SmolLM2 with no imatrix, 14 columns cause most of IQ3_S's divergence.
_CODEBOOK_FACTOR = 3.0

_MIN_TOKENS = 8
_SHORT_SEQUENCES, _SHORT_SEQUENCE_TOKENS = 4, 128
_MAX_CHARACTERS_PER_TOKEN = 32  # No text averages more.
_TOKEN_STRIDE = 32  # Each layer's error is measured on every 32nd token.
_MAX_SAVED_IN_MEMORY = 32 * MIB  # Beyond this, the original's activations go to a temporary file.
_LOGITS_AT_ONCE = 1 << 17  # Few enough to stay in the CPU's cache while they are scored.
_Baseline: TypeAlias = "_RunnerBaseline | _EngineBaseline"
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SampleText:
    """The text that `verify` runs models on. It is tokenized once, and only if a level needs it."""

    original: Model
    corpus: Corpus
    tokens: int
    context: int
    public: bool
    job: Job

    @property
    def name(self) -> str | None:
        """Return the text's name for a report: a placeholder if private, and None if built in."""
        if (path := self.corpus.paths[0]) == SAMPLE_TEXT:
            return None
        return path.name if self.public else PRIVATE_TEXT

    def chunks(self) -> Array:
        """Return the first `tokens` tokens as [sequence, token], cut as llama-perplexity does."""
        return self._cut(self._ids[: self.tokens], self.context)

    def short_sequences(
        self, count: int = _SHORT_SEQUENCES, length: int = _SHORT_SEQUENCE_TOKENS
    ) -> Array:
        """Return evenly spaced excerpts as [sequence, token]. A short text gives fewer."""
        sequences = self._cut(self._ids, length)
        count = min(len(sequences), count)
        return sequences[np.arange(count) * len(sequences) // count]

    def passages(self, characters: int) -> list[str]:
        """Return the plain text's paragraphs, with long ones cut between words."""
        paragraphs = self.plain().split("\n\n")
        if passages := [part for each in paragraphs for part in textwrap.wrap(each, characters)]:
            return passages
        raise InputError(f"{self.corpus.paths[0]} has no text", "Give a longer --text")

    def plain(self) -> str:
        """Return the text as a string for llama.cpp's programs, which read no datasets or chats."""
        path, encoding = self.corpus.paths[0], self.corpus.encoding
        if self.corpus.field or self.corpus.tokenizer_file:
            cause = "--field and --tokenizer do not reach llama.cpp"
            raise UsageError(cause, "Leave them out")
        if path != STDIN and not path.is_dir():
            with path.open("rb") as raw:
                if is_text(raw.peek(), encoding):
                    size = _MAX_CHARACTERS_PER_TOKEN * 2 * self.tokens
                    text = open_text(raw, path, encoding).read(size)
                    if not records.looks_like_records(text, None):
                        return text
        cause = f"llama.cpp reads one file of plain text, and {path} is none"
        raise InputError(cause, "Give one")

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.original, self.corpus.tokenizer_file)

    @cached_property
    def _ids(self) -> Array:
        wanted = max(self.tokens, _SHORT_SEQUENCES * _SHORT_SEQUENCE_TOKENS)
        return first_tokens(self.corpus, self.tokenizer, wanted, self.job)

    def _cut(self, ids: Array, length: int) -> Array:
        if len(ids) < _MIN_TOKENS:
            path = self.corpus.paths[0]
            raise InputError(f"{path} has only {len(ids)} tokens", "Give a longer --text")
        length = min(length, len(ids))  # A shorter text makes one short sequence.
        sequences = ids[: len(ids) // length * length].reshape(-1, length).copy()
        return as_prompts(sequences, self.tokenizer.prefix)


def default_max_kld(original: Model, new_types: Mapping[str, TensorType]) -> float:
    """Return the default of --max-kld: a multiple of the KL divergence that is predicted for
    requantizing the tensors in `new_types`.

    The output's metadata and measured errors are ignored, so that neither a false claim nor damage
    can raise the limit. It makes no allowance for edited keys or dropped table rows."""
    return min(_LOWEST_MAX_KLD + _KLD_MARGIN * predicted_kld(original, new_types), HIGHEST_MAX_KLD)


def predicted_kld(original: Model, new_types: Mapping[str, TensorType]) -> float:
    """Return the sum, over the requantized tensors, of sensitivity times typical squared error."""
    predicted = total = 0.0
    for name, sensitivity in sensitivities(original).items():
        tensor = original.tensors[name]
        if not needs_float(tensor, original, mixed=True):
            total += sensitivity
        for part in parts_of(original, tensor):
            if qtype := new_types.get(part.name):
                factor = 1 if row_of(qtype).preserves == Preserves.ORDER else _CODEBOOK_FACTOR
                predicted += sensitivity * part.rows / tensor.rows * (typical_error(qtype) * factor)
    return predicted * _TOTAL_SENSITIVITY / max(total, _TOTAL_SENSITIVITY)


class BehaviourComparison:
    """Compares the predictions of several outputs with those of one original.

    The constructor raises an error for an unusable text. The original is run only once, when the
    first output is checked."""

    def __init__(
        self, text: SampleText, tools: ToolFolder | None, max_kld: float | None, policy: Policy
    ) -> None:
        self._text, self._max_kld, self._policy = text, max_kld, policy
        self._file_kind = kind_of(text.original)
        self._tools = tools if self._file_kind == "model" else None
        if self._tools:
            self._tools.require("perplexity")
        self._why_not_run, self._original_has_run = "", False
        self._candidates = self._open_baselines()
        self._baseline = next(self._candidates, None)
        if self._file_kind == "embedder" and max_kld is not None and not self._baseline:
            raise max_kld_error(text.original)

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
        limit = None if exact else self._max_kld
        if not exact and limit is None:
            limit = default_max_kld(self._text.original, new_types)
        found, kld, layer = [], measures["mean_kld"], measures["first_diverging_layer"]
        where = "at the output" if layer is None else f"from layer {layer}"
        if not identical and limit is None:
            message = f"an exact output computes other values, {where}"
            found.append(Finding("behaviour.differs", message))
        elif not identical and not kld <= limit:  # NaN fails too.
            message = f"the mean KL divergence {kld:.4f} is over --max-kld {limit:.4g}"
            found.append(Finding("behaviour.kld", message))
        measures |= {"max_kld": limit, "text": self._text.name, "judge": baseline.name}
        summary = _summary(identical, where, measures)
        return self._policy.check("behaviour", summary, found, **measures)

    def _open_baselines(self) -> Generator[_Baseline, None, None]:
        """Yield each way to run the original, best first, skipping any that cannot open it."""
        text, tools = self._text, self._tools
        choices: list[Callable[[], _Baseline]] = [lambda: _RunnerBaseline(text)]
        if tools:
            choices.append(lambda: _EngineBaseline(text, tools))
        for open_baseline in choices:
            try:
                with closing(open_baseline()) as baseline:
                    yield baseline
            except (UsageError, ModelError) as error:
                self._why_not_run = str(error)

    def _run_original(self) -> "_Baseline | None":
        """Run the original unless that is done, and return the baseline that succeeded, if any."""
        while self._baseline and not self._original_has_run:
            try:
                self._baseline.run_original()
            except (UsageError, ModelError) as error:
                self._why_not_run, self._baseline = str(error), next(self._candidates, None)
                continue
            self._original_has_run = True
            if self._tools and isinstance(self._baseline, _RunnerBaseline):
                log.info("the reference runner can run this model, so --engine is not needed")
        return self._baseline

    def _not_checked(self, exact: bool) -> Check:
        if self._file_kind != "model":
            summary = f"not checked: {KINDS[self._file_kind]} predicts no text by itself"
            if self._file_kind == "embedder":
                summary += ". With --engine DIR, your own llama.cpp measures its embeddings"
            return Check("behaviour", "skipped", summary)
        summary = f"not checked: {self._why_not_run}"
        remedy = "To accept that, add --skip behaviour"
        if not self._tools:
            summary += ". With --engine DIR, your own llama.cpp measures it"
            remedy = "Add --engine DIR, or to accept that, --skip behaviour"
        message = f"a lossy output's behaviour was not checked. {remedy}"
        found = [] if exact else [Finding("behaviour.unchecked", message)]
        return self._policy.partial_check("behaviour", summary, found)


def max_kld_error(embedder: Model) -> UsageError:
    cause = f"--max-kld does not apply to {embedder.path}, which is an embedding model"
    return UsageError(cause, "Give --min-cosine in its place, with --engine DIR")


def _summary(identical: bool, first_difference: str, m: Mapping[str, Any]) -> str:
    by_runner = m["judge"] == _RunnerBaseline.name
    if by_runner and identical:
        return f"identical logits on {m['tokens']:,} tokens; perplexity {m['perplexity']:.2f}"
    how = f"diverges {first_difference}" if by_runner else f"by {m['judge']}"
    return (
        f"KLD mean {m['mean_kld']:.4f}, p99 {m['p99_kld']:.4f}; top-1 {m['top1_agreement']:.1%}; "
        f"perplexity x{m['perplexity_ratio']:.4f}; {how}; {m['tokens']:,} tokens"
    )


class _EngineBaseline:
    """Compares outputs with the original in llama-perplexity, which gives no per-layer errors."""

    name = "llama-perplexity"

    def __init__(self, text: SampleText, tools: ToolFolder) -> None:
        self._original = text.original
        vocabulary = text.original.metadata.get("tokenizer.ggml.tokens")
        sizes = text.tokens, text.context, vocabulary.count if vocabulary else 0
        self._program = Perplexity(tools, text.plain(), text.corpus.paths[0], *sizes)
        self.close = self._program.close

    def run_original(self) -> None:
        self._program.save_base(self._original.path, is_paged(self._original))

    def compare(self, output: Model) -> tuple[bool, dict[str, Any]]:
        """Return whether the KL divergence is too small to print, and the report's figures."""
        model, table = (self._original, output.path) if is_table_only(output) else (output, None)
        measures = self._program.compare(model.path, is_paged(model), table)
        measures |= {"first_diverging_layer": None, "layer_errors": []}
        return abs(measures["mean_kld"]) <= KLD_RESOLUTION, measures


def runner_of(original: Model, output: Model) -> Runner:
    """Return a runner for an output. A table by itself runs inside the original."""
    return Runner(original, table_from=output) if is_table_only(output) else Runner(output)


class _RunnerBaseline:
    """Saves the original's activations from the NumPy runner, and compares outputs with them."""

    name = RUNNER

    def __init__(self, text: SampleText) -> None:
        self._original, self._job = Runner(text.original), text.job
        self._chunks = text.chunks()
        self._context = self._chunks.shape[1]
        self._batch_size = max(self._original.tokens_at_once(text.job) // self._context, 1)
        self._saved = tempfile.SpooledTemporaryFile(_MAX_SAVED_IN_MEMORY)
        self.close = self._saved.close

    def run_original(self) -> None:
        for number, (batch, *activations) in enumerate(self._run(self._original)):
            data = pickle.dumps(activations)
            size = len(data) * self._chunks.size // batch.size  # The estimate for all batches.
            if number == 0 and size > _MAX_SAVED_IN_MEMORY:
                folder = Path(tempfile.gettempdir())
                remedy = "Set TMPDIR to a folder that has room, or lower --tokens"
                require_room(folder, size, "keeping the original's run", remedy)
            self._saved.write(data)

    def compare(self, output: Model) -> tuple[bool, dict[str, Any]]:
        """Return whether the output computes bit-identical values, and the report's figures."""
        runner = runner_of(self._original.model, output)
        scores, differing, identical = [], set(), True
        # For each layer, the sums of the squared activations and of their squared errors.
        sums = np.zeros((min(runner.layers, self._original.layers), 2))
        self._saved.seek(0)
        with runner.checked():
            for batch, hidden, layers in self._run(runner):
                old_hidden, old_layers = pickle.load(self._saved)
                pairs = zip(old_layers, layers, strict=False)
                for i, ((old_digest, old), (new_digest, new)) in enumerate(pairs):
                    if old_digest != new_digest:
                        differing.add(i)
                    sums[i] += np.square(old).sum(), np.square(old - new).sum()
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
        """Run the text in batches. For each, yield its tokens, the final hidden states of the
        scored tokens, and a digest and a sample of each layer's output."""

        def on_layer(number: int, x: Floats) -> None:
            digest = blake3(np.ascontiguousarray(x).view(np.uint8).ravel().data).digest()
            layers.append((digest, x[:, 1::_TOKEN_STRIDE].copy()))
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
        """Compute both models' logits, for as many tokens at a time as fit in memory. For each such
        part, yield whether the logits are equal, and the scores from `_score_tokens`."""
        vocabulary = self._original.weights.tensor("token_embd.weight").rows
        # Three arrays of f32 logits may take half of the memory.
        step = max(self._job.spare_memory() // 2 // (3 * 4 * vocabulary), 1)
        for at in range(0, len(targets), step):
            part = slice(at, at + step)
            old = new = self._original.logits(old_hidden[part])
            same_input = np.array_equal(hidden[part], old_hidden[part])
            if not same_input or runner.head_digest != self._original.head_digest:
                new = runner.logits(hidden[part])
            scores = _score_tokens(old, new, targets[part], self._job.threads)
            yield np.array_equal(old, new), scores


def _score_tokens(old: Floats, new: Floats, targets: Array, threads: int) -> list[Array]:
    """Compare two models' [token, vocabulary] logits. Return arrays of [4, token]: the KL
    divergence, top-1 agreement, and each model's negative log-likelihood of the target token."""
    step = max(_LOGITS_AT_ONCE // old.shape[1], 1)
    parts = (slice(at, at + step) for at in range(0, len(targets), step))
    return list(ordered_map(lambda p: _score_part(old[p], new[p], targets[p]), parts, threads))


@np.errstate(all="ignore")  # NaN in a damaged model should reach the report.
def _score_part(old: Floats, new: Floats, targets: Array) -> Array:
    tokens = np.arange(len(targets))
    old_best, new_best = old.argmax(axis=1), new.argmax(axis=1)
    # Subtracting the largest logit keeps exp() from overflowing.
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
