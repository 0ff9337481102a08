"""glm4moe (GLM-4.5 to 4.7, and the text half of their vision models): plain attention, with norms
on the heads or without, and then the feed-forward networks of deepseek2."""

from ggufkit.quant.codec import Floats
from ggufkit.runner.architectures.deepseek2 import add_feed_forward
from ggufkit.runner.attention import attend
from ggufkit.runner.feed_forward import Gating
from ggufkit.runner.layer import Layer


def block(layer: Layer, x: Floats) -> Floats:
    x = x + attend(layer, layer.norm("attn_norm", x))
    return add_feed_forward(layer, x, layer.norm("post_attention_norm", x), Gating.SIGMOID)
