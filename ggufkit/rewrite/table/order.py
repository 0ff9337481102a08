"""Choosing the profile that orders a table, and measuring what the order gains."""

import functools
import logging
from typing import Any

from ggufkit.ngram import reads
from ggufkit.ngram.curve import ReadCurve
from ggufkit.ngram.embedded import embedded_profile
from ggufkit.ngram.format import Paging
from ggufkit.ngram.geometry import Geometry, binding_of
from ggufkit.ngram.hashing import Hashes
from ggufkit.ngram.index import Index
from ggufkit.ngram.profile import Profile, read_profile, require_binding
from ggufkit.ngram.profiling import count_ngrams, hash_corpus
from ggufkit.ngram.starter import starter_profile
from ggufkit.ngram.table import PagedTable, Table
from ggufkit.rewrite.draft import Draft
from ggufkit.text.corpus import SAMPLE_TEXT, read_tokens
from ggufkit.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)


class Ordering:
    def __init__(self, draft: Draft, geometry: Geometry) -> None:
        self._draft, self._geometry = draft, geometry
        self._binding = binding_of(draft.model, geometry)
        self._held_out = reads.WindowPicker(reads.HOLD_OUT_ONE_IN)

    @functools.cached_property
    def _tokenizer(self) -> Tokenizer:
        return Tokenizer(self._draft.model, self._draft.options.tokenizer, self._draft.job.threads)

    @functools.cached_property
    def given(self) -> Profile | None:
        """From --profile, or else --corpus."""
        draft, options = self._draft, self._draft.options
        if options.profile and ((read := read_profile(options.profile)).bands or not read.experts):
            if options.corpus:
                log.warning("--corpus is ignored beside --profile; `profile --merge` joins them")
            return self._checked(read)
        if not options.corpus:
            return None
        measured = options.cluster_ngrams and not options.text
        return count_ngrams(
            draft.model,
            self._geometry,
            read_tokens(options.corpus_of(*options.corpus), self._tokenizer),
            origin=", ".join(map(str, options.corpus)),
            min_count=options.min_count,
            scratch=draft.main.parent,
            job=draft.job,
            hold_out=self._held_out if measured else None,
        )

    def fallback(self) -> Profile:
        if embedded := embedded_profile(self._draft.model):
            log.info("ordering by %s", embedded.origin)
            return self._checked(embedded)
        log.info(
            "ordering by the starter profile, which knows common English and code. "
            "For fewer reads, add --corpus with 10 MB or more of text like your own"
        )
        return starter_profile(self._geometry, self._binding, self._tokenizer)

    def _checked(self, profile: Profile) -> Profile:
        require_binding(profile, self._binding, self._geometry, self._draft.model.path)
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
        return reads.sample_of(origin, hashes, self._geometry, source.rows * source.row_bytes)

    @functools.cached_property
    def _text(self) -> tuple[str, list[Hashes]]:
        options, picker = self._draft.options, self._held_out
        origin = "windows held out of the corpus"
        if not picker.picked:
            path = options.text or SAMPLE_TEXT
            origin = path.name if options.text else "a short built-in text"
            picker = reads.WindowPicker(1)
            picker.pick(hash_corpus(options.corpus_of(path), self._tokenizer, self._geometry))
        return origin, picker.picked
