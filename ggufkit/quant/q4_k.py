"""Q4_K: 256 values in 144 bytes: eight sub-blocks, each with a 6-bit scale s and offset m.

| d: f16 | dmin: f16 | s and m: 12 bytes | q: 4 bits x 256 |       value = d * s * q - dmin * m

Bytes 0-3 hold s[0:4] and, in their top bits, the high 2 bits of s[4:8]. Bytes 4-7 do the same for
m. Bytes 8-11 hold the low 4 bits of s[4:8] and, above them, those of m[4:8]. Two sub-blocks share
32 bytes of q, the first in the low halves.
"""

import numpy as np

from ggufkit.kernels import Array, kernel
from ggufkit.quant import affine, tiles
from ggufkit.quant import simd as v
from ggufkit.quant.halves import to_half
from ggufkit.quant.simd import LANES, Lanes, step
from ggufkit.quant.tiles import SUB_BLOCK, TILE

BYTES, TOP = 144, 15
_TRIALS = affine.trials_of(TOP, (14.5, 15, 15.5, 16), (-0.25, 0, 0.25))
_WEIGHTED_TRIALS = affine.trials_of(TOP, np.linspace(14, 16.4, 7), (-0.3, 0, 0.3))


@step
def encode_head(
    out: Array, base: int, places: Lanes, codes: Array, tile: Array, weights: Array, top: float,
    trials: Array,
) -> None:  # fmt: skip
    """Write a block's first 16 bytes, which Q5_K has too, and fill `codes`."""
    d, dmin, scales, offsets = affine.fit_nested(tile, weights, SUB_BLOCK, top, 63.0, trials)
    affine.fill_codes(codes, tile, SUB_BLOCK, top, d * scales, dmin * offsets)
    s, m = v.ints(scales), v.ints(offsets)
    early, byte = (v.lane_numbers() & 4) == 0, 8 * (v.lane_numbers() & 3)
    late = v.select(early, 0, s & 15 | (m & 15) << 4)
    v.put_u32(out, base, places, to_half(d) | to_half(dmin) << 16)
    v.put_u32(out, base + 4, places, v.sum_of_8(v.select(early, s, s >> 4 << 6) << byte))
    v.put_u32(out, base + 8, places, v.sum_of_8(v.select(early, m, m >> 4 << 6) << byte))
    v.put_u32(out, base + 12, places, v.sum_of_8(late << byte))


@step
def put_nibbles(out: Array, base: int, places: Lanes, codes: Array) -> None:
    sub = v.lane_numbers() & 7
    for i in range(0, SUB_BLOCK, 4):
        word = tiles.word_of(codes, i, 15) << 4 * (sub & 1)
        v.put_u32(out, base + i, places + 32 * (sub >> 1), word | v.swap_1(word))


@step
def scale_and_offset(blocks: Array, base: int, sub: int) -> tuple[Lanes, Lanes]:
    s, m = v.u8_at(blocks, base + 4 + sub % 4), v.u8_at(blocks, base + 8 + sub % 4)
    if sub < 4:
        s, m = s & 63, m & 63
    else:
        low = v.u8_at(blocks, base + 8 + sub)
        s, m = s >> 6 << 4 | low & 15, m >> 6 << 4 | low >> 4
    return tiles.half_at(blocks, base) * s, tiles.half_at(blocks, base + 2) * m


@kernel
def encode(values: Array, importance: Array, weighted: bool, out: Array) -> None:
    tile, weights, codes = tiles.new_tile(), tiles.new_tile(), np.empty(TILE, np.int32)
    places, trials = (v.lane_numbers() >> 3) * BYTES, _WEIGHTED_TRIALS if weighted else _TRIALS
    for start in range(0, len(values), TILE):
        base = start // 256 * BYTES
        tiles.load_tile(tile, values, start, SUB_BLOCK)
        tiles.load_weights(weights, importance, start, SUB_BLOCK)
        encode_head(out, base, places, codes, tile, weights, TOP, trials)
        put_nibbles(out, base + 16, places, codes)


@kernel
def decode(blocks: Array, out: Array) -> None:
    for block in range(len(blocks) // BYTES):
        base = block * BYTES
        for sub in range(8):
            scale, offset = scale_and_offset(blocks, base, sub)
            for i in (0, LANES):
                q = v.load(blocks, base + 16 + sub // 2 * 32 + i) >> 4 * (sub % 2) & 15
                v.store(out, block * 256 + sub * SUB_BLOCK + i, scale * q - offset)
