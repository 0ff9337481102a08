"""Using an imatrix on a matrix that is being rotated.

An imatrix is the diagonal S of the Hessian of the model's own columns. After a rotation H the
Hessian is `H @ S @ H`, whose diagonal is constant within each block. So weighting the columns would
gain nothing, and all that the imatrix knows lies off the diagonal, where GPTQ can use it.
"""

import numpy as np

from ggufkit.container.types import TensorType
from ggufkit.kernels import Array
from ggufkit.llamacpp.rotation import hadamard
from ggufkit.quant.codec import Floats
from ggufkit.quant.gptq import Hessian, round_rows
from ggufkit.quant.prior import MAX_IMPORTANCE

_COLUMNS = 256  # are rounded at a time, which is a whole number of any type's blocks
_DAMPING, _CAP = 0.1, 1e4  # times the median importance, so that float32 can factor the Hessian


def round_rotated(kind: TensorType, values: Floats, sums: Array, block: int) -> Array:
    """Encode rotated [row, column] values as [row, byte], given their unrotated imatrix entry.

    The bytes are reproducible only while BLAS is limited to one thread."""
    weights, step, parts = _damped(sums), max(_COLUMNS, block), []
    for start in range(0, len(weights), step):
        columns = slice(start, start + step)
        hessian = Hessian.of(hadamard(hadamard(np.diag(weights[columns]), block).T, block))
        parts.append(round_rows(kind, np.ascontiguousarray(values[:, columns]), hessian))
    return np.hstack(parts)


def remainder(sums: Array, block: int) -> float:
    """Predict the error of `round_rotated` as a fraction of plain rounding's without a rotation.

    `sums` are [expert, column]. Each column's error costs its importance, and after a rotation and
    GPTQ the geometric mean of its block's."""
    blocks = np.stack([_damped(row) for row in sums]).reshape(-1, block)
    blocks = blocks.clip(max=MAX_IMPORTANCE * np.median(blocks))  # as when measuring sensitivities
    return float(np.exp(np.log(blocks).mean(axis=1)).mean() / blocks.mean())


def _damped(sums: Array) -> Floats:
    """Scale one expert's sums to a median of about 1, and bound their range."""
    typical = float(np.median(sums[sums > 0])) if sums.any() else 1.0
    return np.asarray((sums.astype(np.float64) / typical).clip(max=_CAP) + _DAMPING, np.float32)
