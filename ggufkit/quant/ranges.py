"""Finding values that are too large for a type.

Most types store their scales as F16, and an encoder clamps a scale that overflows. How large a
value that allows depends on the type, and on the other values in the block. But rounding is alike
at every power of two, so a block is out of range if a smaller copy of it is rounded much better.
"""

import re

import numpy as np

from ggufkit.container.roles import TABLE
from ggufkit.container.types import TensorType
from ggufkit.errors import UsageError
from ggufkit.kernels import Array
from ggufkit.quant import codec
from ggufkit.quant.codec import Floats
from ggufkit.quant.tiles import MAX_HALF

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
        f"{name} {finding} beyond the range of {type_name}. Keep its type with {keep}, or "
        "choose BF16 or F32, which hold any value"
    )


def _squared_errors(kind: TensorType, blocks: Floats) -> Array:
    decoded = codec.decode(kind, codec.encode(kind, blocks)).reshape(blocks.shape)
    errors: Array = np.square(decoded.astype(np.float64) - blocks).sum(axis=1)
    return errors
