"""deepseek41. Its residual is several streams, to which a few layers add rows of the n-gram table.
Hyper-connections lead into and out of each block: pooled attention, then experts."""

from dataclasses import replace

from ggufkit.errors import UnsupportedError
from ggufkit.quant.codec import Floats
from ggufkit.runner.activations import clamped, swiglu
from ggufkit.runner.feed_forward import experts, shared_expert
from ggufkit.runner.hyper_connections import connected, gathered, spread
from ggufkit.runner.layer import Layer
from ggufkit.runner.masks import Window
from ggufkit.runner.ngrams import engram
from ggufkit.runner.pooled_attention import attend_to_pools, pool_size
from ggufkit.runner.rope import rope_of
from ggufkit.runner.routers import Balanced, Gating

_ROUTER = Balanced(Gating.ROOT_OF_SOFTPLUS, least_sum=1e-20, normalises_one=False)


def begin(layer: Layer, embeddings: Floats) -> Floats:
    if layer.keys.integer("nextn_predict_layers", 0):
        raise UnsupportedError("the reference runner lacks MTP blocks in deepseek41")
    return spread(layer, embeddings)


def block(layer: Layer, streams: Floats) -> Floats:
    if layer.number in layer.keys.integers("ple.layers", []):
        streams = streams + engram(layer, streams)
    streams = connected(layer, "hc_attn", streams, _attend)
    return connected(layer, "hc_ffn", streams, _feed_forward)


def end(layer: Layer, streams: Floats) -> Floats:
    return layer.norm("output_norm", gathered(layer, streams))


def _attend(layer: Layer, x: Floats) -> Floats:
    """Only a layer with pools looks far back, and so turns slowly and is stretched."""
    keys, far = layer.keys.under("attention"), pool_size(layer) > 0
    rope = rope_of(layer, neighbours=True, stretched=far)
    base = keys.number("compress_rope_freq_base") if far else rope.base
    rope = replace(rope, base=base, magnitude=1.0, trailing=True)
    window = Window(keys.integer("sliding_window"))
    return attend_to_pools(layer, layer.norm("attn_norm", x), rope=rope, mask=window)


def _feed_forward(layer: Layer, x: Floats) -> Floats:
    limit = layer.own_number("swiglu_clamp_exp")
    shared_limit = layer.own_number("swiglu_clamp_shexp", limit)
    normed = layer.norm("ffn_norm", x)
    routed = experts(layer, normed, _ROUTER, clamped(swiglu, limit))
    return routed + shared_expert(layer, normed, clamped(swiglu, shared_limit))
