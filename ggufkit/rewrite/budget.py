"""The types phase, for a budget: `--size`, `--bpw`, or `quantize --ram-gib` or `--vram-gib`.

Choosing the types with the least predicted KL divergence is a knapsack problem, in which an offer
is one type for one tensor, with its size and loss. It is solved twice. The first run uses only
headers, so that an impossible budget is refused before hours of calibration. The second uses
quantization errors sampled from each tensor.
"""

import json
import logging
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ggufkit.container.header import alignment_of
from ggufkit.container.model import Model
from ggufkit.container.types import TensorType
from ggufkit.errors import UsageError
from ggufkit.experts.usage import Usage
from ggufkit.llamacpp.architectures import architecture_of
from ggufkit.llamacpp.kinds import kind_of
from ggufkit.llamacpp.programs import find_installation
from ggufkit.llamacpp.targets import NEWEST, Target, load_target
from ggufkit.plan.machine import Machine
from ggufkit.plan.placement import Placement
from ggufkit.plan.quants import Fit, QuantSearch, lacking_vram, least_ram_gib
from ggufkit.quant import budget, prior
from ggufkit.quant.budget import Knapsack, PricedType
from ggufkit.quant.cautions import has_importance, warn_if_too_lossy, warn_of_gaps
from ggufkit.quant.policy import TypeRequest, type_for_target, unassigned_tensors
from ggufkit.rewrite.draft import Draft, files_of_tasks, total_size
from ggufkit.rewrite.inputs import SharedInputs
from ggufkit.rewrite.machine import memory_demand, with_expert_counts
from ggufkit.rewrite.options import LEAST, Options
from ggufkit.rewrite.plan import BudgetChoice, Evidence
from ggufkit.rewrite.pricing import sampled_knapsack
from ggufkit.rewrite.table import PlannedTable, advice_to_shrink, tables_for_budget
from ggufkit.rewrite.types import with_file_type_of_content, with_guard, with_types
from ggufkit.table.geometry import has_table
from ggufkit.table.model import is_hashed_table, logical_tensors
from ggufkit.units import GIB, KIB, MIB, ceil_div, format_size, round_up

log = logging.getLogger(__name__)


class Selection(NamedTuple):
    """The types that were chosen to meet a budget."""

    offers: Mapping[str, PricedType]  # by tensor; empty if the model meets the budget unchanged
    cap: int | None = None  # the budget in bytes, if it is a size
    placement: Placement | None = None  # if the budget is a machine


class Candidates:
    """Lists the types that each tensor may get, and builds the knapsack problem from them.

    `free` names the tensors whose type the budget chooses. `types` has their candidate types,
    smallest first. It also has each tensor that another option converts, with that type as its only
    candidate, so that its size and loss are counted.
    """

    def __init__(
        self, draft: Draft, types: TypeRequest, options: Options, inputs: SharedInputs
    ) -> None:
        self.draft, self._named, self.inputs = draft, bool(types), inputs
        self._tensors, target = draft.source.tensors, inputs.target
        names = [n for n in self._tensors if n in draft.tensors and not is_hashed_table(draft, n)]
        self.free = unassigned_tensors(draft, [self._tensors[name] for name in names], types)
        self.free += tables_for_budget(draft, types, options)
        self.types = {name: self._allowed(name, target) for name in self.free}
        for name in names:
            planned = draft.tensors[name]
            qtype = type_for_target(planned, target) if target else planned.type
            if name not in self.types and qtype != self._tensors[name].type:
                self.types[name] = [qtype]

    def _allowed(self, name: str, target: Target | None) -> list[TensorType]:
        tensor = self._tensors[name]
        weighted = has_importance(tensor, self.inputs.importance, self.inputs.calibrated)
        return budget.candidate_types(self.draft, tensor, weighted, target)

    @property
    def evidence(self) -> Evidence:
        if self.inputs.saved_measurement or self.inputs.calibration:
            return "measured"
        return "imatrix" if self.inputs.imatrix else "prior"

    def ways_to_shrink(self) -> list[str]:
        """Return a sentence of advice for each option that would allow a smaller model."""
        ways, newest = [], load_target(NEWEST)
        if self.evidence == "prior":
            ways.append(f"{better_evidence(self.draft.source)} would allow smaller types")
        if self._named:
            ways.append("Types that are given by name stay as given")
        lower = (self._allowed(n, newest)[0].bits < self.types[n][0].bits for n in self.free)
        if not self.inputs.target and any(lower):
            ways.append(f"--target {NEWEST} would allow Q2_0, which older builds cannot load")
        return ways

    def unchanged(self) -> dict[str, PricedType]:
        """Return the size and loss of each tensor if the budget converts none of them."""
        largest = {name: qtypes[-1:] for name, qtypes in self.types.items()}
        if not self.inputs.target:
            largest |= {name: [self._tensors[name].type] for name in self.free}
        knapsack = self.from_headers(largest)
        return knapsack.best(knapsack.most)

    def from_headers(self, types: Mapping[str, Sequence[TensorType]]) -> Knapsack:
        """Build a knapsack with guessed losses. Sampling may later exclude some of its types."""
        return budget.knapsack_from_headers(self.draft, types, prior.sensitivities(self.draft))

    def from_samples(self) -> Knapsack:
        """Build a knapsack from sampled quantization errors. --calibrate also runs the model."""
        return sampled_knapsack(self.draft, self.types, self.inputs)


def better_evidence(model: Model) -> str:
    """Name the options that would improve a budget's choice. Only some models can be calibrated."""
    can_run = kind_of(model) == "model"
    if can_run and not architecture_of(model).runner:
        engine = find_installation()
        can_run = bool(engine.path) and not engine.lacks(model.architecture)
    return "--imatrix or --calibrate auto" if can_run else "--imatrix"


def select_for_size(
    candidates: Candidates,
    options: Options,
    table: PlannedTable,
    usage: Usage | None,
    unchanged: int,
) -> Selection:
    """Select the types for --size or --bpw.

    `unchanged` is the output's size in bytes if the budget converts no tensor. It is exact, so that
    a source that only just fits is not requantized.
    """
    draft = candidates.draft
    weights, reserved = _count_weights(draft.source), _reserved_bytes(candidates, table, usage)

    def cap_for(knapsack: Knapsack) -> int:
        """Return the budget in bytes. Refuse it if even the smallest types exceed it."""
        least = min(reserved + knapsack.least, unchanged)
        if options.size == LEAST:
            return least
        cap = int(options.size or 0) if options.bpw is None else int(options.bpw * weights / 8)
        if cap >= least:
            return cap
        if options.bpw is None:
            unit, scale = ("MiB", MIB) if least > 100 * MIB else ("KiB", KIB)
            enough = f"--size {ceil_div(least, scale)}{unit}"
        else:
            enough = f"--bpw {math.floor(800 * least / weights + 1) / 100:g}"
        ways = [*advice_to_shrink(draft, table), *candidates.ways_to_shrink()]
        raise UsageError(
            f"no choice of types makes {draft.path} as small as {format_size(cap)}",
            ". ".join([f"The least that works is {enough}", *ways]),
        )

    if (cap := cap_for(candidates.from_headers(candidates.types))) >= unchanged:
        return Selection({}, cap)
    knapsack = candidates.from_samples()
    cap = cap_for(knapsack)
    return Selection(knapsack.best(cap - reserved) if cap < unchanged else {}, cap)


def _reserved_bytes(candidates: Candidates, table: PlannedTable, usage: Usage | None) -> int:
    """Return an upper bound on the bytes of the non-candidate tensors, headers and manifest.

    The layout phase cannot supply this number: the manifest is known only after writing, and if the
    bound depended on the chosen types, a larger budget could leave less room for the tensors.
    """
    draft, inputs = with_expert_counts(candidates.draft, usage), candidates.inputs
    draft = with_guard(draft.with_keys(inputs.rotation.keys), inputs.target)
    changed = {*candidates.types, *inputs.rotation.names}
    alignment, tensors = alignment_of(draft.metadata), draft.tensors.values()
    size = sum(round_up(t.nbytes, alignment) for t in tensors if t.name not in candidates.types)
    shards = len(draft.source.shards)
    if cap := inputs.options.max_size:  # Any two adjacent shards together exceed --max-size.
        needed = 2 * ceil_div(sum(t.nbytes for t in draft.source.tensors.values()), cap) + 2
        shards = max(shards, min(needed, len(tensors) + 1))
    file_count = shards + len(files_of_tasks(table.tasks))
    size += total_size(table.tasks) + budget.overhead(draft, changed, file_count)
    # The manifest also holds these fields, whose length is unbounded.
    history = inputs.manifest.steps if inputs.manifest else []
    fields = [history, inputs.options.tensor_type, table.reads]
    if inputs.projector_name:
        fields.append({"projector": inputs.projector_name})
    return size + len(json.dumps(fields, indent=2))


def select_for_machine(
    candidates: Candidates, table: PlannedTable, usage: Usage | None, machine: Machine, on_gpu: bool
) -> Selection:
    """Select the largest types with which the machine keeps all the experts in memory.

    With `on_gpu`, its GPUs must hold the whole model.
    """
    draft = candidates.draft
    demand = memory_demand(draft, table, usage, machine)
    left = machine.with_projector(candidates.inputs.projector, on_gpu)

    def largest(knapsack: Knapsack) -> Fit:
        search = QuantSearch(draft, demand, knapsack, left)
        return search.largest_on_gpu() if on_gpu else search.largest_resident()

    def fits(fit: Fit) -> bool:
        return fit.on_gpu if on_gpu else fit.resident

    fit = largest(Knapsack({name: [offer] for name, offer in candidates.unchanged().items()}))
    if fits(fit):
        return Selection({}, placement=fit.placement)
    if fits(fit := largest(candidates.from_headers(candidates.types))):
        fit = largest(candidates.from_samples())
    if fits(fit):
        return Selection(fit.offers, placement=fit.placement)
    if on_gpu:
        first = math.ceil(100 * (machine.gpus[0] + lacking_vram(fit.demand, left)) / GIB) / 100
        sizes = ",".join(f"{gib:g}" for gib in (first, *(size / GIB for size in machine.gpus[1:])))
        place = (
            f"{format_size(sum(machine.gpus))} of VRAM with {machine.context:,} tokens of context"
        )
        enough = f"--vram-gib {sizes}. Add --ram-gib to keep the rest in RAM, or lower --ctx"
    else:
        place = f"{format_size(machine.ram)} of RAM"
        enough = f"--ram-gib {least_ram_gib(fit.demand, machine, candidates.inputs.projector):g}"
    raise UsageError(
        f"no choice of types keeps {draft.path} in {place}",
        ". ".join([f"The least that works is {enough}", *candidates.ways_to_shrink()]),
    )


def apply_selection(
    candidates: Candidates, selection: Selection, output: str, on_gpu: bool
) -> tuple[Draft, BudgetChoice]:
    """Return the draft with the selected types, and a summary whose size `with_size` fills in."""
    draft, inputs, tensors = candidates.draft, candidates.inputs, candidates.draft.source.tensors
    offers, cap, placement = selection
    evidence, loss = candidates.evidence if offers else "prior", None
    if prior.applies_to(draft):
        loss = sum(offer.loss for offer in (offers or candidates.unchanged()).values())
        warn_if_too_lossy(output, loss, measured=evidence == "measured")
    chosen = {name: offers[name].type for name in candidates.free if name in offers}
    changed = {name: qtype for name, qtype in chosen.items() if qtype != tensors[name].type}
    if not changed:
        level = logging.INFO if placement else logging.WARNING  # A size may have been mistyped.
        log.log(level, "for %s, the budget changes no type, as it is met without that", output)
    else:
        if inputs.importance:
            warn_of_gaps(inputs.importance, (tensors[name] for name in chosen), inputs.calibrated)
        wanted = [(tensors[name], qtype) for name, qtype in changed.items()]
        draft = with_file_type_of_content(with_types(draft, wanted, inputs.importance))
    table_types = (qtype.name for name, qtype in changed.items() if is_hashed_table(draft, name))
    return draft, BudgetChoice(
        size=0,
        bpw=0.0,
        cap=cap,
        kl_divergence=loss,
        evidence=evidence,
        table=("apart" if placement else "counted") if has_table(draft) else None,
        table_type=next(table_types, None),
        table_in_ram=placement.ram["table"] if placement and not on_gpu else None,
    )


def with_size(choice: BudgetChoice, size: int, source: Model) -> BudgetChoice:
    """Fill in a budget summary's size and bits per weight, once the exact size is known."""
    if choice["cap"] is not None and size > choice["cap"]:
        raise RuntimeError(f"the headers take {size - choice['cap']:,} bytes more than reserved")
    return {**choice, "size": size, "bpw": 8 * size / _count_weights(source)}


def _count_weights(model: Model) -> int:
    return sum(math.prod(tensor.shape) for tensor in logical_tensors(model).values())
