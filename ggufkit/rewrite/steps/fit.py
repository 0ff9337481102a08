"""The step of `split --ram-gib`: planning the output for a machine, and sorting its tensors."""

import logging
from collections.abc import Sequence

from ggufkit import hardware
from ggufkit.container.header import TensorShape
from ggufkit.container.model import Sketch
from ggufkit.container.roles import TABLE
from ggufkit.ngram.curve import ReadCurve, table_of
from ggufkit.ngram.format import Paging
from ggufkit.ngram.geometry import rows_per_token
from ggufkit.placement.assumptions import note_assumptions
from ggufkit.placement.demand import (
    Demand,
    TableDemand,
    demand_of,
    paged_table,
    table_demand,
)
from ggufkit.placement.embedded import plan_keys
from ggufkit.placement.machine import machine_of
from ggufkit.placement.placement import Placement
from ggufkit.placement.planner import best_placement
from ggufkit.rewrite.draft import Draft
from ggufkit.store.presets import load_layout

log = logging.getLogger(__name__)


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
        demand = self._demand(
            table_demand(
                Sketch(draft.model.path, draft.model.metadata, draft.tensors), paging, curve
            )
        )
        placement = best_placement(demand, self.machine)
        note_assumptions(demand, placement)
        draft.metadata |= plan_keys(placement)
        draft.classes = _classes(demand, placement)
        return placement

    def _demand(self, table: TableDemand | None, instead: Sequence[TensorShape] = ()) -> Demand:
        draft = self._draft
        tensors = {t.name: t for t in (*draft.tensors.values(), *instead)}
        model = Sketch(draft.model.path, draft.model.metadata, tensors)
        return demand_of(model, draft.usage, table, self.machine.context)


def _classes(demand: Demand, placement: Placement) -> dict[str, str]:
    """The tensors that are not simply hot. Every layer serves each token, so unless all experts
    fit, no whole tensor of them is hotter than another."""
    cold = list(demand.idle)
    if demand.experts and placement.is_cold("experts"):
        cold += [t for block in demand.experts.routed for t in demand.experts.tensors[block]]
    classes = {t.name: "cold" for t in cold if t.name not in placement.offload.tensors}
    return classes | ({TABLE: "table"} if demand.table and not demand.table.paged else {})
