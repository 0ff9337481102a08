"""The steps that all block encoders share: loading values, fitting scales and packing codes.

A sub-block is a run of 16 or 32 values that share a scale. An encoder works on a tile: 16
sub-blocks, transposed so that each occupies one SIMD lane. Code that reads like the search for one
sub-block's scale therefore searches 16 at once:

    tile.values[i * 16 + lane] is value i of sub-block `lane`

As in ggml, x is a value, w its weight in the squared error, q the level that it is rounded to, and
d a block's f16 scale. `xq` and `qq` are the sums of w * x * q and w * q * q over a sub-block. A
code is the integer that a block stores for a level.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from ggufkit.kernels import Array
from ggufkit.quant import simd as v
from ggufkit.quant.simd import LANES, Lanes, inlined

SUB_BLOCK = 32  # values in the larger kind of sub-block
TILE = LANES * SUB_BLOCK  # values in the larger kind of tile
MIN_HALF, MAX_HALF = 2.0**-24, 65504.0  # the smallest and largest positive f16
_MAX_VALUE = 1e9  # beyond every block type's range, and small enough to square
_NEGLIGIBLE = 1e-15  # below the smallest f16 scale by far


class Tile(NamedTuple):
    """An encoder's buffers for 16 sub-blocks, one in each SIMD lane. Each array is flat, and laid
    out as [value, lane]."""

    size: int  # values in a sub-block: 16 or 32
    values: Array
    weights: Array
    importance: Array  # from the imatrix; used only if the weights are derived from it
    codes: Array


@partial(inlined, allocates=True)
def aligned(count: int, dtype: type) -> Array:
    """Allocate `count` 32-bit items, starting on a 64-byte cache line. numba aligns only to 32
    bytes, so every vector might otherwise straddle two lines, which slows Q4_1 by up to 15%."""
    memory: Array = np.empty(count + LANES, dtype)
    skip = -np.int64(memory.ctypes.data) % 64 // 4
    return memory[skip : skip + count]


@partial(inlined, allocates=True)
def new_tile(size: int) -> Tile:
    values, weights = aligned(TILE, np.float32), aligned(TILE, np.float32)
    return Tile(size, values, weights, aligned(TILE, np.float32), aligned(TILE, np.int32))


@inlined
def load_values(tile: Tile, values: Array, start: int) -> None:
    """Transpose 16 sub-blocks from `values[start:]` into the tile. NaN and Inf are made finite, so
    that table indices computed from them stay in bounds."""
    for column in range(0, tile.size, LANES):
        v.transpose(tile.values, column * LANES, values, start + column, tile.size)
    for i in range(0, tile.size * LANES, LANES):
        v.store(tile.values, i, v.clamp(v.load(tile.values, i), -_MAX_VALUE, _MAX_VALUE))


@inlined
def load(tile: Tile, values: Array, importance: Array, start: int, favour_large: bool) -> None:
    """Fill a tile's values and weights from `values[start:]`. `importance` is applied cyclically.
    It is used directly as the weights, unless `favour_large` is set: see `_favour_large`."""
    load_values(tile, values, start)
    if start == 0 or len(importance) != tile.size * LANES:  # If it is one tile long, load it once.
        target = tile.importance if favour_large else tile.weights
        for column in range(0, tile.size, LANES):
            at = start % len(importance) + column
            v.transpose(target, column * LANES, importance, at, tile.size)
    if favour_large:
        _favour_large(tile)


@inlined
def _favour_large(tile: Tile) -> None:
    """Set each weight to its column's importance, increased if the value is large for its block.

    Large values also matter for inputs that were rare in the calibration text. Without this,
    Granite at IQ3_XXS fails to form its attention sink on one first token in seven.
    """
    squares = v.floats(0.0)
    for i in range(0, tile.size * LANES, LANES):
        squares += v.load(tile.values, i) * v.load(tile.values, i)
    inverse = ratio(v.floats(256 / 2), block_sum(squares, tile))  # 1 / (2 * mean square)
    for i in range(0, tile.size * LANES, LANES):
        x = v.load(tile.values, i)
        v.store(tile.weights, i, v.load(tile.importance, i) * v.square_root(1.0 + x * x * inverse))


# ---- Fitting scales ----


@inlined
def ratio(dividend: Lanes, divisor: Lanes) -> Lanes:
    """Divide, but return 0 where the divisor is nearly 0."""
    return v.select(v.absolute(divisor) > _NEGLIGIBLE, dividend / divisor, 0.0)


@inlined
def reciprocal(x: Lanes) -> Lanes:
    return ratio(v.floats(1.0), x)


@inlined
def as_half(scale: Lanes) -> Lanes:
    """Round to the nearest finite f16 value, and return it as a float32."""
    return v.from_half(v.to_half(v.clamp(scale, -MAX_HALF, MAX_HALF)))


@inlined
def half_at_least(scale: Lanes) -> Lanes:
    """Round a scale to the nearest f16 value, except that subnormals are rounded away from zero.
    They are so coarse that rounding down would clip the block's largest values."""
    bias = v.select(scale < 0.0, -0.49 * MIN_HALF, 0.49 * MIN_HALF)
    return as_half(v.select(v.absolute(scale) < 1024 * MIN_HALF, scale + bias, scale))


@inlined
def block_sum(x: Lanes, tile: Tile) -> Lanes:
    """Sum the lanes that belong to one block of 256 values, and broadcast the sum to them."""
    return v.sum_of_8(x if tile.size == SUB_BLOCK else x + v.swap_8(x))


@inlined
def block_max(x: Lanes, tile: Tile) -> Lanes:
    return v.max_of_8(x if tile.size == SUB_BLOCK else v.maximum(x, v.swap_8(x)))


@inlined
def value_range(tile: Tile) -> tuple[Lanes, Lanes]:
    """Return the minimum and maximum of each sub-block, widened to include 0."""
    low = high = v.floats(0.0)
    for i in range(0, tile.size * LANES, LANES):
        x = v.load(tile.values, i)
        low, high = v.minimum(x, low), v.maximum(x, high)
    return low, high


@inlined
def larger_magnitude(x: Lanes, y: Lanes) -> Lanes:
    """Return the value that is further from 0. A tie goes to the positive one."""
    high, low = v.maximum(x, y), v.minimum(x, y)
    return v.select(high + low < 0.0, low, high)


@inlined
def signed_peak(tile: Tile) -> Lanes:
    """Return each sub-block's value of largest magnitude, with its sign."""
    low, high = value_range(tile)
    return larger_magnitude(low, high)


@inlined
def keep_better(best: tuple[Lanes, Lanes], xq: Lanes, qq: Lanes) -> tuple[Lanes, Lanes]:
    """Return the better of `best` and a new rounding with the sums xq and qq, as (gain, scale). The
    least-squares scale is xq / qq. Its gain, xq^2 / qq, is how much it lowers the squared error."""
    scale = ratio(xq, qq)
    better = scale * xq > best[0]
    return v.select(better, scale * xq, best[0]), v.select(better, scale, best[1])


@inlined
def signed_level(x: Lanes, nmax: float) -> Lanes:
    """Round to the nearest integer from -nmax to nmax - 1."""
    return v.rounded(v.clamp(x, -nmax, nmax - 1))


@inlined
def level_sums(tile: Tile, inverse: Lanes, low: float, high: float) -> tuple[Lanes, Lanes]:
    """Return the sums xq and qq, where q is `x * inverse` rounded and clamped to [low, high]."""
    xq, qq = v.floats(0.0), v.floats(0.0)
    for i in range(0, tile.size * LANES, LANES):
        x = v.load(tile.values, i)
        q = v.rounded(v.clamp(x * inverse, low, high))
        weighted = v.load(tile.weights, i) * q
        xq += weighted * x
        qq += weighted * q
    return xq, qq


@inlined
def fit_scale(tile: Tile, nmax: float, trials: Array) -> Lanes:
    """Find each sub-block's best scale for the levels from -nmax to nmax - 1. For each number in
    `trials`, start from the scale that maps the value of largest magnitude to that number."""
    unit, best = reciprocal(signed_peak(tile)), (v.floats(0.0), v.floats(0.0))
    for trial in trials:
        xq, qq = level_sums(tile, unit * trial, -nmax, nmax - 1)
        best = keep_better(best, xq, qq)
    return best[1]


@inlined
def quantize_scales(scale: Lanes, tile: Tile, nmax: float) -> tuple[Lanes, Lanes]:
    """Factor the sub-blocks' scales into (d, s). A block of 256 values shares the f16 d, and each
    sub-block has an integer s from -nmax to nmax - 1."""
    lowest = 0.0 - block_max(0.0 - scale, tile)
    d = half_at_least(larger_magnitude(block_max(scale, tile), lowest) / -nmax)
    return d, signed_level(ratio(scale, d), nmax)


@inlined
def fit_d(multiple: Lanes, xq: Lanes, qq: Lanes, tile: Tile) -> Lanes:
    """Fit the f16 d of a block by least squares, given its sub-blocks' scales `d * multiple`."""
    dividend, divisor = block_sum(multiple * xq, tile), block_sum(multiple * multiple * qq, tile)
    return as_half(ratio(dividend, divisor))


# ---- Packing and unpacking ----


@inlined
def four_codes(tile: Tile, first: int, mask: int) -> Lanes:
    """Pack four consecutive codes of each sub-block into 32 bits, a byte for each."""
    packed = v.ints(0)
    for i in range(4):
        packed |= (v.load(tile.codes, (first + i) * LANES) & mask) << (8 * i)
    return packed


@inlined
def put_nibbles(out: Array, base: int, positions: Lanes, tile: Tile) -> None:
    """Write 16 bytes for each sub-block, at `base` plus its lane of `positions`. Byte j holds the
    low 4 bits of codes j and j + 16."""
    for j in range(0, 16, 4):
        pairs = four_codes(tile, j, 15) | (four_codes(tile, j + 16, 15) << 4)
        v.put_u32(out, base + j, positions, pairs)


@inlined
def half_at(blocks: Array, at: int) -> Lanes:
    """Read the f16 at byte offset `at`, and broadcast it to every lane."""
    return v.from_half(v.u16_at(blocks, at))
