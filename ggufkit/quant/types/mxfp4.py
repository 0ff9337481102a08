"""MXFP4: 32 values in 17 bytes, as 4-bit floats that share an exponent.

    0       1                17
    | e: u8 | q: 4 bits x 32 |            value = 2^(e - 128) * LEVELS[q]

Codes j and j + 16 share a byte.
"""

import numpy as np

from ggufkit.kernels import Array, kernel
from ggufkit.quant import simd as v
from ggufkit.quant import tiles
from ggufkit.quant.layout import BitLayout, Factor, Kernels, bits_at, nibbles_at, scale_deltas
from ggufkit.quant.simd import LANES, Lanes, inlined
from ggufkit.quant.tiles import TILE

_BYTES = 17
_LEVELS = np.array([0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12], np.int8)
_SCALES = np.ldexp(np.float32(1), np.arange(256) - 128)
_FRACTION_BITS, _BIAS = 23, 127  # of an F32


@inlined
def _nearest_code(magnitude: Lanes) -> Lanes:
    """Round a magnitude to its code. The levels are 1 apart up to 4, 2 up to 8, and then 4."""
    coarse = v.minimum(0.25 * magnitude + 4.0, 7.0)
    return v.rounded(v.minimum(v.minimum(magnitude, 0.5 * magnitude + 2.0), coarse))


@inlined
def _rounding_error(magnitude: Lanes) -> Lanes:
    code = _nearest_code(magnitude)
    return magnitude - v.maximum(code, v.maximum(2.0 * code - 4.0, 4.0 * code - 16.0))


@inlined
def _inverse_scale(e: Lanes) -> Lanes:
    """Return 2^(128 - e), built directly from the bits of an F32."""
    return v.reinterpret((_BIAS + 128 - e) << _FRACTION_BITS)


@kernel
def _encode(values: Array, importance: Array, weighted: bool, out: Array) -> None:
    tile, positions = tiles.new_tile(32), v.lane_numbers() * _BYTES
    for start in range(0, len(values), TILE):
        base = start // 32 * _BYTES
        tiles.load(tile, values, importance, start, False)
        # This e scales the largest magnitude to between 8 and 16, so it may be clipped to 12. The
        # only other exponent that can be best is e + 1, and `gain` is the error that it would save.
        largest = v.reinterpret(v.absolute(tiles.signed_peak(tile)))
        e, gain = v.maximum((largest >> _FRACTION_BITS) - 2, 1), v.floats(0.0)
        for i in range(0, tile.size * LANES, LANES):
            magnitude = v.absolute(v.load(tile.values, i)) * _inverse_scale(e)
            fine, coarse = _rounding_error(magnitude), 2.0 * _rounding_error(0.5 * magnitude)
            gain += v.load(tile.weights, i) * (fine * fine - coarse * coarse)
        e = v.select(gain > 0.0, e + 1, e)
        for i in range(0, tile.size * LANES, LANES):
            x = v.load(tile.values, i) * _inverse_scale(e)
            sign = v.reinterpret(x) >> 31
            v.store(tile.codes, i, v.ints(_nearest_code(v.absolute(x))) | (sign << 3))
        v.put_u8(out, base, positions, e)
        tiles.put_nibbles(out, base + 1, positions, tile)


@kernel
def _decode(blocks: Array, out: Array) -> None:
    for block in range(len(out) // 32):
        scale, pairs = _SCALES[v.u8_at(blocks, block * _BYTES)], v.load(blocks, block * _BYTES + 1)
        v.store(out, block * 32, scale * v.look_up(_LEVELS, pairs & 15))
        v.store(out, block * 32 + LANES, scale * v.look_up(_LEVELS, pairs >> 4))


_LAYOUT = BitLayout(nibbles_at(1), _LEVELS, Factor(bits_at(0, 0, 8), _SCALES), scale_deltas(1))
MXFP4 = Kernels(_encode, _decode, _LAYOUT)
