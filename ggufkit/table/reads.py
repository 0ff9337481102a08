"""Counting the pages that a text would read, from the row order alone.

The count is of distinct pages in each window of tokens, which is what an empty page cache would
fetch. The table itself is never read.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from ggufkit.kernels import Array
from ggufkit.table.format import Paging
from ggufkit.table.geometry import Geometry
from ggufkit.table.hashing import Hashes, in_batches, rows_of
from ggufkit.table.model import ReadCurve
from ggufkit.units import PAGE_SIZE, ceil_div

WINDOW = 4096  # tokens
MAX_WINDOWS = 32  # in a sample
_CURVE_POINTS = 11
PagesOf = Callable[[Array], Array]  # maps row numbers to the distinct pages that must be read


class RowOrder(Protocol):
    """An index, or an excerpt of one that covers the rows of a sample."""

    @property
    def profiled_rows(self) -> int: ...
    def positions(self, rows: Array, tail_start: int) -> Array: ...


class IndexExcerpt:
    """The positions that an index gives to some rows, kept so that the index can be freed."""

    def __init__(self, index: RowOrder, rows: Array) -> None:
        self.profiled_rows, self._rows = index.profiled_rows, np.unique(rows)
        self._positions = index.positions(self._rows, tail_start=self.profiled_rows)

    def positions(self, rows: Array, tail_start: int) -> Array:
        found = self._positions[np.searchsorted(self._rows, rows)]
        return np.where(found < self.profiled_rows, found, found - self.profiled_rows + tail_start)


def stock_pages(row_bytes: int, offset: int = 0, page_size: int = PAGE_SIZE) -> PagesOf:
    """Return the function that maps rows to pages for a table that is one tensor at `offset`."""

    def pages_of(rows: Array) -> Array:
        starts = offset + rows * row_bytes
        return np.union1d(starts // page_size, (starts + row_bytes - 1) // page_size)

    return pages_of


def paged_pages(index: RowOrder, paging: Paging, resident_rows: int | None = None) -> PagesOf:
    """Return the function that maps rows to pages of the cold file.

    With `resident_rows`, it answers as if the hot file held that many rows.
    """
    start = paging.hot_rows if resident_rows is None else resident_rows

    def pages_of(rows: Array) -> Array:
        positions = index.positions(rows, paging.tail_start)
        cold = positions[(positions >= start) & (positions < paging.stored_rows)]
        return np.unique((cold - start) // paging.cold.rows_per_page)

    return pages_of


@dataclass(frozen=True)
class ReadSample:
    """A text to count reads on, held as the rows that each of its windows uses."""

    origin: str
    windows: list[Array]  # each [token, head]

    @property
    def tokens(self) -> int:
        return sum(map(len, self.windows))

    def reads_per_token(self, pages_of: PagesOf) -> float:
        return sum(len(pages_of(window.ravel())) for window in self.windows) / self.tokens

    def curve(self, index: RowOrder, paging: Paging, stock: PagesOf) -> ReadCurve:
        """Count the reads with an empty hot file, and with ones that double in size from there."""
        pages_of, per_page = paged_pages(index, paging, 0), paging.cold.rows_per_page
        pages = np.sort(np.concatenate([pages_of(window.ravel()) for window in self.windows]))
        cuts = sorted({0, *(paging.stored_rows >> i for i in range(_CURVE_POINTS))})
        cold = len(pages) - np.searchsorted(pages, [ceil_div(cut, per_page) for cut in cuts])
        reads = tuple((cold / self.tokens).astype(np.float32).tolist())
        return ReadCurve(self.reads_per_token(stock), tuple(cuts), reads, measured=True)


def sample_of(
    origin: str, parts: Iterable[Hashes], geometry: Geometry, table_bytes: int
) -> ReadSample:
    """Cut a hashed text into windows. They are shorter for a table that one would read entirely."""
    size = min(max(table_bytes // PAGE_SIZE // (8 * geometry.rows_per_token), 16), WINDOW)
    return ReadSample(origin, [rows_of(geometry, hashes) for hashes in in_batches(parts, size)])


class WindowPicker:
    """Takes up to MAX_WINDOWS evenly spaced windows out of a stream whose length is not known."""

    def __init__(self, one_in: int) -> None:
        self._stride, self._first = one_in, one_in // 2
        self.picked: list[Hashes] = []

    def others(self, parts: Iterable[Hashes]) -> Iterator[Hashes]:
        """Yield every window that is not picked, and add the rest to `picked`."""
        for number, window in enumerate(in_batches(parts, WINDOW)):
            if number % self._stride != self._first:
                yield window
                continue
            self.picked.append(window.copy())
            if (
                len(self.picked) > MAX_WINDOWS
            ):  # Give every second one back, and pick half as often.
                yield from self.picked[1::2]
                self.picked, self._stride = self.picked[::2], 2 * self._stride


def windows_of(parts: Iterable[Hashes]) -> list[Hashes]:
    """Return up to MAX_WINDOWS evenly spaced windows of a hashed text."""
    picker = WindowPicker(one_in=1)
    for _ in picker.others(parts):
        pass
    return picker.picked
