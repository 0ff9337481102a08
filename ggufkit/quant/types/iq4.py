"""IQ4_NL and IQ4_XS: 4-bit codes for levels that are spaced more closely near zero.

In each 32 values, codes j and j + 16 share a byte. The numbers in the diagrams are byte offsets.
"""

import numpy as np

from ggufkit.kernels import Array, kernel
from ggufkit.quant import layout, tiles
from ggufkit.quant import simd as v
from ggufkit.quant.layout import BitLayout, Factor, Kernels, bits_at, nibbles_at, scale_deltas
from ggufkit.quant.simd import LANES, Lanes, inlined
from ggufkit.quant.tiles import TILE, Tile

_LEVELS = np.array(
    [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], np.int8
)
_MIDPOINTS = (_LEVELS[1:] + _LEVELS[:-1].astype(np.float32)) / 2
# Cubic fits from a value to its code, and from a code to its level. They are accurate enough for
# the scale search, and avoid table look-ups.
_TO_CODE = np.polyfit(_MIDPOINTS, np.arange(15) + 0.5, 3).astype(np.float32)
_TO_LEVEL = np.polyfit(np.arange(16), _LEVELS, 3).astype(np.float32)
# Each trial maps the value of largest magnitude to one of these numbers, near either end of
# _LEVELS.
_TRIALS = np.array([-130, 116, -122, -138, -108, 110, 122, -126], np.float32)
_WEIGHTED_TRIALS = np.array([*range(-142, -103, 4), *range(104, 129, 4)], np.float32)


@inlined
def _cubic(c: Array, x: Lanes) -> Lanes:
    return ((c[0] * x + c[1]) * x + c[2]) * x + c[3]


@inlined
def _fit_scale(tile: Tile, weighted: bool) -> Lanes:
    unit, best = tiles.reciprocal(tiles.signed_peak(tile)), (v.floats(0.0), v.floats(0.0))
    for trial in _WEIGHTED_TRIALS if weighted else _TRIALS:
        inverse, xq, qq = unit * trial, v.floats(0.0), v.floats(0.0)
        for i in range(0, tile.size * LANES, LANES):
            x = v.load(tile.values, i)
            code = v.rounded(_cubic(_TO_CODE, v.clamp(x * inverse, -127.0, 113.0)))
            q = _cubic(_TO_LEVEL, code)
            weighted_q = v.load(tile.weights, i) * q
            xq += weighted_q * x
            qq += weighted_q * q
        best = tiles.keep_better(best, xq, qq)
    return best[1]


@inlined
def _fill_codes(tile: Tile, scale: Lanes) -> None:
    inverse = tiles.reciprocal(scale)
    for i in range(0, tile.size * LANES, LANES):
        y, code = v.load(tile.values, i) * inverse, v.ints(0)
        for below in range(len(_MIDPOINTS)):
            code = v.select(y > _MIDPOINTS[below], below + 1, code)
        v.store(tile.codes, i, code)


@inlined
def _decode_sub_block(out: Array, to: int, blocks: Array, at: int, scale: Lanes) -> None:
    pairs = v.load(blocks, at)
    v.store(out, to, scale * v.look_up(_LEVELS, pairs & 15))
    v.store(out, to + LANES, scale * v.look_up(_LEVELS, pairs >> 4))


# IQ4_NL has blocks of 32.                                           value = d * LEVELS[q]
#
#   0        2                18
#   | d: f16 | q: 4 bits x 32 |


@kernel
def _encode_nl(values: Array, importance: Array, weighted: bool, out: Array) -> None:
    tile, positions = tiles.new_tile(32), v.lane_numbers() * 18
    for start in range(0, len(values), TILE):
        base = start // 32 * 18
        tiles.load(tile, values, importance, start, False)
        d = tiles.as_half(_fit_scale(tile, weighted))
        _fill_codes(tile, d)
        v.put_u16(out, base, positions, v.to_half(d))
        tiles.put_nibbles(out, base + 2, positions, tile)


@kernel
def _decode_nl(blocks: Array, out: Array) -> None:
    for block in range(len(out) // 32):
        d = tiles.half_at(blocks, block * 18)
        _decode_sub_block(out, block * 32, blocks, block * 18 + 2, d)


_NL_DELTAS = scale_deltas(10, 2 * layout.F16_PERCENT)
_NL_LAYOUT = BitLayout(nibbles_at(2), _LEVELS, layout.half_factor(0), _NL_DELTAS)
IQ4_NL = Kernels(_encode_nl, _decode_nl, _NL_LAYOUT)


# IQ4_XS has eight sub-blocks of 32, each with a 6-bit scale.       value = d * (s - 32) * LEVELS[q]
#
#   0        2                      4                     8                 136
#   | d: f16 | high 2 bits of s x 8 | low 4 bits of s x 8 | q: 4 bits x 256 |


@kernel
def _encode_xs(values: Array, importance: Array, weighted: bool, out: Array) -> None:
    tile, positions, sub = tiles.new_tile(32), (v.lane_numbers() >> 3) * 136, v.lane_numbers() & 7
    for start in range(0, len(values), TILE):
        base = start // 256 * 136
        tiles.load(tile, values, importance, start, False)
        d, multiple = tiles.quantize_scales(_fit_scale(tile, weighted), tile, 32.0)
        _fill_codes(tile, d * multiple)
        s = v.ints(multiple) + 32
        v.put_u32(out, base, positions, v.to_half(d) | (v.sum_of_8((s >> 4) << (2 * sub)) << 16))
        v.put_u32(out, base + 4, positions, v.sum_of_8((s & 15) << (4 * sub)))
        tiles.put_nibbles(out, base + 8, positions + 16 * sub, tile)


@kernel
def _decode_xs(blocks: Array, out: Array) -> None:
    for block in range(len(out) // 256):
        base = block * 136
        d = tiles.half_at(blocks, base)
        high, low = v.u16_at(blocks, base + 2), v.u32_at(blocks, base + 4)
        for sub in range(8):
            s = (((high >> (2 * sub)) & 3) << 4) | ((low >> (4 * sub)) & 15)
            to, at = block * 256 + sub * 32, base + 8 + 16 * sub
            _decode_sub_block(out, to, blocks, at, d * (s - 32))


_XS_SCALES = layout.joined(bits_at(4, 4 * np.arange(8), 4), bits_at(2, 2 * np.arange(8), 2))
_XS_SCALE = Factor(_XS_SCALES, np.arange(64) - 32, f16_at=0)
_XS_LAYOUT = BitLayout(nibbles_at(8, 256), _LEVELS, _XS_SCALE, scale_deltas(16))
IQ4_XS = Kernels(_encode_xs, _decode_xs, _XS_LAYOUT)
