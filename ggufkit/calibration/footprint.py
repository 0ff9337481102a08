"""How much disk a calibration's activations will take.

What a block is given to multiply, and what it hands on, differ from one architecture to the next.
So one window goes through the runner with its matrix products left out, which takes little time and
reads no matrix, and the arrays are counted on the way.
"""

from collections.abc import Sequence

import numpy as np

from ggufkit.calibration.inputs import Inputs, Piece
from ggufkit.calibration.matrices import head_of
from ggufkit.calibration.sample import Sample
from ggufkit.calibration.sensitivity import groups_of
from ggufkit.calibration.walk import Workers
from ggufkit.kernels import Array
from ggufkit.quant.codec import Floats
from ggufkit.runner.layer import Step
from ggufkit.runner.model import Runner
from ggufkit.runner.weights import Weights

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
