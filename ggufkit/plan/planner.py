"""Moved."""

from dataclasses import replace
from typing import Any, NamedTuple

from ggufkit.plan.machine import embedded_machine as embedded_machine  # MOVED
from ggufkit.plan.memory import TooLittleRamError as TooLittleRamError  # MOVED
from ggufkit.plan.memory import paged_table_demand
from ggufkit.plan.placement import best_placement as best_placement  # MOVED
from ggufkit.plan.placement import embedded_placement as embedded_placement  # MOVED
from ggufkit.plan.placement import plan_keys as plan_keys  # MOVED


class SharedRam(NamedTuple):  # OLD: tables.hot_file_size
    machine: Any
    others: Any
    rows_per_token: int


Budget = int | SharedRam  # OLD: tables.hot_file_size


def hot_bytes(budget: Budget, paging: Any, curve: Any) -> int:  # OLD: tables.hot_file_size
    if isinstance(budget, int):
        return budget
    demand = replace(budget.others, table=paged_table_demand(paging, budget.rows_per_token, curve))
    return best_placement(demand, budget.machine).ram["table"]
