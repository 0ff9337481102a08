"""Windows of a corpus to measure an order on, though the order is made from the whole corpus.

A second order without them would take as long again. Instead, an n-gram that only such a window put
in the profile gets another hash there, and so reads what any unseen n-gram reads. The other n-grams
keep the slightly better rank that the window gave them: docs/benchmarks.md has what that is worth.
"""

from collections.abc import Iterable, Iterator

import numpy as np

from ggufkit.kernels import Array
from ggufkit.ngram import counting, reads
from ggufkit.ngram.hashing import Hashes, in_batches
from ggufkit.ngram.profile import Profile

MAX_WINDOWS = 32
ONE_IN = 20  # of a small corpus's windows
_SCRAMBLE = np.uint64(0xD6E8FEB86659FD93)  # any odd number with well-mixed bits


class WindowPicker:
    """Copies up to 32 evenly spaced windows from a stream whose length is not known."""

    def __init__(self, one_in: int = ONE_IN) -> None:
        self._stride, self._first = one_in, one_in // 2
        self.picked: list[Hashes] = []

    def tap(self, parts: Iterable[Hashes]) -> Iterator[Hashes]:
        """The same hashes, in the same order."""
        for number, window in enumerate(in_batches(parts, reads.WINDOW)):
            if number % self._stride == self._first:
                self.picked.append(window.copy())
            if len(self.picked) > MAX_WINDOWS:
                self.picked, self._stride = self.picked[::2], 2 * self._stride
            yield window


def windows_of(parts: Iterable[Hashes]) -> list[Hashes]:
    """Of a text that no profile has counted."""
    picker = WindowPicker(1)
    for _ in picker.tap(parts):
        pass
    return picker.picked


def held_out(windows: list[Hashes], profile: Profile, min_count: int) -> list[Hashes]:
    """`profile` has counted these windows. Each comes back as if it had been left out."""
    keys = [_keys(window, np.arange(window.shape[1])) for window in windows]
    wanted = np.unique(np.concatenate(keys))
    totals = _repeated_counts(wanted, profile)
    result = []
    for window, own in zip(windows, keys, strict=True):
        counted = np.split(own, range(counting.WINDOW, len(own), counting.WINDOW))
        elsewhere = totals[np.searchsorted(wanted, own)] - sum(np.isin(own, c) for c in counted)
        result.append(np.where(elsewhere < min_count, window * _SCRAMBLE, window))
    return result


def _keys(hashes: Array, bands: Array) -> Array:
    keys: Array = hashes + bands.astype(np.uint64) * _SCRAMBLE
    return keys


def _repeated_counts(wanted: Array, profile: Profile) -> Array:
    """Counts of 1 may come out as 0. They are last in a profile, and most of it."""
    totals = np.zeros(len(wanted), np.int64)
    for entries in profile.entries():
        keys = _keys(entries["hash"], entries["band"])
        places = np.minimum(np.searchsorted(wanted, keys), len(wanted) - 1)
        found = wanted[places] == keys
        totals[places[found]] = entries["windows"][found]
        if (entries["windows"][-1:] == 1).any():
            break
    return totals
