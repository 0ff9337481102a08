"""Fitting an output to a machine: the expert counts to go by, and the plan of `split --ram-gib`."""

import logging
from dataclasses import dataclass
from pathlib import Path

from ggufkit import hardware
from ggufkit.calibrate.expert_counts import required_usage, warn_if_small
from ggufkit.container.tensors import EXPERTS_PREFIX, PLAN_KEY
from ggufkit.errors import InputError
from ggufkit.experts.shape import experts_of, require_experts
from ggufkit.experts.usage import Usage, embedded_usage, from_imatrix, require_fit, usage_keys
from ggufkit.plan import tables
from ggufkit.plan.machine import Machine
from ggufkit.plan.memory import Demand, demand_of, table_demand
from ggufkit.plan.placement import Placement, best_placement, note_assumptions
from ggufkit.quant.formats import is_trellis
from ggufkit.rewrite.draft import Draft
from ggufkit.rewrite.inputs import SharedInputs
from ggufkit.rewrite.options import Options
from ggufkit.rewrite.table import PlannedTable
from ggufkit.table.geometry import has_table
from ggufkit.table.model import ReadCurve, is_paged, paging_and_curve
from ggufkit.units import format_size

log = logging.getLogger(__name__)


def find_expert_counts(draft: Draft, options: Options, inputs: SharedInputs) -> Usage | None:
    """Return the expert counts of the profile, or else of the imatrix, or else of the model.

    Either file may have been given for its other part: the n-grams, or the importance of columns.
    """
    profile, imatrix, usage = inputs.profile, inputs.imatrix, None
    experts = experts_of(draft) if profile or imatrix else None
    if profile and profile.experts:
        usage = require_fit(profile.experts, experts, profile.origin, draft.path)
    elif profile and profile.counts_ngrams and not has_table(draft):
        raise InputError(
            f"{profile.origin} was made for another model: it counts only n-grams, and "
            f"{draft.path} has no table",
            "Make a profile for this model with `ggufkit profile`",
        )
    elif imatrix and options.changes_types:
        usage = from_imatrix(imatrix, experts) if experts else None
    elif imatrix:
        usage = required_usage(imatrix, require_experts(draft))
    return warn_if_small(usage, experts) if usage and experts else embedded_usage(draft)


def with_expert_counts(draft: Draft, usage: Usage | None) -> Draft:
    """Embed the counts and their fill order, which depends on the experts' present sizes."""
    if not usage or not (experts := experts_of(draft)):
        return draft
    if not usage.hit_rates:
        draft = draft.without_keys(f"{EXPERTS_PREFIX}.held_out")
    return draft.with_keys(usage_keys(experts, usage))


def without_stale_plan(draft: Draft, table: PlannedTable) -> Draft:
    """Remove the source's embedded plan, if the output is no longer the model that it was for."""
    same = draft.exact and not table.new_curve and is_paged(draft.source) == is_paged(draft)
    return draft if same else draft.without_keys(PLAN_KEY)


def memory_demand(
    draft: Draft, table: PlannedTable, usage: Usage | None, machine: Machine
) -> Demand:
    of_table = table_demand(draft, table.paging, _read_curve(draft, table))
    return demand_of(draft, usage, of_table, machine.context)


def _read_curve(draft: Draft, table: PlannedTable) -> ReadCurve | None:
    return table.new_curve or paging_and_curve(draft.source)[1]


@dataclass(frozen=True)
class MachineSplit:
    """A model's placement on a machine, and the tensors that it leaves on storage."""

    placement: Placement
    cold: frozenset[str]


def plan_split(
    draft: Draft,
    table: PlannedTable,
    usage: Usage | None,
    machine: Machine,
    options: Options,
    main: Path,
) -> MachineSplit:
    """Place the output `main` on the machine, and log what the user should know of that."""
    found = hardware.storage_class(options.cold_dir or main.parent)
    if not options.layout and found not in (None, machine.layout.name):
        log.warning("the plan is for nvme, but this drive seems to need --layout %s", found)
    demand = memory_demand(draft, table, usage, machine)
    placement = best_placement(demand, machine)
    note_assumptions(demand, placement)
    if hashed := tables.hashed_table(draft, table.paging, _read_curve(draft, table)):
        cut_by_hand = options.hot_gib is not None or bool(options.hot_type)
        _log_table_residency(hashed, demand, placement, cut_by_hand)
    # Every layer serves each token. So unless all experts fit, no tensor of them is the hotter.
    cold = list(demand.idle)
    if demand.experts and placement.is_cold("experts"):
        cold += [t for block in demand.experts.routed for t in demand.experts.tensors[block]]
    names = frozenset(t.name for t in cold if t.name not in placement.offload.tensors)
    return MachineSplit(placement, names)


def _log_table_residency(
    table: tables.HashedTable, demand: Demand, placement: Placement, cut_by_hand: bool
) -> None:
    """Say whether a trellis table stays in RAM, and whether a smaller type would gain by that."""
    if is_trellis(table.type):
        own = tables.compare_present_type(table, demand, placement)
        log.info("%s", _describe_residency(own, placement, cut_by_hand))
    if not cut_by_hand and (best := tables.recommend_resident(table, demand, placement)):
        log.info(
            "the whole table could stay in RAM: %s, and is an estimated %.2f times as fast. "
            "That is lossy. For it, give %s",
            *(best.description, best.gain, " ".join(best.option)),
        )


def _describe_residency(
    own: tables.ResidentTable | None, placement: Placement, cut_by_hand: bool
) -> str:
    whole = format_size(sum(placement.bytes["table"].values()))
    if not placement.is_cold("table"):
        return f"the whole table stays in RAM: {whole}"
    part = f"{format_size(placement.ram['table'])} of the table's {whole} stays in RAM"
    if not own:
        return f"{part}: its hot rows, which have a type of their own"
    if not own.placement:
        return f"{part}: there is no room for all of it"
    if own.chosen and cut_by_hand:
        return f"{part}. Without --hot-gib, all of it would"
    return (
        f"{part}: the rest of the RAM serves the experts better. The whole table would displace "
        f"{format_size(own.displaced)} of them, at an estimated {own.gain:.2f} times the speed"
    )
