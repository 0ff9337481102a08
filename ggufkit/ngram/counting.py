"""Exact window counts for every n-gram, from text, recordings and other profiles."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ggufkit.errors import InputError
from ggufkit.job import Job, ordered_map
from ggufkit.kernels import Array, kernel
from ggufkit.ngram.geometry import Binding
from ggufkit.ngram.hashing import Hashes, in_batches
from ggufkit.ngram.profile import ENTRY, MAX_TOKENS, Entries, Profile
from ggufkit.ngram.sorting import Sorter
from ggufkit.units import GIB

WINDOW = 2048  # tokens; a repeat inside one is served from the page cache, and counts once
_BATCH = 128 * WINDOW
_MAX_COUNT = (1 << 32) - 1
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)  # 2^64 / phi, which spreads hashes over a table


def rank_key(entries: Entries) -> NDArray[np.uint64]:
    """Hottest first. Counts within a factor of two tie, and ties go by first occurrence, which
    keeps phrases and topics together.

        | 8 bits: 32 - bit length of the count | 48 bits: first position | 8 bits: band |
    """
    tier = (32 - np.frexp(entries["windows"])[1]).astype(np.uint64)
    key: NDArray[np.uint64] = tier << 56 | entries["first"] << 8 | entries["band"]
    return key


class Counter:
    """Adds up n-gram use. What is added first wins ties."""

    def __init__(self, binding: Binding, bands: int, scratch: Path, job: Job) -> None:
        self._binding, self._scratch = binding, scratch
        self._memory = min(job.spare_memory() // 4, GIB)
        self._sorters = [
            Sorter(lambda entries: entries["hash"], _combine, scratch, self._memory // bands)
            for _ in range(bands)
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
                found = _count_windows(np.ascontiguousarray(batch[:, band]), band, start, entries)
                sorter.add(entries[:found])

        for _ in ordered_map(count, batches(), 1):  # one worker, beside the tokenizer
            pass

    def add_profile(self, profile: Profile) -> None:
        if self._tokens + profile.tokens > MAX_TOKENS:
            raise InputError(f"{profile.origin} takes the total past 2^48 tokens. Merge fewer")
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
            for entries in sorter.sorted():
                if min_count > 1:
                    entries = entries.compress(entries["windows"] >= min_count)
                ranked.add(entries)
                ngrams += len(entries)
        ranked.finish()
        if not ngrams:
            raise InputError(
                f"no n-gram of {origin} occurs in {min_count} windows of {WINDOW:,} tokens. "
                "Give more text, or a lower --min-count"
            )
        return Profile(origin, self._binding, bands, self._tokens, ngrams, ranked.sorted)


def _combine(entries: Entries) -> Entries:
    return entries[: _fold_equal_hashes(entries)]


@kernel
def _count_windows(hashes: Array, band: int, start: int, entries: Array) -> int:
    """One entry for each distinct hash of a batch, found with an open-addressing table."""
    bits = 1
    while 1 << bits < 2 * len(hashes):
        bits += 1
    table = np.full(1 << bits, -1, np.int32)
    last_window = np.empty(len(hashes), np.int32)
    found = 0
    for at in range(len(hashes)):
        cell = np.int64((hashes[at] * _GOLDEN) >> np.uint64(64 - bits))
        while table[cell] >= 0 and entries[table[cell]]["hash"] != hashes[at]:
            cell = (cell + 1) & ((1 << bits) - 1)
        if table[cell] < 0:
            table[cell], last_window[found] = found, -1
            new = entries[found]
            new["hash"], new["first"], new["windows"], new["band"] = hashes[at], start + at, 0, band
            found += 1
        if last_window[table[cell]] != at // WINDOW:
            last_window[table[cell]] = at // WINDOW
            entries[table[cell]]["windows"] += 1
    return found


@kernel
def _fold_equal_hashes(entries: Array) -> int:
    kept = 0
    for i in range(len(entries)):
        if kept and entries[kept - 1]["hash"] == entries[i]["hash"]:
            into = entries[kept - 1]
            into["windows"] = min(np.int64(into["windows"]) + entries[i]["windows"], _MAX_COUNT)
            into["first"] = min(into["first"], entries[i]["first"])
        else:
            entries[kept] = entries[i]
            kept += 1
    return kept
