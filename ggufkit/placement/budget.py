"""The RAM that a paged table's hot file may have."""

from dataclasses import dataclass, replace

from ggufkit.ngram.curve import ReadCurve
from ggufkit.ngram.format import Paging
from ggufkit.placement.demand import Demand, paged_table
from ggufkit.placement.machine import Machine
from ggufkit.placement.planner import best_placement


@dataclass(frozen=True)
class SharedRam:
    """A machine's RAM, for which the table competes with the experts."""

    machine: Machine
    others: Demand  # of all but the table
    rows_per_token: int


Budget = int | SharedRam


def hot_bytes(budget: Budget, paging: Paging, curve: ReadCurve) -> int:
    if isinstance(budget, int):
        return budget
    demand = replace(budget.others, table=paged_table(paging, budget.rows_per_token, curve))
    return best_placement(demand, budget.machine).ram["table"]
