"""Searching for the largest quant of a model that fits in a machine's memory, or on its GPUs.

`quantize --ram-gib` or `--vram-gib` writes that quant. `plan` only suggests it, based on the
model's headers.
"""

import bisect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from ggufkit.container.header import TensorSpec, alignment_of, encode_header
from ggufkit.container.model import Model, PlannedModel, Structure
from ggufkit.container.types import TYPES
from ggufkit.plan.machine import Machine
from ggufkit.plan.memory import Demand, offload
from ggufkit.plan.placement import Placement, try_to_place
from ggufkit.quant import budget, prior
from ggufkit.quant.budget import Knapsack, PricedType
from ggufkit.quant.policy import TOKENS, TypeRequest, unassigned_tensors
from ggufkit.table.geometry import has_table
from ggufkit.table.model import companion_bytes, files_of, is_paged, without_hashed_table
from ggufkit.units import GIB, round_up, size_at_least

# The highest KL divergence for a recommended quant. The margin allows for atypical tensors.
DECENT_LOSS = 0.8 * budget.TOO_LOSSY
_STEPS = 4096  # the number of intervals between the smallest and the largest size searched


class Fit(NamedTuple):
    """A candidate choice of tensor types, and the placement that it would get on the machine."""

    offers: dict[str, PricedType]  # the chosen type of each tensor, by name
    demand: Demand
    placement: Placement | None  # None if it does not run at all

    @property
    def resident(self) -> bool:
        """Whether the model runs, with all its experts in RAM or VRAM."""
        return _holds_all_experts(self.placement)

    @property
    def on_gpu(self) -> bool:
        """Whether the GPUs hold the whole model, with its context."""
        return bool(self.placement and self.placement.offload.is_complete)


@dataclass(frozen=True)
class QuantSearch:
    """A binary search over size budgets, for each of which `knapsack` chooses the tensor types.

    Only those types vary. The table, expert usage and context are taken from `demand`.
    """

    model: Structure
    demand: Demand
    knapsack: Knapsack
    machine: Machine

    def largest_resident(self) -> Fit:
        """Return the largest quant whose experts all fit in memory, or else the smallest."""
        return self._largest(lambda fit: fit.resident)

    def largest_on_gpu(self) -> Fit:
        """Return the largest quant that lies wholly on the GPUs, or else the smallest.

        llama.cpp keeps the embeddings in RAM, so unless they serve as the output too, they take no
        room there and get a type that loses next to nothing.
        """
        offers = (fit := self._largest(lambda fit: fit.on_gpu)).offers
        if TOKENS not in offers or self.demand.tied_output:
            return fit
        bits = max(offers[TOKENS].type.bits, TYPES["Q8_0"].bits)
        return self._fit(offers | {TOKENS: self.knapsack.finest(TOKENS, bits)})

    def _largest(self, fits: Callable[[Fit], bool]) -> Fit:
        def fit_at(step: int) -> Fit:
            return self._fit(self._offers(step))

        if fits(largest := fit_at(_STEPS)):
            return largest
        return fit_at(bisect.bisect(range(1, _STEPS), False, key=lambda n: not fits(fit_at(n))))

    def smallest_below(self, loss: float) -> Fit:
        """Return the smallest quant whose predicted KL divergence is below `loss`."""
        step = bisect.bisect(range(_STEPS), False, key=lambda n: _loss(self._offers(n)) < loss)
        return self._fit(self._offers(step))

    def _offers(self, step: int) -> dict[str, PricedType]:
        least, most = self.knapsack.least, self.knapsack.most
        return self.knapsack.best(least + (most - least) * step // _STEPS)

    def _fit(self, offers: dict[str, PricedType]) -> Fit:
        tensors = dict(self.model.tensors)
        for name, offer in offers.items():
            tensors[name] = TensorSpec(name, tensors[name].shape, offer.type)
        model = PlannedModel(self.model.path, self.model.metadata, tensors)
        demand = replace(self.demand, model=model)
        return Fit(offers, demand, try_to_place(demand, self.machine))


def least_ram_gib(demand: Demand, machine: Machine, projector: Model | None) -> float:
    """Return the least RAM, to a hundredth of a GiB, that keeps all the experts in memory."""

    def is_enough(hundredths: int) -> bool:
        larger = replace(machine, ram=int(hundredths / 100 * GIB))
        return _holds_all_experts(try_to_place(demand, larger.with_projector(projector, False)))

    return bisect.bisect_left(range(1 << 27), True, key=is_enough) / 100


def lacking_vram(demand: Demand, machine: Machine) -> int:
    """Return the bytes that the first GPU would need besides, to hold the whole model."""
    first, *others = machine.gpus

    def is_enough(extra: int) -> bool:
        return offload(demand, [first + extra, *others]).is_complete

    return bisect.bisect_left(range(1 << 50), True, key=is_enough)


def _holds_all_experts(placement: Placement | None) -> bool:
    return bool(placement and not placement.is_cold("experts"))


def _loss(offers: Mapping[str, PricedType]) -> float:
    return sum(offer.loss for offer in offers.values())


class Quant(NamedTuple):
    """A smaller quant of the model that `plan` can suggest."""

    size: int  # of its files, the table included
    loss: float  # a rough guess at its KL divergence
    placement: Placement
    options: list[str]  # the arguments that make `ggufkit quantize` write it

    @property
    def loss_description(self) -> str:
        guess = f"a KL divergence guessed at {self.loss:.2g}"
        grade = budget.grade_of(self.loss, measured=False)
        return f"{guess}, which is {grade}" if grade else guess


class SmallerQuants:
    """Suggests smaller quants of a model, using only its headers.

    A method returns None if its quant would not run, or would change no type. `has_imatrix` allows
    the low-bit types that need one. `measured` has sensitivities by tensor, from a profile.
    """

    def __init__(
        self,
        model: Model,
        demand: Demand,
        machine: Machine,
        has_imatrix: bool,
        measured: Mapping[str, float],
        projector: Model | None,
    ) -> None:
        names = unassigned_tensors(model, without_hashed_table(model), TypeRequest())
        types = {n: budget.candidate_types(model, model.tensors[n], has_imatrix) for n in names}
        sensitivities = prior.with_measurements(prior.sensitivities(model), measured)
        knapsack = budget.knapsack_from_headers(model, types, sensitivities)
        self._model, self._machine, self._projector = model, machine, projector
        self._search = QuantSearch(
            model, demand, knapsack, machine.with_projector(projector, False)
        )

    def largest_that_fits(self) -> Quant | None:
        """Return the largest quant whose experts all fit in memory, or else the smallest."""
        fit = self._search.largest_resident()
        return self._quant(fit, self._machine.flags if fit.resident else None)

    def largest_on_gpu(self) -> Quant | None:
        """Return the largest quant that lies wholly on the GPUs, if any does."""
        machine = self._machine
        search = replace(self._search, machine=machine.with_projector(self._projector, on_gpu=True))
        fit = search.largest_on_gpu()
        return self._quant(fit, machine.gpu_flags) if fit.on_gpu else None

    def smallest_decent(self) -> Quant | None:
        """Return the smallest quant that loses less than DECENT_LOSS, whatever the machine."""
        return self._quant(self._search.smallest_below(DECENT_LOSS), None)

    def best_that_runs(self) -> Quant | None:
        """Suggest a quant for a model that does not run at all, preferring acceptable quality."""
        largest = self.largest_that_fits()
        if largest and (largest.loss < budget.TOO_LOSSY or _holds_all_experts(largest.placement)):
            return largest
        return self.smallest_decent() or largest

    def _quant(self, fit: Fit, options: list[str] | None) -> Quant | None:
        """Describe `fit` as a suggestion. Without `options`, its command selects it by --size."""
        model, offers = self._model, fit.offers
        if not fit.placement or all(o.type == model.tensors[n].type for n, o in offers.items()):
            return None
        alignment, tensors = alignment_of(model.metadata), list(model.tensors.values())
        chosen = sum(offer.size for offer in offers.values())
        others = sum(round_up(t.nbytes, alignment) for t in tensors if t.name not in offers)
        data = chosen + others + companion_bytes(model)
        if not options:
            enough = size_at_least(data + budget.overhead(model, offers, len(files_of(model))))
            options = ["--size", "least" if chosen == self._search.knapsack.least else enough]
            if has_table(model) and not is_paged(model):  # The forecast is for the table as it is.
                options += ["--table-type", "keep"]
        size = data + len(encode_header(model.metadata, tensors))
        return Quant(size, _loss(offers), fit.placement, options)
