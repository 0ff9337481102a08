"""Fitting an output to a machine: its expert usage counts, and the plan of `split --ram-gib`."""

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
from ggufkit.plan.placement import Placement, best_placement, log_assumptions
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
    """Return the experts' usage counts from the profile, or else the imatrix, or else the model.

    A profile or imatrix may lack counts, if it was given only for its n-grams or its weights.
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
    """Store the counts and the fill order in the metadata. The order depends on the final types."""
    if not usage or not (experts := experts_of(draft)):
        return draft
    if not usage.hit_rates:
        draft = draft.without_keys(f"{EXPERTS_PREFIX}.held_out")
    return draft.with_keys(usage_keys(experts, usage))


def without_stale_plan(draft: Draft, table: PlannedTable) -> Draft:
    """Remove the placement plan that the source had embedded, if the rewrite invalidates it."""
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
    """A model's placement on a machine, and the names of the tensors that stay on storage."""

    placement: Placement
    cold: frozenset[str]


def plan_split(
    draft: Draft,
    table: PlannedTable,
    usage: Usage | None,
    machine: Machine,
    options: Options,
    out_path: Path,
) -> MachineSplit:
    """Decide which tensors the machine keeps in memory, and log the assumptions and any advice."""
    found = hardware.storage_class(options.cold_dir or out_path.parent)
    if not options.layout and found not in (None, machine.layout.name):
        log.warning("the plan is for nvme, but this drive seems to need --layout %s", found)
    demand = memory_demand(draft, table, usage, machine)
    placement = best_placement(demand, machine)
    log_assumptions(demand, placement)
    hashed = tables.hashed_table(draft, table.paging, _read_curve(draft, table))
    if hashed and machine.has_bridge:
        hot_size_given = options.hot_gib is not None or bool(options.hot_type)
        _log_table_residency(hashed, demand, placement, hot_size_given)
    # Each token uses every layer, so no expert tensor is hotter than another: unless they all
    # fit in memory, all are cold.
    cold = list(demand.idle)
    if placement.is_cold("experts"):
        cold += demand.routed
    names = frozenset(t.name for t in cold if t.name not in placement.offload.tensors)
    return MachineSplit(placement, names)


def _log_table_residency(
    table: tables.HashedTable, demand: Demand, placement: Placement, hot_size_given: bool
) -> None:
    """Log whether a trellis table stays in RAM, and suggest a smaller type if that is faster."""
    if is_trellis(table.type):
        present = tables.compare_present_type(table, demand, placement)
        log.info("%s", _describe_residency(present, placement, hot_size_given))
    if not hot_size_given and (best := tables.recommend_resident(table, demand, placement)):
        log.info(
            "the whole table could stay in RAM: %s, and is an estimated %.2f times as fast. "
            "That is lossy. For it, give %s",
            *(best.description, best.gain, " ".join(best.option)),
        )


def _describe_residency(
    present: tables.ResidentTable | None, placement: Placement, hot_size_given: bool
) -> str:
    whole = format_size(sum(placement.bytes["table"].values()))
    if not placement.is_cold("table"):
        return f"the whole table stays in RAM: {whole}"
    part = f"{format_size(placement.ram['table'])} of the table's {whole} stays in RAM"
    if not present:
        return f"{part}: its hot rows, which have a type of their own"
    if not present.placement:
        return f"{part}: there is no room for all of it"
    if present.chosen and hot_size_given:
        return f"{part}. Without --hot-gib, all of it would"
    return (
        f"{part}: the rest of the RAM serves the experts better. The whole table would displace "
        f"{format_size(present.displaced)} of them, at an estimated {present.gain:.2f} times "
        "the speed"
    )
