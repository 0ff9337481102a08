"""Feed-forward networks, dense or as a mixture of experts, with their activations and routers."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ggufkit.errors import UnsupportedError
from ggufkit.kernels import Array
from ggufkit.quant.codec import Floats
from ggufkit.runner.layer import Layer, Picks, Routed, sigmoid, silu, softmax, top_k, top_k_mask

# An activation combines the outputs of ffn_gate and ffn_up.
Activation = Callable[[Floats, Floats], Floats]
# A router takes [token, expert] scores, and returns the top-k experts and weights as [token, k].
Router = Callable[[Layer, Floats], tuple[Array, Floats]]


def swiglu(gate: Floats, up: Floats) -> Floats:
    product = silu(gate)
    product *= up
    return product


def geglu(gate: Floats, up: Floats) -> Floats:
    """Return GELU(gate) * up, with the tanh approximation of GELU.

    On a CPU, llama.cpp looks GELU up in an f16 table, which the runner does not imitate. That
    changes a tiny gemma3 model's logits by 2e-3 to 8e-3."""
    inner = math.sqrt(2 / math.pi) * gate * (1 + 0.044715 * gate * gate)
    return 0.5 * gate * (1 + np.tanh(inner)) * up  # type: ignore[no-any-return]


def clamped(activation: Activation, limit: float) -> Activation:
    """Wrap an activation so that `gate` is at most `limit` and `up` is within +/-`limit`. A limit
    of 0 means no clamping."""
    if limit <= 0:
        return activation
    return lambda gate, up: activation(np.minimum(gate, limit), np.clip(up, -limit, limit))


def softmax_router(layer: Layer, scores: Floats) -> tuple[Array, Floats]:
    """Pick the experts with the highest scores, and weigh them by the softmax of those scores."""
    if layer.keys.integer("expert_group_count", 0) > 1:
        raise UnsupportedError("the reference runner lacks groups of experts in this architecture")
    picks = top_k(scores, layer.integer("expert_used_count"))
    return picks, softmax(np.take_along_axis(scores, picks, axis=-1))


def sqrt_softplus(scores: Floats) -> Floats:
    return np.sqrt(np.logaddexp(0, scores))


Gating = Callable[[Floats], Floats]
# These are the values of the key `expert_gating_func`.
_GATINGS: dict[int, Gating] = {1: softmax, 2: sigmoid, 4: sqrt_softplus}


@dataclass(frozen=True)
class BiasedRouter:
    """DeepSeek's router, in which a load-balancing bias affects which experts are picked but not
    their weights. The choice may be limited to the best few groups of experts."""

    default_gating: Gating  # for a file whose `expert_gating_func` is absent or 0
    min_sum: float = 2.0**-14  # the least divisor in normalising: f16's smallest normal number
    normalises_top_1: bool = True  # whether weights are normalised when only one expert is picked

    def __call__(self, layer: Layer, scores: Floats) -> tuple[Array, Floats]:
        code = layer.keys.integer("expert_gating_func", 0)
        if code and code not in _GATINGS:
            raise UnsupportedError(f"the reference runner lacks the expert gating function {code}")
        biased = gates = _GATINGS.get(code, self.default_gating)(scores)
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
        if layer.keys.flag("expert_weights_norm", False) and (several or self.normalises_top_1):
            weights /= np.maximum(weights.sum(axis=-1, keepdims=True), self.min_sum)
        return picks, weights * (layer.keys.number("expert_weights_scale", 0.0) or 1.0)


def feed_forward(layer: Layer, x: Floats) -> Floats:
    """Run the layer's dense network, or its routed experts and any shared expert."""
    if not layer.has("ffn_gate_inp"):
        return mlp(layer, x)
    y = experts(layer, x, softmax_router)
    if layer.has("ffn_up_shexp"):
        shared = mlp(layer, x, suffix="_shexp")
        if layer.has("ffn_gate_inp_shexp"):
            shared *= sigmoid(layer.linear("ffn_gate_inp_shexp", x))
        y = y + shared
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
    """Run one gated MLP, whose tensor names end in `suffix`, such as `_shexp`.

    If the tensor `fused` exists, it holds the rows of ffn_gate followed by those of ffn_up."""

    def expand() -> Floats:
        if layer.has(fused + suffix):
            return activation(*np.split(layer.linear(fused + suffix, x, routed), 2, axis=-1))
        gate, up = (layer.linear(name + suffix, x, routed) for name in ("ffn_gate", "ffn_up"))
        return activation(gate, up)

    hidden = expand() if routed else layer.step.reuse(f"mlp{suffix}", expand)
    return layer.linear(f"ffn_down{suffix}", hidden, routed)


def experts(layer: Layer, x: Floats, router: Router, activation: Activation = swiglu) -> Floats:
    """Run the routed experts, dequantizing each picked expert once for all of its tokens."""
    return layer.step.reuse("experts", lambda: _sum_experts(layer, x, router, activation))


def _sum_experts(layer: Layer, x: Floats, router: Router, activation: Activation) -> Floats:
    flat = x.reshape(-1, x.shape[-1])
    scores = layer.linear("ffn_gate_inp", flat)
    picks, router_weights = router(layer, scores.copy())
    layer.step.on_routing(layer.number, picks)
    y, min_tokens = np.zeros_like(flat), layer.step.tokens_per_expert
    totals = router_weights.sum(axis=1)
    scores -= scores.mean(axis=1, keepdims=True)
    for expert in range(scores.shape[1]) if min_tokens else np.unique(picks).tolist():
        tokens, rank = np.nonzero(picks == expert)
        weights = router_weights[tokens, rank]
        if len(tokens) < min_tokens:  # See `Step.tokens_per_expert`.
            nearest = top_k(scores[:, expert], min_tokens)
            extra = nearest[~np.isin(nearest, tokens)][: min_tokens - len(tokens)]
            tokens, weights = np.concatenate([tokens, extra]), np.pad(weights, (0, len(extra)))
        routed = Routed(expert, Picks(tokens, weights, totals[tokens]))
        output = mlp(layer, flat[tokens], activation, suffix="_exps", routed=routed)
        y[tokens] += output * weights[:, None]
    return y.reshape(x.shape)
