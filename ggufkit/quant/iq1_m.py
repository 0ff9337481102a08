"""IQ1_M: 256 values in 56 bytes: IQ1_S with sub-blocks of 16, and a direction for each word.

| low 8 bits of word x 32 | high 3 bits of word, down: 1 bit x 32 | u16 x 4: s: 3 bits x 4, 4 of d |

value = d * (2s + 1) * (grid[word][i] + 1/8), or - 1/8 if down. d is an f16, lowest bits first.
"""

from ggufkit.kernels import Array, kernel
from ggufkit.quant import octets
from ggufkit.quant import simd as v
from ggufkit.quant.grids import grid_of
from ggufkit.quant.halves import from_half
from ggufkit.quant.iq1_s import SHAPE
from ggufkit.quant.octets import Book
from ggufkit.quant.simd import LANES, Lanes, step

BYTES = 56
_HIGH_BITS, _SCALES = 32, 48  # where they start
_SHAPE = SHAPE._replace(size=16, shared_shift=False)


def encode(values: Array, importance: Array, weighted: bool, out: Array) -> None:
    _encode(values, importance, octets.book_of("IQ1_S"), out)


def decode(blocks: Array, out: Array) -> None:
    _decode(blocks, grid_of("IQ1_S"), out)


@kernel
def _encode(values: Array, importance: Array, book: Book, out: Array) -> None:
    work = octets.new_work()
    for start in range(0, len(values), _SHAPE.size * LANES):
        base = start // 256 * BYTES
        octets.load(work, values, importance, start, _SHAPE)
        d, s = octets.search(work, _SHAPE, book)
        first, second, sub = v.load(work.chosen, 0), v.load(work.chosen, LANES), v.lane_numbers()
        v.put_u16(out, base, 2 * sub, first & 0xFF | second << 8)
        v.store(out, base + _HIGH_BITS, _high_bits(first) | _high_bits(second) << 4)
        scales = s << 3 * (sub & 3)
        scales |= v.swap_1(scales)
        scales |= v.swap_2(scales) | d >> (sub & 12) << 12
        v.put_u16(out, base + _SCALES, sub >> 2 << 1, scales)


@step
def _high_bits(word: Lanes) -> Lanes:
    return word >> 8 & 7 | word >> octets.WORD_BITS << 3


@kernel
def _decode(blocks: Array, grid: Array, out: Array) -> None:
    for block in range(len(blocks) // BYTES):
        base = block * BYTES
        bits = 0
        for quarter in range(4):
            bits |= v.u16_at(blocks, base + _SCALES + 2 * quarter) >> 12 << 4 * quarter
        d, down_bit = from_half(bits), 3 + (v.lane_numbers() >> 3 << 2)
        for sub in range(16):
            low, high = v.u16_at(blocks, base + 2 * sub), v.u8_at(blocks, base + _HIGH_BITS + sub)
            levels = octets.two_words(
                grid, low & 0xFF | (high & 7) << 8, low >> 8 | (high >> 4 & 7) << 8
            )
            levels += v.select((high >> down_bit & 1) > 0, -_SHAPE.shift, _SHAPE.shift)
            s = v.u16_at(blocks, base + _SCALES + sub // 4 * 2) >> 3 * (sub % 4) & 7
            v.store(out, block * 256 + sub * LANES, d * (2 * s + 1) * levels)
