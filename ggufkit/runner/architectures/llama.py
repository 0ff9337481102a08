"""llama, qwen2, qwen3, qwen3moe and granitemoe: attention, then a dense network or experts.

They differ in which tensors they have, in how RoPE pairs dimensions, and in Granite's scales.
"""

from ggufkit.quant.codec import Floats
from ggufkit.runner.attention import attend, rope_of
from ggufkit.runner.feed_forward import feed_forward
from ggufkit.runner.layer import Layer


def begin(layer: Layer, embeddings: Floats) -> Floats:
    return embeddings * _granite_scale(layer, "embedding_scale")


def block(layer: Layer, x: Floats) -> Floats:
    interleaved = layer.step.weights.model.architecture in ("llama", "granitemoe")
    rope = rope_of(layer, interleaved=interleaved)
    scale = _granite_scale(layer, "attention.scale", 0.0)
    factor = _granite_scale(layer, "residual_scale")
    x = x + factor * attend(layer, layer.pre_norm("attn_norm", x, factor), rope=rope, scale=scale)
    return x + factor * feed_forward(layer, layer.pre_norm("ffn_norm", x, factor))


def end(layer: Layer, x: Floats) -> Floats:
    return layer.norm("output_norm", x) / _granite_scale(layer, "logit_scale")


def _granite_scale(layer: Layer, key: str, default: float = 1.0) -> float:
    """Return one of Granite's scale keys, or `default` if it is unset or this is not Granite."""
    granite = layer.step.weights.model.architecture == "granitemoe"
    return (layer.keys.number(key, 0.0) if granite else 0.0) or default
