"""The `bench` command: timing reads on the user's own storage, from a cold page cache.

`bench` replays a text's n-gram table lookups against a model's files. `measure_layout` times the
drive itself, and saves the result for the planner.

A standard table is read by page faults, as llama.cpp reads it. Of a paged table only the cold file
is on storage. It is read as the bridge reads it, which is the library that `ggufkit exec` preloads.
"""

import contextlib
import logging
import mmap
import random
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ggufkit import hardware, system
from ggufkit.container.atomic import check_targets, write_file
from ggufkit.container.files import CHUNK, File
from ggufkit.container.header import Tensor
from ggufkit.container.model import Model
from ggufkit.errors import UsageError
from ggufkit.job import Job, progress
from ggufkit.presets import CUSTOM, DriveLayout, layout_text
from ggufkit.store.locate import AnyPath, find_model
from ggufkit.table.geometry import read_geometry
from ggufkit.table.model import files_of, format_of
from ggufkit.units import KIB, MIB, PAGE_SIZE, format_size

Runs = list[tuple[int, int]]  # runs of consecutive pages, each as (first page, page count)
_MAX_REQUEST = 128 * KIB  # the longest prefetch request, as in the bridge
_MIN_FILE_SIZE, _MAX_PAGE_SIZE = 8 * MIB, 64 * KIB
# Each of the three measurements of a drive ends at the first of these limits that it reaches.
_MAX_SECONDS, _MAX_RANDOM_READS, _MAX_SEQUENTIAL = 2.0, 2048, 512 * MIB
_IN_FLIGHT = 64  # concurrent reads, when measuring the queue depth
_CACHE_REMEDY = "Stop any program that has it open, and keep it on a real drive under Linux"
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Replay:
    """The I/O cost of one pass over a text's table lookups, at one batch size.

    One read is one run of consecutive pages that no earlier batch had touched.
    """

    batch: int
    tokens: int
    cold: bool  # False if the page cache could not be emptied, so that waiting is understated
    reads_per_token: float
    mean_request_bytes: float
    storage_bytes_per_token: float | None  # as the kernel counted them; None on Windows
    page_faults_per_token: float | None
    waiting_median: float  # seconds per token
    waiting_p99: float
    waiting_mean: float
    resident_pages: int  # table pages in memory at the end, including all of a hot file

    @property
    def tokens_per_second(self) -> float:
        """The speed if waiting for the table were a token's only cost."""
        return 1 / self.waiting_mean


@dataclass(frozen=True)
class Bench:
    """The result of `ggufkit bench`: a replay token by token (decode), and in batches (prefill)."""

    model: str
    kind: str  # standard or paged
    decode: Replay
    prefill: Replay

    def to_json(self) -> dict[str, Any]:
        document = asdict(self)
        document["decode"]["tokens_per_second"] = self.decode.tokens_per_second
        document["prefill"]["tokens_per_second"] = self.prefill.tokens_per_second
        return document


@dataclass(frozen=True)
class _StoredRows:
    """The part of a table that is read from storage: a whole unpaged table, or the cold file."""

    tensor: Tensor
    pages_of: Callable[[np.ndarray], np.ndarray]  # maps row ids to the sorted pages that hold them
    page_size: int = mmap.PAGESIZE
    hot_pages: int | None = None  # the size of the hot file in pages; None for an unpaged table


def bench(
    model: AnyPath | Model | None,
    text: AnyPath,
    *,
    tokens: int = 4096,
    batch: int = 512,
    field: str | None = None,
    encoding: str | None = None,
    tokenizer: AnyPath | None = None,
) -> Bench:
    """Time the table reads for the first `tokens` tokens of `text`, singly and in batches.

    `field`, `encoding` and `tokenizer` say how to read the text, as in docs/corpora.md.
    """
    # These import numba and a tokenizer, which `measure_layout` has no use for.
    from ggufkit.table import hashing, reader, reads
    from ggufkit.text.corpus import Corpus, first_tokens
    from ggufkit.text.tokenizer import Tokenizer

    model = find_model(model)
    geometry = read_geometry(model)
    table = reader.open_table(model, geometry)
    corpus = Corpus((Path(text),), field, Path(tokenizer) if tokenizer else None, encoding)
    ids = first_tokens(corpus, Tokenizer(model, corpus.tokenizer_file), tokens)
    rows = hashing.rows_of(geometry, hashing.Hasher(geometry)(ids))
    if isinstance(table, reader.PagedTable):
        (hot, cold), page_size = table.files.headers, table.paging.page_size
        pages_of = reads.paged_pages(table.index, table.paging)
        stored = _StoredRows(cold.tensors[0], pages_of, page_size, hot.file_size // page_size)
    else:
        pages_of = reads.stock_pages(table.row_bytes, table.tensor.offset, mmap.PAGESIZE)
        stored = _StoredRows(table.tensor, pages_of)
    decode, prefill = _replay(stored, rows, 1), _replay(stored, rows, batch)
    if not (decode.cold and prefill.cold):
        log.warning(
            f"the page cache of {stored.tensor.path} could not be emptied, so waiting is "
            f"understated. {_CACHE_REMEDY}"
        )
    return Bench(str(model.path), format_of(model), decode, prefill)


def _replay(stored: _StoredRows, rows: np.ndarray, batch: int) -> Replay:
    """Time the reads of `rows`, which has each token's row ids, `batch` tokens at a time."""
    tensor, page_size, tokens = stored.tensor, stored.page_size, len(rows)
    longest = max(_MAX_REQUEST // page_size, 1)
    steps, seen, requests = [], set[int](), 0
    for start in range(0, tokens, batch):
        pages = stored.pages_of(rows[start : start + batch].ravel()).tolist()
        # Every page is fetched, but only those that are not cached yet count as reads.
        requests += len(_runs((page for page in pages if page not in seen), longest))
        seen.update(pages)
        steps.append((_runs(pages, longest), min(batch, tokens - start)))

    waits = []
    open_reader = _mmap_reader if stored.hot_pages is None else _pread_reader
    with (
        File(tensor.path) as file,
        progress(f"replaying, batch {batch}", tokens, " tokens") as tick,
    ):
        emptied = system.evict_from_page_cache(file.fd, tensor.offset, tensor.nbytes)
        with open_reader(file, stored) as fetch:
            before = system.io_counters()
            for runs, count in steps:
                began = time.perf_counter()
                fetch(runs)
                waits += [(time.perf_counter() - began) / count] * count
                tick(count)
            after = system.io_counters()
            resident = system.resident_bytes(file.fd, tensor.offset, tensor.nbytes)
    needed = len(seen) * page_size
    read, faults = None, None
    if before and after:
        read, faults = (np.subtract(after, before) / tokens).tolist()
    cached_pages = (needed if resident is None else resident) // page_size
    # Even if eviction was not confirmed, the cache was cold if 90% of the bytes came from storage.
    was_cold = emptied or (read or 0) * tokens >= 0.9 * needed
    return Replay(
        batch=batch,
        tokens=tokens,
        cold=bool(was_cold),
        reads_per_token=requests / tokens,
        mean_request_bytes=needed / max(requests, 1),
        storage_bytes_per_token=read,
        page_faults_per_token=faults,
        waiting_median=float(np.median(waits)),
        waiting_p99=float(np.percentile(waits, 99)),
        waiting_mean=float(np.mean(waits)),
        resident_pages=(stored.hot_pages or 0) + cached_pages,
    )


def _runs(pages: Iterable[int], longest: int) -> Runs:
    """Group sorted page numbers into runs of at most `longest` consecutive pages."""
    runs: Runs = []
    for page in pages:
        first, count = runs[-1] if runs else (0, 0)
        if page == first + count and 0 < count < longest:
            runs[-1] = first, count + 1
        else:
            runs.append((page, 1))
    return runs


@contextlib.contextmanager
def _mmap_reader(file: File, stored: _StoredRows) -> Iterator[Callable[[Runs], None]]:
    """Yield a function that reads as llama.cpp does: madvise a batch's pages, then touch each."""
    size = stored.page_size

    def fetch(runs: Runs) -> None:
        for first, count in runs:
            system.advise_mapping(mapping, "WILLNEED", first * size, count * size)
        for first, count in runs:
            for page in range(first, first + count):
                mapping[page * size]  # Reading a byte faults the page in.

    # The mapping must be closed, since mapped pages cannot be dropped from the cache.
    with mmap.mmap(file.fd, 0, access=mmap.ACCESS_READ) as mapping:
        system.advise_mapping(mapping, "RANDOM", 0, len(mapping))
        yield fetch


@contextlib.contextmanager
def _pread_reader(file: File, stored: _StoredRows) -> Iterator[Callable[[Runs], None]]:
    """Yield a function that reads as the bridge does: fadvise a batch's pages, then pread each."""
    size, offset, buffer = stored.page_size, stored.tensor.offset, bytearray(stored.page_size)

    def fetch(runs: Runs) -> None:
        for first, count in runs:
            system.advise(file.fd, "WILLNEED", offset + first * size, count * size)
        for first, count in runs:
            for page in range(first, first + count):
                system.read_at(file.fd, buffer, offset + page * size)

    system.advise(file.fd, "RANDOM")
    yield fetch


def measure_layout(model: AnyPath | Model | None, output: AnyPath, job: Job = Job()) -> DriveLayout:
    """Measure the drive under a model, and write its latency and bandwidth as a --layout file.

    The measurements are reads of the model's largest file, from a cold page cache.
    """
    files, path = files_of(find_model(model)), Path(output)
    check_targets([path], files, job.force)
    with File(max(files, key=lambda each: each.stat().st_size)) as file:
        if file.size < _MIN_FILE_SIZE:
            cause = f"{file.path} is too small to time a drive by"
            raise UsageError(cause, f"Name a model of {format_size(_MIN_FILE_SIZE)} or more")
        latency, overlapped = _seconds_per_page(file, 1), _seconds_per_page(file, _IN_FLIGHT)
        bandwidth, readahead = _bytes_per_second(file), hardware.readahead(file.path)
    page_size = PAGE_SIZE
    # A larger page is nearly free while transferring it takes under a quarter of the time that
    # each of many concurrent random reads does.
    while page_size < _MAX_PAGE_SIZE and 2 * page_size / bandwidth < overlapped / 4:
        page_size *= 2
    layout = DriveLayout(
        CUSTOM,
        "measured by ggufkit bench",
        latency_ms=float(f"{1e3 * latency:.3g}"),
        queue_depth=min(max(round(latency / overlapped), 1), _IN_FLIGHT),
        bandwidth_mb_s=float(f"{bandwidth / 1e6:.3g}"),
        page_size=page_size,
        readahead_kib=DriveLayout.readahead_kib if readahead is None else readahead // KIB,
    )
    write_file(path, [layout_text(layout).encode()], files, job.force)
    return layout


@contextlib.contextmanager
def _cold_reader(
    file: File, size: int, in_flight: int, advice: str
) -> Iterator[Callable[[Sequence[int]], None]]:
    """Yield a function that reads `size` bytes from the drive at each of several offsets at once.

    Windows cannot empty its page cache, so there the reads go past it.
    """
    if sys.platform == "win32":
        from ggufkit import windows

        with windows.unbuffered_reader(file.path, size, in_flight) as unbuffered:
            yield unbuffered
        return
    if not system.evict_from_page_cache(file.fd, 0, file.size):
        cause = f"the page cache of {file.path} could not be emptied, so its drive cannot be timed"
        raise UsageError(cause, _CACHE_REMEDY)
    system.advise(file.fd, advice)

    def read(offsets: Sequence[int]) -> None:
        for offset in offsets if in_flight > 1 else ():
            system.advise(file.fd, "WILLNEED", offset, size)
        for offset in offsets:
            file.read(offset, size)

    yield read


def _seconds_per_read(
    file: File, offsets: Sequence[int], size: int, in_flight: int, advice: str
) -> float:
    """Return the mean time of a read from a cold cache, with `in_flight` issued together."""
    with _cold_reader(file, size, in_flight, advice) as read:
        began, done = time.perf_counter(), 0
        while (
            batch := offsets[done : done + in_flight]
        ) and time.perf_counter() < began + _MAX_SECONDS:
            read(batch)
            done += len(batch)
        return (time.perf_counter() - began) / max(done, 1)


def _seconds_per_page(file: File, in_flight: int) -> float:
    pages = range(0, file.size - PAGE_SIZE, 4 * PAGE_SIZE)  # No two are neighbours.
    offsets = random.Random(in_flight).sample(pages, min(_MAX_RANDOM_READS, len(pages)))
    return _seconds_per_read(file, offsets, PAGE_SIZE, in_flight, "RANDOM")


def _bytes_per_second(file: File) -> float:
    offsets = range(0, min(file.size, _MAX_SEQUENTIAL) - CHUNK + 1, CHUNK)
    return CHUNK / _seconds_per_read(file, offsets, CHUNK, 1, "SEQUENTIAL")
