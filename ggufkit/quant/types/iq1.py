"""IQ1_S and IQ1_M: blocks of 256 values, as 32 indices into one codebook of 2,048 codewords.

    value = d * (2s + 1) * (grid[index][i] + 1/8), or - 1/8 where the bit `down` is set

The codebook (`grid`) has the levels -1, 0 and 1; lattice.py searches it. `s` is a sub-block's scale
field. The numbers in the diagrams are byte offsets.
"""

from functools import partial

from ggufkit.kernels import Array, kernel
from ggufkit.quant import lattice, tiles
from ggufkit.quant import simd as v
from ggufkit.quant.codebooks import CODEWORD_BITS, grid_of, with_signs
from ggufkit.quant.lattice import Lattice, Tables, two_codewords
from ggufkit.quant.layout import Kernels
from ggufkit.quant.simd import LANES, Lanes, inlined
from ggufkit.quant.tiles import TILE

_SHIFT = 1 / 8
_M_LATTICE = Lattice(first=-1.0, gap=1.0, multiples=8, of_rms=0.92, of_max=0.1, shift=_SHIFT)
_S_LATTICE = _M_LATTICE._replace(shared_shift=True)


# IQ1_S has sub-blocks of 32, each with one `down` bit.
#
#   0        2                          34                                                    50
#   | d: f16 | low 8 bits of index x 32 | u16 x 8: high 3 bits of index x 4, s: 3 bits, down  |


@kernel
def _encode_s(values: Array, importance: Array, tables: Tables, out: Array) -> None:
    tile, search = tiles.new_tile(32), lattice.new_search(tables)
    positions, sub = (v.lane_numbers() >> 3) * 50, v.lane_numbers() & 7
    for start in range(0, len(values), TILE):
        base = start // 256 * 50
        tiles.load(tile, values, importance, start, True)
        d, s = lattice.fit(tile, search, _S_LATTICE)
        tail = (s << 12) | ((v.load(tile.codes, 0) >> CODEWORD_BITS) << 15)
        for group in range(4):
            tail |= ((v.load(tile.codes, group * LANES) >> 8) & 7) << (3 * group)
        v.put_u16(out, base, positions, d)
        v.put_u32(out, base + 2, positions + 4 * sub, tiles.four_codes(tile, 0, 0xFF))
        v.put_u16(out, base + 34, positions + 2 * sub, tail)


@kernel
def _decode_s(grid: Array, blocks: Array, out: Array) -> None:
    for block in range(len(out) // 256):
        base = block * 50
        d = tiles.half_at(blocks, base)
        for run in range(16):  # of 16 values: half a sub-block
            low = v.u16_at(blocks, base + 2 + 2 * run)
            tail = v.u16_at(blocks, base + 34 + run // 2 * 2)
            high = tail >> (6 * (run % 2))
            first = (low & 0xFF) | ((high & 7) << 8)
            second = (low >> 8) | (((high >> 3) & 7) << 8)
            shift = with_signs(v.floats(_SHIFT), -(tail >> 15))  # -1 has every sign bit set
            levels = two_codewords(grid, first, second) + shift
            v.store(out, block * 256 + run * LANES, d * (2 * ((tail >> 12) & 7) + 1) * levels)


IQ1_S = Kernels(lattice.encoder(_encode_s, "IQ1_S"), partial(_decode_s, grid_of("IQ1_S")))


# IQ1_M has sub-blocks of 16, and a `down` bit for each codeword. The f16 d is split over the top
# nibbles of four u16s, lowest bits first.
#
#   0                          32                                48                               56
#   | low 8 bits of index x 32 | high 3 bits of index, down x 32 | u16 x 4: s: 3 bits x 4, 4 of d |


@inlined
def _high_nibble(code: Lanes) -> Lanes:
    """Pack bits 8-10 of a codebook index and its `down` bit into four bits."""
    return ((code >> 8) & 7) | ((code >> CODEWORD_BITS) << 3)


@kernel
def _encode_m(values: Array, importance: Array, tables: Tables, out: Array) -> None:
    tile, search, sub = tiles.new_tile(16), lattice.new_search(tables), v.lane_numbers()
    for start in range(0, len(values), 256):
        base = start // 256 * 56
        tiles.load(tile, values, importance, start, True)
        d, s = lattice.fit(tile, search, _M_LATTICE)
        first, second = v.load(tile.codes, 0), v.load(tile.codes, LANES)
        v.put_u16(out, base, 2 * sub, (first & 0xFF) | (second << 8))
        v.store(out, base + 32, _high_nibble(first) | (_high_nibble(second) << 4))
        scales = s << (3 * (sub & 3))
        scales |= v.swap_1(scales)
        scales |= v.swap_2(scales) | ((d >> (sub & 12)) << 12)
        v.put_u16(out, base + 48, (sub >> 2) << 1, scales)


@kernel
def _decode_m(grid: Array, blocks: Array, out: Array) -> None:
    for block in range(len(out) // 256):
        base, bits = block * 56, 0
        for quarter in range(4):
            bits |= (v.u16_at(blocks, base + 48 + 2 * quarter) >> 12) << (4 * quarter)
        d, down_bit = v.from_half(bits), 3 + ((v.lane_numbers() >> 3) << 2)
        for sub in range(16):
            low, high = v.u16_at(blocks, base + 2 * sub), v.u8_at(blocks, base + 32 + sub)
            first = (low & 0xFF) | ((high & 7) << 8)
            second = (low >> 8) | (((high >> 4) & 7) << 8)
            shift = v.select(((high >> down_bit) & 1) > 0, -_SHIFT, _SHIFT)
            levels = two_codewords(grid, first, second) + shift
            s = (v.u16_at(blocks, base + 48 + sub // 4 * 2) >> (3 * (sub % 4))) & 7
            v.store(out, block * 256 + sub * LANES, d * (2 * s + 1) * levels)


IQ1_M = Kernels(lattice.encoder(_encode_m, "IQ1_S"), partial(_decode_m, grid_of("IQ1_S")))
