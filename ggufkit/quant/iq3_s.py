"""IQ3_S: 256 values in 110 bytes, as 64 words of a codebook of 512. It has no level for zero.

| d: f16 | low 8 bits of word x 64 | bit 8 of word x 64 | sign x 256 | s: 4 bits x 8 |

value = d * (2s + 1) * sign * grid[word][i]
"""

import numpy as np

from ggufkit.kernels import Array, kernel
from ggufkit.quant import codebook, grids, tiles
from ggufkit.quant import simd as v
from ggufkit.quant.codebook import GROUPS, Codebook
from ggufkit.quant.grids import grid_of
from ggufkit.quant.simd import LANES
from ggufkit.quant.tiles import SUB_BLOCK, TILE

BYTES = 110
_WORDS, _HIGH_BITS, _SIGNS, _SCALES = 2, 66, 74, 106  # where they start


def encode(values: Array, importance: Array, weighted: bool, out: Array) -> None:
    _encode(values, importance, weighted, codebook.codebook_of("IQ3_S", weighted), out)


def decode(blocks: Array, out: Array) -> None:
    _decode(blocks, grid_of("IQ3_S"), out)


@kernel
def _encode(values: Array, importance: Array, weighted: bool, book: Codebook, out: Array) -> None:
    tile, weights, words = tiles.new_tile(), tiles.new_tile(), np.empty(GROUPS * LANES, np.int32)
    columns = tiles.new_tile()
    places, sub = (v.lane_numbers() >> 3) * BYTES, v.lane_numbers() & 7
    for start in range(0, len(values), TILE):
        base = start // 256 * BYTES
        tiles.load_tile(tile, values, start, SUB_BLOCK)
        codebook.load_weights(weights, columns, tile, importance, start, weighted)
        negative = grids.split(tile, SUB_BLOCK)
        d, s = codebook.search(words, tile, weights, weighted, book)
        high_bits = v.ints(0)
        for group in range(GROUPS):
            high_bits |= v.load(words, group * LANES) >> 8 << group
        v.put_u16(out, base, places, d)
        for group in (0, 4):
            v.put_u32(
                out, base + _WORDS + group, places + 8 * sub, tiles.word_of(words, group, 0xFF)
            )
        v.put_u8(out, base + _HIGH_BITS, places + sub, high_bits)
        v.put_u32(out, base + _SIGNS, places + 4 * sub, negative)
        v.put_u32(out, base + _SCALES, places, v.sum_of_8(s << 4 * sub))


@kernel
def _decode(blocks: Array, grid: Array, out: Array) -> None:
    for block in range(len(blocks) // BYTES):
        base = block * BYTES
        d, scales = tiles.half_at(blocks, base), v.u32_at(blocks, base + _SCALES)
        for run in range(16):  # of 16 values: half a sub-block
            low = v.u32_at(blocks, base + _WORDS + 4 * run)
            high = v.u8_at(blocks, base + _HIGH_BITS + run // 2) >> 4 * (run % 2)
            magnitudes = v.load_quads(
                grid,
                low & 0xFF | (high & 1) << 8,
                low >> 8 & 0xFF | (high & 2) << 7,
                low >> 16 & 0xFF | (high & 4) << 6,
                low >> 24 | (high & 8) << 5,
            )
            scale = d * (2 * (scales >> 4 * (run // 2) & 15) + 1)
            negative = v.u16_at(blocks, base + _SIGNS + 2 * run)
            v.store(out, block * 256 + run * LANES, grids.applied(scale * magnitudes, negative))
