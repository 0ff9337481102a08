"""glm4moe (GLM-4.5 to 4.7, and the language part of their vision models): standard attention with
optional QK norms, and then the feed-forward networks of deepseek2.
"""

from ggufkit.quant.codec import Floats
from ggufkit.runner.architectures.deepseek2 import add_feed_forward
from ggufkit.runner.attention import attend
from ggufkit.runner.layer import Layer, sigmoid


def block(layer: Layer, x: Floats) -> Floats:
    x = x + attend(layer, layer.pre_norm("attn_norm", x))
    return add_feed_forward(layer, x, layer.pre_norm("post_attention_norm", x), sigmoid)
