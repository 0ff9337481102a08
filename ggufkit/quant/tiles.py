"""What the encoders share. They work on tiles of 16 sub-blocks, one sub-block to a lane:

    tile[i * 16 + lane] is value i of sub-block `lane`

so a search that reads like one sub-block's runs on 16 at once.
"""

import numpy as np

from ggufkit.kernels import Array
from ggufkit.quant import simd as v
from ggufkit.quant.halves import from_half, to_half
from ggufkit.quant.simd import LANES, Lanes, step

SUB_BLOCK = 32
TILE = LANES * SUB_BLOCK
MIN_HALF, MAX_HALF = 2.0**-24, 65504.0
_MAX_VALUE = 1e9  # beyond every block type's range, and small enough to square
_NEGLIGIBLE = 1e-15  # below the smallest f16 scale by far


@step
def new_tile() -> Array:
    return np.empty(TILE, np.float32)


@step
def load_tile(tile: Array, source: Array, start: int, size: int) -> None:
    """Take 16 sub-blocks of `size` values. NaN and Inf become finite, to keep look-ups safe."""
    for column in range(0, size, LANES):
        v.transpose(tile, column * LANES, source, start + column, size)
    for i in range(size):
        v.store(tile, i * LANES, v.clamp(v.load(tile, i * LANES), -_MAX_VALUE, _MAX_VALUE))


@step
def load_weights(tile: Array, importance: Array, start: int, size: int) -> None:
    """`importance` repeats along the values. If it is one tile long, it is loaded only once."""
    if start == 0 or len(importance) != size * LANES:
        for column in range(0, size, LANES):
            v.transpose(tile, column * LANES, importance, start % len(importance) + column, size)


@step
def ratio(top: Lanes, bottom: Lanes) -> Lanes:
    """top / bottom, or 0 where bottom is as good as 0."""
    return v.select(v.absolute(bottom) > _NEGLIGIBLE, top / bottom, 0.0)


@step
def as_half(scale: Lanes) -> Lanes:
    """The nearest value that an f16 holds."""
    return from_half(to_half(v.clamp(scale, -MAX_HALF, MAX_HALF)))


@step
def half_at_least(scale: Lanes) -> Lanes:
    """As `as_half`, but rounded away from zero among the subnormals, which are so coarse that
    rounding down would clip the largest values."""
    nudge = v.select(scale < 0.0, -0.49 * MIN_HALF, 0.49 * MIN_HALF)
    return as_half(v.select(v.absolute(scale) < 1024 * MIN_HALF, scale + nudge, scale))


@step
def larger_magnitude(x: Lanes, y: Lanes) -> Lanes:
    """Ties go to the greater, so that the order of the arguments does not matter."""
    high, low = v.maximum(x, y), v.minimum(x, y)
    return v.select(high + low < 0.0, low, high)


@step
def block_sum(x: Lanes, size: int) -> Lanes:
    """Each lane gets the sum over its block of 256, whose sub-blocks have `size` values."""
    return v.sum_of_8(x if size == SUB_BLOCK else x + v.swap_8(x))


@step
def block_max(x: Lanes, size: int) -> Lanes:
    return v.max_of_8(x if size == SUB_BLOCK else v.maximum(x, v.swap_8(x)))


@step
def fit_d(multiple: Lanes, xq: Lanes, qq: Lanes, size: int) -> Lanes:
    """By least squares over a block whose sub-blocks have the scale `d * multiple`, and rounded as
    it will be stored. The sums are as in `keep_better`."""
    top, bottom = block_sum(multiple * xq, size), block_sum(multiple * multiple * qq, size)
    return as_half(ratio(top, bottom))


@step
def favour_large(weights: Array, columns: Array, tile: Array, size: int) -> None:
    """A value's weight is its column's importance, raised if the value is large for its block.

    Large values also matter to inputs that the calibration seldom had. Without this, Granite at
    IQ3_XXS fails to form its attention sink on one first token in seven.
    """
    squares = v.floats(0.0)
    for i in range(0, size * LANES, LANES):
        squares += v.load(tile, i) * v.load(tile, i)
    inverse = ratio(v.floats(256 / 2), block_sum(squares, size))
    for i in range(0, size * LANES, LANES):
        x = v.load(tile, i)
        v.store(weights, i, v.load(columns, i) * v.square_root(1.0 + x * x * inverse))


@step
def block_extreme(x: Lanes, size: int) -> Lanes:
    return larger_magnitude(block_max(x, size), 0.0 - block_max(0.0 - x, size))


@step
def span(tile: Array, size: int) -> tuple[Lanes, Lanes]:
    """The least and greatest value of each sub-block, with 0 counted among them."""
    low = high = v.floats(0.0)
    for i in range(size):
        x = v.load(tile, i * LANES)
        low, high = v.minimum(x, low), v.maximum(x, high)
    return low, high


@step
def extreme(tile: Array, size: int) -> Lanes:
    """Each sub-block's value of largest magnitude, with its sign."""
    low, high = span(tile, size)
    return larger_magnitude(low, high)


@step
def keep_better(best: tuple[Lanes, Lanes], xq: Lanes, qq: Lanes) -> tuple[Lanes, Lanes]:
    """`best` is a gain and a scale. For levels q, with xq = sum(w x q) and qq = sum(w q q), the
    least-squares scale is xq / qq, and it takes xq^2 / qq off the error."""
    scale = ratio(xq, qq)
    better = scale * xq > best[0]
    return v.select(better, scale * xq, best[0]), v.select(better, scale, best[1])


@step
def fit_even_levels(tile: Array, weights: Array, size: int, reach: float, trials: Array) -> Lanes:
    """The best scale for the integers from -reach to reach - 1. Each trial says at which level,
    before rounding, the extreme value falls."""
    unit = ratio(v.floats(1.0), extreme(tile, size))
    best = v.floats(0.0), v.floats(0.0)
    for trial in trials:
        inverse, xq, qq = unit * trial, v.floats(0.0), v.floats(0.0)
        for i in range(size):
            x = v.load(tile, i * LANES)
            q = v.rounded(v.clamp(x * inverse, -reach, reach - 1))
            weighted = v.load(weights, i * LANES) * q
            xq += weighted * x
            qq += weighted * q
        best = keep_better(best, xq, qq)
    return best[1]


@step
def even_codes(codes: Array, tile: Array, scale: Lanes, reach: float) -> None:
    """Codes from 0 to 2 * reach - 1, for level `code - reach`."""
    inverse = ratio(v.floats(1.0), scale)
    for i in range(SUB_BLOCK):
        level = v.rounded(v.clamp(v.load(tile, i * LANES) * inverse, -reach, reach - 1))
        v.store(codes, i * LANES, v.ints(level + reach))


@step
def word_of(codes: Array, first: int, mask: int) -> Lanes:
    """Four consecutive codes, a byte for each."""
    word = v.ints(0)
    for i in range(4):
        word |= (v.load(codes, (first + i) * LANES) & mask) << 8 * i
    return word


@step
def put_nibbles(out: Array, base: int, places: Lanes, codes: Array) -> None:
    """16 bytes: byte j holds the low 4 bits of code j, and above them those of code j + 16."""
    for j in range(0, 16, 4):
        v.put_u32(out, base + j, places, word_of(codes, j, 15) | word_of(codes, j + 16, 15) << 4)


@step
def fifth_bits(codes: Array) -> Lanes:
    """Bit i is bit 4 of code i."""
    bits = v.ints(0)
    for i in range(SUB_BLOCK):
        bits |= v.load(codes, i * LANES) >> 4 << i
    return bits


@step
def five_bit_codes(blocks: Array, at: int, half: int) -> Lanes:
    """16 of the 32 codes, from their `fifth_bits` at `at` and the nibbles that follow those."""
    high = v.u16_at(blocks, at + 2 * half) >> v.lane_numbers() & 1
    return v.load(blocks, at + 4) >> 4 * half & 15 | high << 4


@step
def half_at(blocks: Array, at: int) -> Lanes:
    return from_half(v.u16_at(blocks, at))
