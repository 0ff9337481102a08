"""Building an n-gram profile: for each n-gram, the exact number of text windows that contain it.

A *window* is 2,048 consecutive tokens. The counts may come from text, recordings and other
profiles, and may exceed memory. One external sort, by hash, adds them up, and a second ranks them.

This module also builds the *starter profile*, which is used when the user supplies no text.
"""

import json
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO

import numpy as np
from numpy.typing import NDArray

from ggufkit import system
from ggufkit.compression import zstd
from ggufkit.container.atomic import require_room
from ggufkit.container.model import Structure
from ggufkit.errors import InputError
from ggufkit.job import Job, ordered_map, progress
from ggufkit.kernels import Array, kernel
from ggufkit.table.geometry import Binding, Geometry, binding_of
from ggufkit.table.hashing import Hasher, Hashes, in_batches
from ggufkit.table.profile import (
    ENTRY,
    MAX_TOKENS,
    WINDOW,
    Entries,
    Profile,
    no_ngrams_error,
    require_binding,
)
from ggufkit.table.reads import WindowPicker
from ggufkit.table.recording import Recording
from ggufkit.text.corpus import BREAK
from ggufkit.text.tokenizer import Tokenizer, Tokens
from ggufkit.units import GIB

STARTER = Path(__file__).with_name("data") / "starter.jsonl.zst"
NO_ROOM = "Free some space, put -o on another drive, or give less text"
BATCH_TOKENS = 96 * WINDOW
RUN_ENTRIES = 1 << 18  # Sorting twice within the CPU cache is faster than sorting once outside it.
READ_ENTRIES = 2048  # from each sorted run at a time while merging, if memory allows
_SORT_COPIES = 4  # A sort holds its inputs, their concatenation, keys and indices, and the result.
# A slot of the hash table in `_count_windows`. It is empty while "windows" is 0.
_CELL = np.dtype([("hash", "u8"), ("entry", "u4"), ("windows", "u2"), ("last_window", "u2")])
_MAX_COUNT = (1 << 32) - 1
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)  # 2^64 / phi, for Fibonacci hashing


def count_ngrams(
    model: Structure,
    geometry: Geometry,
    tokens: Iterable[Tokens] | None,
    *,
    origin: str,
    merge: Sequence[Profile | Recording] = (),
    min_count: int = 1,
    scratch: Path,
    job: Job,
    hold_out: WindowPicker | None = None,
) -> Profile:
    """Count the n-grams in `tokens`, add the counts in `merge`, and return the sum as a profile.

    Among equal counts, the n-grams from `tokens` rank first. `scratch` is a directory for temporary
    files. The windows that `hold_out` picks from `tokens` are not counted.
    """
    for other in merge:
        require_binding(other, model, geometry)
    counter = NgramCounter(binding_of(model, geometry), geometry, scratch, job)
    if tokens is not None:
        hashes = map(Hasher(geometry), tokens)
        counter.add_hashes(hold_out.unpicked(hashes) if hold_out else hashes)
    for other in merge:
        if isinstance(other, Recording):
            counter.add_hashes(other.hashes())
        else:
            counter.add_profile(other)
    return counter.finish(origin, min_count)


class NgramCounter:
    """Accumulates n-gram counts into a profile. Ties rank in the order that they were added."""

    def __init__(self, binding: Binding, geometry: Geometry, scratch: Path, job: Job) -> None:
        self._binding, self._scratch = binding, scratch
        self._memory = min(job.spare_memory() // 8, GIB)
        self._bands_per_module = geometry.ngram_size - 1
        self._sorters = [
            _ExternalSort(lambda entries: entries["hash"], _sum_equal_hashes, scratch, self._memory)
            for _ in range(geometry.bands)
        ]
        self._tokens = 0

    def add_hashes(self, parts: Iterable[Hashes]) -> None:
        # One worker counts the batches in order, while this thread tokenizes the next.
        for _ in ordered_map(self._add_batch, in_batches(parts, BATCH_TOKENS), 1):
            pass

    def _add_batch(self, batch: Hashes) -> None:
        for band, sorter in enumerate(self._sorters):
            hashes, entries = batch[:, band].copy(), np.empty(len(batch), ENTRY)
            # A module's first band is its bigrams, which contain no shorter n-gram.
            shorter = batch[:, band - 1].copy() if band % self._bands_per_module else hashes[:0]
            found = _count_windows(hashes, shorter, band, self._tokens, entries)
            sorter.add(_truncated(entries, found))
        self._tokens += len(batch)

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
        """Return the profile of the n-grams that at least `min_count` windows used."""
        bands, ngrams = len(self._sorters), 0
        ranked = _ExternalSort(_rank_keys, lambda entries: entries, self._scratch, self._memory)
        while self._sorters:  # Popping frees each band's memory and file before the next is read.
            sorter = self._sorters.pop()
            sorter.finish()
            for entries in sorter.sorted(f"adding up {bands - len(self._sorters)} of {bands}"):
                if min_count > 1:
                    entries = entries.compress(entries["windows"] >= min_count)
                ranked.add(entries)
                ngrams += len(entries)
        ranked.finish()
        if not ngrams:
            raise no_ngrams_error(origin, min_count)
        return Profile(origin, self._binding, bands, self._tokens, ngrams, ranked.sorted)


class _ExternalSort:
    """Sorts entries by `key`, writing sorted runs to a temporary file and then merging them.

    `combine` is applied to each sorted batch, and may merge entries that have equal keys.
    """

    def __init__(
        self,
        key: Callable[[Entries], NDArray[np.uint64]],
        combine: Callable[[Entries], Entries],
        scratch: Path,
        memory: int,
    ) -> None:
        self._key, self._combine, self._scratch = key, combine, scratch
        self._capacity = max(memory // (_SORT_COPIES * ENTRY.itemsize), 1)
        self._buffered: list[Entries] = []
        self._file: IO[bytes] | None = None
        self._runs: list[range] = []  # the sorted runs in the file, as ranges of entry numbers

    def add(self, entries: Entries) -> None:
        self._buffered.append(entries)
        if sum(map(len, self._buffered)) >= min(RUN_ENTRIES, self._capacity):
            self._write_run()

    def finish(self) -> None:
        """Stop accepting entries. After this, `sorted` may be iterated any number of times."""
        if self._runs and self._buffered:
            self._write_run()
        elif self._buffered:
            self._buffered = [self._sort(self._buffered)]

    def sorted(self, label: str = "reading n-grams") -> Iterator[Entries]:
        yield from self._buffered
        with progress(label, sum(map(len, self._runs)) * ENTRY.itemsize) as advance:
            yield from ordered_map(self._sort, self._merge_batches(advance), 1)

    def _merge_batches(self, advance: Callable[[int], object]) -> Iterator[list[Entries]]:
        """Yield one slice of every run at a time, such that no later entry sorts before them."""
        runs = self._runs
        while runs:
            size = max(RUN_ENTRIES // len(runs), READ_ENTRIES)
            size = max(min(size, self._capacity // len(runs)), 1)
            blocks = [self._read(run[:size]) for run in runs]
            keys = list(map(self._key, blocks))
            bound = min(each[-1] for each in keys)  # Nothing still on disk sorts before it.
            counts = [int(each.searchsorted(bound, "right")) for each in keys]
            runs = [run[n:] for run, n in zip(runs, counts, strict=True) if n < len(run)]
            advance(sum(counts) * ENTRY.itemsize)
            yield [block[:n] for block, n in zip(blocks, counts, strict=True)]

    def _sort(self, parts: list[Entries]) -> Entries:
        # NumPy concatenates plain bytes several times faster than structured arrays.
        entries = np.concatenate([part.view(np.uint8) for part in parts]).view(ENTRY)
        return self._combine(entries.take(np.argsort(np.ascontiguousarray(self._key(entries)))))

    def _write_run(self) -> None:
        run, self._buffered = self._sort(self._buffered), []
        require_room(self._scratch, run.nbytes, "counting n-grams", NO_ROOM)
        if not self._file:
            self._file = system.scratch_file(self._scratch)
            weakref.finalize(self, self._file.close)
        self._file.write(run.view(np.uint8).data)
        start = self._runs[-1].stop if self._runs else 0
        self._runs.append(range(start, start + len(run)))

    def _read(self, span: range) -> Entries:
        assert self._file
        self._file.seek(span.start * ENTRY.itemsize)
        return np.frombuffer(self._file.read(len(span) * ENTRY.itemsize), ENTRY)


@kernel
def tag_of(ngram_hash: np.uint64) -> np.uint32:
    """Shorten an n-gram's hash to the 32-bit tag by which longer n-grams refer to it."""
    return np.uint32((ngram_hash * _GOLDEN) >> np.uint64(32))


@kernel
def _tags_of(hashes: Array) -> Array:
    return np.array([tag_of(each) for each in hashes], np.uint32)


@kernel
def _rank_keys(entries: Entries) -> NDArray[np.uint64]:
    """Return sort keys that put the most used n-grams first.

    Counts with the same bit length tie. Ties are broken by first occurrence in the text, which
    keeps phrases and topics together.

        | 8 bits: 32 - bit length of the count | 48 bits: first position | 8 bits: band |
    """
    keys = np.empty(len(entries), np.uint64)
    for i in range(len(entries)):
        tier, count = 32, entries[i]["windows"]
        while count:
            tier, count = tier - 1, count >> 1
        keys[i] = (tier << 56) | (np.int64(entries[i]["first"]) << 8) | entries[i]["band"]
    return keys


@kernel
def _count_windows(hashes: Array, shorter: Array, band: int, start: int, entries: Array) -> int:
    """Write one entry for each distinct hash in a batch to `entries`, and return their number.

    `shorter` holds the hashes of the n-grams that are one token shorter, and is empty for bigrams.
    `start` is the batch's token offset in the text. An open-addressing hash table finds repeats.
    """
    bits = 1
    while (1 << bits) < len(hashes) + len(hashes) // 4 + 1:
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
        window = at // WINDOW + 1  # numbered from 1, because a new cell holds 0
        cell["windows"] += cell["last_window"] != window
        cell["last_window"] = window
    for cell in table:
        if cell["windows"]:
            entries[cell["entry"]]["windows"] = cell["windows"]
    return found


def _truncated(entries: Entries, count: int) -> Entries:
    """Return `entries[:count]`, as a copy if a view would keep a much larger array alive."""
    return entries[:count].copy() if count < len(entries) // 4 else entries[:count]


def _sum_equal_hashes(entries: Entries) -> Entries:
    return _truncated(entries, _fold_equal_hashes(entries))


@kernel
def _fold_equal_hashes(entries: Array) -> int:
    """Merge adjacent entries with equal hashes in place, and return how many entries remain.

    A merged entry is the one that occurred first in the text, with the sum of the counts.
    """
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


def starter_profile(geometry: Geometry, binding: Binding, tokenizer: Tokenizer) -> Profile:
    """Build the default profile, by tokenizing the common phrases that ship with ggufkit.

    scripts/build_starter.py writes their file, as JSON Lines with the most used first. Each line
    has a count, `windows`, and the `pieces` of text whose n-grams have about that count.
    """
    parts, tokens = [], 0
    with zstd.open(STARTER) as lines:
        for record in map(json.loads, lines):
            pieces = tokenizer.encode_all(record["pieces"])
            parts.append(_entries_of_pieces(geometry, pieces, record["windows"], tokens))
            tokens += sum(map(len, pieces))
            if tokens > geometry.rows_in_use:  # A small table is full long before the end.
                break
    entries, firsts = np.concatenate(parts), []
    for band in range(geometry.bands):  # Keep only the first entry of each n-gram.
        members = np.flatnonzero(entries["band"] == band)
        firsts.append(members[np.unique(entries["hash"][members], return_index=True)[1]])
    entries, origin = entries.take(np.sort(np.concatenate(firsts))), "the starter profile"
    return Profile(
        origin, binding, geometry.bands, tokens, len(entries), lambda: iter([entries]), public=True
    )


def _entries_of_pieces(
    geometry: Geometry, pieces: Sequence[Tokens], windows: int, start: int
) -> Entries:
    """Return a profile entry, counted `windows` times, for each n-gram wholly inside a piece."""
    lengths = np.array([len(piece) for piece in pieces])
    starts = np.cumsum(lengths) - lengths
    hashes = Hasher(geometry)(np.insert(np.concatenate(pieces), starts, BREAK))
    # An n-gram is inside its piece if its last token has n - 1 predecessors there.
    predecessors = np.arange(len(hashes)) - np.repeat(starts, lengths)
    needed = np.arange(geometry.bands) % (geometry.ngram_size - 1) + 1
    position, bands = np.nonzero(predecessors[:, None] >= needed)
    entries = np.zeros(len(position), ENTRY)
    entries["hash"], entries["band"] = hashes[position, bands], bands
    entries["first"], entries["windows"] = start + position, windows
    longer = needed[bands] > 1  # Beyond bigrams, an entry refers to its two shorter n-grams.
    at, shorter = position[longer], bands[longer] - 1
    entries["suffix"][longer] = _tags_of(hashes[at, shorter])
    entries["prefix"][longer] = _tags_of(hashes[at - 1, shorter])
    return entries
