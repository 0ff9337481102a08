"""The codebook search of the IQ1 and IQ2 encoders.

A group of eight values is stored as one codeword, each of whose elements is one of three evenly
spaced levels: a point of a lattice. A sub-block's scale is the block's d times an odd integer. IQ1
also shifts all levels of a codeword up or down; the direction is 0 for up and 1 for down.

Rounding a group to the lattice gives a cell, and the codewords nearest to that cell are the group's
candidates (see codebooks.py). The sums xq and qq (see tiles.py) are computed once for each
candidate, and give its error at any scale. Trying a scale is therefore cheap, and the codewords are
chosen last, for the scale that is actually stored.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from ggufkit.kernels import Array
from ggufkit.quant import codebooks, tiles
from ggufkit.quant import simd as v
from ggufkit.quant.codebooks import CODEWORD_BITS
from ggufkit.quant.simd import LANES, Lanes, inlined
from ggufkit.quant.tiles import Tile

Tables = tuple[Array, Array]  # from `codebooks.neighbours_of` and `codebooks.indices_of`
_NEIGHBOURS = 16  # codewords that each cell lists
MULTIPLES_TRIED = 3  # odd multiples of d, around a sub-block's estimated scale
_HEADROOM = 0.95  # d puts a block's largest scale at this fraction of the largest multiple
_POWERS_OF_3 = (3.0 ** np.arange(8)).astype(np.float32)
_INVERSE_POWERS_OF_4 = (0.25 ** np.arange(8)).astype(np.float32)


class Lattice(NamedTuple):
    """The constants of the search for one IQ1 or IQ2 type. The defaults are those of IQ2."""

    first: float = 1.0  # the lowest level
    gap: float = 35 / 16  # between levels, which for IQ2 are 8, 25 and 43 eighths
    multiples: int = 16  # how many odd multiples of d a scale can be
    # A sub-block's scale is first estimated as `of_rms * RMS + of_max * largest magnitude`.
    of_rms: float = 0.16
    of_max: float = 0.07
    shift: float = 0.0  # added to or subtracted from all levels of a codeword
    shared_shift: bool = False  # all codewords of a sub-block shift in the same direction
    candidates: int = _NEIGHBOURS  # codewords tried for each group; a multiple of 8


class LatticeSearch(NamedTuple):
    """The look-up tables and scratch memory of one call of an encoder."""

    neighbours: Array  # each cell's packed codewords, two in each uint32
    indices: Array  # maps a packed codeword to its codebook index
    terms: Array  # w, w and w * x for each value of a group: see `_measure_candidates`
    # The last three are [group, direction, candidate, lane]. Bit 16 of a codeword is its direction.
    codewords: Array
    xq: Array
    qq: Array


def encoder(
    encode: Callable[..., None], codebook: str, power: float | None = None
) -> Callable[..., None]:
    """Adapt a kernel `encode(values, importance, tables, out)` to be a `Kernels.encode`. Its tables
    are built on first use. If `power` is given, the importance is raised to it."""

    def with_tables(values: Array, importance: Array, weighted: bool, out: Array) -> None:
        neighbours = codebooks.neighbours_of(codebook, 3, _NEIGHBOURS).view(np.uint32)
        importance = importance ** np.float32(power) if power else importance
        encode(values, importance, (neighbours, codebooks.indices_of(codebook)), out)

    return with_tables


@partial(inlined, allocates=True)
def new_search(tables: Tables) -> LatticeSearch:
    count = 4 * 2 * _NEIGHBOURS * LANES
    terms, codewords = tiles.aligned(3 * 8 * LANES, np.float32), tiles.aligned(count, np.int32)
    xq, qq = tiles.aligned(count, np.float32), tiles.aligned(count, np.float32)
    return LatticeSearch(tables[0], tables[1], terms, codewords, xq, qq)


@inlined
def _start_of(group: int, direction: int, lattice: Lattice) -> int:
    """Return the index of a group's first candidate for a direction, in a search's arrays."""
    return (2 * group + direction) * lattice.candidates * LANES


@inlined
def _estimate_scale(tile: Tile, lattice: Lattice) -> Lanes:
    squares = w_sum = largest = v.floats(0.0)
    for i in range(0, tile.size * LANES, LANES):
        x, w = v.load(tile.values, i), v.load(tile.weights, i)
        squares, w_sum, largest = squares + w * x * x, w_sum + w, v.maximum(v.absolute(x), largest)
    return lattice.of_rms * v.square_root(squares / w_sum) + lattice.of_max * largest


@inlined
def _list_candidates(
    tile: Tile, search: LatticeSearch, group: int, inverse: Lanes, lattice: Lattice
) -> None:
    """Round a group, multiplied by `inverse`, to its cell, and store that cell's codewords."""
    cell, lowest = v.floats(0.0), lattice.first / lattice.gap
    for dim in range(8):
        level = v.load(tile.values, (8 * group + dim) * LANES) * inverse - lowest
        cell += v.rounded(v.clamp(level, 0.0, 2.0)) * _POWERS_OF_3[dim]
    for eight in range(lattice.candidates // 8):
        pairs = v.gather_quads(search.neighbours, v.ints(cell) * (_NEIGHBOURS // 8) + eight)
        for pair in range(4):
            at = _start_of(group, 0, lattice) + (8 * eight + 2 * pair) * LANES
            v.store(search.codewords, at, pairs[pair] & 0xFFFF)
            v.store(search.codewords, at + LANES, pairs[pair] >> 16)


@inlined
def _measure_candidates(tile: Tile, search: LatticeSearch, group: int, lattice: Lattice) -> None:
    """Compute xq and qq for each candidate of a group. A level is `first + gap * c` for a rank c
    from 0 to 2, so both follow from the weighted sums of c, c * c and x * c."""
    w_sum = x_sum = v.floats(0.0)
    for dim in range(8):
        at, quarter = (8 * group + dim) * LANES, _INVERSE_POWERS_OF_4[dim]
        x, w = v.load(tile.values, at), v.load(tile.weights, at)
        w_sum, x_sum = w_sum + w, x_sum + w * x
        # Below, c is masked out of the codeword but not shifted down, so it is 4^dim times too
        # large. These terms cancel that factor.
        v.store(search.terms, 3 * dim * LANES, w * quarter)
        v.store(search.terms, (3 * dim + 1) * LANES, w * (quarter * quarter))
        v.store(search.terms, (3 * dim + 2) * LANES, w * x * quarter)
    for at in range(_start_of(group, 0, lattice), _start_of(group, 1, lattice), LANES):
        codeword = v.load(search.codewords, at)
        c_sum = cc = xc = v.floats(0.0)
        for dim in range(8):
            c = v.floats(codeword & (3 << (2 * dim)))
            c_sum += c * v.load(search.terms, 3 * dim * LANES)
            cc += c * c * v.load(search.terms, (3 * dim + 1) * LANES)
            xc += c * v.load(search.terms, (3 * dim + 2) * LANES)
        for direction in range(2 if lattice.shift else 1):
            first, gap = lattice.first + lattice.shift * (1 - 2 * direction), lattice.gap
            to = at + _start_of(0, direction, lattice)
            v.store(search.codewords, to, codeword | (direction << CODEWORD_BITS))
            v.store(search.xq, to, first * x_sum + gap * xc)
            v.store(search.qq, to, first * first * w_sum + 2 * first * gap * c_sum + gap * gap * cc)


@inlined
def _independent_candidates(group: int, lattice: Lattice) -> range:
    """Return the array indices of the candidates that a group can choose independently of the other
    groups. With a shared shift, those are the candidates of direction 0 only."""
    directions = 2 if lattice.shift and not lattice.shared_shift else 1
    return range(_start_of(group, 0, lattice), _start_of(group, directions, lattice), LANES)


@inlined
def _error(search: LatticeSearch, at: int, scale: Lanes) -> Lanes:
    """Return a measure for ranking candidates: (squared error - sum(w * x * x)) / (2 * scale)."""
    return 0.5 * scale * v.load(search.qq, at) - v.load(search.xq, at)


@inlined
def _choose(
    tile: Tile, search: LatticeSearch, scale: Lanes, down: Lanes, lattice: Lattice
) -> tuple[Lanes, Lanes]:
    """Put each group's best candidate in `tile.codes`, and return the sub-block's xq and qq. `down`
    is each sub-block's direction, for a type with a shared shift."""
    xq = qq = v.floats(0.0)
    to_down = _start_of(0, 1, lattice)
    for group in range(tile.size // 8):
        min_error, best = v.floats(np.inf), v.ints(_start_of(group, 0, lattice))
        for at in _independent_candidates(group, lattice):
            error = _error(search, at, scale)
            if lattice.shared_shift:
                error = v.select(down > 0, _error(search, at + to_down, scale), error)
            best, min_error = v.keep_best(at, error, best, min_error)
        best += v.lane_numbers() + down * to_down
        v.store(tile.codes, group * LANES, v.gather(search.codewords, best))
        best_qq = v.gather(search.qq, best)
        xq, qq = xq + 0.5 * scale * best_qq - min_error, qq + best_qq
    return xq, qq


@inlined
def first_multiple(wanted: Lanes, count: int) -> Lanes:
    """Return the lowest of the MULTIPLES_TRIED odd integers nearest to `wanted`, among the first
    `count` odd integers."""
    below = v.rounded((wanted - MULTIPLES_TRIED) / 2.0)
    return 2.0 * v.clamp(below, 0.0, float(count - MULTIPLES_TRIED)) + 1.0


@inlined
def _best_multiple(
    tile: Tile, search: LatticeSearch, scale: Lanes, d: Lanes, lattice: Lattice
) -> tuple[Lanes, Lanes]:
    """Return the best odd multiple of d near `scale`, and the best direction of a shared shift."""
    first = first_multiple(tiles.ratio(scale, d), lattice.multiples)
    min_error, multiple, down = v.floats(np.inf), first, v.ints(0)
    for trial in range(MULTIPLES_TRIED):
        odd = first + 2.0 * trial
        for direction in range(2 if lattice.shared_shift else 1):
            error = _sub_block_error(tile, search, d * odd, direction, lattice)
            better = error < min_error
            multiple, down = v.select(better, odd, multiple), v.select(better, direction, down)
            min_error = v.minimum(error, min_error)
    return multiple, down


@inlined
def _sub_block_error(
    tile: Tile, search: LatticeSearch, scale: Lanes, direction: int, lattice: Lattice
) -> Lanes:
    """Return a measure of the error at this scale, if each group takes its best candidate."""
    total = v.floats(0.0)
    for group in range(tile.size // 8):
        min_error = v.floats(np.inf)
        for at in _independent_candidates(group, lattice):
            error = _error(search, at + _start_of(0, direction, lattice), scale)
            min_error = v.minimum(error, min_error)
        total += min_error
    return scale * total


@inlined
def fit(tile: Tile, search: LatticeSearch, lattice: Lattice) -> tuple[Lanes, Lanes]:
    """Quantize a tile: put each group's codebook index in `tile.codes`, with its direction in bit
    16. Return the f16 bits of d, and each sub-block's s, where its scale is d * (2s + 1)."""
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
        tile.codes[i] = search.indices[np.uint16(codeword)] | (codeword & (1 << CODEWORD_BITS))
    return v.to_half(tiles.fit_d(multiple, xq, qq, tile)), v.ints(multiple) >> 1


@inlined
def two_codewords(grid: Array, first: int, second: int) -> Lanes:
    """Return codewords `first` and `second` of an 8-wide codebook, joined into one vector."""
    return v.load_quads(grid, 2 * first, 2 * first + 1, 2 * second, 2 * second + 1)
