"""IQ4_XS: 256 values in 136 bytes: eight sub-blocks of IQ4_NL with 6-bit scales.

| d: f16 | high 2 bits of s x 8 | low 4 bits of s x 8 | q: 4 bits x 256 |

value = d * (s - 32) * LEVELS[q]
"""

import numpy as np

from ggufkit.kernels import Array, kernel
from ggufkit.quant import iq4_nl, tiles
from ggufkit.quant import simd as v
from ggufkit.quant.halves import to_half
from ggufkit.quant.tiles import SUB_BLOCK, TILE

BYTES = 136


@kernel
def encode(values: Array, importance: Array, weighted: bool, out: Array) -> None:
    tile, weights, codes = tiles.new_tile(), tiles.new_tile(), np.empty(TILE, np.int32)
    places, sub = (v.lane_numbers() >> 3) * BYTES, v.lane_numbers() & 7
    for start in range(0, len(values), TILE):
        base = start // 256 * BYTES
        tiles.load_tile(tile, values, start, SUB_BLOCK)
        tiles.load_weights(weights, importance, start, SUB_BLOCK)
        scale = iq4_nl.fit_scale(tile, weights, weighted)
        d = tiles.half_at_least(tiles.block_extreme(scale, SUB_BLOCK) / -32.0)
        multiple = v.rounded(v.clamp(tiles.ratio(scale, d), -32.0, 31.0))
        iq4_nl.nearest_codes(codes, tile, d * multiple)
        s = v.ints(multiple) + 32
        v.put_u32(out, base, places, to_half(d) | v.sum_of_8(s >> 4 << 2 * sub) << 16)
        v.put_u32(out, base + 4, places, v.sum_of_8((s & 15) << 4 * sub))
        tiles.put_nibbles(out, base + 8, places + 16 * sub, codes)


@kernel
def decode(blocks: Array, out: Array) -> None:
    for block in range(len(blocks) // BYTES):
        base = block * BYTES
        d = tiles.half_at(blocks, base)
        high, low = v.u16_at(blocks, base + 2), v.u32_at(blocks, base + 4)
        for sub in range(8):
            s = (high >> 2 * sub & 3) << 4 | low >> 4 * sub & 15
            to, at = block * 256 + sub * SUB_BLOCK, base + 8 + 16 * sub
            iq4_nl.decode_sub_block(out, to, blocks, at, d * (s - 32))
