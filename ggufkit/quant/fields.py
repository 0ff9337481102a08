"""Where each type of 2 to 6 bits keeps its scales and codes, as lists of bit positions.

Rounding with feedback rewrites these fields in blocks that the type's own encoder has made:

    value = d * scale[s] * level[code] + dmin * offset[m]

A type without `d` or `dmin` has 1 for them. The modules of the types draw the same layouts.
"""

from dataclasses import dataclass

import numpy as np

from ggufkit.kernels import Array, kernel
from ggufkit.quant import iq4_nl, mxfp4


def _at(byte: int | Array, bit: int | Array, count: int) -> Array:
    """[item, bit]. `bit` may run past the byte."""
    return np.asarray(np.atleast_1d(8 * byte + bit)[:, None] + np.arange(count))


def _joined(*parts: Array) -> Array:
    """The first part has the lowest bits."""
    return np.concatenate(parts, axis=1)


@dataclass(frozen=True)
class Factor:
    """A number that each sub-block has: `table[field]`, times an f16 of the whole block."""

    bits: Array  # [sub-block, bit]
    table: Array
    times: int | None = None  # the byte at which that f16 lies


@dataclass(frozen=True)
class Fields:
    codes: Array  # [value, bit]; or for each eight values, their words and then their signs
    levels: Array | None  # by code; None for a codebook
    scale: Factor
    nudges: tuple[tuple[int, int], ...]  # of the scale's field and the offset's, that are tried
    offset: Factor | None = None


HALVES = np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)
_I, _J, _K8, _K16, _EIGHTS = map(np.arange, (256, 32, 8, 16, 32))
_ODD = 2 * np.arange(16) + 1
_PERCENT = 14  # of an f16, in steps of its last bit


def _around(reach: int, stride: int = 1) -> tuple[tuple[int, int], ...]:
    return tuple((stride * step, 0) for step in sorted(range(-reach, reach + 1), key=abs))


def _both_around(reach: int, stride: int = 1) -> tuple[tuple[int, int], ...]:
    """An offset that grows with the scale keeps the levels centred."""
    return tuple((s, s + stride * m) for s, _ in _around(reach, stride) for m in (0, -1, 1))


def _half(byte: int) -> Factor:
    return Factor(_at(byte, 0, 16), HALVES)


def _nibbles(byte: int, i: Array = _J) -> Array:
    return _at(byte + i // 32 * 16 + i % 16, i % 32 // 16 * 4, 4)


def _paired_nibbles(byte: int) -> Array:
    return _at(byte + _I // 64 * 32 + _I % 32, _I // 32 % 2 * 4, 4)


def _two_bits(byte: int) -> Array:
    return _at(byte + _I // 128 * 32 + _I % 32, _I // 32 % 4 * 2, 2)


def _one_bit(byte: int) -> Array:
    return _at(byte + _I % 32, _I // 32, 1)


def _six_bits(which: int) -> Factor:
    """Q4_K's scales, or with `which` 1 its offsets."""
    k, own = np.arange(4), 4 + 4 * which
    late = _joined(_at(12 + k, 4 * which, 4), _at(own + k, 6, 2))
    bits = np.concatenate([_at(own + k, 0, 6), late])
    return Factor(bits, np.arange(64) * (1 - 2 * which), 2 * which)


def _words(words: Array, signs: Array, scales: Array, unit: float) -> Fields:
    codes = _joined(words.reshape(len(signs), -1), signs)
    return Fields(codes, None, Factor(scales, _ODD * unit, 0), _around(2))


def _seven_signs(byte: int, stride: int) -> Array:
    return _at(byte + _EIGHTS // 4 * stride, _EIGHTS % 4 * 7, 7)


_QUADS, _SIGNED_6 = np.arange(64), np.arange(64) - 32
FIELDS = {
    "IQ2_XXS": _words(
        _at(2 + _EIGHTS // 4 * 8 + _EIGHTS % 4, 0, 8), _seven_signs(6, 8),
        _at(6 + 8 * _K8, 28, 4), 1 / 8,
    ),
    "IQ2_XS": _words(
        _at(2, 16 * _EIGHTS, 9), _at(2, 16 * _EIGHTS + 9, 7), _at(66, 4 * _K16, 4), 1 / 8
    ),
    "IQ2_S": _words(
        _joined(_at(2 + _EIGHTS, 0, 8), _at(66, 2 * _EIGHTS, 2)), _at(34 + _EIGHTS, 0, 8),
        _at(74, 4 * _K16, 4), 1 / 8,
    ),
    "IQ3_XXS": _words(_at(2 + _QUADS, 0, 8), _seven_signs(66, 4), _at(66 + 4 * _K8, 28, 4), 1 / 4),
    "IQ3_S": _words(
        _joined(_at(2 + _QUADS, 0, 8), _at(66, _QUADS, 1)), _at(74 + _EIGHTS, 0, 8),
        _at(106, 4 * _K8, 4), 1,
    ),
    "Q2_0": Fields(
        _at(2, 2 * _QUADS, 2), np.arange(4) - 1, Factor(_at(np.arange(2), 0, 0), np.ones(1), 0),
        _around(0),
    ),
    "Q2_K": Fields(
        _two_bits(16), np.arange(4), Factor(_at(_K16, 0, 4), np.arange(16), 80), _both_around(1),
        Factor(_at(_K16, 4, 4), -np.arange(16), 82),
    ),
    "Q3_K": Fields(
        _joined(_two_bits(32), _one_bit(0)), np.arange(8) - 4,
        Factor(
            _joined(_at(96 + _K16 % 8, _K16 // 8 * 4, 4), _at(104 + _K16 % 4, _K16 // 4 * 2, 2)),
            _SIGNED_6, 108,
        ),
        _around(4),
    ),
    "IQ4_XS": Fields(
        _nibbles(8, _I), iq4_nl.LEVELS,
        Factor(_joined(_at(4, 4 * _K8, 4), _at(2, 2 * _K8, 2)), _SIGNED_6, 0), _around(3),
    ),
    "MXFP4": Fields(_nibbles(1), mxfp4.LEVELS, Factor(_at(0, 0, 8), mxfp4.SCALES), _around(1)),
    "IQ4_NL": Fields(_nibbles(2), iq4_nl.LEVELS, _half(0), _around(5, 2 * _PERCENT)),
    "Q4_0": Fields(_nibbles(2), np.arange(16) - 8, _half(0), _around(5, 2 * _PERCENT)),
    "Q4_1": Fields(_nibbles(4), np.arange(16), _half(0), _both_around(2, 2 * _PERCENT), _half(2)),
    "Q4_K": Fields(_paired_nibbles(16), np.arange(16), _six_bits(0), _both_around(2), _six_bits(1)),
    "Q5_0": Fields(
        _joined(_nibbles(6), _at(2, _J, 1)), np.arange(32) - 16, _half(0), _around(5, _PERCENT)
    ),
    "Q5_1": Fields(
        _joined(_nibbles(8), _at(4, _J, 1)), np.arange(32), _half(0), _both_around(2, _PERCENT),
        _half(2),
    ),
    "Q5_K": Fields(
        _joined(_paired_nibbles(48), _one_bit(16)), np.arange(32), _six_bits(0), _both_around(2),
        _six_bits(1),
    ),
    "Q6_K": Fields(
        _joined(_at(_I // 128 * 64 + _I % 64, _I % 128 // 64 * 4, 4), _two_bits(128)), _SIGNED_6,
        Factor(_at(192 + _K16, 0, 8), np.arange(256).astype(np.int8), 208), _around(5),
    ),
}  # fmt: skip


def half_bits(byte: int, sub_blocks: int) -> Array:
    """Of an f16 that all sub-blocks share, once for each."""
    return _at(np.full(sub_blocks, byte), 0, 16)


@kernel
def read_fields(data: Array, bits: Array) -> Array:
    """`data` is [byte, row], and the result [item, row]."""
    numbers = np.zeros((len(bits), data.shape[1]), np.int32)
    for item in range(len(bits)):
        for place in range(bits.shape[1]):
            byte, shift, number = data[bits[item, place] >> 3], bits[item, place] & 7, numbers[item]
            for row in range(len(byte)):
                number[row] |= np.int32((byte[row] >> shift & 1) << place)
    return numbers


@kernel
def write_fields(data: Array, bits: Array, numbers: Array) -> None:
    for item in range(len(bits)):
        for place in range(bits.shape[1]):
            byte, shift, number = data[bits[item, place] >> 3], bits[item, place] & 7, numbers[item]
            others, down, up = np.uint8(255 - (1 << shift)), np.int32(place), np.int32(shift)
            for row in range(len(byte)):
                bit = np.int32(np.int32(number[row] >> down) & 1)
                byte[row] = byte[row] & others | np.uint8(bit << up)
