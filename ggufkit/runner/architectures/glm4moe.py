"""glm4moe (GLM-4.5 to 4.7): plain attention, with DeepSeek's leading layers and experts."""

from ggufkit.quant.codec import Floats
from ggufkit.runner.architectures.deepseek2 import is_leading
from ggufkit.runner.attention import attend
from ggufkit.runner.feed_forward import dense, experts, shared_expert
from ggufkit.runner.layer import Layer
from ggufkit.runner.routers import Balanced, Gating


def begin(layer: Layer, embeddings: Floats) -> Floats:
    return embeddings


def block(layer: Layer, x: Floats) -> Floats:
    x = x + attend(layer, layer.norm("attn_norm", x))
    normed = layer.norm("post_attention_norm", x)
    if is_leading(layer):
        return x + dense(layer, normed)
    return x + experts(layer, normed, Balanced(Gating.SIGMOID)) + shared_expert(layer, normed)


def end(layer: Layer, x: Floats) -> Floats:
    return layer.norm("output_norm", x)
