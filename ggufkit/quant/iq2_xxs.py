"""IQ2_XXS: 256 values in 66 bytes, as 32 words of a codebook of 256.

| d: f16 | for each sub-block of 32: word: u8 x 4, and a u32 of 7 signs x 4, then s: 4 bits |

value = d * (2s + 1) / 8 * sign * grid[word][i]
"""

from ggufkit.kernels import Array, kernel
from ggufkit.quant import grids, octets, tiles
from ggufkit.quant import simd as v
from ggufkit.quant.grids import grid_of
from ggufkit.quant.octets import Book
from ggufkit.quant.simd import LANES

BYTES = 66
_SHAPE = octets.Shape(size=32)


def encode(values: Array, importance: Array, weighted: bool, out: Array) -> None:
    _encode(values, importance**octets.TEMPER, octets.book_of("IQ2_XXS"), out)


def decode(blocks: Array, out: Array) -> None:
    _decode(blocks, grid_of("IQ2_XXS"), out)


@kernel
def _encode(values: Array, importance: Array, book: Book, out: Array) -> None:
    work = octets.new_work()
    for start in range(0, len(values), _SHAPE.size * LANES):
        base = start // 256 * BYTES
        octets.load(work, values, importance, start, _SHAPE)
        negative = grids.split_even(work.tile, work.weights, _SHAPE.size)
        d, s = octets.search(work, _SHAPE, book)
        places, sub = (v.lane_numbers() >> 3) * BYTES, v.lane_numbers() & 7
        v.put_u16(out, base, places, d)
        v.put_u32(out, base + 2, places + 8 * sub, tiles.word_of(work.chosen, 0, 0xFF))
        v.put_u32(out, base + 6, places + 8 * sub, negative | s << 28)


@kernel
def _decode(blocks: Array, grid: Array, out: Array) -> None:
    for block in range(len(blocks) // BYTES):
        base = block * BYTES
        d = tiles.half_at(blocks, base) * 0.125
        for run in range(16):  # of 16 values: half a sub-block
            two = v.u16_at(blocks, base + 2 + 8 * (run // 2) + 2 * (run % 2))
            tail = v.u32_at(blocks, base + 6 + 8 * (run // 2))
            bits = tail >> 14 * (run % 2)
            sizes = d * (2 * (tail >> 28) + 1) * octets.two_words(grid, two & 0xFF, two >> 8)
            negative = grids.completed(bits, bits >> 7)
            v.store(out, block * 256 + run * LANES, grids.applied(sizes, negative))
