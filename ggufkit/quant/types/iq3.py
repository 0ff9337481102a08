"""IQ3_XXS and IQ3_S: blocks of 256 values, as 64 indices into a codebook, and signs.

A codeword has four magnitudes from the levels 1, 3, ... 15; there is no zero. The scale of a
sub-block of 32 is d times an odd integer from 1 to 31. Codewords are found through tables of cells
(see codebooks.py): fine cells list the one nearest codeword, and coarse cells list several, among
which the importance decides. The numbers in the diagrams are byte offsets.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from ggufkit.kernels import Array, kernel
from ggufkit.quant import codebooks, tiles
from ggufkit.quant import simd as v
from ggufkit.quant.codebooks import expand_signs, grid_of, with_signs
from ggufkit.quant.lattice import MULTIPLES_TRIED, first_multiple
from ggufkit.quant.layout import Kernels, bits_at, codebook_layout, joined
from ggufkit.quant.simd import LANES, Lanes, inlined
from ggufkit.quant.tiles import TILE, Tile

_GROUPS = 8  # groups of four values in a sub-block
_FINE, _COARSE = 32, 16  # cells in each dimension, over magnitudes from 0 to 16
_NEIGHBOURS = 8  # codewords that a coarse cell lists
# A sub-block's scale is first estimated as `_OF_MAX * largest magnitude + _OF_RMS * RMS`.
_OF_MAX, _OF_RMS = 0.06, 0.01
_LARGEST_MULTIPLE = 28.0  # of d, for a block's largest scale; the search may raise it to 31


class _Codebook(NamedTuple):
    nearest: Array  # each fine cell's packed codeword
    neighbours: Array  # each coarse cell's codewords, two in each uint32; empty without an imatrix
    indices: Array  # maps a packed codeword to its codebook index
    top_bonus: float  # how far the top level is above 15
    dominant_weight: float  # a weight above this makes the scale search use the coarse cells too


def _encoder(encode: Callable[..., None], name: str, dominant: float) -> Callable[..., None]:
    """Adapt a kernel `encode(values, importance, weighted, codebook, out)` to the signature of
    `Kernels.encode`. The codebook's tables are built on first use."""
    top_bonus = float(grid_of(name).max() / grid_of(name).min() - 15)

    def with_tables(values: Array, importance: Array, weighted: bool, out: Array) -> None:
        nearest, indices = codebooks.neighbours_of(name, _FINE, 1), codebooks.indices_of(name)
        several = codebooks.neighbours_of(name, _COARSE, _NEIGHBOURS) if weighted else nearest[:0]
        codebook = _Codebook(nearest, several.view(np.uint32), indices, top_bonus, dominant)
        encode(values, importance, weighted, codebook, out)

    return with_tables


@inlined
def _level(codeword: Lanes, dim: int, codebook: _Codebook) -> Lanes:
    """Return magnitude `dim` of a packed codeword: 2 * rank + 1."""
    level = v.floats((((codeword >> (3 * dim)) << 1) & 14) | 1)
    bonus = codebook.top_bonus
    return v.select(level > 14.0, level + bonus, level) if bonus else level


@inlined
def _find_cells(tile: Tile, scale: Lanes, cells: int) -> None:
    """Put the number of each group's cell in `tile.codes`."""
    inverse = tiles.ratio(v.floats(cells / 16), scale)
    for group in range(_GROUPS):
        cell = v.ints(0)
        for dim in range(4):
            x = v.load(tile.values, (4 * group + dim) * LANES)
            cell += v.ints(v.clamp(x * inverse, 0.0, cells - 1.0)) * cells**dim
        v.store(tile.codes, group * LANES, cell)


@inlined
def _take_nearest(tile: Tile, scale: Lanes, codebook: _Codebook) -> None:
    """Put each group's nearest codeword in `tile.codes`, ignoring the weights."""
    _find_cells(tile, scale, _FINE)
    for i in range(np.uint64(_GROUPS * LANES)):
        tile.codes[i] = codebook.nearest[np.uint32(tile.codes[i])]


@inlined
def _take_best(tile: Tile, scale: Lanes, codebook: _Codebook) -> None:
    """Put in `tile.codes` each group's codeword of least weighted error, from its coarse cell."""
    _find_cells(tile, scale, _COARSE)
    for group in range(_GROUPS):
        cell = v.load(tile.codes, group * LANES) * (_NEIGHBOURS // 2)
        min_error, best = v.floats(np.inf), v.ints(0)
        for pair in range(_NEIGHBOURS // 2):
            both = v.gather(codebook.neighbours, cell + pair)
            for codeword in (both & 0xFFFF, both >> 16):
                error = v.floats(0.0)
                for dim in range(4):
                    at = (4 * group + dim) * LANES
                    residual = v.load(tile.values, at) - scale * _level(codeword, dim, codebook)
                    error += v.load(tile.weights, at) * residual * residual
                best, min_error = v.keep_best(codeword, error, best, min_error)
        v.store(tile.codes, group * LANES, best)


@inlined
def _sums(tile: Tile, codebook: _Codebook) -> tuple[Lanes, Lanes]:
    """Return xq and qq for the codewords in `tile.codes`."""
    xq = qq = v.floats(0.0)
    for group in range(_GROUPS):
        codeword = v.load(tile.codes, group * LANES)
        for dim in range(4):
            at, q = (4 * group + dim) * LANES, _level(codeword, dim, codebook)
            weighted = v.load(tile.weights, at) * q
            xq += weighted * v.load(tile.values, at)
            qq += weighted * q
    return xq, qq


@inlined
def _estimate_scale(tile: Tile) -> Lanes:
    largest = squares = v.floats(0.0)
    for i in range(0, tile.size * LANES, LANES):
        x = v.load(tile.values, i)
        largest, squares = v.maximum(x, largest), squares + x * x
    return _OF_MAX * largest + _OF_RMS * v.square_root(squares / tile.size)


@inlined
def _has_weight_above(tile: Tile, limit: float) -> bool:
    largest = v.floats(0.0)
    for i in range(0, tile.size * LANES, LANES):
        largest = v.maximum(v.load(tile.weights, i), largest)
    return bool(v.total(v.select(largest > limit, v.floats(1.0), v.floats(0.0))) > 0)


@inlined
def _fit(tile: Tile, weighted: bool, codebook: _Codebook) -> tuple[Lanes, Lanes]:
    """Quantize a tile: put each group's codebook index in `tile.codes`. Return the f16 bits of d,
    and each sub-block's s, where its scale is d * (2s + 1)."""
    # The codebook may have no codeword with a high level where an outlier needs one. So round once
    # with the estimated scale, and refit the scale to the codewords that were found.
    _take_nearest(tile, _estimate_scale(tile), codebook)
    xq, qq = _sums(tile, codebook)
    scale = tiles.ratio(xq, qq)
    d = v.maximum(v.max_of_8(scale) / _LARGEST_MULTIPLE, tiles.MIN_HALF)
    first = first_multiple(scale / d, 16)
    min_error, multiple, best_xq, best_qq = v.floats(np.inf), first, first, first
    # `_take_best` is slow, so the scale search uses it only where a few columns dominate.
    skewed = weighted and _has_weight_above(tile, codebook.dominant_weight)
    for trial in range(MULTIPLES_TRIED):
        odd = first + 2.0 * trial
        if skewed:
            _take_best(tile, d * odd, codebook)
        else:
            _take_nearest(tile, d * odd, codebook)
        xq, qq = _sums(tile, codebook)
        error = d * odd * (d * odd * qq - 2.0 * xq)  # omits the constant sum(w * x * x)
        better = error < min_error
        min_error, multiple = v.select(better, error, min_error), v.select(better, odd, multiple)
        best_xq, best_qq = v.select(better, xq, best_xq), v.select(better, qq, best_qq)
    stored = tiles.fit_d(multiple, best_xq, best_qq, tile)
    if weighted:
        _take_best(tile, stored * multiple, codebook)
        xq, qq = _sums(tile, codebook)
        stored = tiles.fit_d(multiple, xq, qq, tile)
    else:
        _take_nearest(tile, stored * multiple, codebook)
    for i in range(np.uint64(_GROUPS * LANES)):
        tile.codes[i] = codebook.indices[np.uint32(tile.codes[i])]
    return v.to_half(stored), v.ints(multiple) >> 1


# IQ3_XXS has a codebook of 256.                    value = d * (2s + 1) / 4 * sign * grid[index][i]
#
#   0        2                66                                                98
#   | d: f16 | index: u8 x 64 | u32 for each sub-block: 7 signs x 4, s: 4 bits  |


@kernel
def _encode_xxs(
    values: Array, importance: Array, weighted: bool, codebook: _Codebook, out: Array
) -> None:
    tile, positions, sub = tiles.new_tile(32), (v.lane_numbers() >> 3) * 98, v.lane_numbers() & 7
    for start in range(0, len(values), TILE):
        base = start // 256 * 98
        tiles.load(tile, values, importance, start, weighted)
        signs = codebooks.take_seven_signs(tile)
        d, s = _fit(tile, weighted, codebook)
        v.put_u16(out, base, positions, d)
        for group in (0, 4):
            indices = tiles.four_codes(tile, group, 0xFF)
            v.put_u32(out, base + 2 + group, positions + 8 * sub, indices)
        v.put_u32(out, base + 66, positions + 4 * sub, signs | (s << 28))


@kernel
def _decode_xxs(grid: Array, blocks: Array, out: Array) -> None:
    for block in range(len(out) // 256):
        base = block * 98
        d = tiles.half_at(blocks, base)
        for run in range(16):  # of 16 values: half a sub-block
            four = v.u32_at(blocks, base + 2 + 4 * run)
            second, third = (four >> 8) & 0xFF, (four >> 16) & 0xFF
            levels = v.load_quads(grid, four & 0xFF, second, third, four >> 24)
            tail = v.u32_at(blocks, base + 66 + 4 * (run // 2))
            bits = tail >> (14 * (run % 2))
            scale, signs = d * (2 * (tail >> 28) + 1) * 0.25, expand_signs(bits, bits >> 7)
            v.store(out, block * 256 + run * LANES, with_signs(scale * levels, signs))


IQ3_XXS = Kernels(
    # With this sparser codebook, ignoring the weights costs more, so the threshold is lower.
    _encoder(_encode_xxs, "IQ3_XXS", dominant=8.0),
    partial(_decode_xxs, grid_of("IQ3_XXS")),
    codebook_layout(
        "IQ3_XXS",
        indices=bits_at(2 + np.arange(64), 0, 8),
        signs=bits_at(66 + np.arange(32) // 4 * 4, np.arange(32) % 4 * 7, 7),
        scales=bits_at(66 + 4 * np.arange(8), 28, 4),
        unit=1 / 4,
    ),
)


# IQ3_S has a codebook of 512.                          value = d * (2s + 1) * sign * grid[index][i]
#
#   0        2                          66                    74           106             110
#   | d: f16 | low 8 bits of index x 64 | bit 8 of index x 64 | sign x 256 | s: 4 bits x 8 |


@kernel
def _encode_s(
    values: Array, importance: Array, weighted: bool, codebook: _Codebook, out: Array
) -> None:
    tile, positions, sub = tiles.new_tile(32), (v.lane_numbers() >> 3) * 110, v.lane_numbers() & 7
    for start in range(0, len(values), TILE):
        base = start // 256 * 110
        tiles.load(tile, values, importance, start, weighted)
        signs = codebooks.take_signs(tile)
        d, s = _fit(tile, weighted, codebook)
        high_bits = v.ints(0)
        for group in range(_GROUPS):
            high_bits |= (v.load(tile.codes, group * LANES) >> 8) << group
        v.put_u16(out, base, positions, d)
        for group in (0, 4):
            indices = tiles.four_codes(tile, group, 0xFF)
            v.put_u32(out, base + 2 + group, positions + 8 * sub, indices)
        v.put_u8(out, base + 66, positions + sub, high_bits)
        v.put_u32(out, base + 74, positions + 4 * sub, signs)
        v.put_u32(out, base + 106, positions, v.sum_of_8(s << (4 * sub)))


@kernel
def _decode_s(grid: Array, blocks: Array, out: Array) -> None:
    for block in range(len(out) // 256):
        base = block * 110
        d, scales = tiles.half_at(blocks, base), v.u32_at(blocks, base + 106)
        for run in range(16):  # of 16 values: half a sub-block
            low = v.u32_at(blocks, base + 2 + 4 * run)
            high = v.u8_at(blocks, base + 66 + run // 2) >> (4 * (run % 2))
            levels = v.load_quads(
                grid,
                (low & 0xFF) | ((high & 1) << 8),
                ((low >> 8) & 0xFF) | ((high & 2) << 7),
                ((low >> 16) & 0xFF) | ((high & 4) << 6),
                (low >> 24) | ((high & 8) << 5),
            )
            scale = d * (2 * ((scales >> (4 * (run // 2))) & 15) + 1)
            signs = v.u16_at(blocks, base + 74 + 2 * run)
            v.store(out, block * 256 + run * LANES, with_signs(scale * levels, signs))


IQ3_S = Kernels(
    _encoder(_encode_s, "IQ3_S", dominant=128.0),
    partial(_decode_s, grid_of("IQ3_S")),
    codebook_layout(
        "IQ3_S",
        indices=joined(bits_at(2 + np.arange(64), 0, 8), bits_at(66, np.arange(64), 1)),
        signs=bits_at(74 + np.arange(32), 0, 8),
        scales=bits_at(106, 4 * np.arange(8), 4),
        unit=1,
    ),
)
