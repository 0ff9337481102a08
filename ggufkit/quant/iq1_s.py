"""IQ1_S: 256 values in 50 bytes, as 32 words of a codebook of 2,048, in sub-blocks of 32.

| d: f16 | low 8 bits of word x 32 | u16 x 8: high 3 bits of word x 4, s: 3 bits, down: 1 bit |

value = d * (2s + 1) * (grid[word][i] + 1/8), or - 1/8 if down. The grid has -1, 0 and 1.
"""

from ggufkit.kernels import Array, kernel
from ggufkit.quant import grids, octets, tiles
from ggufkit.quant import simd as v
from ggufkit.quant.grids import grid_of
from ggufkit.quant.octets import Book
from ggufkit.quant.simd import LANES

BYTES = 50
_WORDS, _TAILS = 2, 34  # where they start
SHAPE = octets.Shape(
    size=32, first=-1.0, gap=1.0, multiples=8, of_rms=0.92, of_max=0.1, shift=0.125,
    shared_shift=True,
)  # fmt: skip


def encode(values: Array, importance: Array, weighted: bool, out: Array) -> None:
    _encode(values, importance, octets.book_of("IQ1_S"), out)


def decode(blocks: Array, out: Array) -> None:
    _decode(blocks, grid_of("IQ1_S"), out)


@kernel
def _encode(values: Array, importance: Array, book: Book, out: Array) -> None:
    work = octets.new_work()
    for start in range(0, len(values), SHAPE.size * LANES):
        base = start // 256 * BYTES
        octets.load(work, values, importance, start, SHAPE)
        d, s = octets.search(work, SHAPE, book)
        places, sub = (v.lane_numbers() >> 3) * BYTES, v.lane_numbers() & 7
        tail = s << 12 | v.load(work.chosen, 0) >> octets.WORD_BITS << 15
        for group in range(4):
            tail |= (v.load(work.chosen, group * LANES) >> 8 & 7) << 3 * group
        v.put_u16(out, base, places, d)
        v.put_u32(out, base + _WORDS, places + 4 * sub, tiles.word_of(work.chosen, 0, 0xFF))
        v.put_u16(out, base + _TAILS, places + 2 * sub, tail)


@kernel
def _decode(blocks: Array, grid: Array, out: Array) -> None:
    for block in range(len(blocks) // BYTES):
        base = block * BYTES
        d = tiles.half_at(blocks, base)
        for run in range(16):  # of 16 values: half a sub-block
            low = v.u16_at(blocks, base + _WORDS + 2 * run)
            tail = v.u16_at(blocks, base + _TAILS + run // 2 * 2)
            high = tail >> 6 * (run % 2)
            levels = octets.two_words(
                grid, low & 0xFF | (high & 7) << 8, low >> 8 | (high >> 3 & 7) << 8
            )
            levels += grids.applied(v.floats(SHAPE.shift), -(tail >> 15))
            v.store(out, block * 256 + run * LANES, d * (2 * (tail >> 12 & 7) + 1) * levels)
