"""deepseek2 (DeepSeek-V2 and V3, Kimi K2, GLM-4.7-Flash): latent attention, then a dense network in
the leading layers and experts in the others."""

from dataclasses import replace

import numpy as np

from ggufkit.container.model import block_counts
from ggufkit.errors import UnsupportedError
from ggufkit.quant.codec import Floats
from ggufkit.runner.feed_forward import dense, experts, shared_expert
from ggufkit.runner.latent_attention import attend_to_latents
from ggufkit.runner.layer import Layer
from ggufkit.runner.rope import Rope, rope_of, yarn_gain
from ggufkit.runner.routers import Balanced, Gating

_FLASH_LAYERS, _FLASH_VOCABULARY = (47, 48), 154_880


def begin(layer: Layer, embeddings: Floats) -> Floats:
    return embeddings


def block(layer: Layer, x: Floats) -> Floats:
    rope, gain = _rope_and_gain(layer)
    sharpness = gain**2 * _temperature(layer)
    x = x + attend_to_latents(layer, layer.norm("attn_norm", x), rope=rope, sharpness=sharpness)
    normed = layer.norm("ffn_norm", x)
    if is_leading(layer):
        return x + dense(layer, normed)
    return x + experts(layer, normed, Balanced(_gating(layer))) + shared_expert(layer, normed)


def end(layer: Layer, x: Floats) -> Floats:
    return layer.norm("output_norm", x)


def is_leading(layer: Layer) -> bool:
    return (layer.number or 0) < layer.keys.integer("leading_dense_block_count", 0)


def _rope_and_gain(layer: Layer) -> tuple[Rope, float]:
    """YaRN's gain covers all of a head here. Where the keys give its slope, the turned part gets no
    gain of its own."""
    rope = rope_of(layer, neighbours=True)
    if rope.stretch != 1 and not rope.yarn_context:
        raise UnsupportedError("the reference runner lacks latent attention with linear scaling")
    if slope := layer.keys.number("rope.scaling.yarn_log_multiplier", 0.0):
        rope = replace(rope, magnitude=rope.magnitude / yarn_gain(rope.stretch))
    return rope, rope.magnitude * yarn_gain(rope.stretch, slope)


def _temperature(layer: Layer) -> Floats:
    """Mistral Large's: it grows in steps along the text."""
    keys, positions = layer.keys.under("attention"), layer.step.positions
    slope = keys.number("temperature_scale", 0.0)
    if (length := keys.integer("temperature_length") if slope else 1) < 1:
        raise ValueError(f"attention.temperature_length is {length}")
    return np.asarray(1 + slope * np.log1p(positions // length), np.float32)


def _gating(layer: Layer) -> Gating:
    """The first files of GLM-4.7-Flash name none, and llama.cpp knows them by their sizes."""
    weights = layer.step.weights
    vocabulary = layer.keys.integer("vocab_size", weights.tensor("token_embd.weight").rows)
    flash = block_counts(weights.model)[1] in _FLASH_LAYERS and vocabulary == _FLASH_VOCABULARY
    return Gating.SIGMOID if flash else Gating.SOFTMAX
