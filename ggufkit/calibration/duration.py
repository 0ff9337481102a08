"""How long a calibration will take, from its arithmetic and this machine's speed at that."""

import math
import time
from collections.abc import Iterable

import numpy as np
from threadpoolctl import threadpool_limits

from ggufkit.calibration.covariance import spans_of
from ggufkit.calibration.matrices import multiplied, slabs_in
from ggufkit.calibration.sample import Sample
from ggufkit.calibration.sensitivity import groups_of
from ggufkit.container.header import Tensor
from ggufkit.container.model import Model
from ggufkit.container.roles import block_of, expert_layer
from ggufkit.experts.shape import block_counts, experts_of

# In multiply-adds of a large matrix product: what the runner spends on each of its own, and on
# decoding a weight; and what rounding spends on a weight, beside feedback between its panels.
_RUNNING, _DECODING, _ROUNDING = 2.2, 60, 1500


def speed() -> float:
    """Multiply-adds each second, on one thread."""
    square, best = np.ones((512, 512), np.float32), math.inf
    with threadpool_limits(1, "blas"):
        for _ in range(5):
            began = time.perf_counter()
            square @ square.copy()
            best = min(best, time.perf_counter() - began)
    return len(square) ** 3 / best


def _share(model: Model, tensor: Tensor) -> float:
    """Of the tensor's weights, that one token meets."""
    if expert_layer(tensor.name) is None or not (experts := experts_of(model)):
        return 1.0
    return experts.used[block_of(tensor.name) or 0] / experts.count


def _running(model: Model, tokens: int, batches: int) -> float:
    """The blocks, once."""
    names = [n for n in multiplied(model, model.tensors.values()) if block_of(n) is not None]
    return sum(
        math.prod(tensor.shape) * (_RUNNING * tokens * _share(model, tensor) + _DECODING * batches)
        for tensor in map(model.tensors.__getitem__, names)
    )


def measuring(model: Model, sample: Sample, batch_tokens: int) -> float:
    layers = block_counts(model)[1]
    groups = groups_of(model, layers).values()
    tracks = 1 + sum(1 - group.first / layers for group in groups)
    alone = sum(len(group.tensors) for group in groups) / layers
    whole = _running(model, sample.windows.size, sample.windows.size // batch_tokens + 1)
    return whole + (tracks + alone) * _running(model, sample.probes.size, 2)


def rounding(model: Model, sample: Sample, batch_tokens: int, tensors: Iterable[Tensor]) -> float:
    """`tensors` has each once for every type that it gets."""
    tokens, tensors = sample.windows.size + sample.openings.size, list(tensors)
    total = _running(model, tokens, tokens // batch_tokens + 2)
    for tensor in set(tensors):
        span = spans_of(tensor.width)[0].stop
        products = tokens * _share(model, tensor) / 2 + span
        total += slabs_in(tensor) * tensor.width * span * products
    return total + sum(
        math.prod(t.shape) * (_ROUNDING + spans_of(t.width)[0].stop) for t in tensors
    )


def in_words(seconds: float) -> str:
    if seconds < 90:
        return "a minute or less"
    return (
        f"about {seconds / 60:.0f} minutes"
        if seconds < 5400
        else f"about {seconds / 3600:.1f} hours"
    )
