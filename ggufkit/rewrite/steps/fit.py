"""`--ram-gib`: planning the output for a machine, and embedding that plan."""

import logging
from dataclasses import replace

from ggufkit import hardware
from ggufkit.container.tensors import PLAN_KEY
from ggufkit.plan import resident
from ggufkit.plan.demand import (
    Demand,
    HashedTable,
    demand_of,
    hashed_table,
    require_plannable,
    table_demand,
)
from ggufkit.plan.placement import Placement, note_assumptions
from ggufkit.plan.planner import best_placement, plan_keys
from ggufkit.quant.formats import is_trellis
from ggufkit.rewrite.draft import Draft
from ggufkit.rewrite.request import Request, TableRequest
from ggufkit.table.paged import is_paged, table_of
from ggufkit.units import format_size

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
    paging = paging if is_paged(draft) else None
    demand = demand_of(draft, draft.usage, table_demand(draft, paging, curve), machine.context)
    placement = best_placement(demand, machine)
    note_assumptions(demand, placement)
    if table := hashed_table(draft, paging, curve):
        _note_residency(table, demand, placement, request.table)
    draft = draft.with_keys(plan_keys(placement))
    return replace(draft, placement=placement, cold=_cold_tensors(demand, placement))


def _note_residency(
    table: HashedTable, demand: Demand, placement: Placement, request: TableRequest
) -> None:
    """Whether a trellis table stays in RAM, and whether a smaller one would win by doing so."""
    cut_by_hand = request.hot_bytes is not None or bool(request.hot_type)
    if is_trellis(table.type):
        own = resident.weigh_present(table, demand, placement)
        log.info("%s", _residency(own, placement, cut_by_hand))
    if not cut_by_hand and (best := resident.recommended(table, demand, placement)):
        log.info(
            "the whole table could stay in RAM: %s, and is an estimated %.2f times as fast. "
            "That is lossy. For it, give %s",
            *(best.in_words, best.gain, " ".join(best.option)),
        )


def _residency(own: resident.Weighing | None, placement: Placement, cut_by_hand: bool) -> str:
    whole = format_size(sum(placement.bytes["table"].values()))
    if not placement.is_cold("table"):
        return f"the whole table stays in RAM: {whole}"
    part = f"{format_size(placement.ram['table'])} of the table's {whole} stays in RAM"
    if not own:
        return f"{part}: its hot rows, which have a type of their own"
    if not own.held:
        return f"{part}: there is no room for all of it"
    if own.chosen and cut_by_hand:
        return f"{part}. Without --hot-gib, all of it would"
    return (
        f"{part}: the rest of the RAM serves the experts better. The whole table would displace "
        f"{format_size(own.displaced)} of them, at an estimated {own.gain:.2f} times the speed"
    )


def _cold_tensors(demand: Demand, placement: Placement) -> frozenset[str]:
    """Every layer serves each token, so unless all experts fit, no whole tensor of them is hotter
    than another."""
    cold = list(demand.idle)
    if demand.experts and placement.is_cold("experts"):
        cold += [t for block in demand.experts.routed for t in demand.experts.tensors[block]]
    return frozenset(t.name for t in cold if t.name not in placement.offload.tensors)
