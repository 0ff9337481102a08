"""gpt-oss: attention with sinks, through a window in every other layer; then experts. Every matrix
in a block has a bias."""

from dataclasses import replace

from ggufkit.quant.codec import Floats
from ggufkit.runner.activations import clamped, shifted_swiglu
from ggufkit.runner.attention import attend
from ggufkit.runner.feed_forward import experts
from ggufkit.runner.layer import Layer
from ggufkit.runner.masks import causal, window_of
from ggufkit.runner.rope import rope_of
from ggufkit.runner.routers import softmax_of_best

_ACTIVATION = clamped(shifted_swiglu, 7.0)


def begin(layer: Layer, embeddings: Floats) -> Floats:
    return embeddings


def block(layer: Layer, x: Floats) -> Floats:
    rope, sinks = rope_of(layer), layer.values("attn_sinks.weight")
    if window := window_of(layer, period=2):
        rope = replace(rope, base=layer.keys.number("rope.freq_base_swa", rope.base))
    x = x + attend(layer, layer.norm("attn_norm", x), rope=rope, mask=window or causal, sinks=sinks)
    return x + experts(layer, layer.norm("post_attention_norm", x), softmax_of_best, _ACTIVATION)


def end(layer: Layer, x: Floats) -> Floats:
    return layer.norm("output_norm", x)
