"""Which pages a text reads, worked out from the row order without touching the table.

The count is of distinct pages in a window of tokens: what a cold page cache would fetch.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from ggufkit.kernels import Array
from ggufkit.table.format import Paging
from ggufkit.table.geometry import Geometry
from ggufkit.table.hashing import Hashes, in_batches, rows_of
from ggufkit.table.model import ReadCurve
from ggufkit.units import PAGE_SIZE, ceil_div

WINDOW = 4096
_CURVE_POINTS = 11
PagesOf = Callable[[Array], Array]  # row numbers to the distinct pages that must be read


class RowOrder(Protocol):
    """An index, or as much of one as a sample needs."""

    @property
    def profiled_rows(self) -> int: ...
    def positions(self, rows: Array, tail_start: int) -> Array: ...


def stock_pages(row_bytes: int, offset: int = 0, page_size: int = PAGE_SIZE) -> PagesOf:
    def pages_of(rows: Array) -> Array:
        starts = offset + rows * row_bytes
        return np.union1d(starts // page_size, (starts + row_bytes - 1) // page_size)

    return pages_of


def paged_pages(index: RowOrder, paging: Paging, resident_rows: int | None = None) -> PagesOf:
    """Pages of the cold file; or, to ask what-if, of one that began at `resident_rows`."""
    start = paging.hot_rows if resident_rows is None else resident_rows

    def pages_of(rows: Array) -> Array:
        positions = index.positions(rows, paging.tail_start)
        cold = positions[(positions >= start) & (positions < paging.stored_rows)]
        return np.unique((cold - start) // paging.sections[1].rows_per_page)

    return pages_of


@dataclass(frozen=True)
class ReadSample:
    """Text to measure on, as the rows that each of its windows uses."""

    origin: str
    windows: list[Array]  # each [token, head]

    @property
    def tokens(self) -> int:
        return sum(map(len, self.windows))

    def reads_per_token(self, pages_of: PagesOf) -> float:
        return sum(len(pages_of(window.ravel())) for window in self.windows) / self.tokens

    def curve(self, index: RowOrder, paging: Paging, stock: PagesOf) -> ReadCurve:
        """For hot files from nothing to everything, each twice as large as the one before."""
        positions = [np.unique(index.positions(w.ravel(), paging.tail_start)) for w in self.windows]
        per_page = paging.sections[1].rows_per_page
        pages = np.sort(
            np.concatenate([np.unique(p[p < paging.stored_rows] // per_page) for p in positions])
        )
        cuts = sorted({0, *(paging.stored_rows >> i for i in range(_CURVE_POINTS))})
        cold = len(pages) - np.searchsorted(pages, [ceil_div(cut, per_page) for cut in cuts])
        reads = tuple((cold / self.tokens).astype(np.float32).tolist())
        return ReadCurve(self.reads_per_token(stock), tuple(cuts), reads, measured=True)


def sample_of(
    origin: str, parts: Iterable[Hashes], geometry: Geometry, table_bytes: int
) -> ReadSample:
    """Windows are shortened for a toy table, all of whose pages a full window would touch."""
    size = min(max(table_bytes // PAGE_SIZE // (8 * geometry.rows_per_token), 16), WINDOW)
    return ReadSample(origin, [rows_of(geometry, hashes) for hashes in in_batches(parts, size)])


Order = RowOrder  # MOVED
