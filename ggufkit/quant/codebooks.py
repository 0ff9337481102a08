"""The codebooks of the IQ1, IQ2 and IQ3 types, and the sign bits that go with them.

These types store a group of values as an index into a fixed codebook, which ggml calls a grid. An
entry, or codeword, is a vector of 8 values for IQ1 and IQ2, and of 4 for IQ3. Its elements take
only a few distinct levels. The kernels therefore use a packed codeword: one integer that holds each
element's rank among those levels, in 8 fields of 2 bits or 4 fields of 3 bits.

ggml searches the codebook for every group. Here the 8- or 4-dimensional space of groups is divided
into cells, and a precomputed table lists the codewords nearest to each cell's centre.
"""

import functools

import numpy as np
from gguf import quants

from ggufkit.kernels import Array, kernel
from ggufkit.quant import simd as v
from ggufkit.quant.simd import LANES, Lanes, inlined
from ggufkit.quant.tiles import Tile
from ggufkit.units import round_up

CODEWORD_BITS = 16  # enough for any packed codeword
# Some types store only seven of eight sign bits, and the eighth makes the number of negatives even.
# This table maps the seven bits to all eight.
_EIGHT_SIGNS = np.array([bits | ((bits.bit_count() % 2) << 7) for bits in range(128)], np.uint8)


@functools.cache
def grid_of(name: str) -> Array:
    """Return the named type's codebook from the gguf package, as floats in [index, element]."""
    quant_class = getattr(quants, name)
    quant_class.init_grid()
    return np.ascontiguousarray(quant_class.grid[0, 0], np.float32)


def _ranks(grid: Array) -> Array:
    """Replace each element of a codebook by its rank among the codebook's distinct values."""
    return np.searchsorted(np.unique(grid), grid)


def _packed_codewords(grid: Array) -> Array:
    dims = grid.shape[1]
    place_values = (4 if dims == 8 else 8) ** np.arange(dims)
    return np.asarray(_ranks(grid) @ place_values, np.int32)


@functools.cache
def indices_of(name: str) -> Array:
    """Return a table that maps a packed codeword to its index in the named type's codebook."""
    indices = np.zeros(1 << CODEWORD_BITS, np.uint16)
    indices[_packed_codewords(grid_of(name))] = np.arange(len(grid_of(name)))
    return indices


@functools.cache
def neighbours_of(name: str, cells: int, count: int) -> Array:
    """Return the `count` packed codewords nearest to each cell, as a flat [cell, rank] table.

    Each dimension is divided into `cells` intervals. A cell's number has its intervals as digits in
    base `cells`, with the first dimension lowest. With 8 dimensions, there is one interval around
    each level. With 4, they evenly divide the range from 0 to 16 times the lowest level.
    """
    grid = grid_of(name)
    if grid.shape[1] == 8:
        positions, centres = _ranks(grid), np.arange(cells, dtype=float)
    else:
        positions, centres = grid / grid.min(), (np.arange(cells) + 0.5) * 16 / cells
    # A sort key has the squared distance, in sixteenths, in its high bits, and the packed codeword
    # in its low bits. It is a sum of one term for each dimension: keys[dimension, interval, index].
    keys = np.rint(16 * (positions.T[:, None] - centres[:, None]) ** 2).astype(np.int32)
    keys <<= CODEWORD_BITS
    keys[0] += _packed_codewords(grid)
    # All cells' keys would take too much memory, so sum each half of the dimensions separately.
    low, high = (functools.reduce(_outer_sum, half) for half in np.split(keys, 2))
    # Give each SIMD lane one row of `low`, padding to a multiple of 16 rows.
    lanes = np.resize(low, (round_up(len(low), LANES) // LANES, LANES, len(grid)))
    found = np.empty((len(high), len(lanes), count, LANES), np.uint16)
    _select_smallest_keys(np.ascontiguousarray(lanes.transpose(0, 2, 1)), high, found)
    by_cell = found.transpose(0, 1, 3, 2).reshape(len(high), -1, count)
    return by_cell[:, : len(low)].ravel()


def _outer_sum(inner: Array, outer: Array) -> Array:
    """Add every row of `outer` to every row of `inner`. The row of `inner` varies fastest."""
    return np.reshape(outer[:, None] + inner, (-1, inner.shape[1]))


@kernel
def _select_smallest_keys(low: Array, high: Array, found: Array) -> None:
    """Write each cell's smallest sort keys to `found[upper, run, rank, lane]`, in ascending order.

    The key of codeword `index` is `low[run, index, lane] + high[upper, index]`. The best keys so
    far are kept by insertion sort. `found` is uint16, so storing a key leaves only its packed
    codeword.
    """
    _, runs, count, _ = found.shape
    best, size = np.empty(count * LANES, np.int32), high.shape[1]
    for run in range(runs):
        for upper in range(len(high)):
            for rank in range(0, len(best), LANES):
                v.store(best, rank, v.ints(0x7FFFFFFF))  # larger than any key
            for index in range(size):
                key = v.load(low, (run * size + index) * LANES) + high[upper, index]
                for rank in range(0, len(best), LANES):
                    held = v.load(best, rank)
                    v.store(best, rank, v.minimum(key, held))
                    key = v.maximum(key, held)
            for rank in range(0, len(best), LANES):
                v.store(found, (upper * runs + run) * len(best) + rank, v.load(best, rank))


@inlined
def take_signs(tile: Tile) -> Lanes:
    """Replace the tile's values by their absolute values. Return a mask for each sub-block, in
    which bit i is set if value i was negative."""
    bits = v.ints(0)
    for i in range(tile.size):
        x = v.load(tile.values, i * LANES)
        bits |= (v.reinterpret(x) >> 31) << i
        v.store(tile.values, i * LANES, v.absolute(x))
    return bits


@inlined
def take_seven_signs(tile: Tile) -> Lanes:
    """Do as `take_signs`, but return only seven sign bits for each group of eight values.

    The implied eighth sign allows only an even number of negatives. In a group with an odd number,
    the value of least weighted magnitude gets the wrong sign. That value is left negative in the
    tile, so that the codebook search sees its true error.
    """
    bits, stored = take_signs(tile), v.ints(0)
    for first in range(0, tile.size, 8):
        eight = (bits >> first) & 0xFF
        parity = eight ^ (eight >> 4)  # XOR the eight bits together, in three folds.
        parity ^= parity >> 2
        min_cost, cheapest = v.floats(np.inf), v.ints(0)
        for i in range(8):
            at = (first + i) * LANES
            cost = v.load(tile.weights, at) * v.load(tile.values, at)
            cheapest, min_cost = v.keep_best(1 << i, cost, cheapest, min_cost)
        flip = cheapest * ((parity ^ (parity >> 1)) & 1)
        for i in range(8):
            x = v.load(tile.values, (first + i) * LANES)
            v.store(tile.values, (first + i) * LANES, v.select(flip == (1 << i), 0.0 - x, x))
        stored |= ((eight ^ flip) & 0x7F) << (first // 8 * 7)
    return stored


@inlined
def expand_signs(first: int, second: int) -> int:
    """Return two groups' 16 sign bits, given the 7 stored ones in each argument's low bits."""
    return int(v.u8_at(_EIGHT_SIGNS, first & 0x7F) | (v.u8_at(_EIGHT_SIGNS, second & 0x7F) << 8))


@inlined
def with_signs(magnitudes: Lanes, bits: int) -> Lanes:
    """Negate lane i if bit i is set."""
    return v.reinterpret(v.reinterpret(magnitudes) ^ ((bits >> v.lane_numbers()) << 31))
