"""The largest choice of types that a machine runs with all its experts in memory."""

import bisect
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from ggufkit.container.model import PlannedModel, Structure
from ggufkit.plan.demand import Demand, demand_of
from ggufkit.plan.machine import Machine
from ggufkit.plan.placement import Placement
from ggufkit.plan.planner import TooLittleRamError, place
from ggufkit.quant.budget import Knapsack, Offer
from ggufkit.table.format import Slab
from ggufkit.units import GIB

_SIZES = 4096  # that are searched


class Fit(NamedTuple):
    offers: dict[str, Offer]
    demand: Demand
    placement: Placement | None  # None if it does not run at all

    @property
    def resident(self) -> bool:
        return bool(self.placement and not self.placement.is_cold("experts"))

    @property
    def loss(self) -> float:
        return sum(offer.loss for offer in self.offers.values())


class Sizes:
    """A model's choices of types, from the smallest to the largest, on one machine. `old` has the
    table and the expert counts."""

    def __init__(self, model: Structure, old: Demand, knapsack: Knapsack, machine: Machine) -> None:
        self._model, self._old, self._knapsack, self._machine = model, old, knapsack, machine

    def largest_resident(self) -> Fit:
        """Or the smallest choice, if none is."""
        if (largest := self._at(_SIZES)).resident:
            return largest
        return self._at(
            bisect.bisect(range(1, _SIZES), False, key=lambda n: not self._at(n).resident)
        )

    def smallest_below(self, loss: float) -> Fit:
        def is_below(number: int) -> bool:
            return sum(offer.loss for offer in self._offers(number).values()) < loss

        return self._at(bisect.bisect(range(_SIZES), False, key=is_below))

    def _offers(self, number: int) -> dict[str, Offer]:
        least, most = self._knapsack.least, self._knapsack.most
        return self._knapsack.best(least + (most - least) * number // _SIZES)

    def _at(self, number: int) -> Fit:
        offers, old, machine = self._offers(number), self._old, self._machine
        demand = demand_of(_with_types(self._model, offers), old.usage, old.table, machine.context)
        try:
            return Fit(offers, demand, place(demand, machine, pinned=False))
        except TooLittleRamError:
            return Fit(offers, demand, None)


def least_ram(demand: Demand, machine: Machine) -> int:
    """In hundredths of a GiB, with which the planner keeps all the experts in memory."""

    def resident(hundredths: int) -> bool:
        try:
            then = place(demand, replace(machine, ram=int(hundredths / 100 * GIB)), pinned=False)
        except TooLittleRamError:
            return False
        return not then.is_cold("experts")

    return bisect.bisect_left(range(1 << 27), True, key=resident)


def _with_types(model: Structure, offers: Mapping[str, Offer]) -> PlannedModel:
    slabs = {n: Slab(n, model.tensors[n].shape, offer.type) for n, offer in offers.items()}
    return PlannedModel(model.path, model.metadata, {**model.tensors, **slabs})
