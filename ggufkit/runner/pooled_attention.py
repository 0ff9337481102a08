"""DeepSeek-V4.1's attention: to a window of tokens, and to a few chosen pools of the whole past.

All heads share one vector for each token or pool, which is both key and value. Only some layers
make pools, and only some choose among them. The others take the latest of each, from `Step.passed`.
"""

import numpy as np

from ggufkit.errors import UnsupportedError
from ggufkit.kernels import Array
from ggufkit.quant.codec import Floats
from ggufkit.runner.attention import weighted_values
from ggufkit.runner.layer import Layer, among_best, softmax, split_heads
from ggufkit.runner.masks import Mask
from ggufkit.runner.rope import Rope

_POOLS, _POOL_KEYS = "pools", "pool keys"  # [sequence, pool, 1, dimension]; the second to choose by
_CHOSEN, _CANDIDATES = "chosen pools", "candidate pools"  # masks, [sequence, query, pool]


def pool_size(layer: Layer) -> int:
    """In tokens. It is 0 in a layer that has only its window."""
    if (size := layer.own("attention.compress_ratios")) not in (0, 1, 2):
        raise UnsupportedError(f"the reference runner lacks pools of {size} tokens")
    return size


def attend_to_pools(layer: Layer, x: Floats, *, rope: Rope, mask: Mask) -> Floats:
    """`mask` is for the tokens."""
    step, size = layer.step, layer.head_size
    query = layer.norm("attn_q_a_norm", layer.linear("attn_q_a", x))
    kv = layer.norm("attn_kv_a_norm", layer.linear("attn_kv", x))[:, :, None]
    kv = layer.with_past("keys", rope.turn(kv, step.positions))
    visible = np.broadcast_to(mask(layer, x), (*x.shape[:2], kv.shape[1]))
    if pool_size(layer):
        pools, chosen = _chosen_pools(layer, x, query, rope)
        kv, visible = np.concatenate([kv, pools], 1), np.concatenate([visible, chosen], 2)

    q = rope.turn(split_heads(layer.linear("attn_q_b", query), size), step.positions)
    y = weighted_values(q * size**-0.5, kv, kv, visible, layer.values("attn_sinks.weight"))
    y = rope.turn(y, -step.positions)  # as the values were turned too
    groups = y.reshape(*x.shape[:2], layer.keys.integer("attention.output_group_count"), -1)
    low_rank = layer.linear_by_head("attn_output_a", groups)
    return layer.linear("attn_output_b", low_rank.reshape(*x.shape[:2], -1))


def _chosen_pools(layer: Layer, x: Floats, query: Floats, rope: Rope) -> tuple[Floats, Array]:
    number, passed = layer.number or 0, layer.step.passed
    maker, chooser = (
        max((each for each in layer.keys.integers(key) if each <= number), default=-1)
        for key in ("attention.kv_source_layers", "attention.indexer.source_layers")
    )
    sizes = {pool_size(Layer(layer.step, each)) for each in (maker, chooser, number)}
    if not 0 <= maker <= chooser or len(sizes) > 1:
        raise ValueError(f"no layer makes and chooses the pools of layer {number}")
    if number == maker:
        passed[_POOLS], passed[_POOL_KEYS] = _pools(layer, x, rope)
    if number == chooser:
        passed[_CHOSEN] = _choice(layer, x, query, rope)
    return passed[_POOLS], passed[_CHOSEN]


def _pools(layer: Layer, x: Floats, rope: Rope) -> tuple[Floats, Floats]:
    """Each dimension of a pool is a weighted mean over its tokens. Its position is the first's."""
    size, step = pool_size(layer), layer.step
    positions = np.arange(step.start // size, step.stop // size) * size

    def by_pool(name: str) -> Floats:
        """[sequence, pool, dimension, token], with the tokens that earlier steps left over."""
        values = layer.with_past(name, layer.linear(name, x), keep=size - 1)
        values = values[:, size - 1 - step.start % size :][:, : len(positions) * size]
        return values.reshape(len(x), len(positions), size, values.shape[-1]).swapaxes(2, 3)

    tokens = by_pool("attn_compressor_kv")
    if size > 1:
        tokens = tokens * softmax(by_pool("attn_compressor_gate").copy())
    pools = layer.norm("attn_compressor_norm", tokens.sum(axis=3)[:, :, None])
    keys = layer.norm("indexer.k_norm", layer.linear("indexer.attn_k", pools))
    return (
        layer.with_past(_POOLS, rope.turn(pools, positions)),
        layer.with_past(_POOL_KEYS, rope.turn(keys, positions)),
    )


def _choice(layer: Layer, x: Floats, query: Floats, rope: Rope) -> Array:
    """The indexer: its heads score each finished pool, and a query weighs those heads."""
    keys, step = layer.keys.under("attention.indexer"), layer.step
    k, weights = step.passed[_POOL_KEYS][:, :, 0].swapaxes(1, 2), layer.linear("indexer.proj", x)
    q = layer.linear("indexer.attn_q_b", query).reshape(*weights.shape, k.shape[1])
    q = rope.turn(q, step.positions)
    scores = np.zeros((*x.shape[:2], k.shape[2]), np.float32)
    for head in range(q.shape[2]):
        scores += np.maximum(q[:, :, head] @ k, 0) * weights[:, :, head, None]

    finished = (step.positions + 1) // pool_size(layer)
    eligible = np.arange(k.shape[2]) < finished[:, None]
    if _CANDIDATES in step.passed:
        eligible = eligible & step.passed[_CANDIDATES]
    scores = np.where(eligible, scores, -np.inf)
    if layer.number == keys.integer("candidate_source_layer", -1):
        step.passed[_CANDIDATES] = _candidates(layer, scores, finished)
    chosen: Array = eligible & among_best(scores, keys.integer("top_k"))
    return chosen


def _candidates(layer: Layer, scores: Floats, finished: Array) -> Array:
    """What later indexers may choose from: the blocks of pools that hold the best scores, and
    always the newest block."""
    keys = layer.keys.under("attention.indexer")
    size, count = keys.integer("candidate_block_size"), keys.integer("candidate_top_k_blocks")
    if (count - 1) * size + 1 < keys.integer("top_k"):  # llama.cpp then fills up by chance
        raise UnsupportedError("the reference runner lacks indexers with too few candidates")
    pools = np.arange(scores.shape[2])
    tops = np.maximum.reduceat(scores, pools[::size], axis=2)
    newest = np.arange(tops.shape[2]) == (finished[:, None] - 1) // size
    return np.take(among_best(np.where(newest, np.inf, tops), count), pools // size, axis=2)
