"""IQ4_NL: 32 values in 18 bytes, on levels that lie closer together near zero.

| d: f16 | q: 4 bits x 32 |            value = d * LEVELS[q]
"""

import numpy as np

from ggufkit.kernels import Array, kernel
from ggufkit.quant import simd as v
from ggufkit.quant import tiles
from ggufkit.quant.halves import to_half
from ggufkit.quant.simd import LANES, Lanes, step
from ggufkit.quant.tiles import SUB_BLOCK, TILE

BYTES = 18
LEVELS = np.array(
    [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], np.int8
)
_BORDERS = (LEVELS[1:] + LEVELS[:-1].astype(np.float32)) / 2
# Cubics from a value to its code and back. Close enough for searching, they need no look-up.
_TO_CODE = np.polyfit(_BORDERS, np.arange(15) + 0.5, 3).astype(np.float32)
_TO_LEVEL = np.polyfit(np.arange(16), LEVELS, 3).astype(np.float32)
# Where the extreme value may fall: near either end of the levels.
_TRIALS = np.array([-130, 116, -122, -138, -108, 110, 122, -126], np.float32)
_WEIGHTED_TRIALS = np.array([*range(-142, -103, 4), *range(104, 129, 4)], np.float32)


@step
def _cubic(c: Array, x: Lanes) -> Lanes:
    return ((c[0] * x + c[1]) * x + c[2]) * x + c[3]


@step
def fit_scale(tile: Array, weights: Array, weighted: bool) -> Lanes:
    unit = tiles.ratio(v.floats(1.0), tiles.extreme(tile, SUB_BLOCK))
    best = v.floats(0.0), v.floats(0.0)
    for trial in _WEIGHTED_TRIALS if weighted else _TRIALS:
        inverse, xq, qq = unit * trial, v.floats(0.0), v.floats(0.0)
        for i in range(0, TILE, LANES):
            x = v.load(tile, i)
            code = v.rounded(_cubic(_TO_CODE, v.clamp(x * inverse, -127.0, 113.0)))
            q = _cubic(_TO_LEVEL, code)
            weighted_q = v.load(weights, i) * q
            xq += weighted_q * x
            qq += weighted_q * q
        best = tiles.keep_better(best, xq, qq)
    return best[1]


@step
def nearest_codes(codes: Array, tile: Array, scale: Lanes) -> None:
    inverse = tiles.ratio(v.floats(1.0), scale)
    for i in range(0, TILE, LANES):
        y, code = v.load(tile, i) * inverse, v.ints(0)
        for border in range(len(_BORDERS)):
            code = v.select(y > _BORDERS[border], border + 1, code)
        v.store(codes, i, code)


@step
def decode_sub_block(out: Array, to: int, blocks: Array, at: int, scale: Lanes) -> None:
    pairs = v.load(blocks, at)
    v.store(out, to, scale * v.look_up(LEVELS, pairs & 15))
    v.store(out, to + LANES, scale * v.look_up(LEVELS, pairs >> 4))


@kernel
def encode(values: Array, importance: Array, weighted: bool, out: Array) -> None:
    tile, weights, codes = tiles.new_tile(), tiles.new_tile(), np.empty(TILE, np.int32)
    places = v.lane_numbers() * BYTES
    for start in range(0, len(values), TILE):
        base = start // SUB_BLOCK * BYTES
        tiles.load_tile(tile, values, start, SUB_BLOCK)
        tiles.load_weights(weights, importance, start, SUB_BLOCK)
        d = tiles.as_half(fit_scale(tile, weights, weighted))
        nearest_codes(codes, tile, d)
        v.put_u16(out, base, places, to_half(d))
        tiles.put_nibbles(out, base + 2, places, codes)


@kernel
def decode(blocks: Array, out: Array) -> None:
    for block in range(len(blocks) // BYTES):
        d = tiles.half_at(blocks, block * BYTES)
        decode_sub_block(out, block * 32, blocks, block * BYTES + 2, d)
