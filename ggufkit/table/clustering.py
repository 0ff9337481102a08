"""Choosing a table's row order from a corpus or a profile, and measuring the page reads it saves.

Reads must be measured on text that the order was not built from. The real order uses the whole
corpus, so the measurement uses a second, *trial* order, built with some windows (runs of
consecutive tokens) held out. With no corpus, or a very small one, the real order is measured on a
built-in text.
"""

import functools
import logging
import weakref
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from ggufkit import system
from ggufkit.container.atomic import require_room
from ggufkit.container.model import Structure
from ggufkit.errors import InputError
from ggufkit.job import Job
from ggufkit.table import reads
from ggufkit.table.counting import NO_ROOM, count_ngrams, starter_profile
from ggufkit.table.format import Paging
from ggufkit.table.geometry import Geometry, binding_of
from ggufkit.table.hashing import Hasher, Hashes, in_batches, rows_of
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
from ggufkit.table.reader import PagedTable, RowSource
from ggufkit.text.corpus import SAMPLE_TEXT, Corpus, read_tokens
from ggufkit.text.tokenizer import Tokenizer, Tokens
from ggufkit.units import PAGE_SIZE, ceil_div

# The cap keeps the trial order cheap for a large corpus, whose gain it then understates.
MAX_TRIAL_TOKENS = 1 << 23
_HELD_OUT_ONE_IN = 20  # windows, until `reads.MAX_WINDOWS` are held out
_STRETCH = 1 << 16  # consecutive tokens; a large corpus is sampled in pieces of this length
_CURVE_POINTS = 11
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class OrderEvaluation:
    """Measures a row order's page reads per token on held-out text."""

    geometry: Geometry
    order: reads.RowOrder
    origin: str  # the text's name in reports
    windows: list[Hashes]

    def curve(self, old: RowSource, paging: Paging) -> ReadCurve:
        """Measure the reordered table with an empty hot file, and with ones that double in size."""
        sample = self._read_sample(old)
        pages_of, per_page = reads.paged_pages(self.order, paging, 0), paging.cold.rows_per_page
        pages = np.sort(np.concatenate([pages_of(window.ravel()) for window in sample.windows]))
        hot_rows = sorted({0, *(paging.stored_rows >> i for i in range(_CURVE_POINTS))})
        cold_reads = len(pages) - np.searchsorted(pages, [ceil_div(n, per_page) for n in hot_rows])
        per_token = tuple((cold_reads / sample.tokens).astype(np.float32).tolist())
        stock = sample.reads_per_token(_unpaged_pages(paging))
        return ReadCurve(stock, tuple(hot_rows), per_token, measured=True)

    def gain(self, old: RowSource, paging: Paging) -> dict[str, Any]:
        """Return a manifest's `reads` field: the reads per token before and after reordering."""
        sample = self._read_sample(old)
        if isinstance(old, PagedTable):
            stock = _unpaged_pages(paging)
            before, before_cold = (reads.paged_pages(old.index, old.paging, n) for n in (None, 0))
        else:
            stock = before = before_cold = reads.stock_pages(old.row_bytes, old.tensor.offset)
        return {
            "text": self.origin,
            "tokens": sample.tokens,
            "window": len(sample.windows[0]),
            "stock": sample.reads_per_token(stock),
            "before": sample.reads_per_token(before),
            "before_none_resident": sample.reads_per_token(before_cold),
            "after": sample.reads_per_token(reads.paged_pages(self.order, paging)),
            "after_none_resident": sample.reads_per_token(reads.paged_pages(self.order, paging, 0)),
        }

    def _read_sample(self, table: RowSource) -> reads.ReadSample:
        # In a small table a full window would touch every page, whatever the order. So a window is
        # shortened until it can touch at most an eighth of them.
        table_pages = table.rows * table.row_bytes // PAGE_SIZE
        tokens = min(max(table_pages // (8 * self.geometry.rows_per_token), 16), reads.WINDOW)
        windows = [rows_of(self.geometry, hashes) for hashes in in_batches(self.windows, tokens)]
        return reads.ReadSample(self.origin, windows)


def _unpaged_pages(paging: Paging) -> reads.PagesOf:
    """Map rows to pages as if the table were one tensor, with rows the size of the cold ones."""
    return reads.stock_pages(paging.page_size // paging.cold.rows_per_page)


class TokenSpool:
    """Keeps a corpus's tokens in a temporary file, because standard input cannot be read twice."""

    def __init__(self, scratch: Path) -> None:
        self._scratch, self._file = scratch, system.scratch_file(scratch)
        self.tokens = 0
        weakref.finalize(self, self._file.close)

    def record(self, batches: Iterable[Tokens]) -> Iterator[Tokens]:
        """Yield each batch of tokens unchanged, after appending it to the file."""
        for batch in batches:
            require_room(self._scratch, 4 * len(batch), "keeping the corpus's tokens", NO_ROOM)
            self._file.write(batch.astype(np.int32, copy=False).data)
            self.tokens += len(batch)
            yield batch

    def replay(self) -> Iterator[Tokens]:
        """Yield the saved tokens, or MAX_TRIAL_TOKENS of them in evenly spaced pieces."""
        stretches = ceil_div(self.tokens, _STRETCH)
        wanted = min(stretches, MAX_TRIAL_TOKENS // _STRETCH)
        for number in range(wanted):
            self._file.seek(4 * _STRETCH * (number * stretches // wanted))
            yield np.frombuffer(self._file.read(4 * _STRETCH), np.int32)


@dataclass
class Clustering:
    """Chooses the n-gram profile by which to order one model's table, and builds that order.

    It reads the corpus at most once, and builds the tokenizer only if some text is read.
    """

    model: Structure
    geometry: Geometry
    corpus: Corpus  # Even without paths, its JSON field and tokenizer apply to `evaluation_on`.
    saved: Profile | None  # from --profile
    min_count: int | None
    public_corpus: bool
    has_text: bool  # whether the command was given any text that --public-corpus could apply to
    with_trial: bool  # whether to build the trial order too
    scratch: Path  # a directory for temporary files
    job: Job
    _spool: TokenSpool | None = field(default=None, init=False)

    @functools.cached_property
    def public(self) -> bool:
        """Whether the corpus and the text that the saved profile counts may both be published."""
        return sum_is_public(self.has_text, [self.saved] if self.saved else [], self.public_corpus)

    @functools.cached_property
    def given_profile(self) -> Profile | None:
        """The counts from --corpus and --profile added together, or None if neither was given."""
        if not self.corpus.paths:
            if not self.saved:
                return None
            require_binding(self.saved, self.model, self.geometry)
            return replace(self.saved, public=self.public).used_at_least(self._min_count)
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
            require_binding(embedded, self.model, self.geometry)
            return embedded.used_at_least(_default_min_count(bool(embedded.public)))
        log.info(
            "ordering by the starter profile, which knows English and code best. "
            "For fewer reads, add --corpus with 10 MB or more of text like your own"
        )
        binding = binding_of(self.model, self.geometry)
        return starter_profile(self.geometry, binding, self._tokenizer)

    def new_order(
        self, unclustered: Paging, drop: bool, max_rows: int | None
    ) -> tuple[Index, OrderEvaluation | None]:
        """Return the index of the new order, and its evaluation if the corpus is long enough.

        `unclustered` supplies the page size and the hot file's size. `drop` says that the output
        will keep only the profiled rows. `max_rows` limits their number.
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
        saved_ngrams = self.saved.ngrams if self.saved else 0
        trial_ngrams = MAX_TRIAL_TOKENS * self.geometry.bands + saved_ngrams
        memory = sum(
            memory_to_order(self.geometry, unclustered.rows, each, limit)
            for each in (profile, profile.hottest(trial_ngrams))
        )
        with ThreadPoolExecutor(1) as pool:
            trial = pool.submit(self._evaluate_trial_order, self._spool, build)
            if self.job.threads == 1 or memory > self.job.spare_memory() * 7 // 8:
                wait([trial])  # There is no thread or no memory to build both orders at once.
            return build(profile), trial.result()

    def evaluation_on(self, order: Index, text: Path | None) -> OrderEvaluation:
        """Return an evaluation of `order` on a text file, by default the short built-in one."""
        corpus = replace(self.corpus, paths=(text or SAMPLE_TEXT,))
        tokens = read_tokens(corpus, self._tokenizer, self.job)
        picker = reads.WindowPicker(one_in=1)
        for _ in picker.unpicked(map(Hasher(self.geometry), tokens)):
            pass
        origin = text.name if text else "a short built-in text"
        return OrderEvaluation(self.geometry, order, origin, picker.picked)

    def _evaluate_trial_order(
        self, spool: TokenSpool, build: Callable[[Profile], Index]
    ) -> OrderEvaluation | None:
        """Count the corpus again with some windows held out, and build an order to test on them."""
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
        origin = f"windows held out of {counted}"
        return OrderEvaluation(self.geometry, order, origin, picker.picked)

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


def _default_min_count(public: bool) -> int:
    if public:
        return 1
    log.info(
        "the text is taken to be private, so the order leaves out n-grams that only one window "
        "used. That costs about a fifth of the gain; --min-count 1 takes them. If the text is "
        "public, add --public-corpus"
    )
    return PRIVATE_MIN_COUNT
