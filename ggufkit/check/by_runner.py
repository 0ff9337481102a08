"""Behaviour as the reference runner measures it: the original once, and then each output.

Text is cut and scored as llama-perplexity does it: in chunks of one context, of which the second
half counts. So the figures can be set beside that program's.
"""

import pickle
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

import numpy as np
from blake3 import blake3

from ggufkit.check.passage import Passage
from ggufkit.check.scores import Divergence, score, summarize
from ggufkit.container.atomic import require_room
from ggufkit.container.model import Model
from ggufkit.container.tensors import is_table_only
from ggufkit.job import Job, progress
from ggufkit.kernels import Array
from ggufkit.quant.codec import Floats
from ggufkit.runner.model import Runner
from ggufkit.units import MIB

_TRACED_ONE_IN = 32  # tokens, whose activations are kept to size up a divergence
_LOGIT_ARRAYS = 3
_KEPT_IN_MEMORY = 32 * MIB  # of the original's activations; more go to a temporary file
Trace = list[tuple[bytes, Floats]]  # for each layer, a digest and a sample


class ByRunner:
    name = "the reference runner"

    def __init__(self, original: Model, passage: Passage, job: Job) -> None:
        self._original, self._job = Runner(original), job
        self._chunks = passage.chunks()
        self._sequences = max(self._original.tokens_at_once(job) // self._chunks.shape[1], 1)
        self._kept: IO[bytes] = tempfile.SpooledTemporaryFile(_KEPT_IN_MEMORY)

    def close(self) -> None:
        self._kept.close()

    def run_original(self) -> None:
        for number, (batch, activations) in enumerate(self._runs(self._original)):
            data = pickle.dumps(activations)
            size = len(data) * self._chunks.size // batch.size
            if number == 0 and size > _KEPT_IN_MEMORY:
                remedy = "Set TMPDIR to a folder that has room, or lower --tokens"
                require_room(
                    Path(tempfile.gettempdir()), size, "keeping the original's run", remedy
                )
            self._kept.write(data)

    def measure(self, output: Model) -> Divergence:
        table_only = is_table_only(output)
        runner = Runner(self._original.model, table_from=output) if table_only else Runner(output)
        scores, differing, identical = [], set(), True
        sums = np.zeros((min(runner.layers, self._original.layers), 2))
        self._kept.seek(0)
        with runner.checked():
            for batch, (hidden, trace) in self._runs(runner):
                expected, old_trace = pickle.load(self._kept)
                for i, (old, new) in enumerate(zip(old_trace, trace, strict=False)):
                    differing |= {i} if old[0] != new[0] else set()
                    sums[i] += np.square(old[1]).sum(), np.square(old[1] - new[1]).sum()
                targets = batch[:, batch.shape[1] // 2 + 1 :].ravel()
                for same, found in self._scores(runner, expected, hidden, targets):
                    identical &= same
                    scores.append(found)
            measures = summarize(np.concatenate(scores, axis=1)) | {
                "context": self._chunks.shape[1],
                "first_diverging_layer": min(differing, default=None),
                "layer_errors": np.sqrt(sums[:, 1] / sums[:, 0]).tolist(),
            }
        return Divergence(identical and not differing, measures)

    def _scores(
        self, runner: Runner, expected: Floats, hidden: Floats, targets: Array
    ) -> Iterator[tuple[bool, Array]]:
        vocabulary = self._original.weights.tensor("token_embd.weight").rows
        step = max(self._job.spare_memory() // 2 // (4 * vocabulary * _LOGIT_ARRAYS), 1)
        for at in range(0, len(targets), step):
            part = slice(at, at + step)
            old = new = self._original.logits(expected[part])
            same_input = np.array_equal(hidden[part], expected[part])
            if not same_input or runner.head_digest != self._original.head_digest:
                new = runner.logits(hidden[part])
            yield np.array_equal(old, new), score(old, new, targets[part], self._job.threads)

    def _runs(self, runner: Runner) -> Iterator[tuple[Array, tuple[Floats, Trace]]]:
        total = self._chunks.size * runner.layers
        with progress(f"running {runner.model.path.name}", total, " token-layers") as advance:
            for start in range(0, len(self._chunks), self._sequences):
                batch = self._chunks[start : start + self._sequences]
                yield batch, _run(runner, batch, advance)


def _run(runner: Runner, batch: Array, advance: Callable[[int], object]) -> tuple[Floats, Trace]:
    """The final activations of the tokens that are scored, and a trace of the layers."""
    trace: Trace = []

    def on_layer(number: int, x: Floats) -> None:
        digest = blake3(np.ascontiguousarray(x).view(np.uint8).ravel().data).digest()
        trace.append((digest, x[:, 1::_TRACED_ONE_IN].copy()))
        advance(batch.size)

    hidden = runner.hidden(batch, on_layer=on_layer)
    runner.require_all_used()
    return hidden[:, batch.shape[1] // 2 : -1].reshape(-1, hidden.shape[-1]), trace
