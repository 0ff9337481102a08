"""The step of `repack` that deals with the n-gram table."""

import functools
import logging
from pathlib import Path

from ggufkit.container.model import stem_of
from ggufkit.container.roles import TABLE
from ggufkit.container.types import F32
from ggufkit.container.values import text, u32
from ggufkit.errors import UsageError
from ggufkit.ngram import format
from ggufkit.ngram.embedded import profile_keys
from ggufkit.ngram.geometry import Geometry, binding_of, read_geometry
from ggufkit.ngram.index import Index
from ggufkit.ngram.order import MAX_PROFILED_ROWS, build_index
from ggufkit.ngram.profile import Profile
from ggufkit.ngram.table import PagedTable, Table, open_table
from ggufkit.rewrite.draft import Draft
from ggufkit.rewrite.ordering import Ordering
from ggufkit.rewrite.pager import pager_for
from ggufkit.rewrite.plan import table_paths
from ggufkit.rewrite.streams import Computed, GgufFile, OutTensor
from ggufkit.rewrite.table_files import TableOutput
from ggufkit.units import GIB, format_size

DEFAULT_HOT_GIB = 1.0
log = logging.getLogger(__name__)


def plan_table(draft: Draft) -> None:
    options = draft.options
    geometry = read_geometry(draft.model)
    source = open_table(draft.model, geometry)
    ordering = Ordering(draft, geometry)
    if not options.cluster_ngrams and not isinstance(source, PagedTable):
        if options.hot_gib is not None:
            raise UsageError("--hot-gib applies to a paged table. Add --cluster-ngrams")
    elif options.cluster_ngrams or options.hot_gib is not None:
        _page(draft, geometry, source, ordering)
        return
    if ordering.given:
        _embed(draft, geometry, ordering.given)


def _embed(draft: Draft, geometry: Geometry, profile: Profile) -> None:
    draft.metadata |= profile_keys(profile, geometry.rows_in_use, geometry.heads)


def _page(draft: Draft, geometry: Geometry, source: Table, ordering: Ordering) -> None:
    stub = _stub(draft.model.path, geometry, source)
    hot_gib = DEFAULT_HOT_GIB if draft.options.hot_gib is None else draft.options.hot_gib
    lay_out = functools.partial(
        format.lay_out,
        width=source.width,
        page_size=format.PAGE_SIZE,
        hot_type=source.row_type,
        cold_type=source.row_type,
        rows=source.rows,
        hot_budget=int(hot_gib * GIB),
    )
    index = _order(draft, geometry, source, ordering, lay_out(profiled_rows=0))
    paging = lay_out(profiled_rows=len(index.slots))
    if 0 < hot_gib * GIB < paging.index_bytes:
        log.warning(
            "the index alone takes %s, which is over --hot-gib, and it has to be resident. "
            "--max-profiled-rows or --min-count makes it smaller",
            format_size(paging.index_bytes),
        )
    draft.reads = ordering.gain(source, index, paging)
    output = TableOutput(source, index, paging, table_paths(draft.main))
    draft.companions.append(pager_for(output, draft.job))
    if isinstance(source, PagedTable) and index is not source.index:
        draft.companions.append(_undo_file(draft.main, source))

    binding = binding_of(draft.model, geometry)
    own = {"version": u32(format.VERSION), "binding": text(binding.hash + binding.tokenizer)}
    draft.remove_keys(format.PREFIX)
    draft.metadata |= format.prefixed(own) | output.trunk_keys() | stub.keys
    content = Computed(lambda run: stub.data(run.table_id))
    draft.tensors[TABLE] = OutTensor(TABLE, stub.shape, F32, stub.nbytes, content)


def _order(
    draft: Draft, geometry: Geometry, source: Table, ordering: Ordering, unclustered: format.Paging
) -> Index:
    options = draft.options
    if isinstance(source, PagedTable):
        reorder = ordering.given or not source.paging.profiled_rows
        if not (options.cluster_ngrams and reorder):
            log.info("keeping the row order that %s has", draft.model.path)
            if ordering.given:
                _embed(draft, geometry, ordering.given)
            return source.index
    profile = ordering.given or ordering.fallback()
    _embed(draft, geometry, profile)
    return build_index(
        geometry,
        source.rows,
        profile,
        rows_per_page=unclustered.sections[1].rows_per_page,
        resident_rows=unclustered.hot_rows,
        limit=options.max_profiled_rows or MAX_PROFILED_ROWS,
        job=draft.job,
    )


def _stub(model: Path, geometry: Geometry, source: Table) -> format.Stub:
    refusal = f"{model} cannot be paged"
    if geometry.heads < format.MIN_HEADS:
        raise UsageError(
            f"{refusal}: it has {geometry.heads} heads per order, and the bridge needs "
            f"{format.MIN_HEADS} to recover a hash. Run it as it is"
        )
    stub = format.stub_for(geometry)
    # Stock llama.cpp refuses the trunk only because the stub has too few rows.
    if stub.shape[1] >= geometry.rows_in_use or stub.nbytes >= source.rows * source.row_bytes:
        raise UsageError(
            f"{refusal}: its table is no larger than the stub that would replace it "
            f"({stub.shape[1]:,} rows, {format_size(stub.nbytes)}). Run it as it is"
        )
    if (
        source.row_bytes > format.PAGE_SIZE
        or 4 * source.width < len(format.STUB_MAGIC) + format.ID_BYTES
    ):
        raise UsageError(f"{refusal}: rows of {source.width} values do not suit a page")
    return stub


def _undo_file(main: Path, source: PagedTable) -> GgufFile:
    """The order being replaced, which only `restore` needs."""
    hot = source.files.headers[0]
    checksum = f"{format.PREFIX}.index_checksum"
    index = [OutTensor.copy_of(tensor) for tensor in hot.tensors[:-1]]
    path = main.with_name(f"{stem_of(main)}.undo.ngram")
    return GgufFile(path, {checksum: hot.metadata[checksum]}, index, role="undo")
