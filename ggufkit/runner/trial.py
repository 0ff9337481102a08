"""Finding out whether the runner can run a model, without reading its matrices."""

import numpy as np

from ggufkit.container.model import Model
from ggufkit.quant.codec import Floats
from ggufkit.runner.model import Runner
from ggufkit.runner.weights import Weights


class UnreadWeights(Weights):
    """Every product is zeros of the right shape."""

    def linear(self, name: str, x: Floats, expert: int | None = None, outputs: int = 0) -> Floats:
        tensor = self.tensor(f"{name}.weight")
        self.used |= {f"{name}.scale", f"{name}.bias"}
        outputs = outputs or (tensor.rows if expert is None else tensor.shape[1])
        return np.zeros((*x.shape[:-1], outputs), np.float32)


def require_runnable(model: Model) -> None:
    """Raises what a real run would, for an architecture, key or tensor that the runner lacks."""
    runner = Runner(model)
    runner.weights = UnreadWeights(model, opener=runner.weights.opener)
    runner.logits(runner.hidden(np.zeros((1, 8), np.int32)))
    runner.require_all_used()
