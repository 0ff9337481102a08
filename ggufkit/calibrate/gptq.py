"""Rounding one layer's matrices by GPTQ, given their inputs.

For each matrix, or each expert's slab of one, this takes the covariance of its inputs, shrinks and
damps that to get a Hessian, and has `quant.gptq` round the rows with it. The rounded tensors go
into files, which the writer later copies.

Every layer is rounded on the inputs that it has in the source model, and not on those that the
rounded layers before it would give. So one pass serves all the models of a ladder.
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

_SUPER_BLOCK, _WIDEST_SPAN = 256, 4096  # columns
_TOKENS_AT_ONCE, _VALUES_AT_ONCE = 2048, 1 << 19
# Terms off the diagonal always shrink by the first share, and also by the second times the part of
# them that is sampling noise. Even the rest may be peculiar to the text, so that addition is at
# least the third times columns / (columns + samples).
_SHRINKAGE, _SHRINKAGE_FOR_NOISE, _SHRINKAGE_FOR_FEW_SAMPLES = 0.02, 1.2, 0.5
_BORROWED_SAMPLES = 0.5  # for each column, that an expert takes from all the tokens of its layer
# Damping adds to the diagonal. The first is a share of the median variance, and keeps a column that
# the text never used from straying. The second counts made-up samples with all columns alike.
_LEAST_DAMPING, _PRIOR_SAMPLES = 1e-3, 4.0
# Embeddings that serve as the output matrix are also looked up, and there GPTQ only adds error.
_TIED_DAMPING = 0.05  # of the mean variance


class Moments(NamedTuple):
    """The second moments of a matrix's inputs. The lists have one square matrix for each span."""

    covariances: list[Floats]  # the mean of the inputs' outer products
    noises: list[Floats]  # half the difference between the covariances of the sample's two halves
    samples: float  # the effective number, where the tokens do not all weigh the same


def spans_of(width: int) -> list[slice]:
    """Cut a row's columns into spans of whole blocks. Each span is rounded with a Hessian of its
    own, so that memory does not grow as the square of the width."""
    count = ceil_div(width, _WIDEST_SPAN if width <= 2 * _WIDEST_SPAN else _WIDEST_SPAN // 2)
    starts = [i * width // count // _SUPER_BLOCK * _SUPER_BLOCK for i in range(count)]
    return list(itertools.starmap(slice, itertools.pairwise([*starts, width])))


def moments_of(batches: Iterable[tuple[Floats, Floats | None]], width: int) -> Moments:
    """Sum up batches of inputs. An expert's error reaches the output times its router weight, so
    each of its tokens counts as the square of that weight."""
    spans = spans_of(width)
    halves = [[np.zeros((s.stop - s.start,) * 2, np.float32) for s in spans] for _ in range(2)]
    total = squares = 0.0
    waiting: list[Floats] = []

    def flush() -> None:
        for half, products in enumerate(halves):
            x = np.concatenate([np.array_split(each, 2)[half] for each in waiting])
            for span, product in zip(spans, products, strict=True):
                product += x[:, span].T @ x[:, span]
        waiting.clear()

    for x, scales in batches:
        weights = np.ones(len(x)) if scales is None else np.square(scales, dtype=np.float64)
        total, squares = total + float(weights.sum()), squares + float(weights @ weights)
        waiting.append(x if scales is None else x * scales[:, None])
        if sum(map(len, waiting)) >= _TOKENS_AT_ONCE:
            flush()
    if waiting:
        flush()
    for first, second in zip(*halves, strict=True):  # In place, they become a sum and a difference.
        first += second
        first /= total or 1.0
        second *= -2 / (total or 1.0)
        second += first
    return Moments(halves[0], halves[1], total**2 / squares if squares else 0.0)


def hessians_of(own: Moments, layer: Moments | None = None, damping: float = 0.0) -> list[Hessian]:
    """Turn each span's covariance into a Hessian, overwriting `own`.

    An expert's covariance is first mixed with that of all tokens of its `layer`. It is then shrunk
    towards its diagonal and damped, and more so with few samples. With no samples at all, the
    Hessian is a multiple of the identity, and GPTQ rounds plainly."""
    hessians = []
    for span, (covariance, noise) in enumerate(zip(own.covariances, own.noises, strict=True)):
        columns, samples = len(covariance), own.samples
        if layer:
            samples += min(_BORROWED_SAMPLES * columns, layer.samples)
            for mine, theirs in ((covariance, layer.covariances), (noise, layer.noises)):
                mine *= own.samples / samples
                mine += (1 - own.samples / samples) * theirs[span]
        variances = covariance.diagonal().copy()
        typical = float(np.median(variances)) or float(variances.mean())
        if not typical > 1e-30:
            variances[:], typical = 1.0, 1.0

        for_noise = _SHRINKAGE_FOR_NOISE * _noise_share(covariance, noise)
        for_few_samples = _SHRINKAGE_FOR_FEW_SAMPLES * columns / (columns + samples)
        shrinkage = _SHRINKAGE + max(for_noise, for_few_samples)
        covariance *= max(1 - shrinkage, 0.0) / typical
        variances /= typical
        added = _LEAST_DAMPING + _PRIOR_SAMPLES / max(samples, 1.0) + damping * variances.mean()
        np.fill_diagonal(covariance, variances + added)
        hessians.append(Hessian.of(covariance))
    return hessians


def _noise_share(covariance: Floats, noise: Floats) -> float:
    """Return the share of the squared correlations that is sampling noise, by which GPTQ would do
    worse than plain rounding. The sample's size cannot tell it, as a text's tokens are alike."""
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
        if router and inputs.name_of(router):  # That of an MTP block is not run.
            self._all_tokens = moments_of(inputs.read(router), router.width)

    def of(self, tensor: Tensor, slab: int) -> list[Hessian]:
        # The experts' gate and up matrices multiply some of the tokens that their router does.
        borrows = "_exps" in tensor.name and "ffn_down" not in tensor.name
        own = moments_of(self.inputs.read(tensor, slab), tensor.width)
        damping = _TIED_DAMPING if tensor.name == TOKENS else 0.0
        return hessians_of(own, self._all_tokens if borrows else None, damping)


class RoundingTask(NamedTuple):
    """A tensor of the source, or a part of a fused one, and the type to round it to."""

    tensor: Tensor
    type: TensorType

    @property
    def name(self) -> str:
        """Return the name of the result's file. A tensor's own name may hold any characters."""
        place = f"{self.tensor.path.name}-{self.tensor.offset}-{self.tensor.rows}"
        return f"{place}.{self.type.name}"


class _Chunk(NamedTuple):
    tensor: Tensor
    rows: range  # all within one slab
    hessians: list[Hessian]


def round_layer(
    tasks: Iterable[RoundingTask],
    layer: LayerHessians,
    read_rows: Callable[[Tensor, range], Floats],
    workers: Workers,
    folder: Path,
) -> dict[str, Loss]:
    """Round each task into its file in `folder`, and return the errors by the tasks' names.

    Tensors that share an input share its Hessians, and rows are read once for all their types."""
    types: dict[Tensor, list[TensorType]] = defaultdict(list)
    for task in tasks:
        types[task.tensor].append(task.type)
    by_input: dict[str, list[Tensor]] = defaultdict(list)
    for tensor in types:
        by_input[layer.inputs.name_of(tensor) or tensor.name].append(tensor)

    def chunks_of(work: tuple[list[Tensor], int]) -> list[_Chunk]:
        tensors, slab = work
        hessians = layer.of(tensors[0], slab)
        return [_Chunk(each, rows, hessians) for each in tensors for rows in _cut_slab(each, slab)]

    def round_chunk(chunk: _Chunk) -> list[tuple[str, int, Array, Loss]]:
        values, results = read_rows(chunk.tensor, chunk.rows), []
        for kind in types[chunk.tensor]:
            require_in_range(kind, values, chunk.tensor.name)
            spans = zip(spans_of(chunk.tensor.width), chunk.hessians, strict=True)
            data = np.hstack([round_rows(kind, values[:, span], each) for span, each in spans])
            loss = loss_between(values.ravel(), codec.decode(kind, data))
            results.append((RoundingTask(chunk.tensor, kind).name, chunk.rows.start, data, loss))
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


def _cut_slab(tensor: Tensor, slab: int) -> Iterator[range]:
    rows = range(slab * tensor.shape[1], (slab + 1) * tensor.shape[1])
    step = max(_VALUES_AT_ONCE // tensor.width // 64, 1) * 64
    return (rows[start : start + step] for start in range(0, len(rows), step))
