"""Choosing the profile that orders a table, and measuring what the order gains."""

import functools
import logging
from dataclasses import replace
from typing import Any

from ggufkit.container.values import Metadata
from ggufkit.ngram import reads
from ggufkit.ngram.curve import ReadCurve
from ggufkit.ngram.embedded import embedded_profile, profile_keys
from ggufkit.ngram.format import Paging
from ggufkit.ngram.geometry import Geometry, binding_of
from ggufkit.ngram.hashing import Hashes
from ggufkit.ngram.index import Index
from ggufkit.ngram.order import MAX_PROFILED_ROWS, build_index
from ggufkit.ngram.profile import Profile, require_binding
from ggufkit.ngram.profiling import count_ngrams, hash_corpus
from ggufkit.ngram.starter import starter_profile
from ggufkit.ngram.table import PagedTable, Table
from ggufkit.rewrite.draft import Draft
from ggufkit.rewrite.request import Request
from ggufkit.rewrite.table.decision import Decision
from ggufkit.text.corpus import SAMPLE_TEXT, read_tokens
from ggufkit.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)


class Ordering:
    """It reads each text at most once, and only when asked."""

    def __init__(self, draft: Draft, request: Request, geometry: Geometry) -> None:
        self._draft, self._request, self.geometry = draft, request, geometry
        self._binding = binding_of(draft, geometry)
        self._held_out = reads.WindowPicker(reads.HOLD_OUT_ONE_IN)

    @functools.cached_property
    def _tokenizer(self) -> Tokenizer:
        request = self._request
        return Tokenizer(self._draft, request.table.corpus.tokenizer_file, request.job.threads)

    @functools.cached_property
    def given(self) -> Profile | None:
        """From --profile, or else --corpus."""
        request, table = self._request, self._request.table
        if request.ngram_profile:
            if table.corpus.paths:
                log.warning("--corpus is ignored beside --profile; `profile --merge` joins them")
            return self._checked(request.ngram_profile)
        if not table.corpus.paths:
            return None
        return count_ngrams(
            self._draft,
            self.geometry,
            read_tokens(table.corpus, self._tokenizer),
            origin=", ".join(map(str, table.corpus.paths)),
            min_count=table.min_count,
            scratch=request.main.parent,
            job=request.job,
            hold_out=self._held_out if table.cluster and not table.text else None,
        )

    def keys(self, profile: Profile) -> Metadata:
        """That embed its hottest part."""
        return profile_keys(profile, self.geometry.rows_in_use, self.geometry.heads)

    def index(self, profile: Profile, decision: Decision, hot_bytes: int) -> Index:
        limit = decision.max_profiled_rows or MAX_PROFILED_ROWS
        unclustered = decision.paging(0, hot_bytes)
        return build_index(
            self.geometry,
            decision.rows,
            profile,
            rows_per_page=unclustered.sections[1].rows_per_page,
            resident_rows=limit if decision.drop else unclustered.hot_rows,
            limit=limit,
            job=self._request.job,
        )

    def fallback(self) -> Profile:
        if embedded := embedded_profile(self._draft):
            log.info("ordering by %s", embedded.origin)
            return self._checked(embedded)
        log.info(
            "ordering by the starter profile, which knows common English and code. "
            "For fewer reads, add --corpus with 10 MB or more of text like your own"
        )
        return starter_profile(self.geometry, self._binding, self._tokenizer)

    def _checked(self, profile: Profile) -> Profile:
        require_binding(profile, self._binding, self.geometry, self._draft.path)
        return profile

    def gain(self, source: Table, index: Index, paging: Paging) -> dict[str, Any]:
        """Reads per token before and after, on text that the order was not made from."""
        sample = self._sample(source)
        if isinstance(source, PagedTable):
            before = reads.paged_pages(source.index, source.paging)
        else:
            before = reads.stock_pages(source.row_bytes, source.tensor.offset)
        return {
            "text": sample.origin,
            "tokens": sample.tokens,
            "window": len(sample.windows[0]),
            "before": sample.reads_per_token(before),
            "after": sample.reads_per_token(reads.paged_pages(index, paging)),
            "after_none_resident": sample.reads_per_token(reads.paged_pages(index, paging, 0)),
        }

    def curve(self, source: Table, index: Index, paging: Paging) -> ReadCurve:
        row_bytes = paging.page_size // paging.sections[1].rows_per_page
        return self._sample(source).curve(index, paging, reads.stock_pages(row_bytes))

    def _sample(self, source: Table) -> reads.Sample:
        origin, hashes = self._text
        return reads.sample_of(origin, hashes, self.geometry, source.rows * source.row_bytes)

    @functools.cached_property
    def _text(self) -> tuple[str, list[Hashes]]:
        table, picker = self._request.table, self._held_out
        origin = "windows held out of the corpus"
        if not picker.picked:
            path = table.text or SAMPLE_TEXT
            origin = path.name if table.text else "a short built-in text"
            picker = reads.WindowPicker(1)
            picker.pick(
                hash_corpus(replace(table.corpus, paths=(path,)), self._tokenizer, self.geometry)
            )
        return origin, picker.picked
