"""Floats to blocks and back, for any type and any number of whole blocks."""

import functools
import importlib
import math
import re
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ggufkit.container.tensors import TABLE
from ggufkit.container.types import TensorType
from ggufkit.errors import UsageError
from ggufkit.kernels import Array
from ggufkit.quant import trellis
from ggufkit.quant.formats import FORMATS, is_trellis
from ggufkit.quant.simd import LANES
from ggufkit.quant.tiles import MAX_HALF, TILE

# Decoders for the types that ggufkit does not encode: the gguf package's, and those it lacks.


_PLAIN = {"I8": "<i1", "I16": "<i2", "I32": "<i4", "I64": "<i8", "F64": "<f8"}


def decode_other(kind: TensorType, data: Array) -> Array:
    """`data` is a byte vector of whole blocks."""
    if kind.name in _PLAIN:
        return data.view(_PLAIN[kind.name]).astype(np.float32)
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
    values: Array = d.astype(np.float32) * levels
    return values


Floats = NDArray[np.float32]
_LEAST_IMPORTANCE = 1e-4  # of the mean; a value that no text reached still counts a little


@functools.cache
def _kernel(verb: str, type_name: str) -> Callable[..., None]:
    row = FORMATS[type_name]
    module = importlib.import_module(f"{__package__}.{row.module}")
    suffix = "_" + row.name.lower().replace("8_e4m3", "p8") if row.module == "floats" else ""
    found: Callable[..., None] = getattr(module, verb + suffix)
    return found


@dataclass(frozen=True)
class Importance:
    """How much each value of a row matters, laid out for the encoders."""

    weights: Floats  # whole rows and whole tiles
    even: bool

    @classmethod
    def of(cls, row: Array) -> "Importance":
        mean = row.mean(dtype=np.float64)
        if not mean > 0 or row.min() == row.max():
            return EVEN
        weights = np.maximum(row / mean, _LEAST_IMPORTANCE).astype(np.float32)
        return cls(np.tile(weights, math.lcm(len(row), TILE) // len(row)), even=False)


EVEN = Importance(np.ones(TILE, np.float32), even=True)


def encode(
    kind: TensorType, values: Floats, importance: Importance = EVEN, out: Array | None = None
) -> Array:
    """`values` starts at the start of a row. Those beyond the type's range saturate, and NaN and
    Inf give finite nonsense, so check for them."""
    values = values.reshape(-1)
    if out is None:
        out = np.empty(kind.nbytes(values.shape), np.uint8)
    assert kind.fits(len(values)) and len(out) == kind.nbytes(values.shape)
    if is_trellis(kind):
        trellis.encode(kind, values, out)
        return out
    encoder, whole = _kernel("encode", kind.name), len(values) // TILE * TILE
    weights, cut = importance.weights, kind.nbytes([whole])
    encoder(values[:whole], weights, not importance.even, out[:cut])
    if whole < len(values):
        padded, last = np.zeros(TILE, np.float32), np.empty(kind.nbytes([TILE]), np.uint8)
        padded[: len(values) - whole] = values[whole:]
        encoder(padded, weights[whole % len(weights) :], not importance.even, last)
        out[cut:] = last[: len(out) - cut]
    return out


def decode(kind: TensorType, data: Array, out: Floats | None = None) -> Floats:
    """`data` holds whole blocks, as bytes. The result is flat."""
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
            out[:] = decode_other(kind, data).reshape(-1) if count else 0
        return out
    decoder, whole = _kernel("decode", kind.name), count // LANES * LANES
    decoder(data[: kind.nbytes([whole])], out[:whole])
    if whole < count:
        padded, last = np.zeros(kind.nbytes([LANES]), np.uint8), np.empty(LANES, np.float32)
        padded[: kind.nbytes([count - whole])] = data[kind.nbytes([whole]) :]
        decoder(padded, last)
        out[whole:] = last[: count - whole]
    return out


# Finding values that are too large for a type.
#
# Most types store their scales as F16, and an encoder clamps a scale that overflows. How large a
# value that allows depends on the type, and on the other values in the block. But rounding is alike
# at every power of two, so a block is out of range if a smaller copy of it is rounded much better.


SAFE_SQUARES = MAX_HALF**2  # values whose squares add up to no more fit every type
_SAFE_EXPONENT = 10  # of the largest value in a smaller copy
_MUCH_WORSE = 2.0  # times the squared error


def out_of_range(kind: TensorType, values: Floats) -> float | None:
    """Returns the largest finite value that `kind` cannot hold, if there is one."""
    blocks = values.reshape(-1, kind.block)
    peaks = np.abs(blocks).max(axis=1)
    large = (peaks > MAX_HALF) & np.isfinite(peaks)
    if not large.any():
        return None
    blocks, peaks = blocks[large], peaks[large]
    shifts = np.frexp(peaks)[1] - _SAFE_EXPONENT
    smaller = np.ldexp(blocks, -shifts[:, None])
    possible = np.ldexp(_squared_errors(kind, smaller), 2 * shifts)
    sound = _squared_errors(kind, blocks) <= _MUCH_WORSE * possible
    return None if sound.all() else float(peaks[~sound].max())


def require_in_range(kind: TensorType, values: Floats, name: str) -> None:
    """Raises UsageError if some of these values of the tensor `name` do not fit `kind`."""
    if (value := out_of_range(kind, values)) is not None:
        raise beyond_range(name, kind.name, f"holds a value of size {value:.3g}, which is")


def beyond_range(name: str, type_name: str, finding: str) -> UsageError:
    keep = "--table-type keep" if name == TABLE else f"--tensor-type '^{re.escape(name)}$=keep'"
    return UsageError(
        f"{name} {finding} beyond the range of {type_name}",
        f"Keep its type with {keep}, or choose BF16 or F32, which hold any value",
    )


def _squared_errors(kind: TensorType, blocks: Floats) -> Array:
    decoded = decode(kind, encode(kind, blocks)).reshape(blocks.shape)
    errors: Array = np.square(decoded.astype(np.float64) - blocks).sum(axis=1)
    return errors
