"""The profile that orders a table, and the texts to measure that order on."""

import functools
import logging
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ggufkit.errors import InputError
from ggufkit.rewrite.draft import Draft
from ggufkit.rewrite.request import Request
from ggufkit.rewrite.table.decision import Decision
from ggufkit.rewrite.table.gain import Text, Trial
from ggufkit.table.format import PROFILE_PREFIX
from ggufkit.table.geometry import Geometry, binding_of
from ggufkit.table.hashing import rows_of
from ggufkit.table.index import Index
from ggufkit.table.order import MAX_PROFILED_ROWS, build_index, memory_to_order
from ggufkit.table.profile import (
    PRIVATE_MIN_COUNT,
    Profile,
    embedded_profile,
    order_keys,
    profile_keys,
    require_binding,
    sum_is_public,
)
from ggufkit.table.profiling import (
    MAX_TRIAL_TOKENS,
    ONE_IN,
    Excerpt,
    TokenSpool,
    WindowPicker,
    count_ngrams,
    hash_corpus,
    starter_profile,
    windows_of,
)
from ggufkit.table.reads import WINDOW
from ggufkit.text.corpus import SAMPLE_TEXT, read_tokens
from ggufkit.text.tokenizer import Tokenizer, Tokens

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class NewOrder:
    profile: Profile
    index: Index
    trial: Trial | None  # if it comes from a corpus that can spare some windows


class Ordering:
    """It reads the corpus at most once, and builds the tokenizer only if some text is read."""

    def __init__(self, draft: Draft, request: Request, geometry: Geometry) -> None:
        self._draft, self._request, self.geometry = draft, request, geometry
        self._binding = binding_of(draft, geometry)
        self._spool: TokenSpool | None = None

    @functools.cached_property
    def _tokenizer(self) -> Tokenizer:
        request = self._request
        return Tokenizer(self._draft, request.table.corpus.tokenizer_file, request.job.threads)

    @functools.cached_property
    def public(self) -> bool:
        """Whether the text behind --corpus and --profile may be published."""
        request, saved = self._request, self._request.ngram_profile
        options = request.materials.options
        has_text = bool(options.corpus or (options.calibrate and options.public_corpus))
        return sum_is_public(has_text, [saved] if saved else [], options.public_corpus)

    @functools.cached_property
    def _min_count(self) -> int:
        table, saved = self._request.table, self._request.ngram_profile
        inherited = saved.min_count if saved and not table.corpus.paths else None
        return table.min_count or inherited or _usual_min_count(self.public)

    @functools.cached_property
    def given(self) -> Profile | None:
        """From --corpus and --profile, added up."""
        table, saved = self._request.table, self._request.ngram_profile
        if not table.corpus.paths:
            if not saved:
                return None
            return replace(self._checked(saved), public=self.public).used_at_least(self._min_count)
        tokens = read_tokens(table.corpus, self._tokenizer, self._request.job)
        if table.cluster:
            self._spool = TokenSpool(self._request.main.parent)
            tokens = self._spool.tap(tokens)
        return self._count(tokens)

    def embed(self, draft: Draft, profile: Profile) -> Draft:
        """Keep the hottest part of a public profile in the keys, for a later --cluster-ngrams."""
        keys = profile_keys(profile, self.geometry.rows_in_use, self.geometry.heads)
        return draft.with_keys(keys)

    def mark(self, draft: Draft, profile: Profile) -> Draft:
        """Record which kind of text the table's new order comes from."""
        draft = draft.with_keys(order_keys(bool(profile.public)))
        return self.embed(draft, profile) if profile.public else draft.without_keys(PROFILE_PREFIX)

    def new_order(self, decision: Decision, hot_bytes: int) -> NewOrder:
        profile, job = self.given or self._fallback(), self._request.job
        limit = decision.max_profiled_rows or MAX_PROFILED_ROWS
        unclustered = decision.paging(0, hot_bytes)
        build = functools.partial(
            build_index,
            self.geometry,
            decision.rows,
            rows_per_page=unclustered.sections[1].rows_per_page,
            resident_rows=limit if decision.drop else unclustered.hot_rows,
            limit=limit,
            job=job,
        )
        if not self._spool or self._spool.tokens <= ONE_IN // 2 * WINDOW:  # it has none to spare
            return NewOrder(profile, build(profile), None)
        saved = self._request.ngram_profile
        most = MAX_TRIAL_TOKENS * self.geometry.bands + (saved.ngrams if saved else 0)
        needs = (
            memory_to_order(self.geometry, decision.rows, each, limit)
            for each in (profile, profile.hottest(most))
        )
        with ThreadPoolExecutor(1) as pool:
            trial = pool.submit(self._trial, self._spool, build)
            if job.threads == 1 or sum(needs) > job.spare_memory() * 7 // 8:
                wait([trial])  # one after the other
            return NewOrder(profile, build(profile), trial.result())

    def text(self, path: Path | None = None) -> Text:
        corpus = replace(self._request.table.corpus, paths=(path or SAMPLE_TEXT,))
        windows = windows_of(hash_corpus(corpus, self._tokenizer, self.geometry, self._request.job))
        return Text(path.name if path else "a short built-in text", windows)

    def _count(self, tokens: Iterable[Tokens], hold_out: WindowPicker | None = None) -> Profile:
        request, saved = self._request, self._request.ngram_profile
        profile = count_ngrams(
            self._draft,
            self.geometry,
            tokens,
            origin=", ".join(map(str, request.table.corpus.paths)),
            merge=[saved] if saved else [],
            min_count=self._min_count,
            scratch=request.main.parent,
            job=request.job,
            hold_out=hold_out,
        )
        return replace(profile, public=self.public)

    def _trial(self, spool: TokenSpool, build: Callable[[Profile], Index]) -> Trial | None:
        picker = WindowPicker()
        try:
            rest = self._count(spool.replay(), picker)
        except InputError:  # without the windows, no n-gram reaches --min-count
            return None
        if not picker.picked:
            return None
        order = Excerpt.of(build(rest), rows_of(self.geometry, np.concatenate(picker.picked)))
        return Trial(order, Text(f"windows held out of {spool.replayed}", picker.picked))

    def _fallback(self) -> Profile:
        if embedded := embedded_profile(self._draft):
            log.info("ordering by %s", embedded.origin)
            return self._checked(embedded).used_at_least(_usual_min_count(bool(embedded.public)))
        log.info(
            "ordering by the starter profile, which knows English and code best. "
            "For fewer reads, add --corpus with 10 MB or more of text like your own"
        )
        return starter_profile(self.geometry, self._binding, self._tokenizer)

    def _checked(self, profile: Profile) -> Profile:
        require_binding(profile, self._binding, self.geometry, self._draft.path)
        return profile


def _usual_min_count(public: bool) -> int:
    if public:
        return 1
    log.info(
        "the text is taken to be private, so the order leaves out n-grams that only one window "
        "used. That costs about a fifth of the gain; --min-count 1 takes them. If the text is "
        "public, add --public-corpus"
    )
    return PRIVATE_MIN_COUNT
