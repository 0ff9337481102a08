"""The search that Q2_K, Q4_K, Q5_K, Q4_1 and Q5_1 share: `value = scale * q - offset`, for a
whole q from 0 to `top`, in sub-blocks of `size` values."""

from collections.abc import Iterable

import numpy as np

from ggufkit.kernels import Array
from ggufkit.quant import simd as v
from ggufkit.quant import tiles
from ggufkit.quant.simd import LANES, Lanes, step
from ggufkit.quant.tiles import SUB_BLOCK

_NUDGES = np.array([(0, 0), (1, 0), (-1, 0), (0, 1), (0, -1), (1, 1), (-1, -1)], np.float32)
_DAMPING, _TINY = 1.0001, 1e-12  # keep two equations solvable when they say the same, or nothing


def trials_of(top: int, spans: Iterable[float], shifts: tuple[float, ...]) -> Array:
    """A trial: how many steps a sub-block's range spans, and the level at which its least value
    falls. A shift of 0 centres the range on the levels."""
    return np.array([(s, (top - s) / 2 + at) for s in spans for at in shifts], np.float32)


@step
def code(x: Lanes, offset: Lanes, inverse: Lanes, top: float) -> Lanes:
    return v.rounded(v.clamp(x * inverse + offset * inverse, 0.0, top))


@step
def fill_codes(
    codes: Array, tile: Array, size: int, top: float, scale: Lanes, offset: Lanes
) -> None:
    inverse = tiles.ratio(v.floats(1.0), scale)
    for i in range(0, size * LANES, LANES):
        v.store(codes, i, v.ints(code(v.load(tile, i), offset, inverse, top)))


@step
def _sums(
    tile: Array, weights: Array, size: int, top: float, scale: Lanes, offset: Lanes
) -> tuple[Lanes, Lanes, Lanes]:
    """The weighted sums of q, q * q and x * q."""
    inverse = tiles.ratio(v.floats(1.0), scale)
    q_sum, qq, xq = v.floats(0.0), v.floats(0.0), v.floats(0.0)
    for i in range(0, size * LANES, LANES):
        x = v.load(tile, i)
        q = code(x, offset, inverse, top)
        weighted = v.load(weights, i) * q
        q_sum += weighted
        qq += weighted * q
        xq += weighted * x
    return q_sum, qq, xq


@step
def fit(
    tile: Array, weights: Array, size: int, top: float, trials: Array, refits: int
) -> tuple[Lanes, Lanes]:
    """The least-squares scale and offset of the best trial. An offset is never negative. Each of
    `refits` is one more trial, which starts from the best fit so far."""
    low, high = tiles.span(tile, size)
    w_sum, x_sum = v.floats(0.0), v.floats(0.0)
    for i in range(0, size * LANES, LANES):
        w_sum += v.load(weights, i)
        x_sum += v.load(weights, i) * v.load(tile, i)
    mean, share = x_sum / w_sum, 1.0 / w_sum
    best_gain, best_scale, best_offset = v.floats(-1.0), v.floats(0.0), v.floats(0.0)
    for trial in range(len(trials) + refits):
        scale, offset = best_scale, best_offset
        if trial < len(trials):
            scale = (high - low) * (1.0 / trials[trial, 0])
            offset = scale * trials[trial, 1] - low
        q_sum, qq, xq = _sums(tile, weights, size, top, scale, offset)
        spread = qq - q_sum * q_sum * share
        scale = v.select(spread > 1e-4 * qq, (xq - q_sum * mean) / spread, scale)
        offset = scale * q_sum * share - mean
        scale = v.maximum(v.select(offset < 0.0, tiles.ratio(xq, qq), scale), 0.0)
        offset = v.maximum(offset, 0.0)
        gain = scale * xq - offset * x_sum
        better = gain > best_gain
        best_gain = v.select(better, gain, best_gain)
        best_scale = v.select(better, scale, best_scale)
        best_offset = v.select(better, offset, best_offset)
    return best_scale, best_offset


@step
def fit_alone(
    codes: Array, tile: Array, weights: Array, top: float, trials: Array, refits: int
) -> tuple[Lanes, Lanes]:
    """For blocks of one sub-block, which store d and m of `value = d * q + m` as f16. That m may
    be positive, so a block with no negative value is searched as if it began at 0."""
    floor = v.load(tile, 0)
    for i in range(LANES, SUB_BLOCK * LANES, LANES):
        floor = v.minimum(v.load(tile, i), floor)
    floor = v.maximum(floor, 0.0)
    if v.total(floor) > 0:
        for i in range(0, SUB_BLOCK * LANES, LANES):
            v.store(tile, i, v.load(tile, i) - floor)
    scale, offset = fit(tile, weights, SUB_BLOCK, top, trials, refits)
    d, m = tiles.as_half(scale), tiles.as_half(floor - offset)
    fill_codes(codes, tile, SUB_BLOCK, top, d, floor - m)
    return d, m


@step
def _refit(
    tile: Array, weights: Array, size: int, top: float, d: Lanes, dmin: Lanes, s: Lanes, m: Lanes
) -> tuple[Lanes, Lanes]:
    """d and dmin by least squares over the block. Where one column outweighs all others, this is
    what makes it exact."""
    scale, offset = d * s, dmin * m
    inverse = tiles.ratio(v.floats(1.0), scale)
    w_sum = q_sum = qq = miss_sum = q_miss = v.floats(0.0)
    for i in range(0, size * LANES, LANES):
        x, w = v.load(tile, i), v.load(weights, i)
        q = code(x, offset, inverse, top)
        miss = x + offset - scale * q
        w_sum, q_sum, qq = w_sum + w, q_sum + w * q, qq + w * q * q
        miss_sum, q_miss = miss_sum + w * miss, q_miss + w * q * miss
    ss = _DAMPING * tiles.block_sum(s * s * qq, size) + _TINY
    mm = _DAMPING * tiles.block_sum(m * m * w_sum, size) + _TINY
    sm = tiles.block_sum(s * m * q_sum, size)
    s_miss, m_miss = tiles.block_sum(s * q_miss, size), tiles.block_sum(m * miss_sum, size)
    share = 1.0 / (ss * mm - sm * sm)
    d += (s_miss * mm - m_miss * sm) * share
    dmin += (s_miss * sm - m_miss * ss) * share
    return tiles.as_half(d), tiles.as_half(dmin)


@step
def fit_nested(
    tile: Array, weights: Array, size: int, top: float, most: float, trials: Array
) -> tuple[Lanes, Lanes, Lanes, Lanes]:
    """For blocks of 256: d, dmin, s and m of `value = d * s * q - dmin * m`, where s and m are
    whole and at most `most`. Rounding them apart is not always best, so neighbours are tried."""
    scale, offset = fit(tile, weights, size, top, trials, 1)
    d = tiles.half_at_least(tiles.block_max(scale, size) / most)
    dmin = tiles.half_at_least(tiles.block_max(offset, size) / most)
    s, m = v.rounded(tiles.ratio(scale, d)), v.rounded(tiles.ratio(offset, dmin))
    least, best_s, best_m = v.floats(np.inf), s, m
    for nudge in range(len(_NUDGES)):
        new_s = v.clamp(s + _NUDGES[nudge, 0], 0.0, most)
        new_m = v.clamp(m + _NUDGES[nudge, 1], 0.0, most)
        scale, offset, error = d * new_s, dmin * new_m, v.floats(0.0)
        inverse = tiles.ratio(v.floats(1.0), scale)
        for i in range(0, size * LANES, LANES):
            x = v.load(tile, i)
            miss = x + offset - scale * code(x, offset, inverse, top)
            error += v.load(weights, i) * miss * miss
        better = error < least
        least = v.select(better, error, least)
        best_s, best_m = v.select(better, new_s, best_s), v.select(better, new_m, best_m)
    d, dmin = _refit(tile, weights, size, top, d, dmin, best_s, best_m)
    return d, dmin, best_s, best_m
