"""IQ3_XXS: 256 values in 98 bytes, as 64 words of a codebook of 256.

| d: f16 | word: u8 x 64 | for each sub-block, a u32: 7 signs x 4, then s: 4 bits |

value = d * (2s + 1) / 4 * sign * grid[word][i]

The eighth sign of each eight is whatever makes the number of negative ones even.
"""

import numpy as np

from ggufkit.kernels import Array, kernel
from ggufkit.quant import codebook, grids, tiles
from ggufkit.quant import simd as v
from ggufkit.quant.codebook import GROUPS, Codebook
from ggufkit.quant.grids import grid_of
from ggufkit.quant.simd import LANES
from ggufkit.quant.tiles import SUB_BLOCK, TILE

BYTES = 98
_WORDS, _SIGNS = 2, 66  # where they start


def encode(values: Array, importance: Array, weighted: bool, out: Array) -> None:
    _encode(values, importance, weighted, codebook.codebook_of("IQ3_XXS", weighted), out)


def decode(blocks: Array, out: Array) -> None:
    _decode(blocks, grid_of("IQ3_XXS"), out)


@kernel
def _encode(values: Array, importance: Array, weighted: bool, book: Codebook, out: Array) -> None:
    tile, weights, words = tiles.new_tile(), tiles.new_tile(), np.empty(GROUPS * LANES, np.int32)
    columns = tiles.new_tile()
    places, sub = (v.lane_numbers() >> 3) * BYTES, v.lane_numbers() & 7
    for start in range(0, len(values), TILE):
        base = start // 256 * BYTES
        tiles.load_tile(tile, values, start, SUB_BLOCK)
        codebook.load_weights(weights, columns, tile, importance, start, weighted)
        negative = grids.split_even(tile, weights, SUB_BLOCK)
        d, s = codebook.search(words, tile, weights, weighted, book)
        v.put_u16(out, base, places, d)
        for group in (0, 4):
            v.put_u32(
                out, base + _WORDS + group, places + 8 * sub, tiles.word_of(words, group, 0xFF)
            )
        v.put_u32(out, base + _SIGNS, places + 4 * sub, negative | s << 28)


@kernel
def _decode(blocks: Array, grid: Array, out: Array) -> None:
    for block in range(len(blocks) // BYTES):
        base = block * BYTES
        d = tiles.half_at(blocks, base)
        for run in range(16):  # of 16 values: half a sub-block
            four = v.u32_at(blocks, base + _WORDS + 4 * run)
            magnitudes = v.load_quads(
                grid, four & 0xFF, four >> 8 & 0xFF, four >> 16 & 0xFF, four >> 24
            )
            tail = v.u32_at(blocks, base + _SIGNS + 4 * (run // 2))
            bits = tail >> 14 * (run % 2)
            negative = grids.completed(bits, bits >> 7)
            scale = d * (2 * (tail >> 28) + 1) * 0.25
            v.store(out, block * 256 + run * LANES, grids.applied(scale * magnitudes, negative))
