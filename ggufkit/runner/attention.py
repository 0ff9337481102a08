"""Softmax attention with rotary positions. The architecture gives the mask and the rotation."""

import numpy as np

from ggufkit.kernels import Array
from ggufkit.quant.codec import Floats
from ggufkit.runner.layer import Layer, sigmoid, softmax, split_heads
from ggufkit.runner.masks import Mask, causal
from ggufkit.runner.rope import Rope, rope_of

_QUERIES_AT_ONCE = 128


def attend(
    layer: Layer,
    x: Floats,
    *,
    rope: Rope | None = None,
    mask: Mask = causal,
    scale: float = 0.0,
    sinks: Floats | None = None,
    gated: bool = False,
) -> Floats:
    """`rope` is by default the keys' own, and `scale` one over the root of the head's size. With
    `gated`, each query head comes with a gate for its output."""
    heads, size, rope = layer.own("attention.head_count"), layer.head_size, rope or rope_of(layer)
    q, k, v = _project(layer, x, heads * size * (2 if gated else 1))
    q, *gate = np.split(q.reshape(*x.shape[:2], heads, -1), 2 if gated else 1, axis=-1)
    k = split_heads(k, size)
    v = v.reshape(*k.shape[:3], -1)
    if layer.has("attn_q_norm"):
        q, k = layer.norm("attn_q_norm", q), layer.norm("attn_k_norm", k)
    q, k = (rope.turn(each, layer.step.positions) for each in (q, k))
    k, v = layer.with_past("keys", k), layer.with_past("values", v)
    y = weighted_values(q * (scale or size**-0.5), k, v, mask(layer, x), sinks)
    if gated:
        y *= sigmoid(gate[0])
    return layer.linear("attn_output", y.reshape(*x.shape[:2], -1))


def _project(layer: Layer, x: Floats, q_width: int) -> list[Floats]:
    if not layer.has("attn_qkv"):
        return [layer.linear(f"attn_{name}", x) for name in "qkv"]
    q, rest = np.split(layer.linear("attn_qkv", x), [q_width], axis=-1)
    return [q, *np.split(rest, 2, axis=-1)]


def weighted_values(
    q: Floats, k: Floats, v: Floats, visible: Array, sinks: Floats | None = None
) -> Floats:
    """All are [sequence, token, head, dimension], and several query heads share each key head.
    A head's sink is the score of one more key, whose value is zero."""
    visible = np.broadcast_to(visible, (*q.shape[:2], k.shape[1]))
    return np.stack([_one_sequence(*each, sinks) for each in zip(q, k, v, visible, strict=True)])


def _one_sequence(q: Floats, k: Floats, v: Floats, visible: Array, sinks: Floats | None) -> Floats:
    tokens, heads, size = q.shape
    q = q.reshape(tokens, k.shape[1], -1, size).transpose(1, 2, 0, 3)
    k, v = k.transpose(1, 2, 0)[:, None], v.transpose(1, 0, 2)[:, None]
    parts = []
    for start in range(0, tokens, _QUERIES_AT_ONCE):
        queries = slice(start, start + _QUERIES_AT_ONCE)
        wanted = np.flatnonzero(visible[queries].any(axis=0))
        seen = slice(wanted[0], wanted[-1] + 1)
        scores = q[:, :, queries] @ k[..., seen]
        scores += np.where(visible[queries, seen], np.float32(0), np.float32(-np.inf))
        parts.append(_shares(scores, sinks) @ v[:, :, seen])
    return np.concatenate(parts, axis=2).transpose(2, 0, 1, 3).reshape(tokens, heads, -1)


def _shares(scores: Floats, sinks: Floats | None) -> Floats:
    """Of [key head, query head, query, key]."""
    if sinks is None:
        return softmax(scores)
    column = np.broadcast_to(sinks.reshape(*scores.shape[:2], 1, 1), (*scores.shape[:3], 1))
    return softmax(np.concatenate([scores, column], axis=-1))[..., :-1]
