"""The n-gram layers: rows of the table, let into each stream as far as they suit it."""

import numpy as np

from ggufkit.errors import UnsupportedError
from ggufkit.quant import codec
from ggufkit.quant.codec import Floats
from ggufkit.runner.layer import Layer, causal_convolution, rms_norm, sigmoid, silu, split_heads
from ggufkit.table.geometry import Geometry
from ggufkit.table.hashing import Hasher, rows_of
from ggufkit.table.reader import Table
from ggufkit.text.corpus import BREAK


def ngram_layer(layer: Layer, streams: Floats) -> Floats:
    """What qwen4exp adds to [sequence, token, stream, value]."""
    geometry, table, scale = layer.step.weights.table
    rows = _rows(layer, geometry, table) * scale
    key = layer.norm("ple_norm_key", layer.linear("ple_key", rows).reshape(streams.shape))
    query = layer.norm("ple_norm_query", streams)
    gated = layer.linear("ple_value", rows)[:, :, None] * _gate(key, query)
    wide = layer.norm("ple_norm_conv", gated).reshape(*streams.shape[:2], -1)
    smoothed = silu(causal_convolution(layer, "ple_conv1d", wide, dilation=geometry.ngram_size))
    return gated + smoothed.reshape(streams.shape)


def engram(layer: Layer, streams: Floats) -> Floats:
    """What deepseek41 adds. One matrix makes a key for each stream, and then the value."""
    geometry, table, scale = layer.step.weights.table
    if scale != 1:
        raise UnsupportedError("the reference runner lacks a scale for deepseek41's table")
    module = layer.keys.integers("ple.layers").index(layer.number or 0)
    made = layer.linear("engram_kv", _rows(layer, geometry, table, module))
    keys, value = np.split(split_heads(made, streams.shape[-1]), [streams.shape[2]], axis=2)
    weight = layer.values("engram_gate.weight").reshape(streams.shape[2:])
    return value * _gate(rms_norm(keys, layer.epsilon) * weight, rms_norm(streams, layer.epsilon))


def _gate(key: Floats, query: Floats) -> Floats:
    match = (key * query).sum(axis=-1, keepdims=True) * key.shape[-1] ** -0.5
    return sigmoid(np.sign(match) * np.sqrt(np.maximum(np.abs(match), 1e-6)))


def _rows(layer: Layer, geometry: Geometry, table: Table, module: int = 0) -> Floats:
    """[sequence, token, the rows of the module's heads end to end]. Only those rows are read."""
    tokens = layer.step.tokens
    with_history = layer.with_past("tokens", tokens, keep=geometry.ngram_size - 1, blank=BREAK)
    ids = [rows_of(geometry, Hasher(geometry)(each)[-tokens.shape[1] :]) for each in with_history]
    own = np.split(np.array(ids), geometry.modules, axis=-1)[module]
    wanted, places = np.unique(own, return_inverse=True)
    values = codec.decode(table.row_type, table.gather(layer.step.weights.opener, wanted))
    return values.reshape(len(wanted), -1)[places.ravel()].reshape(*tokens.shape, -1)
