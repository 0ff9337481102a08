"""Shifting a matrix so that it makes up for the errors of the rounded matrices before it.

In the source, a matrix W gets the input x. In the model as rounded so far, it gets z. So its
product falls short of the source's by the *miss* `(x - z) @ W.T`. If the product is added to the
residual stream, the miss includes that stream's error as well. Part of the miss can be predicted
from z, by ridge regression, and adding those coefficients to W cancels that part. QEP (Arai and
Ichikawa, 2025) and Qronos (Zhang et al., 2025) are related methods.
"""

import functools
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from ggufkit.calibrate.activations import LayerInputs, Recorded
from ggufkit.calibrate.gptq import Mapper, in_halves, typical_variance
from ggufkit.container.header import Tensor
from ggufkit.quant.cholesky import inverse_of
from ggufkit.quant.codec import Floats

# The ridge is this fraction of each column's variance, plus the same fraction of the median one.
_RIDGE = 0.3
# A token's squared miss is capped at this multiple of the median. An attention sink's would
# otherwise decide the fit alone, with shifts as large as the weights.
_MAX_MISS = 2.0
_MAX_GAIN = 1.5  # The ridge alone may shrink the coefficients too far.


class Pair(NamedTuple):
    """One batch's inputs to a matrix in both models."""

    z: Floats  # in the rounded model, as [token, column]
    error: Floats  # x - z
    drift: Floats | None  # the same difference in the residual stream, if the product joins that
    weights: Floats | None = None  # an expert's router weights

    def miss(self, values: Floats, rows: slice) -> Floats:
        """Return the miss of some rows of the matrix, which have these values, as [token, row]."""
        miss = self.error @ values.T
        return miss if self.drift is None else miss + self.drift[:, rows]


class PairedInputs:
    """The inputs of one stage's matrices in the source and in the rounded model."""

    def __init__(self, source: LayerInputs, rounded: LayerInputs) -> None:
        self._source, self.rounded = source, rounded

    def has_drift(self, tensor: Tensor, slab: int) -> bool:
        return any(each[0].residual for each in self.rounded.batches(tensor, slab).values())

    def read(self, tensor: Tensor, slab: int = 0) -> Iterator[Pair]:
        sources = self._source.batches(tensor, slab)
        for number, batch in self.rounded.batches(tensor, slab).items():
            # The source may not have picked an expert for any token of a batch.
            for new, old in zip(batch, sources.get(number, batch), strict=True):
                yield _pair(old, new)

    def inputs(self, tensor: Tensor, slab: int, columns: slice) -> Iterator[Floats]:
        """Yield some columns of each `Pair.z`, times any router weights."""
        for z, weights in self.rounded.read(tensor, slab):
            yield z[:, columns] if weights is None else z[:, columns] * weights[:, None]


def _pair(old: Recorded, new: Recorded) -> Pair:
    z, x, drift = new.load(), old.load(), None
    tokens = new.picks.tokens if new.picks else slice(None)
    if old.residual and new.residual:
        drift = old.residual()[tokens] - new.residual()[tokens]
    if not (old.picks and new.picks):
        return Pair(z, x - z, drift)
    # A token that only the rounded model sent to this expert has no x to be compared with.
    _, in_old, in_new = np.intersect1d(old.picks.tokens, new.picks.tokens, True, True)
    error = np.zeros_like(z)
    error[in_new] = x[in_old] - z[in_new]
    if drift is not None:  # Each of a token's experts predicts all of it, so they are averaged.
        drift /= np.maximum(new.picks.totals, 1e-9)[:, None]
    return Pair(z, error, drift, new.picks.weights)


def misses_of(pairs: Iterable[Pair], miss_of: Callable[[Pair], Floats]) -> Iterator[Floats]:
    """Yield each batch's miss, times any router weights.

    A token whose miss is far larger than that of the median token so far is scaled down."""
    seen: list[Floats] = []
    for pair in pairs:
        miss = miss_of(pair)
        seen.append(energies := np.einsum("ij,ij->i", miss, miss))
        limit = _MAX_MISS * np.median(np.concatenate(seen))
        squares = np.divide(limit, energies, out=np.ones_like(energies), where=energies > limit)
        yield miss * (np.sqrt(squares) * (1 if pair.weights is None else pair.weights))[:, None]


def cross_products(
    misses: Iterable[Floats], inputs: Iterable[Floats], mapper: Mapper = map
) -> Floats:
    """Return the sum of `miss.T @ z` over each half of the tokens, as [half, output, column]."""

    def multiply(halves: tuple[list[Floats], list[Floats]]) -> Floats:
        return np.stack([miss.T @ z for miss, z in zip(*halves, strict=True)])

    both = zip(in_halves(misses), in_halves(inputs), strict=True)
    return functools.reduce(operator.iadd, mapper(multiply, both))  # type: ignore[no-any-return]


class Regression(NamedTuple):
    """Ridge regression on one span of a matrix's inputs."""

    inverse: Floats  # of the inputs' sum of outer products, plus the ridge
    ridge: Floats

    @classmethod
    def of(cls, covariance: Floats, total: float) -> "Regression":
        """Prepare for inputs that have this covariance, over tokens of this total weight."""
        variances = covariance.diagonal()
        ridge = _RIDGE * (variances + (typical_variance(variances) or 1.0))
        scale = np.float32(total or 1.0)
        return cls(inverse_of(covariance + np.diag(ridge)) / scale, ridge * scale)

    def fit(self, cross: Floats) -> Floats:
        """Return the coefficients as [output, column], given the sum of `cross_products`.

        With few tokens, they would mostly fit noise. So they are scaled by how well those from one
        half of the tokens predict the other half's miss, which tends to 0 for pure noise."""
        first, second = cross @ self.inverse
        both: Floats = first + second
        confirmed = 4 * np.einsum("oi,oi->", first, cross[1], dtype=np.float64)
        fitted = np.einsum("oi,oi->", both, cross.sum(axis=0) - both * self.ridge, dtype=np.float64)
        return both * float(np.clip(confirmed / fitted, 0, _MAX_GAIN) if fitted > 0 else 0)
