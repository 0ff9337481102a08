"""phi3 (Phi-3 to Phi-4): llama's block with fused matrices, and LongRoPE in the long models.

Some files name a sliding window. llama.cpp ignores that, and so it is ignored here.
"""

from ggufkit.quant.codec import Floats
from ggufkit.runner.attention import attend
from ggufkit.runner.feed_forward import dense
from ggufkit.runner.layer import Layer


def begin(layer: Layer, embeddings: Floats) -> Floats:
    return embeddings


def block(layer: Layer, x: Floats) -> Floats:
    x = x + attend(layer, layer.norm("attn_norm", x))
    return x + dense(layer, layer.norm("ffn_norm", x), fused=True)


def end(layer: Layer, x: Floats) -> Floats:
    return layer.norm("output_norm", x)
