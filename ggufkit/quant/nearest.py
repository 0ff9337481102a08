"""Rounding to a type's nearest code when the scale is given, as GPTQ does column by column.

Each SIMD lane is one row of the matrix, and the values have already been divided by the scale.
"""

from typing import NamedTuple

import numpy as np

from ggufkit.kernels import Array
from ggufkit.quant import codebooks
from ggufkit.quant import simd as v
from ggufkit.quant.layout import BitLayout
from ggufkit.quant.simd import LANES, Lanes, step

# The kinds of quantizer: evenly spaced levels, 16 others, or codewords of 4 or 8 magnitudes.
UNIFORM, NONUNIFORM, CODEWORDS_OF_4, CODEWORDS_OF_8 = range(4)
_CELLS_OF_4, _CELLS_OF_8 = 16, 3  # along each axis: see `codebooks.neighbours_of`


class Quantizer(NamedTuple):
    """The values that a type's codes stand for, in a form that one kernel takes for all types.

    Unless they are NONUNIFORM, level n is `first + n * gap`, and the top one has `bonus` more.
    """

    kind: int
    first: float = 0.0
    gap: float = 1.0
    top: float = 0.0  # the greatest n
    bonus: float = 0.0
    levels: Array = np.zeros(0, np.int8)  # rising
    borders: Array = np.zeros(0, np.float32)  # between those
    neighbours: Array = np.zeros(0, np.uint32)  # by cell, two codewords to an item
    codes: Array = np.zeros(0, np.uint16)  # by codeword or by n, what a block stores
    index_bits: int = 0
    seven_signs: bool = False  # seven are stored, and the eighth makes their number even


def quantizer_of(layout: BitLayout) -> Quantizer:
    if isinstance(levels := layout.levels, str):
        return _codebook_quantizer(levels, layout.codes.shape[1])
    if (np.diff(levels) == 1).all():
        return Quantizer(UNIFORM, float(levels[0]), top=len(levels) - 1.0)
    order = np.argsort(levels, kind="stable").astype(np.uint16)
    borders = (levels[order][1:] + levels[order][:-1].astype(np.float32)) / 2
    return Quantizer(NONUNIFORM, levels=levels[order], borders=borders, codes=order)


def _codebook_quantizer(name: str, bits_for_eight: int) -> Quantizer:
    grid = codebooks.grid_of(name)
    first, second, *_, last = magnitudes = np.unique(grid).tolist()
    gap, top = second - first, len(magnitudes) - 1.0
    axes, index_bits = grid.shape[1], (len(grid) - 1).bit_length()
    kind, cells = (CODEWORDS_OF_8, _CELLS_OF_8) if axes == 8 else (CODEWORDS_OF_4, _CELLS_OF_4)
    return Quantizer(
        kind,
        first,
        gap,
        top,
        bonus=last - first - top * gap,
        neighbours=codebooks.neighbours_of(name, cells, 2 * axes).view(np.uint32),
        codes=codebooks.indices_of(name),
        index_bits=index_bits,
        seven_signs=bits_for_eight - 8 // axes * index_bits == 7,
    )


@step
def nearest_level(y: Lanes, quantizer: Quantizer) -> tuple[Lanes, Lanes]:
    """Return the nearest level, and its number counted from the lowest."""
    if quantizer.kind == UNIFORM:
        n = v.rounded(v.clamp(y - quantizer.first, 0.0, quantizer.top))
        return n + quantizer.first, v.ints(n)
    n = v.ints(0)
    for border in range(15):
        n += v.select(y > quantizer.borders[border], 1, 0)
    return v.floats(v.look_up(quantizer.levels, n)), n


@step
def nearest_eight(y: Array, weights: Array, at: int, quantizer: Quantizer) -> Lanes:
    """Replace the eight vectors in `y` by the nearest signed codewords, and return their indices
    and signs as one code. The error is weighted by the `weights` from `at` on."""
    signs, odd, least, cheapest = v.ints(0), v.ints(0), v.floats(np.inf), v.ints(0)
    for i in range(8):
        negative = v.reinterpret(v.load(y, i * LANES)) >> 31
        signs, odd = signs | negative << i, odd ^ negative
        cost = v.absolute(v.load(y, i * LANES)) * weights[at + i]
        cheapest, least = v.select(cost < least, 1 << i, cheapest), v.minimum(cost, least)
    if quantizer.seven_signs:
        signs ^= v.select(cheapest == 0, 1, cheapest) * odd
    _flip(y, signs)
    if quantizer.kind == CODEWORDS_OF_8:
        code = _nearest_codeword(y, 0, weights, at, quantizer, 8) | signs << quantizer.index_bits
    else:
        code = _nearest_codeword(y, 0, weights, at, quantizer, 4)
        code |= _nearest_codeword(y, 4, weights, at + 4, quantizer, 4) << quantizer.index_bits
        code |= signs << 2 * quantizer.index_bits
    _flip(y, signs)
    return code


@step
def _flip(y: Array, signs: Lanes) -> None:
    for i in range(8):
        v.store(y, i * LANES, v.reinterpret(v.reinterpret(v.load(y, i * LANES)) ^ signs >> i << 31))


@step
def _level(codeword: Lanes, axis: int, quantizer: Quantizer, axes: int) -> Lanes:
    n = v.floats(codeword >> 2 * axis & 3 if axes == 8 else codeword >> 3 * axis & 7)
    level = n * quantizer.gap + quantizer.first
    return v.select(n == quantizer.top, level + quantizer.bonus, level)


@step
def _nearest_codeword(
    y: Array, first: int, weights: Array, at: int, quantizer: Quantizer, axes: int
) -> Lanes:
    """Replace 4 or 8 magnitudes in `y` by the best of their cell's neighbours; return its index."""
    cell = v.ints(0)
    for axis in range(axes - 1, -1, -1):
        x = v.load(y, (first + axis) * LANES)
        if axes == 8:
            n = v.clamp((x - quantizer.first) * (1 / quantizer.gap), 0.0, _CELLS_OF_8 - 1.0)
            cell = cell * _CELLS_OF_8 + v.ints(v.rounded(n))
        else:
            n = v.clamp(x * (1 / quantizer.first), 0.0, _CELLS_OF_4 - 1.0)
            cell = cell * _CELLS_OF_4 + v.ints(n)
    least, best = v.floats(np.inf), v.ints(0)
    for part in range(axes // 4):
        pairs = v.gather_quads(quantizer.neighbours, cell * (axes // 4) + part)
        for pair in range(4):
            for codeword in (pairs[pair] & 0xFFFF, pairs[pair] >> 16):
                error = v.floats(0.0)
                for axis in range(axes):
                    x = v.load(y, (first + axis) * LANES)
                    miss = x - _level(codeword, axis, quantizer, axes)
                    error += miss * miss * weights[at + axis]
                best, least = v.select(error < least, codeword, best), v.minimum(error, least)
    for axis in range(axes):
        v.store(y, (first + axis) * LANES, _level(best, axis, quantizer, axes))
    return v.gather(quantizer.codes, best)
