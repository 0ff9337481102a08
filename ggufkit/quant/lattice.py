"""Searching the codebooks of the IQ1 and IQ2 types, whose codewords are points of a lattice.

A group of eight values is stored as one codeword, in which each value has one of three levels. A
sub-block's scale is d times an odd multiple.

Rounding a group names a cell, whose neighbours (see codebooks.py) are the candidates. Each is
measured once, by two sums that give its error at any scale. So trying a scale costs little, and the
codewords are chosen last, for the scale that is really stored.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from ggufkit.kernels import Array
from ggufkit.quant import codebooks, tiles
from ggufkit.quant import simd as v
from ggufkit.quant.codebooks import CODEWORD_BITS
from ggufkit.quant.simd import LANES, Lanes, step
from ggufkit.quant.tiles import Tile

Tables = tuple[Array, Array]  # a codebook's neighbours and indices
_NEIGHBOURS = 16  # codewords that each cell lists
_MULTIPLES_TRIED = 3
_HEADROOM = 0.95  # the largest sub-block starts this near to the largest multiple
_THREES = (3.0 ** np.arange(8)).astype(np.float32)
_QUARTERS = (0.25 ** np.arange(8)).astype(np.float32)


class Lattice(NamedTuple):
    """A type's levels and scales, which its kernel is compiled for. The defaults are for IQ2."""

    first: float = 1.0  # the lowest level
    gap: float = 35 / 16  # between levels, which for IQ2 are 8, 25 and 43 eighths
    multiples: int = 16  # how many odd ones there are
    # A sub-block's best scale is about this much of its RMS, plus this much of its largest value.
    of_rms: float = 0.16
    of_max: float = 0.07
    shift: float = 0.0  # of all levels, either up or down
    shared_shift: bool = False  # a sub-block has one direction, and not each codeword
    candidates: int = _NEIGHBOURS  # a multiple of 8


class LatticeSearch(NamedTuple):
    """The look-up tables and scratch memory of one call of an encoder."""

    neighbours: Array  # by cell, two codewords to an item
    indices: Array  # by codeword
    terms: Array  # for each value of a group, three factors of the sums
    # The candidates, by [group, direction of the shift, candidate, lane]. The bit above a codeword
    # says that its levels are shifted down.
    codewords: Array
    xq: Array  # for each candidate
    qq: Array


def encoder(
    encode: Callable[..., None], codebook: str, power: float | None = None
) -> Callable[..., None]:
    """Wrap a kernel `encode(values, importance, tables, out)` as a type's encoder. If a `power` is
    given, the importance is raised to it."""

    def with_tables(values: Array, importance: Array, weighted: bool, out: Array) -> None:
        neighbours = codebooks.neighbours_of(codebook, 3, _NEIGHBOURS).view(np.uint32)
        importance = importance ** np.float32(power) if power else importance
        encode(values, importance, (neighbours, codebooks.indices_of(codebook)), out)

    return with_tables


@partial(step, allocates=True)
def new_search(tables: Tables) -> LatticeSearch:
    count = 4 * 2 * _NEIGHBOURS * LANES
    terms, codewords = np.empty(3 * 8 * LANES, np.float32), np.empty(count, np.int32)
    xq, qq = np.empty(count, np.float32), np.empty(count, np.float32)
    return LatticeSearch(tables[0], tables[1], terms, codewords, xq, qq)


@step
def _place(group: int, direction: int, lattice: Lattice) -> int:
    """Return where a group's candidates for one direction of the shift start."""
    return (2 * group + direction) * lattice.candidates * LANES


@step
def _estimate_scale(tile: Tile, lattice: Lattice) -> Lanes:
    squares = w_sum = largest = v.floats(0.0)
    for i in range(0, tile.size * LANES, LANES):
        x, w = v.load(tile.values, i), v.load(tile.weights, i)
        squares, w_sum, largest = squares + w * x * x, w_sum + w, v.maximum(v.absolute(x), largest)
    return lattice.of_rms * v.square_root(squares / w_sum) + lattice.of_max * largest


@step
def _list_candidates(
    tile: Tile, search: LatticeSearch, group: int, inverse: Lanes, lattice: Lattice
) -> None:
    cell, lowest = v.floats(0.0), lattice.first / lattice.gap
    for axis in range(8):
        level = v.load(tile.values, (8 * group + axis) * LANES) * inverse - lowest
        cell += v.rounded(v.clamp(level, 0.0, 2.0)) * _THREES[axis]
    for eight in range(lattice.candidates // 8):
        pairs = v.gather_quads(search.neighbours, v.ints(cell) * (_NEIGHBOURS // 8) + eight)
        for pair in range(4):
            at = _place(group, 0, lattice) + (8 * eight + 2 * pair) * LANES
            v.store(search.codewords, at, pairs[pair] & 0xFFFF)
            v.store(search.codewords, at + LANES, pairs[pair] >> 16)


@step
def _measure_candidates(tile: Tile, search: LatticeSearch, group: int, lattice: Lattice) -> None:
    """Work out xq and qq for each candidate of a group, from sums over its level numbers c."""
    w_sum = x_sum = v.floats(0.0)
    for axis in range(8):
        at, quarter = (8 * group + axis) * LANES, _QUARTERS[axis]
        x, w = v.load(tile.values, at), v.load(tile.weights, at)
        w_sum, x_sum = w_sum + w, x_sum + w * x
        # A level number is used where it lies in the codeword, so its place value is taken out.
        v.store(search.terms, 3 * axis * LANES, w * quarter)
        v.store(search.terms, (3 * axis + 1) * LANES, w * (quarter * quarter))
        v.store(search.terms, (3 * axis + 2) * LANES, w * x * quarter)
    for at in range(_place(group, 0, lattice), _place(group, 1, lattice), LANES):
        codeword = v.load(search.codewords, at)
        c_sum = cc = xc = v.floats(0.0)
        for axis in range(8):
            c = v.floats(codeword & 3 << 2 * axis)
            c_sum += c * v.load(search.terms, 3 * axis * LANES)
            cc += c * c * v.load(search.terms, (3 * axis + 1) * LANES)
            xc += c * v.load(search.terms, (3 * axis + 2) * LANES)
        for direction in range(2 if lattice.shift else 1):
            first, gap = lattice.first + lattice.shift * (1 - 2 * direction), lattice.gap
            to = at + _place(0, direction, lattice)
            v.store(search.codewords, to, codeword | direction << CODEWORD_BITS)
            v.store(search.xq, to, first * x_sum + gap * xc)
            v.store(search.qq, to, first * first * w_sum + 2 * first * gap * c_sum + gap * gap * cc)


@step
def _own_choices(group: int, lattice: Lattice) -> range:
    """Return the places of the candidates that a group may choose from, whatever the others do."""
    directions = 2 if lattice.shift and not lattice.shared_shift else 1
    return range(_place(group, 0, lattice), _place(group, directions, lattice), LANES)


@step
def _error(search: LatticeSearch, at: int, scale: Lanes) -> Lanes:
    """Return a candidate's squared error, less a sum that all share, and over twice the scale."""
    return 0.5 * scale * v.load(search.qq, at) - v.load(search.xq, at)


@step
def _choose(
    tile: Tile, search: LatticeSearch, scale: Lanes, down: Lanes, lattice: Lattice
) -> tuple[Lanes, Lanes]:
    """Put each group's best candidate in `tile.codes`, and return their xq and qq. `down` is the
    direction of a shared shift."""
    xq = qq = v.floats(0.0)
    to_down = _place(0, 1, lattice)
    for group in range(tile.size // 8):
        least, best = v.floats(np.inf), v.ints(_place(group, 0, lattice))
        for at in _own_choices(group, lattice):
            error = _error(search, at, scale)
            if lattice.shared_shift:
                error = v.select(down > 0, _error(search, at + to_down, scale), error)
            best, least = v.select(error < least, at, best), v.minimum(error, least)
        best += v.lane_numbers() + down * to_down
        v.store(tile.codes, group * LANES, v.gather(search.codewords, best))
        own = v.gather(search.qq, best)
        xq, qq = xq + 0.5 * scale * own - least, qq + own
    return xq, qq


@step
def _best_multiple(
    tile: Tile, search: LatticeSearch, scale: Lanes, d: Lanes, lattice: Lattice
) -> tuple[Lanes, Lanes]:
    """Return the best odd multiple of d near `scale`, and the best direction of a shared shift."""
    nearest_below = v.rounded((tiles.ratio(scale, d) - _MULTIPLES_TRIED) / 2.0)
    first = 2.0 * v.clamp(nearest_below, 0.0, float(lattice.multiples - _MULTIPLES_TRIED)) + 1.0
    least, multiple, down = v.floats(np.inf), first, v.ints(0)
    for trial in range(_MULTIPLES_TRIED):
        odd = first + 2.0 * trial
        for direction in range(2 if lattice.shared_shift else 1):
            error = _least_error(tile, search, d * odd, direction, lattice)
            better = error < least
            multiple, down = v.select(better, odd, multiple), v.select(better, direction, down)
            least = v.minimum(error, least)
    return multiple, down


@step
def _least_error(
    tile: Tile, search: LatticeSearch, scale: Lanes, direction: int, lattice: Lattice
) -> Lanes:
    total = v.floats(0.0)
    for group in range(tile.size // 8):
        least = v.floats(np.inf)
        for at in _own_choices(group, lattice):
            least = v.minimum(_error(search, at + _place(0, direction, lattice), scale), least)
        total += least
    return scale * total


@step
def fit(tile: Tile, search: LatticeSearch, lattice: Lattice) -> tuple[Lanes, Lanes]:
    """Fill `tile.codes` with each group's codebook index, and in bit 16 its direction. Return the
    f16 bits of d, and each sub-block's s, for a scale of d * (2s + 1)."""
    scale = _estimate_scale(tile, lattice)
    inverse = tiles.ratio(v.floats(1 / lattice.gap), scale)
    for group in range(tile.size // 8):
        _list_candidates(tile, search, group, inverse, lattice)
    for group in range(tile.size // 8):
        _measure_candidates(tile, search, group, lattice)
    xq, qq = _choose(tile, search, scale, v.ints(0), lattice)
    scale = v.maximum(tiles.ratio(xq, qq), 0.0)
    d = tiles.block_max(scale, tile) / (_HEADROOM * (2 * lattice.multiples - 1))
    multiple, down = _best_multiple(tile, search, scale, d, lattice)
    xq, qq = _choose(tile, search, d * multiple, down, lattice)
    for i in range(np.uint64(tile.size // 8 * LANES)):
        codeword = tile.codes[i]
        tile.codes[i] = search.indices[np.uint16(codeword)] | codeword & 1 << CODEWORD_BITS
    return v.to_half(tiles.fit_d(multiple, xq, qq, tile)), v.ints(multiple) >> 1


@step
def two_codewords(grid: Array, first: int, second: int) -> Lanes:
    """Read the 16 levels that two indices of a codebook stand for."""
    return v.load_quads(grid, 2 * first, 2 * first + 1, 2 * second, 2 * second + 1)
