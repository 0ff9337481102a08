"""IQ2_XXS, IQ2_XS and IQ2_S: blocks of 256 values, as 32 indices into a codebook, and signs.

    value = d * (2s + 1) / 8 * sign * grid[index][i]

Their codebooks (`grid`) have 256, 512 and 1,024 codewords; lattice.py searches them. `s` is a
sub-block's scale field. The numbers in the diagrams are byte offsets.
"""

from functools import partial

import numpy as np

from ggufkit.kernels import Array, kernel
from ggufkit.quant import codebooks, lattice, tiles
from ggufkit.quant import simd as v
from ggufkit.quant.codebooks import expand_signs, grid_of, with_signs
from ggufkit.quant.lattice import Lattice, Tables, two_codewords
from ggufkit.quant.layout import Kernels, bits_at, codebook_layout, joined
from ggufkit.quant.simd import LANES, Lanes, inlined
from ggufkit.quant.tiles import TILE

_UNIT = 1 / 8
_LATTICE, _S_LATTICE = Lattice(), Lattice(candidates=8)
# IQ2_XXS and IQ2_XS raise the importance to this power. That adds 0.5% of weighted error, but on
# SmolLM2 it lowers the KL divergence by 3 to 5%.
_IMPORTANCE_POWER = 0.85
_G = np.arange(32)  # the numbers of a block's groups of eight


@inlined
def _put_nibbles(out: Array, at: int, nibbles: Lanes) -> None:
    """Pack the 16 lanes' 4-bit numbers into the eight bytes at `at`, low nibble first."""
    shifted = nibbles << (4 * (v.lane_numbers() & 1))
    v.put_u8(out, at, v.lane_numbers() >> 1, shifted | v.swap_1(shifted))


@inlined
def _nibble_at(blocks: Array, at: int, number: int) -> int:
    return int((v.u8_at(blocks, at + number // 2) >> (4 * (number % 2))) & 15)


# IQ2_XXS has sub-blocks of 32, each in eight bytes.
#
#   0        2                6                                10                          66
#   | d: f16 | index: u8 x 4  | u32: 7 signs x 4, s: 4 bits    | seven more sub-blocks ... |


@kernel
def _encode_xxs(values: Array, importance: Array, tables: Tables, out: Array) -> None:
    tile, search = tiles.new_tile(32), lattice.new_search(tables)
    positions, sub = (v.lane_numbers() >> 3) * 66, v.lane_numbers() & 7
    for start in range(0, len(values), TILE):
        base = start // 256 * 66
        tiles.load(tile, values, importance, start, True)
        signs = codebooks.take_seven_signs(tile)
        d, s = lattice.fit(tile, search, _LATTICE)
        v.put_u16(out, base, positions, d)
        v.put_u32(out, base + 2, positions + 8 * sub, tiles.four_codes(tile, 0, 0xFF))
        v.put_u32(out, base + 6, positions + 8 * sub, signs | (s << 28))


@kernel
def _decode_xxs(grid: Array, blocks: Array, out: Array) -> None:
    for block in range(len(out) // 256):
        base = block * 66
        d = tiles.half_at(blocks, base) * _UNIT
        for run in range(16):  # of 16 values: half a sub-block
            pair = v.u16_at(blocks, base + 2 + 8 * (run // 2) + 2 * (run % 2))
            tail = v.u32_at(blocks, base + 6 + 8 * (run // 2))
            bits = tail >> (14 * (run % 2))
            magnitudes = d * (2 * (tail >> 28) + 1) * two_codewords(grid, pair & 0xFF, pair >> 8)
            signs = expand_signs(bits, bits >> 7)
            v.store(out, block * 256 + run * LANES, with_signs(magnitudes, signs))


IQ2_XXS = Kernels(
    lattice.encoder(_encode_xxs, "IQ2_XXS", _IMPORTANCE_POWER),
    partial(_decode_xxs, grid_of("IQ2_XXS")),
    codebook_layout(
        "IQ2_XXS",
        indices=bits_at(2 + _G // 4 * 8 + _G % 4, 0, 8),
        signs=bits_at(6 + _G // 4 * 8, _G % 4 * 7, 7),
        scales=bits_at(6 + 8 * np.arange(8), 28, 4),
        unit=_UNIT,
    ),
)


# IQ2_XS has sub-blocks of 16.
#
#   0        2                                       66               74
#   | d: f16 | u16 x 32: index: 9 bits, then 7 signs | s: 4 bits x 16 |


@kernel
def _encode_xs(values: Array, importance: Array, tables: Tables, out: Array) -> None:
    tile, search = tiles.new_tile(16), lattice.new_search(tables)
    for start in range(0, len(values), 256):
        base = start // 256 * 74
        tiles.load(tile, values, importance, start, True)
        signs = codebooks.take_seven_signs(tile)
        d, s = lattice.fit(tile, search, _LATTICE)
        first = v.load(tile.codes, 0) | ((signs & 0x7F) << 9)
        second = v.load(tile.codes, LANES) | ((signs >> 7) << 9)
        v.put_u16(out, base, v.ints(0), d)
        v.put_u32(out, base + 2, 4 * v.lane_numbers(), first | (second << 16))
        _put_nibbles(out, base + 66, s)


@kernel
def _decode_xs(grid: Array, blocks: Array, out: Array) -> None:
    for block in range(len(out) // 256):
        base = block * 74
        d = tiles.half_at(blocks, base) * _UNIT
        for sub in range(16):
            pair = v.u32_at(blocks, base + 2 + 4 * sub)
            scale = d * (2 * _nibble_at(blocks, base + 66, sub) + 1)
            magnitudes = scale * two_codewords(grid, pair & 511, (pair >> 16) & 511)
            signs = expand_signs(pair >> 9, pair >> 25)
            v.store(out, block * 256 + sub * LANES, with_signs(magnitudes, signs))


IQ2_XS = Kernels(
    lattice.encoder(_encode_xs, "IQ2_XS", _IMPORTANCE_POWER),
    partial(_decode_xs, grid_of("IQ2_XS")),
    codebook_layout(
        "IQ2_XS",
        indices=bits_at(2, 16 * _G, 9),
        signs=bits_at(2, 16 * _G + 9, 7),
        scales=bits_at(66, 4 * np.arange(16), 4),
        unit=_UNIT,
    ),
)


# IQ2_S has sub-blocks of 16, and stores every sign.
#
#   0        2                          34           66                          74               82
#   | d: f16 | low 8 bits of index x 32 | sign x 256 | high 2 bits of index x 32 | s: 4 bits x 16 |


@kernel
def _encode_s(values: Array, importance: Array, tables: Tables, out: Array) -> None:
    tile, search = tiles.new_tile(16), lattice.new_search(tables)
    for start in range(0, len(values), 256):
        base = start // 256 * 82
        tiles.load(tile, values, importance, start, True)
        signs = codebooks.take_signs(tile)
        d, s = lattice.fit(tile, search, _S_LATTICE)
        first, second = v.load(tile.codes, 0), v.load(tile.codes, LANES)
        v.put_u16(out, base, v.ints(0), d)
        v.put_u16(out, base + 2, 2 * v.lane_numbers(), (first & 0xFF) | (second << 8))
        v.put_u16(out, base + 34, 2 * v.lane_numbers(), signs)
        _put_nibbles(out, base + 66, (first >> 8) | ((second >> 8) << 2))
        _put_nibbles(out, base + 74, s)


@kernel
def _decode_s(grid: Array, blocks: Array, out: Array) -> None:
    for block in range(len(out) // 256):
        base = block * 82
        d = tiles.half_at(blocks, base) * _UNIT
        for sub in range(16):
            low, high = v.u16_at(blocks, base + 2 + 2 * sub), _nibble_at(blocks, base + 66, sub)
            first, second = (low & 0xFF) | ((high & 3) << 8), (low >> 8) | ((high >> 2) << 8)
            levels = two_codewords(grid, first, second)
            scale = d * (2 * _nibble_at(blocks, base + 74, sub) + 1)
            signs = v.u16_at(blocks, base + 34 + 2 * sub)
            v.store(out, block * 256 + sub * LANES, with_signs(scale * levels, signs))


IQ2_S = Kernels(
    lattice.encoder(_encode_s, "IQ2_S"),
    partial(_decode_s, grid_of("IQ2_S")),
    codebook_layout(
        "IQ2_S",
        indices=joined(bits_at(2 + _G, 0, 8), bits_at(66, 2 * _G, 2)),
        signs=bits_at(34 + _G, 0, 8),
        scales=bits_at(74, 4 * np.arange(16), 4),
        unit=_UNIT,
    ),
)
