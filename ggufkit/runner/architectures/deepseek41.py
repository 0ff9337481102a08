"""deepseek41: sparse attention and then experts, each inside a hyper-connection.

The residual is several parallel streams, [sequence, token, stream, value], to which a few layers
add rows of the n-gram table. A hyper-connection replaces the usual residual connection. It feeds
its sublayer a weighted sum of the streams, with weights from the previous hyper-connection. It then
mixes the streams with each other, and adds the sublayer's output to each.

A query attends to a sliding window of tokens, and to a few pools that an indexer selects from the
whole past. A pool is a compressed KV entry for one or two tokens. All heads share one vector for
each token or pool, which is both key and value. Only some layers compute pools, and only some have
an indexer. The others reuse the latest pools and selection, from `Step.passed`.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ggufkit.errors import UnsupportedError
from ggufkit.kernels import Array
from ggufkit.quant.codec import Floats
from ggufkit.runner.attention import Rope, rope_of, sliding_window, softmax_attention
from ggufkit.runner.feed_forward import BiasedRouter, clamped, experts, mlp, sqrt_softplus, swiglu
from ggufkit.runner.layer import Layer, flatten, rms_norm, sigmoid, softmax, split_heads, top_k_mask
from ggufkit.runner.ngrams import engram

_ROUTER = BiasedRouter(sqrt_softplus, min_sum=1e-20, normalises_top_1=False)
_MAX_SINKHORN_ITERATIONS = 1000  # Real models take 20.
# These are the names in `Step.passed`.
_STREAM_WEIGHTS = "stream weights"  # [sequence, token, stream]
_POOLS, _INDEXER_KEYS = "pools", "indexer keys"  # [sequence, pool, 1, dimension]
_CHOSEN, _CANDIDATES = "chosen pools", "candidate pools"  # masks, [sequence, query, pool]


def begin(layer: Layer, embeddings: Floats) -> Floats:
    if layer.keys.integer("nextn_predict_layers", 0):
        raise UnsupportedError("the reference runner lacks MTP blocks in deepseek41")
    limit = layer.step.weights.tensor("blk.0.hc_attn_fn.weight").width // embeddings.shape[-1]
    count = layer.bounded_integer("hyper_connection.count", limit)
    weights = np.zeros((*embeddings.shape[:2], count), np.float32)
    weights[..., 0] = 1  # The first block reads the first stream.
    layer.step.passed[_STREAM_WEIGHTS] = weights
    return np.repeat(embeddings[:, :, None], count, axis=2)


def block(layer: Layer, streams: Floats) -> Floats:
    if layer.number in layer.keys.integers("ple.layers", []):
        streams = streams + engram(layer, streams)
    streams = _hyper_connection(layer, "hc_attn", streams, _attend)
    return _hyper_connection(layer, "hc_ffn", streams, _feed_forward)


def end(layer: Layer, streams: Floats) -> Floats:
    return layer.norm("output_norm", _sum_streams(layer, streams))


def _sum_streams(layer: Layer, streams: Floats) -> Floats:
    return (layer.step.passed[_STREAM_WEIGHTS][:, :, None] @ streams)[:, :, 0]


def _hyper_connection(
    layer: Layer, name: str, streams: Floats, inner: Callable[[Layer, Floats], Floats]
) -> Floats:
    count, epsilon = streams.shape[2], layer.keys.number("hyper_connection.epsilon")
    wide = rms_norm(flatten(streams), layer.epsilon)
    scales = np.repeat(layer.vector(f"{name}_scale.weight"), [count, count, count * count])
    scores = layer.linear(f"{name}_fn", wide) * scales + layer.vector(f"{name}_base.weight")
    for_input, for_output, mixing = np.split(scores, [count, 2 * count], axis=-1)

    y = inner(layer, _sum_streams(layer, streams))
    layer.step.passed[_STREAM_WEIGHTS] = sigmoid(for_input) + epsilon
    mixing = _sinkhorn(layer, mixing.reshape(*streams.shape[:3], count), epsilon)
    mixed: Floats = mixing.swapaxes(2, 3) @ streams
    return mixed + 2 * sigmoid(for_output)[..., None] * y[:, :, None]


def _sinkhorn(layer: Layer, scores: Floats, epsilon: float) -> Floats:
    """Turn [..., from, to] scores into weights whose rows and columns each sum to about 1."""
    weights = softmax(scores) + epsilon
    weights /= weights.sum(axis=-2, keepdims=True) + epsilon
    key = "hyper_connection.sinkhorn_iterations"
    for _ in range(layer.bounded_integer(key, _MAX_SINKHORN_ITERATIONS) - 1):
        for axis in (-1, -2):
            weights /= weights.sum(axis=axis, keepdims=True) + epsilon
    return weights


def _feed_forward(layer: Layer, x: Floats) -> Floats:
    def limit(key: str, default: float | None = None) -> float:
        keys = layer.keys
        return keys.numbers(key)[layer.number] if layer.is_array(key) else keys.number(key, default)

    routed_limit = limit("swiglu_clamp_exp")
    shared_limit = limit("swiglu_clamp_shexp", routed_limit)
    normed = layer.norm("ffn_norm", x)
    routed = experts(layer, normed, _ROUTER, clamped(swiglu, routed_limit))
    return routed + mlp(layer, normed, clamped(swiglu, shared_limit), suffix="_shexp")


def _attend(layer: Layer, x: Floats) -> Floats:
    keys, positions, size = layer.keys.under("attention"), layer.step.positions, layer.head_size
    # Only a layer with pools looks far back, so only its RoPE is scaled and has a separate base.
    has_pools = _pool_size(layer) > 0
    rope = rope_of(layer, interleaved=True, scaled=has_pools)
    base = keys.number("compress_rope_freq_base") if has_pools else rope.freq_base
    rope = replace(rope, freq_base=base, mscale=1.0, trailing=True)

    x = layer.norm("attn_norm", x)
    query = layer.norm("attn_q_a_norm", layer.linear("attn_q_a", x))
    kv = layer.norm("attn_kv_a_norm", layer.linear("attn_kv", x))[:, :, None]
    kv = layer.with_past("keys", rope.rotate(kv, positions))
    window = sliding_window(keys.integer("sliding_window"))
    visible = np.broadcast_to(window(layer, x), (*x.shape[:2], kv.shape[1]))
    if has_pools:
        pools, chosen = _pools_and_choice(layer, x, query, rope)
        kv, visible = np.concatenate([kv, pools], 1), np.concatenate([visible, chosen], 2)

    q = rope.rotate(split_heads(layer.linear("attn_q_b", query), size), positions)
    y = softmax_attention(q * size**-0.5, kv, kv, visible, layer.vector("attn_sinks.weight"))
    y = rope.rotate(y, -positions)  # The values are the rotated keys, so undo their rotation.
    groups = y.reshape(*x.shape[:2], keys.integer("output_group_count"), -1)
    return layer.linear("attn_output_b", flatten(layer.linear_by_head("attn_output_a", groups)))


def _pool_size(layer: Layer) -> int:
    """Return the number of tokens in one pool, or 0 for a layer that has only its window."""
    if (size := layer.integer("attention.compress_ratios")) not in (0, 1, 2):
        raise UnsupportedError(f"the reference runner lacks pools of {size} tokens")
    return size


def _pools_and_choice(layer: Layer, x: Floats, query: Floats, rope: Rope) -> tuple[Floats, Array]:
    """Return the pools and the mask of the selected ones, computed here or by an earlier layer."""
    number, passed = layer.number, layer.step.passed
    # These are the latest layers so far that compute pools, and that have an indexer.
    maker, chooser = (
        max((each for each in layer.keys.integers(key) if each <= number), default=-1)
        for key in ("attention.kv_source_layers", "attention.indexer.source_layers")
    )
    sizes = {_pool_size(Layer(layer.step, each)) for each in (maker, chooser, number) if each >= 0}
    if not 0 <= maker <= chooser or len(sizes) > 1:
        raise ValueError(f"no layer makes and chooses the pools of layer {number}")
    if number == maker:
        passed[_POOLS], passed[_INDEXER_KEYS] = _make_pools(layer, x, rope)
    if number == chooser:
        passed[_CHOSEN] = _choose_pools(layer, x, query, rope)
    return passed[_POOLS], passed[_CHOSEN]


def _make_pools(layer: Layer, x: Floats, rope: Rope) -> tuple[Floats, Floats]:
    """Return all pools so far, and the indexer's key for each. A pool is a softmax-weighted mean of
    its tokens, with separate weights for each dimension, and has its first token's position."""
    size, step = _pool_size(layer), layer.step
    positions = np.arange(step.start // size, step.stop // size) * size

    def project(name: str) -> Floats:
        """Return [sequence, pool, dimension, token], with the previous step's unpooled tokens."""
        values = layer.with_past(name, layer.linear(name, x), keep=size - 1)
        values = values[:, size - 1 - step.start % size :][:, : len(positions) * size]
        return values.reshape(len(x), len(positions), size, values.shape[-1]).swapaxes(2, 3)

    tokens = project("attn_compressor_kv")
    if size > 1:
        tokens = tokens * softmax(project("attn_compressor_gate").copy())
    pools = layer.norm("attn_compressor_norm", tokens.sum(axis=3)[:, :, None])
    keys = layer.norm("indexer.k_norm", layer.linear("indexer.attn_k", pools))
    pools, keys = rope.rotate(pools, positions), rope.rotate(keys, positions)
    return layer.with_past(_POOLS, pools), layer.with_past(_INDEXER_KEYS, keys)


def _choose_pools(layer: Layer, x: Floats, query: Floats, rope: Rope) -> Array:
    """Run the indexer, whose heads score each complete pool, and return a mask of the top k."""
    keys, step = layer.keys.under("attention.indexer"), layer.step
    k, weights = step.passed[_INDEXER_KEYS][:, :, 0].swapaxes(1, 2), layer.linear("indexer.proj", x)
    q = layer.linear("indexer.attn_q_b", query).reshape(*weights.shape, k.shape[1])
    q = rope.rotate(q, step.positions)
    scores = np.zeros((*x.shape[:2], k.shape[2]), np.float32)
    for head in range(q.shape[2]):
        scores += np.maximum(q[:, :, head] @ k, 0) * weights[:, :, head, None]

    complete = (step.positions + 1) // _pool_size(layer)
    eligible = np.arange(k.shape[2]) < complete[:, None]
    if _CANDIDATES in step.passed:
        eligible = eligible & step.passed[_CANDIDATES]
    scores = np.where(eligible, scores, -np.inf)
    if layer.number == keys.integer("candidate_source_layer", -1):
        step.passed[_CANDIDATES] = _candidates(layer, scores, complete)
    chosen: Array = eligible & top_k_mask(scores, keys.integer("top_k"))
    return chosen


def _candidates(layer: Layer, scores: Floats, complete: Array) -> Array:
    """Return a mask of the pools that later layers' indexers may select. Pools are grouped in
    blocks, and the candidates are the newest block and the blocks with the highest scores."""
    keys = layer.keys.under("attention.indexer")
    size, count = keys.integer("candidate_block_size"), keys.integer("candidate_top_k_blocks")
    if (count - 1) * size + 1 < keys.integer("top_k"):  # llama.cpp then adds arbitrary pools.
        raise UnsupportedError("the reference runner lacks indexers with too few candidates")
    pools = np.arange(scores.shape[2])
    tops = np.maximum.reduceat(scores, pools[::size], axis=2)
    newest = np.arange(tops.shape[2]) == (complete[:, None] - 1) // size
    return np.take(top_k_mask(np.where(newest, np.inf, tops), count), pools // size, axis=2)
