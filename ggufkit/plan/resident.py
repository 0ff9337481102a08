"""Weighing a trellis table that stays in RAM against the experts that it displaces.

Such a table needs no reads on any storage, but where the experts do not fit, each byte of it is a
byte less of them. Experts that do not fit are streamed on both sides of every comparison.
"""

import contextlib
from dataclasses import dataclass, replace

from ggufkit.container.types import TensorType
from ggufkit.plan.demand import Demand, HashedTable
from ggufkit.plan.placement import WORTHWHILE, Placement
from ggufkit.plan.planner import TooLittleRamError, best_placement
from ggufkit.quant.formats import trellis_type
from ggufkit.units import format_size

ERRORS = {"TRELLIS3": 0.15, "TRELLIS2": 0.29}  # relative RMSE on Gaussian rows, the finer first
LEAST_SAVING = 0.5  # bits for each value. Less is not worth rounding the rows again


@dataclass(frozen=True)
class Weighing:
    """A table of one type that is held whole in RAM, against the model as it is."""

    type: TensorType
    size: int  # with its index
    held: Placement | None = None  # None if it does not fit, even with no expert beside it
    displaced: int = 0  # bytes of experts
    gain: float = 0.0  # an estimate: the ratio of tokens per second
    chosen: bool = False  # whether the planner, left to itself, holds all of such a table
    needless: bool = False  # whether the present rows do as well, with their hot file cut anew

    @property
    def wins(self) -> bool:
        return self.chosen and self.gain >= WORTHWHILE and not self.needless

    @property
    def option(self) -> tuple[str, str]:
        return "--table-type", self.type.name.lower()

    @property
    def in_words(self) -> str:
        experts = f"{format_size(self.displaced)} of" if self.displaced else "no"
        return (
            f"{format_size(self.size)} as {self.type.name}, with a relative error of about "
            f"{ERRORS[self.type.name]}. It displaces {experts} experts"
        )


def weighings(table: HashedTable, demand: Demand, now: Placement) -> list[Weighing]:
    """For each trellis type that would shrink the table. `now` is the best placement of `demand`.
    A table with dropped rows has none: it is small already, and has lost enough."""
    if table.paging and table.paging.dropped:
        return []
    recut = table.recut(demand)
    exact = best_placement(recut, now.machine) if recut else now
    kinds = (trellis_type(name, table.geometry.width) for name in ERRORS)
    return [
        _weigh(kind, then, now, exact)
        for kind in kinds
        if kind.bits <= table.type.bits - LEAST_SAVING
        and (then := table.in_pages(demand, now.machine, kind))
    ]


def winner(found: list[Weighing]) -> Weighing | None:
    """The finest type that wins, unless a coarser one is worth while even beside it."""
    wins = [each for each in found if each.wins]
    most = max((each.gain for each in wins), default=0.0)
    return next((each for each in wins if each.gain * WORTHWHILE > most), None)


def recommended(table: HashedTable, demand: Demand, now: Placement) -> Weighing | None:
    """The winner, without weighing where storage takes too little of the time for a gain."""
    forecast = now.forecast
    waiting = (forecast.table.seconds + forecast.experts.seconds) * forecast.tokens_per_second
    return winner(weighings(table, demand, now)) if (1 - waiting) * WORTHWHILE <= 1 else None


def weigh_present(table: HashedTable, demand: Demand, now: Placement) -> Weighing | None:
    """Holding all of a paged table in the type that it has. None if it has two."""
    recut = table.recut(demand)
    return _weigh(table.type, recut, now, now) if recut else None


def _weigh(kind: TensorType, demand: Demand, now: Placement, exact: Placement) -> Weighing:
    """`demand` has the table in `kind`, with a hot file of any size."""
    assert demand.table
    size, machine = demand.table.size, now.machine
    with contextlib.suppress(TooLittleRamError):
        held = best_placement(replace(demand, table=replace(demand.table, least=size)), machine)
        return Weighing(
            kind, size, held,
            displaced=max(_experts_in_ram(now) - _experts_in_ram(held), 0),
            gain=held.gain_over(now),
            chosen=not best_placement(demand, machine).is_cold("table"),
            needless=held.gain_over(exact) < WORTHWHILE,
        )  # fmt: skip
    return Weighing(kind, size)


def _experts_in_ram(placement: Placement) -> int:
    return placement.bytes.get("experts", {}).get("ram", 0)
