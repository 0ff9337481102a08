"""Feed-forward blocks: one gated network, routed experts, and the expert that all tokens share."""

import numpy as np

from ggufkit.quant.codec import Floats
from ggufkit.runner.activations import Activation, swiglu
from ggufkit.runner.layer import Layer, Routed, best, sigmoid
from ggufkit.runner.routers import Router, softmax_of_best


def feed_forward(layer: Layer, x: Floats) -> Floats:
    """Whichever of them the layer has tensors for."""
    if not layer.has("ffn_gate_inp"):
        return dense(layer, x)
    y = experts(layer, x, softmax_of_best)
    if layer.has("ffn_up_shexp"):
        shared = shared_expert(layer, x)
        if layer.has("ffn_gate_inp_shexp"):
            shared *= sigmoid(layer.linear("ffn_gate_inp_shexp", x))
        y += shared
    return y


def dense(layer: Layer, x: Floats, activation: Activation = swiglu, fused: bool = False) -> Floats:
    """With `fused`, ffn_up holds the gate's rows and then its own."""
    return _gated(layer, "", x, activation, "up" if fused else "gate_up")


def shared_expert(layer: Layer, x: Floats, activation: Activation = swiglu) -> Floats:
    return _gated(layer, "_shexp", x, activation)


def experts(layer: Layer, x: Floats, router: Router, activation: Activation = swiglu) -> Floats:
    """Each expert that some token picks is decoded once, and serves all of its tokens."""
    flat = x.reshape(-1, x.shape[-1])
    scores = layer.linear("ffn_gate_inp", flat)
    picks, shares = router(layer, scores.copy())
    layer.step.on_routing(layer.number or 0, picks)
    y, least = np.zeros_like(flat), layer.step.tokens_per_expert
    scores -= scores.mean(axis=1, keepdims=True)
    for expert in range(scores.shape[1]) if least else np.unique(picks).tolist():
        tokens, rank = np.nonzero(picks == expert)
        own = shares[tokens, rank]
        if len(tokens) < least:
            nearest = best(scores[:, expert], least)
            extra = nearest[~np.isin(nearest, tokens)][: least - len(tokens)]
            tokens, own = np.concatenate([tokens, extra]), np.pad(own, (0, len(extra)))
        output = _gated(layer, "_exps", flat[tokens], activation, routed=Routed(expert, own))
        y[tokens] += output * own[:, None]
    return y.reshape(x.shape)


def _gated(
    layer: Layer,
    kind: str,
    x: Floats,
    activation: Activation,
    both: str = "gate_up",
    routed: Routed | None = None,
) -> Floats:
    if layer.has(f"ffn_{both}{kind}"):
        gate, up = np.split(layer.linear(f"ffn_{both}{kind}", x, routed), 2, axis=-1)
    else:
        gate, up = (layer.linear(f"ffn_{name}{kind}", x, routed) for name in ("gate", "up"))
    return layer.linear(f"ffn_down{kind}", activation(gate, up), routed)
