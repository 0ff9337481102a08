"""GPTQ's rounding step: finding a type's nearest level or codeword once the scale is fixed.

Each SIMD lane is one row of the matrix. The values `y` have already been divided by the scale.
"""

from typing import NamedTuple

import numpy as np

from ggufkit.kernels import Array
from ggufkit.quant import codebooks
from ggufkit.quant import simd as v
from ggufkit.quant.layout import BitLayout
from ggufkit.quant.simd import LANES, Lanes, inlined

# The kinds of quantizer: evenly spaced levels, a table of 16 levels, or a codebook whose codewords
# have 4 or 8 magnitudes.
UNIFORM, NONUNIFORM, CODEWORDS_OF_4, CODEWORDS_OF_8 = range(4)
_CELLS_OF_4, _CELLS_OF_8 = 16, 3  # cells in each dimension: see `codebooks.neighbours_of`


class Quantizer(NamedTuple):
    """The values that a type can represent, described so that one GPTQ kernel serves all types.

    Except for NONUNIFORM, level n is `first + n * gap`, and the highest level has `bonus` added.
    """

    kind: int
    first: float = 0.0
    gap: float = 1.0
    top: float = 0.0  # the highest n
    bonus: float = 0.0
    levels: Array = np.zeros(0, np.int8)  # NONUNIFORM only, in ascending order
    midpoints: Array = np.zeros(0, np.float32)  # the midpoints between `levels`
    neighbours: Array = np.zeros(0, np.uint32)  # each cell's codewords, two in each uint32
    codes: Array = np.zeros(0, np.uint16)  # maps a codeword or n to what a block stores
    index_bits: int = 0  # the width of a codebook index
    seven_signs: bool = False  # the eighth sign is not stored, but implied by even parity


def quantizer_of(layout: BitLayout) -> Quantizer:
    levels = layout.levels
    if isinstance(levels, str):
        return _codebook_quantizer(levels, layout.codes.shape[1])
    if (np.diff(levels) == 1).all():
        return Quantizer(UNIFORM, float(levels[0]), top=len(levels) - 1.0)
    order = np.argsort(levels, kind="stable").astype(np.uint16)
    midpoints = (levels[order][1:] + levels[order][:-1].astype(np.float32)) / 2
    return Quantizer(NONUNIFORM, levels=levels[order], midpoints=midpoints, codes=order)


def _codebook_quantizer(name: str, code_bits: int) -> Quantizer:
    grid = codebooks.grid_of(name)
    first, second, *_, last = magnitudes = np.unique(grid).tolist()
    gap, top = second - first, len(magnitudes) - 1.0
    dims, index_bits = grid.shape[1], (len(grid) - 1).bit_length()
    kind, cells = (CODEWORDS_OF_8, _CELLS_OF_8) if dims == 8 else (CODEWORDS_OF_4, _CELLS_OF_4)
    return Quantizer(
        kind,
        first,
        gap,
        top,
        bonus=last - first - top * gap,
        neighbours=codebooks.neighbours_of(name, cells, 2 * dims).view(np.uint32),
        codes=codebooks.indices_of(name),
        index_bits=index_bits,
        seven_signs=code_bits - 8 // dims * index_bits == 7,
    )


@inlined
def nearest_level(y: Lanes, quantizer: Quantizer) -> tuple[Lanes, Lanes]:
    """Return the level nearest to `y`, and its index among the levels in ascending order."""
    if quantizer.kind == UNIFORM:
        n = v.rounded(v.clamp(y - quantizer.first, 0.0, quantizer.top))
        return n + quantizer.first, v.ints(n)
    n = v.ints(0)
    for i in range(15):
        n += v.select(y > quantizer.midpoints[i], 1, 0)
    return v.floats(v.look_up(quantizer.levels, n)), n


@inlined
def nearest_eight(y: Array, weights: Array, at: int, quantizer: Quantizer) -> Lanes:
    """Round eight columns, which are the vectors in `y`, in place to the nearest signed codewords.
    Return the code to store: the codebook indices, then the sign bits. The columns' errors are
    weighted by `weights[at : at + 8]`."""
    signs = odd = cheapest = v.ints(0)
    min_cost = v.floats(np.inf)
    for i in range(8):
        negative = v.reinterpret(v.load(y, i * LANES)) >> 31
        signs, odd = signs | (negative << i), odd ^ negative
        cost = v.absolute(v.load(y, i * LANES)) * weights[at + i]
        cheapest, min_cost = v.keep_best(1 << i, cost, cheapest, min_cost)
    if quantizer.seven_signs:  # Make the parity even by flipping the sign that costs least.
        signs ^= v.select(cheapest == 0, 1, cheapest) * odd
    _flip_signs(y, signs)
    if quantizer.kind == CODEWORDS_OF_8:
        code = _nearest_codeword(y, 0, weights, at, quantizer, 8) | (signs << quantizer.index_bits)
    else:
        code = _nearest_codeword(y, 0, weights, at, quantizer, 4)
        code |= _nearest_codeword(y, 4, weights, at + 4, quantizer, 4) << quantizer.index_bits
        code |= signs << (2 * quantizer.index_bits)
    _flip_signs(y, signs)
    return code


@inlined
def _flip_signs(y: Array, signs: Lanes) -> None:
    for i in range(8):
        bits = v.reinterpret(v.load(y, i * LANES))
        v.store(y, i * LANES, v.reinterpret(bits ^ ((signs >> i) << 31)))


@inlined
def _level(codeword: Lanes, dim: int, quantizer: Quantizer, dims: int) -> Lanes:
    """Return magnitude `dim` of a packed codeword that has `dims` magnitudes."""
    n = v.floats((codeword >> (2 * dim)) & 3 if dims == 8 else (codeword >> (3 * dim)) & 7)
    level = n * quantizer.gap + quantizer.first
    return v.select(n == quantizer.top, level + quantizer.bonus, level)


@inlined
def _nearest_codeword(
    y: Array, first: int, weights: Array, at: int, quantizer: Quantizer, dims: int
) -> Lanes:
    """Round a group of `dims` magnitudes in place to a codebook entry, and return its index.

    Each SIMD lane does this for a different matrix row, and SIMD vector `first + i` of `y` holds
    every lane's magnitude i. Only a precomputed shortlist is tried: the entries that are near the
    grid cell in which the group lies. See `codebooks.py`."""
    cell = v.ints(0)
    for dim in range(dims - 1, -1, -1):
        x = v.load(y, (first + dim) * LANES)
        if dims == 8:
            n = v.clamp((x - quantizer.first) * (1 / quantizer.gap), 0.0, _CELLS_OF_8 - 1.0)
            cell = cell * _CELLS_OF_8 + v.ints(v.rounded(n))
        else:
            n = v.clamp(x * (1 / quantizer.first), 0.0, _CELLS_OF_4 - 1.0)
            cell = cell * _CELLS_OF_4 + v.ints(n)
    min_error, best = v.floats(np.inf), v.ints(0)
    for part in range(dims // 4):
        pairs = v.gather_quads(quantizer.neighbours, cell * (dims // 4) + part)
        for pair in range(4):
            for codeword in (pairs[pair] & 0xFFFF, pairs[pair] >> 16):
                error = v.floats(0.0)
                for dim in range(dims):
                    x = v.load(y, (first + dim) * LANES)
                    residual = x - _level(codeword, dim, quantizer, dims)
                    error += residual * residual * weights[at + dim]
                best, min_error = v.keep_best(codeword, error, best, min_error)
    for dim in range(dims):
        v.store(y, (first + dim) * LANES, _level(best, dim, quantizer, dims))
    return v.gather(quantizer.codes, best)
