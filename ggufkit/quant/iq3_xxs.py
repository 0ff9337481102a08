"""IQ3_XXS: 256 values in 98 bytes, as 64 words of a codebook of 256.

| d: f16 | word: u8 x 64 | for each sub-block, a u32: 7 signs x 4, then s: 4 bits |

value = d * (2s + 1) / 4 * sign * grid[word][i]

The eighth sign of each eight is whatever makes the number of negative ones even.
"""

import numpy as np

from ggufkit.kernels import Array, kernel
from ggufkit.quant import codebook, tiles
from ggufkit.quant import simd as v
from ggufkit.quant.codebook import GROUPS, Codebook
from ggufkit.quant.simd import LANES, Lanes, step
from ggufkit.quant.tiles import SUB_BLOCK, TILE

BYTES = 98
_WORDS, _SIGNS = 2, 66  # where they start
_EIGHT_SIGNS = np.array([bits | bits.bit_count() % 2 << 7 for bits in range(128)], np.uint8)


def encode(values: Array, importance: Array, weighted: bool, out: Array) -> None:
    _encode(values, importance, weighted, codebook.codebook_of("IQ3_XXS", weighted), out)


def decode(blocks: Array, out: Array) -> None:
    _decode(blocks, codebook.grid_of("IQ3_XXS"), out)


@step
def _even_signs(tile: Array, weights: Array, signs: Lanes) -> Lanes:
    """Where eight signs are odd, flip the one that costs least; its magnitude becomes negative.
    Returns the 28 stored bits."""
    stored = v.ints(0)
    for first in range(0, SUB_BLOCK, 8):
        eight = signs >> first & 0xFF
        parity = eight ^ eight >> 4
        parity ^= parity >> 2
        least, cheapest = v.floats(np.inf), v.ints(0)
        for i in range(8):
            cost = v.load(weights, (first + i) * LANES) * v.load(tile, (first + i) * LANES)
            cheapest, least = v.select(cost < least, 1 << i, cheapest), v.minimum(cost, least)
        flip = cheapest * ((parity ^ parity >> 1) & 1)
        for i in range(8):
            x = v.load(tile, (first + i) * LANES)
            v.store(tile, (first + i) * LANES, v.select(flip == 1 << i, 0.0 - x, x))
        stored |= ((eight ^ flip) & 0x7F) << first // 8 * 7
    return stored


@kernel
def _encode(values: Array, importance: Array, weighted: bool, book: Codebook, out: Array) -> None:
    tile, weights, words = tiles.new_tile(), tiles.new_tile(), np.empty(GROUPS * LANES, np.int32)
    columns = tiles.new_tile()
    places, sub = (v.lane_numbers() >> 3) * BYTES, v.lane_numbers() & 7
    for start in range(0, len(values), TILE):
        base = start // 256 * BYTES
        tiles.load_tile(tile, values, start, SUB_BLOCK)
        codebook.load_weights(weights, columns, tile, importance, start, weighted)
        signs = _even_signs(tile, weights, codebook.split_signs(tile))
        d, s = codebook.search(words, tile, weights, weighted, book)
        v.put_u16(out, base, places, d)
        for group in (0, 4):
            v.put_u32(
                out, base + _WORDS + group, places + 8 * sub, tiles.word_of(words, group, 0xFF)
            )
        v.put_u32(out, base + _SIGNS, places + 4 * sub, signs | s << 28)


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
            signs = (
                v.u8_at(_EIGHT_SIGNS, bits & 0x7F) | v.u8_at(_EIGHT_SIGNS, bits >> 7 & 0x7F) << 8
            )
            scale = d * (2 * (tail >> 28) + 1) * 0.25
            v.store(out, block * 256 + run * LANES, codebook.signed(scale * magnitudes, signs))
