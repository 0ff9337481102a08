"""Compare the rows of two n-gram tables, which may store them in different orders.

Tables are too large for memory and slow to read at random, so both are read in file order.
"""

import secrets
from collections.abc import Callable, Iterator

import numpy as np

from ggufkit.check.rounding import ComparedPiece, RoundingTests
from ggufkit.check.stored_table import PageBatch, StoredTable
from ggufkit.container.tensors import TABLE
from ggufkit.errors import Finding
from ggufkit.job import ordered_map
from ggufkit.kernels import Array, kernel, load_u64
from ggufkit.quant import codec
from ggufkit.quant.formats import is_trellis, trellis_type
from ggufkit.units import round_up

_GROUP_BITS = 10  # Hashes are summed in groups of 1,024 consecutive row numbers.
_GROUPS_SEARCHED = 8  # Differing rows are listed individually for only this many groups.
_MIX_A, _MIX_B = np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB)  # From SplitMix64.
_INDEX_BYTES_PER_ROW = 32  # The working memory of `_fetch_rows`.


def compare_exactly(
    old: StoredTable, new: StoredTable, threads: int, advance: Callable[[int], object]
) -> Iterator[Finding]:
    """Yield a finding for each row that differs. Equal tables take only one pass over each.

    Each row is hashed together with its row number under a fresh random key, and the hashes are
    summed in groups by row number, so that storage order does not matter. A changed, missing or
    misplaced row changes its group's sum, barring a 64-bit collision. A second pass then finds the
    rows in the groups that differ."""
    key = np.uint64(secrets.randbits(64))

    def hash_batches(table: StoredTable) -> Iterator[tuple[PageBatch, Array]]:
        for batch in table.scan():
            if table.whole_blocks:
                data, per_page = batch.pages, batch.file.rows_per_page
            else:  # Rows that share blocks can only be compared decoded.
                data, per_page = table.bytes_of_rows(batch), 1
            yield batch, _hash_rows(data, per_page, table.row_bytes, batch.rows, key)
            advance(batch.pages.nbytes)

    def sum_groups(table: StoredTable) -> Array:
        sums = np.zeros((table.rows >> _GROUP_BITS) + 1, np.uint64)
        for batch, hashes in hash_batches(table):
            _add_by_group(sums, batch.rows, hashes)
        return sums

    before, after = ordered_map(sum_groups, (old, new), min(threads, 2))
    groups = np.flatnonzero(before != after)
    if not len(groups):
        return

    def find_rows(table: StoredTable) -> dict[int, tuple[int, str]]:
        """Return the hash and location of each row in the first few groups that differ."""
        found = {}
        for batch, hashes in hash_batches(table):
            for i in np.flatnonzero(np.isin(batch.rows >> _GROUP_BITS, groups[:_GROUPS_SEARCHED])):
                found[int(batch.rows[i])] = int(hashes[i]), batch.place_of(int(i))
        return found

    expected, actual = ordered_map(find_rows, (old, new), min(threads, 2))
    for row, (wanted, _) in sorted(expected.items()):
        if row not in actual:
            yield Finding("data.table", f"table row {row:,} is missing")
        elif actual[row][0] != wanted:
            yield Finding("data.table", f"table row {row:,} differs, in {actual[row][1]}")
    if len(groups) > _GROUPS_SEARCHED:
        yield Finding("data.table-extent", f"in all, {len(groups):,} runs of 1,024 rows differ")


def compare_rounded(
    old: StoredTable, new: StoredTable, memory: int, threads: int, advance: Callable[[int], object]
) -> Iterator[ComparedPiece]:
    """Run the rounding tests on a requantized table, and yield a result for each batch of pages.

    The new table is read once, in parts that fit in `memory` bytes. For each part, the old table is
    scanned again to fetch the same rows."""

    def compare(batches: list[PageBatch]) -> Iterator[ComparedPiece]:
        rows = _fetch_rows(old, np.concatenate([each.rows for each in batches]))
        by_batch = np.split(rows, np.cumsum([len(each.rows) for each in batches])[:-1])
        work = zip(by_batch, batches, strict=True)
        yield from ordered_map(lambda pair: _compare_batch(old, new, *pair), work, threads)
        advance(2 * sum(each.pages.nbytes for each in batches))

    pending, size = [], 0
    for batch in new.scan():
        pending.append(batch)
        size += batch.pages.nbytes + len(batch.rows) * (old.row_bytes + _INDEX_BYTES_PER_ROW)
        if size >= memory:
            yield from compare(pending)
            pending, size = [], 0
    if pending:
        yield from compare(pending)


def _fetch_rows(table: StoredTable, wanted: Array) -> Array:
    """Return the wanted rows as [row, byte] in the table's row type. An absent row is zeros."""
    found = np.zeros((len(wanted), table.row_bytes), np.uint8)
    order = np.argsort(wanted, kind="stable" if table.paged else "quicksort")
    order = order[np.count_nonzero(wanted < 0) :]  # Negative numbers are padding.
    ascending = wanted[order].astype(np.int64)
    if not len(ascending):
        return found
    for batch in table.scan(within=range(int(ascending[0]), int(ascending[-1]) + 1)):
        # `members` indexes the batch's wanted rows, and `at` the same rows in `ascending`.
        if table.paged:
            at = np.minimum(ascending.searchsorted(batch.rows), len(ascending) - 1)
            members = np.flatnonzero(ascending[at] == batch.rows)
            at = at[members]
        else:
            at = np.arange(*ascending.searchsorted([batch.rows[0], batch.rows[-1] + 1]))
            members = ascending[at] - batch.rows[0]
        if len(members):
            found[order[at]] = table.bytes_of_rows(batch).take(members, axis=0)
    return found


def _compare_batch(
    old: StoredTable, new: StoredTable, old_rows: Array, batch: PageBatch
) -> ComparedPiece:
    """Run the rounding tests on a batch of new pages, given the original's bytes for its rows.

    Quantization blocks can span table rows, so each whole page is one line of the tested matrix."""
    actual, qtype, per_line = new.decode(batch), batch.file.type, batch.file.rows_per_page
    expected = np.zeros((len(actual) * per_line, new.width), np.float32)
    codec.decode(old.row_type, old_rows, expected[: len(old_rows)].reshape(-1))
    if is_trellis(qtype):  # Each row is one block, and the kernels take values 32 at a time.
        qtype, per_line = trellis_type(qtype.name, round_up(new.width, 32)), 1
        actual = actual.reshape(expected.shape)
    used = per_line * new.width
    expected = expected.reshape(-1, used)
    if old.scale != new.scale:
        expected *= old.scale / new.scale
    # The rows may have come from a better source than the original, whose own error then counts.
    tests = RoundingTests(qtype, earlier=old.types)
    if padding := -used % tests.limit.block:
        expected, actual = (np.pad(x[:, :used], ((0, 0), (0, padding))) for x in (expected, actual))
    result = tests.run(expected, actual)
    line, column = divmod(result.errors.at, used + padding)
    i = min(line * per_line + column // new.width, len(batch.rows) - 1)
    return ComparedPiece(TABLE, f"the table, in {batch.extent},", batch.describe_row(i), result)


@kernel
def _mix(state: np.uint64) -> np.uint64:
    state = (state ^ (state >> np.uint64(30))) * _MIX_A
    state = (state ^ (state >> np.uint64(27))) * _MIX_B
    return state ^ (state >> np.uint64(31))


@kernel
def _hash_rows(pages: Array, per_page: int, row_bytes: int, rows: Array, key: np.uint64) -> Array:
    """Hash each row's bytes with its row number. Each 8-byte word is mixed independently under a
    key for its offset, so that the CPU can pipeline the multiplications."""
    keys = np.empty(row_bytes // 8 + 1, np.uint64)
    for word in range(len(keys)):
        keys[word] = _mix(key + np.uint64(word + 1))
    data, hashes = pages.ravel(), np.empty(len(rows), np.uint64)
    for page in range(len(pages)):
        for i in range(page * per_page, min((page + 1) * per_page, len(rows))):
            start = page * pages.shape[1] + (i - page * per_page) * row_bytes
            last = np.uint64(0)  # The bytes after the last whole word.
            for at in range(start + row_bytes // 8 * 8, start + row_bytes):
                last = (last << np.uint64(8)) | np.uint64(data[at])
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
