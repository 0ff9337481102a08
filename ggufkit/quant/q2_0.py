"""Q2_0: 64 values in 18 bytes. A block takes two neighbouring lanes of a tile.

| d: f16 | q: 2 bits x 64 |            value = d * (q - 1)

The type is meant for models trained to three values, -d, 0 and d, and those it holds exactly.
"""

import numpy as np

from ggufkit.kernels import Array, kernel
from ggufkit.quant import simd as v
from ggufkit.quant import tiles
from ggufkit.quant.halves import to_half
from ggufkit.quant.simd import LANES, Lanes, step
from ggufkit.quant.tiles import SUB_BLOCK, TILE

BYTES = 18
_TRIALS = np.array([1.0, 2.4], np.float32)  # the level at which the extreme value falls


@step
def _level(x: Lanes, inverse: Lanes) -> Lanes:
    return v.rounded(v.clamp(x * inverse, -1.0, 2.0))


@kernel
def encode(values: Array, importance: Array, weighted: bool, out: Array) -> None:
    tile, weights = tiles.new_tile(), tiles.new_tile()
    places, half = (v.lane_numbers() >> 1) * BYTES, v.lane_numbers() & 1
    for start in range(0, len(values), TILE):
        base = start // 64 * BYTES
        tiles.load_tile(tile, values, start, SUB_BLOCK)
        tiles.load_weights(weights, importance, start, SUB_BLOCK)
        extreme = tiles.extreme(tile, SUB_BLOCK)
        unit = tiles.ratio(v.floats(1.0), tiles.larger_magnitude(extreme, v.swap_1(extreme)))
        best = v.floats(0.0), v.floats(0.0)
        for trial in _TRIALS:
            xq, qq = v.floats(0.0), v.floats(0.0)
            for i in range(0, TILE, LANES):
                q = _level(v.load(tile, i), unit * trial)
                xq += v.load(weights, i) * q * v.load(tile, i)
                qq += v.load(weights, i) * q * q
            best = tiles.keep_better(best, xq + v.swap_1(xq), qq + v.swap_1(qq))
        d = tiles.as_half(best[1])
        v.put_u16(out, base, places, to_half(d))
        inverse = tiles.ratio(v.floats(1.0), d)
        for first in (0, 16):
            word = v.ints(0)
            for i in range(16):
                word |= v.ints(_level(v.load(tile, (first + i) * LANES), inverse)) + 1 << 2 * i
            v.put_u32(out, base + 2 + first // 4, places + 8 * half, word)


@kernel
def decode(blocks: Array, out: Array) -> None:
    for block in range(len(blocks) // BYTES):
        d = tiles.half_at(blocks, block * BYTES)
        for run in range(4):  # of 16 values
            q = v.u32_at(blocks, block * BYTES + 2 + 4 * run) >> 2 * v.lane_numbers() & 3
            v.store(out, block * 64 + run * LANES, d * (q - 1))
