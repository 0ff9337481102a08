"""gemma3: attention, through a window in five layers of six; then a dense network. Each has a norm
after it as well as before."""

import math
from dataclasses import replace

from ggufkit.container.metadata import Keys
from ggufkit.quant.codec import Floats
from ggufkit.runner.activations import geglu
from ggufkit.runner.attention import attend
from ggufkit.runner.feed_forward import dense
from ggufkit.runner.layer import Layer
from ggufkit.runner.masks import causal, window_of
from ggufkit.runner.rope import DEFAULT_BASE, rope_of

_LAYERS_OF_27B = 62


def begin(layer: Layer, embeddings: Floats) -> Floats:
    return embeddings * math.sqrt(embeddings.shape[-1])


def block(layer: Layer, x: Floats) -> Floats:
    x = x + layer.norm("post_attention_norm", _attend(layer, layer.norm("attn_norm", x)))
    return x + layer.norm("post_ffw_norm", dense(layer, layer.norm("ffn_norm", x), geglu))


def end(layer: Layer, x: Floats) -> Floats:
    return layer.norm("output_norm", x)


def logit_cap(keys: Keys) -> float:
    """What the logits tend to and never pass; or 0."""
    return keys.number("final_logit_softcapping", 0.0)


def _attend(layer: Layer, x: Floats) -> Floats:
    """A window is short, so its positions are not stretched, and turn faster."""
    keys = layer.keys
    window = window_of(layer, period=6) if keys.integer("attention.sliding_window", 0) else None
    rope = rope_of(layer, stretched=not window)
    if window:
        rope = replace(rope, base=keys.number("rope.freq_base_swa", DEFAULT_BASE))
    size = layer.head_size
    if keys.integer("block_count") == _LAYERS_OF_27B:  # no key holds its scale
        size = x.shape[-1] // layer.own("attention.head_count")
    return attend(layer, x, rope=rope, mask=window or causal, scale=size**-0.5)
