"""DeepSeek's latent attention: all heads' keys and values come from one short vector a token.

A query and a key each have a plain part and then a turned part. The key's turned part does not go
through the latent, and all heads share it.
"""

import numpy as np

from ggufkit.kernels import Array
from ggufkit.quant.codec import Floats
from ggufkit.runner.attention import weighted_values
from ggufkit.runner.layer import Layer, split_heads
from ggufkit.runner.masks import Mask, causal
from ggufkit.runner.rope import Rope


def attend_to_latents(
    layer: Layer, x: Floats, *, rope: Rope, sharpness: Floats, mask: Mask = causal
) -> Floats:
    """`sharpness` multiplies the scores of each token's query, beside the usual scale."""
    size = layer.keys.integer("attention.key_length_mla", 0)
    read, size = (_absorbed, size) if size else (_expanded, layer.head_size)
    rank, positions = layer.keys.integer("attention.kv_lora_rank"), layer.step.positions
    latent, k_turned = np.split(layer.linear("attn_kv_a_mqa", x)[:, :, None], [rank], axis=-1)
    q = split_heads(_queries(layer, x), size) * (sharpness[:, None, None] * size**-0.5)
    q_plain, q_turned = np.split(q, [size - rope.dims], axis=-1)
    q_turned, k_turned = (rope.turn(each, positions) for each in (q_turned, k_turned))
    latent = layer.norm("attn_kv_a_norm", latent)
    y = read(layer, (q_plain, q_turned), latent, k_turned, mask(layer, x))
    return layer.linear("attn_output", y.reshape(*x.shape[:2], -1))


def _queries(layer: Layer, x: Floats) -> Floats:
    if layer.has("attn_q"):  # a lite model
        return layer.linear("attn_q", x)
    return layer.linear("attn_q_b", layer.norm("attn_q_a_norm", layer.linear("attn_q_a", x)))


def _absorbed(
    layer: Layer, q: tuple[Floats, Floats], latent: Floats, k_turned: Floats, visible: Array
) -> Floats:
    """Each head's query is taken into the latent's space, and what it finds there is taken out."""
    queries = np.concatenate([layer.linear_by_head("attn_k_b", q[0]), q[1]], axis=-1)
    k = layer.with_past("keys", np.concatenate([latent, k_turned], axis=-1))
    found = weighted_values(queries, k, k[..., : latent.shape[-1]], visible)
    return layer.linear_by_head("attn_v_b", found)


def _expanded(
    layer: Layer, q: tuple[Floats, Floats], latent: Floats, k_turned: Floats, visible: Array
) -> Floats:
    """Older files have one matrix, which makes every head's key and value."""
    both = layer.linear("attn_kv_b", latent).reshape(*q[0].shape[:3], -1)
    k_plain, v = np.split(both, [q[0].shape[-1]], axis=-1)
    k = np.concatenate([k_plain, np.broadcast_to(k_turned, q[1].shape)], axis=-1)
    k, v = layer.with_past("keys", k), layer.with_past("values", v)
    return weighted_values(np.concatenate(q, axis=-1), k, v, visible)
