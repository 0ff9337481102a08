"""The third level of `verify`: the original and its outputs, run over the same text.

Text is cut and scored as llama-perplexity does it: in chunks of one context, of which the second
half counts. So the figures can be set beside that program's.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from blake3 import blake3

from ggufkit.container.model import Model
from ggufkit.errors import GgufkitError, InputError
from ggufkit.job import Job, progress
from ggufkit.kernels import Array
from ggufkit.quant.codec import Floats
from ggufkit.runner.model import Runner
from ggufkit.text.corpus import Corpus, first_tokens
from ggufkit.text.tokenizer import Tokenizer

_LEAST_TOKENS = 8
_TRACED_ONE_IN = 32  # tokens, whose activations are kept to size up a divergence
_LOGIT_ARRAYS = 6
Trace = list[tuple[bytes, Floats]]  # for each layer, a digest and a sample


def chunks_of(model: Model, corpus: Corpus, tokens: int, context: int) -> Array:
    """[sequence, token]. A text shorter than one context makes one short sequence."""
    tokenizer = Tokenizer(model, corpus.tokenizer_file)
    ids = first_tokens(corpus, tokenizer, tokens)
    if len(ids) < _LEAST_TOKENS:
        raise InputError(f"{corpus.paths[0]} has only {len(ids)} tokens. Give a longer --text")
    size = min(context, len(ids))
    chunks = ids[: len(ids) // size * size].reshape(-1, size).copy()
    chunks[:, : len(tokenizer.prefix)] = tokenizer.prefix
    return chunks


@dataclass
class Comparison:
    """One output against the original, as it adds up."""

    runner: Runner
    failure: GgufkitError | OSError | None = None  # why it could not be run
    identical: bool = True
    first_divergence: int | None = None  # a layer
    layer_sums: Array = field(default_factory=lambda: np.zeros(1))
    scores: list[Array] = field(default_factory=list)  # [measure, token]

    def measures(self) -> dict[str, Any]:
        kld, agreement, old_loss, new_loss = np.concatenate(self.scores, axis=1).astype(np.float64)
        with np.errstate(all="ignore"):
            return {
                "tokens": len(kld),
                "mean_kld": float(kld.mean()),
                "p99_kld": float(np.percentile(kld, 99)),
                "top1_agreement": float(agreement.mean()),
                "original_perplexity": float(np.exp(old_loss.mean())),
                "perplexity": float(np.exp(new_loss.mean())),
                "perplexity_ratio": float(np.exp(new_loss.mean() - old_loss.mean())),
                "first_diverging_layer": self.first_divergence,
                "layer_errors": np.sqrt(self.layer_sums[:, 1] / self.layer_sums[:, 0]).tolist(),
            }

    def note_layers(self, old: Trace, new: Trace) -> None:
        pairs = list(zip(old, new, strict=False))
        differing = [i for i, (a, b) in enumerate(pairs) if a[0] != b[0]]
        if differing:
            earlier = [] if self.first_divergence is None else [self.first_divergence]
            self.identical, self.first_divergence = False, min(differing + earlier)
        sums = [(np.square(a[1]).sum(), np.square(a[1] - b[1]).sum()) for a, b in pairs]
        self.layer_sums = self.layer_sums + np.array(sums, np.float64).reshape(-1, 2)

    def note_logits(self, old: Floats, new: Floats, targets: Array) -> None:
        """Both are log-probabilities, [token, vocabulary]."""
        tokens, kld = np.arange(len(targets)), np.zeros(len(targets))
        if not np.array_equal(old, new):
            self.identical, kld = False, np.einsum("tv,tv->t", np.exp(old), old - new)
        agreement = old.argmax(axis=1) == new.argmax(axis=1)
        self.scores.append(np.stack([kld, agreement, -old[tokens, targets], -new[tokens, targets]]))


def compare(original: Runner, outputs: Sequence[Comparison], chunks: Array, job: Job) -> None:
    """Run the original once, and every output beside it."""
    sequences = max(original.tokens_at_once(job) // chunks.shape[1], 1)
    vocabulary = original.weights.tensor("token_embd.weight").rows
    step = max(job.spare_memory() // 2 // (4 * vocabulary * _LOGIT_ARRAYS), 1)
    with progress(
        "running", chunks.size * original.layers * (1 + len(outputs)), " token-layers"
    ) as advance:
        for start in range(0, len(chunks), sequences):
            batch = chunks[start : start + sequences]
            expected, trace = _run(original, batch, advance)
            hidden = {}
            for i, output in _working(outputs):
                with _noting_failure(output):
                    hidden[i], own = _run(output.runner, batch, advance)
                    output.note_layers(trace, own)
            targets = batch[:, batch.shape[1] // 2 + 1 :].ravel()
            for at in range(0, len(targets), step):
                old = _log_softmax(original.logits(expected[at : at + step]))
                for i, output in _working(outputs):
                    with _noting_failure(output):
                        part, new = hidden[i][at : at + step], old
                        same_input = np.array_equal(part, expected[at : at + step])
                        if not same_input or output.runner.head_digest != original.head_digest:
                            new = _log_softmax(output.runner.logits(part))
                        output.note_logits(old, new, targets[at : at + step])


def _working(outputs: Sequence[Comparison]) -> list[tuple[int, Comparison]]:
    return [(i, output) for i, output in enumerate(outputs) if not output.failure]


@contextlib.contextmanager
def _noting_failure(output: Comparison) -> Iterator[None]:
    try:
        with output.runner.checked():
            yield
    except (GgufkitError, OSError) as error:
        output.failure = error


def _run(runner: Runner, batch: Array, advance: Callable[[int], object]) -> tuple[Floats, Trace]:
    """The final activations of the tokens that are scored, and a trace of the layers."""
    trace: Trace = []

    def on_layer(number: int, x: Floats) -> None:
        trace.append(
            (
                blake3(np.ascontiguousarray(x).view(np.uint8).ravel().data).digest(),
                x[:, 1::_TRACED_ONE_IN].copy(),
            )
        )
        advance(batch.size)

    hidden = runner.hidden(batch, on_layer=on_layer)
    runner.require_all_used()
    return hidden[:, batch.shape[1] // 2 : -1].reshape(-1, hidden.shape[-1]), trace


def _log_softmax(logits: Floats) -> Floats:
    logits -= logits.max(axis=1, keepdims=True)
    logits -= np.log(np.exp(logits).sum(axis=1, keepdims=True))
    return logits
