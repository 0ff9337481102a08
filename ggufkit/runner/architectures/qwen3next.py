"""qwen3next, qwen35 and qwen35moe: mostly gated delta nets, with gated attention every few layers.

A delta net is linear attention. In place of a KV cache it has one matrix for each head, which maps
keys to values and which every token updates.
"""

from collections.abc import Callable

import numpy as np

from ggufkit.quant.codec import Floats
from ggufkit.runner.attention import attend
from ggufkit.runner.feed_forward import feed_forward
from ggufkit.runner.layer import Layer, flatten, rms_norm, sigmoid, silu, split_heads


def block(layer: Layer, x: Floats) -> Floats:
    normed = layer.pre_norm("attn_norm", x)
    x = x + (delta_net(layer, normed) if is_recurrent(layer) else attend(layer, normed, gated=True))
    return x + feed_forward(layer, layer.pre_norm("post_attention_norm", x))


def is_recurrent(layer: Layer) -> bool:
    every = max(layer.keys.integer("full_attention_interval", 4), 1)
    return bool(layer.integer("attention.recurrent_layers", (layer.number + 1) % every))


def delta_net(layer: Layer, x: Floats, output_gate: Callable[[Floats], Floats] = silu) -> Floats:
    mixed = layer.step.reuse("delta net", lambda: _mix_heads(layer, x, output_gate))
    return layer.linear("ssm_out", mixed)


def _mix_heads(layer: Layer, x: Floats, output_gate: Callable[[Floats], Floats]) -> Floats:
    size, key_heads = layer.keys.integer("ssm.state_size"), layer.keys.integer("ssm.group_count")
    value_heads = layer.bounded_integer("ssm.time_step_rank", len(layer.vector("ssm_a")))
    repeats = value_heads // key_heads
    if layer.has("ssm_in"):  # One matrix gives q, k, v and the output gate's z, head by head.
        by_head = layer.linear("ssm_in", x).reshape(*x.shape[:2], key_heads, -1)
        parts = np.split(by_head, [size, 2 * size, size + by_head.shape[-1] // 2], axis=-1)
        q, k, v, z = map(flatten, parts)
        qkv = np.concatenate([q, k, v], axis=-1)
    else:
        qkv, z = layer.linear("attn_qkv", x), layer.linear("attn_gate", x)
    heads = split_heads(silu(layer.convolve("ssm_conv1d", qkv)), size)
    q, k, v = np.split(heads, [key_heads, 2 * key_heads], axis=2)
    q, k = (rms_norm(each, layer.epsilon / size) * size**-0.5 for each in (q, k))  # unit length

    if layer.has("ssm_ba"):  # In Qwen3-Next, the value heads of one key head are neighbours.
        both = layer.linear("ssm_ba", x).reshape(*x.shape[:2], key_heads, 2, repeats)
        beta, alpha = flatten(both[..., 0, :]), flatten(both[..., 1, :])
        q, k = (np.repeat(each, repeats, axis=2) for each in (q, k))
    else:  # Later converters order the value heads so that the key heads repeat cyclically.
        beta, alpha = layer.linear("ssm_beta", x), layer.linear("ssm_alpha", x)
        q, k = (np.tile(each, (repeats, 1)) for each in (q, k))
    decay = np.exp(np.logaddexp(0, alpha + layer.vector("ssm_dt.bias")) * layer.vector("ssm_a"))

    y = _delta_rule(layer, q * size**-0.5, k, v, decay, sigmoid(beta))
    y = layer.norm("ssm_norm", y) * output_gate(split_heads(z, size))
    return flatten(y)


def _delta_rule(
    layer: Layer, q: Floats, k: Floats, v: Floats, decay: Floats, beta: Floats
) -> Floats:
    """Run the recurrence. Each token decays the state matrix, moves the value stored under its key
    a fraction `beta` of the way to its own value, and then reads the state with its query."""
    sequences, tokens, heads, size = v.shape
    state = layer.cached("state", np.zeros((sequences, heads, size, size), np.float32))
    y = np.empty_like(v)
    for t in range(tokens):
        state *= decay[:, t, :, None, None]
        delta = (v[:, t, :, None] - k[:, t, :, None] @ state) * beta[:, t, :, None, None]
        state += k[:, t, :, :, None] * delta
        y[:, t] = (q[:, t, :, None] @ state)[:, :, 0]
    layer.cache("state", state)
    return y
