"""The codebooks of the IQ1, IQ2 and IQ3 types, and the sign bits that are stored beside them.

These types store 8 or 4 magnitudes as the index of one codeword in a fixed codebook, which ggml
calls a grid. Each magnitude has one of a few levels, so the kernels hold a codeword as one integer
of level numbers: eight of 2 bits, or four of 3 bits.

ggml searches the codebook for every group of values. Here space is cut into cells, and a table
lists the codewords that are nearest to each cell's centre.
"""

import functools

import numpy as np
from gguf import quants

from ggufkit.kernels import Array, kernel
from ggufkit.quant import simd as v
from ggufkit.quant.simd import LANES, Lanes, step
from ggufkit.quant.tiles import Tile
from ggufkit.units import round_up

CODEWORD_BITS = 16
# Some types store seven signs of eight. The last is whatever makes the number of negatives even.
_EIGHT_SIGNS = np.array([bits | bits.bit_count() % 2 << 7 for bits in range(128)], np.uint8)


@functools.cache
def grid_of(name: str) -> Array:
    """Return a type's codebook as [index, axis], in the floats that its decoder multiplies."""
    described = getattr(quants, name)
    described.init_grid()
    return np.ascontiguousarray(described.grid[0, 0], np.float32)


def _level_numbers(grid: Array) -> Array:
    return np.searchsorted(np.unique(grid), grid)


def _codewords(grid: Array) -> Array:
    axes = grid.shape[1]
    return np.asarray(_level_numbers(grid) @ (4 if axes == 8 else 8) ** np.arange(axes), np.int32)


@functools.cache
def indices_of(name: str) -> Array:
    """Return the table that turns a codeword into its index in the type's codebook."""
    indices = np.zeros(1 << CODEWORD_BITS, np.uint16)
    indices[_codewords(grid_of(name))] = np.arange(len(grid_of(name)))
    return indices


@functools.cache
def neighbours_of(name: str, cells: int, count: int) -> Array:
    """Return the `count` nearest codewords of every cell, nearest first, as a flat table.

    There are `cells` along each axis, and the first axis is the lowest digit of a cell's number.
    With 8 axes there is a cell for each level. With 4, they divide the magnitudes from 0 to 16
    times the lowest level.
    """
    grid = grid_of(name)
    if grid.shape[1] == 8:
        positions, centres = _level_numbers(grid), np.arange(cells, dtype=float)
    else:
        positions, centres = grid / grid.min(), (np.arange(cells) + 0.5) * 16 / cells
    # A key has a squared distance in sixteenths, and below it the codeword: [axis, cell, index].
    keys = np.rint(16 * (positions.T[:, None] - centres[:, None]) ** 2).astype(np.int32)
    keys <<= CODEWORD_BITS
    keys[0] += _codewords(grid)
    low, high = (functools.reduce(_add_axis, half) for half in np.split(keys, 2))
    lanes = np.resize(low, (round_up(len(low), LANES) // LANES, LANES, len(grid)))
    found = np.empty((len(high), len(lanes), count, LANES), np.uint16)
    _find_least(np.ascontiguousarray(lanes.transpose(0, 2, 1)), high, found)
    by_cell = found.transpose(0, 1, 3, 2).reshape(len(high), -1, count)
    return by_cell[:, : len(low)].ravel()


def _add_axis(sums: Array, keys: Array) -> Array:
    return np.reshape(keys[:, None] + sums, (-1, sums.shape[1]))


@kernel
def _find_least(low: Array, high: Array, found: Array) -> None:
    """Find the least keys of every cell, by insertion sort. A key is the sum of a part for the
    cell's low digits, from `low[run, index, lane]`, and a part from `high[high digits, index]`."""
    _, runs, count, _ = found.shape
    best, size = np.empty(count * LANES, np.int32), high.shape[1]
    for run in range(runs):
        for upper in range(len(high)):
            for rank in range(0, len(best), LANES):
                v.store(best, rank, v.ints(0x7FFFFFFF))
            for index in range(size):
                key = v.load(low, (run * size + index) * LANES) + high[upper, index]
                for rank in range(0, len(best), LANES):
                    held = v.load(best, rank)
                    v.store(best, rank, v.minimum(key, held))
                    key = v.maximum(key, held)
            for rank in range(0, len(best), LANES):
                v.store(found, (upper * runs + run) * len(best) + rank, v.load(best, rank))


@step
def take_signs(tile: Tile) -> Lanes:
    """Leave magnitudes in the tile, and return a bit for each negative value of a sub-block."""
    bits = v.ints(0)
    for i in range(tile.size):
        x = v.load(tile.values, i * LANES)
        bits |= v.reinterpret(x) >> 31 << i
        v.store(tile.values, i * LANES, v.absolute(x))
    return bits


@step
def take_seven_signs(tile: Tile) -> Lanes:
    """Leave magnitudes in the tile, and return seven sign bits for each eight values. Where an odd
    number are negative, the sign that costs least is flipped, and its magnitude is negative."""
    bits, stored = take_signs(tile), v.ints(0)
    for first in range(0, tile.size, 8):
        eight = bits >> first & 0xFF
        parity = eight ^ eight >> 4
        parity ^= parity >> 2
        least, cheapest = v.floats(np.inf), v.ints(0)
        for i in range(8):
            at = (first + i) * LANES
            cost = v.load(tile.weights, at) * v.load(tile.values, at)
            cheapest, least = v.select(cost < least, 1 << i, cheapest), v.minimum(cost, least)
        flip = cheapest * ((parity ^ parity >> 1) & 1)
        for i in range(8):
            x = v.load(tile.values, (first + i) * LANES)
            v.store(tile.values, (first + i) * LANES, v.select(flip == 1 << i, 0.0 - x, x))
        stored |= ((eight ^ flip) & 0x7F) << first // 8 * 7
    return stored


@step
def expand_signs(first: int, second: int) -> int:
    """Return 16 sign bits, from the seven that are stored in the low bits of each argument."""
    return int(v.u8_at(_EIGHT_SIGNS, first & 0x7F) | v.u8_at(_EIGHT_SIGNS, second & 0x7F) << 8)


@step
def with_signs(magnitudes: Lanes, bits: int) -> Lanes:
    """Negate lane i if bit i is set."""
    return v.reinterpret(v.reinterpret(magnitudes) ^ bits >> v.lane_numbers() << 31)
