"""An external sort of profile entries: sorted runs in a nameless scratch file, then a merge."""

import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

import numpy as np
from numpy.typing import NDArray

from ggufkit.ngram.profile import ENTRY, Entries

_COPIES = 4  # sorting holds the parts, their join, the keys with the order, and the result
_LEAST_BLOCK = 256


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
        self._capacity = max(memory // (_COPIES * ENTRY.itemsize), _LEAST_BLOCK)
        self._held: list[Entries] = []
        self._count = 0
        self._file: IO[bytes] | None = None
        self._runs: list[range] = []

    def __del__(self) -> None:
        if self._file:
            self._file.close()

    def add(self, entries: Entries) -> None:
        self._held.append(entries)
        self._count += len(entries)
        if self._count >= self._capacity:
            self._spill()

    def finish(self) -> None:
        """Call it after the last `add`. `sorted` may then be read any number of times."""
        if self._runs and self._held:
            self._spill()
        elif self._held:
            self._held = [self._sort(self._held)]

    def sorted(self) -> Iterator[Entries]:
        yield from self._held
        runs = self._runs
        while runs:
            size = max(self._capacity // len(runs), _LEAST_BLOCK)
            blocks = [self._read(run[:size]) for run in runs]
            # Nothing that is still on disk sorts before the smallest of the blocks' last keys.
            bound = min(self._key(block[-1:])[0] for block in blocks)
            ready = [block[: self._key(block).searchsorted(bound, "right")] for block in blocks]
            runs = [
                rest for run, done in zip(runs, ready, strict=True) if (rest := run[len(done) :])
            ]
            yield self._sort(ready)

    def _sort(self, parts: list[Entries]) -> Entries:
        # NumPy moves plain bytes several times faster than records.
        entries = np.concatenate([part.view(np.uint8) for part in parts]).view(ENTRY)
        return self._combine(entries.take(np.argsort(self._key(entries))))

    def _spill(self) -> None:
        run = self._sort(self._held)
        self._held, self._count = [], 0
        self._file = self._file or tempfile.TemporaryFile(dir=self._scratch)
        self._file.write(run.view(np.uint8).data)
        start = self._runs[-1].stop if self._runs else 0
        self._runs.append(range(start, start + len(run)))

    def _read(self, span: range) -> Entries:
        assert self._file
        self._file.seek(span.start * ENTRY.itemsize)
        return np.frombuffer(self._file.read(len(span) * ENTRY.itemsize), ENTRY)
