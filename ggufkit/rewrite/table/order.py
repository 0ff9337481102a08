"""The profile that orders a table, and the texts to measure that order on."""

import functools
import logging
from dataclasses import replace
from pathlib import Path

from ggufkit.container.values import Metadata
from ggufkit.ngram.embedded import embedded_profile, profile_keys
from ggufkit.ngram.geometry import Geometry, binding_of
from ggufkit.ngram.hashing import Hashes
from ggufkit.ngram.held_out import WindowPicker, held_out, windows_of
from ggufkit.ngram.index import Index
from ggufkit.ngram.order import MAX_PROFILED_ROWS, build_index
from ggufkit.ngram.profile import Profile, require_binding
from ggufkit.ngram.profiling import count_ngrams, hash_corpus
from ggufkit.ngram.starter import starter_profile
from ggufkit.rewrite.draft import Draft
from ggufkit.rewrite.request import Request
from ggufkit.rewrite.table.decision import Decision
from ggufkit.rewrite.table.gain import Text
from ggufkit.text.corpus import SAMPLE_TEXT, read_tokens
from ggufkit.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)


class Ordering:
    """It reads each text at most once, and only when asked."""

    def __init__(self, draft: Draft, request: Request, geometry: Geometry) -> None:
        self._draft, self._request, self.geometry = draft, request, geometry
        self._binding = binding_of(draft, geometry)
        self._picker = WindowPicker()

    @functools.cached_property
    def _tokenizer(self) -> Tokenizer:
        request = self._request
        return Tokenizer(self._draft, request.table.corpus.tokenizer_file, request.job.threads)

    @functools.cached_property
    def given(self) -> Profile | None:
        """From --corpus and --profile, added up."""
        request, table, saved = self._request, self._request.table, self._request.ngram_profile
        if not table.corpus.paths:
            return saved and self._checked(saved)
        return count_ngrams(
            self._draft,
            self.geometry,
            read_tokens(table.corpus, self._tokenizer),
            origin=", ".join(map(str, table.corpus.paths)),
            merge=[saved] if saved else [],
            min_count=table.min_count,
            scratch=request.main.parent,
            job=request.job,
            picker=self._picker if table.cluster else None,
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

    @functools.cached_property
    def usual_text(self) -> Text:
        """What the embedded curve is measured on, whatever --text says."""
        if self.given and self._picker.picked:
            windows = held_out(self._picker.picked, self.given, self._request.table.min_count)
            return Text("windows held out of the corpus", windows)
        return Text("a short built-in text", self._windows(SAMPLE_TEXT))

    @property
    def reported_text(self) -> Text:
        path = self._request.table.text
        return Text(path.name, self._windows(path)) if path else self.usual_text

    def _windows(self, path: Path) -> list[Hashes]:
        text = replace(self._request.table.corpus, paths=(path,))
        return windows_of(hash_corpus(text, self._tokenizer, self.geometry))
