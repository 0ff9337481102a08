"""Measure, block by block, how a requantized tensor's values differ from the original's.

The values of a quantization block share a scale, so a correctly rounded block has an RMS error of
about 2^-bits times its RMS value, while a damaged block's error is as large as its values. The
limit for one block is set between the two. `rounding` tests the other statistics gathered here.

The `@kernel` functions are compiled by numba, and `v` is SIMD arithmetic on `LANES` floats.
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
# An imatrix may choose a block's scale to suit one column, and the error then looks like damage. So
# a block also passes if, as a vector, it keeps its direction and its norm changes by a factor
# within these bounds (llama-quantize reaches 1/7 and 2.5). Only digests catch a smaller change.
_MIN_NORM_RATIO, _MIN_NORM_RATIO_OF_32_VALUES, _MAX_NORM_RATIO = 1 / 4, 1 / 32, 4.0
_SMALLEST_F16 = 2.0**-24
# The output may have been made from a Q8_0 copy, where tiny values lose their sign. So a sign flip
# is ignored if the original value is under this fraction of the rounded one, in magnitude.
_NEAR_ZERO = 0.1
_ORDER, _SIGNS = int(Preserves.ORDER), int(Preserves.SIGNS)  # The kernels take plain numbers.


class BlockLimit(NamedTuple):
    """The error that one block may have before it counts as damaged."""

    block: int  # The number of values that are tested together.
    relative: float  # The RMS error divided by the RMS value.
    absolute: float  # An additional RMS error, for values too small for an f16 scale.
    sine: float  # The sine of the angle allowed for a rescaled block, or 0 to allow no rescaling.


def block_limit(qtype: TensorType, earlier: Collection[TensorType], imatrix: bool) -> BlockLimit:
    """Return the limit for values rounded to `qtype`, perhaps by way of the `earlier` types."""
    types = (qtype, *earlier)
    relative = sum(
        _LIMIT_FACTOR * 2**-each.bits if each.quantized else row_of(each).float_limit
        for each in types
    )
    widest = max((each.block for each in types if not is_trellis(each)), default=1)
    # The largest value that a block can store, as a multiple of its f16 scale.
    top_level = 4096 if widest >= 256 else 128 if widest > 1 else 1
    block = qtype.block
    if not is_trellis(qtype):
        block = round_up(max(each.block for each in types), max(qtype.block, 32))
    sine = 0.0
    if imatrix and any(each.quantized and each.bits < 8 for each in types):
        sine = min(2 * relative, 0.95 if block >= 256 else 0.8)  # Random values exceed these.
    return BlockLimit(block, min(relative, _HIGHEST_LIMIT), top_level * _SMALLEST_F16, sine)


class BlockErrors(NamedTuple):
    signal: float  # The sum of the squared original values.
    noise: float  # The sum of the squared errors.
    worst: float  # The highest ratio of a block's error to its limit. Inf if a value became NaN.
    at: int  # The index of that block's first value.


def block_errors(old: Array, new: Array, limit: BlockLimit) -> BlockErrors:
    old, new = old.reshape(-1), new.reshape(-1)
    if missing := -len(old) % limit.block:
        old, new = np.pad(old, (0, missing)), np.pad(new, (0, missing))
    return BlockErrors(*_block_errors(old, new, *limit))


def calibrated_shares(old: Array, new: Array, qtype: TensorType) -> Array:
    """Return each block's error divided by the limit for GPTQ-calibrated weights.

    GPTQ deliberately moves error along a row, so this limit is about twice that for plain rounding.
    GPTQ may also concentrate error on a few values, whereas damage affects a whole block. So each
    block is measured both whole and without its worst sixteenth, and the lower ratio counts. The
    second measurement alone would fail a sound block with an outlier weight, whose other values are
    correctly rounded to zero."""
    relative = min(1.05 * gptq_error_limit(qtype), _HIGHEST_LIMIT)
    limit = block_limit(qtype, (), imatrix=True)._replace(relative=relative)
    if (whole := _block_shares(old.ravel(), new.ravel(), *limit)).max() <= 1:
        return whole
    old, new = (each.reshape(len(each), -1, qtype.block) for each in (old, new))
    errors = np.square(new - old)
    counted = errors <= np.sort(errors, axis=2)[..., -1 - qtype.block // 16, None]
    # A block of small values may absorb errors as large as those values from its neighbours. So a
    # block's error is ignored if it is under half of the limit for the row's median block.
    typical = np.median(np.square(old).sum(axis=2, keepdims=True), axis=1, keepdims=True)
    counted &= (errors * counted).sum(axis=2, keepdims=True) > (0.5 * relative) ** 2 * typical
    rest = _block_shares((old * counted).ravel(), (new * counted).ravel(), *limit)
    return np.asarray(np.minimum(whole, rest))


class MatrixStats(NamedTuple):
    """How a requantized matrix differs from its original, averaged over blocks. Each block has
    equal weight, so that a few outlier values cannot dominate."""

    blocks: int  # The number counted, which excludes blocks too small for an f16 scale.
    error: float  # The mean of each block's squared error divided by its squared values.
    slope: float  # The mean of each block's regression slope of the output on the original.
    violations: int  # The pairs of values, or groups of eight, that break the `Preserves` rule.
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
    """Return the squared sine of the angle between two blocks, given the squared norms of both and
    of their difference. Return Inf if the new block is reversed or has an implausible norm."""
    product = (old + new - error) / 2  # The dot product, by the law of cosines.
    shortest = _MIN_NORM_RATIO_OF_32_VALUES if block == 32 else _MIN_NORM_RATIO
    if product <= 0 or not old * shortest**2 <= new <= old * _MAX_NORM_RATIO**2:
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
    """Return the sums behind `MatrixStats`, skipping blocks whose squared norm is at most `least`.
    Add each column's sums to `xx`, `xy` and `yy`, where x is the old value and y the new."""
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
            squared_norm = v.total(energy)
            if least < squared_norm < np.inf:
                blocks += 1
                errors += v.total(error) / squared_norm
                slopes += v.total(product) / squared_norm
                violations = violations + wrong
    return blocks, errors, slopes, int(v.total(violations)) // 2 if rule else 0


@v.inlined
def _violations(x: v.Lanes, y: v.Lanes, rule: int) -> v.Lanes:
    """Check old values `x` and new values `y` against a `Preserves` rule. The returned lanes sum to
    2 for each pair, or group of eight, that breaks it. `swap_1` exchanges adjacent lanes."""
    one, none = v.floats(1.0), v.floats(0.0)
    if rule == _ORDER:
        return v.select((x - v.swap_1(x)) * (y - v.swap_1(y)) < 0.0, one, none)
    flipped = v.select((x + _NEAR_ZERO * y) * y < 0.0, one, none)
    if rule == _SIGNS:
        return v.maximum(flipped, v.swap_1(flipped))
    # With seven sign bits for eight values, one flipped sign is expected, but not two.
    return v.select(v.sum_of_8(flipped) > 1.5, v.floats(0.25), none)
