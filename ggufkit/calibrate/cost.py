"""How long a calibration will take, from its arithmetic and this machine's speed at that."""

import math
import time
from collections.abc import Iterable, Sequence

import numpy as np
from threadpoolctl import threadpool_limits

from ggufkit.calibrate.activations import Inputs, Piece, Workers, head_of, multiplied, slabs_in
from ggufkit.calibrate.hessian import spans_of
from ggufkit.calibrate.sample import Sample
from ggufkit.calibrate.sensitivity import groups_of
from ggufkit.container.header import Tensor
from ggufkit.container.model import Model, block_counts
from ggufkit.container.tensors import block_of, expert_layer
from ggufkit.experts.shape import experts_of
from ggufkit.kernels import Array
from ggufkit.quant.codec import Floats
from ggufkit.runner.layer import Step
from ggufkit.runner.model import Runner
from ggufkit.runner.weights import Weights

# In multiply-adds of a large matrix product: what the runner spends on each of its own, and on
# decoding a weight; and what rounding spends on a weight, beside feedback between its panels.
_RUNNING, _DECODING, _ROUNDING = 2.2, 60, 1500


def speed() -> float:
    """Multiply-adds each second, on one thread."""
    square, best = np.ones((512, 512), np.float32), math.inf
    with threadpool_limits(1, "blas"):
        for _ in range(5):
            began = time.perf_counter()
            square @ square.copy()
            best = min(best, time.perf_counter() - began)
    return len(square) ** 3 / best


def _share(model: Model, tensor: Tensor) -> float:
    """Of the tensor's weights, that one token meets."""
    if expert_layer(tensor.name) is None or not (experts := experts_of(model)):
        return 1.0
    return experts.used[block_of(tensor.name) or 0] / experts.count


def _running(model: Model, tokens: int, batches: int) -> float:
    """The blocks, once."""
    names = [n for n in multiplied(model, model.tensors.values()) if block_of(n) is not None]
    return sum(
        math.prod(tensor.shape) * (_RUNNING * tokens * _share(model, tensor) + _DECODING * batches)
        for tensor in map(model.tensors.__getitem__, names)
    )


def measuring(model: Model, sample: Sample, batch_tokens: int) -> float:
    layers = block_counts(model)[1]
    groups = groups_of(model, layers).values()
    tracks = 1 + sum(1 - group.first / layers for group in groups)
    alone = sum(len(group.tensors) for group in groups) / layers
    whole = _running(model, sample.windows.size, sample.windows.size // batch_tokens + 1)
    return whole + (tracks + alone) * _running(model, sample.probes.size, 2)


def rounding(model: Model, sample: Sample, batch_tokens: int, tensors: Iterable[Tensor]) -> float:
    """`tensors` has each once for every type that it gets."""
    tokens, tensors = sample.windows.size + sample.openings.size, list(tensors)
    total = _running(model, tokens, tokens // batch_tokens + 2)
    for tensor in set(tensors):
        span = spans_of(tensor.width)[0].stop
        products = tokens * _share(model, tensor) / 2 + span
        total += slabs_in(tensor) * tensor.width * span * products
    return total + sum(
        math.prod(t.shape) * (_ROUNDING + spans_of(t.width)[0].stop) for t in tensors
    )


def in_words(seconds: float) -> str:
    if seconds < 90:
        return "a minute or less"
    return (
        f"about {seconds / 60:.0f} minutes"
        if seconds < 5400
        else f"about {seconds / 3600:.1f} hours"
    )


# How much disk a calibration's activations will take.
#
# What a block is given to multiply, and what it hands on, differ from one architecture to the next.
# So one window goes through the runner with its matrix products left out, which takes little time
# and
# reads no matrix, and the arrays are counted on the way.


_FILE_OVERHEAD = 8192  # for a header, and the rest of its last block
_MOST_TRACKS = 32  # of probes and openings


class Footprint:
    """The most bytes that each pass keeps in its folder at once."""

    def __init__(self, runner: Runner, sample: Sample, workers: Workers) -> None:
        self._runner, self._sample, self._stages = runner, sample, range(runner.layers + 1)
        self._inputs, self._outputs = _bytes_per_token(runner, sample.windows[0])
        # Memory takes inputs in pieces of up to a batch, so the last of its room may go unused.
        self._in_memory = max(workers.room - max(self._inputs) * workers.batch_tokens, 0)

    def to_measure(self) -> int:
        """The probes go through a stage once without noise, and once for each group so far."""
        groups = groups_of(self._runner.model, self._runner.layers).values()
        tracks = (1 + sum(group.first <= stage for group in groups) for stage in self._stages)
        return self._peak(self._sample.windows.size, [n * self._sample.probes.size for n in tracks])

    def to_round(self, copies: int, files: int) -> int:
        """The rounded tensors take `copies` bytes, in so many files."""
        tokens = self._sample.windows.size + self._sample.openings.size
        return self._peak(tokens, [0] * len(self._stages)) + copies + files * _FILE_OVERHEAD

    def _peak(self, tokens: int, probe_tokens: Sequence[int]) -> int:
        """A stage keeps what enters it, what leaves it, and those of its matrices' inputs that do
        not fit in memory. Its probes run once those inputs have been deleted."""
        most = entering = 0.0
        for inputs, outputs, probes in zip(self._inputs, self._outputs, probe_tokens, strict=True):
            spooled = max(inputs * tokens - self._in_memory, 0)
            most = max(most, entering + outputs * tokens + max(spooled, outputs * probes))
            entering = outputs * (tokens + probes)
        # A stage's results are a file, and so is each sequence at most, as it enters and leaves.
        files = len(self._stages) + 2 * (len(self._sample.windows) + _MOST_TRACKS)
        return int(most) + files * _FILE_OVERHEAD


class _WithoutProducts(Weights):
    def linear(self, name: str, x: Floats, expert: int | None = None, outputs: int = 0) -> Floats:
        tensor = self.tensor(f"{name}.weight")
        outputs = outputs or (tensor.rows if expert is None else tensor.shape[1])
        return np.zeros((*x.shape[:-1], outputs), np.float32)


def _bytes_per_token(runner: Runner, window: Array) -> tuple[list[float], list[float]]:
    """By stage, the size of its matrices' inputs, and of what it leaves for the next one."""
    inputs = [0] * (runner.layers + 1)
    outputs: list[int] = []

    def count(values: Floats, shares: Floats | None) -> Piece:
        inputs[len(outputs)] += values.nbytes
        return Piece(np.empty(0, np.float32), None)

    seen = Inputs(count)
    weights = _WithoutProducts(runner.model, opener=runner.weights.opener)
    step = Step(weights, window[None], on_input=seen.note)
    x = runner.begin(step)
    for number in range(runner.layers):
        x = runner.block(step, number, x)
        outputs.append(sum(each.nbytes for each in (x, *step.passed.values())))
    x = runner.end(step, x)
    seen.note(head_of(runner.model), x, None)
    outputs.append(x.nbytes)
    return [size / len(window) for size in inputs], [size / len(window) for size in outputs]
