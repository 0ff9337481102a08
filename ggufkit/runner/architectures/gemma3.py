"""gemma3: attention and then a dense network, each with a norm both before and after it.

If the model has a sliding window, five of every six layers use it.
"""

import math
from dataclasses import replace

from ggufkit.container.metadata import Keys
from ggufkit.quant.codec import Floats
from ggufkit.runner.attention import DEFAULT_FREQ_BASE, attend, causal, rope_of, window_of
from ggufkit.runner.feed_forward import geglu, mlp
from ggufkit.runner.layer import Layer

_LAYERS_OF_27B = 62


def begin(layer: Layer, embeddings: Floats) -> Floats:
    return embeddings * math.sqrt(embeddings.shape[-1])


def block(layer: Layer, x: Floats) -> Floats:
    x = x + layer.norm("post_attention_norm", _attend(layer, layer.norm("attn_norm", x)))
    return x + layer.norm("post_ffw_norm", mlp(layer, layer.norm("ffn_norm", x), geglu))


def logit_cap(keys: Keys) -> float:
    return keys.number("final_logit_softcapping", 0.0)


def _attend(layer: Layer, x: Floats) -> Floats:
    keys = layer.keys
    window = window_of(layer, period=6) if keys.integer("attention.sliding_window", 0) else None
    rope = rope_of(layer, scaled=not window)
    if window:  # Windows are short, so their RoPE is unscaled and has a separate base.
        rope = replace(rope, freq_base=keys.number("rope.freq_base_swa", DEFAULT_FREQ_BASE))
    size = layer.head_size
    if keys.integer("block_count") == _LAYERS_OF_27B:  # No key holds this model's attention scale.
        size = x.shape[-1] // layer.integer("attention.head_count")
    return attend(layer, x, rope=rope, mask=window or causal, scale=size**-0.5)
