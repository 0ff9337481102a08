"""Choosing each tensor's type to minimize the loss of a model that must fit in a given size.

The loss is a predicted KL divergence: the sum over tensors of sensitivity (KL divergence per unit
of error) times relative squared error. Picking one type for each tensor within a number of bytes is
a multiple-choice knapsack problem.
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
from ggufkit.quant.formats import ENCODABLE, GPTQ_TYPES, NEED_IMATRIX, TYPICAL_ERRORS
from ggufkit.quant.policy import EMBEDDINGS, type_for_target
from ggufkit.units import KIB, ceil_div, round_up

# At this KL divergence or more, a model is plainly worse than its original. For comparison, it is
# that of llama-quantize's IQ2_M of a small Granite model.
TOO_LOSSY = 0.5
_MIN_EMBEDDING_BITS = 2.5  # with fewer bits, rows that are looked up singly are too inaccurate
_CELLS = 512  # the most size steps in the knapsack's dynamic programming

# Upper bounds on the bytes that a quantized model takes in addition to its tensor data.
_LATER_KEYS = 2 * KIB  # metadata that is added later: labels and file names
_PER_SHARD, _PER_ENTRY = 320, 64  # a shard's header; a tensor's entry without its name
_PER_CHANGE = 24  # in the two keys that list changed tensors
_MANIFEST, _FILE_IN_MANIFEST, _CHANGE_IN_MANIFEST = 2 * KIB, 256, 104


class Distortion(NamedTuple):
    """The relative squared error that a type causes in a matrix's outputs, by its source."""

    weights: float  # from rounding the weights
    inputs: float = 0.0  # from llama.cpp rounding the activations, which GPTQ cannot reduce


class PricedType(NamedTuple):
    """A type for one tensor, with the bytes that it takes and the KL divergence that it adds."""

    size: int
    loss: float
    type: TensorType


class Knapsack:
    """Picks one type for each tensor, for the least loss within a number of bytes.

    Every tensor starts at its smallest type. Upgrades are applied greedily by loss saved per byte,
    which is optimal if they fill the budget exactly. The bytes left over when the next upgrade does
    not fit are spent by dynamic programming. Its size step depends only on that upgrade, so a
    larger budget never gives more loss.

    `least` and `most` are the total bytes with every tensor at its smallest and its best type.
    """

    def __init__(self, options: Mapping[str, Sequence[PricedType]]) -> None:
        self._options = {name: _pareto_front(each) for name, each in options.items()}
        upgrades = [
            (_slope(smaller, larger), name, larger)
            for name, each in self._options.items()
            for smaller, larger in itertools.pairwise(_lower_hull(each))
        ]
        self._upgrades = sorted(upgrades, key=lambda upgrade: upgrade[0])
        self.least = sum(each[0].size for each in self._options.values())
        self.most = sum(each[-1].size for each in self._options.values())

    def best(self, room: int) -> dict[str, PricedType]:
        """Return each tensor's type for a total of `room` bytes, which is at least `least`."""
        taken, left = {name: each[0] for name, each in self._options.items()}, room - self.least
        for _, name, larger in self._upgrades:
            if (extra := larger.size - taken[name].size) > left:
                return taken | self._spend_rest(taken, left, ceil_div(extra, _CELLS))
            taken[name], left = larger, left - extra
        return taken

    def finest(self, name: str, bits: float) -> PricedType:
        """Return a tensor's best type of at most `bits` per weight, or else its smallest."""
        options = self._options[name]
        return next((each for each in reversed(options) if each.type.bits <= bits), options[0])

    def _spend_rest(
        self, taken: Mapping[str, PricedType], left: int, cell_size: int
    ) -> dict[str, PricedType]:
        """Return the upgrades from `taken` that save the most loss within `left` bytes. Sizes are
        rounded up to cells of `cell_size` bytes."""
        cells = left // cell_size
        saved, stages = np.zeros(cells + 1), []  # the most loss saved, by the cells spent
        for name, now in taken.items():
            affordable = [
                (cost, option)
                for option in self._options[name]
                if 0 < (cost := ceil_div(option.size - now.size, cell_size)) <= cells
            ]
            if not affordable:
                continue
            before, picks = saved.copy(), np.full(cells + 1, -1)
            for number, (cost, option) in enumerate(affordable):
                then = before[:-cost] + (now.loss - option.loss)
                better = then > saved[cost:]
                saved[cost:][better], picks[cost:][better] = then[better], number
            stages.append((name, affordable, picks))
        upgrades = {}
        for name, affordable, picks in reversed(stages):
            if picks[cells] >= 0:
                cost, upgrades[name] = affordable[picks[cells]]
                cells -= cost
        return upgrades


def _pareto_front(options: Sequence[PricedType]) -> list[PricedType]:
    """Sort options by size, and drop each that does not have less loss than all smaller ones."""
    kept: list[PricedType] = []
    for option in sorted(options, key=lambda each: (each.size, each.loss)):
        if not kept or option.loss < kept[-1].loss:
            kept.append(option)
    return kept


def _slope(smaller: PricedType, larger: PricedType) -> float:
    return (larger.loss - smaller.loss) / (larger.size - smaller.size)


def _lower_hull(options: Sequence[PricedType]) -> list[PricedType]:
    """Return the lower convex hull of (size, loss), on which upgrades have diminishing returns."""
    hull: list[PricedType] = []
    for option in options:
        while hull[1:] and _slope(hull[-2], hull[-1]) > _slope(hull[-1], option):
            hull.pop()
        hull.append(option)
    return hull


def candidate_types(
    model: Structure, tensor: TensorShape, weighted: bool, target: Target | None = None
) -> list[TensorType]:
    """List the types that a size budget may give a tensor: its current type and the smaller ones.

    A larger type could only add error. Types that need an imatrix are listed only if `weighted`.
    The list is limited to what `target` loads, or by default the oldest llama.cpp that supports the
    model. If that leaves none, the tensor keeps its type.
    """
    current = type_for_target(tensor, target) if target else tensor.type
    min_bits = _MIN_EMBEDDING_BITS if tensor.name in EMBEDDINGS else 0
    smaller = [
        kind
        for kind in ENCODABLE
        if min_bits <= kind.bits < current.bits and kind.fits(tensor.shape[0])
        if weighted or kind.name not in NEED_IMATRIX
    ]
    engine = target or oldest_engine_for(model)
    return list(filter(engine.accepts, [*smaller, current])) or [current]


def build_knapsack(
    model: Structure,
    errors: Mapping[str, Mapping[TensorType, Distortion]],
    sensitivities: Mapping[str, float],
    remainders: Mapping[str, float],
) -> Knapsack:
    """Build a knapsack from the errors of each tensor's candidate types, by tensor name. For the
    tensors that GPTQ will round, `remainders` has the factor by which it scales the error."""
    alignment = alignment_of(model.metadata)

    def price(name: str, kind: TensorType, error: Distortion) -> PricedType:
        factor = remainders[name] if name in remainders and kind in GPTQ_TYPES else 1.0
        size = round_up(kind.nbytes(model.tensors[name].shape), alignment)
        return PricedType(size, sensitivities[name] * (factor * error.weights + error.inputs), kind)

    options = {name: [price(name, *each) for each in errors[name].items()] for name in errors}
    return Knapsack(options)


def knapsack_from_headers(
    model: Structure,
    candidates: Mapping[str, Sequence[TensorType]],
    sensitivities: Mapping[str, float],
) -> Knapsack:
    """Build a knapsack from each candidate type's typical error, without reading tensor data."""

    def guess(name: str, kind: TensorType) -> Distortion:
        return Distortion(0.0 if kind == model.tensors[name].type else TYPICAL_ERRORS[kind.name])

    errors = {name: {kind: guess(name, kind) for kind in candidates[name]} for name in candidates}
    return build_knapsack(model, errors, sensitivities, {})


def grade_of(divergence: float, *, measured: bool) -> str:
    """Describe a KL divergence in a few words, with thresholds taken from real quants. An estimate
    can be many times too low, so unless it is `measured`, a favourable grade is left empty."""
    grades = {0.01: "hard to tell", 0.06: "slight", 0.2: "noticeable"} if measured else {0.2: ""}
    grades[TOO_LOSSY] = "large"
    fitting = (words for limit, words in grades.items() if divergence < limit)
    return next(fitting, "too large to be worth it")


def overhead(model: Structure, changed: Collection[str], files: int) -> int:
    """Return an upper bound on the bytes of headers and manifest in an output of `files` files. The
    bound holds whatever new types the `changed` tensors get."""
    alignment, tensors = alignment_of(model.metadata), list(model.tensors.values())
    size = len(encode_header(model.metadata, tensors)) + _LATER_KEYS + _MANIFEST
    for tensor in tensors:
        parts = part_names(tensor.name)
        size += sum(_encoded_length(name) + _PER_ENTRY + alignment for name in parts)
        if tensor.name in changed:  # the keys and the manifest may each name it twice
            each = _PER_CHANGE + _CHANGE_IN_MANIFEST
            size += sum(4 * _encoded_length(name) + each for name in parts or [tensor.name])
    return size + files * (_PER_SHARD + alignment + 2 * _FILE_IN_MANIFEST)


def _encoded_length(name: str) -> int:
    return len(name.encode(errors="surrogateescape"))  # A name need not be valid UTF-8.
