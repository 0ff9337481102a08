"""Choosing a table's row order from a corpus or a profile, and measuring what that order gains.

The gain is in page reads per token, on text that the order was not made from. Since the real order
is made from the whole corpus, the gain is measured for a second, *trial* order, which is made
without some held-out windows. With no corpus, or a very small one, a built-in text is used.
"""

import functools
import logging
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from ggufkit.container.atomic import require_room
from ggufkit.container.model import Structure
from ggufkit.errors import InputError
from ggufkit.job import Job
from ggufkit.table import reads
from ggufkit.table.counting import NO_ROOM, count_ngrams, starter_profile
from ggufkit.table.format import Paging
from ggufkit.table.geometry import Geometry, binding_of
from ggufkit.table.hashing import Hasher, Hashes, rows_of
from ggufkit.table.index import Index
from ggufkit.table.model import ReadCurve
from ggufkit.table.order import MAX_PROFILED_ROWS, build_index, memory_to_order
from ggufkit.table.profile import (
    PRIVATE_MIN_COUNT,
    Profile,
    embedded_profile,
    require_binding,
    sum_is_public,
)
from ggufkit.table.reader import PagedTable, Table
from ggufkit.text.corpus import SAMPLE_TEXT, Corpus, read_tokens
from ggufkit.text.tokenizer import Tokenizer, Tokens
from ggufkit.units import ceil_div

# The trial counts at most this many tokens, so it costs little for a large corpus, and understates
# what that gains.
MAX_TRIAL_TOKENS = 1 << 23
_HELD_OUT_ONE_IN = 20  # of a small corpus's windows
_STRETCH = 1 << 16  # tokens that the trial reads in a row
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Trial:
    """A row order, and windows of a text that it was not made from."""

    geometry: Geometry
    order: reads.RowOrder
    origin: str  # what reports call the text
    windows: list[Hashes]

    def curve(self, old: Table, paging: Paging) -> ReadCurve:
        """Return the reads per token for hot files of several sizes, once `old` has this order."""
        return self._sample(old).curve(self.order, paging, _stock_pages(paging))

    def gain(self, old: Table, paging: Paging) -> dict[str, Any]:
        """Return the reads per token before and after `old` is paged, as a manifest's `reads`."""
        sample = self._sample(old)
        if isinstance(old, PagedTable):
            stock = _stock_pages(paging)
            before, before_cold = (reads.paged_pages(old.index, old.paging, n) for n in (None, 0))
        else:
            stock = before = before_cold = reads.stock_pages(old.row_bytes, old.tensor.offset)
        return {
            "text": sample.origin,
            "tokens": sample.tokens,
            "window": len(sample.windows[0]),
            "stock": sample.reads_per_token(stock),
            "before": sample.reads_per_token(before),
            "before_none_resident": sample.reads_per_token(before_cold),
            "after": sample.reads_per_token(reads.paged_pages(self.order, paging)),
            "after_none_resident": sample.reads_per_token(reads.paged_pages(self.order, paging, 0)),
        }

    def _sample(self, table: Table) -> reads.ReadSample:
        size = table.rows * table.row_bytes
        return reads.sample_of(self.origin, self.windows, self.geometry, size)


def _stock_pages(paging: Paging) -> reads.PagesOf:
    return reads.stock_pages(paging.page_size // paging.cold.rows_per_page)


class TokenSpool:
    """Keeps a corpus's tokens in a temporary file, because standard input cannot be read twice."""

    def __init__(self, scratch: Path) -> None:
        self._scratch, self._file = scratch, tempfile.TemporaryFile(dir=scratch)
        self.tokens = 0
        weakref.finalize(self, self._file.close)

    def record(self, batches: Iterable[Tokens]) -> Iterator[Tokens]:
        """Pass batches of tokens through, and save each on the way."""
        for batch in batches:
            require_room(self._scratch, 4 * len(batch), "keeping the corpus's tokens", NO_ROOM)
            self._file.write(batch.astype(np.int32, copy=False).data)
            self.tokens += len(batch)
            yield batch

    def replay(self) -> Iterator[Tokens]:
        """Yield the saved tokens, or evenly spaced stretches if there are over MAX_TRIAL_TOKENS."""
        stretches = ceil_div(self.tokens, _STRETCH)
        wanted = min(stretches, MAX_TRIAL_TOKENS // _STRETCH)
        for number in range(wanted):
            self._file.seek(4 * _STRETCH * (number * stretches // wanted))
            yield np.frombuffer(self._file.read(4 * _STRETCH), np.int32)


@dataclass
class Clustering:
    """Finds the profile that is to order one model's table, and builds the order.

    It reads the corpus at most once, and builds the tokenizer only if some text is read.
    """

    model: Structure
    geometry: Geometry
    corpus: Corpus  # It may have no paths. Its field and tokenizer apply to other texts too.
    saved: Profile | None  # from --profile
    min_count: int | None
    public_corpus: bool
    has_text: bool  # whether the command has a text that --public-corpus could mean
    with_trial: bool  # whether to hold windows of the corpus out, to measure the gain on
    scratch: Path  # a folder for temporary files
    job: Job
    _spool: TokenSpool | None = field(default=None, init=False)

    @functools.cached_property
    def public(self) -> bool:
        """Whether the text behind the corpus and the saved profile may be published."""
        return sum_is_public(self.has_text, [self.saved] if self.saved else [], self.public_corpus)

    @functools.cached_property
    def given_profile(self) -> Profile | None:
        """The sum of the corpus and the saved profile, or None if there is neither."""
        if not self.corpus.paths:
            if not self.saved:
                return None
            profile = replace(self._checked(self.saved), public=self.public)
            return profile.used_at_least(self._min_count)
        tokens = read_tokens(self.corpus, self._tokenizer, self.job)
        if self.with_trial:
            self._spool = TokenSpool(self.scratch)
            tokens = self._spool.record(tokens)
        return self._count(tokens)

    @functools.cached_property
    def profile(self) -> Profile:
        """The given profile, or else the model's embedded one, or else the starter profile."""
        if self.given_profile:
            return self.given_profile
        if embedded := embedded_profile(self.model):
            log.info("ordering by %s", embedded.origin)
            return self._checked(embedded).used_at_least(_default_min_count(bool(embedded.public)))
        log.info(
            "ordering by the starter profile, which knows English and code best. "
            "For fewer reads, add --corpus with 10 MB or more of text like your own"
        )
        binding = binding_of(self.model, self.geometry)
        return starter_profile(self.geometry, binding, self._tokenizer)

    def new_order(
        self, unclustered: Paging, drop: bool, max_rows: int | None
    ) -> tuple[Index, Trial | None]:
        """Return the order by `profile`, and a trial if the corpus can spare some windows.

        `unclustered` gives the size of the pages and of the hot file. With `drop`, only the
        profiled rows will be kept.
        """
        profile, limit = self.profile, max_rows or MAX_PROFILED_ROWS
        build = functools.partial(
            build_index,
            self.geometry,
            unclustered.rows,
            rows_per_page=unclustered.cold.rows_per_page,
            resident_rows=limit if drop else unclustered.hot_rows,
            limit=limit,
            job=self.job,
        )
        if not self._spool or self._spool.tokens <= _HELD_OUT_ONE_IN // 2 * reads.WINDOW:
            return build(profile), None
        most = MAX_TRIAL_TOKENS * self.geometry.bands + (self.saved.ngrams if self.saved else 0)
        memory = sum(
            memory_to_order(self.geometry, unclustered.rows, each, limit)
            for each in (profile, profile.hottest(most))
        )
        with ThreadPoolExecutor(1) as pool:
            trial = pool.submit(self._held_out_trial, self._spool, build)
            if self.job.threads == 1 or memory > self.job.spare_memory() * 7 // 8:
                wait([trial])  # The two orders are built one after the other.
            return build(profile), trial.result()

    def trial_on(self, order: Index, text: Path | None) -> Trial:
        """Return a trial of `order` on a text, or on the short built-in one."""
        corpus = replace(self.corpus, paths=(text or SAMPLE_TEXT,))
        tokens = read_tokens(corpus, self._tokenizer, self.job)
        windows = reads.windows_of(map(Hasher(self.geometry), tokens))
        return Trial(self.geometry, order, text.name if text else "a short built-in text", windows)

    def _held_out_trial(self, spool: TokenSpool, build: Callable[[Profile], Index]) -> Trial | None:
        """Count the corpus again without some windows, and build an order that never saw them."""
        picker = reads.WindowPicker(_HELD_OUT_ONE_IN)
        try:
            rest = self._count(spool.replay(), picker)
        except InputError:  # Without those windows, no n-gram reaches --min-count.
            return None
        if not picker.picked:
            return None
        rows = rows_of(self.geometry, np.concatenate(picker.picked))
        order, share = reads.IndexExcerpt(build(rest), rows), MAX_TRIAL_TOKENS / spool.tokens
        counted = f"{share:.0%} of the corpus" if share < 1 else "the corpus"
        return Trial(self.geometry, order, f"windows held out of {counted}", picker.picked)

    @functools.cached_property
    def _tokenizer(self) -> Tokenizer:
        return Tokenizer(self.model, self.corpus.tokenizer_file, self.job.threads)

    @functools.cached_property
    def _min_count(self) -> int:
        inherited = self.saved.min_count if self.saved and not self.corpus.paths else None
        return self.min_count or inherited or _default_min_count(self.public)

    def _count(
        self, tokens: Iterable[Tokens], hold_out: reads.WindowPicker | None = None
    ) -> Profile:
        profile = count_ngrams(
            self.model,
            self.geometry,
            tokens,
            origin=", ".join(map(str, self.corpus.paths)),
            merge=[self.saved] if self.saved else [],
            min_count=self._min_count,
            scratch=self.scratch,
            job=self.job,
            hold_out=hold_out,
        )
        return replace(profile, public=self.public)

    def _checked(self, profile: Profile) -> Profile:
        binding = binding_of(self.model, self.geometry)
        require_binding(profile, binding, self.geometry, self.model.path)
        return profile


def _default_min_count(public: bool) -> int:
    if public:
        return 1
    log.info(
        "the text is taken to be private, so the order leaves out n-grams that only one window "
        "used. That costs about a fifth of the gain; --min-count 1 takes them. If the text is "
        "public, add --public-corpus"
    )
    return PRIVATE_MIN_COUNT
