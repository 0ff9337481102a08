"""Making a profile: counting the windows of text that use each n-gram, exactly.

The counts may come from text, recordings and other profiles, and may exceed memory. An external
sort by hash adds them up, and a second one ranks them. The starter profile is made here too.
"""

import json
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO

import numpy as np
from numpy.typing import NDArray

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
RUN_ENTRIES = 1 << 18  # Sorting twice inside the processor's cache beats sorting once outside it.
READ_ENTRIES = 2048  # from each run at a time while merging, if memory allows
_COPIES = (
    4  # Sorting holds the parts, their concatenation, the keys with the order, and the result.
)
_CELL = np.dtype([("hash", "u8"), ("entry", "u4"), ("windows", "u2"), ("last", "u2")])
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
    """Count the n-grams of some tokens, add the counts in `merge`, and return them as a profile.

    Among equal counts, the n-grams of the tokens rank first. `scratch` is a folder for the sort.
    """
    binding = binding_of(model, geometry)
    for other in merge:
        require_binding(other, binding, geometry, model.path)
    counter = NgramCounter(binding, geometry, scratch, job)
    if tokens is not None:
        hashes = map(Hasher(geometry), tokens)
        counter.add_hashes(hold_out.others(hashes) if hold_out else hashes)
    for other in merge:
        if isinstance(other, Recording):
            counter.add_hashes(other.hashes())
        else:
            counter.add_profile(other)
    return counter.finish(origin, min_count)


class NgramCounter:
    """Adds up the use of n-grams. Among equal counts, those that were added first rank first."""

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
            shorter = batch[:, band - 1].copy() if band % self._bands_per_module else hashes[:0]
            found = _count_windows(hashes, shorter, band, self._tokens, entries)
            sorter.add(_keep_first(entries, found))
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
        while self._sorters:  # Each one's memory and file are freed before the next is read.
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

    `combine` is given sorted entries, and may fold those with equal keys into one.
    """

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
        self._runs: list[range] = []  # of entries in the file

    def add(self, entries: Entries) -> None:
        self._held.append(entries)
        if sum(map(len, self._held)) >= min(RUN_ENTRIES, self._capacity):
            self._write_run()

    def finish(self) -> None:
        """End the input. After this, `sorted` may be read any number of times."""
        if self._runs and self._held:
            self._write_run()
        elif self._held:
            self._held = [self._sort(self._held)]

    def sorted(self, label: str = "reading n-grams") -> Iterator[Entries]:
        yield from self._held
        with progress(label, sum(map(len, self._runs)) * ENTRY.itemsize) as advance:
            yield from ordered_map(self._sort, self._next_of_each_run(advance), 1)

    def _next_of_each_run(self, advance: Callable[[int], object]) -> Iterator[list[Entries]]:
        """Repeatedly yield the next entries of every run, all up to the same key."""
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
        # NumPy concatenates plain bytes several times faster than records.
        entries = np.concatenate([part.view(np.uint8) for part in parts]).view(ENTRY)
        return self._combine(entries.take(np.argsort(np.ascontiguousarray(self._key(entries)))))

    def _write_run(self) -> None:
        run, self._held = self._sort(self._held), []
        require_room(self._scratch, run.nbytes, "counting n-grams", NO_ROOM)
        if not self._file:
            self._file = tempfile.TemporaryFile(dir=self._scratch)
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

    Counts within a factor of two tie, and ties go by first occurrence, which keeps phrases and
    topics together.

        | 8 bits: 32 - bit length of the count | 48 bits: first position | 8 bits: band |
    """
    keys = np.empty(len(entries), np.uint64)
    for i in range(len(entries)):
        tier, count = 32, entries[i]["windows"]
        while count:
            tier, count = tier - 1, count >> 1
        keys[i] = tier << 56 | np.int64(entries[i]["first"]) << 8 | entries[i]["band"]
    return keys


@kernel
def _count_windows(hashes: Array, shorter: Array, band: int, start: int, entries: Array) -> int:
    """Fill in one entry for each distinct hash of a batch, and return how many there are.

    `shorter` holds the hashes of the n-grams that are one token shorter, if there are any. `start`
    is the batch's position in the text. Repeats are found with an open-addressing hash table.
    """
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


def _keep_first(entries: Entries, count: int) -> Entries:
    """Return the first entries. A few are copied, since a view would keep the whole array alive."""
    return entries[:count].copy() if count < len(entries) // 4 else entries[:count]


def _sum_equal_hashes(entries: Entries) -> Entries:
    return _keep_first(entries, _fold_equal_hashes(entries))


@kernel
def _fold_equal_hashes(entries: Array) -> int:
    """Fold neighbours with equal hashes into the one that occurred first, and count the rest."""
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
    """Make a profile from the common phrases that ship with ggufkit, with a model's tokenizer.

    Their file is JSON Lines, most used first, and scripts/build_starter.py makes it. Each line has
    a number of `windows`, and the `pieces` of text whose n-grams were used in about that many.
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
    """Return an entry for each n-gram that lies wholly inside one of the pieces."""
    lengths = np.array([len(piece) for piece in pieces])
    starts = np.cumsum(lengths) - lengths
    hashes = Hasher(geometry)(np.insert(np.concatenate(pieces), starts, BREAK))
    predecessors = np.arange(len(hashes)) - np.repeat(starts, lengths)
    needed = np.arange(geometry.bands) % (geometry.ngram_size - 1) + 1
    position, bands = np.nonzero(predecessors[:, None] >= needed)
    entries = np.zeros(len(position), ENTRY)
    entries["hash"], entries["band"] = hashes[position, bands], bands
    entries["first"], entries["windows"] = start + position, windows
    longer = needed[bands] > 1  # These name the two n-grams inside them, to be placed next to one.
    at, shorter = position[longer], bands[longer] - 1
    entries["suffix"][longer] = _tags_of(hashes[at, shorter])
    entries["prefix"][longer] = _tags_of(hashes[at - 1, shorter])
    return entries
