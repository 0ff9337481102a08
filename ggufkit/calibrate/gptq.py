"""Quantizing one layer's matrices by GPTQ, given their input activations.

For each matrix, or each expert of one, this computes the covariance of its inputs, applies
shrinkage and damping to get a Hessian, and has `quant.gptq` round the rows with it. The quantized
tensors go into temporary files, which are later copied into the output.

Every layer uses the activations of the source model, not those that the already quantized layers
would produce. So one pass serves several quants of the model.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ggufkit.calibrate.activations import LayerInputs, Workers, slab_count
from ggufkit.container.files import File
from ggufkit.container.header import Tensor
from ggufkit.container.types import TensorType
from ggufkit.kernels import Array
from ggufkit.quant import codec
from ggufkit.quant.codec import Floats, Loss, loss_between, require_in_range
from ggufkit.quant.gptq import Hessian, round_rows
from ggufkit.quant.policy import TOKENS
from ggufkit.units import ceil_div

_SUPER_BLOCK, _MAX_SPAN = 256, 4096  # columns
_TOKENS_AT_ONCE, _VALUES_AT_ONCE = 2048, 1 << 19
# Shrinkage is the fraction by which off-diagonal terms are reduced. It grows with the part of them
# that is sampling noise. Even the rest may be specific to the text, so the growth has a floor,
# proportional to columns / (columns + samples).
_BASE_SHRINKAGE, _SHRINKAGE_FOR_NOISE, _SHRINKAGE_FOR_FEW_SAMPLES = 0.02, 1.2, 0.5
_BORROWED_SAMPLES = 0.5  # per column: the weight of the whole layer's covariance in an expert's
# Damping is added to the diagonal, in units of the median variance. The minimum keeps the weights
# of a column that the text never activated from drifting.
_MIN_DAMPING = 1e-3
_PRIOR_SAMPLES = 4.0  # More damping acts as this many samples from an isotropic prior.
# Tied embeddings are also looked up by token, where GPTQ's corrections only add error.
_TIED_DAMPING = 0.05  # in units of the mean variance


class Moments(NamedTuple):
    """The second moments of a matrix's inputs, as one square matrix for each span of columns."""

    covariances: list[Floats]  # the mean of the inputs' outer products
    noises: list[Floats]  # sampling error: half the difference between two half-sample covariances
    samples: float  # the effective sample size, given the tokens' weights


def spans_of(width: int) -> list[slice]:
    """Split a matrix's columns into spans of whole super-blocks.

    Each span gets a separate Hessian, so that memory does not grow as the square of the width.
    """
    count = ceil_div(width, _MAX_SPAN if width <= 2 * _MAX_SPAN else _MAX_SPAN // 2)
    starts = [i * width // count // _SUPER_BLOCK * _SUPER_BLOCK for i in range(count)]
    return list(itertools.starmap(slice, itertools.pairwise([*starts, width])))


def moments_of(batches: Iterable[tuple[Floats, Floats | None]], width: int) -> Moments:
    """Accumulate second moments over batches of (activations, router weights or None).

    An expert's error reaches the output multiplied by its router weight, so each token is weighted
    by the square of that.
    """
    spans = spans_of(width)
    halves = [[np.zeros((s.stop - s.start,) * 2, np.float32) for s in spans] for _ in range(2)]
    total = squares = 0.0
    pending: list[Floats] = []

    def flush() -> None:
        for half, products in enumerate(halves):
            x = np.concatenate([np.array_split(each, 2)[half] for each in pending])
            for span, product in zip(spans, products, strict=True):
                product += x[:, span].T @ x[:, span]
        pending.clear()

    for x, scales in batches:
        weights = np.ones(len(x)) if scales is None else np.square(scales, dtype=np.float64)
        total, squares = total + float(weights.sum()), squares + float(weights @ weights)
        pending.append(x if scales is None else x * scales[:, None])
        if sum(map(len, pending)) >= _TOKENS_AT_ONCE:
            flush()
    if pending:
        flush()
    # In place, `first` becomes (first + second) / total, and `second` (first - second) / total.
    for first, second in zip(*halves, strict=True):
        first += second
        first /= total or 1.0
        second *= -2 / (total or 1.0)
        second += first
    return Moments(halves[0], halves[1], total**2 / squares if squares else 0.0)


def hessians_of(
    moments: Moments, layer: Moments | None = None, damping: float = 0.0
) -> list[Hessian]:
    """Turn each span's covariance into a Hessian, overwriting `moments`.

    An expert's covariance is first blended with `layer`, that of all the layer's tokens. It is then
    shrunk towards its diagonal and damped, more strongly with few samples. With no samples, the
    Hessian is a multiple of the identity, and GPTQ reduces to round-to-nearest.
    """
    hessians = []
    for span, covariance in enumerate(moments.covariances):
        noise, columns, samples = moments.noises[span], len(covariance), moments.samples
        if layer:
            samples += min(_BORROWED_SAMPLES * columns, layer.samples)
            for matrix, layer_matrices in ((covariance, layer.covariances), (noise, layer.noises)):
                matrix *= moments.samples / samples
                matrix += (1 - moments.samples / samples) * layer_matrices[span]
        variances = covariance.diagonal().copy()
        typical = float(np.median(variances)) or float(variances.mean())
        if not typical > 1e-30:
            variances[:], typical = 1.0, 1.0

        for_noise = _SHRINKAGE_FOR_NOISE * _noise_fraction(covariance, noise)
        for_few_samples = _SHRINKAGE_FOR_FEW_SAMPLES * columns / (columns + samples)
        shrinkage = _BASE_SHRINKAGE + max(for_noise, for_few_samples)
        covariance *= max(1 - shrinkage, 0.0) / typical
        variances /= typical
        added = _MIN_DAMPING + _PRIOR_SAMPLES / max(samples, 1.0) + damping * variances.mean()
        np.fill_diagonal(covariance, variances + added)
        hessians.append(Hessian.of(covariance))
    return hessians


def _noise_fraction(covariance: Floats, noise: Floats) -> float:
    """Return the fraction of the squared off-diagonal correlations that is sampling noise.

    Fitting that noise would make GPTQ worse than round-to-nearest. It is measured, because a text's
    tokens are not independent and so their number does not predict it.
    """
    variances = covariance.diagonal()
    inverses = np.where(variances > 0, np.maximum(variances, 1e-30) ** -0.5, 0)

    def squared_correlations(matrix: Floats) -> float:
        scaled = matrix * inverses
        np.fill_diagonal(scaled, 0)
        return float(np.einsum("ij,ij->i", scaled, scaled) @ np.square(inverses))

    whole = squared_correlations(covariance)
    return squared_correlations(noise) / whole if whole > 0 else 1.0


class LayerHessians:
    """Computes the Hessians for any matrix of one stage, from that stage's inputs."""

    def __init__(self, inputs: LayerInputs, stage: int) -> None:
        self.inputs, self._all_tokens = inputs, None
        router = inputs.model.tensors.get(f"blk.{stage}.ffn_gate_inp.weight")
        if router and inputs.name_of(router):  # An MTP block's router is never run.
            self._all_tokens = moments_of(inputs.read(router), router.width)

    def of(self, tensor: Tensor, slab: int) -> list[Hessian]:
        # An expert's gate and up matrices see a subset of the router's inputs.
        borrows = "_exps" in tensor.name and "ffn_down" not in tensor.name
        moments = moments_of(self.inputs.read(tensor, slab), tensor.width)
        damping = _TIED_DAMPING if tensor.name == TOKENS else 0.0
        return hessians_of(moments, self._all_tokens if borrows else None, damping)


class RoundingTask(NamedTuple):
    """A source tensor, or a part of a fused one, and the type that GPTQ is to quantize it to."""

    tensor: Tensor
    type: TensorType

    @property
    def name(self) -> str:
        """The result's file name. It avoids the tensor's name, which may hold any characters."""
        place = f"{self.tensor.path.name}-{self.tensor.offset}-{self.tensor.rows}"
        return f"{place}.{self.type.name}"


class _Chunk(NamedTuple):
    tensor: Tensor
    rows: range  # all of one expert
    hessians: list[Hessian]


def round_layer(
    tasks: Iterable[RoundingTask],
    layer: LayerHessians,
    read_rows: Callable[[Tensor, range], Floats],
    workers: Workers,
    folder: Path,
) -> dict[str, Loss]:
    """Quantize each task into a file in `folder`, and return the errors by task name.

    Tensors with the same input share its Hessians, and rows are read once for all their types.
    """
    types: dict[Tensor, list[TensorType]] = defaultdict(list)
    for task in tasks:
        types[task.tensor].append(task.type)
    by_input: dict[str, list[Tensor]] = defaultdict(list)
    for tensor in types:
        by_input[layer.inputs.name_of(tensor) or tensor.name].append(tensor)

    def chunks_of(work: tuple[list[Tensor], int]) -> list[_Chunk]:
        tensors, slab = work
        hessians = layer.of(tensors[0], slab)
        return [_Chunk(t, rows, hessians) for t in tensors for rows in _split_rows(t, slab)]

    def round_chunk(chunk: _Chunk) -> list[tuple[str, int, Array, Loss]]:
        values, results = read_rows(chunk.tensor, chunk.rows), []
        for target in types[chunk.tensor]:
            require_in_range(target, values, chunk.tensor.name)
            spans = zip(spans_of(chunk.tensor.width), chunk.hessians, strict=True)
            data = np.hstack([round_rows(target, values[:, span], each) for span, each in spans])
            loss = loss_between(values.ravel(), codec.decode(target, data))
            results.append((RoundingTask(chunk.tensor, target).name, chunk.rows.start, data, loss))
        return results

    slabs = ((each, slab) for each in by_input.values() for slab in range(slab_count(each[0])))
    chunks = itertools.chain.from_iterable(workers.map(chunks_of, slabs))
    losses: dict[str, Loss] = defaultdict(Loss)
    for results in workers.map(round_chunk, chunks):
        for name, first_row, data, loss in results:
            with File(folder / name, writable=True) as file:
                file.write(data, first_row * data.shape[1])
            losses[name] += loss
    return losses


def _split_rows(tensor: Tensor, slab: int) -> Iterator[range]:
    rows = range(slab * tensor.shape[1], (slab + 1) * tensor.shape[1])
    step = max(_VALUES_AT_ONCE // tensor.width // 64, 1) * 64
    return (rows[start : start + step] for start in range(0, len(rows), step))
