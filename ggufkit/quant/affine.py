"""Fitting a scale and an offset to each sub-block, for Q2_K, Q4_K, Q5_K, Q4_1 and Q5_1.

A value decodes as `scale * q - offset`, for an integer q from 0 to `qmax`. tiles.py explains tiles
and the symbols.
"""

from collections.abc import Iterable, Sequence

import numpy as np

from ggufkit.kernels import Array
from ggufkit.quant import simd as v
from ggufkit.quant import tiles
from ggufkit.quant.simd import LANES, Lanes, inlined
from ggufkit.quant.tiles import Tile

# The changes to a sub-block's integer scale and offset that `fit_super_blocks` tries.
_DELTAS = np.array([(0, 0), (1, 0), (-1, 0), (0, 1), (0, -1), (1, 1), (-1, -1)], np.float32)
_DAMPING, _TINY = 1.0001, 1e-12  # keep a singular or all-zero 2 x 2 system solvable
_MIN_SPREAD = 1e-4  # times qq; below it, the q are too alike to fit a slope


def trials_of(qmax: int, spans: Iterable[float], shifts: Sequence[float]) -> Array:
    """List the starting points of the search for a scale and offset, as rows of (span, low). A
    sub-block's range is mapped to `span` quantization steps, with its minimum at level `low`. A
    shift of 0 centres the range on the levels."""
    return np.array([(s, (qmax - s) / 2 + at) for s in spans for at in shifts], np.float32)


@inlined
def level(x: Lanes, offset: Lanes, inverse: Lanes, qmax: float) -> Lanes:
    """Return the q that decodes closest to x. `inverse` is 1 / scale."""
    return v.rounded(v.clamp(x * inverse + offset * inverse, 0.0, qmax))


@inlined
def fill_codes(tile: Tile, qmax: float, scale: Lanes, offset: Lanes) -> None:
    inverse = tiles.reciprocal(scale)
    for i in range(0, tile.size * LANES, LANES):
        v.store(tile.codes, i, v.ints(level(v.load(tile.values, i), offset, inverse, qmax)))


@inlined
def _sums(tile: Tile, qmax: float, scale: Lanes, offset: Lanes) -> tuple[Lanes, Lanes, Lanes]:
    """Round the tile with this scale and offset, and return the weighted sums of q, q*q and x*q."""
    inverse = tiles.reciprocal(scale)
    q_sum = qq = xq = v.floats(0.0)
    for i in range(0, tile.size * LANES, LANES):
        x = v.load(tile.values, i)
        q = level(x, offset, inverse, qmax)
        weighted = v.load(tile.weights, i) * q
        q_sum += weighted
        qq += weighted * q
        xq += weighted * x
    return q_sum, qq, xq


@inlined
def _fit(tile: Tile, qmax: float, trials: Array, refits: int) -> tuple[Lanes, Lanes]:
    """Return each sub-block's best scale and offset, neither of them negative. From each starting
    point in `trials`, round the values and fit both by least squares. Then repeat that `refits`
    times from the best fit so far."""
    low, high = tiles.value_range(tile)
    w_sum = x_sum = v.floats(0.0)
    for i in range(0, tile.size * LANES, LANES):
        w_sum += v.load(tile.weights, i)
        x_sum += v.load(tile.weights, i) * v.load(tile.values, i)
    mean, inverse_w = x_sum / w_sum, 1.0 / w_sum
    best_gain, best_scale, best_offset = v.floats(-1.0), v.floats(0.0), v.floats(0.0)
    for trial in range(len(trials) + refits):
        scale, offset = best_scale, best_offset
        if trial < len(trials):
            scale = (high - low) * (1.0 / trials[trial, 0])
            offset = scale * trials[trial, 1] - low
        q_sum, qq, xq = _sums(tile, qmax, scale, offset)
        spread = qq - q_sum * q_sum * inverse_w
        scale = v.select(spread > _MIN_SPREAD * qq, (xq - q_sum * mean) / spread, scale)
        offset = scale * q_sum * inverse_w - mean
        scale = v.maximum(v.select(offset < 0.0, tiles.ratio(xq, qq), scale), 0.0)
        offset = v.maximum(offset, 0.0)
        gain = scale * xq - offset * x_sum
        better = gain > best_gain
        best_gain = v.select(better, gain, best_gain)
        best_scale = v.select(better, scale, best_scale)
        best_offset = v.select(better, offset, best_offset)
    return best_scale, best_offset


@inlined
def fit_small_blocks(tile: Tile, qmax: float, trials: Array, refits: int) -> tuple[Lanes, Lanes]:
    """Quantize Q4_1 or Q5_1 blocks into `tile.codes`, and return d and m of `value = d * q + m`.
    `_fit` allows no positive m, so an all-positive block is first shifted down to start at 0."""
    floor = v.load(tile.values, 0)
    for i in range(LANES, tile.size * LANES, LANES):
        floor = v.minimum(v.load(tile.values, i), floor)
    floor = v.maximum(floor, 0.0)
    if v.total(floor) > 0:
        for i in range(0, tile.size * LANES, LANES):
            v.store(tile.values, i, v.load(tile.values, i) - floor)
    scale, offset = _fit(tile, qmax, trials, refits)
    d, m = tiles.as_half(scale), tiles.as_half(floor - offset)
    fill_codes(tile, qmax, d, floor - m)
    return d, m


@inlined
def _refit(
    tile: Tile, qmax: float, d: Lanes, dmin: Lanes, s: Lanes, m: Lanes
) -> tuple[Lanes, Lanes]:
    """Refit a block's d and dmin by least squares, keeping s, m and q. If one column's weight
    dominates all others, this step is what makes that column exact."""
    scale, offset = d * s, dmin * m
    inverse = tiles.reciprocal(scale)
    w_sum = q_sum = qq = r_sum = qr = v.floats(0.0)
    for i in range(0, tile.size * LANES, LANES):
        x, w = v.load(tile.values, i), v.load(tile.weights, i)
        q = level(x, offset, inverse, qmax)
        r = x + offset - scale * q  # the residual
        w_sum, q_sum, qq = w_sum + w, q_sum + w * q, qq + w * q * q
        r_sum, qr = r_sum + w * r, qr + w * q * r
    ss = _DAMPING * tiles.block_sum(s * s * qq, tile) + _TINY
    mm = _DAMPING * tiles.block_sum(m * m * w_sum, tile) + _TINY
    sm = tiles.block_sum(s * m * q_sum, tile)
    sr, mr = tiles.block_sum(s * qr, tile), tiles.block_sum(m * r_sum, tile)
    inverse_det = 1.0 / (ss * mm - sm * sm)
    d += (sr * mm - mr * sm) * inverse_det
    dmin += (sr * sm - mr * ss) * inverse_det
    return tiles.as_half(d), tiles.as_half(dmin)


@inlined
def fit_super_blocks(
    tile: Tile, qmax: float, smax: float, trials: Array
) -> tuple[Lanes, Lanes, Lanes, Lanes]:
    """Fit K-quant blocks of 256 values, and return d, dmin, s and m of `value = d * s * q - dmin *
    m`. Each sub-block has integers s and m from 0 to `smax`. Rounding those two separately is not
    always best, so adjacent pairs are tried too."""
    scale, offset = _fit(tile, qmax, trials, 1)
    d = tiles.half_at_least(tiles.block_max(scale, tile) / smax)
    dmin = tiles.half_at_least(tiles.block_max(offset, tile) / smax)
    s, m = v.rounded(tiles.ratio(scale, d)), v.rounded(tiles.ratio(offset, dmin))
    min_error, best_s, best_m = v.floats(np.inf), s, m
    for delta in range(len(_DELTAS)):
        new_s = v.clamp(s + _DELTAS[delta, 0], 0.0, smax)
        new_m = v.clamp(m + _DELTAS[delta, 1], 0.0, smax)
        scale, offset, error = d * new_s, dmin * new_m, v.floats(0.0)
        inverse = tiles.reciprocal(scale)
        for i in range(0, tile.size * LANES, LANES):
            x = v.load(tile.values, i)
            residual = x + offset - scale * level(x, offset, inverse, qmax)
            error += v.load(tile.weights, i) * residual * residual
        better = error < min_error
        min_error = v.select(better, error, min_error)
        best_s, best_m = v.select(better, new_s, best_s), v.select(better, new_m, best_m)
    d, dmin = _refit(tile, qmax, d, dmin, best_s, best_m)
    return d, dmin, best_s, best_m
