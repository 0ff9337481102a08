"""The types that a tensor may get within a budget, and the KL divergence predicted for each.

The prediction is a sum over tensors of sensitivity times relative squared error.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ggufkit.container.header import TensorShape, alignment_of
from ggufkit.container.model import Outline
from ggufkit.container.types import TensorType
from ggufkit.quant.formats import ENCODABLE, NEED_IMATRIX, WITH_FEEDBACK
from ggufkit.quant.knapsack import Knapsack, Offer
from ggufkit.quant.policy import EMBEDDINGS, type_for_target
from ggufkit.quant.prior import TYPICAL_ERRORS
from ggufkit.store.targets import Target, oldest_engine_for
from ggufkit.units import round_up

# A KL divergence from which a model is plainly worse than its original. llama-quantize's IQ2_M of
# Granite, which is small, has this much.
TOO_LOSSY = 0.5


class Error(NamedTuple):
    weights: float
    inputs: float = 0.0  # what the engine adds by rounding them, which no feedback makes up for


def candidates(
    model: Outline, tensor: TensorShape, weighted: bool, target: Target | None = None
) -> list[TensorType]:
    """Lists a tensor's own type and the smaller ones, since a larger could only add error.
    `weighted` says that the importance of its columns is known. With no target, they are the types
    that every llama.cpp for this model loads, as far as there is a choice."""
    own = type_for_target(tensor, target) if target else tensor.type
    engine = target or oldest_engine_for(model)
    barred = set() if weighted else set(NEED_IMATRIX)
    if tensor.name in EMBEDDINGS:  # their rows are also looked up, and the few bits ruin those
        barred |= {kind.name for kind in ENCODABLE if kind.bits < 2.5}
    smaller = [k for k in ENCODABLE if k.bits < own.bits and k.fits(tensor.shape[0])]
    allowed = [*(kind for kind in smaller if kind.name not in barred), own]
    return list(filter(engine.accepts, allowed)) or [own]


def typical_errors(tensor: TensorShape, kinds: Sequence[TensorType]) -> dict[TensorType, Error]:
    """For when only headers may be read."""
    return {
        kind: Error(TYPICAL_ERRORS[kind.name] if kind != tensor.type else 0.0) for kind in kinds
    }


def knapsack_of(
    model: Outline,
    errors: Mapping[str, Mapping[TensorType, Error]],
    sensitivities: Mapping[str, float],
    remainders: Mapping[str, float],
) -> Knapsack:
    """`errors` has the candidates of each tensor. `remainders` is for those that get feedback."""
    alignment = alignment_of(model.metadata)

    def offer(name: str, kind: TensorType, error: Error) -> Offer:
        left = remainders.get(name, 1.0) if kind.name in WITH_FEEDBACK else 1.0
        size = round_up(kind.nbytes(model.tensors[name].shape), alignment)
        return Offer(size, sensitivities[name] * (left * error.weights + error.inputs), kind)

    return Knapsack({n: [offer(n, *each) for each in own.items()] for n, own in errors.items()})


def in_words(divergence: float, *, measured: bool) -> str:
    """Grades a KL divergence as those of real quants read. A guess can be many times too low, so
    it gets only the grades that warn."""
    grades = {0.01: "hard to tell", 0.06: "slight", 0.2: "noticeable"} if measured else {0.2: ""}
    grades[TOO_LOSSY] = "large"
    return next(
        (w for limit, w in grades.items() if divergence < limit), "too large to be worth it"
    )
