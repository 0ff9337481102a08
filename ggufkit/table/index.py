"""The index: which rows are profiled, and the slot of each.

marks  one bit for each row, set if it is profiled
ranks  for each 256 rows, the number of profiled rows before them
slots  for each profiled row, in row order, its position in the paged table
"""

import bisect
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from blake3 import blake3
from numpy.typing import NDArray

from ggufkit.kernels import Array, kernel, popcount
from ggufkit.table.format import RANK_STRIDE
from ggufkit.units import ceil_div

_WORDS = RANK_STRIDE // 64
_STEP = 1 << 22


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

    @property
    def profiled_rows(self) -> int:
        return len(self.slots)

    def positions(self, rows: NDArray[np.int64], tail_start: int) -> NDArray[np.int64]:
        """Where each row is stored. Unprofiled rows follow `tail_start`, in row order."""
        found = _positions(self.marks, self.ranks, self.slots, rows.ravel(), tail_start)
        return found.reshape(rows.shape)

    def row_at(self, position: int, tail_start: int) -> int:
        """The inverse of `positions`, by bisection; for messages."""
        profiled = position < tail_start
        nth = int(np.argmax(self.slots == position)) if profiled else position - tail_start

        def alike_up_to(row: int) -> int:
            before = self.profiled_before(row + 1)
            return before if profiled else row + 1 - before

        return bisect.bisect_right(range(len(self.ranks) * RANK_STRIDE), nth, key=alike_up_to)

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


def index_of_order(marks: Array, order: Array) -> Index:
    """`order` lists the marked rows by slot."""
    ranks, _ = _rank_directory(marks)
    return Index(marks, ranks, _slots(marks, ranks, order))


def _rank_directory(marks: Array) -> tuple[NDArray[np.uint32], int]:
    counts = np.bitwise_count(marks).reshape(-1, _WORDS).sum(axis=1, dtype=np.uint32)
    return np.cumsum(counts, dtype=np.uint32) - counts, int(counts.sum())


@kernel
def bit_of(row: int) -> np.uint64:
    return np.uint64(1) << np.uint64(row & 63)


@kernel
def _rank(marks: Array, ranks: Array, row: int) -> int:
    """The number of profiled rows before `row`."""
    rank = ranks[row // RANK_STRIDE] + popcount(marks[row >> 6] & (bit_of(row) - np.uint64(1)))
    for word in range(row // RANK_STRIDE * _WORDS, row >> 6):
        rank += popcount(marks[word])
    return int(rank)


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
        positions[i] = slots[rank] if marks[row >> 6] & bit_of(row) else tail_start + row - rank
    return positions
