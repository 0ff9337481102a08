"""What a module in quant/types/ defines for each type: its kernels, and its blocks' bit layout.

GPTQ has one kernel for all types. It rewrites the fields of blocks that the type's own encoder has
made, so a layout gives the bit positions of those fields, and what they mean:

    value = d * scale[s] * level[code] + dmin * offset[m]

A type without `d` or `dmin` has 1 for them.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ggufkit.kernels import Array

Trials = tuple[Array, Array]  # where a search for scales starts, without and with importance
Nudges = tuple[tuple[int, int], ...]
HALVES = np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)  # by their bits
HALF_PERCENT = 14  # one percent of an f16, in steps of its last bit


class Factor(NamedTuple):
    """The scale or offset of each sub-block: `table[field]`, times an f16 of the whole block."""

    bits: Array  # the positions of the field's bits, as [sub-block, bit]
    table: Array
    times: int | None = None  # the byte at which that f16 lies, if there is one


class BitLayout(NamedTuple):
    codes: Array  # [value, bit]; with a codebook, each eight values' indices and then their signs
    levels: Array | str  # by code, or the name of a codebook
    scale: Factor
    nudges: Nudges  # the changes to the scale's field and the offset's that GPTQ tries
    offset: Factor | None = None


class Kernels(NamedTuple):
    """A type's implementation. All arrays are flat, and blocks are bytes."""

    # encode(values, importance, weighted, out) takes a multiple of 512 values. `importance` repeats
    # along them, and is all ones unless `weighted`.
    encode: Callable[[Array, Array, bool, Array], None] | None
    decode: Callable[[Array, Array], None]  # decode(blocks, out) gives a multiple of 16 values
    layout: BitLayout | None = None  # only for the types of 2 to 6 bits


def bits_at(byte: int | Array, bit: int | Array, count: int) -> Array:
    """Return the positions of fields of `count` bits, as [field, bit]. Each starts `bit` bits
    after the start of `byte`, and `bit` may be 8 or more."""
    return np.asarray(np.atleast_1d(8 * byte + bit)[:, None] + np.arange(count))


def joined(*parts: Array) -> Array:
    """Join fields that are stored in parts. The first part has the lowest bits."""
    return np.concatenate(parts, axis=1)


def nibbles_at(byte: int, count: int = 32) -> Array:
    """Return the positions of 4-bit codes, where codes j and j + 16 of each 32 share a byte."""
    i = np.arange(count)
    return bits_at(byte + i // 32 * 16 + i % 16, i % 32 // 16 * 4, 4)


def half_factor(byte: int) -> Factor:
    """Describe a scale or an offset that is itself stored as an f16."""
    return Factor(bits_at(byte, 0, 16), HALVES)


def codebook_layout(
    name: str, indices: Array, signs: Array, scales: Array, unit: float
) -> BitLayout:
    """Describe blocks of `d * (2s + 1) * unit * sign * codeword`, with d at byte 0."""
    scale = Factor(scales, (2 * np.arange(16) + 1) * unit, 0)
    return BitLayout(joined(indices.reshape(len(signs), -1), signs), name, scale, scale_nudges(2))


def scale_nudges(reach: int, stride: int = 1) -> Nudges:
    """List changes to a scale of up to `reach` strides either way, the smallest first."""
    return tuple((stride * step, 0) for step in sorted(range(-reach, reach + 1), key=abs))


def affine_nudges(reach: int, stride: int = 1) -> Nudges:
    """List changes to a scale and its offset. Growing together keeps the levels centred."""
    return tuple((s, s + stride * m) for s, _ in scale_nudges(reach, stride) for m in (0, -1, 1))
