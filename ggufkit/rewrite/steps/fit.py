"""The step of `split --ram-gib`: planning the output for a machine, and sorting its tensors."""

import json
import logging
from collections.abc import Sequence

from ggufkit import hardware
from ggufkit.container.header import TensorShape
from ggufkit.container.model import Model
from ggufkit.container.roles import PLAN_KEY, TABLE
from ggufkit.container.values import text
from ggufkit.errors import InputError
from ggufkit.experts.embedded import embedded_usage
from ggufkit.experts.usage import Usage
from ggufkit.ngram.curve import ReadCurve, stored_curve, typical_curve
from ggufkit.ngram.format import Paging
from ggufkit.ngram.geometry import has_table, read_geometry
from ggufkit.ngram.paged import is_paged, open_table_files
from ggufkit.placement.demand import Demand, TableDemand, demand_of, paged_table, stock_table
from ggufkit.placement.machine import DEFAULT_CONTEXT, Machine
from ggufkit.placement.placement import Placement
from ggufkit.placement.planner import TooLittleRamError, best_placement
from ggufkit.rewrite.draft import Draft
from ggufkit.store.layouts import Layout
from ggufkit.store.presets import layout_from, load_layout
from ggufkit.units import GIB

VERSION = 1
log = logging.getLogger(__name__)


def machine_of(
    layout: Layout, ram: float, vram: float | None, reserve: float | None, context: int | None
) -> Machine:
    """Sizes are in GiB."""
    reserved = None if reserve is None else int(reserve * GIB)
    return Machine(
        int(ram * GIB), layout, int((vram or 0) * GIB), reserved, context or DEFAULT_CONTEXT
    )


def embedded_machine(model: Model) -> Machine | None:
    """The machine that the model was split for."""
    if PLAN_KEY not in model.metadata:
        return None
    origin = f"the plan embedded in {model.path}"
    try:
        plan = json.loads(model.keys.text(PLAN_KEY))
        if plan["version"] != VERSION:
            raise InputError(f"{origin} is in version {plan['version']}. Upgrade ggufkit")
        facts = plan["machine"]
        ram, vram, context = (int(facts[name]) for name in ("ram", "vram", "context"))
        reserve = None if facts["reserve"] is None else int(facts["reserve"])
        if not all(0 <= size < 1 << 52 for size in (ram, vram, context, reserve or 0)):
            raise ValueError
        return Machine(ram, layout_from(origin, facts["layout"]), vram, reserve, context)
    except (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError):
        raise InputError(f"{origin} is damaged. Run `ggufkit split --ram-gib` again") from None


def rows_per_token(model: Model) -> int:
    """Gemma's table is indexed by token, and so is read one row at a time."""
    return read_geometry(model).rows_per_token if has_table(model) else 1


def table_of(model: Model) -> tuple[Paging | None, ReadCurve | None]:
    """How the model's table lies now, and what it costs to read."""
    if TABLE not in model.tensors:
        return None, None
    if not is_paged(model):
        return None, typical_curve(model.tensors[TABLE].rows, rows_per_token(model), False)
    paging = open_table_files(model).paging
    typical = typical_curve(paging.stored_rows, rows_per_token(model), bool(paging.profiled_rows))
    return paging, stored_curve(model) or typical


def table_demand(
    model: Model, tensor: TensorShape | None, paging: Paging | None, curve: ReadCurve | None
) -> TableDemand | None:
    """Of a table that stays as it is."""
    if not tensor or not curve:
        return None
    if paging:
        return paged_table(paging, rows_per_token(model), curve, fixed=True)
    stock = typical_curve(1, rows_per_token(model), False)
    return stock_table(tensor, rows_per_token(model), stock)


def model_demand(model: Model, usage: Usage | None, context: int, sequences: int = 1) -> Demand:
    table = table_demand(model, model.tensors.get(TABLE), *table_of(model))
    return demand_of(model, model.tensors.values(), usage, table, context, sequences)


def embedded_placement(model: Model) -> Placement | None:
    """Planned afresh for the embedded machine, so that no stored figure has to be trusted."""
    if not (machine := embedded_machine(model)):
        return None
    try:
        return best_placement(model_demand(model, embedded_usage(model), machine.context), machine)
    except TooLittleRamError as error:
        raise InputError(f"the plan embedded in {model.path} does not fit it: {error}") from None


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


class Fitter:
    def __init__(self, draft: Draft) -> None:
        options, self._draft = draft.options, draft
        assert options.ram_gib is not None
        layout = draft.layout or load_layout("nvme")
        self.machine = machine_of(
            layout, options.ram_gib, options.vram_gib, options.reserve_gib, options.ctx
        )
        # The drive is not assumed from this machine, so that the same options give the same bytes.
        found = hardware.storage_class(options.cold_dir or draft.main.parent)
        if not options.layout and found not in (None, layout.name):
            log.warning("the plan is for nvme, but this drive seems to need --layout %s", found)

    def hot_budget(self, paging: Paging, curve: ReadCurve, stub: TensorShape) -> int:
        """The bytes that the hot file of such a table should have."""
        table = paged_table(paging, rows_per_token(self._draft.model), curve)
        return best_placement(self._demand(table, [stub]), self.machine).ram["table"]

    def finish(self) -> Placement:
        """Plan the draft as it now stands, and embed the plan."""
        draft = self._draft
        paging, curve = draft.paged_table or table_of(draft.model)
        paging = paging if draft.paged else None
        demand = self._demand(table_demand(draft.model, draft.tensors.get(TABLE), paging, curve))
        placement = best_placement(demand, self.machine)
        note_assumptions(demand, placement)
        draft.metadata[PLAN_KEY] = text(json.dumps({"version": VERSION, **placement.to_json()}))
        draft.classes = _classes(demand, placement)
        return placement

    def _demand(self, table: TableDemand | None, instead: Sequence[TensorShape] = ()) -> Demand:
        draft = self._draft
        tensors = [*draft.tensors.values(), *instead]
        return demand_of(draft.model, tensors, draft.usage, table, self.machine.context)


def _classes(demand: Demand, placement: Placement) -> dict[str, str]:
    """The tensors that are not simply hot. Every layer serves each token, so unless all experts
    fit, no whole tensor of them is hotter than another."""
    cold = list(demand.idle)
    if demand.experts and placement.is_cold("experts"):
        cold += [t for block in demand.experts.routed for t in demand.experts.tensors[block]]
    classes = {t.name: "cold" for t in cold if t.name not in placement.offload.tensors}
    return classes | ({TABLE: "table"} if demand.table and not demand.table.paged else {})
