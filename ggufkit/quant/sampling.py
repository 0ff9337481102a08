"""The error that each type would leave in a tensor, from encoding a few of its rows."""

from collections.abc import Iterable

import numpy as np

from ggufkit.container.files import File
from ggufkit.container.header import Tensor
from ggufkit.container.types import TensorType
from ggufkit.kernels import Array
from ggufkit.quant import codec
from ggufkit.quant.budget import Error
from ggufkit.quant.codec import EVEN, Floats, Importance
from ggufkit.quant.convert import NotFiniteError
from ggufkit.quant.prior import OUTLYING, TYPICAL_ERRORS
from ggufkit.quant.tiles import TILE
from ggufkit.units import round_up

_VALUES, _LEAST_ROWS = 1 << 14, 16
# A block of inputs has its largest square at about this many times its mean, before any outlier.
_PEAKS = {32: 4.5, 256: 8.0}


def sampled_errors(
    tensor: Tensor, kinds: Iterable[TensorType], sums: Array | None
) -> dict[TensorType, Error]:
    """Relative, as in `prior`, and weighted by the importance in `sums`, which is [expert, column].
    Raises NotFiniteError."""
    count = min(max(_VALUES // tensor.width, _LEAST_ROWS), tensor.rows)
    rows = (2 * np.arange(count) + 1) * tensor.rows // (2 * count)
    rows = (rows + 7 * np.arange(count)) % tensor.rows  # or all might lie alike in their heads
    with File(tensor.path) as file:
        size = tensor.row_bytes
        data = b"".join(file.read(tensor.offset + row * size, size) for row in rows.tolist())
    values = codec.decode(tensor.type, np.frombuffer(data, np.uint8))
    if not (finite := np.isfinite(values)).all():
        raise NotFiniteError(int(rows[finite.argmin() // tensor.width]))
    importance, weights = EVEN, np.ones(len(values), np.float32)
    if sums is not None:
        own = (
            np.resize(Importance.of(sums[row * len(sums) // tensor.rows]).weights, tensor.width)
            for row in rows
        )
        weights = np.concatenate(list(own))
        importance = Importance(np.resize(weights, round_up(len(weights), TILE)), even=False)
    signal = float(np.square(values, dtype=np.float64).sum())
    weights = weights.clip(max=OUTLYING * np.median(weights))
    weights /= weights.mean()
    inputs = {block: _input_error(weights, block) for block in _PEAKS if tensor.width % block == 0}
    errors = {}
    for kind in kinds:
        error = 0.0
        if kind != tensor.type:
            miss = values - codec.decode(kind, codec.encode(kind, values, importance))
            noise = float(np.square(miss, dtype=np.float64) @ weights)
            error = noise / signal if signal else TYPICAL_ERRORS[kind.name]
        errors[kind] = Error(error, inputs.get(32 if 1 < kind.block < 256 else kind.block, 0.0))
    return errors


def _input_error(weights: Floats, block: int) -> float:
    """llama.cpp rounds the inputs too, to 8 bits in blocks as long as the weights' own. Where a
    few of them are large, that costs as much as rounding the weights to 6 bits."""
    blocks = weights.reshape(-1, block)
    return float(np.mean(_PEAKS[block] * blocks.mean(axis=1) + blocks.max(axis=1))) / 127**2 / 12
