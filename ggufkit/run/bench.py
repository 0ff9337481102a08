"""`bench`: a text's table look-ups, replayed against the real files from a cold cache."""

import logging
import mmap
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ggufkit import system
from ggufkit.container.files import File
from ggufkit.container.model import Model
from ggufkit.job import progress
from ggufkit.kernels import Array
from ggufkit.store.locate import ModelPath, find_model
from ggufkit.table import reads
from ggufkit.table.geometry import read_geometry
from ggufkit.table.hashing import Hasher, rows_of
from ggufkit.table.reader import PagedTable, TensorRows, open_table
from ggufkit.text.corpus import Corpus, first_tokens
from ggufkit.text.tokenizer import Tokenizer

_MAX_REQUEST = 128 << 10  # as in the bridge
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Replay:
    """One pass over the text. A read is a run of neighbouring pages that were not yet cached."""

    batch: int
    tokens: int
    cold: bool  # False if the page cache could not be emptied, which makes waiting too short
    reads_per_token: float
    mean_request_bytes: float
    storage_bytes_per_token: float  # as the kernel counted them
    page_faults_per_token: float
    waiting_median: float  # seconds per token
    waiting_p99: float
    waiting_mean: float
    resident_pages: int  # of the table, at the end; a hot file's count in full

    @property
    def tokens_per_second(self) -> float:
        """The ceiling that waiting for the table sets, all else being free."""
        return 1 / self.waiting_mean


@dataclass(frozen=True)
class Bench:
    model: str
    kind: str
    decode: Replay
    prefill: Replay


def bench(
    model: ModelPath | Model | None,
    text: ModelPath,
    *,
    tokens: int = 4096,
    batch: int = 512,
    field: str | None = None,
    encoding: str | None = None,
    tokenizer: ModelPath | None = None,
) -> Bench:
    """Replay the first `tokens` of `text`, one at a time and then `batch` at a time."""
    model = find_model(model)
    geometry = read_geometry(model)
    table = open_table(model, geometry)
    corpus = Corpus((Path(text),), field, Path(tokenizer) if tokenizer else None, encoding)
    ids = first_tokens(corpus, Tokenizer(model, corpus.tokenizer_file), tokens)
    rows = rows_of(geometry, Hasher(geometry)(ids))
    reader = _BridgeReader(table) if isinstance(table, PagedTable) else _MappedReader(table)
    decode, prefill = _replay(reader, rows, 1), _replay(reader, rows, batch)
    if not (decode.cold and prefill.cold):
        log.warning(
            "the page cache of %s could not be emptied, so waiting is understated. "
            "Stop any program that has it open, and keep it on a real drive under Linux",
            reader.path,
        )
    return Bench(str(model.path), reader.kind, decode, prefill)


def _runs(pages: Array, longest: int) -> list[tuple[int, int]]:
    """Sorted pages as (first, count), with neighbours joined."""
    runs: list[tuple[int, int]] = []
    for page in pages.tolist():
        if runs and sum(runs[-1]) == page and runs[-1][1] < longest:
            runs[-1] = runs[-1][0], runs[-1][1] + 1
        else:
            runs.append((page, 1))
    return runs


class _MappedReader:
    """As llama.cpp reads a lazy table: advise every page of a step, then touch them."""

    kind, page_size, held_pages = "standard", mmap.PAGESIZE, 0

    def __init__(self, table: TensorRows) -> None:
        self.path, self.offset, self.size = (
            table.tensor.path,
            table.tensor.offset,
            table.tensor.nbytes,
        )
        self.pages_of = reads.stock_pages(table.row_bytes, self.offset, self.page_size)
        self._map: mmap.mmap | None = None

    def start(self, file: File) -> None:
        self._map = mmap.mmap(file.fd, 0, access=mmap.ACCESS_READ)
        system.advise_mapping(self._map, "RANDOM", 0, len(self._map))

    def fetch(self, file: File, runs: list[tuple[int, int]]) -> None:
        assert self._map
        size = self.page_size
        for first, count in runs:
            system.advise_mapping(self._map, "WILLNEED", first * size, count * size)
        for first, count in runs:
            for page in range(first, first + count):
                self._map[page * size]

    def stop(self) -> None:
        if self._map:
            self._map.close()  # mapped pages cannot be dropped


class _BridgeReader:
    """As the bridge reads: hot rows from memory; advise every cold page of a step, then read."""

    kind = "paged"

    def __init__(self, table: PagedTable) -> None:
        hot, cold = table.files.headers
        self.path, self.offset, self.size = (
            cold.path,
            cold.tensors[0].offset,
            cold.tensors[0].nbytes,
        )
        self.page_size = table.paging.page_size
        self.held_pages = hot.file_size // self.page_size
        self.pages_of = reads.paged_pages(table.index, table.paging)
        self._page = bytearray(self.page_size)

    def start(self, file: File) -> None:
        system.advise(file.fd, "RANDOM")

    def fetch(self, file: File, runs: list[tuple[int, int]]) -> None:
        size = self.page_size
        for first, count in runs:
            system.advise(file.fd, "WILLNEED", self.offset + first * size, count * size)
        for first, count in runs:
            for page in range(first, first + count):
                system.read_at(file.fd, self._page, self.offset + page * size)

    def stop(self) -> None:
        pass


def _replay(reader: _MappedReader | _BridgeReader, rows: Array, batch: int) -> Replay:
    longest = max(_MAX_REQUEST // reader.page_size, 1)
    steps, seen = [], set[int]()
    requests = 0
    for start in range(0, len(rows), batch):
        pages = reader.pages_of(rows[start : start + batch].ravel())
        requests += len(_runs(np.array([p for p in pages.tolist() if p not in seen]), longest))
        seen.update(pages.tolist())
        steps.append((_runs(pages, longest), min(batch, len(rows) - start)))

    waits = []
    with (
        File(reader.path) as file,
        progress(f"replaying, batch {batch}", len(rows), " tokens") as advance,
    ):
        emptied = system.drop_cache(file.fd, reader.offset, reader.size)
        reader.start(file)
        before = system.io_counters()
        for runs, count in steps:
            began = time.perf_counter()
            reader.fetch(file, runs)
            waits += [(time.perf_counter() - began) / count] * count
            advance(count)
        stored, faults = (
            now - then for now, then in zip(system.io_counters(), before, strict=True)
        )
        resident = system.resident_bytes(file.fd, reader.offset, reader.size)
        reader.stop()
    needed = len(seen) * reader.page_size
    return Replay(
        batch=batch,
        tokens=len(rows),
        cold=emptied or stored >= 0.9 * needed,
        reads_per_token=requests / len(rows),
        mean_request_bytes=needed / max(requests, 1),
        storage_bytes_per_token=stored / len(rows),
        page_faults_per_token=faults / len(rows),
        waiting_median=float(np.median(waits)),
        waiting_p99=float(np.percentile(waits, 99)),
        waiting_mean=float(np.mean(waits)),
        resident_pages=reader.held_pages
        + (needed if resident is None else resident) // reader.page_size,
    )
