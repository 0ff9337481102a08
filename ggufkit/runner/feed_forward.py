"""Feed-forward networks, dense or as a mixture of experts, with their activations and routers."""

import enum
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ggufkit.errors import UnsupportedError
from ggufkit.kernels import Array
from ggufkit.quant.codec import Floats
from ggufkit.runner.layer import Layer, Routed, sigmoid, silu, softmax, top_k, top_k_mask

# An activation joins the outputs of ffn_gate and ffn_up.
Activation = Callable[[Floats, Floats], Floats]
# A router turns [token, expert] scores into the picked experts and their weights: [token, rank].
Router = Callable[[Layer, Floats], tuple[Array, Floats]]


def swiglu(gate: Floats, up: Floats) -> Floats:
    return silu(gate) * up


def geglu(gate: Floats, up: Floats) -> Floats:
    """Gate by GELU, in its usual form with tanh. On a CPU llama.cpp reads GELU from an f16 table,
    which the runner does not imitate. That moves a tiny gemma3's logits by 2e-3 to 8e-3."""
    inner = math.sqrt(2 / math.pi) * gate * (1 + 0.044715 * gate * gate)
    return 0.5 * gate * (1 + np.tanh(inner)) * up  # type: ignore[no-any-return]


def clamped(activation: Activation, limit: float) -> Activation:
    """Return the activation with its gate clamped from above, and `up` on both sides. A limit of 0
    means no clamp."""
    if limit <= 0:
        return activation
    return lambda gate, up: activation(np.minimum(gate, limit), np.clip(up, -limit, limit))


def softmax_router(layer: Layer, scores: Floats) -> tuple[Array, Floats]:
    """Pick the experts with the highest scores, and weigh them by the softmax of those scores."""
    if layer.keys.integer("expert_group_count", 0) > 1:
        raise UnsupportedError("the reference runner lacks groups of experts in this architecture")
    picks = top_k(scores, layer.integer("expert_used_count"))
    return picks, softmax(np.take_along_axis(scores, picks, axis=-1))


class Gating(enum.IntEnum):
    """The values of the key `expert_gating_func`."""

    SOFTMAX = 1
    SIGMOID = 2
    SQRT_SOFTPLUS = 4


_GATES: dict[int, Callable[[Floats], Floats]] = {
    Gating.SOFTMAX: softmax,
    Gating.SIGMOID: sigmoid,
    Gating.SQRT_SOFTPLUS: lambda scores: np.sqrt(np.logaddexp(0, scores)),
}


@dataclass(frozen=True)
class BiasedRouter:
    """DeepSeek's router. A load-balancing bias affects which experts are picked, but not their
    weights. The picks may be confined to the best few groups of experts."""

    default_gating: Gating
    least_sum: float = 2.0**-14  # that the weights are divided by. This is the least normal f16
    normalises_one: bool = True  # whether the weight of a token's only expert becomes 1

    def __call__(self, layer: Layer, scores: Floats) -> tuple[Array, Floats]:
        code = layer.keys.integer("expert_gating_func", 0) or self.default_gating
        if code not in _GATES:
            raise UnsupportedError(f"the reference runner lacks the expert gating function {code}")
        biased = gates = _GATES[code](scores)
        if layer.has("exp_probs_b", "bias"):
            biased = gates + layer.vector("exp_probs_b.bias")
        if (groups := layer.keys.integer("expert_group_count", 0)) > 1:
            grouped = biased.reshape(len(biased), groups, -1)
            # As in llama.cpp, a group's score is always the sum of its two best.
            group_scores = np.sort(grouped, axis=-1)[..., -2:].sum(axis=-1)
            kept = top_k_mask(group_scores, layer.keys.integer("expert_group_used_count"))
            biased = np.where(kept[..., None], grouped, -np.inf).reshape(biased.shape)
        picks = top_k(biased, layer.integer("expert_used_count"))
        weights = np.take_along_axis(gates, picks, axis=-1)
        several = picks.shape[1] > 1
        if layer.keys.flag("expert_weights_norm", False) and (several or self.normalises_one):
            weights /= np.maximum(weights.sum(axis=-1, keepdims=True), self.least_sum)
        return picks, weights * (layer.keys.number("expert_weights_scale", 0.0) or 1.0)


def feed_forward(layer: Layer, x: Floats) -> Floats:
    """Run what the layer has tensors for: a dense network, or experts and any shared expert."""
    if not layer.has("ffn_gate_inp"):
        return mlp(layer, x)
    y = experts(layer, x, softmax_router)
    if layer.has("ffn_up_shexp"):
        shared = mlp(layer, x, suffix="_shexp")
        if layer.has("ffn_gate_inp_shexp"):
            shared *= sigmoid(layer.linear("ffn_gate_inp_shexp", x))
        y += shared
    return y


def mlp(
    layer: Layer,
    x: Floats,
    activation: Activation = swiglu,
    *,
    suffix: str = "",
    fused: str = "ffn_gate_up",
    routed: Routed | None = None,
) -> Floats:
    """Run one gated network, whose tensors' names end in `suffix`. If the tensor `fused` exists,
    it holds the rows of ffn_gate and then those of ffn_up."""
    if layer.has(fused + suffix):
        gate, up = np.split(layer.linear(fused + suffix, x, routed), 2, axis=-1)
    else:
        gate, up = (layer.linear(name + suffix, x, routed) for name in ("ffn_gate", "ffn_up"))
    return layer.linear(f"ffn_down{suffix}", activation(gate, up), routed)


def experts(layer: Layer, x: Floats, router: Router, activation: Activation = swiglu) -> Floats:
    """Run the routed experts. Each one that some token picks is decoded once for all its tokens."""
    flat = x.reshape(-1, x.shape[-1])
    scores = layer.linear("ffn_gate_inp", flat)
    picks, router_weights = router(layer, scores.copy())
    layer.step.on_routing(layer.number, picks)
    y, least = np.zeros_like(flat), layer.step.tokens_per_expert
    scores -= scores.mean(axis=1, keepdims=True)
    for expert in range(scores.shape[1]) if least else np.unique(picks).tolist():
        tokens, rank = np.nonzero(picks == expert)
        weights = router_weights[tokens, rank]
        if len(tokens) < least:
            nearest = top_k(scores[:, expert], least)
            extra = nearest[~np.isin(nearest, tokens)][: least - len(tokens)]
            tokens, weights = np.concatenate([tokens, extra]), np.pad(weights, (0, len(extra)))
        routed = Routed(expert, weights)
        output = mlp(layer, flat[tokens], activation, suffix="_exps", routed=routed)
        y[tokens] += output * weights[:, None]
    return y.reshape(x.shape)
