"""`--ram-gib`: planning the output for a machine, and embedding that plan."""

import logging
from dataclasses import replace

from ggufkit import hardware
from ggufkit.container.roles import PLAN_KEY
from ggufkit.ngram.curve import table_of
from ggufkit.ngram.paged import is_paged
from ggufkit.placement.assumptions import note_assumptions
from ggufkit.placement.demand import Demand, demand_of, table_demand
from ggufkit.placement.embedded import plan_keys
from ggufkit.placement.placement import Placement
from ggufkit.placement.planner import best_placement
from ggufkit.placement.suitability import require_plannable
from ggufkit.rewrite.draft import Draft
from ggufkit.rewrite.request import Request

log = logging.getLogger(__name__)


def require_suitable(draft: Draft, request: Request) -> Draft:
    if request.machine:
        require_plannable(draft, "Give --max-size in place of --ram-gib")
    elif request.budget and request.budget.machine:
        require_plannable(draft, "Give --size or --bpw in place of --ram-gib")
    return draft


def place(draft: Draft, request: Request) -> Draft:
    if not draft.exact or draft.pages or is_paged(draft.source) != is_paged(draft):
        draft = draft.without_keys(PLAN_KEY)  # it was made for another model
    if not (machine := request.machine):
        return draft
    found = hardware.storage_class(request.shards.cold_dir or request.main.parent)
    if not request.layout and found not in (None, machine.layout.name):
        log.warning("the plan is for nvme, but this drive seems to need --layout %s", found)
    paging, curve = draft.pages[:2] if draft.pages else table_of(draft.source)
    table = table_demand(draft, paging if is_paged(draft) else None, curve)
    demand = demand_of(draft, draft.usage, table, machine.context)
    placement = best_placement(demand, machine)
    note_assumptions(demand, placement)
    draft = draft.with_keys(plan_keys(placement))
    return replace(draft, placement=placement, cold=_cold_tensors(demand, placement))


def _cold_tensors(demand: Demand, placement: Placement) -> frozenset[str]:
    """Every layer serves each token, so unless all experts fit, no whole tensor of them is hotter
    than another."""
    cold = list(demand.idle)
    if demand.experts and placement.is_cold("experts"):
        cold += [t for block in demand.experts.routed for t in demand.experts.tensors[block]]
    return frozenset(t.name for t in cold if t.name not in placement.offload.tensors)
