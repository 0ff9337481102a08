"""Estimating GPTQ's Hessians from a matrix's input activations.

For each matrix, or each expert of one, this computes the covariance of its inputs, and applies
shrinkage and damping to get a Hessian, with which `quant.gptq` rounds the rows.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ggufkit.container.header import Tensor
from ggufkit.errors import UnsupportedError
from ggufkit.llamacpp.rotation import Rotation
from ggufkit.quant.codec import Floats
from ggufkit.quant.gptq import Hessian
from ggufkit.quant.policy import TOKENS
from ggufkit.quant.rotated import rotated_hessian
from ggufkit.units import ceil_div

Mapper = Callable[[Callable[[Any], Any], Iterable[Any]], Iterator[Any]]  # `map`, or one on threads
_SUPER_BLOCK, _MAX_SPAN = 256, 4096  # columns
_TOKENS_AT_ONCE = 2048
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
    total: float  # the sum of those weights


def spans_of(width: int) -> list[slice]:
    """Split a matrix's columns into spans of whole super-blocks.

    Each span gets a separate Hessian, so that memory does not grow as the square of the width.
    """
    count = ceil_div(width, _MAX_SPAN if width <= 2 * _MAX_SPAN else _MAX_SPAN // 2)
    starts = [i * width // count // _SUPER_BLOCK * _SUPER_BLOCK for i in range(count)]
    return list(itertools.starmap(slice, itertools.pairwise([*starts, width])))


def in_halves(batches: Iterable[Floats]) -> Iterator[list[Floats]]:
    """Join small batches of [token, column], and yield the first and second halves of all of them.

    Comparing what the two halves of a sample give shows how much of an estimate is noise."""
    pending: list[list[Floats]] = []
    for batch in itertools.chain(batches, [None]):
        if batch is not None:
            pending.append(np.array_split(batch, 2))
        tokens = sum(len(half) for halves in pending for half in halves)
        if tokens >= _TOKENS_AT_ONCE or (batch is None and pending):
            yield [
                np.concatenate(each) if each[1:] else each[0] for each in zip(*pending, strict=True)
            ]
            pending = []


def moments_of(
    batches: Iterable[tuple[Floats, Floats | None]], width: int, mapper: Mapper = map
) -> Moments:
    """Accumulate second moments over batches of (activations, router weights or None).

    An expert's error reaches the output multiplied by its router weight, so each token is weighted
    by the square of that.
    """
    spans = spans_of(width)
    halves = [[np.zeros((s.stop - s.start,) * 2, np.float32) for s in spans] for _ in range(2)]
    total = squares = 0.0

    def weighted() -> Iterator[Floats]:
        nonlocal total, squares
        for x, scales in batches:
            weights = np.ones(len(x)) if scales is None else np.square(scales, dtype=np.float64)
            total, squares = total + float(weights.sum()), squares + float(weights @ weights)
            yield x if scales is None else x * scales[:, None]

    pieces = (x[:, span] for both in in_halves(weighted()) for x in both for span in spans)
    sums = itertools.cycle([*halves[0], *halves[1]])
    for product in mapper(lambda x: x.T @ x, pieces):
        np.add(summed := next(sums), product, out=summed)
    # In place, `first` becomes (first + second) / total, and `second` (first - second) / total.
    for first, second in zip(*halves, strict=True):
        first += second
        first /= total or 1.0
        second *= -2 / (total or 1.0)
        second += first
    return Moments(halves[0], halves[1], total**2 / squares if squares else 0.0, total)


def typical_variance(variances: Floats) -> float:
    """Return the median, or the mean if most columns are dead, or 0 if float32 cannot hold it."""
    typical = float(np.median(variances)) or float(variances.mean())
    return typical if typical > 1e-30 else 0.0


def borrows_from_router(tensor: Tensor) -> bool:
    """Tell whether a tensor holds experts whose inputs are a subset of the router's."""
    return "_exps" in tensor.name and "ffn_down" not in tensor.name


def regularized(moments: Moments, layer: Moments | None = None, name: str = "") -> list[Floats]:
    """Turn each span's covariance into the Hessian of the tensor `name`, overwriting `moments`.

    An expert's covariance is first blended with `layer`, that of all the layer's tokens. It is then
    shrunk towards its diagonal and damped, more strongly with few samples. With no samples, the
    Hessian is a multiple of the identity, and GPTQ reduces to round-to-nearest.
    """
    damping = _TIED_DAMPING if name == TOKENS else 0.0
    for span, covariance in enumerate(moments.covariances):
        noise, columns, samples = moments.noises[span], len(covariance), moments.samples
        if layer:
            samples += min(_BORROWED_SAMPLES * columns, layer.samples)
            for matrix, layer_matrices in ((covariance, layer.covariances), (noise, layer.noises)):
                matrix *= moments.samples / samples
                matrix += (1 - moments.samples / samples) * layer_matrices[span]
        variances = covariance.diagonal().copy()
        if not (typical := typical_variance(variances)):
            variances[:], typical = 1.0, 1.0

        for_noise = _SHRINKAGE_FOR_NOISE * _noise_fraction(covariance, noise)
        for_few_samples = _SHRINKAGE_FOR_FEW_SAMPLES * columns / (columns + samples)
        shrinkage = _BASE_SHRINKAGE + max(for_noise, for_few_samples)
        covariance *= max(1 - shrinkage, 0.0) / typical
        variances /= typical
        added = _MIN_DAMPING + _PRIOR_SAMPLES / max(samples, 1.0) + damping * variances.mean()
        np.fill_diagonal(covariance, variances + added)
    return moments.covariances


def rotation_in(span: slice, tensor: Tensor, rotation: Rotation) -> Rotation:
    """Return the rotation of just one span of a tensor's columns."""
    if tensor.name not in rotation or span.stop - span.start == tensor.width:
        return rotation
    if span.stop % rotation.block or (rotation.heads and ".ssm_out." in tensor.name):
        cause = f"{tensor.name} is too wide to be calibrated in its rotation"
        raise UnsupportedError(cause, "Start from the model as it was before it was rotated")
    signs = rotation.signs.get(tensor.width, ())[span]
    return replace(rotation, signs={len(signs): signs})


def factored(hessian: Floats, span: slice, tensor: Tensor, rotation: Rotation) -> Hessian:
    """Factor a span's Hessian, for rounding a tensor's rows as `rotation` stores them.

    It is regularized first, since a covariance is nearest to its diagonal in the model's own basis.
    """
    if tensor.name not in rotation:
        return Hessian.of(hessian)
    rotate = rotation_in(span, tensor, rotation).apply
    return rotated_hessian(hessian, functools.partial(rotate, tensor.name))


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
