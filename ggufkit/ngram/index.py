"""The row order: which rows are profiled, and the slot of each.

marks  one bit for each row, set if it is profiled
ranks  for each 256 rows, the number of profiled rows before them
slots  for each profiled row, in row order, its position in the paged table
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from blake3 import blake3
from numpy.typing import NDArray

from ggufkit.job import Job, progress
from ggufkit.kernels import Array, kernel, popcount
from ggufkit.ngram.format import RANK_STRIDE, index_bytes
from ggufkit.ngram.geometry import Geometry
from ggufkit.ngram.profile import Profile
from ggufkit.units import ceil_div

MAX_PROFILED_ROWS = 1 << 27  # by default: the index then takes half of the default hot budget
_WORDS = RANK_STRIDE // 64
_STEP = 1 << 22
_GAP = 6  # a gap takes at most one part in this many of a page
_NO_ROW = 0xFFFFFFFF


@dataclass(frozen=True, eq=False)
class Index:
    marks: NDArray[np.uint64]
    ranks: NDArray[np.uint32]
    slots: NDArray[np.uint32]

    @property
    def arrays(self) -> tuple[Array, ...]:
        return self.marks, self.ranks, self.slots

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.arrays)

    def positions(self, rows: NDArray[np.int64], tail_start: int) -> NDArray[np.int64]:
        """Where each row is stored. Unprofiled rows follow `tail_start`, in row order."""
        found = _positions(self.marks, self.ranks, self.slots, rows.ravel(), tail_start)
        return found.reshape(rows.shape)

    def profiled_before(self, row: int) -> int:
        if row >= len(self.ranks) * RANK_STRIDE:
            return len(self.slots)
        return _rank(self.marks, self.ranks, row)

    def profiled(self, start: int, stop: int) -> NDArray[np.bool_]:
        bits = self.marks.view(np.uint8)[start // 8 : ceil_div(stop, 8)]
        return np.unpackbits(bits, bitorder="little")[start % 8 :][: stop - start].view(bool)

    def digest(self) -> str:
        hasher = blake3()
        for array in self.arrays:
            hasher.update(array.view(np.uint8).data)
        return hasher.hexdigest()

    def checksum(self) -> int:
        """The sum of word[i] * (2i + 1), mod 2^64, over the 32-bit words of the three arrays.

        Unlike a digest, it takes a runtime three lines and no noticeable time.
        """
        total = start = 0
        for words in self._words():
            odd = np.arange(2 * start + 1, 2 * (start + len(words)), 2, dtype=np.uint64)
            total += int(odd @ words)
            start += len(words)
        return total % (1 << 64)

    def in_range(self) -> bool:
        """Whether following the index can never leave its arrays or the clustered pages."""
        ranks, profiled = _rank_directory(self.marks)
        return (
            profiled == len(self.slots)
            and np.array_equal(ranks, self.ranks)
            and (not profiled or self.slots.max() < profiled)
        )

    def _words(self) -> Iterator[Array]:
        for array in self.arrays:
            words = array.view(np.uint32)
            yield from (words[start : start + _STEP] for start in range(0, len(words), _STEP))


def source_order(rows: int) -> Index:
    """The index of a table that is paged but not clustered."""
    marks = np.zeros(ceil_div(rows, RANK_STRIDE) * _WORDS, np.uint64)
    return Index(marks, _rank_directory(marks)[0], np.empty(0, np.uint32))


def build_index(
    geometry: Geometry,
    rows: int,
    profile: Profile,
    *,
    rows_per_page: int,
    resident_rows: int,
    limit: int = MAX_PROFILED_ROWS,
    job: Job,
) -> Index:
    """Go down the profile, and give each n-gram's still unplaced rows the next slots.

    An n-gram that straddles two pages costs two reads. So past the first `resident_rows`, one that
    recurs starts a new page instead, and rows that the profile never uses fill the gap.
    """
    most = min(limit, geometry.rows_in_use, profile.ngrams * geometry.heads * _GAP // (_GAP - 1))
    job.spare_memory(index_bytes(rows, most) + 4 * most, f"an index of {most:,} profiled rows")
    marks = source_order(rows).marks
    order, placed = np.empty(most, np.uint32), 0
    sizes, offsets = (
        np.array(numbers, np.uint64).reshape(geometry.bands, geometry.heads)
        for numbers in (geometry.head_sizes, geometry.head_offsets)
    )
    with progress("ordering rows", profile.ngrams, " n-grams") as advance:
        for entries in profile.entries():
            placed = _place(
                entries, sizes, offsets, marks, order, placed, rows_per_page, resident_rows
            )
            advance(len(entries))
    _fill_gaps(marks, order[:placed], rows)
    ranks, _ = _rank_directory(marks)
    return Index(marks, ranks, _slots(marks, ranks, order[:placed]))


def _rank_directory(marks: Array) -> tuple[NDArray[np.uint32], int]:
    counts = np.bitwise_count(marks).reshape(-1, _WORDS).sum(axis=1, dtype=np.uint32)
    return np.cumsum(counts, dtype=np.uint32) - counts, int(counts.sum())


@kernel
def _bit(row: int) -> np.uint64:
    return np.uint64(1) << np.uint64(row & 63)


@kernel
def _rank(marks: Array, ranks: Array, row: int) -> int:
    """The number of profiled rows before `row`."""
    rank = ranks[row // RANK_STRIDE] + popcount(marks[row >> 6] & (_bit(row) - np.uint64(1)))
    for word in range(row // RANK_STRIDE * _WORDS, row >> 6):
        rank += popcount(marks[word])
    return int(rank)


@kernel
def _place(
    entries: Array,
    sizes: Array,
    offsets: Array,
    marks: Array,
    order: Array,
    placed: int,
    rows_per_page: int,
    resident_rows: int,
) -> int:
    for entry in entries:
        band, start = entry["band"], placed
        for head in range(sizes.shape[1]):
            if placed == len(order):
                return placed
            row = int(np.int64(entry["hash"] % sizes[band, head] + offsets[band, head]))
            order[placed] = row  # kept only if the row is new: a branch here would stall on memory
            placed += 1 - popcount(marks[row >> 6] & _bit(row))
            marks[row >> 6] |= _bit(row)
        if entry["windows"] > 1 and start >= resident_rows:
            gap = -start % rows_per_page
            if 0 < gap < placed - start and gap <= min(rows_per_page // _GAP, len(order) - placed):
                for slot in range(placed - 1, start - 1, -1):
                    order[slot + gap] = order[slot]
                order[start : start + gap] = _NO_ROW
                placed += gap
    return placed


@kernel
def _fill_gaps(marks: Array, order: Array, rows: int) -> None:
    """There are enough unmarked rows, because `order` is no longer than the table."""
    row = rows - 1
    for slot in range(len(order)):
        if order[slot] == _NO_ROW:
            while marks[row >> 6] & _bit(row):
                row -= 1
            order[slot] = row
            marks[row >> 6] |= _bit(row)


@kernel
def _slots(marks: Array, ranks: Array, order: Array) -> Array:
    slots = np.empty(len(order), np.uint32)
    found = np.empty(4096, np.int64)  # ranks, then stores, so that cache misses overlap
    for start in range(0, len(order), len(found)):
        count = min(len(found), len(order) - start)
        for i in range(count):
            found[i] = _rank(marks, ranks, int(np.int64(order[start + i])))
        for i in range(count):
            slots[found[i]] = start + i
    return slots


@kernel
def _positions(marks: Array, ranks: Array, slots: Array, rows: Array, tail_start: int) -> Array:
    positions = np.empty(len(rows), np.int64)
    for i, row in enumerate(rows):
        rank = _rank(marks, ranks, row)
        positions[i] = slots[rank] if marks[row >> 6] & _bit(row) else tail_start + row - rank
    return positions
