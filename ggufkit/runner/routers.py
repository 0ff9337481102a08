"""How a token's scores become its experts, and their shares in its output."""

import enum
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ggufkit.errors import UnsupportedError
from ggufkit.kernels import Array
from ggufkit.quant.codec import Floats
from ggufkit.runner.layer import Layer, among_best, best, sigmoid, softmax

# From [token, expert] scores, the picks and their shares, both [token, rank].
Router = Callable[[Layer, Floats], tuple[Array, Floats]]
_LEAST_HALF = 2.0**-14  # the smallest normal f16


class Gating(enum.IntEnum):
    """The values of the key `expert_gating_func`."""

    SOFTMAX = 1
    SIGMOID = 2
    ROOT_OF_SOFTPLUS = 4


_GATES: dict[int, Callable[[Floats], Floats]] = {
    Gating.SOFTMAX: softmax,
    Gating.SIGMOID: sigmoid,
    Gating.ROOT_OF_SOFTPLUS: lambda scores: np.sqrt(np.logaddexp(0, scores)),
}


def softmax_of_best(layer: Layer, scores: Floats) -> tuple[Array, Floats]:
    if layer.keys.integer("expert_group_count", 0) > 1:
        raise UnsupportedError("the reference runner lacks groups of experts in this architecture")
    picks = best(scores, layer.own("expert_used_count"))
    return picks, softmax(np.take_along_axis(scores, picks, axis=-1))


@dataclass(frozen=True)
class Balanced:
    """DeepSeek's router. A bias that evens out the load has a say in the picks, but not in their
    shares. The picks may be confined to the best few groups of experts."""

    gating: Gating  # where the keys name none
    least_sum: float = _LEAST_HALF  # by which the shares are divided
    normalises_one: bool = True  # whether a lone pick's share is made 1

    def __call__(self, layer: Layer, scores: Floats) -> tuple[Array, Floats]:
        gating = layer.keys.integer("expert_gating_func", 0) or self.gating
        if gating not in _GATES:
            raise UnsupportedError(
                f"the reference runner lacks the expert gating function {gating}"
            )
        merits = gates = _GATES[gating](scores)
        if layer.has("exp_probs_b", "bias"):
            merits = gates + layer.values("exp_probs_b.bias")
        picks = best(_in_best_groups(layer, merits), layer.own("expert_used_count"))
        shares = np.take_along_axis(gates, picks, axis=-1)
        several = picks.shape[1] > 1
        if layer.keys.flag("expert_weights_norm", False) and (several or self.normalises_one):
            shares /= np.maximum(shares.sum(axis=-1, keepdims=True), self.least_sum)
        return picks, shares * (layer.keys.number("expert_weights_scale", 0.0) or 1.0)


def _in_best_groups(layer: Layer, merits: Floats) -> Floats:
    """A group is as good as its two best experts together."""
    if (groups := layer.keys.integer("expert_group_count", 0)) <= 1:
        return merits
    grouped = merits.reshape(len(merits), groups, -1)
    worth = np.sort(grouped, axis=-1)[..., -2:].sum(axis=-1)
    kept = among_best(worth, layer.keys.integer("expert_group_used_count"))
    return np.where(kept[..., None], grouped, -np.inf).reshape(merits.shape)
