"""qwen4exp's n-gram layer: rows of the table, let into each stream as far as they suit it."""

import numpy as np

from ggufkit.ngram.geometry import Geometry
from ggufkit.ngram.hashing import Hasher, rows_of
from ggufkit.ngram.table import Table
from ggufkit.quant import codec
from ggufkit.quant.codec import Floats
from ggufkit.runner.layer import Layer, causal_convolution, sigmoid, silu
from ggufkit.text.corpus import BREAK


def ngram_layer(layer: Layer, streams: Floats) -> Floats:
    """What to add to [sequence, token, stream, value]."""
    geometry, table, scale = layer.step.weights.table
    rows = _rows(layer, geometry, table) * scale
    key = layer.norm("ple_norm_key", layer.linear("ple_key", rows).reshape(streams.shape))
    query = layer.norm("ple_norm_query", streams)
    match = (key * query).sum(axis=-1, keepdims=True) * streams.shape[-1] ** -0.5
    gate = sigmoid(np.sign(match) * np.sqrt(np.maximum(np.abs(match), 1e-6)))
    gated = layer.linear("ple_value", rows)[:, :, None] * gate
    wide = layer.norm("ple_norm_conv", gated).reshape(*streams.shape[:2], -1)
    smoothed = silu(causal_convolution(layer, "ple_conv1d", wide, dilation=geometry.ngram_size))
    return gated + smoothed.reshape(streams.shape)


def _rows(layer: Layer, geometry: Geometry, table: Table) -> Floats:
    """[sequence, token, all heads' rows end to end]. Only those rows are read."""
    tokens = layer.step.tokens
    with_history = layer.with_past("tokens", tokens, keep=geometry.ngram_size - 1, blank=BREAK)
    ids = [rows_of(geometry, Hasher(geometry)(each)[-tokens.shape[1] :]) for each in with_history]
    wanted, places = np.unique(ids, return_inverse=True)
    values = codec.decode(table.row_type, table.gather(layer.step.weights.opener, wanted))
    return values.reshape(len(wanted), -1)[places.ravel()].reshape(*tokens.shape, -1)
