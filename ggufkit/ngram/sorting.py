"""An external sort of profile entries: sorted runs in a nameless scratch file, then a merge.

Runs are short on purpose. Sorting twice inside the processor's cache beats sorting once outside.
"""

import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

import numpy as np
from numpy.typing import NDArray

from ggufkit.container.scratch import require_room
from ggufkit.job import ordered_map, progress
from ggufkit.kernels import Array, kernel
from ggufkit.ngram.profile import ENTRY, Entries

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
