"""Fitting a scale and an offset, for Q2_K, Q4_K, Q5_K, Q4_1 and Q5_1.

In each sub-block, `value = scale * q - offset` for an integer q from 0 to `top`.
"""

from collections.abc import Iterable, Sequence

import numpy as np

from ggufkit.kernels import Array
from ggufkit.quant import simd as v
from ggufkit.quant import tiles
from ggufkit.quant.simd import LANES, Lanes, step
from ggufkit.quant.tiles import Tile

# The changes to a sub-block's rounded scale and offset that are tried.
_NUDGES = np.array([(0, 0), (1, 0), (-1, 0), (0, 1), (0, -1), (1, 1), (-1, -1)], np.float32)
_DAMPING, _TINY = 1.0001, 1e-12  # keep two equations solvable when they say the same, or nothing
_LEAST_SPREAD = 1e-4  # of qq: with less, the levels are all alike and give no slope


def trials_of(top: int, spans: Iterable[float], shifts: Sequence[float]) -> Array:
    """List the starting points of a search. Each says how many steps a sub-block's range spans,
    and at which level its least value falls. A shift of 0 centres the range on the levels."""
    return np.array([(s, (top - s) / 2 + at) for s in spans for at in shifts], np.float32)


@step
def level(x: Lanes, offset: Lanes, inverse: Lanes, top: float) -> Lanes:
    """Return the nearest q, given the reciprocal of the scale."""
    return v.rounded(v.clamp(x * inverse + offset * inverse, 0.0, top))


@step
def fill_codes(tile: Tile, top: float, scale: Lanes, offset: Lanes) -> None:
    inverse = tiles.reciprocal(scale)
    for i in range(0, tile.size * LANES, LANES):
        v.store(tile.codes, i, v.ints(level(v.load(tile.values, i), offset, inverse, top)))


@step
def _sums(tile: Tile, top: float, scale: Lanes, offset: Lanes) -> tuple[Lanes, Lanes, Lanes]:
    """Return the weighted sums of q, q * q and x * q."""
    inverse = tiles.reciprocal(scale)
    q_sum = qq = xq = v.floats(0.0)
    for i in range(0, tile.size * LANES, LANES):
        x = v.load(tile.values, i)
        q = level(x, offset, inverse, top)
        weighted = v.load(tile.weights, i) * q
        q_sum += weighted
        qq += weighted * q
        xq += weighted * x
    return q_sum, qq, xq


@step
def _fit(tile: Tile, top: float, trials: Array, refits: int) -> tuple[Lanes, Lanes]:
    """Return the least-squares scale and offset of the best trial. An offset is never negative.
    Each of `refits` is one more trial, which starts from the best fit so far."""
    low, high = tiles.span(tile)
    w_sum = x_sum = v.floats(0.0)
    for i in range(0, tile.size * LANES, LANES):
        w_sum += v.load(tile.weights, i)
        x_sum += v.load(tile.weights, i) * v.load(tile.values, i)
    mean, share = x_sum / w_sum, 1.0 / w_sum
    best_gain, best_scale, best_offset = v.floats(-1.0), v.floats(0.0), v.floats(0.0)
    for trial in range(len(trials) + refits):
        scale, offset = best_scale, best_offset
        if trial < len(trials):
            scale = (high - low) * (1.0 / trials[trial, 0])
            offset = scale * trials[trial, 1] - low
        q_sum, qq, xq = _sums(tile, top, scale, offset)
        spread = qq - q_sum * q_sum * share
        scale = v.select(spread > _LEAST_SPREAD * qq, (xq - q_sum * mean) / spread, scale)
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
def fit_small_blocks(tile: Tile, top: float, trials: Array, refits: int) -> tuple[Lanes, Lanes]:
    """Fill in the codes of blocks of 32, and return the f16 d and m of `value = d * q + m`. That m
    may be positive, so a block with no negative value is searched as if it began at 0."""
    floor = v.floats(np.inf)
    for i in range(0, tile.size * LANES, LANES):
        floor = v.minimum(v.load(tile.values, i), floor)
    floor = v.maximum(floor, 0.0)
    if v.total(floor) > 0:
        for i in range(0, tile.size * LANES, LANES):
            v.store(tile.values, i, v.load(tile.values, i) - floor)
    scale, offset = _fit(tile, top, trials, refits)
    d, m = tiles.as_half(scale), tiles.as_half(floor - offset)
    fill_codes(tile, top, d, floor - m)
    return d, m


@step
def _refit(
    tile: Tile, top: float, d: Lanes, dmin: Lanes, s: Lanes, m: Lanes
) -> tuple[Lanes, Lanes]:
    """Fit d and dmin again by least squares over the whole block. Where one column outweighs all
    others, this is what makes it exact."""
    scale, offset = d * s, dmin * m
    inverse = tiles.reciprocal(scale)
    w_sum = q_sum = qq = miss_sum = q_miss = v.floats(0.0)
    for i in range(0, tile.size * LANES, LANES):
        x, w = v.load(tile.values, i), v.load(tile.weights, i)
        q = level(x, offset, inverse, top)
        miss = x + offset - scale * q
        w_sum, q_sum, qq = w_sum + w, q_sum + w * q, qq + w * q * q
        miss_sum, q_miss = miss_sum + w * miss, q_miss + w * q * miss
    ss = _DAMPING * tiles.block_sum(s * s * qq, tile) + _TINY
    mm = _DAMPING * tiles.block_sum(m * m * w_sum, tile) + _TINY
    sm = tiles.block_sum(s * m * q_sum, tile)
    s_miss, m_miss = tiles.block_sum(s * q_miss, tile), tiles.block_sum(m * miss_sum, tile)
    share = 1.0 / (ss * mm - sm * sm)
    d += (s_miss * mm - m_miss * sm) * share
    dmin += (s_miss * sm - m_miss * ss) * share
    return tiles.as_half(d), tiles.as_half(dmin)


@step
def fit_super_blocks(
    tile: Tile, top: float, most: float, trials: Array
) -> tuple[Lanes, Lanes, Lanes, Lanes]:
    """Return d, dmin, s and m of `value = d * s * q - dmin * m` for blocks of 256. Each sub-block
    has its own integers s and m, up to `most`. Rounding them apart is not always best, so their
    neighbours are tried."""
    scale, offset = _fit(tile, top, trials, 1)
    d = tiles.half_at_least(tiles.block_max(scale, tile) / most)
    dmin = tiles.half_at_least(tiles.block_max(offset, tile) / most)
    s, m = v.rounded(tiles.ratio(scale, d)), v.rounded(tiles.ratio(offset, dmin))
    least, best_s, best_m = v.floats(np.inf), s, m
    for nudge in range(len(_NUDGES)):
        new_s = v.clamp(s + _NUDGES[nudge, 0], 0.0, most)
        new_m = v.clamp(m + _NUDGES[nudge, 1], 0.0, most)
        scale, offset, error = d * new_s, dmin * new_m, v.floats(0.0)
        inverse = tiles.reciprocal(scale)
        for i in range(0, tile.size * LANES, LANES):
            x = v.load(tile.values, i)
            miss = x + offset - scale * level(x, offset, inverse, top)
            error += v.load(tile.weights, i) * miss * miss
        better = error < least
        least = v.select(better, error, least)
        best_s, best_m = v.select(better, new_s, best_s), v.select(better, new_m, best_m)
    d, dmin = _refit(tile, top, d, dmin, best_s, best_m)
    return d, dmin, best_s, best_m
