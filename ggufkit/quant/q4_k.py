"""Q4_K: 256 values in 144 bytes: eight sub-blocks, each with a 6-bit scale s and offset m.

| d: f16 | dmin: f16 | s and m: 12 bytes | q: 4 bits x 256 |       value = d * s * q - dmin * m

Bytes 0-3 hold s[0:4] and, in their top bits, the high 2 bits of s[4:8]. Bytes 4-7 do the same for
m. Bytes 8-11 hold the low 4 bits of s[4:8] and, above them, those of m[4:8]. Two sub-blocks share
32 bytes of q, the first in the low halves.
"""

import numpy as np

from ggufkit.kernels import Array, kernel
from ggufkit.quant import simd as v
from ggufkit.quant import tiles
from ggufkit.quant.halves import to_half
from ggufkit.quant.simd import LANES, Lanes, step
from ggufkit.quant.tiles import SUB_BLOCK, TILE

BYTES = 144
# A trial: how many steps a sub-block's range spans, and the level at which its least value falls.
_TRIALS = np.array(
    [(s, (15 - s) / 2 + at) for s in (14.5, 15, 15.5, 16) for at in (-0.25, 0, 0.25)], np.float32
)
_WEIGHTED_TRIALS = np.array(
    [(s, (15 - s) / 2 + at) for s in np.linspace(14, 16.4, 7) for at in (-0.3, 0, 0.3)], np.float32
)
_NUDGES = np.array([(0, 0), (1, 0), (-1, 0), (0, 1), (0, -1), (1, 1), (-1, -1)], np.float32)


@step
def _code(x: Lanes, offset: Lanes, inverse: Lanes) -> Lanes:
    return v.rounded(v.clamp((x + offset) * inverse, 0.0, 15.0))


@step
def _sums(tile: Array, weights: Array, scale: Lanes, offset: Lanes) -> tuple[Lanes, Lanes, Lanes]:
    """The weighted sums of q, q * q and x * q."""
    inverse = tiles.ratio(v.floats(1.0), scale)
    q_sum, qq, xq = v.floats(0.0), v.floats(0.0), v.floats(0.0)
    for i in range(0, TILE, LANES):
        x = v.load(tile, i)
        q = _code(x, offset, inverse)
        weighted = v.load(weights, i) * q
        q_sum += weighted
        qq += weighted * q
        xq += weighted * x
    return q_sum, qq, xq


@step
def _fit(tile: Array, weights: Array, trials: Array) -> tuple[Lanes, Lanes]:
    """The least-squares scale and offset of the best trial. An offset is never negative."""
    low, high = tiles.span(tile, SUB_BLOCK)
    w_sum, x_sum = v.floats(0.0), v.floats(0.0)
    for i in range(0, TILE, LANES):
        w_sum += v.load(weights, i)
        x_sum += v.load(weights, i) * v.load(tile, i)
    mean = x_sum / w_sum
    best_gain, best_scale, best_offset = v.floats(-1.0), v.floats(0.0), v.floats(0.0)
    for trial in range(len(trials) + 1):
        scale, offset = best_scale, best_offset  # the last trial starts from the best fit
        if trial < len(trials):
            scale = (high - low) / trials[trial, 0]
            offset = scale * trials[trial, 1] - low
        q_sum, qq, xq = _sums(tile, weights, scale, offset)
        spread = qq - q_sum * q_sum / w_sum
        scale = v.select(spread > 1e-4 * qq, (xq - q_sum * mean) / spread, scale)
        offset = scale * q_sum / w_sum - mean
        scale = v.maximum(v.select(offset < 0.0, tiles.ratio(xq, qq), scale), 0.0)
        offset = v.maximum(offset, 0.0)
        gain = scale * xq - offset * x_sum
        better = gain > best_gain
        best_gain = v.select(better, gain, best_gain)
        best_scale = v.select(better, scale, best_scale)
        best_offset = v.select(better, offset, best_offset)
    return best_scale, best_offset


@step
def _best_multiples(
    tile: Array, weights: Array, s: Lanes, m: Lanes, d: Lanes, dmin: Lanes
) -> tuple[Lanes, Lanes]:
    """Rounding s and m apart is not always best, so try their neighbours."""
    least, best_s, best_m = v.floats(np.inf), s, m
    for nudge in range(len(_NUDGES)):
        new_s = v.clamp(s + _NUDGES[nudge, 0], 0.0, 63.0)
        new_m = v.clamp(m + _NUDGES[nudge, 1], 0.0, 63.0)
        scale, offset, error = d * new_s, dmin * new_m, v.floats(0.0)
        inverse = tiles.ratio(v.floats(1.0), scale)
        for i in range(0, TILE, LANES):
            x = v.load(tile, i)
            miss = x + offset - scale * _code(x, offset, inverse)
            error += v.load(weights, i) * miss * miss
        better = error < least
        least = v.select(better, error, least)
        best_s, best_m = v.select(better, new_s, best_s), v.select(better, new_m, best_m)
    return best_s, best_m


@step
def _put_multiples(out: Array, base: int, places: Lanes, s: Lanes, m: Lanes) -> None:
    early, byte = (v.lane_numbers() & 4) == 0, 8 * (v.lane_numbers() & 3)
    v.put_u32(out, base, places, v.sum_of_8(v.select(early, s, s >> 4 << 6) << byte))
    v.put_u32(out, base + 4, places, v.sum_of_8(v.select(early, m, m >> 4 << 6) << byte))
    v.put_u32(out, base + 8, places, v.sum_of_8(v.select(early, 0, s & 15 | (m & 15) << 4) << byte))


@kernel
def encode(values: Array, importance: Array, weighted: bool, out: Array) -> None:
    tile, weights, codes = tiles.new_tile(), tiles.new_tile(), np.empty(TILE, np.int32)
    places, sub = (v.lane_numbers() >> 3) * BYTES, v.lane_numbers() & 7
    for start in range(0, len(values), TILE):
        base = start // 256 * BYTES
        tiles.load_tile(tile, values, start, SUB_BLOCK)
        tiles.load_weights(weights, importance, start, SUB_BLOCK)
        scale, offset = _fit(tile, weights, _WEIGHTED_TRIALS if weighted else _TRIALS)
        d = tiles.half_at_least(v.max_of_8(scale) / 63.0)
        dmin = tiles.half_at_least(v.max_of_8(offset) / 63.0)
        s, m = v.rounded(tiles.ratio(scale, d)), v.rounded(tiles.ratio(offset, dmin))
        s, m = _best_multiples(tile, weights, s, m, d, dmin)
        inverse = tiles.ratio(v.floats(1.0), d * s)
        for i in range(0, TILE, LANES):
            v.store(codes, i, v.ints(_code(v.load(tile, i), dmin * m, inverse)))
        v.put_u32(out, base, places, to_half(d) | to_half(dmin) << 16)
        _put_multiples(out, base + 4, places, v.ints(s), v.ints(m))
        for i in range(0, SUB_BLOCK, 4):
            word = tiles.word_of(codes, i, 15) << 4 * (sub & 1)
            v.put_u32(out, base + 16 + i, places + 32 * (sub >> 1), word | v.swap_1(word))


@kernel
def decode(blocks: Array, out: Array) -> None:
    for block in range(len(blocks) // BYTES):
        base = block * BYTES
        d, dmin = tiles.half_at(blocks, base), tiles.half_at(blocks, base + 2)
        for sub in range(8):
            s, m = v.u8_at(blocks, base + 4 + sub % 4), v.u8_at(blocks, base + 8 + sub % 4)
            if sub < 4:
                s, m = s & 63, m & 63
            else:
                low = v.u8_at(blocks, base + 8 + sub)
                s, m = s >> 6 << 4 | low & 15, m >> 6 << 4 | low >> 4
            for i in (0, LANES):
                q = v.load(blocks, base + 16 + sub // 2 * 32 + i) >> 4 * (sub % 2) & 15
                v.store(out, block * 256 + sub * SUB_BLOCK + i, d * s * q - dmin * m)
