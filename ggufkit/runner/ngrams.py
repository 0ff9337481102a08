"""The layers that look up hashed n-gram embeddings in the table, to add to the residual.

In these models the residual is several parallel streams, [sequence, token, stream, value]. A
token's table rows are projected to one value vector, and to a key for each stream. Each stream
receives the value, gated by its dot product with that key.
"""

import numpy as np

from ggufkit.errors import UnsupportedError
from ggufkit.quant import codec
from ggufkit.quant.codec import Floats
from ggufkit.runner.layer import Layer, flatten, rms_norm, sigmoid, silu, split_heads
from ggufkit.table.hashing import Hasher, rows_of
from ggufkit.text.corpus import BREAK


def ngram_layer(layer: Layer, streams: Floats) -> Floats:
    """Return qwen4exp's update to the streams: the gated value plus a causal convolution of it."""
    geometry, _, scale = layer.step.weights.table
    rows = _look_up(layer) * scale
    key = layer.norm("ple_norm_key", layer.linear("ple_key", rows).reshape(streams.shape))
    query = layer.norm("ple_norm_query", streams)
    gated = layer.linear("ple_value", rows)[:, :, None] * _gate(key, query)
    wide = flatten(layer.norm("ple_norm_conv", gated))
    smoothed = silu(layer.convolve("ple_conv1d", wide, dilation=geometry.ngram_size))
    return gated + smoothed.reshape(streams.shape)


def engram(layer: Layer, streams: Floats) -> Floats:
    """Return deepseek41's update to the streams: the gated value. `engram_kv` projects the table
    rows to all the keys, followed by the value."""
    *_, scale = layer.step.weights.table
    if scale != 1:
        raise UnsupportedError("the reference runner lacks a scale for deepseek41's table")
    module = layer.keys.integers("ple.layers").index(layer.number)
    both = layer.linear("engram_kv", _look_up(layer, module))
    keys, value = np.split(split_heads(both, streams.shape[-1]), [streams.shape[2]], axis=2)
    weight = layer.vector("engram_gate.weight").reshape(streams.shape[2:])
    return value * _gate(rms_norm(keys, layer.epsilon) * weight, rms_norm(streams, layer.epsilon))


def _gate(key: Floats, query: Floats) -> Floats:
    match = (key * query).sum(axis=-1, keepdims=True) * key.shape[-1] ** -0.5
    return sigmoid(np.sign(match) * np.sqrt(np.maximum(np.abs(match), 1e-6)))


def _look_up(layer: Layer, module: int = 0) -> Floats:
    """Read the table rows that each token's n-grams hash to, and concatenate them for each token.

    If several layers use the table, each has separate heads, and `module` says which it is."""
    tokens, (geometry, table, _) = layer.step.tokens, layer.step.weights.table
    with_history = layer.with_past("tokens", tokens, keep=geometry.ngram_size - 1, blank=BREAK)
    ids = [rows_of(geometry, Hasher(geometry)(each)[-tokens.shape[1] :]) for each in with_history]
    rows = np.split(np.array(ids), geometry.modules, axis=-1)[module]
    wanted, inverse = np.unique(rows, return_inverse=True)
    values = codec.decode(table.row_type, table.gather(layer.step.weights.opener, wanted))
    return values.reshape(len(wanted), -1)[inverse.ravel()].reshape(*tokens.shape, -1)
