"""Which tokens a query may see. A mask is [sequence, query, key], or broadcasts to that."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ggufkit.errors import UnsupportedError
from ggufkit.kernels import Array
from ggufkit.quant.codec import Floats
from ggufkit.runner.layer import Layer, among_best, split_heads
from ggufkit.runner.rope import rope_of

Mask = Callable[[Layer, Floats], Array]  # from the attention block's input
_HEAD_KEYS = ("attention.key_length", "attention.value_length", "rope.dimension_count")


def causal(layer: Layer, x: Floats) -> Array:
    return np.arange(layer.step.stop) <= layer.step.positions[:, None]


@dataclass(frozen=True)
class Window:
    size: int  # the query's own token included

    def __call__(self, layer: Layer, x: Floats) -> Array:
        if self.size < 1:
            raise ValueError(f"the sliding window holds {self.size} tokens")
        ages = layer.step.positions[:, None] - np.arange(layer.step.stop)
        return (ages >= 0) & (ages < self.size)


def window_of(layer: Layer, period: int) -> Window | None:
    """None if this layer sees everything. Unless the keys say otherwise, the last of each `period`
    layers does."""
    keys, pattern = layer.keys, "attention.sliding_window_pattern"
    for key in _HEAD_KEYS:
        usual = keys.integer(key, layer.head_size)
        if keys.integer(f"{key}_swa", usual) != usual:
            raise UnsupportedError(f"the reference runner lacks a {key} that varies by layer")
    if layer.is_array(pattern):
        slides = bool(layer.own(pattern))
    else:
        period = keys.integer(pattern, period)
        slides = not period or ((layer.number or 0) + 1) % period > 0
    return Window(keys.integer("attention.sliding_window")) if slides else None


def indexed(layer: Layer, x: Floats) -> Array:
    """Qwen's indexer. Earlier tokens are scored in pools of a few. A query keeps its best pools,
    and the tokens that do not yet fill one."""
    pool = layer.own("attention.compress_ratios")
    size = layer.keys.integer("attention.indexer.key_length")
    rope, positions = rope_of(layer), layer.step.positions
    raw = layer.with_past("indexer keys", layer.linear("indexer.k_proj", x))
    pools = raw.shape[1] // pool
    k = layer.norm(
        "indexer.k_norm", raw[:, : pools * pool].reshape(len(x), pools, pool, size).mean(axis=2)
    )
    k = rope.turn(k[:, :, None], np.arange(pools) * pool)[:, :, 0]
    q = layer.norm("indexer.q_norm", split_heads(layer.linear("indexer.q_proj", x), size))
    q = rope.turn(q, positions)

    scores = np.zeros((*x.shape[:2], pools + 1), np.float32)
    for head in range(q.shape[2]):
        scores[..., :pools] += np.maximum(q[:, :, head] @ k.transpose(0, 2, 1), 0)
    unfilled = np.arange(pools + 1) >= (positions[:, None] + 1) // pool
    count = layer.keys.integer("attention.indexer.top_k") // pool
    chosen = unfilled | among_best(np.where(unfilled, -np.inf, scores), count)
    visible: Array = np.take(chosen, np.arange(raw.shape[1]) // pool, axis=-1) & causal(layer, x)
    return visible
