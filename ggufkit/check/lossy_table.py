"""Comparing a requantized table with its original, block by block as the output stores it.

The output is read once, in stretches that fit in memory. For each stretch the original is swept for
the same rows, so that neither is read at random.
"""

from collections.abc import Callable, Iterator

import numpy as np

from ggufkit.check.exact_table import Side
from ggufkit.check.soundness import Judged, Rounding
from ggufkit.check.stored_table import Batch, StoredTable
from ggufkit.container.types import F32
from ggufkit.job import ordered_map
from ggufkit.kernels import Array
from ggufkit.quant import codec
from ggufkit.quant.formats import is_trellis, trellis_type
from ggufkit.units import round_up

_BOOKKEEPING = 32  # bytes for each row held


def compare_lossily(
    original: Side,
    output: Side,
    memory: int,
    threads: int,
    advance: Callable[[int], object],
) -> Iterator[Judged]:
    """One judgement for each batch of pages."""
    (old, _), (new, opener) = original, output
    held_as = old.row_type or F32
    held: list[Batch] = []
    cost, batches = 0, new.scan(opener)
    while True:
        if batch := next(batches, None):
            held.append(batch)
            cost += batch.pages.nbytes + len(batch.rows) * (
                held_as.nbytes([old.width]) + _BOOKKEEPING
            )
        if held and (not batch or cost >= memory):
            rows = _fetch(original, np.concatenate([each.rows for each in held]))
            shares = np.split(rows, np.cumsum([len(each.rows) for each in held])[:-1])
            yield from ordered_map(
                lambda pair: _compare(old, new, *pair), zip(shares, held, strict=True), threads
            )
            advance(2 * sum(each.pages.nbytes for each in held))
            held, cost = [], 0
            del rows, shares
        if not batch:
            return


def _fetch(original: Side, wanted: Array) -> Array:
    """[row, byte], in the table's row type or else as F32. A row that is not stored is zeros."""
    table, opener = original
    found = np.zeros((len(wanted), (table.row_type or F32).nbytes([table.width])), np.uint8)
    places = np.argsort(wanted, kind="stable" if table.paged else "quicksort")
    places = places[np.count_nonzero(wanted < 0) :]
    ascending = wanted[places].astype(np.int64)
    if not len(ascending):
        return found
    for batch in table.scan(opener, within=range(int(ascending[0]), int(ascending[-1]) + 1)):
        if table.paged:
            at = np.minimum(ascending.searchsorted(batch.rows), len(ascending) - 1)
            members = np.flatnonzero(ascending[at] == batch.rows)
            at = at[members]
        else:
            at = np.arange(*ascending.searchsorted([batch.rows[0], batch.rows[-1] + 1]))
            members = ascending[at] - batch.rows[0]
        if len(members):
            found[places[at]] = table.row_bytes_of(batch).take(members, axis=0)
    return found


def _compare(old: StoredTable, new: StoredTable, rows: Array, batch: Batch) -> Judged:
    actual, kind, together = new.values_of(batch), batch.stretch.type, batch.stretch.per_page
    expected = np.zeros((len(actual) * together, new.width), np.float32)
    codec.decode(old.row_type or F32, rows, expected[: len(rows)].reshape(-1))
    if is_trellis(kind):  # each row is a block, which the tests need to be whole vectors
        kind, together = trellis_type(kind.name, round_up(new.width, 32)), 1
        actual = actual.reshape(expected.shape)
    used = together * new.width
    expected = expected.reshape(-1, used)
    if old.scale != new.scale:
        expected *= old.scale / new.scale
    # The rows may have come from a better source than the original, whose own error then counts.
    rounding = Rounding(kind, frozenset(old.types))
    if short := -used % rounding.bound.block:
        expected, actual = (
            np.pad(each[:, :used], ((0, 0), (0, short))) for each in (expected, actual)
        )
    examined = rounding.examine(expected, actual)
    page, column = divmod(examined.difference.at, used + short)
    i = min(page * together + column // new.width, len(batch.rows) - 1)
    block_place = f"table row {batch.rows[i]:,}, in {batch.place(i)},"
    return Judged(f"the table, in {batch.extent},", block_place, examined)
