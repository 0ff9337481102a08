"""Test whether a piece of a requantized tensor is a correct rounding of the original's values.

A piece is one expert, or up to a million values of a matrix or of the n-gram table. Each test has a
finding id, and catches one sort of defect:

    data.error    one damaged block (see `block_stats`)
    data.noise    zeroed rows, added noise
    data.slope    a wrong scale
    data.order    other weights, even where they differ by less than the rounding
    data.columns  zeroed columns

The limits depend only on the tensor types and the original. Metadata can claim anything, so the
looser limits for an imatrix or for GPTQ calibration apply only if the values show signs of one. A
"plain encoding" is ggufkit's own quantization of the original with neither.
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
_MIN_BLOCKS = 16  # With fewer, statistics are unreliable, and only single blocks are tested.
_MIN_ROWS = 16  # With fewer, lost columns are not looked for.
_SAMPLED_VALUES = 1 << 13
# A piece may have this many times the squared error of the plain encoding. An imatrix accepts more
# error in some columns in exchange for less in others.
_MAX_NOISE, _MAX_NOISE_WITH_IMATRIX = 2.0, 5.0
# The scale may be wrong by this fraction plus five standard errors. If it is too small, half of the
# type's typical error is allowed as well.
_MAX_SLOPE_ERROR = 0.06
# This fraction of pairs may change order or sign, plus a fixed number for the sake of small pieces.
_MAX_VIOLATIONS, _SPARE_VIOLATIONS = 5e-4, 4
_MAX_LOST_ENERGY = 0.02  # The fraction of a piece's sum of squares that zeroed columns may hold.
_MAX_OUTLIERS = 0.01  # The fraction of a calibrated piece's blocks that may exceed their limit.
_FAILED_BY_CALIBRATION = ("data.order", "data.noise")  # Sound GPTQ weights fail these tests.


class Measurement(NamedTuple):
    """The result of one test of one piece."""

    rule: str  # The id of the finding.
    share: float  # The measured value divided by its limit, so more than 1 fails.
    problem: str  # The message if it fails, without its subject: "has lost 3 of its columns".


class RoundingResult(NamedTuple):
    errors: BlockErrors
    measurements: list[Measurement]
    # Failed tests that GPTQ calibration could explain. `products` decides whether it does.
    unresolved: tuple[Measurement, ...] = ()
    # The first value's index for each block over its limit that `products` must test separately.
    outliers: tuple[int, ...] = ()

    @property
    def passed(self) -> bool:
        return self.errors.worst <= 1 and all(each.share <= 1 for each in self.measurements)


@dataclass(frozen=True, eq=False)
class ComparedPiece:
    """A piece's test results, with its location for error messages."""

    tensor: str
    place: str  # Describes the whole piece.
    block_place: str  # Describes its worst block.
    result: RoundingResult
    rows: range = range(0)  # Empty for a piece of the table.


def typical_error(qtype: TensorType) -> float:
    """Return a type's typical squared quantization error, divided by the squared values."""
    return TYPICAL_ERRORS.get(qtype.name, min(3.0 * 4**-qtype.bits, 1.0))


def round_trip(qtype: TensorType, values: Array) -> Array:
    """Quantize the values without an imatrix, and dequantize them again."""
    return codec.decode(qtype, codec.encode(qtype, values)).reshape(values.shape)


def worst_block(errors: BlockErrors) -> Measurement:
    excess = f"{errors.worst:.1f} times the error that its type can explain"
    what = "NaN or Inf" if np.isinf(errors.worst) else excess
    return Measurement(BLOCK_RULE, errors.worst, f"has a block with {what}")


def check_matrix(qtype: TensorType, old: Array, new: Array) -> RoundingResult:
    """Test whether `new` is a correct quantization of `old` to `qtype`.

    The limits for plain rounding are tried first, then those for an imatrix, and then those for
    GPTQ. What GPTQ might explain is returned as `unresolved`, since only real inputs can tell."""
    plain = RoundingTests(qtype).run(old, new)
    if plain.passed or not (qtype.quantized and np.isfinite(plain.errors.noise)):
        return plain
    weighted = RoundingTests(qtype, imatrix=True).run(old, new)
    # With no encoder, there is no plain encoding by which to tell the three cases apart.
    if not has_encoder(qtype) or (weighted.passed and _favours_a_column(qtype, old, new)):
        return weighted

    unresolved = {
        each.rule: each
        for each in (*plain.measurements, *weighted.measurements)
        if each.share > 1 and each.rule in _FAILED_BY_CALIBRATION
    }
    others = [each for each in weighted.measurements if each.rule not in _FAILED_BY_CALIBRATION]
    shares = calibrated_shares(old, new, qtype)
    # GPTQ leaves a few blocks beyond even the wider limit, but it never zeroes one.
    outliers = np.flatnonzero((shares > 1) & new.reshape(len(shares), -1).any(axis=1)).tolist()
    if not unresolved or len(outliers) > _MAX_OUTLIERS * len(shares):
        outliers = []
    shares[outliers] = 0
    errors = plain.errors._replace(worst=float(shares.max()))
    if not RoundingResult(errors, others).passed:  # No calibration explains this.
        errors = errors._replace(at=int(shares.argmax()) * qtype.block)
        return RoundingResult(errors, [*others, *unresolved.values()])
    if plain.errors.worst > 1:
        unresolved[BLOCK_RULE] = worst_block(plain.errors)
    starts = tuple(qtype.block * number for number in outliers)
    return RoundingResult(errors, others, tuple(unresolved.values()), starts)


def _favours_a_column(qtype: TensorType, old: Array, new: Array) -> bool:
    """Tell whether some column has clearly less error than in the plain encoding. An imatrix causes
    that, and damage never does."""
    actual, plain = (np.square(each - old).sum(axis=0) for each in (new, round_trip(qtype, old)))
    return bool((actual < 0.7 * plain).any())


class RoundingTests:
    """The tests for values that should be a rounding to `qtype`, with or without an imatrix.

    `earlier` lists other types whose rounding error may also be part of the difference."""

    def __init__(
        self, qtype: TensorType, earlier: Collection[TensorType] = (), imatrix: bool = False
    ):
        self._type, self._imatrix = qtype, imatrix
        self.limit = block_limit(qtype, earlier, imatrix)
        self._inherited_error = sum(map(typical_error, earlier))
        # Values near the resolution of an f16 scale are rounded worse than their type suggests.
        self._floor = 4 * self.limit.absolute
        self._preserves = row_of(qtype).preserves
        # Rounding twice can preserve order but not signs, unless the first type is as fine as Q8_0.
        coarse = [each for each in earlier if each.quantized and each.name != "Q8_0"]
        if coarse and any(row_of(each).preserves != Preserves.ORDER for each in (qtype, *coarse)):
            self._preserves = Preserves.NOTHING

    def run(self, old: Array, new: Array) -> RoundingResult:
        """Compare two matrices. For a float type, the tight limit on each block is enough."""
        errors = block_errors(old, new, self.limit)
        if not (self._type.quantized and np.isfinite(errors.noise)):
            return RoundingResult(errors, [])
        stats = self._stats(old, new)
        if stats.blocks < _MIN_BLOCKS:
            return RoundingResult(errors, [])
        measurements = [self._slope(stats)]
        if self._preserves:
            measurements.append(self._order(stats))
        if has_encoder(self._type):
            measurements += self._against_plain_encoding(old, new, stats)
        return RoundingResult(errors, measurements)

    def _stats(self, old: Array, new: Array) -> MatrixStats:
        return matrix_stats(old, new, self._type.block, self._floor, self._preserves)

    def _slope(self, stats: MatrixStats) -> Measurement:
        """Test whether the output is scaled wrongly, by linear regression.

        It is too large if its slope on the original exceeds 1. A slope under 1 proves nothing,
        since rounding alone lowers it. So the output counts as too small only if the reverse slope,
        of the original on the output, exceeds 1."""
        noise = typical_error(self._type) + self._inherited_error
        allowed = _MAX_SLOPE_ERROR + 5.0 * (noise / stats.blocks / self._type.block) ** 0.5
        energy = stats.error + 2 * stats.slope - 1  # sum(new^2) / sum(old^2)
        too_large = (stats.slope - 1) / allowed
        too_small = (stats.slope / max(energy, 1e-9) - 1) / (allowed + 0.5 * noise)
        problem = f"is {stats.slope:.2f} times the original, which rounding does not explain"
        return Measurement("data.slope", max(too_large, too_small, 0.0), problem)

    def _order(self, stats: MatrixStats) -> Measurement:
        pairs = stats.blocks * self._type.block // 2
        return Measurement(
            "data.order",
            stats.violations / (_MAX_VIOLATIONS * pairs + _SPARE_VIOLATIONS),
            f"is no rounding of the original: {stats.violations / pairs:.2%} of neighbouring "
            "values changed order or sign",
        )

    def _against_plain_encoding(
        self, old: Array, new: Array, stats: MatrixStats
    ) -> tuple[Measurement, Measurement]:
        """Test for excess noise and for zeroed columns, by comparison with the plain encoding.

        Encoding is slow, so the whole piece is encoded only if a test fails on a sample."""
        step = (old.size // _SAMPLED_VALUES) | 1  # An odd step samples every column.
        sample = np.ascontiguousarray(old.reshape(-1, self._type.block)[::step])
        noise = self._noise(stats.error, self._stats(sample, round_trip(self._type, sample)))
        # Not every type can store a zero, so a lost column is one that is small and uncorrelated.
        source, product, output = stats.columns
        lost = (product < 0.2 * source) & (output < 0.3 * source) & (len(old) >= _MIN_ROWS)
        if self._imatrix:  # An imatrix may shrink a column, but leaves it clearly correlated.
            lost &= product <= 3 * np.sqrt(source / len(old)) * np.sqrt(output)
        if noise.share > 1 or _lost_columns(source, lost).share > 1:
            plain, error = self._stats(old, round_trip(self._type, old)), stats.error
            if noise.share > 1 and self._imatrix:
                error *= self._error_ratio_without_worst_columns(old, new)
            noise = self._noise(error, plain)
            lost &= plain.columns[1] > 0.7 * plain.columns[0]  # The plain encoding keeps these.
        return noise, _lost_columns(source, lost)

    def _noise(self, error: float, plain: MatrixStats) -> Measurement:
        # Even if ggufkit encodes these values exactly, another tool may leave the typical error.
        expected = max(plain.error, typical_error(self._type)) + self._inherited_error
        allowed = _MAX_NOISE_WITH_IMATRIX if self._imatrix else _MAX_NOISE
        return Measurement(
            "data.noise",
            error / (allowed * expected),
            f"has an RMS error of {error**0.5:.1%}, where a sound {self._type.name} encoding "
            f"of the original has {expected**0.5:.1%}",
        )

    def _error_ratio_without_worst_columns(self, old: Array, new: Array) -> float:
        """Return the mean error of the best 3/4 of the columns, divided by that of all columns.

        When an imatrix fits a scale to one very important column, the neighbouring columns are
        shrunk or clipped in every row, as badly at 6 bits as at 3. That should not count as noise.
        Columns are ranked in groups of 16, the fewest values that share a scale."""
        block = self._type.block
        norms = np.square(old, dtype=float).reshape(len(old), -1, block).sum(axis=2, keepdims=True)
        errors = np.square(new - old, dtype=float).reshape(*norms.shape[:2], -1, 16).sum(axis=3)
        counted = norms > block * self._floor**2
        relative = np.divide(errors, norms, out=np.zeros_like(errors), where=counted)
        groups = np.sort(relative.sum(axis=0).ravel())
        return float(groups[: len(groups) - len(groups) // 4].mean() / groups.mean())


def _lost_columns(energies: Array, lost: Array) -> Measurement:
    return Measurement(
        "data.columns",
        float(energies[lost].sum() / energies.sum()) / _MAX_LOST_ENERGY,
        f"has lost {lost.sum():,} of its {len(lost):,} columns, from column {lost.argmax():,} on",
    )
