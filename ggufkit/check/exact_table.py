"""Proving that two tables hold the same rows, whatever their order, in one pass over each.

Each row is hashed together with its number under a fresh random key, and the hashes of every
1,024 consecutive row numbers are summed. Sums do not depend on order. A changed, missing or
misplaced row changes its sum, unless 64-bit values collide.
"""

import secrets
from collections.abc import Callable, Iterator

import numpy as np

from ggufkit.check.stored_table import Batch, StoredTable
from ggufkit.container.files import Opener
from ggufkit.container.types import F32
from ggufkit.errors import Finding
from ggufkit.job import ordered_map
from ggufkit.kernels import Array, kernel, load_u64

_GROUP_BITS = 10
_EXPLAINED = 8  # groups in which the rows that differ are looked up
_MIX_A, _MIX_B = np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB)  # from SplitMix64
Side = tuple[StoredTable, Opener]


def compare_exactly(
    original: Side, output: Side, threads: int, advance: Callable[[int], object]
) -> Iterator[Finding]:
    key = np.uint64(secrets.randbits(64))

    def hashed(side: Side) -> Iterator[tuple[Batch, Array]]:
        table, opener = side
        for batch in table.scan(opener):
            if table.row_type:
                data, per_page = batch.pages, batch.stretch.per_page
            else:  # rows that share blocks can only be compared decoded
                data, per_page = table.row_bytes_of(batch), 1
            row_bytes = (table.row_type or F32).nbytes([table.width])
            yield batch, _hash_rows(data, per_page, row_bytes, batch.rows, key)
            advance(batch.pages.nbytes)

    def sums_of(side: Side) -> Array:
        sums = np.zeros((side[0].rows >> _GROUP_BITS) + 1, np.uint64)
        for batch, hashes in hashed(side):
            _add_by_group(sums, batch.rows, hashes)
        return sums

    before, after = ordered_map(sums_of, (original, output), min(threads, 2))
    if not len(groups := np.flatnonzero(before != after)):
        return

    def suspects(side: Side) -> dict[int, tuple[int, str]]:
        """A second pass, to name rows: each one's hash and place."""
        found = {}
        for batch, hashes in hashed(side):
            for i in np.flatnonzero(np.isin(batch.rows >> _GROUP_BITS, groups[:_EXPLAINED])):
                found[int(batch.rows[i])] = int(hashes[i]), batch.place(int(i))
        return found

    expected, actual = ordered_map(suspects, (original, output), min(threads, 2))
    for row, (wanted, _) in sorted(expected.items()):
        if row not in actual:
            yield Finding("data.table", f"table row {row:,} is missing")
        elif actual[row][0] != wanted:
            yield Finding("data.table", f"table row {row:,} differs, in {actual[row][1]}")
    if len(groups) > _EXPLAINED:
        yield Finding("data.table-extent", f"in all, {len(groups):,} runs of 1,024 rows differ")


@kernel
def _mix(state: np.uint64) -> np.uint64:
    state = (state ^ (state >> np.uint64(30))) * _MIX_A
    state = (state ^ (state >> np.uint64(27))) * _MIX_B
    return state ^ (state >> np.uint64(31))


@kernel
def _hash_rows(pages: Array, per_page: int, row_bytes: int, rows: Array, key: np.uint64) -> Array:
    """Words are mixed apart from each other, each under a key of its own, so that they overlap
    in the processor."""
    keys = np.empty(row_bytes // 8 + 1, np.uint64)
    for word in range(len(keys)):
        keys[word] = _mix(key + np.uint64(word + 1))
    data, hashes = pages.ravel(), np.empty(len(rows), np.uint64)
    for page in range(len(pages)):
        for i in range(page * per_page, min((page + 1) * per_page, len(rows))):
            start = page * pages.shape[1] + (i - page * per_page) * row_bytes
            last = np.uint64(0)
            for at in range(start + row_bytes // 8 * 8, start + row_bytes):
                last = last << np.uint64(8) | np.uint64(data[at])
            total = _mix(last ^ keys[-1])
            for word in range(row_bytes // 8):
                total += _mix(load_u64(data, start + 8 * word) ^ keys[word])
            hashes[i] = _mix(total ^ _mix(np.uint64(rows[i]) ^ key))
    return hashes


@kernel
def _add_by_group(sums: Array, rows: Array, hashes: Array) -> None:
    for i in range(len(rows)):
        if rows[i] >= 0:
            sums[rows[i] >> _GROUP_BITS] += hashes[i]
