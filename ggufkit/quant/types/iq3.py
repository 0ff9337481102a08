"""IQ3_XXS and IQ3_S: blocks of 256 values, as 64 indices into a codebook, and signs.

A codeword has four magnitudes with the levels 1, 3, ... 15, and none for zero. A sub-block of 32
has the scale d times an odd multiple from 1 to 31. The numbers in the diagrams are byte offsets.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from ggufkit.kernels import Array, kernel
from ggufkit.quant import codebooks, tiles
from ggufkit.quant import simd as v
from ggufkit.quant.codebooks import expand_signs, grid_of, with_signs
from ggufkit.quant.layout import Kernels, bits_at, codebook_layout, joined
from ggufkit.quant.simd import LANES, Lanes, step
from ggufkit.quant.tiles import TILE, Tile

_GROUPS = 8  # of four values, in a sub-block
_FINE, _COARSE = 32, 16  # cells along each axis, over magnitudes from 0 to 16
_NEIGHBOURS = 8  # codewords that a coarse cell lists, for importance to choose among
_MULTIPLES_TRIED = 3
# A sub-block's best scale is about this much of its largest magnitude, plus this much of its RMS.
_OF_MAX, _OF_RMS = 0.06, 0.01
_LARGEST_MULTIPLE = 28.0  # for the largest sub-block; it leaves room to go up to 31


class _Codebook(NamedTuple):
    nearest: Array  # by fine cell, one codeword
    neighbours: Array  # by coarse cell, two codewords to an item; empty without importance
    indices: Array  # by codeword
    top_bonus: float  # how far the top level lies above 15
    skewed: float  # from this many times the mean weight, even trials choose among neighbours


def _encoder(encode: Callable[..., None], name: str, skewed: float) -> Callable[..., None]:
    """Wrap a kernel `encode(values, importance, weighted, codebook, out)` as a type's encoder."""
    top_bonus = float(grid_of(name).max() / grid_of(name).min() - 15)

    def with_tables(values: Array, importance: Array, weighted: bool, out: Array) -> None:
        nearest, indices = codebooks.neighbours_of(name, _FINE, 1), codebooks.indices_of(name)
        several = codebooks.neighbours_of(name, _COARSE, _NEIGHBOURS) if weighted else nearest[:0]
        codebook = _Codebook(nearest, several.view(np.uint32), indices, top_bonus, skewed)
        encode(values, importance, weighted, codebook, out)

    return with_tables


@step
def _level(codeword: Lanes, axis: int, codebook: _Codebook) -> Lanes:
    level, bonus = v.floats(codeword >> 3 * axis << 1 & 14 | 1), codebook.top_bonus
    return v.select(level > 14.0, level + bonus, level) if bonus else level


@step
def _find_cells(tile: Tile, scale: Lanes, cells: int) -> None:
    """Put the number of each group's cell in `tile.codes`."""
    inverse = tiles.ratio(v.floats(cells / 16), scale)
    for group in range(_GROUPS):
        cell = v.ints(0)
        for axis in range(4):
            x = v.load(tile.values, (4 * group + axis) * LANES)
            cell += v.ints(v.clamp(x * inverse, 0.0, cells - 1.0)) * cells**axis
        v.store(tile.codes, group * LANES, cell)


@step
def _take_nearest(tile: Tile, scale: Lanes, codebook: _Codebook) -> None:
    """Put each group's nearest codeword in `tile.codes`, whatever the weights are."""
    _find_cells(tile, scale, _FINE)
    for i in range(np.uint64(_GROUPS * LANES)):
        tile.codes[i] = codebook.nearest[np.uint32(tile.codes[i])]


@step
def _take_best(tile: Tile, scale: Lanes, codebook: _Codebook) -> None:
    """Put in `tile.codes` the codeword of least weighted error among each group's neighbours."""
    _find_cells(tile, scale, _COARSE)
    for group in range(_GROUPS):
        cell = v.load(tile.codes, group * LANES) * (_NEIGHBOURS // 2)
        least, best = v.floats(np.inf), v.ints(0)
        for pair in range(_NEIGHBOURS // 2):
            both = v.gather(codebook.neighbours, cell + pair)
            for codeword in (both & 0xFFFF, both >> 16):
                error = v.floats(0.0)
                for axis in range(4):
                    at = (4 * group + axis) * LANES
                    miss = v.load(tile.values, at) - scale * _level(codeword, axis, codebook)
                    error += v.load(tile.weights, at) * miss * miss
                best, least = v.select(error < least, codeword, best), v.minimum(error, least)
        v.store(tile.codes, group * LANES, best)


@step
def _sums(tile: Tile, codebook: _Codebook) -> tuple[Lanes, Lanes]:
    """Return xq and qq for the codewords in `tile.codes`."""
    xq = qq = v.floats(0.0)
    for group in range(_GROUPS):
        codeword = v.load(tile.codes, group * LANES)
        for axis in range(4):
            at, q = (4 * group + axis) * LANES, _level(codeword, axis, codebook)
            weighted = v.load(tile.weights, at) * q
            xq += weighted * v.load(tile.values, at)
            qq += weighted * q
    return xq, qq


@step
def _estimate_scale(tile: Tile) -> Lanes:
    largest = squares = v.floats(0.0)
    for i in range(0, tile.size * LANES, LANES):
        x = v.load(tile.values, i)
        largest, squares = v.maximum(x, largest), squares + x * x
    return _OF_MAX * largest + _OF_RMS * v.square_root(squares / tile.size)


@step
def _has_weight_above(tile: Tile, limit: float) -> bool:
    largest = v.floats(0.0)
    for i in range(0, tile.size * LANES, LANES):
        largest = v.maximum(v.load(tile.weights, i), largest)
    return bool(v.total(v.select(largest > limit, v.floats(1.0), v.floats(0.0))) > 0)


@step
def _fit(tile: Tile, weighted: bool, codebook: _Codebook) -> tuple[Lanes, Lanes]:
    """Fill `tile.codes` with each group's codebook index. Return the f16 bits of d, and each
    sub-block's s, for a scale of d * (2s + 1)."""
    # A lone outlier may have no codeword with a high level, so refit the estimate to what it finds.
    _take_nearest(tile, _estimate_scale(tile), codebook)
    xq, qq = _sums(tile, codebook)
    scale = tiles.ratio(xq, qq)
    d = v.maximum(v.max_of_8(scale) / _LARGEST_MULTIPLE, tiles.MIN_HALF)
    nearest_below = v.rounded((scale / d - _MULTIPLES_TRIED) / 2.0)
    first = 2.0 * v.clamp(nearest_below, 0.0, 16.0 - _MULTIPLES_TRIED) + 1.0
    least, multiple, best_xq, best_qq = v.floats(np.inf), first, first, first
    # Choosing among neighbours is slow, so trials do it only where a few columns dominate.
    skewed = weighted and _has_weight_above(tile, codebook.skewed)
    for trial in range(_MULTIPLES_TRIED):
        odd = first + 2.0 * trial
        if skewed:
            _take_best(tile, d * odd, codebook)
        else:
            _take_nearest(tile, d * odd, codebook)
        xq, qq = _sums(tile, codebook)
        error = d * odd * (d * odd * qq - 2.0 * xq)  # less sum(w x x), which all trials share
        better = error < least
        least, multiple = v.select(better, error, least), v.select(better, odd, multiple)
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
    tile, places, sub = tiles.new_tile(32), (v.lane_numbers() >> 3) * 98, v.lane_numbers() & 7
    for start in range(0, len(values), TILE):
        base = start // 256 * 98
        tiles.load(tile, values, importance, start, weighted)
        signs = codebooks.take_seven_signs(tile)
        d, s = _fit(tile, weighted, codebook)
        v.put_u16(out, base, places, d)
        for group in (0, 4):
            v.put_u32(out, base + 2 + group, places + 8 * sub, tiles.four_codes(tile, group, 0xFF))
        v.put_u32(out, base + 66, places + 4 * sub, signs | s << 28)


@kernel
def _decode_xxs(grid: Array, blocks: Array, out: Array) -> None:
    for block in range(len(out) // 256):
        base = block * 98
        d = tiles.half_at(blocks, base)
        for run in range(16):  # of 16 values: half a sub-block
            four = v.u32_at(blocks, base + 2 + 4 * run)
            levels = v.load_quads(
                grid, four & 0xFF, four >> 8 & 0xFF, four >> 16 & 0xFF, four >> 24
            )
            tail = v.u32_at(blocks, base + 66 + 4 * (run // 2))
            bits = tail >> 14 * (run % 2)
            scale, signs = d * (2 * (tail >> 28) + 1) * 0.25, expand_signs(bits, bits >> 7)
            v.store(out, block * 256 + run * LANES, with_signs(scale * levels, signs))


IQ3_XXS = Kernels(
    # The smaller codebook loses more by a codeword that is merely the nearest.
    _encoder(_encode_xxs, "IQ3_XXS", skewed=8.0),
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
    tile, places, sub = tiles.new_tile(32), (v.lane_numbers() >> 3) * 110, v.lane_numbers() & 7
    for start in range(0, len(values), TILE):
        base = start // 256 * 110
        tiles.load(tile, values, importance, start, weighted)
        signs = codebooks.take_signs(tile)
        d, s = _fit(tile, weighted, codebook)
        high_bits = v.ints(0)
        for group in range(_GROUPS):
            high_bits |= v.load(tile.codes, group * LANES) >> 8 << group
        v.put_u16(out, base, places, d)
        for group in (0, 4):
            v.put_u32(out, base + 2 + group, places + 8 * sub, tiles.four_codes(tile, group, 0xFF))
        v.put_u8(out, base + 66, places + sub, high_bits)
        v.put_u32(out, base + 74, places + 4 * sub, signs)
        v.put_u32(out, base + 106, places, v.sum_of_8(s << 4 * sub))


@kernel
def _decode_s(grid: Array, blocks: Array, out: Array) -> None:
    for block in range(len(out) // 256):
        base = block * 110
        d, scales = tiles.half_at(blocks, base), v.u32_at(blocks, base + 106)
        for run in range(16):  # of 16 values: half a sub-block
            low = v.u32_at(blocks, base + 2 + 4 * run)
            high = v.u8_at(blocks, base + 66 + run // 2) >> 4 * (run % 2)
            levels = v.load_quads(
                grid,
                low & 0xFF | (high & 1) << 8,
                low >> 8 & 0xFF | (high & 2) << 7,
                low >> 16 & 0xFF | (high & 4) << 6,
                low >> 24 | (high & 8) << 5,
            )
            scale = d * (2 * (scales >> 4 * (run // 2) & 15) + 1)
            signs = v.u16_at(blocks, base + 74 + 2 * run)
            v.store(out, block * 256 + run * LANES, with_signs(scale * levels, signs))


IQ3_S = Kernels(
    _encoder(_encode_s, "IQ3_S", skewed=128.0),
    partial(_decode_s, grid_of("IQ3_S")),
    codebook_layout(
        "IQ3_S",
        indices=joined(bits_at(2 + np.arange(64), 0, 8), bits_at(66, np.arange(64), 1)),
        signs=bits_at(74 + np.arange(32), 0, 8),
        scales=bits_at(106, 4 * np.arange(8), 4),
        unit=1,
    ),
)
