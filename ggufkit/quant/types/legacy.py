"""ggml's oldest types, whose blocks have 32 values and one f16 scale.

    Q4_0, 18 bytes  | d: f16 | q: 4 bits x 32 |                                 value = d * (q - 8)
    Q5_0, 22 bytes  | d: f16 | bit 4 of q: u32 | low 4 bits x 32 |              value = d * (q - 16)
    Q4_1, 20 bytes  | d: f16 | m: f16 | q: 4 bits x 32 |                        value = d * q + m
    Q5_1, 24 bytes  | d: f16 | m: f16 | bit 4 of q: u32 | low 4 bits x 32 |     value = d * q + m
    Q8_0, 34 bytes  | d: f16 | q: i8 x 32 |                                     value = d * q

The 4 bits of codes j and j + 16 share a byte. Q4_0 and Q5_0 share their kernels, which take the
number of bits, and so do Q4_1 and Q5_1.
"""

from functools import partial

import numpy as np

from ggufkit.kernels import Array, kernel
from ggufkit.quant import affine, layout, tiles
from ggufkit.quant import simd as v
from ggufkit.quant.layout import F16_PERCENT, BitLayout, Kernels, Trials, half_factor
from ggufkit.quant.simd import LANES, Lanes, inlined
from ggufkit.quant.tiles import TILE, Tile

_Q8_0_BYTES = 34


@kernel
def _encode_q8_0(values: Array, importance: Array, weighted: bool, out: Array) -> None:
    """Encode Q8_0. As in ggml, the importance is ignored, since at 8 bits it gains nothing."""
    tile, positions = tiles.new_tile(32), v.lane_numbers() * _Q8_0_BYTES
    for start in range(0, len(values), TILE):
        base = start // 32 * _Q8_0_BYTES
        tiles.load_values(tile, values, start)
        d = tiles.half_at_least(v.absolute(tiles.signed_peak(tile)) / 127.0)
        inverse = tiles.reciprocal(d)
        for i in range(0, tile.size * LANES, LANES):
            q = v.rounded(v.clamp(v.load(tile.values, i) * inverse, -127.0, 127.0))
            v.store(tile.codes, i, v.ints(q))
        v.put_u16(out, base, positions, v.to_half(d))
        for i in range(0, 32, 4):
            v.put_u32(out, base + 2 + i, positions, tiles.four_codes(tile, i, 0xFF))


@kernel
def _decode_q8_0(blocks: Array, out: Array) -> None:
    signed = blocks.view(np.int8)
    for block in range(len(out) // 32):
        d = tiles.half_at(blocks, block * _Q8_0_BYTES)
        for i in (0, LANES):
            v.store(out, block * 32 + i, d * v.load(signed, block * _Q8_0_BYTES + 2 + i))


@inlined
def _put_codes(out: Array, at: int, positions: Lanes, tile: Tile, bits: int) -> None:
    if bits == 5:
        fifth_bits = v.ints(0)
        for i in range(32):
            fifth_bits |= (v.load(tile.codes, i * LANES) >> 4) << i
        v.put_u32(out, at, positions, fifth_bits)
    tiles.put_nibbles(out, at + 4 if bits == 5 else at, positions, tile)


@inlined
def _codes_at(blocks: Array, at: int, bits: int) -> tuple[Lanes, Lanes]:
    """Read a block's 4- or 5-bit codes, as two vectors: codes 0-15 and codes 16-31."""
    if bits == 4:
        return v.load(blocks, at) & 15, v.load(blocks, at) >> 4
    pairs, lane = v.load(blocks, at + 4), v.lane_numbers()
    first, second = (v.u16_at(blocks, at) >> lane) & 1, (v.u16_at(blocks, at + 2) >> lane) & 1
    return (pairs & 15) | (first << 4), (pairs >> 4) | (second << 4)


def _code_bits(byte: int, bits: int) -> Array:
    """Return the bit positions of a block's codes, for its `BitLayout`."""
    if bits == 4:
        return layout.nibbles_at(byte)
    return layout.joined(layout.nibbles_at(byte + 4), layout.bits_at(byte, np.arange(32), 1))


@kernel
def _encode_symmetric(
    bits: int, trials: Trials, values: Array, importance: Array, weighted: bool, out: Array
) -> None:
    size, nmax = (18, 8.0) if bits == 4 else (22, 16.0)
    tile, positions = tiles.new_tile(32), v.lane_numbers() * size
    for start in range(0, len(values), TILE):
        base = start // 32 * size
        tiles.load(tile, values, importance, start, False)
        d = tiles.as_half(tiles.fit_scale(tile, nmax, trials[int(weighted)]))
        inverse = tiles.reciprocal(d)
        for i in range(0, tile.size * LANES, LANES):
            level = tiles.signed_level(v.load(tile.values, i) * inverse, nmax)
            v.store(tile.codes, i, v.ints(level + nmax))
        v.put_u16(out, base, positions, v.to_half(d))
        _put_codes(out, base + 2, positions, tile, bits)


@kernel
def _decode_symmetric(bits: int, blocks: Array, out: Array) -> None:
    size, middle = (18, 8) if bits == 4 else (22, 16)
    for block in range(len(out) // 32):
        base = block * size
        d, (first, second) = tiles.half_at(blocks, base), _codes_at(blocks, base + 2, bits)
        v.store(out, block * 32, d * (first - middle))
        v.store(out, block * 32 + LANES, d * (second - middle))


def _symmetric(bits: int, trials: list[float], weighted_trials: Array, stride: int) -> Kernels:
    both = np.array(trials, np.float32), weighted_trials.astype(np.float32)
    levels, deltas = np.arange(1 << bits) - (1 << (bits - 1)), layout.scale_deltas(10, stride)
    fields = BitLayout(_code_bits(2, bits), levels, half_factor(0), deltas)
    return Kernels(partial(_encode_symmetric, bits, both), partial(_decode_symmetric, bits), fields)


@kernel
def _encode_affine(
    bits: int, trials: Trials, values: Array, importance: Array, weighted: bool, out: Array
) -> None:
    size, qmax = (20, 15.0) if bits == 4 else (24, 31.0)
    chosen, refits = (trials[1], 1) if weighted else (trials[0], 0)
    tile, positions = tiles.new_tile(32), v.lane_numbers() * size
    for start in range(0, len(values), TILE):
        base = start // 32 * size
        tiles.load(tile, values, importance, start, False)
        d, m = affine.fit_small_blocks(tile, qmax, chosen, refits)
        v.put_u32(out, base, positions, v.to_half(d) | (v.to_half(m) << 16))
        _put_codes(out, base + 4, positions, tile, bits)


@kernel
def _decode_affine(bits: int, blocks: Array, out: Array) -> None:
    for block in range(len(out) // 32):
        base = block * (20 if bits == 4 else 24)
        d, m = tiles.half_at(blocks, base), tiles.half_at(blocks, base + 2)
        first, second = _codes_at(blocks, base + 4, bits)
        v.store(out, block * 32, d * first + m)
        v.store(out, block * 32 + LANES, d * second + m)


def _affine(bits: int, span: float, weighted_spans: Array, stride: int) -> Kernels:
    qmax, deltas = (1 << bits) - 1, layout.affine_deltas(3, stride)
    plain = affine.trials_of(qmax, [span], [0])
    trials = plain, affine.trials_of(qmax, weighted_spans, [-0.3, 0, 0.3])
    levels = np.arange(qmax + 1)
    fields = BitLayout(_code_bits(4, bits), levels, half_factor(0), deltas, half_factor(2))
    return Kernels(partial(_encode_affine, bits, trials), partial(_decode_affine, bits), fields)


# The arguments are the bits of a code, the starting points of the scale search without and with an
# imatrix, and the step by which GPTQ varies the f16 scale.
Q4_0 = _symmetric(4, [-8.0, -8.4, -7.6], np.linspace(-6.9, -9.3, 17), 2 * F16_PERCENT)
Q5_0 = _symmetric(5, [-16.0, -16.4, -15.6], np.linspace(-14.5, -17.05, 18), F16_PERCENT)
Q4_1 = _affine(4, 15.2, np.linspace(14, 16.4, 7), 2 * F16_PERCENT)
Q5_1 = _affine(5, 31.2, np.linspace(29.8, 32.2, 7), F16_PERCENT)
Q8_0 = Kernels(_encode_q8_0, _decode_q8_0)
