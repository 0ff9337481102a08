"""Q4_1: 32 values in 20 bytes.

| d: f16 | m: f16 | q: 4 bits x 32 |            value = d * q + m
"""

import numpy as np

from ggufkit.kernels import Array, kernel
from ggufkit.quant import affine, tiles
from ggufkit.quant import simd as v
from ggufkit.quant.halves import to_half
from ggufkit.quant.simd import LANES
from ggufkit.quant.tiles import SUB_BLOCK, TILE

BYTES, TOP = 20, 15
_TRIALS = affine.trials_of(TOP, (15.2,), (0,))
_WEIGHTED_TRIALS = affine.trials_of(TOP, np.linspace(14, 16.4, 7), (-0.3, 0, 0.3))


@kernel
def encode(values: Array, importance: Array, weighted: bool, out: Array) -> None:
    tile, weights, codes = tiles.new_tile(), tiles.new_tile(), np.empty(TILE, np.int32)
    places, trials = v.lane_numbers() * BYTES, _WEIGHTED_TRIALS if weighted else _TRIALS
    for start in range(0, len(values), TILE):
        base = start // SUB_BLOCK * BYTES
        tiles.load_tile(tile, values, start, SUB_BLOCK)
        tiles.load_weights(weights, importance, start, SUB_BLOCK)
        d, m = affine.fit_alone(codes, tile, weights, TOP, trials, int(weighted))
        v.put_u32(out, base, places, to_half(d) | to_half(m) << 16)
        tiles.put_nibbles(out, base + 4, places, codes)


@kernel
def decode(blocks: Array, out: Array) -> None:
    for block in range(len(blocks) // BYTES):
        base = block * BYTES
        d, m = tiles.half_at(blocks, base), tiles.half_at(blocks, base + 2)
        pairs = v.load(blocks, base + 4)
        v.store(out, block * 32, d * (pairs & 15) + m)
        v.store(out, block * 32 + LANES, d * (pairs >> 4) + m)
