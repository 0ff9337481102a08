"""gpt-oss: attention with sinks, through a sliding window in every other layer, and then experts,
in MXFP4 or any other type. Every matrix in a block has a bias."""

from dataclasses import replace

from ggufkit.quant.codec import Floats
from ggufkit.runner.attention import attend, causal, rope_of, window_of
from ggufkit.runner.feed_forward import clamped, experts, softmax_router
from ggufkit.runner.layer import Layer, sigmoid


def block(layer: Layer, x: Floats) -> Floats:
    rope, sinks = rope_of(layer), layer.vector("attn_sinks.weight")
    if window := window_of(layer, period=2):
        rope = replace(rope, freq_base=layer.keys.number("rope.freq_base_swa", rope.freq_base))
    x = x + attend(
        layer, layer.pre_norm("attn_norm", x), rope=rope, mask=window or causal, sinks=sinks
    )
    normed = layer.pre_norm("post_attention_norm", x)
    return x + experts(layer, normed, softmax_router, clamped(_swiglu_oai, 7.0))


def _swiglu_oai(gate: Floats, up: Floats) -> Floats:
    """Apply OpenAI's SwiGLU, whose slope of 1.702 makes the sigmoid approximate GELU."""
    return gate * sigmoid(1.702 * gate) * (up + 1)
