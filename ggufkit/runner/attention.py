"""Softmax attention, with rotary position embeddings (RoPE) and masks."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ggufkit.errors import UnsupportedError
from ggufkit.kernels import Array
from ggufkit.quant.codec import Floats
from ggufkit.runner.layer import Layer, flatten, sigmoid, softmax, split_heads

DEFAULT_FREQ_BASE = 10000.0
# YaRN keeps the pairs that rotate more than 32 times over the original context, and slows those
# that rotate less than once. As in llama.cpp, `yarn_beta_fast` and `yarn_beta_slow` are ignored.
_YARN_BETAS = (32, 1)
_QUERIES_AT_ONCE = 128

# A mask function takes the attention's input, and returns which keys each query may attend to, as
# booleans that broadcast to [sequence, query, key].
Mask = Callable[[Layer, Floats], Array]


@dataclass(frozen=True)
class Rope:
    """RoPE's parameters. It rotates pairs of a head's dimensions by the token's position."""

    dims: int
    freq_base: float
    factor: float = 1.0  # the extended context length divided by the original one
    yarn_context: int = 0  # the original context length for YaRN, or 0 for linear scaling
    mscale: float = 1.0  # multiplies the rotated values
    freq_factors: Floats | None = None  # a divisor for each pair's frequency
    interleaved: bool = False  # pair adjacent dimensions, instead of NeoX's (i, i + dims/2)
    trailing: bool = False  # rotate the last `dims` dimensions of a head, instead of the first

    def rotate(self, x: Floats, positions: Array) -> Floats:
        """Return a rotated copy of [sequence, token, head, dimension]."""
        if not 0 <= self.dims <= x.shape[-1]:
            raise ValueError(f"{self.dims:,} of a head's {x.shape[-1]} dimensions are to be turned")
        angles = (positions[:, None] * self._frequencies())[:, None]
        cos, sin = ((self.mscale * each(angles)).astype(np.float32) for each in (np.cos, np.sin))
        start = x.shape[-1] - self.dims if self.trailing else 0
        middle, stop = start + self.dims // 2, start + self.dims
        if self.interleaved:
            first, second = slice(start, stop, 2), slice(start + 1, stop, 2)
        else:
            first, second = slice(start, middle), slice(middle, stop)
        y = x.copy()
        y[..., first] = x[..., first] * cos - x[..., second] * sin
        y[..., second] = x[..., first] * sin + x[..., second] * cos
        return y

    def _frequencies(self) -> Array:
        """Return each pair's angle per position, in radians."""
        pairs = np.arange(self.dims // 2)
        frequencies: Array = self.freq_base ** (-2 * pairs / self.dims)
        if self.freq_factors is not None:
            frequencies = frequencies / self.freq_factors
        if not self.yarn_context:
            return frequencies / self.factor
        low, high = (
            self.dims * math.log(self.yarn_context / (2 * math.pi * beta), self.freq_base) / 2
            for beta in _YARN_BETAS
        )
        low, high = max(math.floor(low), 0), min(math.ceil(high), self.dims - 1)
        ramp = np.clip((pairs - low) / max(high - low, 1e-3), 0, 1)
        return frequencies * (1 - ramp + ramp / self.factor)


def rope_of(layer: Layer, *, interleaved: bool = False, scaled: bool = True) -> Rope:
    """Read the RoPE parameters from the metadata. `scaled=False` ignores context extension."""
    keys = layer.keys.under("rope")
    # M-RoPE gives text the same position on its first three axes, and so equals plain RoPE.
    fourth_axis = keys.integers("dimension_sections", [])[3:]
    if any(fourth_axis) or keys.text("section_order", "tyxz") != "tyxz":
        raise UnsupportedError("the reference runner lacks rotation on a fourth axis")
    scaling = keys.text("scaling.type", "linear")
    if scaling not in ("none", "linear", "longrope", "yarn"):
        raise UnsupportedError(f"the reference runner lacks the rope scaling {scaling!r}")
    factor = keys.number("scaling.factor", keys.number("scale_linear", 0.0)) or 1.0
    factor = factor if scaled and scaling != "none" else 1.0
    yarn = scaling == "yarn"
    return Rope(
        dims=keys.integer("dimension_count", layer.head_size),
        freq_base=keys.number("freq_base", DEFAULT_FREQ_BASE),
        factor=factor,
        yarn_context=_original_context(layer) if yarn else 0,
        mscale=keys.number("scaling.attn_factor", 1.0) * (yarn_mscale(factor) if yarn else 1.0),
        freq_factors=_freq_factors(layer),
        interleaved=interleaved,
    )


def yarn_mscale(factor: float, slope: float = 0.1) -> float:
    """Return YaRN's factor on both queries and keys, which sharpens attention in a long context."""
    return 1 + slope * math.log(max(factor, 1.0))


def _original_context(layer: Layer) -> int:
    key = "rope.scaling.original_context_length"
    return layer.keys.integer(key, 0) or layer.keys.integer("context_length")


def _freq_factors(layer: Layer) -> Floats | None:
    """Return the RoPE frequency divisors of Llama 3 or LongRoPE, if the model has any.

    LongRoPE has a short and a long set. As in llama.cpp, the long set applies to all tokens if the
    sequence or `Step.context` is longer than the original context."""
    step, weights = layer.step, layer.step.weights
    if "rope_freqs.weight" in weights.tensors:
        return weights.vector("rope_freqs.weight")
    if "rope_factors_long.weight" not in weights.tensors:
        return None
    short, long = (weights.vector(f"rope_factors_{name}.weight") for name in ("short", "long"))
    is_long = np.array(max(step.context, step.stop) > _original_context(layer))
    if is_long != layer.cached("long context", is_long):
        raise UnsupportedError(
            f"this model has other rope factors for over {_original_context(layer):,} tokens",
            "Set the runner's `context` before the first step",
        )
    layer.cache("long context", is_long)
    return long if is_long else short


def causal(layer: Layer, x: Floats) -> Array:
    return np.arange(layer.step.stop) <= layer.step.positions[:, None]


def sliding_window(size: int) -> Mask:
    """Return a mask that shows each query the last `size` tokens, including its own."""

    def mask(layer: Layer, x: Floats) -> Array:
        if size < 1:
            raise ValueError(f"the sliding window holds {size} tokens")
        ages = layer.step.positions[:, None] - np.arange(layer.step.stop)
        return (ages >= 0) & (ages < size)

    return mask


def window_of(layer: Layer, period: int) -> Mask | None:
    """Return the layer's sliding window mask, or None if the layer has full attention.

    The last of every `period` layers has full attention, unless a key gives another pattern."""
    keys, pattern = layer.keys, "attention.sliding_window_pattern"
    for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
        full = keys.integer(key, layer.head_size)
        if keys.integer(f"{key}_swa", full) != full:
            raise UnsupportedError(f"the reference runner lacks a {key} that varies by layer")
    if layer.is_array(pattern):
        slides = bool(layer.integer(pattern))
    else:
        period = keys.integer(pattern, period)
        slides = not period or (layer.number + 1) % period > 0
    return sliding_window(keys.integer("attention.sliding_window")) if slides else None


def attend(
    layer: Layer,
    x: Floats,
    *,
    rope: Rope | None = None,
    mask: Mask = causal,
    scale: float = 0.0,
    sinks: Floats | None = None,
    gated: bool = False,
) -> Floats:
    """Run a block's attention, from the Q, K and V projections through `attn_output`.

    A `scale` of 0 means 1 / sqrt(head size). With `gated`, the Q projection is twice as wide, and
    its second half in each head is a sigmoid gate on that head's output."""
    mix = functools.partial(_mix_heads, layer, x, rope, mask, scale, sinks, gated)
    return layer.linear("attn_output", layer.step.reuse("attention", mix))


def _mix_heads(
    layer: Layer,
    x: Floats,
    rope: Rope | None,
    mask: Mask,
    scale: float,
    sinks: Floats | None,
    gated: bool,
) -> Floats:
    heads, size = layer.integer("attention.head_count"), layer.head_size
    rope, parts = rope or rope_of(layer), 2 if gated else 1
    if layer.has("attn_qkv"):
        q, kv = np.split(layer.linear("attn_qkv", x), [heads * size * parts], axis=-1)
        k, v = np.split(kv, 2, axis=-1)
    else:
        q, k, v = (layer.linear(f"attn_{name}", x) for name in "qkv")
    q, *gate = np.split(q.reshape(*x.shape[:2], heads, -1), parts, axis=-1)
    k = split_heads(k, size)
    v = v.reshape(*k.shape[:3], -1)
    if layer.has("attn_q_norm"):
        q, k = layer.norm("attn_q_norm", q), layer.norm("attn_k_norm", k)
    q, k = (rope.rotate(each, layer.step.positions) for each in (q, k))
    k, v = layer.with_past("keys", k), layer.with_past("values", v)
    y = softmax_attention(q * (scale or size**-0.5), k, v, mask(layer, x), sinks)
    if gated:
        y *= sigmoid(gate[0])
    return flatten(y)


def softmax_attention(
    q: Floats, k: Floats, v: Floats, visible: Array, sinks: Floats | None = None
) -> Floats:
    """Return softmax(q k^T) v for arrays of [sequence, token, head, dimension], with GQA.

    `q` must be scaled already, and `visible` is the mask. `sinks` has an extra score for each head,
    which takes part in the softmax but has no value vector."""
    visible = np.broadcast_to(visible, (*q.shape[:2], k.shape[1]))
    return np.stack([_one_sequence(*each, sinks) for each in zip(q, k, v, visible, strict=True)])


def _one_sequence(q: Floats, k: Floats, v: Floats, visible: Array, sinks: Floats | None) -> Floats:
    tokens, heads, size = q.shape
    q = q.reshape(tokens, k.shape[1], -1, size).transpose(1, 2, 0, 3)
    k, v = k.transpose(1, 2, 0)[:, None], v.transpose(1, 0, 2)[:, None]
    parts = []
    for start in range(0, tokens, _QUERIES_AT_ONCE):
        queries = slice(start, start + _QUERIES_AT_ONCE)
        wanted = np.flatnonzero(visible[queries].any(axis=0))
        seen = slice(wanted[0], wanted[-1] + 1)  # Keys outside this range are masked for all.
        scores = q[:, :, queries] @ k[..., seen]  # [key head, query head, query, key]
        scores += np.where(visible[queries, seen], np.float32(0), np.float32(-np.inf))
        if sinks is None:
            scores = softmax(scores)
        else:
            column = np.broadcast_to(sinks.reshape(*scores.shape[:2], 1, 1), (*scores.shape[:3], 1))
            scores = softmax(np.concatenate([scores, column], axis=-1))[..., :-1]
        parts.append(scores @ v[:, :, seen])
    return np.concatenate(parts, axis=2).transpose(2, 0, 1, 3).reshape(tokens, heads, -1)
