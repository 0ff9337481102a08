"""The gated delta net: linear attention that keeps one matrix for each head, and edits it."""

from collections.abc import Callable

import numpy as np

from ggufkit.quant.codec import Floats
from ggufkit.runner.layer import Layer, causal_convolution, rms_norm, sigmoid, silu, split_heads


def delta_net(layer: Layer, x: Floats, output_gate: Callable[[Floats], Floats] = silu) -> Floats:
    size, key_heads = layer.keys.integer("ssm.state_size"), layer.keys.integer("ssm.group_count")
    repeats = layer.size("ssm.time_step_rank", len(layer.values("ssm_a"))) // key_heads
    mixed, z = _inputs(layer, x, size, key_heads)
    heads = split_heads(silu(causal_convolution(layer, "ssm_conv1d", mixed)), size)
    q, k, v = np.split(heads, [key_heads, 2 * key_heads], axis=2)
    q, k = (rms_norm(each, layer.epsilon / size) * size**-0.5 for each in (q, k))  # unit length

    if layer.has("ssm_ba"):  # Qwen3-Next: the value heads of one key head are neighbours
        both = layer.linear("ssm_ba", x).reshape(*x.shape[:2], key_heads, 2, repeats)
        beta, alpha = (both[..., i, :].reshape(*x.shape[:2], -1) for i in (0, 1))
        q, k = (np.repeat(each, repeats, axis=2) for each in (q, k))
    else:  # later converters tile them
        beta, alpha = layer.linear("ssm_beta", x), layer.linear("ssm_alpha", x)
        q, k = (np.tile(each, (repeats, 1)) for each in (q, k))
    decay = np.exp(np.logaddexp(0, alpha + layer.values("ssm_dt.bias")) * layer.values("ssm_a"))

    y = _recur(layer, q * size**-0.5, k, v, decay, sigmoid(beta))
    y = layer.norm("ssm_norm", y) * output_gate(split_heads(z, size))
    return layer.linear("ssm_out", y.reshape(*x.shape[:2], -1))


def _inputs(layer: Layer, x: Floats, size: int, key_heads: int) -> tuple[Floats, Floats]:
    """Queries, keys and values side by side; and the input of the output gate."""
    if not layer.has("ssm_in"):
        return layer.linear("attn_qkv", x), layer.linear("attn_gate", x)
    by_head = layer.linear("ssm_in", x).reshape(*x.shape[:2], key_heads, -1)
    parts = np.split(by_head, [size, 2 * size, size + by_head.shape[-1] // 2], axis=-1)
    *mixed, z = (part.reshape(*x.shape[:2], -1) for part in parts)
    return np.concatenate(mixed, axis=-1), z


def _recur(layer: Layer, q: Floats, k: Floats, v: Floats, decay: Floats, rate: Floats) -> Floats:
    """The state maps keys to values. Each token fades it, then corrects what its key recalls."""
    sequences, tokens, heads, size = v.shape
    state = layer.recall("state", np.zeros((sequences, heads, size, size), np.float32))
    y = np.empty_like(v)
    for t in range(tokens):
        state *= decay[:, t, :, None, None]
        correction = (v[:, t, :, None] - k[:, t, :, None] @ state) * rate[:, t, :, None, None]
        state += k[:, t, :, :, None] * correction
        y[:, t] = (q[:, t, :, None] @ state)[:, :, 0]
    layer.remember("state", state)
    return y
