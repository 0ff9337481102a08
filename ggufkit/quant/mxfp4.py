"""MXFP4: 32 values in 17 bytes, as 4-bit floats that share an exponent.

| e: u8 | q: 4 bits x 32 |            value = 2^(e - 128) * LEVELS[q]
"""

import numpy as np

from ggufkit.kernels import Array, kernel
from ggufkit.quant import simd as v
from ggufkit.quant import tiles
from ggufkit.quant.simd import LANES, Lanes, step
from ggufkit.quant.tiles import SUB_BLOCK, TILE

BYTES = 17
LEVELS = np.array([0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12], np.int8)
SCALES = np.ldexp(np.float32(1), np.arange(256) - 128)
_FRACTION_BITS, _BIAS = 23, 127  # of an F32


@step
def _code(size: Lanes) -> Lanes:
    """Of the nearest level. Their steps are 1 up to 4, then 2 up to 8, and then 4."""
    return v.rounded(
        v.minimum(v.minimum(size, 0.5 * size + 2.0), v.minimum(0.25 * size + 4.0, 7.0))
    )


@step
def _miss(size: Lanes) -> Lanes:
    code = _code(size)
    return size - v.maximum(code, v.maximum(2.0 * code - 4.0, 4.0 * code - 16.0))


@step
def _inverse(e: Lanes) -> Lanes:
    return v.reinterpret(_BIAS + 128 - e << _FRACTION_BITS)


@kernel
def encode(values: Array, importance: Array, weighted: bool, out: Array) -> None:
    tile, weights, codes = tiles.new_tile(), tiles.new_tile(), np.empty(TILE, np.int32)
    places = v.lane_numbers() * BYTES
    for start in range(0, len(values), TILE):
        base = start // SUB_BLOCK * BYTES
        tiles.load_tile(tile, values, start, SUB_BLOCK)
        tiles.load_weights(weights, importance, start, SUB_BLOCK)
        # With this e the largest value lies between 8 and 16, and may be clipped. One more is the
        # only other that can be best.
        largest = v.reinterpret(v.absolute(tiles.extreme(tile, SUB_BLOCK)))
        e, gain = v.maximum((largest >> _FRACTION_BITS) - 2, 1), v.floats(0.0)
        for i in range(0, TILE, LANES):
            size = v.absolute(v.load(tile, i)) * _inverse(e)
            fine, coarse = _miss(size), 2.0 * _miss(0.5 * size)
            gain += v.load(weights, i) * (fine * fine - coarse * coarse)
        e = v.select(gain > 0.0, e + 1, e)
        for i in range(0, TILE, LANES):
            x = v.load(tile, i) * _inverse(e)
            v.store(codes, i, v.ints(_code(v.absolute(x))) | v.reinterpret(x) >> 31 << 3)
        v.put_u8(out, base, places, e)
        tiles.put_nibbles(out, base + 1, places, codes)


@kernel
def decode(blocks: Array, out: Array) -> None:
    for block in range(len(blocks) // BYTES):
        scale, pairs = SCALES[v.u8_at(blocks, block * BYTES)], v.load(blocks, block * BYTES + 1)
        v.store(out, block * 32, scale * v.look_up(LEVELS, pairs & 15))
        v.store(out, block * 32 + LANES, scale * v.look_up(LEVELS, pairs >> 4))
