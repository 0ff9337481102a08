"""Encoding floats as blocks of any tensor type, decoding them, and measuring the error."""

import functools
import importlib
import math
import re
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ggufkit.container.tensors import TABLE
from ggufkit.container.types import TensorType
from ggufkit.errors import UsageError
from ggufkit.kernels import Array, kernel
from ggufkit.quant import simd as v
from ggufkit.quant.formats import FORMATS, TYPICAL_ERRORS, is_trellis, row_of
from ggufkit.quant.layout import Kernels
from ggufkit.quant.simd import LANES
from ggufkit.quant.tiles import MAX_HALF, TILE
from ggufkit.quant.types import trellis

Floats = NDArray[np.float32]
SLICE = 1 << 17  # values to convert at a time, so that they stay in the processor's cache
SAFE_SQUARES = MAX_HALF**2  # a sum of squares up to this proves that the values fit every type
_MIN_IMPORTANCE = 1e-4  # times the mean, so that a column with no activations still counts
_PLAIN_TYPES = {"I8": "<i1", "I16": "<i2", "I32": "<i4", "I64": "<i8", "F64": "<f8"}
_SUMMED_AS_F32 = 1024  # values summed in float32, before the sum is added to a float64
_SHRINKAGE = 0.8  # the fraction of a type's typical squared error that is corrected
_IMPORTANT = 3.0  # a column of this many times the median importance gets half as much
_SAFE_EXPONENT = 10  # every type can represent values of up to 2 to this power
_MUCH_WORSE = 2.0  # the growth in squared error that shows a block to be out of range


@functools.cache
def kernels_of(type_name: str) -> Kernels:
    """Import a type's module from quant/types/, and return its encoder, decoder and bit layout."""
    module = importlib.import_module(f"ggufkit.quant.types.{FORMATS[type_name].module}")
    kernels: Kernels = getattr(module, type_name)
    return kernels


@dataclass(frozen=True)
class Importance:
    """The weight of each column's squared error, in the form that the encoders take."""

    weights: Floats  # with a mean of 1, and repeated to a multiple of 512 values
    even: bool  # all weights are equal, as without an imatrix

    @classmethod
    def of(cls, row: Array) -> "Importance":
        """Normalize one row of an imatrix, or the diagonal of a Hessian, for the encoders."""
        mean = row.mean(dtype=np.float64)
        if not mean > 0 or row.min() == row.max():
            return EQUAL_IMPORTANCE
        weights = np.maximum(row / mean, _MIN_IMPORTANCE).astype(np.float32)
        return cls(np.tile(weights, math.lcm(len(row), TILE) // len(row)), even=False)


EQUAL_IMPORTANCE = Importance(np.ones(TILE, np.float32), even=True)


def encode(
    kind: TensorType,
    values: Floats,
    importance: Importance = EQUAL_IMPORTANCE,
    out: Array | None = None,
) -> Array:
    """Encode floats as a flat array of bytes. They must be whole blocks, and begin at the start of
    a row. Values beyond the type's range saturate. NaN and Inf become arbitrary finite values."""
    values = values.reshape(-1)
    if out is None:
        out = np.empty(kind.nbytes(values.shape), np.uint8)
    assert kind.fits(len(values)) and len(out) == kind.nbytes(values.shape)
    if is_trellis(kind):
        trellis.encode(kind, values, out)
        return out
    encoder, whole = kernels_of(kind.name).encode, len(values) // TILE * TILE
    assert encoder
    weights, whole_bytes = importance.weights, kind.nbytes([whole])
    encoder(values[:whole], weights, not importance.even, out[:whole_bytes])
    if whole < len(values):
        padded, last = np.zeros(TILE, np.float32), np.empty(kind.nbytes([TILE]), np.uint8)
        padded[: len(values) - whole] = values[whole:]
        encoder(padded, weights[whole % len(weights) :], not importance.even, last)
        out[whole_bytes:] = last[: len(out) - whole_bytes]
    return out


def decode(kind: TensorType, data: Array, out: Floats | None = None) -> Floats:
    """Decode the bytes of whole blocks as a flat array of floats."""
    data = np.ascontiguousarray(data).reshape(-1)
    count = len(data) // kind.size * kind.block
    if out is None:
        out = np.empty(count, np.float32)
    assert len(data) % kind.size == 0 and len(out) == count
    if is_trellis(kind):
        trellis.decode(kind, data, out)
        return out
    if kind.name not in FORMATS:
        with np.errstate(all="ignore"):
            out[:] = _decode_without_kernel(kind, data).reshape(-1) if count else 0
        return out
    decoder, whole = kernels_of(kind.name).decode, count // LANES * LANES
    decoder(data[: kind.nbytes([whole])], out[:whole])
    if whole < count:
        padded, last = np.zeros(kind.nbytes([LANES]), np.uint8), np.empty(LANES, np.float32)
        padded[: kind.nbytes([count - whole])] = data[kind.nbytes([whole]) :]
        decoder(padded, last)
        out[whole:] = last[: count - whole]
    return out


def _decode_without_kernel(kind: TensorType, data: Array) -> Array:
    """Decode a type that is not in FORMATS, with the gguf package or else with NumPy."""
    if kind.name in _PLAIN_TYPES:
        return data.view(_PLAIN_TYPES[kind.name]).astype(np.float32)
    blocks = data.reshape(-1, kind.size)
    scale_size = 4 if kind.name == "Q8_K" else 2
    d = blocks[:, :scale_size].view(f"<f{scale_size}")
    match kind.name:
        case "Q8_1" | "Q8_K":  # the scale, in Q8_1 a sum, then signed bytes
            levels = blocks[:, 4 : 4 + kind.block].view(np.int8)
        case "Q1_0":  # the scale, then a bit for each value: -1 or 1
            levels = 2 * np.unpackbits(blocks[:, 2:], axis=1, bitorder="little").view(np.int8) - 1
        case _:
            import gguf

            return gguf.dequantize(blocks, gguf.GGMLQuantizationType(kind.id))
    return np.asarray(d.astype(np.float32) * levels)


# ---- Converting, with the error measured ----


@dataclass(frozen=True)
class Loss:
    """The size of a quantization error: `noise / signal` is the relative squared error."""

    signal: float = 0.0  # the sum of the squared values
    noise: float = 0.0  # the sum of the squared errors

    def __add__(self, other: "Loss") -> "Loss":
        return Loss(self.signal + other.signal, self.noise + other.noise)


class NotFiniteError(Exception):
    """A matrix has NaN or Inf in row `row`, counted from the first of the rows that were passed in.
    The caller turns this into an error message that names the tensor."""

    def __init__(self, row: int) -> None:
        self.row = row


def require_finite(rows: Floats, first_row: int = 0) -> None:
    if not (finite := np.isfinite(rows).all(axis=1)).all():
        raise NotFiniteError(first_row + int(finite.argmin()))


def convert_rows(
    source: TensorType,
    rows: Array,
    target: TensorType,
    importance: Importance = EQUAL_IMPORTANCE,
    out: Array | None = None,
) -> tuple[Array, Loss]:
    """Convert rows from one tensor type to another, and measure the error. Both the input and the
    output are [row, byte]. Raise NotFiniteError for NaN or Inf."""
    width = rows.shape[1] // source.size * source.block
    if out is None:
        out = np.empty((len(rows), target.nbytes([width])), np.uint8)
    chunk_rows, loss = max(SLICE // width // LANES, 1) * LANES, Loss()
    shrinks = row_of(target).shrinks and not importance.even
    correction = shrinkage_correction(target, importance.weights[:width]) if shrinks else None
    for start in range(0, len(rows), chunk_rows):
        chunk = slice(start, start + chunk_rows)
        values = decode(source, rows[chunk])
        measured = encode_measured(target, values, out[chunk].ravel(), importance, correction)
        if measured is None:
            require_finite(values.reshape(-1, width), start)
        loss += measured or Loss()
    return out, loss


def shrinkage_correction(kind: TensorType, importance: Array) -> Array:
    """Return a factor above 1 for each column, by which to scale values before a low-bit encoding.

    A least-squares rounding has a smaller norm than its source, by about its relative squared
    error. This shrinkage has the same sign in every layer, so it accumulates, whereas noise would
    cancel. The most important columns are rounded accurately and do not shrink, so their factor
    stays near 1.

    On SmolLM2 with an imatrix, this lowers the KL divergence of the IQ2 types by 5 to 8%, and that
    of other types not at all. With GPTQ it lowers it by 12 to 14%, and by 3% at IQ3_S.
    """
    important = _IMPORTANT * np.median(importance)
    extra = _SHRINKAGE * TYPICAL_ERRORS[kind.name] / (1 + importance / important)
    return np.asarray(1 + extra, np.float32)


def encode_measured(
    kind: TensorType,
    values: Floats,
    out: Array,
    importance: Importance = EQUAL_IMPORTANCE,
    correction: Array | None = None,
) -> Loss | None:
    """Encode values into `out` and return the error, or None if any value is NaN or Inf. The error
    is measured against the values without `correction`, which is from `shrinkage_correction`."""
    values = values.reshape(-1)
    corrected = values if correction is None else values.reshape(-1, len(correction)) * correction
    loss = loss_between(values, decode(kind, encode(kind, corrected, importance, out)))
    return loss if np.isfinite(loss.signal) else None


def loss_between(values: Floats, decoded: Floats) -> Loss:
    signal, noise = _sums_of_squares(values, decoded)
    if np.isfinite(signal + noise):
        return Loss(signal, noise)
    with np.errstate(invalid="ignore"):
        wide = values.astype(np.float64)  # they may be finite, but too large to square in 32 bits
        return Loss(float(wide @ wide), float(np.square(wide - decoded).sum()))


@kernel
def _sums_of_squares(values: Array, decoded: Array) -> tuple[float, float]:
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


# ---- Values that are too large for a type ----


def surely_in_range(values: Floats) -> bool:
    """Check quickly that the values are finite and fit every type. False is inconclusive."""
    return bool(_sums_of_squares(values, values)[0] <= SAFE_SQUARES)


def out_of_range(kind: TensorType, values: Floats) -> float | None:
    """Return the largest finite magnitude in `values` that is beyond a type's range, or None.

    An encoder clamps a scale that overflows its f16, and the magnitude at which that happens
    depends on the type and on the rest of the block. So the range is found by experiment. Scaling a
    block by a power of two does not change its relative error unless something was clamped. A block
    is therefore out of range if a scaled-down copy has a much smaller relative error.
    """
    blocks = values.reshape(-1, kind.block)
    peaks = np.abs(blocks).max(axis=1)
    large = (peaks > MAX_HALF) & np.isfinite(peaks)
    if not large.any():
        return None
    blocks, peaks = blocks[large], peaks[large]
    shifts = np.frexp(peaks)[1] - _SAFE_EXPONENT
    smaller = np.ldexp(blocks, -shifts[:, None])
    unclamped = np.ldexp(_squared_errors(kind, smaller), 2 * shifts)
    in_range = _squared_errors(kind, blocks) <= _MUCH_WORSE * unclamped
    return None if in_range.all() else float(peaks[~in_range].max())


def _squared_errors(kind: TensorType, blocks: Floats) -> Array:
    decoded = decode(kind, encode(kind, blocks)).reshape(blocks.shape)
    return np.asarray(np.square(decoded.astype(np.float64) - blocks).sum(axis=1))


def require_in_range(kind: TensorType, values: Floats, name: str) -> None:
    """Raise UsageError if some of these values of the tensor `name` are too large for a type."""
    if (value := out_of_range(kind, values)) is not None:
        raise beyond_range(name, kind.name, f"holds a value of size {value:.3g}, which is")


def beyond_range(name: str, type_name: str, finding: str) -> UsageError:
    """Return the error for a tensor whose values are too large for a type. Its message is "<name>
    <finding> beyond the range of <type_name>", followed by the remedy."""
    keep = "--table-type keep" if name == TABLE else f"--tensor-type '^{re.escape(name)}$=keep'"
    return UsageError(
        f"{name} {finding} beyond the range of {type_name}",
        f"Keep its type with {keep}, or choose BF16 or F32, which hold any value",
    )
