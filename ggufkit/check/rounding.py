"""Test whether a piece of a requantized tensor is a correct rounding of the original's values.

A piece is one expert, or up to a million values of a matrix or of the n-gram table. Each test gives
a share of its limit, and a share over 1 fails:

    data.error    one damaged block (see `block_stats`)
    data.noise    zeroed rows, added noise
    data.slope    a wrong scale
    data.order    other weights, even where they differ by less than the rounding
    data.columns  zeroed columns

The limits follow from the types and the original. A file's keys can claim anything, so the use of
an imatrix or a calibration must show in the values themselves.
"""

from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ggufkit.check.block_stats import (
    BlockErrors,
    MatrixStats,
    block_errors,
    block_limit,
    calibrated_shares,
    matrix_stats,
)
from ggufkit.container.types import TensorType
from ggufkit.kernels import Array
from ggufkit.quant import codec
from ggufkit.quant.formats import TYPICAL_ERRORS, Preserves, has_encoder, row_of

BLOCK_RULE = "data.error"
# Statistics need this much. A piece with fewer blocks gets only the test of each block.
_LEAST_BLOCKS, _LEAST_ROWS = 16, 16
_SAMPLED_VALUES = 1 << 13
# A piece may have this many times the squared error of ggufkit's plain encoding. An imatrix accepts
# more error in some columns for less in others.
_MAX_NOISE, _MAX_NOISE_WITH_IMATRIX = 2.0, 5.0
# Five standard errors are allowed on top of this, and for shrinking, half the type's usual error.
_MAX_SLOPE_ERROR = 0.06
_MAX_VIOLATIONS, _SPARE_VIOLATIONS = 5e-4, 4  # A share of all pairs, and a count for small pieces.
_MAX_LOST_ENERGY = 0.02  # The share of a piece's energy that may lie in columns that vanished.
_MAX_OUTLIERS = 0.01  # The share of a calibrated piece's blocks that may be over their limit.
_FAILED_BY_CALIBRATION = ("data.order", "data.noise")


class Measurement(NamedTuple):
    rule: str  # The id of the finding.
    share: float  # The result over its limit.
    text: str  # What is wrong if the share is over 1. The name of the place goes before it.


class RoundingResult(NamedTuple):
    errors: BlockErrors
    measurements: list[Measurement]
    # These tests failed, as they do for calibrated weights. `products` decides whether they count.
    unresolved: tuple[Measurement, ...] = ()
    outliers: tuple[int, ...] = ()  # Where blocks start that `products` must test one by one.

    @property
    def passed(self) -> bool:
        return self.errors.worst <= 1 and all(each.share <= 1 for each in self.measurements)


@dataclass(frozen=True, eq=False)
class ComparedPiece:
    """This holds a piece's result, and how a message names the piece and its worst block."""

    tensor: str
    place: str
    block_place: str
    result: RoundingResult
    rows: range = range(0)

    def message(self, measured: Measurement) -> str:
        return f"{self.block_place if measured.rule == BLOCK_RULE else self.place} {measured.text}"


def usual_error(kind: TensorType) -> float:
    """Return the squared error that rounding to a type leaves, over the squared values."""
    return TYPICAL_ERRORS.get(kind.name, min(3.0 * 4**-kind.bits, 1.0))


def round_trip(kind: TensorType, values: Array) -> Array:
    """Return the values as ggufkit's plain encoding, with no imatrix, stores them."""
    return codec.decode(kind, codec.encode(kind, values)).reshape(values.shape)


def worst_block(errors: BlockErrors) -> Measurement:
    excess = f"{errors.worst:.1f} times the error that its type can explain"
    what = "NaN or Inf" if np.isinf(errors.worst) else excess
    return Measurement(BLOCK_RULE, errors.worst, f"has a block with {what}")


def check_matrix(kind: TensorType, old: Array, new: Array) -> RoundingResult:
    """Test a piece as plain rounding, then as rounding with an imatrix, then as calibrated."""
    plain = RoundingTests(kind).run(old, new)
    if plain.passed or not (kind.quantized and np.isfinite(plain.errors.noise)):
        return plain
    weighted = RoundingTests(kind, imatrix=True).run(old, new)
    # With no encoder, there is no plain encoding by which to tell the three cases apart.
    if not has_encoder(kind) or (weighted.passed and _favours_a_column(kind, old, new)):
        return weighted

    unresolved = {
        each.rule: each
        for each in (*plain.measurements, *weighted.measurements)
        if each.share > 1 and each.rule in _FAILED_BY_CALIBRATION
    }
    others = [each for each in weighted.measurements if each.rule not in _FAILED_BY_CALIBRATION]
    shares = calibrated_shares(old, new, kind)
    # GPTQ leaves a few blocks beyond even the wider limit, but it never zeroes one.
    outliers = np.flatnonzero((shares > 1) & new.reshape(len(shares), -1).any(axis=1)).tolist()
    if not unresolved or len(outliers) > _MAX_OUTLIERS * len(shares):
        outliers = []
    shares[outliers] = 0
    errors = plain.errors._replace(worst=float(shares.max()))
    if not RoundingResult(errors, others).passed:  # No calibration explains this.
        errors = errors._replace(at=int(shares.argmax()) * kind.block)
        return RoundingResult(errors, [*others, *unresolved.values()])
    if plain.errors.worst > 1:
        unresolved[BLOCK_RULE] = worst_block(plain.errors)
    starts = tuple(kind.block * number for number in outliers)
    return RoundingResult(errors, others, tuple(unresolved.values()), starts)


def _favours_a_column(kind: TensorType, old: Array, new: Array) -> bool:
    """Tell whether a column is clearly better than in the plain encoding, which damage never is."""
    actual, plain = (np.square(each - old).sum(axis=0) for each in (new, round_trip(kind, old)))
    return bool((actual < 0.7 * plain).any())


class RoundingTests:
    """Test values that are said to be rounded to `kind`, with an imatrix or without.

    `also` lists other types whose rounding error may be part of the difference."""

    def __init__(self, kind: TensorType, also: Collection[TensorType] = (), imatrix: bool = False):
        self._kind, self._imatrix = kind, imatrix
        self.limit = block_limit(kind, also, imatrix)
        self._inherited_error = sum(map(usual_error, also))
        # Values near the resolution of an f16 scale are rounded worse than their type suggests.
        self._floor = 4 * self.limit.absolute
        self._keeps = row_of(kind).preserves
        # Through a second type, unless it is as fine as Q8_0, only the order can survive.
        coarse = [each for each in also if each.quantized and each.name != "Q8_0"]
        if coarse and any(row_of(each).preserves != Preserves.ORDER for each in (kind, *coarse)):
            self._keeps = Preserves.NOTHING

    def run(self, old: Array, new: Array) -> RoundingResult:
        """Compare two matrices. For a float type, the limit on blocks is tight enough by itself."""
        errors = block_errors(old, new, self.limit)
        if not (self._kind.quantized and np.isfinite(errors.noise)):
            return RoundingResult(errors, [])
        stats = self._stats(old, new)
        if stats.blocks < _LEAST_BLOCKS:
            return RoundingResult(errors, [])
        measurements = [self._slope(stats)]
        if self._keeps:
            measurements.append(self._order(stats))
        if has_encoder(self._kind):
            measurements += self._against_plain_encoding(old, new, stats)
        return RoundingResult(errors, measurements)

    def _stats(self, old: Array, new: Array) -> MatrixStats:
        return matrix_stats(old, new, self._kind.block, self._floor, self._keeps)

    def _slope(self, stats: MatrixStats) -> Measurement:
        """Test the scale. The output is too large if its slope on the original is over 1. Rounding
        alone lowers that slope, so it is too small if the original's slope on it is over 1."""
        noise = usual_error(self._kind) + self._inherited_error
        allowed = _MAX_SLOPE_ERROR + 5.0 * (noise / stats.blocks / self._kind.block) ** 0.5
        energy = stats.error + 2 * stats.slope - 1  # The output's, over the original's.
        too_large = (stats.slope - 1) / allowed
        too_small = (stats.slope / max(energy, 1e-9) - 1) / (allowed + 0.5 * noise)
        text = f"is {stats.slope:.2f} times the original, which rounding does not explain"
        return Measurement("data.slope", max(too_large, too_small, 0.0), text)

    def _order(self, stats: MatrixStats) -> Measurement:
        pairs = stats.blocks * self._kind.block // 2
        return Measurement(
            "data.order",
            stats.violations / (_MAX_VIOLATIONS * pairs + _SPARE_VIOLATIONS),
            f"is no rounding of the original: {stats.violations / pairs:.2%} of neighbouring "
            "values changed order or sign",
        )

    def _against_plain_encoding(
        self, old: Array, new: Array, stats: MatrixStats
    ) -> tuple[Measurement, Measurement]:
        """Test noise and columns. Encoding is slow, so a sample is tried before the whole piece."""
        step = old.size // _SAMPLED_VALUES | 1  # An odd step meets every column.
        sample = np.ascontiguousarray(old.reshape(-1, self._kind.block)[::step])
        noise = self._noise(stats.error, self._stats(sample, round_trip(self._kind, sample)))
        # Not every type can store a zero, so a lost column is one that is small and uncorrelated.
        source, product, output = stats.columns
        lost = (product < 0.2 * source) & (output < 0.3 * source) & (len(old) >= _LEAST_ROWS)
        if self._imatrix:  # It may shrink columns, but they then still correlate beyond chance.
            lost &= product <= 3 * np.sqrt(source / len(old)) * np.sqrt(output)
        if noise.share > 1 or _lost_columns(source, lost).share > 1:
            plain, error = self._stats(old, round_trip(self._kind, old)), stats.error
            if noise.share > 1 and self._imatrix:
                error *= self._error_share_in_better_columns(old, new)
            noise = self._noise(error, plain)
            lost &= plain.columns[1] > 0.7 * plain.columns[0]  # The plain encoding keeps these.
        return noise, _lost_columns(source, lost)

    def _noise(self, error: float, plain: MatrixStats) -> Measurement:
        # Values that happen to fit the type may still get the usual error from another tool.
        expected = max(plain.error, usual_error(self._kind)) + self._inherited_error
        allowed = _MAX_NOISE_WITH_IMATRIX if self._imatrix else _MAX_NOISE
        return Measurement(
            "data.noise",
            error / (allowed * expected),
            f"has an RMS error of {error**0.5:.1%}, where a sound {self._kind.name} encoding "
            f"of the original has {expected**0.5:.1%}",
        )

    def _error_share_in_better_columns(self, old: Array, new: Array) -> float:
        """Return the mean error in the better three quarters of the columns, over that in all.

        A scale that serves one very important column shrinks or clips its neighbours, as much at 6
        bits as at 3, and in the same columns of every row. At least 16 values share a scale."""
        block = self._kind.block
        sizes = np.square(old, dtype=float).reshape(len(old), -1, block).sum(axis=2, keepdims=True)
        errors = np.square(new - old, dtype=float).reshape(*sizes.shape[:2], -1, 16).sum(axis=3)
        counted = sizes > block * self._floor**2
        relative = np.divide(errors, sizes, out=np.zeros_like(errors), where=counted)
        groups = np.sort(relative.sum(axis=0).ravel())
        return float(groups[: len(groups) - len(groups) // 4].mean() / groups.mean())


def _lost_columns(energies: Array, lost: Array) -> Measurement:
    return Measurement(
        "data.columns",
        float(energies[lost].sum() / energies.sum()) / _MAX_LOST_ENERGY,
        f"has lost {lost.sum():,} of its {len(lost):,} columns, from column {lost.argmax():,} on",
    )
