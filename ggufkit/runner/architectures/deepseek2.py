"""deepseek2 (DeepSeek-V2 and V3, Kimi K2, GLM-4.7-Flash): multi-head latent attention (MLA), then a
dense network in the leading layers and experts in the others.

In MLA, the keys and values of all heads come from one short vector for each token, the latent.
Each query and key has a part without positions ("nope") and then a part with RoPE ("pe"). The
key's second part does not go through the latent, and all heads share it.
"""

from dataclasses import replace

import numpy as np

from ggufkit.container.model import block_counts
from ggufkit.errors import UnsupportedError
from ggufkit.quant.codec import Floats
from ggufkit.runner.attention import Rope, causal, rope_of, softmax_attention, yarn_mscale
from ggufkit.runner.feed_forward import BiasedRouter, Gating, experts, mlp
from ggufkit.runner.layer import Layer, flatten, sigmoid, softmax, split_heads

_GLM_FLASH_LAYERS, _GLM_FLASH_VOCABULARY = (47, 48), 154_880


def block(layer: Layer, x: Floats) -> Floats:
    normed = layer.pre_norm("attn_norm", x)
    mixed = layer.step.reuse("attention", lambda: _latent_attention(layer, normed))
    x = x + layer.linear("attn_output", mixed)
    return add_feed_forward(layer, x, layer.pre_norm("ffn_norm", x), _default_gating(layer))


def add_feed_forward(layer: Layer, x: Floats, normed: Floats, gating: Gating) -> Floats:
    if layer.number < layer.keys.integer("leading_dense_block_count", 0):
        return x + mlp(layer, normed)
    return x + experts(layer, normed, BiasedRouter(gating)) + mlp(layer, normed, suffix="_shexp")


def _latent_attention(layer: Layer, x: Floats) -> Floats:
    rope, mscale = _rope_and_mscale(layer)
    mla_size = layer.keys.integer("attention.key_length_mla", 0)
    size, rank = mla_size or layer.head_size, layer.keys.integer("attention.kv_lora_rank")
    latent, k_pe = np.split(layer.linear("attn_kv_a_mqa", x)[:, :, None], [rank], axis=-1)
    latent = layer.norm("attn_kv_a_norm", latent)
    if layer.has("attn_q"):  # Lite models have no low-rank query projection.
        q = layer.linear("attn_q", x)
    else:
        q = layer.linear("attn_q_b", layer.norm("attn_q_a_norm", layer.linear("attn_q_a", x)))
    q = split_heads(q, size) * (mscale**2 * _temperature(layer) * size**-0.5)[:, None, None]
    q_nope, q_pe = np.split(q, [size - rope.dims], axis=-1)
    q_pe, k_pe = (rope.rotate(each, layer.step.positions) for each in (q_pe, k_pe))

    if mla_size:  # attn_k_b projects queries into latent space, and attn_v_b the result back.
        q = np.concatenate([layer.linear_by_head("attn_k_b", q_nope), q_pe], axis=-1)
        k = layer.with_past("keys", np.concatenate([latent, k_pe], axis=-1))
        y = softmax_attention(q, k, k[..., : latent.shape[-1]], causal(layer, x))
        y = layer.linear_by_head("attn_v_b", y)
    else:  # Older files have one matrix, which projects to every head's key and value.
        both = layer.linear("attn_kv_b", latent).reshape(*q.shape[:3], -1)
        k_nope, v = np.split(both, [q_nope.shape[-1]], axis=-1)
        k = np.concatenate([k_nope, np.broadcast_to(k_pe, q_pe.shape)], axis=-1)
        k, v = layer.with_past("keys", k), layer.with_past("values", v)
        y = softmax_attention(np.concatenate([q_nope, q_pe], axis=-1), k, v, causal(layer, x))
    return flatten(y)


def _rope_and_mscale(layer: Layer) -> tuple[Rope, float]:
    """Return the RoPE, and YaRN's magnitude scale, which MLA applies to the whole query and key.

    If `yarn_log_multiplier` is set, that scale replaces the one on the rotated dimensions."""
    rope = rope_of(layer, interleaved=True)
    if rope.factor != 1 and not rope.yarn_context:
        raise UnsupportedError("the reference runner lacks latent attention with linear scaling")
    if slope := layer.keys.number("rope.scaling.yarn_log_multiplier", 0.0):
        rope = replace(rope, mscale=rope.mscale / yarn_mscale(rope.factor))
    return rope, rope.mscale * yarn_mscale(rope.factor, slope)


def _temperature(layer: Layer) -> Floats:
    """Return Mistral Large's scale for each query, which grows stepwise with the position."""
    keys, positions = layer.keys.under("attention"), layer.step.positions
    slope = keys.number("temperature_scale", 0.0)
    if (length := keys.integer("temperature_length") if slope else 1) < 1:
        raise ValueError(f"attention.temperature_length is {length}")
    return np.asarray(1 + slope * np.log1p(positions // length), np.float32)


def _default_gating(layer: Layer) -> Gating:
    """Return the gating function for a file with no `expert_gating_func`. Early GLM-4.7-Flash files
    need the sigmoid, and llama.cpp detects them by layer count and vocabulary size."""
    weights = layer.step.weights
    vocabulary = layer.keys.integer("vocab_size", weights.tensor("token_embd.weight").rows)
    _, layers = block_counts(weights.model)
    is_glm_flash = layers in _GLM_FLASH_LAYERS and vocabulary == _GLM_FLASH_VOCABULARY
    return sigmoid if is_glm_flash else softmax
