"""IQ2_XS: 256 values in 74 bytes, as 32 words of a codebook of 512, in sub-blocks of 16.

| d: f16 | word: 9 bits, then 7 signs: u16 x 32 | s: 4 bits x 16 |

value = d * (2s + 1) / 8 * sign * grid[word][i]
"""

from ggufkit.kernels import Array, kernel
from ggufkit.quant import grids, octets, tiles
from ggufkit.quant import simd as v
from ggufkit.quant.grids import grid_of
from ggufkit.quant.octets import Book
from ggufkit.quant.simd import LANES

BYTES = 74
_WORDS, _SCALES = 2, 66  # where they start
_SHAPE = octets.Shape(size=16)


def encode(values: Array, importance: Array, weighted: bool, out: Array) -> None:
    _encode(values, importance**octets.TEMPER, octets.book_of("IQ2_XS"), out)


def decode(blocks: Array, out: Array) -> None:
    _decode(blocks, grid_of("IQ2_XS"), out)


@kernel
def _encode(values: Array, importance: Array, book: Book, out: Array) -> None:
    work = octets.new_work()
    for start in range(0, len(values), _SHAPE.size * LANES):
        base = start // 256 * BYTES
        octets.load(work, values, importance, start, _SHAPE)
        negative = grids.split_even(work.tile, work.weights, _SHAPE.size)
        d, s = octets.search(work, _SHAPE, book)
        first = v.load(work.chosen, 0) | (negative & 0x7F) << 9
        second = v.load(work.chosen, LANES) | negative >> 7 << 9
        v.put_u16(out, base, v.ints(0), d)
        v.put_u32(out, base + _WORDS, 4 * v.lane_numbers(), first | second << 16)
        octets.put_halves(out, base + _SCALES, s)


@kernel
def _decode(blocks: Array, grid: Array, out: Array) -> None:
    for block in range(len(blocks) // BYTES):
        base = block * BYTES
        d = tiles.half_at(blocks, base) * 0.125
        for sub in range(16):
            two = v.u32_at(blocks, base + _WORDS + 4 * sub)
            scale = d * (2 * octets.half_byte(blocks, base + _SCALES, sub) + 1)
            sizes = scale * octets.two_words(grid, two & 511, two >> 16 & 511)
            negative = grids.completed(two >> 9, two >> 25)
            v.store(out, block * 256 + sub * LANES, grids.applied(sizes, negative))
