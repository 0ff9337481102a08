"""What each type in quant/types/ provides: its kernels, and a description of its blocks' bits.

GPTQ uses one kernel for all types. It starts from the blocks that the type's own encoder made, and
rewrites their codes, scales and offsets. A `BitLayout` tells it where those bit fields are, and how
they decode:

    value = d * scale[s] * level[code] + dmin * offset[m]

Here s and m are fields of a sub-block, and d and dmin are f16s of the whole block, or 1 if the type
has none. A bit position counts from the start of the block.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ggufkit.kernels import Array

Trials = tuple[Array, Array]  # the starting points of a scale search, without and with an imatrix
Deltas = tuple[tuple[int, int], ...]  # pairs to add to a sub-block's scale and offset fields
# Every f16 value, indexed by its bit pattern.
F16_VALUES = np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)
F16_PERCENT = 14  # adding this to an f16's bit pattern raises its value by about 1%


class Factor(NamedTuple):
    """How a block stores its sub-blocks' scales or offsets. Each decodes as `table[field]`,
    multiplied by an f16 that the whole block shares."""

    bits: Array  # the positions of the field's bits, as [sub-block, bit]
    table: Array
    f16_at: int | None = None  # the byte offset of that f16, or None if there is none


class BitLayout(NamedTuple):
    """Where a type's blocks store their codes, scales and offsets, for GPTQ to rewrite."""

    # Bit positions, as [code, bit]. With a codebook, a code covers 8 values: indices, then signs.
    codes: Array
    levels: Array | str  # the level of each code, or the name of a codebook
    scale: Factor
    deltas: Deltas  # what GPTQ tries around the encoder's scale and offset
    offset: Factor | None = None


class Kernels(NamedTuple):
    """A tensor type's encoder and decoder. They take flat arrays: float32 values, uint8 blocks."""

    # encode(values, importance, weighted, out) takes a multiple of 512 values. `importance` is
    # applied cyclically, and is all ones unless `weighted`.
    encode: Callable[[Array, Array, bool, Array], None] | None
    decode: Callable[[Array, Array], None]  # decode(blocks, out) gives a multiple of 16 values
    layout: BitLayout | None = None  # only for the types of 2 to 6 bits


def bits_at(byte: int | Array, bit: int | Array, count: int) -> Array:
    """Return the bit positions of fields that are `count` bits wide, as [field, bit]. A field
    starts at position `8 * byte + bit`; give an array for either to describe several fields."""
    return np.asarray(np.atleast_1d(8 * byte + bit)[:, None] + np.arange(count))


def joined(*parts: Array) -> Array:
    """Join the bit positions of fields that are stored in pieces, least significant piece first."""
    return np.concatenate(parts, axis=1)


def nibbles_at(byte: int, count: int = 32) -> Array:
    """Return the bit positions of `count` 4-bit codes that start at `byte`. In each run of 32,
    codes j and j + 16 share a byte."""
    i = np.arange(count)
    return bits_at(byte + i // 32 * 16 + i % 16, i % 32 // 16 * 4, 4)


def half_factor(byte: int) -> Factor:
    """Describe a scale or an offset that is itself stored as an f16."""
    return Factor(bits_at(byte, 0, 16), F16_VALUES)


def codebook_layout(
    name: str, indices: Array, signs: Array, scales: Array, unit: float
) -> BitLayout:
    """Describe a type that decodes as `d * (2s + 1) * unit * sign * codeword`, with d at byte 0.
    `indices`, `signs` and `scales` are the bit positions of those fields."""
    scale = Factor(scales, (2 * np.arange(16) + 1) * unit, 0)
    return BitLayout(joined(indices.reshape(len(signs), -1), signs), name, scale, scale_deltas(2))


def scale_deltas(radius: int, stride: int = 1) -> Deltas:
    """List the changes to a scale field for GPTQ to try: 0, -stride, +stride, and so on, up to
    `radius` strides. The offset is left unchanged."""
    return tuple((stride * n, 0) for n in sorted(range(-radius, radius + 1), key=abs))


def affine_deltas(radius: int, stride: int = 1) -> Deltas:
    """List the changes to a scale field and an offset field for GPTQ to try. The offset follows the
    scale to within `radius` strides, which keeps the levels near the centre of the values."""
    steps = [step for step, _ in scale_deltas(radius, stride)]
    return tuple((s, s + m) for s in steps for m in steps)
