"""Choosing each tensor's type so that a model of a given size loses the least.

The loss is a predicted KL divergence: the sum over tensors of sensitivity times relative squared
error. Picking one type for each tensor within a number of bytes is a multiple-choice knapsack.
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

# The KL divergence from which a model is plainly worse than its original. llama-quantize's IQ2_M of
# Granite, which is small, has this much.
TOO_LOSSY = 0.5
_LEAST_EMBEDDING_BITS = 2.5  # their rows are also looked up, and fewer bits ruin those
_CELLS = 512  # of the grid on which the knapsack's last bytes are spent

# Upper bounds on the bytes that a quantized model takes beside its tensors.
_LATER_KEYS = 2 * KIB  # labels, and the names of files
_FOR_A_SHARD, _FOR_AN_ENTRY = 320, 64  # bytes of header, beside a tensor's name
_FOR_A_CHANGE = 24  # in the two keys that list changed tensors
_MANIFEST, _FILE_IN_MANIFEST, _CHANGE_IN_MANIFEST = 2 * KIB, 256, 104


class Distortion(NamedTuple):
    """The relative squared error that a type causes in one matrix's products."""

    weights: float
    inputs: float = 0.0  # what the engine adds by rounding them, which GPTQ cannot make up for


class PricedType(NamedTuple):
    """A type for one tensor, with the bytes that it takes and the KL divergence that it adds."""

    size: int
    loss: float
    type: TensorType


class Knapsack:
    """Picks one type for each tensor, for the least loss within a number of bytes.

    Tensors are upgraded in the order of loss saved for each byte, which is optimal wherever an
    upgrade ends. The bytes that are too few for the next upgrade are then spent by dynamic
    programming, on a grid that depends on that upgrade alone. So more room never gives more loss.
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

    def _spend_rest(
        self, taken: Mapping[str, PricedType], left: int, cell_size: int
    ) -> dict[str, PricedType]:
        """Return the upgrades that save the most loss within `left` bytes."""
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
    """Sort options by size, and drop each that loses no less than a smaller one."""
    kept: list[PricedType] = []
    for option in sorted(options, key=lambda each: (each.size, each.loss)):
        if not kept or option.loss < kept[-1].loss:
            kept.append(option)
    return kept


def _slope(smaller: PricedType, larger: PricedType) -> float:
    return (larger.loss - smaller.loss) / (larger.size - smaller.size)


def _lower_hull(options: Sequence[PricedType]) -> list[PricedType]:
    hull: list[PricedType] = []
    for option in options:
        while hull[1:] and _slope(hull[-2], hull[-1]) > _slope(hull[-1], option):
            hull.pop()
        hull.append(option)
    return hull


def candidate_types(
    model: Structure, tensor: TensorShape, weighted: bool, target: Target | None = None
) -> list[TensorType]:
    """List the types that a budget may give a tensor: its own and the smaller ones, since a larger
    could only add error. `weighted` says that the importance of its columns is known. With no
    target, they are those that every llama.cpp for this model loads, if there are any."""
    own = type_for_target(tensor, target) if target else tensor.type
    least_bits = _LEAST_EMBEDDING_BITS if tensor.name in EMBEDDINGS else 0
    smaller = [
        kind
        for kind in ENCODABLE
        if least_bits <= kind.bits < own.bits and kind.fits(tensor.shape[0])
        if weighted or kind.name not in NEED_IMATRIX
    ]
    engine = target or oldest_engine_for(model)
    return list(filter(engine.accepts, [*smaller, own])) or [own]


def build_knapsack(
    model: Structure,
    errors: Mapping[str, Mapping[TensorType, Distortion]],
    sensitivities: Mapping[str, float],
    remainders: Mapping[str, float],
) -> Knapsack:
    """Price the candidate types in `errors`, by tensor name. For the tensors that will be rounded
    by GPTQ, `remainders` has the share of the error's cost that it leaves."""
    alignment = alignment_of(model.metadata)

    def price(name: str, kind: TensorType, error: Distortion) -> PricedType:
        left = remainders[name] if name in remainders and kind in GPTQ_TYPES else 1.0
        size = round_up(kind.nbytes(model.tensors[name].shape), alignment)
        return PricedType(size, sensitivities[name] * (left * error.weights + error.inputs), kind)

    return Knapsack({n: [price(n, *each) for each in own.items()] for n, own in errors.items()})


def knapsack_from_headers(
    model: Structure,
    candidates: Mapping[str, Sequence[TensorType]],
    sensitivities: Mapping[str, float],
) -> Knapsack:
    """Price each tensor's candidate types by their typical errors, without reading any values."""

    def guess(name: str, kind: TensorType) -> Distortion:
        return Distortion(0.0 if kind == model.tensors[name].type else TYPICAL_ERRORS[kind.name])

    errors = {name: {kind: guess(name, kind) for kind in own} for name, own in candidates.items()}
    return build_knapsack(model, errors, sensitivities, {})


def grade_of(divergence: float, *, measured: bool) -> str:
    """Describe a KL divergence in a few words, going by those of real quants. A guess can be many
    times too low, so one that is not `measured` gets only the grades that warn."""
    grades = {0.01: "hard to tell", 0.06: "slight", 0.2: "noticeable"} if measured else {0.2: ""}
    grades[TOO_LOSSY] = "large"
    fitting = (words for limit, words in grades.items() if divergence < limit)
    return next(fitting, "too large to be worth it")


def overhead(model: Structure, changed: Collection[str], files: int) -> int:
    """Return an upper bound on the bytes of headers and manifest, for an output of so many files
    in which the `changed` tensors get new types, whichever those are."""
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
