"""phi3 (Phi-3 to Phi-4): llama's block with fused matrices, partial rotation and LongRoPE.

Some files name a sliding window. llama.cpp ignores that, and so it is ignored here.
"""

from ggufkit.quant.codec import Floats
from ggufkit.runner.attention import attend
from ggufkit.runner.feed_forward import mlp
from ggufkit.runner.layer import Layer


def block(layer: Layer, x: Floats) -> Floats:
    x = x + attend(layer, layer.pre_norm("attn_norm", x))
    return x + mlp(layer, layer.pre_norm("ffn_norm", x), fused="ffn_up")
