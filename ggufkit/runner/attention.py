"""Softmax attention, with rotary positions and Qwen's optional indexer."""

import math

import numpy as np

from ggufkit.errors import UnsupportedError
from ggufkit.kernels import Array
from ggufkit.quant.codec import Floats
from ggufkit.runner.layer import Layer, sigmoid, softmax, split_heads

_QUERIES_AT_ONCE = 128
_YARN_TURNS = (32, 1)  # over the original context: faster pairs are kept, slower ones stretched


def attend(layer: Layer, x: Floats, *, neighbours: bool = False, gated: bool = False) -> Floats:
    """`neighbours` says how dimensions pair up for rotation. With `gated`, each query head comes
    with a gate for its output."""
    heads = layer.own("attention.head_count")
    size = layer.keys.integer("attention.key_length", x.shape[-1] // heads)
    q, k, v = _project(layer, x, heads * size * (2 if gated else 1))
    q, *gate = np.split(q.reshape(*x.shape[:2], heads, -1), 2 if gated else 1, axis=-1)
    k = split_heads(k, size)
    v = v.reshape(*k.shape[:3], -1)
    if layer.has("attn_q_norm"):
        q, k = layer.norm("attn_q_norm", q), layer.norm("attn_k_norm", k)
    positions = layer.step.start + np.arange(x.shape[1])
    q, k = (rotate(layer, each, positions, size, neighbours) for each in (q, k))
    k, v = layer.with_past("keys", k), layer.with_past("values", v)

    visible = np.broadcast_to(
        np.arange(k.shape[1]) <= positions[:, None], (len(x), len(positions), k.shape[1])
    )
    if layer.has("indexer.q_proj") and layer.own("attention.compress_ratios", 0):
        visible = visible & _indexer_choice(layer, x, positions, size)
    q = q * (layer.keys.number("attention.scale", 0.0) or size**-0.5)
    y = np.stack([_weighted_values(*each) for each in zip(q, k, v, visible, strict=True)])
    if gated:
        y *= sigmoid(gate[0])
    return layer.linear("attn_output", y.reshape(*x.shape[:2], -1))


def _project(layer: Layer, x: Floats, q_width: int) -> list[Floats]:
    if not layer.has("attn_qkv"):
        return [layer.linear(f"attn_{name}", x) for name in "qkv"]
    q, rest = np.split(layer.linear("attn_qkv", x), [q_width], axis=-1)
    return [q, *np.split(rest, 2, axis=-1)]


def _weighted_values(q: Floats, k: Floats, v: Floats, visible: Array) -> Floats:
    """One sequence. Several query heads share each key head."""
    tokens, heads, size = q.shape
    q = q.reshape(tokens, k.shape[1], -1, size).transpose(1, 2, 0, 3)
    k, v = k.transpose(1, 2, 0)[:, None], v.transpose(1, 0, 2)[:, None]
    parts = []
    for start in range(0, tokens, _QUERIES_AT_ONCE):
        queries = slice(start, start + _QUERIES_AT_ONCE)
        seen = min(k.shape[-1] - tokens + queries.stop, k.shape[-1])
        scores = q[:, :, queries] @ k[..., :seen]
        scores += np.where(visible[queries, :seen], np.float32(0), np.float32(-np.inf))
        parts.append(softmax(scores) @ v[:, :, :seen])
    return np.concatenate(parts, axis=2).transpose(2, 0, 1, 3).reshape(tokens, heads, -1)


def _indexer_choice(layer: Layer, x: Floats, positions: Array, head_size: int) -> Array:
    """[sequence, query, key]. Earlier tokens are scored in pools of a few. A query keeps its best
    pools, and the tokens that do not yet fill one."""
    pool, size = (
        layer.own("attention.compress_ratios"),
        layer.keys.integer("attention.indexer.key_length"),
    )
    raw = layer.with_past("indexer keys", layer.linear("indexer.k_proj", x))
    pools = raw.shape[1] // pool
    k = layer.norm(
        "indexer.k_norm", raw[:, : pools * pool].reshape(len(x), pools, pool, size).mean(axis=2)
    )
    k = rotate(layer, k[:, :, None], np.arange(pools) * pool, head_size)[:, :, 0]
    q = layer.norm("indexer.q_norm", split_heads(layer.linear("indexer.q_proj", x), size))
    q = rotate(layer, q, positions, head_size)

    scores = np.zeros((*x.shape[:2], pools + 1), np.float32)
    for head in range(q.shape[2]):
        scores[..., :pools] += np.maximum(q[:, :, head] @ k.transpose(0, 2, 1), 0)
    unfilled = np.arange(pools + 1) >= (positions[:, None] + 1) // pool
    ranked = np.argsort(np.where(unfilled, np.inf, -scores), axis=-1, kind="stable")
    chosen = np.broadcast_to(unfilled, scores.shape).copy()
    np.put_along_axis(
        chosen, ranked[..., : layer.keys.integer("attention.indexer.top_k") // pool], True, -1
    )
    return np.take(chosen, np.arange(raw.shape[1]) // pool, axis=-1)


def rotate(
    layer: Layer, x: Floats, positions: Array, head_size: int, neighbours: bool = False
) -> Floats:
    """Turn pairs of the first dimensions of [sequence, token, head, dimension] by position.
    For text, multi-axis rotation gives every axis the same position, so it is this too."""
    dims = layer.size("rope.dimension_count", x.shape[-1], head_size)
    rates, magnitude = _rates(layer, dims)
    angles = (positions[:, None] * rates)[:, None]
    cos, sin = ((magnitude * each(angles)).astype(np.float32) for each in (np.cos, np.sin))
    first, second = (
        (slice(0, dims, 2), slice(1, dims, 2))
        if neighbours
        else (slice(dims // 2), slice(dims // 2, dims))
    )
    y = x.copy()
    y[..., first] = x[..., first] * cos - x[..., second] * sin
    y[..., second] = x[..., first] * sin + x[..., second] * cos
    return y


def _rates(layer: Layer, dims: int) -> tuple[Array, float]:
    """Radians per position for each pair, and a factor for the rotated values."""
    keys, weights = layer.keys.under("rope"), layer.step.weights
    base, pairs = keys.number("freq_base", 10000.0), np.arange(dims // 2)
    rates, magnitude = base ** (-2 * pairs / dims), keys.number("scaling.attn_factor", 1.0)
    if "rope_freqs.weight" in weights.tensors:
        rates = rates / weights.vector("rope_freqs.weight")
    factor = keys.number("scaling.factor", keys.number("scale_linear", 0.0)) or 1.0
    match keys.text("scaling.type", "linear"):
        case "none":
            return rates, magnitude
        case "linear":
            return rates / factor, magnitude
        case "yarn":
            context = keys.integer(
                "scaling.original_context_length", layer.keys.integer("context_length")
            )
            low, high = (
                dims * math.log(context / (2 * math.pi * n), base) / 2 for n in _YARN_TURNS
            )
            low, high = max(math.floor(low), 0), min(math.ceil(high), dims - 1)
            stretched = np.clip((pairs - low) / max(high - low, 1e-3), 0, 1)
            return rates * (1 - stretched + stretched / factor), magnitude * (
                1 + 0.1 * math.log(factor)
            )
        case other:
            raise UnsupportedError(f"the runner lacks the rope scaling {other!r}")
