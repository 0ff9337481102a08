"""Encoding with the error measured, by decoding what was written."""

from dataclasses import dataclass

import numpy as np

from ggufkit.container.types import TensorType
from ggufkit.kernels import Array, kernel
from ggufkit.quant import codec
from ggufkit.quant import simd as v
from ggufkit.quant.codec import EVEN, SAFE_SQUARES, Floats, Importance
from ggufkit.quant.formats import TYPICAL_ERRORS
from ggufkit.quant.simd import LANES

# Making up for the shrinkage of coarse types.
#
# The rounding with the least error is shorter than its source, by about its own squared error. That
# bias has one sign in every layer, so it adds up where noise would cancel, and costs more. Columns
# that matter most are rounded closely and do not shrink, so the rest are stretched before encoding.


# On SmolLM2 this takes 5 to 8% off the KL divergence of these types, and none off that of others.
# With feedback it takes off 12 to 14%, and 3% at IQ3_S.
WITH_AN_IMATRIX = frozenset(("IQ2_XXS", "IQ2_XS", "IQ2_S"))
_OF_THE_ERROR = 0.8
_HEAVY = 3.0  # times the median importance: a column that gets half the stretch


def stretch_of(kind: TensorType, importance: Array) -> Array:
    """A factor for each column."""
    heavy = _HEAVY * np.median(importance)
    return np.asarray(
        1 + _OF_THE_ERROR * TYPICAL_ERRORS[kind.name] / (1 + importance / heavy), np.float32
    )


SLICE = 1 << 17  # values to convert at a time, so that they stay in the processor's cache
_SUMMED_AS_F32 = 1024


@dataclass(frozen=True)
class Loss:
    """Sums of squares: of the values, and of what encoding changed."""

    signal: float = 0.0
    noise: float = 0.0

    def __add__(self, other: "Loss") -> "Loss":
        return Loss(self.signal + other.signal, self.noise + other.noise)


class NotFiniteError(Exception):
    """NaN or Inf in one row of a matrix. Callers add their own offset, and name the tensor."""

    def __init__(self, row: int) -> None:
        self.row = row


def require_finite(rows: Floats, first_row: int = 0) -> None:
    if not (finite := np.isfinite(rows).all(axis=1)).all():
        raise NotFiniteError(first_row + int(finite.argmin()))


def surely_in_range(values: Floats) -> bool:
    """Quickly tells that values are finite and fit every type. False is only a doubt."""
    return bool(_squares(values, values)[0] <= SAFE_SQUARES)


def encode_measured(
    kind: TensorType,
    values: Floats,
    out: Array,
    importance: Importance = EVEN,
    stretch: Array | None = None,
) -> Loss | None:
    """Encode into `out`. None if any value is NaN or Inf."""
    values = values.reshape(-1)
    aimed_at = values if stretch is None else values.reshape(-1, len(stretch)) * stretch
    loss = loss_between(values, codec.decode(kind, codec.encode(kind, aimed_at, importance, out)))
    return loss if np.isfinite(loss.signal) else None


def loss_between(values: Floats, decoded: Floats) -> Loss:
    signal, noise = _squares(values, decoded)
    if np.isfinite(signal + noise):
        return Loss(signal, noise)
    with np.errstate(invalid="ignore"):
        wide = values.astype(np.float64)  # they may be finite, but too large to square in 32 bits
        return Loss(float(wide @ wide), float(np.square(wide - decoded).sum()))


def convert_rows(
    source: TensorType,
    rows: Array,
    target: TensorType,
    importance: Importance = EVEN,
    out: Array | None = None,
) -> tuple[Array, Loss]:
    """[row, byte] of one type to [row, byte] of another."""
    width = rows.shape[1] // source.size * source.block
    if out is None:
        out = np.empty((len(rows), target.nbytes([width])), np.uint8)
    step, loss = max(SLICE // width // LANES, 1) * LANES, Loss()
    stretched = target.name in WITH_AN_IMATRIX and not importance.even
    stretch = stretch_of(target, importance.weights[:width]) if stretched else None
    for start in range(0, len(rows), step):
        values, place = codec.decode(source, rows[start : start + step]), out[start : start + step]
        measured = encode_measured(target, values, place.ravel(), importance, stretch)
        if measured is None:
            require_finite(values.reshape(-1, width), start)
        loss += measured or Loss()
    return out, loss


@kernel
def _squares(values: Array, decoded: Array) -> tuple[float, float]:
    signal = noise = 0.0
    whole = len(values) // LANES * LANES
    for start in range(0, whole, _SUMMED_AS_F32):
        xx, ee = v.floats(0.0), v.floats(0.0)
        for i in range(start, min(start + _SUMMED_AS_F32, whole), LANES):
            x = v.load(values, i)
            error = x - v.load(decoded, i)
            xx, ee = xx + x * x, ee + error * error
        signal, noise = signal + v.total(xx), noise + v.total(ee)
    for i in range(whole, len(values)):
        signal += values[i] ** 2
        noise += (values[i] - decoded[i]) ** 2
    return signal, noise
