"""The index of a paged table, which maps each row number to the position where it is stored.

Profiled rows, those that a usage profile ranked, can be anywhere. Three arrays locate them:

    marks  a bitmap with one bit for each row, set if the row is profiled
    ranks  for each 256 rows, the number of profiled rows before them
    slots  for each profiled row, in row order, its position

Unprofiled rows need no entry, because they follow in their original order.
"""

import bisect
from dataclasses import dataclass

import numpy as np
from blake3 import blake3
from numpy.typing import NDArray

from ggufkit.container.files import mapped_bytes
from ggufkit.container.header import Header
from ggufkit.kernels import Array, kernel, popcount
from ggufkit.table.format import PREFIX, RANK_STRIDE, damage_error
from ggufkit.units import ceil_div

_WORDS_PER_RANK = RANK_STRIDE // 64
_WORDS_AT_ONCE = 1 << 22


@dataclass(frozen=True, eq=False)
class Index:
    marks: NDArray[np.uint64]
    ranks: NDArray[np.uint32]
    slots: NDArray[np.uint32]

    @property
    def arrays(self) -> tuple[Array, ...]:
        return self.marks, self.ranks, self.slots

    @property
    def profiled_rows(self) -> int:
        return len(self.slots)

    def positions(self, rows: NDArray[np.int64], tail_start: int) -> NDArray[np.int64]:
        """Return where each row is stored, given the position of the first unprofiled row."""
        found = _positions(self.marks, self.ranks, self.slots, rows.ravel(), tail_start)
        return found.reshape(rows.shape)

    def row_at(self, position: int, tail_start: int) -> int:
        """Find the row that is stored at a position. It is slow, and meant for error messages."""
        profiled = position < tail_start
        nth = int(np.argmax(self.slots == position)) if profiled else position - tail_start

        def count_through(row: int) -> int:  # the rows in [0, row] of the same class as the target
            before = self.profiled_before(row + 1)
            return before if profiled else row + 1 - before

        return bisect.bisect_right(range(len(self.ranks) * RANK_STRIDE), nth, key=count_through)

    def profiled_before(self, row: int) -> int:
        """Count the profiled rows whose number is below `row`."""
        if row >= len(self.ranks) * RANK_STRIDE:
            return len(self.slots)
        return _rank(self.marks, self.ranks, row)

    def profiled_mask(self, start: int, stop: int) -> NDArray[np.bool_]:
        """Return one boolean for each row in [start, stop), which is true if it is profiled."""
        bits = self.marks.view(np.uint8)[start // 8 : ceil_div(stop, 8)]
        return np.unpackbits(bits, bitorder="little")[start % 8 :][: stop - start].view(bool)

    def digest(self) -> str:
        hasher = blake3()
        for array in self.arrays:
            hasher.update(array.view(np.uint8).data)
        return hasher.hexdigest()

    def checksum(self) -> int:
        """Sum word[i] * (2i + 1), modulo 2^64, over the 32-bit words of the three arrays.

        Unlike a BLAKE3 digest, this takes a C runtime three lines and no noticeable time to verify.
        """
        total = done = 0
        for array in self.arrays:
            for start in range(0, array.nbytes // 4, _WORDS_AT_ONCE):
                words = array.view(np.uint32)[start : start + _WORDS_AT_ONCE]
                odd = np.arange(2 * done + 1, 2 * (done + len(words)), 2, dtype=np.uint64)
                total += int(odd @ words)
                done += len(words)
        return total % (1 << 64)

    def in_range(self) -> bool:
        """Tell whether the arrays are consistent, so that no lookup can go out of bounds."""
        ranks, profiled = _ranks_and_total(self.marks)
        return (
            profiled == len(self.slots)
            and np.array_equal(ranks, self.ranks)
            and (not profiled or self.slots.max() < profiled)
        )


def unclustered_index(rows: int) -> Index:
    """Return the index of a table whose rows are paged in their original order."""
    marks = np.zeros(ceil_div(rows, RANK_STRIDE) * _WORDS_PER_RANK, np.uint64)
    return Index(marks, _ranks_and_total(marks)[0], np.empty(0, np.uint32))


def index_of_order(marks: Array, order: Array) -> Index:
    """Build the index that stores row `order[i]` at position i. `marks` has those rows set."""
    ranks, _ = _ranks_and_total(marks)
    return Index(marks, ranks, _slots(marks, ranks, order))


def read_index(header: Header) -> Index:
    """Mmap and verify the index, which is the first three tensors of a hot or an undo file."""
    data = mapped_bytes(header.path)
    arrays: list[Array] = [
        data[tensor.offset : tensor.end].view(dtype)
        for tensor, dtype in zip(header.tensors, ("<u8", "<u4", "<u4"), strict=False)
    ]
    index = Index(*arrays)
    if index.checksum() != header.keys.integer(f"{PREFIX}.index_checksum") or not index.in_range():
        raise damage_error("paged.index", header.path, "its index fails its checksum")
    return index


def _ranks_and_total(marks: Array) -> tuple[NDArray[np.uint32], int]:
    """Compute the `ranks` array for a bitmap of marks, and the number of bits set."""
    counts = np.bitwise_count(marks).reshape(-1, _WORDS_PER_RANK).sum(axis=1, dtype=np.uint32)
    return np.cumsum(counts, dtype=np.uint32) - counts, int(counts.sum())


@kernel
def bit_of(row: int) -> np.uint64:
    """Return the mask of a row's bit in the word `marks[row >> 6]`."""
    return np.uint64(1) << np.uint64(row & 63)


@kernel
def _rank(marks: Array, ranks: Array, row: int) -> int:
    """Count the profiled rows before `row`."""
    rank = ranks[row // RANK_STRIDE] + popcount(marks[row >> 6] & (bit_of(row) - np.uint64(1)))
    for word in range(row // RANK_STRIDE * _WORDS_PER_RANK, row >> 6):
        rank += popcount(marks[word])
    return int(rank)


@kernel
def _slots(marks: Array, ranks: Array, order: Array) -> Array:
    slots = np.empty(len(order), np.uint32)
    found = np.empty(4096, np.int64)  # Two loops over a batch let the CPU overlap cache misses.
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
