"""Measure, block by block, how a requantized tensor's values differ from the original's.

The values of a block share a scale, so the RMS error of a correctly rounded block is about 2^-bits
of the block's own RMS value. A damaged block's error is as large as the block. The limit for one
block lies between the two. `rounding` tests the other statistics that are gathered here.
"""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from ggufkit.container.types import TensorType
from ggufkit.kernels import Array, kernel
from ggufkit.quant import simd as v
from ggufkit.quant.formats import Preserves, gptq_error_limit, is_trellis, row_of
from ggufkit.quant.simd import LANES
from ggufkit.units import round_up

# A block's RMS error may be 14 x 2^-bits of its RMS value, and at most 0.95: zeroing it gives 1.
_LIMIT_FACTOR, _HIGHEST_LIMIT = 14.0, 0.95
# An imatrix may set a block's scale to suit one column, and the error then looks like damage. Such
# a block passes if it points the same way and its length has changed by at most these factors
# (llama-quantize reaches 1/7 and 2.5). Only digests catch a wrong scale within that range.
_SHORTEST, _SHORTEST_OF_32, _LONGEST = 1 / 4, 1 / 32, 4.0
_SMALLEST_F16 = 2.0**-24
# A value under this share of its rounded size may have lost its sign in an earlier Q8_0 copy.
_NEAR_ZERO = 0.1
_ORDER, _SIGNS = int(Preserves.ORDER), int(Preserves.SIGNS)  # The kernels take plain numbers.


class BlockLimit(NamedTuple):
    block: int  # The number of values that are tested together.
    relative: float  # RMS error over RMS value.
    absolute: float  # This is allowed on top, for what an f16 scale cannot resolve.
    sine: float  # Of the angle that a rescaled block may turn through. 0 allows no rescaling.


def block_limit(kind: TensorType, also: Collection[TensorType], imatrix: bool) -> BlockLimit:
    """Return the error allowed in one block of `kind`, plus that of the types in `also`."""
    kinds = (kind, *also)
    relative = sum(
        _LIMIT_FACTOR * 2**-each.bits if each.quantized else row_of(each).float_limit
        for each in kinds
    )
    scaled = max((each.block for each in kinds if not is_trellis(each)), default=1)
    top_level = 4096 if scaled >= 256 else 128 if scaled > 1 else 1  # In units of the f16 scale.
    block = kind.block
    if not is_trellis(kind):
        block = round_up(max(each.block for each in kinds), max(kind.block, 32))
    sine = 0.0
    if imatrix and any(each.quantized and each.bits < 8 for each in kinds):
        sine = min(2 * relative, 0.95 if block >= 256 else 0.8)  # Random values exceed these.
    return BlockLimit(block, min(relative, _HIGHEST_LIMIT), top_level * _SMALLEST_F16, sine)


class BlockErrors(NamedTuple):
    signal: float  # The sum of the squared values.
    noise: float  # The sum of the squared errors.
    worst: float  # The largest error of a block, as a share of its limit. A new NaN makes it Inf.
    at: int  # The index of that block's first value.


def block_errors(old: Array, new: Array, limit: BlockLimit) -> BlockErrors:
    old, new = old.reshape(-1), new.reshape(-1)
    if missing := -len(old) % limit.block:
        old, new = np.pad(old, (0, missing)), np.pad(new, (0, missing))
    return BlockErrors(*_block_errors(old, new, *limit))


def calibrated_shares(old: Array, new: Array, kind: TensorType) -> Array:
    """Return each block's error in a matrix, as a share of the limit for calibrated weights.

    Calibration moves error along a row on purpose, so the limit is about twice the usual one. It
    may also put much error on a few values, whereas damage spoils all of a block. So a block fails
    only if it does so both whole and without its worst sixteenth. Either test alone would fail
    sound blocks: beside one huge weight, the others are rightly rounded to zero."""
    relative = min(1.05 * gptq_error_limit(kind), _HIGHEST_LIMIT)
    limit = block_limit(kind, (), imatrix=True)._replace(relative=relative)
    if (whole := _block_shares(old.ravel(), new.ravel(), *limit)).max() <= 1:
        return whole
    old, new = (each.reshape(len(each), -1, kind.block) for each in (old, new))
    errors = np.square(new - old)
    counted = errors <= np.sort(errors, axis=2)[..., -1 - kind.block // 16, None]
    # A small block may take an error as large as itself from its neighbours. So an error does not
    # count if it is under half of what the row's median block may have.
    typical = np.median(np.square(old).sum(axis=2, keepdims=True), axis=1, keepdims=True)
    counted &= (errors * counted).sum(axis=2, keepdims=True) > (0.5 * relative) ** 2 * typical
    rest = _block_shares((old * counted).ravel(), (new * counted).ravel(), *limit)
    return np.asarray(np.minimum(whole, rest))


class MatrixStats(NamedTuple):
    """All blocks count equally in these statistics, so that a few huge values cannot dominate."""

    blocks: int  # Those that an f16 scale can resolve. The others are left out.
    error: float  # The blocks' mean of squared error over squared value.
    slope: float  # The blocks' mean regression slope of the output on the original.
    violations: int  # The pairs, or groups of eight, that break the type's `Keeps` rule.
    columns: Array  # [3, column]: the sums of old^2, old x new and new^2.


def matrix_stats(old: Array, new: Array, block: int, floor: float, rule: Preserves) -> MatrixStats:
    """Compare two matrices, leaving out the blocks whose RMS value is under `floor`."""
    columns = np.zeros((3, old.shape[1]), np.float32)
    blocks, errors, slopes, violations = _matrix_sums(
        old.reshape(-1), new.reshape(-1), block, block * floor**2, int(rule), *columns
    )
    count = max(blocks, 1)
    return MatrixStats(blocks, errors / count, slopes / count, violations, columns)


@kernel
def _block_errors(
    old: Array, new: Array, block: int, relative: float, absolute: float, sine: float
) -> tuple[float, float, float, int]:
    signal = noise = worst = 0.0
    at, floor = 0, block * absolute**2
    for start in range(0, len(old), block):
        xx, ee = v.floats(0.0), v.floats(0.0)
        for i in range(start, start + block, LANES):
            x = v.load(old, i)
            difference = x - v.load(new, i)
            xx, ee = xx + x * x, ee + difference * difference
        energy, error = v.total(xx), v.total(ee)
        signal, noise = signal + energy, noise + error
        limit = relative**2 * energy + floor
        if not error <= worst * limit and np.isfinite(energy):
            excess = error / limit if np.isfinite(error) else np.inf
            if sine and np.isfinite(error):
                new_energy = np.square(new[start : start + block]).sum()
                excess = min(excess, _squared_sine(energy, new_energy, error, block) / sine**2)
            if excess > worst:
                worst, at = excess, start
    return signal, noise, np.sqrt(worst), at


@kernel
def _squared_sine(old: float, new: float, error: float, block: int) -> float:
    """Return the squared sine of the angle between two blocks, given their sums of squares.

    It is infinite if the new block is reversed, or has an implausible length."""
    product = (old + new - error) / 2
    shortest = _SHORTEST_OF_32 if block == 32 else _SHORTEST
    if product <= 0 or not old * shortest**2 <= new <= old * _LONGEST**2:
        return np.inf
    return 1 - product / old * product / new


@kernel
def _block_shares(
    old: Array, new: Array, block: int, relative: float, absolute: float, sine: float
) -> Array:
    shares = np.empty(len(old) // block)
    for i in range(len(shares)):
        part = slice(i * block, (i + 1) * block)
        shares[i] = _block_errors(old[part], new[part], block, relative, absolute, sine)[2]
    return shares


@kernel
def _matrix_sums(
    old: Array, new: Array, block: int, least: float, rule: int, xx: Array, xy: Array, yy: Array
) -> tuple[int, float, float, int]:
    blocks, errors, slopes, violations = 0, 0.0, 0.0, v.floats(0.0)
    for row in range(0, len(old), len(xx)):
        for start in range(0, len(xx), block):
            energy, error, product = v.floats(0.0), v.floats(0.0), v.floats(0.0)
            wrong = v.floats(0.0)
            for i in range(start, start + block, LANES):
                x, y = v.load(old, row + i), v.load(new, row + i)
                energy, error, product = energy + x * x, error + (x - y) * (x - y), product + x * y
                wrong = wrong + _violations(x, y, rule)
                v.store(xx, i, v.load(xx, i) + x * x)
                v.store(xy, i, v.load(xy, i) + x * y)
                v.store(yy, i, v.load(yy, i) + y * y)
            size = v.total(energy)
            if least < size < np.inf:
                blocks, errors = blocks + 1, errors + v.total(error) / size
                slopes, violations = slopes + v.total(product) / size, violations + wrong
    return blocks, errors, slopes, int(v.total(violations)) // 2 if rule else 0


@v.step
def _violations(x: v.Lanes, y: v.Lanes, rule: int) -> v.Lanes:
    """Return lanes that add up to 2 for each pair, or group of eight, that breaks the rule."""
    one, none = v.floats(1.0), v.floats(0.0)
    if rule == _ORDER:
        return v.select((x - v.swap_1(x)) * (y - v.swap_1(y)) < 0.0, one, none)
    flipped = v.select((x + _NEAR_ZERO * y) * y < 0.0, one, none)
    if rule == _SIGNS:
        return v.maximum(flipped, v.swap_1(flipped))
    return v.select(v.sum_of_8(flipped) > 1.5, v.floats(0.25), none)
