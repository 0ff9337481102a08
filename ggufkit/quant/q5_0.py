"""Q5_0: 32 values in 22 bytes.

| d: f16 | bit 4 of each q: u32 | low 4 bits of q x 32 |         value = d * (q - 16)
"""

import numpy as np

from ggufkit.kernels import Array, kernel
from ggufkit.quant import simd as v
from ggufkit.quant import tiles
from ggufkit.quant.halves import to_half
from ggufkit.quant.simd import LANES
from ggufkit.quant.tiles import SUB_BLOCK, TILE

BYTES, REACH = 22, 16.0
_TRIALS = np.array([-16.0, -16.4, -15.6], np.float32)
_WEIGHTED_TRIALS = np.linspace(-14.5, -17.05, 18, dtype=np.float32)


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
        v.put_u32(out, base + 2, places, tiles.fifth_bits(codes))
        tiles.put_nibbles(out, base + 6, places, codes)


@kernel
def decode(blocks: Array, out: Array) -> None:
    for block in range(len(blocks) // BYTES):
        base = block * BYTES
        d = tiles.half_at(blocks, base)
        for half in range(2):
            q = tiles.five_bit_codes(blocks, base + 2, half)
            v.store(out, block * 32 + half * LANES, d * (q - 16))
