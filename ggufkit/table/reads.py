"""Simulating how many pages of the table a text reads from storage, given the row order.

The text is cut into *windows* of consecutive tokens. Each window costs one read for each distinct
page that it touches, as if it began with an empty page cache. No table data is read.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from ggufkit.kernels import Array
from ggufkit.table.format import Paging
from ggufkit.table.hashing import Hashes, in_batches
from ggufkit.table.index import Index
from ggufkit.units import PAGE_SIZE

WINDOW = 4096  # tokens
MAX_WINDOWS = 32  # in a sample
PagesOf = Callable[[Array], Array]  # maps row numbers to the distinct pages that must be read


class IndexExcerpt:
    """A replacement for an `Index` that covers only some rows, so the full index can be freed."""

    def __init__(self, index: Index, rows: Array) -> None:
        self.profiled_rows, self._rows = index.profiled_rows, np.unique(rows)
        self._positions = index.positions(self._rows, tail_start=self.profiled_rows)

    def positions(self, rows: Array, tail_start: int) -> Array:
        found = self._positions[np.searchsorted(self._rows, rows)]
        return np.where(found < self.profiled_rows, found, found - self.profiled_rows + tail_start)


RowOrder = Index | IndexExcerpt


def stock_pages(row_bytes: int, offset: int = 0, page_size: int = PAGE_SIZE) -> PagesOf:
    """Return a function that maps rows to file pages, for an unpaged table at byte `offset`."""

    def pages_of(rows: Array) -> Array:
        starts = offset + rows * row_bytes
        return np.union1d(starts // page_size, (starts + row_bytes - 1) // page_size)

    return pages_of


def paged_pages(index: RowOrder, paging: Paging, resident_rows: int | None = None) -> PagesOf:
    """Return a function that maps rows to the pages of the cold file that hold them.

    `resident_rows` overrides the number of rows in the hot file, which cost no reads.
    """
    start = paging.hot_rows if resident_rows is None else resident_rows

    def pages_of(rows: Array) -> Array:
        positions = index.positions(rows, paging.tail_start)
        cold = positions[(positions >= start) & (positions < paging.stored_rows)]
        return np.unique((cold - start) // paging.cold.rows_per_page)

    return pages_of


@dataclass(frozen=True)
class ReadSample:
    """A text on which to count page reads, as the table rows that each of its windows looks up."""

    origin: str
    windows: list[Array]  # each [token, head]

    @property
    def tokens(self) -> int:
        return sum(map(len, self.windows))

    def reads_per_token(self, pages_of: PagesOf) -> float:
        return sum(len(pages_of(window.ravel())) for window in self.windows) / self.tokens


class WindowPicker:
    """Holds out up to MAX_WINDOWS evenly spaced windows from a hashed text of unknown length."""

    def __init__(self, one_in: int) -> None:
        self._stride, self._first = one_in, one_in // 2
        self.picked: list[Hashes] = []

    def unpicked(self, parts: Iterable[Hashes]) -> Iterator[Hashes]:
        """Collect the held-out windows in `picked`, and yield all the others."""
        for number, window in enumerate(in_batches(parts, WINDOW)):
            if number % self._stride != self._first:
                yield window
                continue
            self.picked.append(window.copy())
            if len(self.picked) > MAX_WINDOWS:
                # Release every second window, and pick half as often from here on.
                yield from self.picked[1::2]
                self.picked, self._stride = self.picked[::2], 2 * self._stride
