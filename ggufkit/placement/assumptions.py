"""Telling the user which of a forecast's figures were not measured."""

import logging

from ggufkit.placement.demand import Demand
from ggufkit.placement.placement import Placement

log = logging.getLogger(__name__)


def note_assumptions(demand: Demand, placement: Placement) -> None:
    if placement.is_cold("experts") and not demand.usage:
        log.info(
            "with no expert profile, their use is taken to be as uneven as is typical. "
            "--imatrix or --profile gives real counts"
        )
    elif placement.is_cold("experts") and demand.usage and not demand.usage.hit_rates:
        log.info(
            "counts alone flatter a fill order, and understate the page cache. "
            "A profile made with --experts or --trace has held-out hit rates"
        )
    if placement.is_cold("table") and demand.table and not demand.table.measured:
        log.info("table reads are those typical of prose. `ggufkit bench` measures your own")
