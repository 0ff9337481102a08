"""The types that a tensor may get within a budget, and the KL divergence predicted for each.

The prediction is a sum over tensors of sensitivity times relative squared error.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ggufkit.container.header import TensorShape, alignment_of
from ggufkit.container.model import Outline
from ggufkit.container.types import TYPES, TensorType
from ggufkit.quant.formats import ENCODABLE, NEED_IMATRIX, WITH_FEEDBACK
from ggufkit.quant.knapsack import Knapsack, Offer
from ggufkit.quant.policy import EMBEDDINGS, type_for_target
from ggufkit.quant.prior import TYPICAL_ERRORS
from ggufkit.store.targets import Target
from ggufkit.units import round_up

# A KL divergence from which a model is plainly worse than its original. llama-quantize's IQ2_M of
# Granite, which is small, has this much.
TOO_LOSSY = 0.5
# Where blocks of 256 fit, these lose to one that is no larger. They stay for an engine without it.
_SECOND_BEST = {"Q2_0", "Q3_K", "IQ4_NL", "Q4_1", "Q5_0", "Q5_1"}
_LAST_RESORT = {"MXFP4", "Q4_0", "BF16"}


class Error(NamedTuple):
    weights: float
    inputs: float = 0.0  # what the engine adds by rounding them, which no feedback makes up for


def candidates(
    tensor: TensorShape, weighted: bool, target: Target | None = None
) -> list[TensorType]:
    """Its own type and smaller ones: a larger could only add error. `weighted` says that the
    importance of its columns is known."""
    own = type_for_target(tensor, target) if target else tensor.type
    width, barred = tensor.shape[0], set() if weighted else set(NEED_IMATRIX)
    if tensor.name in EMBEDDINGS:  # their rows are also looked up, and the few bits ruin those
        barred |= {kind.name for kind in ENCODABLE if kind.bits < 2.5}
    if not target or target.accepts(TYPES["IQ4_XS"]):
        barred |= _LAST_RESORT | (_SECOND_BEST if width % 256 == 0 else set())
    smaller = [k for k in ENCODABLE if k.bits < own.bits and k.fits(width) and k.name not in barred]
    return [kind for kind in smaller if not target or target.accepts(kind)] + [own]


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


def in_words(divergence: float) -> str:
    """As KL divergences of real quants read."""
    grades = {0.01: "hard to tell", 0.06: "slight", 0.2: "noticeable", TOO_LOSSY: "large"}
    return next(
        (w for limit, w in grades.items() if divergence < limit), "too large to be worth it"
    )
