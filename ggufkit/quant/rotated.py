"""Rounding a matrix that is being rotated, by a calibration's Hessian or by an imatrix.

An imatrix is the diagonal S of the Hessian of the model's own columns. After a rotation H the
Hessian is `H @ S @ H`, whose diagonal is constant within each block. So weighting the columns would
gain nothing, and all that the imatrix knows lies off the diagonal, where GPTQ can use it.
"""

import functools
from collections.abc import Callable

import numpy as np

from ggufkit.container.types import TensorType
from ggufkit.kernels import Array
from ggufkit.llamacpp.rotation import hadamard
from ggufkit.quant.codec import Floats
from ggufkit.quant.gptq import Hessian, round_rows
from ggufkit.quant.prior import MAX_IMPORTANCE

_COLUMNS = 256  # are rounded at a time, which is a whole number of any type's blocks
_DAMPING = 0.1  # times the median importance
# Rotating adds a column's variance to all of its block, where float32 must still resolve the rest.
_MAX_VARIANCE = 1e4  # times the median variance


def rotated_hessian(hessian: Array, rotate: Callable[[Floats], Floats]) -> Hessian:
    """Factor a Hessian of the model's own columns, for rows that `rotate` has transformed."""
    variances = hessian.diagonal()
    factors = np.sqrt(np.minimum(_MAX_VARIANCE * np.median(variances) / variances, 1))
    capped = (hessian * factors * factors[:, None]).astype(np.float32, copy=False)
    return Hessian.of(rotate(rotate(capped).T))


def round_rotated(kind: TensorType, values: Floats, sums: Array, block: int) -> Array:
    """Encode rotated [row, column] values as [row, byte], given their unrotated imatrix entry.

    The bytes are reproducible only while BLAS is limited to one thread."""
    weights, step, parts = _damped(sums), max(_COLUMNS, block), []
    rotate = functools.partial(hadamard, block=block)
    for start in range(0, len(weights), step):
        columns = slice(start, start + step)
        hessian = rotated_hessian(np.diag(weights[columns]), rotate)
        parts.append(round_rows(kind, np.ascontiguousarray(values[:, columns]), hessian))
    return np.hstack(parts)


def remainder(sums: Array, block: int) -> float:
    """Predict the error of `round_rotated` as a fraction of plain rounding's without a rotation.

    `sums` are [expert, column]. Each column's error costs its importance, and after a rotation and
    GPTQ the geometric mean of its block's."""
    blocks = np.stack([_damped(row) for row in sums]).reshape(-1, block)
    blocks = blocks.clip(max=MAX_IMPORTANCE * np.median(blocks))  # as when measuring sensitivities
    return float(np.exp(np.log(blocks).mean(axis=1)).mean() / blocks.mean())


def _damped(sums: Array) -> Array:
    """Scale one expert's sums to a median of about 1, and keep them away from 0."""
    typical = float(np.median(sums[sums > 0])) if sums.any() else 1.0
    return sums.astype(np.float64) / typical + _DAMPING
