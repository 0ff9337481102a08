"""A paged table in the draft: its order, its cut, its two files, and the stub in the trunk."""

import logging
import math
from dataclasses import replace
from pathlib import Path

from ggufkit.container.metadata import u32
from ggufkit.container.tensors import TABLE
from ggufkit.container.types import F32
from ggufkit.errors import UsageError
from ggufkit.plan.demand import demand_of
from ggufkit.plan.planner import Budget, SharedRam, hot_bytes
from ggufkit.quant.formats import has_encoder, is_trellis
from ggufkit.rewrite.draft import Change, Draft, NewPages
from ggufkit.rewrite.output.plan import table_paths
from ggufkit.rewrite.output.streams import Computed, OutTensor
from ggufkit.rewrite.request import Request
from ggufkit.rewrite.table.decision import Decision
from ggufkit.rewrite.table.gain import Trial, curve_of, gain_of
from ggufkit.rewrite.table.order import Ordering
from ggufkit.table import format
from ggufkit.table.geometry import Geometry, binding_of
from ggufkit.table.index import Index, source_order
from ggufkit.table.paged import ReadCurve, stored_curve, typical_curve
from ggufkit.table.pager import pager_for
from ggufkit.table.reader import PagedTable, Table
from ggufkit.table.writer import TableOutput
from ggufkit.units import GIB, format_size

log = logging.getLogger(__name__)


def with_pages(
    draft: Draft, request: Request, decision: Decision, ordering: Ordering, own: Table, rows: Table
) -> Draft:
    """`own` is the model's table, and `rows` the one that is read: the same, or a donor's."""
    geometry, old = ordering.geometry, own.paging if isinstance(own, PagedTable) else None
    stub = _stub(draft, geometry, decision, rows)
    content = Computed(lambda run: stub.data(run.state.table_id))
    trunk = draft.with_tensors([OutTensor(TABLE, stub.shape, F32, stub.nbytes, content)])
    budget = _budget(trunk, request, decision, geometry)

    # The order depends a little on the hot file's size, and that on what the order gains. So the
    # order is made for the size that a typical gain would get.
    curve = typical_curve(rows.rows, geometry.rows_per_token, decision.reorder)
    trial = None
    if decision.reorder:
        typical_size = hot_bytes(budget, decision.paging(0, 0), curve)
        new = ordering.new_order(decision, typical_size)
        index, trial, trunk = new.index, new.trial, ordering.mark(trunk, new.profile)
    else:
        index = _present_order(draft, own)

    def tried(text: Path | None) -> Trial:
        return trial if trial and not text else Trial(index, ordering.text(text))

    if index.profiled_rows:  # never on --text, which only reports, for the curve is embedded
        kept = None if decision.reorder else stored_curve(draft)
        curve = kept or curve_of(tried(None), geometry, own, decision)
    size = hot_bytes(budget, decision.paging(index.profiled_rows, 0), curve)
    paging = decision.paging(index.profiled_rows, size)

    laid_alike = old is not None and replace(paging, version=old.version) == old
    renewed = request.table.reseal or (request.table.upgrade and paging != old)
    same = rows is own and not decision.reorder and laid_alike and not renewed
    reads = {}
    if index.profiled_rows and (request.table.text or not same):
        reads = gain_of(tried(request.table.text), geometry, own, decision, size)
    if same:
        if request.table.upgrade:
            log.info("%s is in the newest paged format already", draft.path)
        return replace(draft, reads=reads)
    if 0 < size < paging.index_bytes:
        log.warning(
            "the index alone takes %s, which is over --hot-gib, and it has to be resident. "
            "--max-profiled-rows or --min-count makes it smaller",
            format_size(paging.index_bytes),
        )
    if not (request.machine or old or request.table.hot_bytes is not None):
        _note_what_stays_cold(paging)
    output = TableOutput(rows, index, paging, table_paths(request.main), request.shards.cold_dir)
    return replace(
        _with_table_keys(trunk, geometry, output, stub, curve),
        changes=(*draft.changes, *_changes(output, own)),
        pages=NewPages(paging, curve, decision.reorder),
        reads=reads,
    ).with_tasks(pager_for(output, request.job))


def _budget(trunk: Draft, request: Request, decision: Decision, geometry: Geometry) -> Budget:
    if decision.hot_bytes is not None:
        return decision.hot_bytes
    assert request.machine
    others = demand_of(trunk, trunk.usage, None, request.machine.context)
    return SharedRam(request.machine, others, geometry.rows_per_token)


def _note_what_stays_cold(paging: format.Paging) -> None:
    """A trellis type is often chosen so that nothing does."""
    if is_trellis(paging.hot_type) and paging.hot_rows < paging.stored_rows:
        log.info(
            "%s of the table will be held in RAM. --hot-gib %g holds all of it, and "
            "`ggufkit split --ram-gib N` weighs that against the experts",
            format_size(paging.hot_size(paging.hot_rows)),
            math.ceil(10 * paging.hot_size(paging.stored_rows) / GIB) / 10,
        )


def _present_order(draft: Draft, own: Table) -> Index:
    if not isinstance(own, PagedTable):
        return source_order(own.rows)
    log.info("keeping the row order that %s has", draft.path)
    return own.index


def _with_table_keys(
    trunk: Draft, geometry: Geometry, output: TableOutput, stub: format.Stub, curve: ReadCurve
) -> Draft:
    keys = format.prefixed({"version": u32(format.VERSION)})
    keys |= format.binding_keys(binding_of(trunk, geometry)) | output.trunk_keys() | stub.keys
    return trunk.without_keys(format.PREFIX).with_keys(
        keys | (curve.keys if curve.measured else {})
    )


def _changes(output: TableOutput, own: Table) -> list[Change]:
    paging, rows = output.paging, output.source
    if paging.dropped and not (isinstance(own, PagedTable) and own.paging.dropped):
        log.warning(
            "dropping %.0f%% of the table's rows is lossy: every n-gram that the profile lacks "
            "will read zeros. Measure the damage on your own text with `ggufkit verify --text`",
            100 - 100 * paging.profiled_rows / paging.rows,
        )
    elif output.exact and rows is own:
        return []
    types = [section.type for section in paging.sections if section.pages]
    odd = [kind for kind in types if not has_encoder(kind) and kind != rows.row_type]
    if odd and not output.exact:
        raise UsageError(f"ggufkit cannot encode {odd[0].name}", "Name a type with --table-type")
    now = "/".join(dict.fromkeys(t.name for t in types)) + " dropped" * paging.dropped
    return [Change(TABLE, rows.stored_types[1].name, now)]


def _stub(draft: Draft, geometry: Geometry, decision: Decision, rows: Table) -> format.Stub:
    """Refuses a table that cannot be paged."""
    refusal = f"{draft.path} cannot be paged"
    if geometry.heads < format.MIN_HEADS:
        raise UsageError(
            f"{refusal}: it has {geometry.heads} heads per order, and the bridge needs "
            f"{format.MIN_HEADS} to recover a hash",
            "Run it as it is",
        )
    stub = format.stub_for(geometry)
    # Stock llama.cpp refuses the trunk only because the stub has too few rows.
    pointless = stub.nbytes >= rows.rows * rows.row_bytes and not isinstance(rows, PagedTable)
    if stub.shape[1] >= geometry.rows_in_use or pointless:
        raise UsageError(
            f"{refusal}: its table is no larger than the stub that would replace it "
            f"({stub.shape[1]:,} rows, {format_size(stub.nbytes)})",
            "Run it as it is",
        )
    types = (decision.hot_type, decision.cold_type)
    fits = all(format.rows_per_page(kind, rows.width, decision.page_size) for kind in types)
    if not fits or 4 * rows.width < len(format.STUB_MAGIC) + format.ID_BYTES:
        raise UsageError(f"{refusal}: rows of {rows.width} values do not suit a page")
    return stub
