"""Q2_0: 64 values in 18 bytes. A block takes two neighbouring lanes of a tile.

    0        2                18
    | d: f16 | q: 2 bits x 64 |            value = d * (q - 1)

The type is meant for ternary models, whose weights -d, 0 and d it represents exactly.
"""

import numpy as np

from ggufkit.kernels import Array, kernel
from ggufkit.quant import simd as v
from ggufkit.quant import tiles
from ggufkit.quant.layout import BitLayout, Factor, Kernels, bits_at, scale_deltas
from ggufkit.quant.simd import LANES
from ggufkit.quant.tiles import TILE

_BYTES = 18
_TRIALS = np.array([1.0, 2.4], np.float32)  # where the value of largest magnitude is mapped


@kernel
def _encode(values: Array, importance: Array, weighted: bool, out: Array) -> None:
    tile = tiles.new_tile(32)
    positions, half = (v.lane_numbers() >> 1) * _BYTES, v.lane_numbers() & 1
    for start in range(0, len(values), TILE):
        base = start // 64 * _BYTES
        tiles.load(tile, values, importance, start, False)
        peak = tiles.signed_peak(tile)
        unit = tiles.reciprocal(tiles.larger_magnitude(peak, v.swap_1(peak)))
        best = v.floats(0.0), v.floats(0.0)
        for trial in _TRIALS:
            xq, qq = tiles.level_sums(tile, unit * trial, -1.0, 2.0)
            best = tiles.keep_better(best, xq + v.swap_1(xq), qq + v.swap_1(qq))
        d = tiles.as_half(best[1])
        v.put_u16(out, base, positions, v.to_half(d))
        inverse = tiles.reciprocal(d)
        for first in (0, 16):
            packed = v.ints(0)
            for i in range(16):
                x = v.load(tile.values, (first + i) * LANES) * inverse
                packed |= (v.ints(v.rounded(v.clamp(x, -1.0, 2.0))) + 1) << (2 * i)
            v.put_u32(out, base + 2 + first // 4, positions + 8 * half, packed)


@kernel
def _decode(blocks: Array, out: Array) -> None:
    for block in range(len(out) // 64):
        d = tiles.half_at(blocks, block * _BYTES)
        for run in range(4):  # of 16 values
            q = (v.u32_at(blocks, block * _BYTES + 2 + 4 * run) >> (2 * v.lane_numbers())) & 3
            v.store(out, block * 64 + run * LANES, d * (q - 1))


_LAYOUT = BitLayout(
    codes=bits_at(2, 2 * np.arange(64), 2),
    levels=np.arange(4) - 1,
    scale=Factor(bits_at(np.arange(2), 0, 0), np.ones(1), f16_at=0),  # no field: the scale is d
    deltas=scale_deltas(0),
)
Q2_0 = Kernels(_encode, _decode, _LAYOUT)
