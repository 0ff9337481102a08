"""Estimating the error that each type would leave in a tensor, by encoding a few of its rows.

A single huge value ruins its whole block, and a few rows would seldom show it. So the whole tensor
is searched for such values, and the rows that have them are sampled apart from the others.
"""

import heapq
import logging
from collections.abc import Iterable, Sequence

import numpy as np

from ggufkit.container.files import File
from ggufkit.container.header import Tensor
from ggufkit.container.model import Model
from ggufkit.container.types import TensorType
from ggufkit.kernels import Array
from ggufkit.quant import codec, prior
from ggufkit.quant.budget import Distortion
from ggufkit.quant.codec import EVEN, Floats, Importance, NotFiniteError
from ggufkit.quant.formats import TYPICAL_ERRORS
from ggufkit.quant.policy import OUTPUT, TOKENS
from ggufkit.quant.prior import MAX_IMPORTANCE
from ggufkit.quant.tiles import TILE
from ggufkit.units import round_up

_VALUES, _LEAST_ROWS = 1 << 14, 16  # in a sample
_SEARCHED_AT_ONCE = 1 << 18  # values
# A value is huge at this many times the size that nine in ten stay below. For normally distributed
# weights that is a hundred standard deviations.
_HUGE = 60.0
_ABNORMAL = 100.0  # times that again: a weight that is likely to swamp its layer's other outputs
# A block of inputs has its largest square at about this many times its mean, before any outlier.
_PEAKS = {32: 4.5, 256: 8.0}
_OUTPUT_NORM = "output_norm.weight"
log = logging.getLogger(__name__)


def sampled_errors(
    tensor: Tensor, kinds: Sequence[TensorType], sums: Array | None
) -> dict[TensorType, Distortion]:
    """Return each type's relative squared error on a tensor, weighted by the imatrix's `sums` if
    there are any. A type that cannot hold the values is left out, unless none can. Raise
    NotFiniteError for NaN or Inf."""
    rows, shares, limit = _sample(tensor)
    values = _read_finite_rows(tensor, rows).reshape(-1)
    importance, weights = EVEN, np.ones(len(values), np.float32)
    if sums is not None:
        own = (
            np.resize(Importance.of(sums[row * len(sums) // tensor.rows]).weights, tensor.width)
            for row in rows
        )
        weights = np.concatenate(list(own))
        importance = Importance(np.resize(weights, round_up(len(weights), TILE)), even=False)
    weights = weights.clip(max=MAX_IMPORTANCE * np.median(weights))
    weights /= weights.mean()
    input_errors = {n: _input_error(weights, n) for n in _PEAKS if tensor.width % n == 0}

    # A huge value is no part of the signal, or it would make every error look small. Its own error
    # counts as that of a value at the limit would.
    squares, shares = np.square(values, dtype=np.float64), np.repeat(shares, tensor.width)
    huge = squares > limit**2
    signal = float(squares[~huge] @ shares[~huge])
    shares[huge] *= limit**2 / squares[huge]
    fitting = [k for k in kinds if k == tensor.type or codec.out_of_range(k, values) is None]
    errors = {}
    for kind in fitting or kinds:
        error = 0.0
        if kind != tensor.type:
            miss = values - codec.decode(kind, codec.encode(kind, values, importance))
            noise = float(np.square(miss, dtype=np.float64) @ (weights * shares))
            error = noise / signal if signal else TYPICAL_ERRORS[kind.name]
        input_block = 32 if 1 < kind.block < 256 else kind.block
        errors[kind] = Distortion(error, input_errors.get(input_block, 0.0))
    return errors


def output_sensitivity(model: Model) -> dict[str, float]:
    """Estimate the sensitivity of the matrix that gives the logits, from the norm before it."""
    matrix = model.tensors.get(OUTPUT) or model.tensors.get(TOKENS)
    norm = model.tensors.get(_OUTPUT_NORM)
    if not matrix or not norm or not all(t.type.known and t.rows for t in (matrix, norm)):
        return {}
    gains = _read_rows(norm, [0])
    sizes = np.mean(np.square(_read_rows(matrix, _spread_rows(matrix)), dtype=np.float64), axis=1)
    scale = model.parameters.number("logit_scale", 1.0)
    estimate = prior.estimate_output_sensitivity(float(np.median(sizes)), gains.ravel(), scale)
    return {matrix.name: estimate} if np.isfinite(estimate) else {}


def _spread_rows(tensor: Tensor) -> Array:
    """Return the numbers of some rows that are spread evenly over a tensor."""
    count = min(max(_VALUES // tensor.width, _LEAST_ROWS), tensor.rows)
    rows = (2 * np.arange(count) + 1) * tensor.rows // (2 * count)
    return (rows + 7 * np.arange(count)) % tensor.rows  # to vary the position within a head


def _sample(tensor: Tensor) -> tuple[Array, Array, float]:
    """Return some rows, how many rows each stands for, and the size above which a value is huge.
    If the evenly spread rows are all zeros, a huge value has nothing to ruin."""
    rows = _spread_rows(tensor)
    sizes = np.abs(_read_finite_rows(tensor, rows))
    if not sizes.any():
        return rows, np.ones(len(rows)), 0.0
    limit = _HUGE * float(np.quantile(sizes[sizes > 0], 0.9))
    worst, count = _rows_with_huge_values(tensor, limit)
    usual = rows[sizes.max(axis=1) <= np.float64(limit)]
    strata = ((usual, tensor.rows - count), (worst, count))
    shares = [total / len(some) for some, total in strata for _ in some]
    return np.array([*usual, *worst]), np.array(shares), limit


def _rows_with_huge_values(tensor: Tensor, limit: float) -> tuple[list[int], int]:
    """Return the rows with the largest values above `limit`, and the count of all such rows."""
    step = max(_SEARCHED_AT_ONCE // tensor.width, 1)
    worst: list[tuple[float, int]] = []
    count = 0
    with File(tensor.path) as file:
        for first in range(0, tensor.rows, step):
            size = min(step, tensor.rows - first) * tensor.row_bytes
            data = file.read(tensor.offset + first * tensor.row_bytes, size)
            values = codec.decode(tensor.type, np.frombuffer(data, np.uint8))
            if -limit <= float(values.min()) and float(values.max()) <= limit:  # NaN is neither
                continue
            values = values.reshape(-1, tensor.width)
            codec.require_finite(values, first)
            peaks = np.abs(values).max(axis=1)
            rows = np.flatnonzero(peaks > np.float64(limit))
            found = zip(peaks[rows].tolist(), (first + rows).tolist(), strict=True)
            worst, count = heapq.nlargest(_LEAST_ROWS, [*worst, *found]), count + len(rows)
    if worst and worst[0][0] > _ABNORMAL * limit:
        log.warning(
            "%s holds a value of size %.3g, where most are below %.2g. A model with such a weight "
            "can lose far more than is predicted, whatever its types. `ggufkit verify` measures it",
            *(tensor.name, worst[0][0], limit / _HUGE),
        )
    return [row for _, row in worst], count


def _read_rows(tensor: Tensor, rows: Iterable[int]) -> Floats:
    with File(tensor.path) as file:
        size = tensor.row_bytes
        data = b"".join(file.read(tensor.offset + int(row) * size, size) for row in rows)
    return codec.decode(tensor.type, np.frombuffer(data, np.uint8)).reshape(-1, tensor.width)


def _read_finite_rows(tensor: Tensor, rows: Array) -> Floats:
    values = _read_rows(tensor, rows)
    if not (finite := np.isfinite(values).all(axis=1)).all():
        raise NotFiniteError(int(rows[finite.argmin()]))
    return values


def _input_error(weights: Floats, block: int) -> float:
    """Return the error from llama.cpp rounding the inputs to 8 bits, in blocks as long as the
    weights' own. Where a few inputs are large, it is as much as that of 6-bit weights."""
    blocks = weights.reshape(-1, block)
    peak = float(np.mean(_PEAKS[block] * blocks.mean(axis=1) + blocks.max(axis=1)))  # squared
    return peak / 127**2 / 12  # rounding leaves a twelfth of a squared step
