"""qwen4exp: the blocks of qwen3next, with an n-gram table and an indexer for sparse attention.

The residual is several streams, [sequence, token, stream, value]. In place of plain norms, a
hyper-connection mixes the streams into one input, and adds the output back to each of them.
"""

from collections.abc import Callable

import numpy as np

from ggufkit.kernels import Array
from ggufkit.quant.codec import Floats
from ggufkit.runner.architectures.qwen3next import delta_net, is_recurrent
from ggufkit.runner.attention import attend, causal, rope_of
from ggufkit.runner.feed_forward import feed_forward
from ggufkit.runner.layer import Layer, flatten, sigmoid, silu, split_heads, top_k_mask
from ggufkit.runner.ngrams import ngram_layer


def begin(layer: Layer, embeddings: Floats) -> Floats:
    limit = len(layer.vector("output_hc_norm.weight")) // embeddings.shape[-1]
    streams = layer.bounded_integer("hyper_connection.count", limit)
    return np.repeat(embeddings[:, :, None], streams, axis=2)


def block(layer: Layer, streams: Floats) -> Floats:
    if layer.number in layer.keys.integers("ple.layers", []):
        streams = streams + ngram_layer(layer, streams)
    streams = _hyper_connection(layer, "hc_attn", streams, _mix_tokens)
    return _hyper_connection(layer, "hc_ffn", streams, feed_forward)


def end(layer: Layer, streams: Floats) -> Floats:
    return _mix_streams(layer, "output_hc", streams)[0]


def _mix_streams(layer: Layer, name: str, streams: Floats) -> tuple[Floats, Floats]:
    """Return the gated mean of the normalised streams, and the input of the gate's projection."""
    normed = layer.norm(f"{name}_norm", streams)
    wide = flatten(normed) / streams.shape[2]
    gate = sigmoid(layer.linear(f"{name}_up", silu(layer.linear(f"{name}_down", wide))))
    return (normed * gate.reshape(streams.shape)).mean(axis=2), wide


def _hyper_connection(
    layer: Layer, name: str, streams: Floats, inner: Callable[[Layer, Floats], Floats]
) -> Floats:
    x, wide = _mix_streams(layer, name, streams)
    weights = 2 * sigmoid(layer.linear(f"{name}_inject", wide))
    return streams + inner(layer, x)[:, :, None] * weights[..., None]


def _mix_tokens(layer: Layer, x: Floats) -> Floats:
    if is_recurrent(layer):
        return delta_net(layer, x, sigmoid)
    sparse = layer.has("indexer.q_proj") and layer.integer("attention.compress_ratios", 0)
    return attend(layer, x, mask=_indexer_mask if sparse else causal, gated=True)


def _indexer_mask(layer: Layer, x: Floats) -> Array:
    """Return the sparse attention mask. The indexer scores earlier tokens in pools of a few
    consecutive ones. Each query sees its top-k pools, and the newest, incomplete pool."""
    pool = layer.integer("attention.compress_ratios")
    size = layer.keys.integer("attention.indexer.key_length")
    rope, positions = rope_of(layer), layer.step.positions
    raw = layer.with_past("indexer keys", layer.linear("indexer.k_proj", x))
    pools = raw.shape[1] // pool
    k = raw[:, : pools * pool].reshape(len(x), pools, pool, size).mean(axis=2)
    k = rope.rotate(layer.norm("indexer.k_norm", k)[:, :, None], np.arange(pools) * pool)[:, :, 0]
    q = layer.norm("indexer.q_norm", split_heads(layer.linear("indexer.q_proj", x), size))
    q = rope.rotate(q, positions)

    scores = np.zeros((*x.shape[:2], pools + 1), np.float32)
    for head in range(q.shape[2]):
        scores[..., :pools] += np.maximum(q[:, :, head] @ k.transpose(0, 2, 1), 0)
    unfilled = np.arange(pools + 1) >= (positions[:, None] + 1) // pool
    count = layer.keys.integer("attention.indexer.top_k") // pool
    chosen = unfilled | top_k_mask(np.where(unfilled, -np.inf, scores), count)
    visible: Array = np.take(chosen, np.arange(raw.shape[1]) // pool, axis=-1) & causal(layer, x)
    return visible
