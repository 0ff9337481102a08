"""qwen4exp. Its residual is several streams, [sequence, token, stream, value], and it has no plain
norms: a hyper-connection mixes the streams into each block's input, and deals its output back."""

from collections.abc import Callable

import numpy as np

from ggufkit.quant.codec import Floats
from ggufkit.runner.architectures.qwen3next import is_recurrent
from ggufkit.runner.attention import attend
from ggufkit.runner.delta_net import delta_net
from ggufkit.runner.feed_forward import feed_forward
from ggufkit.runner.layer import Layer, sigmoid, silu
from ggufkit.runner.masks import causal, indexed
from ggufkit.runner.ngrams import ngram_layer


def begin(layer: Layer, embeddings: Floats) -> Floats:
    most = len(layer.values("output_hc_norm.weight")) // embeddings.shape[-1]
    return np.repeat(embeddings[:, :, None], layer.size("hyper_connection.count", most), axis=2)


def block(layer: Layer, streams: Floats) -> Floats:
    if layer.number in layer.keys.integers("ple.layers", []):
        streams = streams + ngram_layer(layer, streams)
    streams = _connected(layer, "hc_attn", streams, _mix_tokens)
    return _connected(layer, "hc_ffn", streams, feed_forward)


def end(layer: Layer, streams: Floats) -> Floats:
    return _mixed(layer, "output_hc", streams)[0]


def _mix_tokens(layer: Layer, x: Floats) -> Floats:
    if is_recurrent(layer):
        return delta_net(layer, x, sigmoid)
    sparse = layer.has("indexer.q_proj") and layer.own("attention.compress_ratios", 0)
    return attend(layer, x, mask=indexed if sparse else causal, gated=True)


def _mixed(layer: Layer, name: str, streams: Floats) -> tuple[Floats, Floats]:
    """The gated mean of the normed streams; and those streams end to end, over their number."""
    normed = layer.norm(f"{name}_norm", streams)
    wide = normed.reshape(*streams.shape[:2], -1) / streams.shape[2]
    gate = sigmoid(layer.linear(f"{name}_up", silu(layer.linear(f"{name}_down", wide))))
    return (normed * gate.reshape(streams.shape)).mean(axis=2), wide


def _connected(
    layer: Layer, name: str, streams: Floats, inner: Callable[[Layer, Floats], Floats]
) -> Floats:
    x, wide = _mixed(layer, name, streams)
    shares = 2 * sigmoid(layer.linear(f"{name}_inject", wide))
    return streams + inner(layer, x)[:, :, None] * shares[..., None]
