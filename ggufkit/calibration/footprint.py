"""How much disk a calibration's activations will take.

What a block is given to multiply, and what it hands on, differ from one architecture to the next.
So one window goes through the runner with its matrix products left out, which takes little time and
reads no matrix, and the arrays are counted on the way.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ggufkit.calibration.inputs import Inputs, Piece
from ggufkit.calibration.matrices import head_of
from ggufkit.kernels import Array
from ggufkit.quant.codec import Floats
from ggufkit.runner.layer import Step
from ggufkit.runner.model import Runner
from ggufkit.runner.weights import Weights


@dataclass(frozen=True)
class Footprint:
    """Bytes for each token, by stage."""

    inputs: list[float]  # of the stage's matrices
    outputs: list[float]  # that it leaves for the next stage

    def peak(self, tokens: int, probe_tokens: Sequence[int], in_memory: int) -> int:
        """The most that lies on disk at once: what enters a stage, what leaves it, and those of its
        matrices' inputs that `in_memory` bytes do not hold.

        `probe_tokens` are by stage. They follow once the inputs have been deleted."""
        most = entering = 0.0
        for inputs, outputs, probes in zip(self.inputs, self.outputs, probe_tokens, strict=True):
            spooled = max(inputs * tokens - in_memory, 0)
            most = max(most, entering + outputs * tokens + max(spooled, outputs * probes))
            entering = outputs * (tokens + probes)
        return int(most)


class _WithoutProducts(Weights):
    def linear(self, name: str, x: Floats, expert: int | None = None, outputs: int = 0) -> Floats:
        tensor = self.tensor(f"{name}.weight")
        outputs = outputs or (tensor.rows if expert is None else tensor.shape[1])
        return np.zeros((*x.shape[:-1], outputs), np.float32)


def footprint_of(runner: Runner, window: Array) -> Footprint:
    """`window` is one sequence, as long as those that the calibration will run."""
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
    return Footprint(*([size / len(window) for size in each] for each in (inputs, outputs)))
