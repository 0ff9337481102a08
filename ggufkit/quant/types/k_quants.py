"""The K-quants: blocks of 256 values, whose sub-blocks have integer scales s times one f16 d.

Each type's section opens with a diagram of its block, whose byte offsets are the numbers in the
code. Its `TRIALS` are the starting points of the search for a scale, without and with an imatrix.
"""

from functools import partial

import numpy as np

from ggufkit.kernels import Array, kernel
from ggufkit.quant import affine, tiles
from ggufkit.quant import simd as v
from ggufkit.quant.layout import (
    BitLayout,
    Factor,
    Kernels,
    Trials,
    affine_deltas,
    bits_at,
    joined,
    scale_deltas,
)
from ggufkit.quant.simd import LANES, Lanes, inlined
from ggufkit.quant.tiles import TILE, Tile

_I, _K = np.arange(256), np.arange(16)  # the indices of a block's values and sub-blocks


def _two_bits(byte: int) -> Array:
    """Return the bit positions of 256 codes of 2 bits. In each half of a block, values j, j + 32,
    j + 64 and j + 96 share a byte."""
    return bits_at(byte + _I // 128 * 32 + _I % 32, _I // 32 % 4 * 2, 2)


@inlined
def _two_bits_at(blocks: Array, at: int, sub: int) -> Lanes:
    """Read the 2-bit codes of sub-block `sub` of 16 values, laid out as `_two_bits` describes."""
    return (v.load(blocks, at + sub // 8 * 32 + sub % 2 * LANES) >> (sub & 6)) & 3


def _one_bit(byte: int) -> Array:
    """Return the bit positions of 256 fields of 1 bit. Values j, j + 32 and so on share a byte."""
    return bits_at(byte + _I % 32, _I // 32, 1)


# Q2_K has sub-blocks of 16, each with a 4-bit scale and offset.     value = d * s * q - dmin * m
#
#   0                            16                80       82          84
#   | s, and above it m: u8 x 16 | q: 2 bits x 256 | d: f16 | dmin: f16 |

_Q2_K_TRIALS = (
    affine.trials_of(3, (3.2, 3.8), (-0.25, 0, 0.25)),
    affine.trials_of(3, np.linspace(2.6, 4.6, 6), (-0.35, 0, 0.35)),
)


@kernel
def _encode_q2_k(values: Array, importance: Array, weighted: bool, out: Array) -> None:
    tile, trials = tiles.new_tile(16), _Q2_K_TRIALS[int(weighted)]
    inverses, offsets = np.empty(LANES, np.float32), np.empty(LANES, np.float32)
    for start in range(0, len(values), 256):
        base = start // 256 * 84
        tiles.load(tile, values, importance, start, True)
        d, dmin, s, m = affine.fit_super_blocks(tile, 3.0, 15.0, trials)
        v.store(inverses, 0, tiles.reciprocal(d * s))
        v.store(offsets, 0, dmin * m)
        v.store(out, base, v.ints(s + 16.0 * m))
        v.put_u32(out, base + 80, v.ints(0), v.to_half(d) | (v.to_half(dmin) << 16))
        for run in range(4):  # of 16 bytes
            packed = v.floats(0.0)
            for quarter in range(4):
                sub = run // 2 * 8 + 2 * quarter + run % 2
                x = v.load(values, start + sub * 16)
                packed += affine.level(x, offsets[sub], inverses[sub], 3.0) * (1 << (2 * quarter))
            v.store(out, base + 16 + run * LANES, v.ints(packed))


@kernel
def _decode_q2_k(blocks: Array, out: Array) -> None:
    for block in range(len(out) // 256):
        base = block * 84
        d, dmin = tiles.half_at(blocks, base + 80), tiles.half_at(blocks, base + 82)
        for sub in range(16):
            both, q = v.u8_at(blocks, base + sub), _two_bits_at(blocks, base + 16, sub)
            v.store(out, block * 256 + sub * 16, d * (both & 15) * q - dmin * (both >> 4))


_Q2_K_LAYOUT = BitLayout(
    codes=_two_bits(16),
    levels=np.arange(4),
    scale=Factor(bits_at(_K, 0, 4), np.arange(16), f16_at=80),
    offset=Factor(bits_at(_K, 4, 4), -np.arange(16), f16_at=82),
    deltas=affine_deltas(3),
)
Q2_K = Kernels(_encode_q2_k, _decode_q2_k, _Q2_K_LAYOUT)


# Q3_K has sub-blocks of 16, each with a 6-bit scale.                value = d * (s - 32) * (q - 4)
#
#   0                  32                 96                 104                 108      110
#   | bit 2 of q x 256 | low bits x 256   | low 4 bits of s  | high 2 bits of s  | d: f16 |
#
# Scales k and k + 8 share a byte of low bits, and k, k + 4, k + 8 and k + 12 one of high bits.

_Q3_K_TRIALS = np.array([-4.0], np.float32), np.linspace(-3.2, -4.8, 7, dtype=np.float32)


@inlined
def _put_q3_k_scales(out: Array, base: int, s: Lanes) -> None:
    sub = v.lane_numbers()
    low = (s & 15) << (4 * (sub >> 3))
    high = (s >> 4) << (2 * (sub >> 2))
    low, high = low | v.swap_8(low), high | v.swap_8(high)
    v.put_u8(out, base + 96, sub & 7, low)
    v.put_u8(out, base + 104, sub & 3, high | v.swap_4(high))


@kernel
def _encode_q3_k(values: Array, importance: Array, weighted: bool, out: Array) -> None:
    tile, trials = tiles.new_tile(16), _Q3_K_TRIALS[int(weighted)]
    inverses = np.empty(LANES, np.float32)
    for start in range(0, len(values), 256):
        base = start // 256 * 110
        tiles.load(tile, values, importance, start, False)
        d, s = tiles.quantize_scales(tiles.fit_scale(tile, 4.0, trials), tile, 32.0)
        v.store(inverses, 0, tiles.reciprocal(d * s))
        _put_q3_k_scales(out, base, v.ints(s) + 32)
        v.put_u16(out, base + 108, v.ints(0), v.to_half(d))
        for side in range(2):  # of each 32 values
            high = v.ints(0)
            for half in range(2):
                low = v.ints(0)
                for quarter in range(4):
                    sub = 8 * half + 2 * quarter + side
                    x = v.load(values, start + sub * 16) * inverses[sub]
                    q = v.ints(tiles.signed_level(x, 4.0)) + 4
                    low |= (q & 3) << (2 * quarter)
                    high |= (q >> 2) << (sub // 2)
                v.store(out, base + 32 + 32 * half + side * LANES, low)
            v.store(out, base + side * LANES, high)


@kernel
def _decode_q3_k(blocks: Array, out: Array) -> None:
    for block in range(len(out) // 256):
        base = block * 110
        d = tiles.half_at(blocks, base + 108)
        for sub in range(16):
            s = (v.u8_at(blocks, base + 96 + sub % 8) >> (sub // 8 * 4)) & 15
            s |= ((v.u8_at(blocks, base + 104 + sub % 4) >> (sub // 4 * 2)) & 3) << 4
            high = (v.load(blocks, base + sub % 2 * LANES) >> (sub // 2)) & 1
            q = _two_bits_at(blocks, base + 32, sub) | (high << 2)
            v.store(out, block * 256 + sub * 16, d * (s - 32) * (q - 4))


_Q3_K_SCALES = joined(bits_at(96 + _K % 8, _K // 8 * 4, 4), bits_at(104 + _K % 4, _K // 4 * 2, 2))
_Q3_K_LAYOUT = BitLayout(
    codes=joined(_two_bits(32), _one_bit(0)),
    levels=np.arange(8) - 4,
    scale=Factor(_Q3_K_SCALES, np.arange(64) - 32, f16_at=108),
    deltas=scale_deltas(4),
)
Q3_K = Kernels(_encode_q3_k, _decode_q3_k, _Q3_K_LAYOUT)


# Q4_K and Q5_K have sub-blocks of 32, with 6-bit scales and offsets.  value = d * s * q - dmin * m
#
#   0        2           4         16                             16 or 48               144 or 176
#   | d: f16 | dmin: f16 | s and m | in Q5_K, bit 4 of q x 256    | low 4 bits of q x 256 |
#
# Bytes 4-7 hold s[0:4] and, in their top bits, the high 2 bits of s[4:8]. Bytes 8-11 do the same
# for m. Bytes 12-15 hold the low 4 bits of s[4:8] and, above them, those of m[4:8]. Two sub-blocks
# share 32 bytes of low bits, the first in the low halves.


@inlined
def _put_scales_and_offsets(out: Array, base: int, positions: Lanes, s: Lanes, m: Lanes) -> None:
    # The first four sub-blocks are `early`. Lanes hold disjoint bits, so a sum joins them.
    early, byte = (v.lane_numbers() & 4) == 0, 8 * (v.lane_numbers() & 3)
    late = v.select(early, 0, (s & 15) | ((m & 15) << 4))
    v.put_u32(out, base + 4, positions, v.sum_of_8(v.select(early, s, (s >> 4) << 6) << byte))
    v.put_u32(out, base + 8, positions, v.sum_of_8(v.select(early, m, (m >> 4) << 6) << byte))
    v.put_u32(out, base + 12, positions, v.sum_of_8(late << byte))


@inlined
def _put_codes(out: Array, base: int, positions: Lanes, tile: Tile, bits: int) -> None:
    sub, low_bits = v.lane_numbers() & 7, 48 if bits == 5 else 16
    for i in range(0, 32, 4):
        if bits == 5:
            fifth_bits = (tiles.four_codes(tile, i, 16) >> 4) << sub
            v.put_u32(out, base + 16 + i, positions, v.sum_of_8(fifth_bits))
        low = tiles.four_codes(tile, i, 15) << (4 * (sub & 1))
        v.put_u32(out, base + low_bits + i, positions + 32 * (sub >> 1), low | v.swap_1(low))


@kernel
def _encode_q4_k_or_q5_k(
    bits: int, trials: Trials, values: Array, importance: Array, weighted: bool, out: Array
) -> None:
    size, qmax = (144, 15.0) if bits == 4 else (176, 31.0)
    tile, positions = tiles.new_tile(32), (v.lane_numbers() >> 3) * size
    for start in range(0, len(values), TILE):
        base = start // 256 * size
        tiles.load(tile, values, importance, start, False)
        d, dmin, s, m = affine.fit_super_blocks(tile, qmax, 63.0, trials[int(weighted)])
        affine.fill_codes(tile, qmax, d * s, dmin * m)
        v.put_u32(out, base, positions, v.to_half(d) | (v.to_half(dmin) << 16))
        _put_scales_and_offsets(out, base, positions, v.ints(s), v.ints(m))
        _put_codes(out, base, positions, tile, bits)


@inlined
def _scale_and_offset(blocks: Array, base: int, sub: int) -> tuple[Lanes, Lanes]:
    s, m = v.u8_at(blocks, base + 4 + sub % 4), v.u8_at(blocks, base + 8 + sub % 4)
    if sub < 4:
        s, m = s & 63, m & 63
    else:
        low = v.u8_at(blocks, base + 8 + sub)
        s, m = ((s >> 6) << 4) | (low & 15), ((m >> 6) << 4) | (low >> 4)
    return tiles.half_at(blocks, base) * s, tiles.half_at(blocks, base + 2) * m


@kernel
def _decode_q4_k_or_q5_k(bits: int, blocks: Array, out: Array) -> None:
    size, low_bits = (144, 16) if bits == 4 else (176, 48)
    for block in range(len(out) // 256):
        base = block * size
        for sub in range(8):
            scale, offset = _scale_and_offset(blocks, base, sub)
            for i in (0, LANES):
                q = (v.load(blocks, base + low_bits + sub // 2 * 32 + i) >> (4 * (sub % 2))) & 15
                if bits == 5:
                    q |= ((v.load(blocks, base + 16 + i) >> sub) & 1) << 4
                v.store(out, block * 256 + sub * 32 + i, scale * q - offset)


def _six_bits(byte: int, nibble: int) -> Array:
    """Return the bit positions of the eight 6-bit scales or offsets of a Q4_K or Q5_K block."""
    k = np.arange(4)
    late = joined(bits_at(12 + k, 4 * nibble, 4), bits_at(byte + k, 6, 2))
    return np.concatenate([bits_at(byte + k, 0, 6), late])


def _q4_k_or_q5_k(bits: int, spans: list[float], weighted_spans: Array) -> Kernels:
    qmax = (1 << bits) - 1
    trials = (
        affine.trials_of(qmax, spans, (-0.25, 0, 0.25)),
        affine.trials_of(qmax, weighted_spans, (-0.3, 0, 0.3)),
    )
    low = bits_at((48 if bits == 5 else 16) + _I // 64 * 32 + _I % 32, _I // 32 % 2 * 4, 4)
    layout = BitLayout(
        codes=joined(low, _one_bit(16)) if bits == 5 else low,
        levels=np.arange(qmax + 1),
        scale=Factor(_six_bits(4, nibble=0), np.arange(64), f16_at=0),
        offset=Factor(_six_bits(8, nibble=1), -np.arange(64), f16_at=2),
        deltas=affine_deltas(3),
    )
    encode = partial(_encode_q4_k_or_q5_k, bits, trials)
    return Kernels(encode, partial(_decode_q4_k_or_q5_k, bits), layout)


Q4_K = _q4_k_or_q5_k(4, [14.5, 15, 15.5, 16], np.linspace(14, 16.4, 7))
Q5_K = _q4_k_or_q5_k(5, [30.5, 31, 31.5], np.linspace(29.8, 32.2, 7))


# Q6_K has sub-blocks of 16, each with an 8-bit scale.               value = d * s * (q - 32)
#
#   0                       128                      192          208      210
#   | low 4 bits of q x 256 | high 2 bits of q x 256 | s: i8 x 16 | d: f16 |
#
# In each half of the block, values j and j + 64 share a byte of low bits.

_Q6_K_TRIALS = (
    np.linspace(-29.7, -32.5, 11, dtype=np.float32),
    np.linspace(-29.3, -32.7, 21, dtype=np.float32),
)


@kernel
def _encode_q6_k(values: Array, importance: Array, weighted: bool, out: Array) -> None:
    tile, trials = tiles.new_tile(16), _Q6_K_TRIALS[int(weighted)]
    inverses = np.empty(LANES, np.float32)
    for start in range(0, len(values), 256):
        base = start // 256 * 210
        tiles.load(tile, values, importance, start, False)
        d, s = tiles.quantize_scales(tiles.fit_scale(tile, 32.0, trials), tile, 128.0)
        v.store(inverses, 0, tiles.reciprocal(d * s))
        v.store(out, base + 192, v.ints(s))
        v.put_u16(out, base + 208, v.ints(0), v.to_half(d))
        for half in range(2):
            for j in (0, LANES):
                high, low = v.ints(0), v.ints(0)
                for quarter in range(4):
                    at = 128 * half + 32 * quarter + j
                    x = v.load(values, start + at) * inverses[at // 16]
                    q = v.ints(tiles.signed_level(x, 32.0)) + 32
                    high |= (q >> 4) << (2 * quarter)
                    low |= (q & 15) << (8 * (quarter % 2) + 4 * (quarter // 2))
                v.store(out, base + 64 * half + j, low)
                v.store(out, base + 64 * half + 32 + j, low >> 8)
                v.store(out, base + 128 + 32 * half + j, high)


@kernel
def _decode_q6_k(blocks: Array, out: Array) -> None:
    signed = blocks.view(np.int8)
    for block in range(len(out) // 256):
        base = block * 210
        d = tiles.half_at(blocks, base + 208)
        for sub in range(16):
            half, quarter, j = sub // 8, sub // 2 % 4, sub % 2 * LANES
            low = v.load(blocks, base + 64 * half + 32 * (quarter % 2) + j) >> (4 * (quarter // 2))
            q = (low & 15) | (_two_bits_at(blocks, base + 128, sub) << 4)
            v.store(out, block * 256 + sub * 16, d * signed[base + 192 + sub] * (q - 32))


_Q6_K_LAYOUT = BitLayout(
    codes=joined(bits_at(_I // 128 * 64 + _I % 64, _I % 128 // 64 * 4, 4), _two_bits(128)),
    levels=np.arange(64) - 32,
    scale=Factor(bits_at(192 + _K, 0, 8), np.arange(256).astype(np.int8), f16_at=208),
    deltas=scale_deltas(20),
)
Q6_K = Kernels(_encode_q6_k, _decode_q6_k, _Q6_K_LAYOUT)
