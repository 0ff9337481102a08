"""The steps that all block encoders share: loading values, fitting scales and packing codes.

A sub-block is a run of 16 or 32 values that share a scale. An encoder works on a tile of 16
sub-blocks, one to each SIMD lane, so a search that reads like one sub-block's runs on 16 at once:

    tile.values[i * 16 + lane] is value i of sub-block `lane`

Throughout, x is a value, w its weight in the error, and q the level that it is rounded to. `xq` and
`qq` are the sums of w * x * q and w * q * q over a sub-block.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from ggufkit.kernels import Array
from ggufkit.quant import simd as v
from ggufkit.quant.simd import LANES, Lanes, step

SUB_BLOCK = 32  # the larger of the two sizes
TILE = LANES * SUB_BLOCK
MIN_HALF, MAX_HALF = 2.0**-24, 65504.0
_MAX_VALUE = 1e9  # beyond every block type's range, and small enough to square
_NEGLIGIBLE = 1e-15  # below the smallest f16 scale by far


class Tile(NamedTuple):
    """An encoder's scratch memory. Each array is [value, lane]."""

    size: int  # of a sub-block
    values: Array
    weights: Array
    importance: Array  # of the columns, where that is not the weight itself
    codes: Array


@partial(step, allocates=True)
def new_tile(size: int) -> Tile:
    values, weights = np.empty(TILE, np.float32), np.empty(TILE, np.float32)
    return Tile(size, values, weights, np.empty(TILE, np.float32), np.empty(TILE, np.int32))


@step
def load_values(tile: Tile, values: Array, start: int) -> None:
    """Fill a tile from `start` on. NaN and Inf become finite, to keep table look-ups safe."""
    for column in range(0, tile.size, LANES):
        v.transpose(tile.values, column * LANES, values, start + column, tile.size)
    for i in range(0, tile.size * LANES, LANES):
        v.store(tile.values, i, v.clamp(v.load(tile.values, i), -_MAX_VALUE, _MAX_VALUE))


@step
def load(tile: Tile, values: Array, importance: Array, start: int, favour_large: bool) -> None:
    """Fill a tile's values and weights. `importance` repeats along the values."""
    load_values(tile, values, start)
    if start == 0 or len(importance) != tile.size * LANES:  # or else it is as for the last tile
        target = tile.importance if favour_large else tile.weights
        for column in range(0, tile.size, LANES):
            at = start % len(importance) + column
            v.transpose(target, column * LANES, importance, at, tile.size)
    if favour_large:
        _favour_large(tile)


@step
def _favour_large(tile: Tile) -> None:
    """Weigh each value by its column's importance, and more if it is large for its block.

    Large values also matter to inputs that the calibration seldom had. Without this, Granite at
    IQ3_XXS fails to form its attention sink on one first token in seven.
    """
    squares = v.floats(0.0)
    for i in range(0, tile.size * LANES, LANES):
        squares += v.load(tile.values, i) * v.load(tile.values, i)
    inverse = ratio(v.floats(256 / 2), block_sum(squares, tile))  # of twice the mean square
    for i in range(0, tile.size * LANES, LANES):
        x = v.load(tile.values, i)
        v.store(tile.weights, i, v.load(tile.importance, i) * v.square_root(1.0 + x * x * inverse))


# ---- Fitting scales ----


@step
def ratio(top: Lanes, bottom: Lanes) -> Lanes:
    """Divide, giving 0 where the divisor is as good as 0."""
    return v.select(v.absolute(bottom) > _NEGLIGIBLE, top / bottom, 0.0)


@step
def reciprocal(x: Lanes) -> Lanes:
    return ratio(v.floats(1.0), x)


@step
def as_half(scale: Lanes) -> Lanes:
    """Round to the nearest value that an f16 holds."""
    return v.from_half(v.to_half(v.clamp(scale, -MAX_HALF, MAX_HALF)))


@step
def half_at_least(scale: Lanes) -> Lanes:
    """Round to an f16, but away from zero among the subnormals. Those are so coarse that rounding
    a scale down would clip the largest values."""
    nudge = v.select(scale < 0.0, -0.49 * MIN_HALF, 0.49 * MIN_HALF)
    return as_half(v.select(v.absolute(scale) < 1024 * MIN_HALF, scale + nudge, scale))


@step
def block_sum(x: Lanes, tile: Tile) -> Lanes:
    """Give each lane the sum over the sub-blocks of its block of 256 values."""
    return v.sum_of_8(x if tile.size == SUB_BLOCK else x + v.swap_8(x))


@step
def block_max(x: Lanes, tile: Tile) -> Lanes:
    return v.max_of_8(x if tile.size == SUB_BLOCK else v.maximum(x, v.swap_8(x)))


@step
def span(tile: Tile) -> tuple[Lanes, Lanes]:
    """Return the least and greatest value of each sub-block, with 0 counted among them."""
    low = high = v.floats(0.0)
    for i in range(0, tile.size * LANES, LANES):
        x = v.load(tile.values, i)
        low, high = v.minimum(x, low), v.maximum(x, high)
    return low, high


@step
def larger_magnitude(x: Lanes, y: Lanes) -> Lanes:
    """Return the value that is further from 0. A tie goes to the positive one."""
    high, low = v.maximum(x, y), v.minimum(x, y)
    return v.select(high + low < 0.0, low, high)


@step
def extreme(tile: Tile) -> Lanes:
    """Return each sub-block's value of largest magnitude, with its sign."""
    low, high = span(tile)
    return larger_magnitude(low, high)


@step
def keep_better(best: tuple[Lanes, Lanes], xq: Lanes, qq: Lanes) -> tuple[Lanes, Lanes]:
    """Update `best`, a gain and a scale, with one more trial's sums. The least-squares scale of a
    trial is xq / qq, and its gain is xq^2 / qq: that much is taken off the squared error."""
    scale = ratio(xq, qq)
    better = scale * xq > best[0]
    return v.select(better, scale * xq, best[0]), v.select(better, scale, best[1])


@step
def signed_level(x: Lanes, reach: float) -> Lanes:
    """Round to the nearest integer from -reach to reach - 1."""
    return v.rounded(v.clamp(x, -reach, reach - 1))


@step
def level_sums(tile: Tile, inverse: Lanes, low: float, high: float) -> tuple[Lanes, Lanes]:
    """Return xq and qq for values that are multiplied by `inverse`, and rounded to integers."""
    xq, qq = v.floats(0.0), v.floats(0.0)
    for i in range(0, tile.size * LANES, LANES):
        x = v.load(tile.values, i)
        q = v.rounded(v.clamp(x * inverse, low, high))
        weighted = v.load(tile.weights, i) * q
        xq += weighted * x
        qq += weighted * q
    return xq, qq


@step
def fit_scale(tile: Tile, reach: float, trials: Array) -> Lanes:
    """Find the best scale for the levels from -reach to reach - 1. Each trial says at which level,
    before rounding, a sub-block's extreme value falls."""
    unit, best = reciprocal(extreme(tile)), (v.floats(0.0), v.floats(0.0))
    for trial in trials:
        xq, qq = level_sums(tile, unit * trial, -reach, reach - 1)
        best = keep_better(best, xq, qq)
    return best[1]


@step
def quantize_scales(scale: Lanes, tile: Tile, reach: float) -> tuple[Lanes, Lanes]:
    """Write the sub-blocks' scales as d * s, where a block of 256 shares the f16 d, and each s is
    an integer from -reach to reach - 1."""
    largest = larger_magnitude(block_max(scale, tile), 0.0 - block_max(0.0 - scale, tile))
    d = half_at_least(largest / -reach)
    return d, signed_level(ratio(scale, d), reach)


@step
def fit_d(multiple: Lanes, xq: Lanes, qq: Lanes, tile: Tile) -> Lanes:
    """Fit the f16 d of a block by least squares, given its sub-blocks' scales `d * multiple`."""
    top, bottom = block_sum(multiple * xq, tile), block_sum(multiple * multiple * qq, tile)
    return as_half(ratio(top, bottom))


# ---- Packing and unpacking ----


@step
def four_codes(tile: Tile, first: int, mask: int) -> Lanes:
    """Pack four consecutive codes of each sub-block into 32 bits, a byte for each."""
    packed = v.ints(0)
    for i in range(4):
        packed |= (v.load(tile.codes, (first + i) * LANES) & mask) << 8 * i
    return packed


@step
def put_nibbles(out: Array, base: int, places: Lanes, tile: Tile) -> None:
    """Write 16 bytes for each sub-block. Byte j has the low 4 bits of codes j and j + 16."""
    for j in range(0, 16, 4):
        pairs = four_codes(tile, j, 15) | four_codes(tile, j + 16, 15) << 4
        v.put_u32(out, base + j, places, pairs)


@step
def half_at(blocks: Array, at: int) -> Lanes:
    """Read one f16 into every lane."""
    return v.from_half(v.u16_at(blocks, at))
