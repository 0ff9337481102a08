"""The types that a tensor may get within a budget, and the KL divergence predicted for each.

The prediction is a sum over tensors of sensitivity times relative squared error.
"""

import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ggufkit.container.header import TensorShape, alignment_of, encode_header
from ggufkit.container.model import Structure
from ggufkit.container.tensors import part_names
from ggufkit.container.types import TensorType
from ggufkit.llamacpp.targets import Target, oldest_engine_for
from ggufkit.quant.formats import ENCODABLE, NEED_IMATRIX, WITH_FEEDBACK
from ggufkit.quant.policy import EMBEDDINGS, type_for_target
from ggufkit.quant.prior import TYPICAL_ERRORS
from ggufkit.units import KIB, ceil_div, round_up

# One offer for each tensor, for the least loss within a number of bytes.
#
# Steps up are taken in the order of loss saved for each byte, which is the best there is wherever a
# step ends. The bytes that are too few for the next step are then spent by an exact search, on a
# grid
# that depends on that step alone. So more room never gives more loss.


_CELLS = 512


class Offer(NamedTuple):
    size: int
    loss: float
    type: TensorType


class Knapsack:
    def __init__(self, offers: Mapping[str, Sequence[Offer]]) -> None:
        self._offers = {name: _worthwhile(each) for name, each in offers.items()}
        steps = []
        for name, each in self._offers.items():
            hull = _lower_hull(each)
            steps += [(_slope(a, b), name, b) for a, b in itertools.pairwise(hull)]
        self._steps = [(name, offer) for _, name, offer in sorted(steps, key=lambda s: s[0])]
        self.least = sum(each[0].size for each in self._offers.values())
        self.most = sum(each[-1].size for each in self._offers.values())

    def best(self, room: int) -> dict[str, Offer]:
        """`room` is at least `least`."""
        taken, left = {name: each[0] for name, each in self._offers.items()}, room - self.least
        for name, offer in self._steps:
            if (extra := offer.size - taken[name].size) > left:
                return taken | self._with_the_rest(taken, left, ceil_div(extra, _CELLS))
            taken[name], left = offer, left - extra
        return taken

    def _with_the_rest(self, taken: Mapping[str, Offer], left: int, unit: int) -> dict[str, Offer]:
        cells = left // unit
        saved, turns = np.zeros(cells + 1), []  # by cells spent at most
        for name, now in taken.items():
            options = [
                (cost, offer)
                for offer in self._offers[name]
                if 0 < (cost := ceil_div(offer.size - now.size, unit)) <= cells
            ]
            before, picks = saved.copy(), np.full(cells + 1, -1)
            for number, (cost, offer) in enumerate(options):
                then = before[:-cost] + (now.loss - offer.loss)
                better = then > saved[cost:]
                saved[cost:][better], picks[cost:][better] = then[better], number
            turns.append((name, options, picks))
        more = {}
        for name, options, picks in reversed(turns):
            if picks[cells] >= 0:
                cost, more[name] = options[picks[cells]]
                cells -= cost
        return more


def _worthwhile(offers: Sequence[Offer]) -> list[Offer]:
    """By size, each with less loss than the one before."""
    kept: list[Offer] = []
    for offer in sorted(offers, key=lambda each: each[:2]):
        if not kept or offer.loss < kept[-1].loss:
            kept.append(offer)
    return kept


def _slope(smaller: Offer, larger: Offer) -> float:
    return (larger.loss - smaller.loss) / (larger.size - smaller.size)


def _lower_hull(offers: Sequence[Offer]) -> list[Offer]:
    hull: list[Offer] = []
    for offer in offers:
        while hull[1:] and _slope(hull[-2], hull[-1]) > _slope(hull[-1], offer):
            hull.pop()
        hull.append(offer)
    return hull


# A KL divergence from which a model is plainly worse than its original. llama-quantize's IQ2_M of
# Granite, which is small, has this much.
TOO_LOSSY = 0.5


class Error(NamedTuple):
    weights: float
    inputs: float = 0.0  # what the engine adds by rounding them, which no feedback makes up for


def candidates(
    model: Structure, tensor: TensorShape, weighted: bool, target: Target | None = None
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
    model: Structure,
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


# A bound on the bytes that a quantized model takes beside its tensors, whatever their types.


_LATER_KEYS = 2 * KIB  # labels, and the names of files
_FOR_A_SHARD, _FOR_AN_ENTRY = 320, 64  # bytes of header, beside a tensor's name
_FOR_A_CHANGE = 24  # in the two keys that list changed tensors
_MANIFEST, _FILE_IN_MANIFEST, _CHANGE_IN_MANIFEST = 2 * KIB, 256, 104


def overhead(model: Structure, changed: Collection[str], files: int) -> int:
    """Bounds the headers of so many files and their manifest, if these tensors get new types."""
    alignment, tensors = alignment_of(model.metadata), list(model.tensors.values())
    size = len(encode_header(model.metadata, tensors)) + _LATER_KEYS + _MANIFEST
    for tensor in tensors:
        parts = part_names(tensor.name)
        size += sum(_bytes_in(name) + _FOR_AN_ENTRY + alignment for name in parts)
        if tensor.name in changed:  # the keys and the manifest may each name it twice
            each = _FOR_A_CHANGE + _CHANGE_IN_MANIFEST
            size += sum(4 * _bytes_in(name) + each for name in parts or [tensor.name])
    return size + files * (_FOR_A_SHARD + alignment + 2 * _FILE_IN_MANIFEST)


def _bytes_in(name: str) -> int:
    return len(name.encode(errors="surrogateescape"))  # A name need not be valid UTF-8.
