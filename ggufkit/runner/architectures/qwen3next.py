"""qwen3next, qwen35 and qwen35moe: mostly delta nets, with gated attention every few layers."""

from ggufkit.quant.codec import Floats
from ggufkit.runner.attention import attend
from ggufkit.runner.delta_net import delta_net
from ggufkit.runner.feed_forward import feed_forward
from ggufkit.runner.layer import Layer


def is_recurrent(layer: Layer) -> bool:
    every = max(layer.keys.integer("full_attention_interval", 4), 1)
    return bool(layer.own("attention.recurrent_layers", ((layer.number or 0) + 1) % every))


def begin(layer: Layer, embeddings: Floats) -> Floats:
    return embeddings


def block(layer: Layer, x: Floats) -> Floats:
    normed = layer.norm("attn_norm", x)
    x = x + (delta_net(layer, normed) if is_recurrent(layer) else attend(layer, normed, gated=True))
    return x + feed_forward(layer, layer.norm("post_attention_norm", x))


def end(layer: Layer, x: Floats) -> Floats:
    return layer.norm("output_norm", x)
