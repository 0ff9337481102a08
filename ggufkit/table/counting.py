"""Exact window counts for every n-gram, from text, recordings and other profiles."""

import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO

import numpy as np
from numpy.typing import NDArray

from ggufkit.container.atomic import require_room
from ggufkit.errors import InputError
from ggufkit.job import Job, ordered_map, progress
from ggufkit.kernels import Array, kernel
from ggufkit.table.geometry import Binding, Geometry
from ggufkit.table.hashing import Hashes, in_batches
from ggufkit.table.profile import ENTRY, MAX_TOKENS, WINDOW, Entries, Profile, nothing_left
from ggufkit.units import GIB

# An external sort of profile entries: sorted runs in a nameless scratch file, then a merge.
#
# Runs are short on purpose. Sorting twice inside the processor's cache beats sorting once outside.


_RUN = 1 << 18  # entries
_BLOCK = 2048  # entries read from a run at a time, if memory allows
_COPIES = 4  # sorting holds the parts, their join, the keys with the order, and the result
NO_ROOM = "Free some space, put -o on another drive, or give less text"


class Sorter:
    """Sorts by `key`. `combine` is given sorted entries, and folds those with equal keys."""

    def __init__(
        self,
        key: Callable[[Entries], NDArray[np.uint64]],
        combine: Callable[[Entries], Entries],
        scratch: Path,
        memory: int,
    ) -> None:
        self._key, self._combine, self._scratch = key, combine, scratch
        self._capacity = max(memory // (_COPIES * ENTRY.itemsize), 1)
        self._held: list[Entries] = []
        self._file: IO[bytes] | None = None
        self._runs: list[range] = []

    def __del__(self) -> None:
        if self._file:
            self._file.close()

    def add(self, entries: Entries) -> None:
        self._held.append(entries)
        if sum(map(len, self._held)) >= min(_RUN, self._capacity):
            self._spill()

    def finish(self) -> None:
        """Call it after the last `add`. `sorted` may then be read any number of times."""
        if self._runs and self._held:
            self._spill()
        elif self._held:
            self._held = [self._sort(self._held)]

    def sorted(self, label: str = "reading n-grams") -> Iterator[Entries]:
        yield from self._held
        with progress(label, sum(map(len, self._runs)) * ENTRY.itemsize) as advance:
            yield from ordered_map(self._sort, self._slices(advance), 1)

    def _slices(self, advance: Callable[[int], object]) -> Iterator[list[Entries]]:
        """The next entries of every run, up to one key."""
        runs = self._runs
        while runs:
            size = max(min(max(_RUN // len(runs), _BLOCK), self._capacity // len(runs)), 1)
            blocks = [self._read(run[:size]) for run in runs]
            keys = list(map(self._key, blocks))
            bound = min(each[-1] for each in keys)  # nothing still on disk sorts before it
            counts = [int(each.searchsorted(bound, "right")) for each in keys]
            runs = [run[n:] for run, n in zip(runs, counts, strict=True) if n < len(run)]
            advance(sum(counts) * ENTRY.itemsize)
            yield [block[:n] for block, n in zip(blocks, counts, strict=True)]

    def _sort(self, parts: list[Entries]) -> Entries:
        # NumPy moves plain bytes several times faster than records.
        entries = np.concatenate([part.view(np.uint8) for part in parts]).view(ENTRY)
        return self._combine(_take(entries, np.argsort(np.ascontiguousarray(self._key(entries)))))

    def _spill(self) -> None:
        run, self._held = self._sort(self._held), []
        require_room(self._scratch, run.nbytes, "counting n-grams", NO_ROOM)
        self._file = self._file or tempfile.TemporaryFile(dir=self._scratch)
        self._file.write(run.view(np.uint8).data)
        start = self._runs[-1].stop if self._runs else 0
        self._runs.append(range(start, start + len(run)))

    def _read(self, span: range) -> Entries:
        assert self._file
        self._file.seek(span.start * ENTRY.itemsize)
        return np.frombuffer(self._file.read(len(span) * ENTRY.itemsize), ENTRY)


@kernel
def _take(entries: Array, order: Array) -> Array:
    result = np.empty_like(entries)
    for i in range(len(order)):
        result[i] = entries[order[i]]
    return result


_BATCH = 96 * WINDOW
_CELL = np.dtype([("hash", "u8"), ("entry", "u4"), ("windows", "u2"), ("last", "u2")])
_MAX_COUNT = (1 << 32) - 1
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)  # 2^64 / phi, which spreads hashes over a table


@kernel
def tag_of(ngram_hash: np.uint64) -> np.uint32:
    """32 bits of a hash, by which a longer n-gram refers to one inside it."""
    return np.uint32((ngram_hash * _GOLDEN) >> np.uint64(32))


@kernel
def tags_of(hashes: Array) -> NDArray[np.uint32]:
    tags = np.empty(len(hashes), np.uint32)
    for i in range(len(hashes)):
        tags[i] = tag_of(hashes[i])
    return tags


@kernel
def rank_key(entries: Entries) -> NDArray[np.uint64]:
    """Hottest first. Counts within a factor of two tie, and ties go by first occurrence, which
    keeps phrases and topics together.

        | 8 bits: 32 - bit length of the count | 48 bits: first position | 8 bits: band |
    """
    keys = np.empty(len(entries), np.uint64)
    for i in range(len(entries)):
        tier, count = 32, entries[i]["windows"]
        while count:
            tier, count = tier - 1, count >> 1
        keys[i] = tier << 56 | np.int64(entries[i]["first"]) << 8 | entries[i]["band"]
    return keys


class Counter:
    """Adds up n-gram use. What is added first wins ties."""

    def __init__(self, binding: Binding, geometry: Geometry, scratch: Path, job: Job) -> None:
        self._binding, self._scratch = binding, scratch
        self._memory = min(job.spare_memory() // 8, GIB)
        self._orders = geometry.ngram_size - 1
        self._sorters = [
            Sorter(lambda entries: entries["hash"], _combine, scratch, self._memory)
            for _ in range(geometry.bands)
        ]
        self._tokens = 0

    def add_hashes(self, parts: Iterable[Hashes]) -> None:
        def batches() -> Iterator[tuple[Hashes, int]]:
            for batch in in_batches(parts, _BATCH):
                yield batch, self._tokens
                self._tokens += len(batch)

        def count(work: tuple[Hashes, int]) -> None:
            batch, start = work
            for band, sorter in enumerate(self._sorters):
                entries = np.empty(len(batch), ENTRY)
                shorter = batch[:, band - 1] if band % self._orders else batch[:0, band]
                found = _count_windows(batch[:, band].copy(), shorter.copy(), band, start, entries)
                sorter.add(entries[:found])

        for _ in ordered_map(count, batches(), 1):  # one worker, beside the tokenizer
            pass

    def add_profile(self, profile: Profile) -> None:
        if self._tokens + profile.tokens > MAX_TOKENS:
            raise InputError(f"{profile.origin} takes the total past 2^48 tokens", "Merge fewer")
        for block in profile.entries():
            for band, sorter in enumerate(self._sorters):
                entries = block.compress(block["band"] == band)
                entries["first"] += np.uint64(self._tokens)
                sorter.add(entries)
        self._tokens += profile.tokens

    def finish(self, origin: str, min_count: int = 1) -> Profile:
        bands, ngrams = len(self._sorters), 0
        ranked = Sorter(rank_key, lambda entries: entries, self._scratch, self._memory)
        while self._sorters:
            sorter = self._sorters.pop()
            sorter.finish()
            for entries in sorter.sorted(f"adding up {bands - len(self._sorters)} of {bands}"):
                if min_count > 1:
                    entries = entries.compress(entries["windows"] >= min_count)
                ranked.add(entries)
                ngrams += len(entries)
        ranked.finish()
        if not ngrams:
            raise nothing_left(origin, min_count)
        return Profile(origin, self._binding, bands, self._tokens, ngrams, ranked.sorted)


def _combine(entries: Entries) -> Entries:
    return entries[: _fold_equal_hashes(entries)]


@kernel
def _count_windows(hashes: Array, shorter: Array, band: int, start: int, entries: Array) -> int:
    """One entry for each distinct hash of a batch, found with an open-addressing table."""
    bits = 1
    while 1 << bits < len(hashes) + len(hashes) // 4 + 1:
        bits += 1
    table = np.zeros(1 << bits, _CELL)
    found = 0
    for at in range(len(hashes)):
        place = np.int64((hashes[at] * _GOLDEN) >> np.uint64(64 - bits))
        while table[place]["windows"] and table[place]["hash"] != hashes[at]:
            place = (place + 1) & ((1 << bits) - 1)
        cell = table[place]
        if not cell["windows"]:
            cell["hash"], cell["entry"] = hashes[at], found
            new = entries[found]
            new["hash"], new["first"], new["band"] = hashes[at], start + at, band
            new["suffix"] = tag_of(shorter[at]) if len(shorter) else 0
            new["prefix"] = tag_of(shorter[at - 1]) if len(shorter) and at else 0
            found += 1
        cell["windows"] += cell["last"] != at // WINDOW + 1
        cell["last"] = at // WINDOW + 1
    for cell in table:
        if cell["windows"]:
            entries[cell["entry"]]["windows"] = cell["windows"]
    return found


@kernel
def _fold_equal_hashes(entries: Array) -> int:
    kept = 0
    for i in range(len(entries)):
        if kept and entries[kept - 1]["hash"] == entries[i]["hash"]:
            into = entries[kept - 1]
            total = min(np.int64(into["windows"]) + entries[i]["windows"], _MAX_COUNT)
            if entries[i]["first"] < into["first"]:
                entries[kept - 1] = entries[i]
            into["windows"] = total
        else:
            entries[kept] = entries[i]
            kept += 1
    return kept
