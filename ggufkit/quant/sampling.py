"""Estimating the error that each type would leave in a tensor, by encoding a few of its rows.

One outlier inflates the scale and the error of its whole block, and a small sample would seldom
include it. So the whole tensor is scanned for outliers, and the rows that have them are sampled
separately from the others.
"""

import heapq
import logging
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from ggufkit.container.files import File
from ggufkit.container.header import Tensor
from ggufkit.container.model import Model
from ggufkit.container.types import TensorType
from ggufkit.kernels import Array
from ggufkit.llamacpp.rotation import UNROTATED, Rotation
from ggufkit.quant import codec, prior
from ggufkit.quant.budget import Distortion
from ggufkit.quant.codec import EQUAL_IMPORTANCE, Floats, Importance, NotFiniteError
from ggufkit.quant.formats import TYPICAL_ERRORS
from ggufkit.quant.policy import OUTPUT, TOKENS
from ggufkit.quant.prior import MAX_IMPORTANCE
from ggufkit.quant.tiles import TILE
from ggufkit.units import round_up

_VALUES, _MIN_ROWS = 1 << 14, 16  # a sample has about 2^14 values, but at least 16 rows
_SEARCHED_AT_ONCE = 1 << 18  # values
# An outlier is more than this many times the 90th percentile of the magnitudes. For normally
# distributed weights, that is a hundred standard deviations.
_OUTLIER = 60.0
_EXTREME = 100.0  # times the outlier limit: such a weight may swamp its layer's other outputs
# By block length, the ratio of a block's largest squared activation to its mean, without outliers.
_PEAKS = {32: 4.5, 256: 8.0}
INPUT_BLOCKS = tuple(_PEAKS)
ROUNDING_TO_8_BITS = 1 / 127**2 / 12  # the error's variance over the block's largest squared value
_OUTPUT_NORM = "output_norm.weight"
log = logging.getLogger(__name__)


def sampled_errors(
    tensor: Tensor,
    kinds: Sequence[TensorType],
    sums: Array | None,
    rotation: Rotation = UNROTATED,
    measured: Mapping[int, float] | None = None,
) -> dict[TensorType, Distortion]:
    """Return each type's relative squared error on a tensor, weighted by the imatrix's `sums` if
    there are any. `rotation` is applied to both first. `measured` has the errors from rounding the
    tensor's input, which are otherwise estimated. A type that cannot hold the values is left out,
    unless none can. Raise NotFiniteError for NaN or Inf."""
    rows, shares, limit = _stratified_sample(tensor)
    values = rotation.apply(tensor.name, _read_finite_rows(tensor, rows)).reshape(-1)
    importance, weights = EQUAL_IMPORTANCE, np.ones(len(values), np.float32)
    if sums is not None:
        sums = rotation.importance(tensor.name, sums)
        by_row = [Importance.of(sums[expert]) for expert in rows * len(sums) // tensor.rows]
        weights = np.concatenate([np.resize(each.weights, tensor.width) for each in by_row])
        importance = Importance(np.resize(weights, round_up(len(weights), TILE)), even=False)
    weights = weights.clip(max=MAX_IMPORTANCE * np.median(weights))
    weights /= weights.mean()
    input_errors = {n: _input_error(weights, n) for n in _PEAKS if tensor.width % n == 0}
    input_errors |= measured or {}

    # Outliers are left out of the signal, or they would make every relative error look small. An
    # outlier's own error is scaled down to that of a value at the limit.
    squares, shares = np.square(values, dtype=np.float64), np.repeat(shares, tensor.width)
    outliers = squares > limit**2
    signal = float(squares[~outliers] @ shares[~outliers])
    shares[outliers] *= limit**2 / squares[outliers]
    fitting = [k for k in kinds if k == tensor.type or codec.out_of_range(k, values) is None]
    errors = {}
    for kind in fitting or kinds:
        error = 0.0
        if kind != tensor.type:
            residual = values - codec.decode(kind, codec.encode(kind, values, importance))
            noise = float(np.square(residual, dtype=np.float64) @ (weights * shares))
            error = noise / signal if signal else TYPICAL_ERRORS[kind.name]
        # llama.cpp rounds activations in blocks of 256 if the weights' are, and otherwise of 32.
        input_block = 32 if 1 < kind.block < 256 else kind.block
        errors[kind] = Distortion(error, input_errors.get(input_block, 0.0))
    return errors


def output_sensitivity(model: Model) -> dict[str, float]:
    """Estimate the output matrix's sensitivity from a sample of its rows and the final norm. Return
    it by tensor name, or nothing if it cannot be estimated."""
    matrix = model.tensors.get(OUTPUT) or model.tensors.get(TOKENS)
    norm = model.tensors.get(_OUTPUT_NORM)
    if not matrix or not norm or not all(t.type.known and t.rows for t in (matrix, norm)):
        return {}
    gains = _read_rows(norm, [0])
    squares = np.mean(np.square(_read_rows(matrix, _spread_rows(matrix)), dtype=np.float64), axis=1)
    scale = model.parameters.number("logit_scale", 1.0)
    estimate = prior.estimate_output_sensitivity(float(np.median(squares)), gains.ravel(), scale)
    return {matrix.name: estimate} if np.isfinite(estimate) else {}


def _spread_rows(tensor: Tensor) -> Array:
    """Return the indices of a sample of rows, spread evenly over a tensor."""
    count = min(max(_VALUES // tensor.width, _MIN_ROWS), tensor.rows)
    rows = (2 * np.arange(count) + 1) * tensor.rows // (2 * count)
    jitter = 7 * np.arange(count)  # varies the position within an attention head
    return (rows + jitter) % tensor.rows


def _stratified_sample(tensor: Tensor) -> tuple[Array, Array, float]:
    """Choose a stratified sample of a tensor's rows: evenly spread rows, and those with the largest
    outliers. Return their indices, how many rows each represents, and the outlier limit. If the
    spread rows are all zeros, no limit can be derived, so outliers are not searched for."""
    rows = _spread_rows(tensor)
    magnitudes = np.abs(_read_finite_rows(tensor, rows))
    if not magnitudes.any():
        return rows, np.ones(len(rows)), 0.0
    limit = _OUTLIER * float(np.quantile(magnitudes[magnitudes > 0], 0.9))
    worst, count = _rows_with_outliers(tensor, limit)
    ordinary = rows[magnitudes.max(axis=1) <= np.float64(limit)]
    strata = ((ordinary, tensor.rows - count), (worst, count))
    shares = [total / len(some) for some, total in strata for _ in some]
    return np.array([*ordinary, *worst]), np.array(shares), limit


def _rows_with_outliers(tensor: Tensor, limit: float) -> tuple[list[int], int]:
    """Scan a tensor for magnitudes above `limit`. Return the 16 rows with the largest ones, and the
    number of rows that have any. Warn of an extreme outlier."""
    step = max(_SEARCHED_AT_ONCE // tensor.width, 1)
    worst: list[tuple[float, int]] = []
    count = 0
    with File(tensor.path) as file:
        for first in range(0, tensor.rows, step):
            size = min(step, tensor.rows - first) * tensor.row_bytes
            data = file.read(tensor.offset + first * tensor.row_bytes, size)
            values = codec.decode(tensor.type, np.frombuffer(data, np.uint8))
            if -limit <= float(values.min()) and float(values.max()) <= limit:  # false for NaN
                continue
            values = values.reshape(-1, tensor.width)
            codec.require_finite(values, first)
            peaks = np.abs(values).max(axis=1)
            rows = np.flatnonzero(peaks > np.float64(limit))
            found = zip(peaks[rows].tolist(), (first + rows).tolist(), strict=True)
            worst, count = heapq.nlargest(_MIN_ROWS, [*worst, *found]), count + len(rows)
    if worst and worst[0][0] > _EXTREME * limit:
        log.warning(
            "%s holds a value of size %.3g, where most are below %.2g. A model with such a weight "
            "can lose far more than is predicted, whatever its types. `ggufkit verify` measures it",
            *(tensor.name, worst[0][0], limit / _OUTLIER),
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
    """Estimate the relative squared error from llama.cpp rounding activations to 8 bits, in blocks
    of `block`. `weights` are the columns' mean squared activations, normalized. If a few are large,
    this error is as much as that of 6-bit weights."""
    blocks = weights.reshape(-1, block)
    peak = float(np.mean(_PEAKS[block] * blocks.mean(axis=1) + blocks.max(axis=1)))  # squared
    return peak * ROUNDING_TO_8_BITS
