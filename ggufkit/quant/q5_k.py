"""Q5_K: 256 values in 176 bytes: Q4_K with a fifth bit for each value.

| d: f16 | dmin: f16 | s and m: 12 bytes | bit 4 of q x 256 | low 4 bits of q x 256 |

value = d * s * q - dmin * m. Byte j of the fifth bits has value j of sub-block k in its bit k.
"""

import numpy as np

from ggufkit.kernels import Array, kernel
from ggufkit.quant import affine, q4_k, tiles
from ggufkit.quant import simd as v
from ggufkit.quant.simd import LANES
from ggufkit.quant.tiles import SUB_BLOCK, TILE

BYTES, TOP = 176, 31
_HIGH_BITS, _LOW_BITS = 16, 48  # where they start
_TRIALS = affine.trials_of(TOP, (30.5, 31, 31.5), (-0.25, 0, 0.25))
_WEIGHTED_TRIALS = affine.trials_of(TOP, np.linspace(29.8, 32.2, 7), (-0.3, 0, 0.3))


@kernel
def encode(values: Array, importance: Array, weighted: bool, out: Array) -> None:
    tile, weights, codes = tiles.new_tile(), tiles.new_tile(), np.empty(TILE, np.int32)
    places, trials = (v.lane_numbers() >> 3) * BYTES, _WEIGHTED_TRIALS if weighted else _TRIALS
    for start in range(0, len(values), TILE):
        base = start // 256 * BYTES
        tiles.load_tile(tile, values, start, SUB_BLOCK)
        tiles.load_weights(weights, importance, start, SUB_BLOCK)
        q4_k.encode_head(out, base, places, codes, tile, weights, TOP, trials)
        for i in range(0, SUB_BLOCK, 4):
            bits = tiles.word_of(codes, i, 16) >> 4 << (v.lane_numbers() & 7)
            v.put_u32(out, base + _HIGH_BITS + i, places, v.sum_of_8(bits))
        q4_k.put_nibbles(out, base + _LOW_BITS, places, codes)


@kernel
def decode(blocks: Array, out: Array) -> None:
    for block in range(len(blocks) // BYTES):
        base = block * BYTES
        for sub in range(8):
            scale, offset = q4_k.scale_and_offset(blocks, base, sub)
            for i in (0, LANES):
                low = v.load(blocks, base + _LOW_BITS + sub // 2 * 32 + i) >> 4 * (sub % 2) & 15
                q = low | (v.load(blocks, base + _HIGH_BITS + i) >> sub & 1) << 4
                v.store(out, block * 256 + sub * SUB_BLOCK + i, scale * q - offset)
