"""Q8_0: 32 values in 34 bytes. As in ggml, it takes no importance: there is nothing to gain.

| d: f16 | q: i8 x 32 |                value = d * q
"""

import numpy as np

from ggufkit.kernels import Array, kernel
from ggufkit.quant import simd as v
from ggufkit.quant import tiles
from ggufkit.quant.halves import to_half
from ggufkit.quant.simd import LANES
from ggufkit.quant.tiles import SUB_BLOCK, TILE

BYTES = 34


@kernel
def encode(values: Array, importance: Array, weighted: bool, out: Array) -> None:
    tile, codes = tiles.new_tile(), np.empty(TILE, np.int32)
    places = v.lane_numbers() * BYTES
    for start in range(0, len(values), TILE):
        base = start // SUB_BLOCK * BYTES
        tiles.load_tile(tile, values, start, SUB_BLOCK)
        d = tiles.half_at_least(v.absolute(tiles.extreme(tile, SUB_BLOCK)) / 127.0)
        inverse = tiles.ratio(v.floats(1.0), d)
        for i in range(0, TILE, LANES):
            v.store(codes, i, v.ints(v.rounded(v.clamp(v.load(tile, i) * inverse, -127.0, 127.0))))
        v.put_u16(out, base, places, to_half(d))
        for i in range(0, SUB_BLOCK, 4):
            v.put_u32(out, base + 2 + i, places, tiles.word_of(codes, i, 0xFF))


@kernel
def decode(blocks: Array, out: Array) -> None:
    signed = blocks.view(np.int8)
    for block in range(len(blocks) // BYTES):
        d = tiles.half_at(blocks, block * BYTES)
        for i in (0, LANES):
            v.store(out, block * 32 + i, d * v.load(signed, block * BYTES + 2 + i))
