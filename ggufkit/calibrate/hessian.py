"""The covariance of a matrix's inputs, drawn towards safe ground as far as its samples are few."""

import itertools
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from ggufkit.quant.codec import Floats
from ggufkit.quant.gptq import Hessian
from ggufkit.units import ceil_div

_BLOCK, _WIDEST = 256, 4096
_ROWS_AT_ONCE = 2048
# Terms off the diagonal shrink by the first, and by the second times the share of them that is
# chance. Even what is no chance may be particular to the text, hence the third: the least, times
# columns / (columns + samples).
_SHRINK, _SHRINK_BY_CHANCE, _SHRINK_IF_FEW = 0.02, 1.2, 0.5
_BORROWED = 0.5  # samples for each column, that an expert takes from all tokens of its layer
_EVEN_SAMPLES = 4.0  # in which all columns count alike
_FLOOR = 1e-3  # of the median variance. It keeps a column that the text never used from straying


class Moments(NamedTuple):
    products: list[Floats]  # for each span, the mean over samples
    doubts: list[Floats]  # half the difference between the means of the sample's two halves
    samples: float  # what they are worth, where they do not all weigh the same


def spans_of(width: int) -> list[slice]:
    """Feedback stays within these, so that memory does not grow as the square of the width."""
    count = ceil_div(width, _WIDEST if width <= 2 * _WIDEST else max(_WIDEST // 2, _BLOCK))
    starts = [i * width // count // _BLOCK * _BLOCK for i in range(count)]
    return list(itertools.starmap(slice, itertools.pairwise([*starts, width])))


def moments_of(batches: Iterable[tuple[Floats, Floats | None]], width: int) -> Moments:
    """An expert's error reaches the output times its share, so that weighs each token."""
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

    for x, shares in batches:
        weights = np.ones(len(x)) if shares is None else np.square(shares, dtype=np.float64)
        total, squares = total + float(weights.sum()), squares + float(weights @ weights)
        waiting.append(x if shares is None else x * shares[:, None])
        if sum(map(len, waiting)) >= _ROWS_AT_ONCE:
            flush()
    if waiting:
        flush()
    for first, second in zip(*halves, strict=True):
        first += second
        first /= total or 1.0
        second *= -2 / (total or 1.0)
        second += first
    return Moments(halves[0], halves[1], total**2 / squares if squares else 0.0)


def hessian_of(own: Moments, pooled: Moments | None = None, damping: float = 0.0) -> list[Hessian]:
    """For each span. `own` is used up. `damping`, of the mean variance, is for weights that have
    another use too. With no samples at all, every column counts alike and no error is passed on."""
    found = []
    for number, (covariance, doubt) in enumerate(zip(own.products, own.doubts, strict=True)):
        columns, samples = len(covariance), own.samples
        if pooled:
            samples += min(_BORROWED * columns, pooled.samples)
            for mine, theirs in ((covariance, pooled.products), (doubt, pooled.doubts)):
                mine *= own.samples / samples
                mine += (1 - own.samples / samples) * theirs[number]
        variances = covariance.diagonal().copy()
        if not (typical := float(np.median(variances)) or float(variances.mean())) > 1e-30:
            variances[:], typical = 1.0, 1.0
        by_chance = _SHRINK_BY_CHANCE * _share_by_chance(covariance, doubt)
        shrink = _SHRINK + max(by_chance, _SHRINK_IF_FEW * columns / (columns + samples))
        covariance *= max(1 - shrink, 0.0) / typical
        variances /= typical
        even = _FLOOR + _EVEN_SAMPLES / max(samples, 1.0) + damping * variances.mean()
        np.fill_diagonal(covariance, variances + even)
        found.append(Hessian.of(covariance))
    return found


def _share_by_chance(covariance: Floats, doubt: Floats) -> float:
    """Of the squared correlations. Feedback by such would do worse than none. Counting samples
    cannot tell it, as the tokens of one text are much alike."""
    variances = covariance.diagonal()
    inverses = np.where(variances > 0, np.maximum(variances, 1e-30) ** -0.5, 0)

    def squared(matrix: Floats) -> float:
        scaled = matrix * inverses
        np.fill_diagonal(scaled, 0)
        return float(np.einsum("ij,ij->i", scaled, scaled) @ np.square(inverses))

    return squared(doubt) / whole if (whole := squared(covariance)) > 0 else 1.0
