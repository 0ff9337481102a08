"""Feed-forward blocks: one gated network, or routed experts beside an optional shared one."""

import numpy as np

from ggufkit.quant.codec import Floats
from ggufkit.runner.layer import Layer, Routed, sigmoid, silu, softmax


def feed_forward(layer: Layer, x: Floats) -> Floats:
    if not layer.has("ffn_gate_inp"):
        return _gated(layer, "", x)
    y = _routed(layer, x.reshape(-1, x.shape[-1])).reshape(x.shape)
    if layer.has("ffn_up_shexp"):
        shared = _gated(layer, "_shexp", x)
        if layer.has("ffn_gate_inp_shexp"):
            shared *= sigmoid(layer.linear("ffn_gate_inp_shexp", x))
        y += shared
    return y


def _gated(layer: Layer, kind: str, x: Floats, routed: Routed | None = None) -> Floats:
    if layer.has(f"ffn_gate_up{kind}"):
        gate, up = np.split(layer.linear(f"ffn_gate_up{kind}", x, routed), 2, axis=-1)
    else:
        gate, up = (layer.linear(f"ffn_{name}{kind}", x, routed) for name in ("gate", "up"))
    return layer.linear(f"ffn_down{kind}", silu(gate) * up, routed)


def _routed(layer: Layer, x: Floats) -> Floats:
    """Each expert that some token picks is decoded once, and serves all of its tokens."""
    scores = layer.linear("ffn_gate_inp", x)
    picks = np.argsort(-scores, axis=-1, kind="stable")[:, : layer.own("expert_used_count")]
    shares = softmax(np.take_along_axis(scores, picks, axis=-1))
    shares *= layer.keys.number("expert_weights_scale", 0.0) or 1.0
    layer.step.on_routing(layer.number or 0, picks)
    y = np.zeros_like(x)
    for expert in np.unique(picks).tolist():
        tokens, rank = np.nonzero(picks == expert)
        routed = Routed(expert, shares[tokens, rank])
        y[tokens] += _gated(layer, "_exps", x[tokens], routed) * routed.shares[:, None]
    return y
