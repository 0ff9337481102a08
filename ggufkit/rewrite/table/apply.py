"""Carrying a decision about the table into the draft."""

import logging

from ggufkit.container.tensors import TABLE
from ggufkit.errors import UsageError
from ggufkit.rewrite.draft import Change, Draft
from ggufkit.rewrite.output.conversion import Rows
from ggufkit.rewrite.output.streams import OutTensor
from ggufkit.rewrite.request import Request
from ggufkit.rewrite.table.alone import table_alone
from ggufkit.rewrite.table.decision import Decision, Form, Situation, decide
from ggufkit.rewrite.table.donor import donated_rows, with_scale
from ggufkit.rewrite.table.order import Ordering
from ggufkit.rewrite.table.paged import with_pages
from ggufkit.table.format import PREFIX
from ggufkit.table.geometry import read_geometry
from ggufkit.table.reader import PagedTable, Table, open_table, scale_of

log = logging.getLogger(__name__)


def rewrite_table(draft: Draft, request: Request) -> Draft:
    geometry = read_geometry(draft)
    own = rows = open_table(draft.source, geometry, checked=False)
    scale = scale_of(draft.source)
    if request.table.donor:
        rows, scale = donated_rows(draft, request.table.donor, geometry, own)
        draft = with_scale(draft, scale)
    decision = decide(request.table, _situation(request, own, rows))
    if request.machine and decision.hot_bytes != request.table.hot_bytes:
        log.info("keeping the cut between hot and cold pages, as their types differ")

    ordering = Ordering(draft, request, geometry)
    if decision.form is Form.PAGED:
        draft = with_pages(draft, request, decision, ordering, own, rows)
    elif decision.form is Form.STOCK:
        draft = _as_one_tensor(draft, decision, own, rows)
    if not decision.reorder:
        draft = _with_counts(draft, request, ordering)
    return table_alone(draft, request, scale) if request.table.alone else draft


def _with_counts(draft: Draft, request: Request, ordering: Ordering) -> Draft:
    """Embed n-gram counts that order nothing yet. Private ones are never embedded."""
    table, saved = request.table, request.ngram_profile
    if not (table.corpus.paths or saved):
        return draft
    if ordering.public and ordering.given:
        return ordering.embed(draft, ordering.given)
    if saved and not (table.corpus.paths or table.min_count):
        if saved.experts or (saved.measured and request.encodes):
            log.info("the n-grams of %s are private, so they are not embedded", saved.origin)
            return draft
    raise UsageError(
        "without --cluster-ngrams, n-gram counts are only embedded, and anyone could read "
        "private text back from them",
        "Add --cluster-ngrams, or --public-corpus if the text is public",
    )


def _situation(request: Request, own: Table, rows: Table) -> Situation:
    target = request.target
    return Situation(
        rows.width,
        rows.rows,
        rows.stored_types,
        rows_missing=isinstance(rows, PagedTable) and rows.paging.dropped,
        old=own.paging if isinstance(own, PagedTable) else None,
        counted=bool(request.table.corpus.paths or request.ngram_profile),
        layout=request.layout,
        for_machine=bool(request.machine),
        unloadable=tuple(kind for kind in rows.stored_types if target and not target.accepts(kind)),
    )


def _as_one_tensor(draft: Draft, decision: Decision, own: Table, rows: Table) -> Draft:
    kind, shape = decision.cold_type, (rows.width, rows.rows)
    same = rows is own and rows.stored_types == (kind, kind)
    if same and not isinstance(own, PagedTable):
        return draft
    tensor = OutTensor(TABLE, shape, kind, kind.nbytes(shape), Rows(rows, kind))
    changes = [] if same else [Change(TABLE, rows.stored_types[1].name, kind.name)]
    return draft.without_keys(PREFIX).with_tensors([tensor], changes)
