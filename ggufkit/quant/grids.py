"""The codebooks of the IQ1, IQ2 and IQ3 types, which the gguf package carries."""

import functools

import numpy as np

from ggufkit.kernels import Array
from ggufkit.quant import simd as v
from ggufkit.quant.simd import LANES, Lanes, step


@functools.cache
def grid_of(type_name: str) -> Array:
    """ggml's list of words, flat, as the floats that a decoder multiplies."""
    from gguf import quants

    described = getattr(quants, type_name)
    described.init_grid()
    return np.ascontiguousarray(described.grid, np.float32).ravel()


# Signs, which the IQ2 and IQ3 types store apart from magnitudes.


# Some types store seven of eight. The last is whatever makes the number of negative ones even.
_EIGHT_SIGNS = np.array([bits | bits.bit_count() % 2 << 7 for bits in range(128)], np.uint8)


@step
def split(tile: Array, size: int) -> Lanes:
    """Leave magnitudes in the tile, and return a bit for each negative value."""
    bits = v.ints(0)
    for i in range(size):
        x = v.load(tile, i * LANES)
        bits |= v.reinterpret(x) >> 31 << i
        v.store(tile, i * LANES, v.absolute(x))
    return bits


@step
def split_even(tile: Array, weights: Array, size: int) -> Lanes:
    """As `split`, with seven bits for eight values. Where those have an odd number of signs, the
    one that costs least is flipped, and its magnitude becomes negative."""
    bits, stored = split(tile, size), v.ints(0)
    for first in range(0, size, 8):
        eight = bits >> first & 0xFF
        parity = eight ^ eight >> 4
        parity ^= parity >> 2
        least, cheapest = v.floats(np.inf), v.ints(0)
        for i in range(8):
            cost = v.load(weights, (first + i) * LANES) * v.load(tile, (first + i) * LANES)
            cheapest, least = v.select(cost < least, 1 << i, cheapest), v.minimum(cost, least)
        flip = cheapest * ((parity ^ parity >> 1) & 1)
        for i in range(8):
            x = v.load(tile, (first + i) * LANES)
            v.store(tile, (first + i) * LANES, v.select(flip == 1 << i, 0.0 - x, x))
        stored |= ((eight ^ flip) & 0x7F) << first // 8 * 7
    return stored


@step
def completed(first: int, second: int) -> int:
    """16 signs from the low 7 bits of each."""
    return int(v.u8_at(_EIGHT_SIGNS, first & 0x7F) | v.u8_at(_EIGHT_SIGNS, second & 0x7F) << 8)


@step
def applied(magnitudes: Lanes, bits: int) -> Lanes:
    """Lane i is negated if bit i is set."""
    return v.reinterpret(v.reinterpret(magnitudes) ^ bits >> v.lane_numbers() << 31)
