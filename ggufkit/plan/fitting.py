"""Moved."""

from typing import Any

from ggufkit.plan.quants import Fit as Fit  # MOVED
from ggufkit.plan.quants import QuantSearch as QuantSearch  # MOVED
from ggufkit.plan.quants import least_ram_gib as least_ram_gib  # MOVED

Sizes = QuantSearch  # MOVED


def least_ram(demand: Any, machine: Any) -> int:  # OLD: least_ram_gib
    return round(100 * least_ram_gib(demand, machine))
