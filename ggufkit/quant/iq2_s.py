"""IQ2_S: 256 values in 82 bytes, as 32 words of a codebook of 1,024, in sub-blocks of 16.

| d: f16 | low 8 bits of word x 32 | sign x 256 | high 2 bits of word x 32 | s: 4 bits x 16 |

value = d * (2s + 1) / 8 * sign * grid[word][i]
"""

from ggufkit.kernels import Array, kernel
from ggufkit.quant import grids, octets, tiles
from ggufkit.quant import simd as v
from ggufkit.quant.grids import grid_of
from ggufkit.quant.octets import Book
from ggufkit.quant.simd import LANES

BYTES = 82
_WORDS, _SIGNS, _HIGH_BITS, _SCALES = 2, 34, 66, 74  # where they start
_SHAPE = octets.Shape(size=16, candidates=8)


def encode(values: Array, importance: Array, weighted: bool, out: Array) -> None:
    _encode(values, importance, octets.book_of("IQ2_S"), out)


def decode(blocks: Array, out: Array) -> None:
    _decode(blocks, grid_of("IQ2_S"), out)


@kernel
def _encode(values: Array, importance: Array, book: Book, out: Array) -> None:
    work = octets.new_work()
    for start in range(0, len(values), _SHAPE.size * LANES):
        base = start // 256 * BYTES
        octets.load(work, values, importance, start, _SHAPE)
        negative = grids.split(work.tile, _SHAPE.size)
        d, s = octets.search(work, _SHAPE, book)
        first, second = v.load(work.chosen, 0), v.load(work.chosen, LANES)
        v.put_u16(out, base, v.ints(0), d)
        v.put_u16(out, base + _WORDS, 2 * v.lane_numbers(), first & 0xFF | second << 8)
        v.put_u16(out, base + _SIGNS, 2 * v.lane_numbers(), negative)
        octets.put_halves(out, base + _HIGH_BITS, first >> 8 | second >> 8 << 2)
        octets.put_halves(out, base + _SCALES, s)


@kernel
def _decode(blocks: Array, grid: Array, out: Array) -> None:
    for block in range(len(blocks) // BYTES):
        base = block * BYTES
        d = tiles.half_at(blocks, base) * 0.125
        for sub in range(16):
            low = v.u16_at(blocks, base + _WORDS + 2 * sub)
            high = octets.half_byte(blocks, base + _HIGH_BITS, sub)
            levels = octets.two_words(grid, low & 0xFF | (high & 3) << 8, low >> 8 | high >> 2 << 8)
            scale = d * (2 * octets.half_byte(blocks, base + _SCALES, sub) + 1)
            negative = v.u16_at(blocks, base + _SIGNS + 2 * sub)
            v.store(out, block * 256 + sub * LANES, grids.applied(scale * levels, negative))
