"""Writing a table's rows to pages, in bounded memory and without reading at random.

A new order takes two passes. The first reads the source in row order, appends unprofiled rows to
the tail, and deals profiled rows out to their regions. The second sorts each region by slot.
"""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ggufkit.container.files import Buffer, File, as_bytes
from ggufkit.job import Job, ordered_map, prefetched
from ggufkit.kernels import Array, copy_row, kernel
from ggufkit.store.tasks import PagerState, PlannedFile, Run
from ggufkit.table.format import PARTS, Paging, TablePart
from ggufkit.table.reader import PagedTable
from ggufkit.table.writer import Repager, TableOutput
from ggufkit.units import MIB, ceil_div

# Where profiled rows wait between being read in row order and being written in slot order.
#
# The clustered pages are cut into regions that fit in memory. A region's rows are staged inside
# the output files themselves, just past the place of its own finished pages:
#
#     finished   |  region 0  |  region 1  |  region 2  |
#     staged                  |  region 0  |  region 1  |  region 2  |
#
# So finishing a region overwrites only rows that are no longer needed, and can be repeated after a
# crash. What does not fit in the clustered pages lies past the end of the cold file for a while.


@dataclass(frozen=True)
class Region:
    section: TablePart
    start: int  # positions
    stop: int
    staged_at: int  # in the staging area
    staged_size: int


def clustered_bytes(paging: Paging, section: TablePart) -> int:
    rows = max(min(section.stop, paging.tail_start) - section.start, 0)
    return ceil_div(rows, section.rows_per_page) * paging.page_size


def regions_of(paging: Paging, row_bytes: int, memory: int) -> list[Region]:
    """`row_bytes` is the size of a row as it is staged."""
    regions = []
    finished = staged = 0
    for section in paging.sections:
        page_cost = max(section.rows_per_page * row_bytes, paging.page_size)
        step = max(memory // page_cost, 1) * section.rows_per_page
        last = min(section.stop, paging.tail_start)
        for start in range(section.start, last, step):
            stop = min(start + step, last)
            finished += ceil_div(stop - start, section.rows_per_page) * paging.page_size
            size = max(min(stop, paging.profiled_rows) - start, 0) * row_bytes
            regions.append(Region(section, start, stop, max(staged, finished), size))
            staged = max(staged, finished) + size
    return regions


def overflow_of(paging: Paging, regions: Sequence[Region]) -> int:
    end = regions[-1].staged_at + regions[-1].staged_size if regions else 0
    return end - sum(clustered_bytes(paging, section) for section in paging.sections)


@dataclass(frozen=True)
class StagingArea:
    """Stretches of files, as one run of bytes."""

    extents: Sequence[tuple[File, int, int]]  # a file, an offset and a size

    def write(self, data: Buffer, at: int) -> None:
        for file, part, offset in self._parts(data, at):
            file.write(part, offset)

    def read_into(self, buffer: Buffer, at: int) -> None:
        for file, part, offset in self._parts(buffer, at):
            file.read_into(part, offset)

    def _parts(self, data: Buffer, at: int) -> Iterator[tuple[File, memoryview, int]]:
        view = as_bytes(data)
        for file, offset, size in self.extents:
            if view and at < size:
                yield file, view[: size - at], offset + at
                view = view[size - at :]
            at = max(at - size, 0)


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
        cursors = [region.staged_at for region in self._regions]
        state = run.state.pager = run.state.pager or PagerState(cursors, out.paging.tail_start)
        self._deal(run, state, staging)
        self._sort(run, state, staging)
        out.seal(run)

    def _deal(self, run: Run, state: PagerState, staging: StagingArea) -> None:
        source, index, regions = self.output.source, self.output.index, self._regions
        start = state.rows_read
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
                staging.write(part, state.cursors[i])
                state.cursors[i] += part.nbytes
            self._append_to_tail(run, state, unprofiled)
            state.rows_read += len(rows)
            run.advance(rows.nbytes)
            if run.checkpoint_due():
                run.checkpoint()

    def _append_to_tail(self, run: Run, state: PagerState, rows: Array) -> None:
        """Takes rows for consecutive positions, and writes each page once it is full."""
        paging = self.output.paging
        held = np.frombuffer(state.tail_rows, np.uint8).reshape(-1, rows.shape[1])
        while (position := state.tail_position) < paging.stored_rows:
            section = paging.sections[PARTS.index("hot" if position < paging.hot_rows else "cold")]
            count = min(len(held) + len(rows), section.stop - position)
            if len(held):  # one page by itself, so that the others need no copying
                count = min(count, section.rows_per_page)
            if position + count < section.stop:
                count -= count % section.rows_per_page
            if not count:
                state.tail_rows = held.tobytes() + rows.tobytes()
                return
            ready, rows = np.split(rows, [count - len(held)])
            ready, held = np.concatenate([held, ready]) if len(held) else ready, held[:0]
            self.output.write_rows(run, section, position, ready)
            state.tail_position, state.tail_rows = position + count, b""

    def _sort(self, run: Run, state: PagerState, staging: StagingArea) -> None:
        done, row_bytes = state.regions_sorted, self.output.source.row_bytes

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
            state.regions_sorted += 1
            run.advance(region.staged_size)


def pager_for(output: TableOutput, job: Job) -> Pager | Repager:
    source = output.source
    if output.keeps_order and isinstance(source, PagedTable):
        return Repager(output, source, job)
    return Pager(output, job)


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
