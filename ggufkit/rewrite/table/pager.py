"""Writing a table's rows to pages, in bounded memory and without reading at random.

A new order takes two passes. The first reads the source in row order, appends unprofiled rows to
the tail, and deals profiled rows out to their regions. The second sorts each region by slot.
"""

import base64
import functools
from dataclasses import dataclass

import numpy as np

from ggufkit.job import Job, ordered_map, prefetched
from ggufkit.kernels import Array, copy_row, kernel
from ggufkit.ngram.format import PARTS
from ggufkit.ngram.table import PagedTable
from ggufkit.rewrite.output.plan import PlannedFile, Run
from ggufkit.rewrite.table.files import TableOutput
from ggufkit.rewrite.table.repager import Repager
from ggufkit.rewrite.table.staging import (
    Region,
    StagingArea,
    clustered_bytes,
    overflow_of,
    regions_of,
)
from ggufkit.units import MIB

_MAX_CHUNK, _MAX_REGION = 30 * MIB, 256 * MIB


@dataclass(frozen=True)
class Pager:
    """Puts the source's rows in a new order."""

    output: TableOutput
    job: Job

    @functools.cached_property
    def _memory(self) -> int:
        source = self.output.source
        held = self.output.index.nbytes
        held += source.paging.index_bytes if isinstance(source, PagedTable) else 0
        return self.job.spare_memory(held, "the table's index")

    @property
    def _row_cost(self) -> int:
        """The larger of a row's sizes before and after."""
        paging = self.output.paging
        return max(
            self.output.source.row_bytes,
            *(paging.page_size // s.rows_per_page for s in paging.sections),
        )

    @functools.cached_property
    def _regions(self) -> list[Region]:
        size = min(self._memory // 10, _MAX_REGION)
        return regions_of(self.output.paging, self.output.source.row_bytes, size)

    @property
    def files(self) -> tuple[PlannedFile, ...]:
        return self.output.planned(overflow_of(self.output.paging, self._regions))

    @property
    def signature(self) -> str:
        return self.output.signature

    @property
    def work(self) -> int:
        source = self.output.source
        return (
            source.rows + self.output.paging.profiled_rows
        ) * source.row_bytes + self.output.size

    def write(self, run: Run) -> None:
        out, files = self.output, self.output.open(run)
        extents = [
            (
                files[section.part],
                out.offsets(section.part)[-2],
                clustered_bytes(out.paging, section),
            )
            for section in out.paging.sections
        ]
        staging = StagingArea(
            [*extents, (files["cold"], self.files[1].size, self.files[1].scratch)]
        )
        self._deal(run, staging)
        self._sort(run, staging)
        out.seal(run)

    def _deal(self, run: Run, staging: StagingArea) -> None:
        source, index, regions = self.output.source, self.output.index, self._regions
        notes = run.notes("pager")
        start = notes.setdefault("rows read", 0)
        cursors = notes.setdefault("cursors", [region.staged_at for region in regions])
        tail = _Appender(self.output, run, self.output.paging.tail_start)
        stops = np.array([region.stop for region in regions], np.int64)
        step = max(min(self._memory // 16, _MAX_CHUNK) // (self._row_cost + 8), 1)

        def split(work: tuple[int, Array]) -> tuple[Array, Array]:
            first, rows = work
            if not regions:
                return rows, stops
            slots = index.slots[index.profiled_before(first) :]
            return _by_region(rows, index.profiled(first, first + len(rows)), slots, stops)

        run.advance(start * source.row_bytes)
        chunks = source.scan(run.source, start, step, self._memory // 2)
        numbered = zip(range(start, source.rows, step), chunks, strict=True)
        for rows, ends in prefetched(map(split, numbered)):
            *staged, unprofiled = np.split(rows, ends)
            for i, part in enumerate(staged):
                staging.write(part, cursors[i])
                cursors[i] += part.nbytes
            tail.append(unprofiled)
            notes["rows read"] += len(rows)
            run.advance(rows.nbytes)
            if run.checkpoint_due():
                run.checkpoint()

    def _sort(self, run: Run, staging: StagingArea) -> None:
        notes, row_bytes = run.notes("pager"), self.output.source.row_bytes
        done = notes.setdefault("regions sorted", 0)

        def in_slot_order(region: Region) -> tuple[Region, Array]:
            staged = np.empty((region.staged_size // row_bytes, row_bytes), np.uint8)
            staging.read_into(staged, region.staged_at)
            rows = np.zeros((region.stop - region.start, row_bytes), np.uint8)
            _by_slot(rows, staged, self.output.index.slots, region.start)
            return region, rows

        run.advance(sum(region.staged_size for region in self._regions[:done]))
        for region, rows in ordered_map(in_slot_order, self._regions[done:], 1):
            # These pages overwrite rows that the last checkpoint may still count on.
            if run.checkpoint_due() or (run.transaction and run.transaction.resumable):
                run.checkpoint()
            self.output.write_rows(run, region.section, region.start, rows)
            notes["regions sorted"] += 1
            run.advance(region.staged_size)


def pager_for(output: TableOutput, job: Job) -> Pager | Repager:
    source = output.source
    if output.keeps_order and isinstance(source, PagedTable):
        return Repager(output, source, job)
    return Pager(output, job)


class _Appender:
    """Takes rows for consecutive positions, and writes each page once it is full."""

    def __init__(self, output: TableOutput, run: Run, start: int) -> None:
        self._output, self._run = output, run
        self._notes = run.notes("tail")
        self._notes.setdefault("position", start)

    def append(self, rows: Array) -> None:
        paging, notes = self._output.paging, self._notes
        held = np.frombuffer(base64.b64decode(notes.get("rows", "")), np.uint8)
        held = held.reshape(-1, rows.shape[1])
        while (position := notes["position"]) < paging.stored_rows:
            section = paging.sections[PARTS.index("hot" if position < paging.hot_rows else "cold")]
            count = min(len(held) + len(rows), section.stop - position)
            if len(held):  # one page by itself, so that the others need no copying
                count = min(count, section.rows_per_page)
            if position + count < section.stop:
                count -= count % section.rows_per_page
            if not count:
                notes["rows"] = base64.b64encode(held.tobytes() + rows.tobytes()).decode()
                return
            ready, rows = np.split(rows, [count - len(held)])
            ready, held = np.concatenate([held, ready]) if len(held) else ready, held[:0]
            self._output.write_rows(self._run, section, position, ready)
            notes["position"], notes["rows"] = position + count, ""


@kernel
def _by_region(rows: Array, profiled: Array, slots: Array, stops: Array) -> tuple[Array, Array]:
    """A stable sort of rows by region, the unprofiled ones last; and where each region ends."""
    region = np.full(len(rows), len(stops), np.int32)
    for rank, row in enumerate(np.flatnonzero(profiled)):
        low, size = 0, len(stops)
        while size > 1:  # a binary search without branches to mispredict
            low += (size // 2) * (stops[low + size // 2 - 1] <= slots[rank])
            size -= size // 2
        region[row] = low
    counts = np.zeros(len(stops) + 1, np.int64)
    for each in region:
        counts[each] += 1
    cursors = np.cumsum(counts) - counts
    result = np.empty_like(rows)
    for i in range(len(rows)):
        copy_row(result, cursors[region[i]], rows, i)
        cursors[region[i]] += 1
    return result, cursors[:-1]


@kernel
def _by_slot(rows: Array, staged: Array, slots: Array, start: int) -> None:
    """Rows were staged in row order, which is also the order of `slots`."""
    targets, count = np.empty(len(staged) + 1, np.uint32), 0
    for slot in slots:
        targets[count] = slot - start
        count += int(np.uint64(slot - start) < np.uint64(len(staged)))
    for i in range(len(staged)):
        copy_row(rows, targets[i], staged, i)
