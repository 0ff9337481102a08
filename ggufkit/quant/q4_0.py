"""Q4_0: 32 values in 18 bytes.

| d: f16 | q: 4 bits x 32 |            value = d * (q - 8)
"""

import numpy as np

from ggufkit.kernels import Array, kernel
from ggufkit.quant import simd as v
from ggufkit.quant import tiles
from ggufkit.quant.halves import to_half
from ggufkit.quant.simd import LANES
from ggufkit.quant.tiles import SUB_BLOCK, TILE

BYTES, REACH = 18, 8.0
_TRIALS = np.array([-8.0, -8.4, -7.6], np.float32)
_WEIGHTED_TRIALS = np.linspace(-6.9, -9.3, 17, dtype=np.float32)


@kernel
def encode(values: Array, importance: Array, weighted: bool, out: Array) -> None:
    tile, weights, codes = tiles.new_tile(), tiles.new_tile(), np.empty(TILE, np.int32)
    places, trials = v.lane_numbers() * BYTES, _WEIGHTED_TRIALS if weighted else _TRIALS
    for start in range(0, len(values), TILE):
        base = start // SUB_BLOCK * BYTES
        tiles.load_tile(tile, values, start, SUB_BLOCK)
        tiles.load_weights(weights, importance, start, SUB_BLOCK)
        d = tiles.as_half(tiles.fit_even_levels(tile, weights, SUB_BLOCK, REACH, trials))
        tiles.even_codes(codes, tile, d, REACH)
        v.put_u16(out, base, places, to_half(d))
        tiles.put_nibbles(out, base + 2, places, codes)


@kernel
def decode(blocks: Array, out: Array) -> None:
    for block in range(len(blocks) // BYTES):
        d, pairs = tiles.half_at(blocks, block * BYTES), v.load(blocks, block * BYTES + 2)
        v.store(out, block * 32, d * ((pairs & 15) - 8))
        v.store(out, block * 32 + LANES, d * ((pairs >> 4) - 8))
