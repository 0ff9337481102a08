"""The step of `repack` that deals with the n-gram table."""

import functools
import logging
from collections.abc import Callable
from pathlib import Path

from ggufkit.container.header import TensorShape
from ggufkit.container.model import stem_of
from ggufkit.container.roles import TABLE
from ggufkit.container.types import F32, TensorType
from ggufkit.container.values import text, u32
from ggufkit.errors import UsageError
from ggufkit.ngram import format
from ggufkit.ngram.curve import ReadCurve, stored_curve, typical_curve
from ggufkit.ngram.embedded import profile_keys
from ggufkit.ngram.geometry import binding_of, read_geometry
from ggufkit.ngram.index import Index, source_order
from ggufkit.ngram.order import MAX_PROFILED_ROWS, build_index
from ggufkit.ngram.profile import Profile
from ggufkit.ngram.table import PagedTable, open_table, scale_of
from ggufkit.quant.formats import ENCODABLE, encodable
from ggufkit.rewrite.draft import Draft
from ggufkit.rewrite.output.conversion import Rows
from ggufkit.rewrite.output.plan import table_paths
from ggufkit.rewrite.output.streams import Computed, GgufFile, OutTensor
from ggufkit.rewrite.table import donor
from ggufkit.rewrite.table.files import TableOutput
from ggufkit.rewrite.table.order import Ordering
from ggufkit.rewrite.table.pager import pager_for
from ggufkit.units import GIB, PAGE_SIZE, format_size

DEFAULT_HOT_GIB = 1.0
Budget = Callable[[format.Paging, ReadCurve, TensorShape], int]  # the bytes for the hot file
log = logging.getLogger(__name__)


class TableStep:
    """Works out what the options mean for the table. `apply` then amends the draft."""

    def __init__(self, draft: Draft) -> None:
        self._draft, self._options = draft, draft.options
        options, model = draft.options, draft.model
        self.geometry = read_geometry(model)
        self._own = self._source = open_table(model, self.geometry)
        self._scale = scale_of(model)
        if options.table_from:
            self._source, self._scale = donor.take_rows_from(
                draft, options.table_from, self.geometry, self._own
            )
        self.ordering = Ordering(draft, self.geometry)
        self._old = self._own.paging if isinstance(self._own, PagedTable) else None

        dropping = (options.table_type or "").lower() == "drop"
        self._drop = dropping or (
            isinstance(self._source, PagedTable) and self._source.paging.dropped
        )
        self._cluster = options.cluster_ngrams or dropping
        self._hot_type, self._cold_type = self._types(None if dropping else options.table_type)
        clustered = self._cluster or bool(self._old and self._old.profiled_rows)
        self.paged = clustered or not self._cold_type.fits(self._source.width)
        if options.hot_type and not clustered:
            raise UsageError("--hot-type needs to know which rows are hot. Add --cluster-ngrams")
        if options.table_only and not (self._cluster or self._drop or options.hot_type):
            self.paged = not self._cold_type.fits(self._source.width)
        if options.table_only and self.paged:
            raise UsageError(
                "llama.cpp's --ple takes only a stock table: one that is not clustered, in a type "
                f"that fits rows of {self._source.width}. Try --table-only --table-type int4"
            )
        if options.hot_gib is not None and not self.paged:
            raise UsageError("--hot-gib applies to a paged table. Add --cluster-ngrams")

    def apply(self, budget: Budget | None = None) -> None:
        """`budget` is the planner's; --hot-gib overrides it."""
        options = self._options
        wanted = (options.table_type, options.hot_type, options.table_from, options.table_only)
        if self._old and self._old.hot_type != self._old.cold_type and not any(wanted) and budget:
            log.info("keeping the cut between hot and cold pages, as their types differ")
            budget = None
        if self.paged and (any(wanted) or self._cluster or budget or options.hot_gib is not None):
            self._page(budget)
        elif any(wanted):
            self._stock()
        if self.ordering.given and not self._cluster:
            self._embed(self.ordering.given)
        if options.table_only:
            donor.keep_table_only(self._draft, self._scale)

    def _types(self, name: str | None) -> tuple[TensorType, TensorType]:
        source, hot_name = self._source, self._options.hot_type
        hot = cold = source.row_type
        if isinstance(source, PagedTable):
            hot, cold = source.paging.hot_type, source.paging.cold_type
        if name:
            hot = cold = cold if name.upper() == cold.name else encodable(name, source.width)
        if hot_name:
            hot = hot if hot_name.upper() == hot.name else encodable(hot_name, source.width)
        return hot, cold

    def _embed(self, profile: Profile) -> None:
        self._draft.metadata |= profile_keys(
            profile, self.geometry.rows_in_use, self.geometry.heads
        )

    def _changed(self, to: str) -> None:
        source = self._source
        was = source.paging.cold_type if isinstance(source, PagedTable) else source.row_type
        self._draft.lossy[TABLE] = {"from": was.name, "to": to}

    # ---- A standard output ----

    def _stock(self) -> None:
        source, kind, draft = self._source, self._cold_type, self._draft
        if kind != source.row_type or source is not self._own:
            self._changed(kind.name)
        elif not self._old:
            return
        draft.remove_keys(format.PREFIX)
        shape = (source.width, source.rows)
        draft.tensors[TABLE] = OutTensor(TABLE, shape, kind, kind.nbytes(shape), Rows(source, kind))
        if self._old:  # its index is in no recipe
            draft.reversible = False

    # ---- A paged output ----

    def lay_out(self, profiled_rows: int, hot_budget: int) -> format.Paging:
        return format.lay_out(
            width=self._source.width,
            page_size=self._page_size,
            hot_type=self._hot_type,
            cold_type=self._cold_type,
            rows=self._source.rows,
            profiled_rows=profiled_rows,
            hot_budget=hot_budget,
            drop=self._drop,
        )

    @functools.cached_property
    def _page_size(self) -> int:
        """A layout's applies to a new order only, since other pages can be copied as they are."""
        layout, old = self._draft.layout, self._old
        if layout and (self.profile or not old):
            return layout.page_size
        return old.page_size if old else PAGE_SIZE

    @functools.cached_property
    def profile(self) -> Profile | None:
        """What a new order is made from; None if the table keeps the order that it has."""
        if not self._cluster or (self._old and self._old.profiled_rows and not self.ordering.given):
            return None
        if isinstance(self._source, PagedTable) and self._source.paging.dropped:
            raise UsageError(
                f"{self._draft.model.path} has dropped rows, so it cannot take a new order. "
                "Start from the original, or add --table-from"
            )
        return self.ordering.given or self.ordering.fallback()

    def _index(self, hot_budget: int) -> Index:
        if not self.profile:
            if not isinstance(self._own, PagedTable):
                return source_order(self._source.rows)
            log.info("keeping the row order that %s has", self._draft.model.path)
            return self._own.index
        self._embed(self.profile)
        capped = self._draft.layout.max_profiled_rows if self._draft.layout else 0
        limit = self._options.max_profiled_rows or capped or MAX_PROFILED_ROWS
        unclustered = self.lay_out(0, hot_budget)
        return build_index(
            self.geometry,
            self._source.rows,
            self.profile,
            rows_per_page=unclustered.sections[1].rows_per_page,
            resident_rows=limit if self._drop else unclustered.hot_rows,
            limit=limit,
            job=self._draft.job,
        )

    def _hot_budget(self, budget: Budget | None, profiled_rows: int, curve: ReadCurve) -> int:
        if self._options.hot_gib is not None:
            return int(self._options.hot_gib * GIB)
        if budget:
            stub = format.Slab(TABLE, self._stub().shape, F32)
            return budget(self.lay_out(profiled_rows, 0), curve, stub)
        return self._old.hot_size(self._old.hot_rows) if self._old else int(DEFAULT_HOT_GIB * GIB)

    def _curve(self, index: Index, typical: ReadCurve) -> ReadCurve:
        kept = not self.profile and not self._options.text and stored_curve(self._draft.model)
        if not len(index.slots):
            return typical
        return kept or self.ordering.curve(self._own, index, self.lay_out(len(index.slots), 0))

    def _page(self, budget: Budget | None) -> None:
        draft, source, own = self._draft, self._source, self._own
        stub = self._stub()
        # The order depends a little on the budget, and the budget on the order's size and gain.
        typical = typical_curve(source.rows, self.geometry.rows_per_token, bool(self.profile))
        index = self._index(self._hot_budget(budget, 0, typical))
        curve = self._curve(index, typical)
        hot_budget = self._hot_budget(budget, len(index.slots), curve)
        paging = self.lay_out(len(index.slots), hot_budget)
        output = TableOutput(source, index, paging, table_paths(draft.main), self._options.cold_dir)
        if output.keeps_order and source is own and paging == self._old and not self._options.text:
            return
        draft.paged_table = paging, curve
        if 0 < hot_budget < paging.index_bytes:
            log.warning(
                "the index alone takes %s, which is over --hot-gib, and it has to be resident. "
                "--max-profiled-rows or --min-count makes it smaller",
                format_size(paging.index_bytes),
            )
        self._note_loss(output)
        if paging.profiled_rows:
            draft.reads = self.ordering.gain(own, index, paging)
        draft.companions.append(pager_for(output, draft.job))
        if isinstance(own, PagedTable) and index is not own.index and not draft.lossy:
            draft.companions.append(_undo_file(draft.main, own))

        binding = binding_of(draft.model, self.geometry)
        keys = {"version": u32(format.VERSION), "binding": text(binding.hash + binding.tokenizer)}
        draft.remove_keys(format.PREFIX)
        draft.metadata |= format.prefixed(keys) | output.trunk_keys() | stub.keys
        draft.metadata |= curve.keys if curve.measured else {}
        content = Computed(lambda run: stub.data(run.state.table_id))
        draft.tensors[TABLE] = OutTensor(TABLE, stub.shape, F32, stub.nbytes, content)

    def _note_loss(self, output: TableOutput) -> None:
        paging = output.paging
        types = [section.type for section in paging.sections if section.pages]
        if paging.dropped and not (self._old and self._old.dropped):
            log.warning(
                "dropping %.0f%% of the table's rows is lossy: every n-gram that the profile lacks "
                "will read zeros. Measure the damage on your own text with `ggufkit verify --text`",
                100 - 100 * paging.profiled_rows / paging.rows,
            )
        elif output.exact and self._source is self._own:
            return
        if not output.exact and (
            odd := [t for t in types if t not in (*ENCODABLE, self._source.row_type)]
        ):
            raise UsageError(f"ggufkit cannot encode {odd[0].name}. Name a type with --table-type")
        self._changed("/".join(dict.fromkeys(t.name for t in types)) + " dropped" * paging.dropped)

    def _stub(self) -> format.Stub:
        geometry, source = self.geometry, self._source
        refusal = f"{self._draft.model.path} cannot be paged"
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
        fits = all(
            format.rows_per_page(t, source.width, self._page_size)
            for t in (self._hot_type, self._cold_type)
        )
        if not fits or 4 * source.width < len(format.STUB_MAGIC) + format.ID_BYTES:
            raise UsageError(f"{refusal}: rows of {source.width} values do not suit a page")
        return stub


def _undo_file(main: Path, source: PagedTable) -> GgufFile:
    """The order being replaced, which only `restore` needs."""
    hot = source.files.headers[0]
    checksum = f"{format.PREFIX}.index_checksum"
    index = [OutTensor.copy_of(tensor) for tensor in hot.tensors[:-1]]
    path = main.with_name(f"{stem_of(main)}.undo.ngram")
    return GgufFile(path, {checksum: hot.metadata[checksum]}, index, role="undo")
