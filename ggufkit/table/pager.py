"""Writing a table's pages in bounded memory, resumably, and without random reads.

A table that keeps its row order is rewritten sequentially. A new order needs an external sort, for
which the positions of the profiled rows are divided into *regions* that fit in memory. The first
pass reads the source in row order. It writes unprofiled rows to their final place, the tail, and
*stages* each profiled row: appends it to its region's temporary space on disk. The second pass
loads one region at a time, sorts it, and writes its pages.

To save disk, that *staging area* is inside the output files. Each region is staged just after the
place where its finished pages will go:

    finished   |  region 0  |  region 1  |  region 2  |
    staged                  |  region 0  |  region 1  |  region 2  |

So finishing a region overwrites only rows that are no longer needed, and can be repeated after a
crash. Staged rows that would run into the tail go temporarily past the end of the cold file.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from ggufkit.container.files import Buffer, File, as_bytes
from ggufkit.job import Job, ordered_map, prefetched
from ggufkit.kernels import Array, copy_row, kernel
from ggufkit.store.tasks import PagerState, Task, WriteContext
from ggufkit.table.format import Paging, TablePart
from ggufkit.table.reader import PagedTable
from ggufkit.table.writer import TableOutput
from ggufkit.units import MIB, ceil_div

MAX_CHUNK = 30 * MIB  # of source rows that are read at a time
MAX_REGION = 256 * MIB
# The staging area, as extents (file, offset, size in bytes) that are addressed as if contiguous.
_Extents = list[tuple[File, int, int]]


def pager_for(output: TableOutput, job: Job) -> Task:
    if output.keeps_order and isinstance(output.source, PagedTable):
        return SameOrderPager(output, output.source, job)
    return NewOrderPager(output, job)


class SameOrderPager:
    """Rewrites a paged table in the same row order, e.g. with a new hot file size or new types."""

    def __init__(self, output: TableOutput, source: PagedTable, job: Job) -> None:
        self._output, self._source, self._job = output, source, job
        self.files, self.work = output.files, 2 * output.size

    @property
    def signature(self) -> str:
        return self._output.signature

    def write(self, run: WriteContext) -> None:
        output, reached = self._output, run.state.repaged
        for part in output.paging.parts:
            for start, stop in self._chunks(part, reached.get(part.name, part.start)):
                count = ceil_div(stop - start, part.rows_per_page)
                if old := self._part_with_same_pages(part, start, stop):
                    first = (start - old.start) // old.rows_per_page
                    pages = self._source.read_pages(run.source, old, first, count)
                    output.write_pages(run, part, start, pages)
                else:
                    output.write_rows(run, part, start, self._read_rows(run, start, stop))
                reached[part.name] = stop
                run.advance(count * output.paging.page_size)
                if run.checkpoint_due():
                    run.checkpoint()
        output.finish(run)

    def _chunks(self, part: TablePart, start: int) -> Iterator[tuple[int, int]]:
        """Yield (start, stop) positions in whole pages, split where the source's hot file ends."""
        paging, cut = self._output.paging, self._source.paging.hot_rows
        memory = min(self._job.spare_memory(paging.index_bytes) // 8, MAX_CHUNK)
        step = _rows_within(memory, paging, part, self._source.row_bytes)
        while start < part.stop:
            stop = min(start + step, part.stop)
            if start < cut < stop and (cut - start) % part.rows_per_page == 0:
                stop = cut
            yield start, stop
            start = stop

    def _part_with_same_pages(self, part: TablePart, start: int, stop: int) -> TablePart | None:
        """Return the source file from which these pages can be copied byte for byte, if any.

        A copy is lossless, whereas repacking rows that share quantization blocks re-encodes them.
        """
        new, old = self._output.paging, self._source.paging
        same_positions = (new.tail_start, new.stored_rows) == (old.tail_start, old.stored_rows)
        if same_positions and new.page_size == old.page_size:
            for other in old.parts:
                aligned = (start - other.start) % other.rows_per_page == 0
                inside = other.start <= start and stop <= other.stop
                if other.type == part.type and aligned and inside:
                    return other
        return None

    def _read_rows(self, run: WriteContext, start: int, stop: int) -> Array:
        """Read the source rows that belong at the output's positions [start, stop)."""
        new, old = self._output.paging, self._source.paging
        rows = np.zeros((stop - start, self._source.row_bytes), np.uint8)
        # Profiled rows keep their positions. The tail shifts if the padding before it changed.
        profiled = start, min(new.profiled_rows, stop), 0
        tail = max(new.tail_start, start), stop, old.tail_start - new.tail_start
        for low, high, shift in (profiled, tail):
            if low < high:
                found = self._source.read_positions(run.source, low + shift, high + shift)
                rows[low - start : high - start] = found
        return rows


def _rows_within(memory: int, paging: Paging, part: TablePart, row_bytes: int) -> int:
    """Return the most rows, in whole pages, that fit in `memory` bytes, encoded or not."""
    page_bytes = max(part.rows_per_page * row_bytes, paging.page_size)
    return max(memory // page_bytes, 1) * part.rows_per_page


@dataclass(frozen=True)
class _Region:
    """The positions [start, stop) of one output file, which are sorted in memory together."""

    part: TablePart
    start: int
    stop: int
    staged_at: int  # the byte offset of its unsorted rows in the staging area
    staged_size: int  # bytes


def _plan_regions(paging: Paging, row_bytes: int, memory: int) -> list[_Region]:
    regions = []
    finished_end = staged_end = 0
    for part in paging.parts:
        step = _rows_within(memory, paging, part, row_bytes)
        last = min(part.stop, paging.tail_start)
        for start in range(part.start, last, step):
            stop = min(start + step, last)
            finished_end += ceil_div(stop - start, part.rows_per_page) * paging.page_size
            size = max(min(stop, paging.profiled_rows) - start, 0) * row_bytes
            regions.append(_Region(part, start, stop, max(staged_end, finished_end), size))
            staged_end = regions[-1].staged_at + size
    return regions


def _bytes_before_tail(paging: Paging, part: TablePart) -> int:
    rows = max(min(part.stop, paging.tail_start) - part.start, 0)
    return ceil_div(rows, part.rows_per_page) * paging.page_size


def _file_pieces(
    staging: _Extents, data: Buffer, at: int
) -> Iterator[tuple[File, memoryview, int]]:
    """Map a buffer at byte `at` of the staging area to (file, slice of the buffer, file offset)."""
    view = as_bytes(data)
    for file, offset, size in staging:
        if view and at < size:
            yield file, view[: size - at], offset + at
            view = view[size - at :]
        at = max(at - size, 0)


class NewOrderPager:
    """Writes a table's rows in a new order, with a two-pass external sort."""

    def __init__(self, output: TableOutput, job: Job) -> None:
        self._output, source, paging = output, output.source, output.paging
        source_index = source.paging.index_bytes if isinstance(source, PagedTable) else 0
        self._memory = job.spare_memory(paging.index_bytes + source_index, "the table's index")
        region_bytes = min(self._memory // 10, MAX_REGION)
        self._regions = _plan_regions(paging, source.row_bytes, region_bytes)
        staged = max((each.staged_at + each.staged_size for each in self._regions), default=0)
        overflow = staged - sum(_bytes_before_tail(paging, part) for part in paging.parts)
        hot, cold = output.files
        self.files = hot, replace(cold, scratch=overflow)
        self.work = (source.rows + paging.profiled_rows) * source.row_bytes + output.size

    @property
    def signature(self) -> str:
        return self._output.signature

    def write(self, run: WriteContext) -> None:
        output, paging, files = self._output, self._output.paging, self._output.open(run)
        before_tail = [
            (files[part.name], output.pages_offset(part), _bytes_before_tail(paging, part))
            for part in paging.parts
        ]
        past_the_end = files["cold"], self.files[1].size, self.files[1].scratch
        staging = [*before_tail, past_the_end]
        cursors = [region.staged_at for region in self._regions]
        state = run.state.pager = run.state.pager or PagerState(cursors, paging.tail_start)
        self._stage_rows(run, state, staging)
        self._sort_regions(run, state, staging)
        output.finish(run)

    def _stage_rows(self, run: WriteContext, state: PagerState, staging: _Extents) -> None:
        """First pass: append the source's profiled rows to their regions, and write the tail."""
        source, index, paging = self._output.source, self._output.index, self._output.paging
        stops = np.array([region.stop for region in self._regions], np.int64)
        encoded_bytes = (paging.page_size // part.rows_per_page for part in paging.parts)
        row_bytes = max(source.row_bytes, *encoded_bytes)
        step = max(min(self._memory // 16, MAX_CHUNK) // (row_bytes + 8), 1)
        start = state.rows_read

        def group(first: int, rows: Array) -> tuple[Array, Array]:
            if not self._regions:
                return rows, stops
            profiled = index.profiled_mask(first, first + len(rows))
            slots = index.slots[index.profiled_before(first) :]
            return _group_by_region(rows, profiled, slots, stops)

        run.advance(start * source.row_bytes)
        chunks = source.scan(run.source, start, step, self._memory // 2)
        for rows, ends in prefetched(map(group, range(start, source.rows, step), chunks)):
            *by_region, unprofiled = np.split(rows, ends)
            for i, staged in enumerate(by_region):
                for file, piece, offset in _file_pieces(staging, staged, state.cursors[i]):
                    file.write(piece, offset)
                state.cursors[i] += staged.nbytes
            self._append_to_tail(run, state, unprofiled)
            state.rows_read += len(rows)
            run.advance(rows.nbytes)
            if run.checkpoint_due():
                run.checkpoint()

    def _append_to_tail(self, run: WriteContext, state: PagerState, rows: Array) -> None:
        """Append unprofiled rows in whole pages, and buffer any remainder in `state.tail_rows`."""
        paging = self._output.paging
        buffered = np.frombuffer(state.tail_rows, np.uint8).reshape(-1, rows.shape[1])
        while (position := state.tail_position) < paging.stored_rows:
            part = paging.hot if position < paging.hot_rows else paging.cold
            count = min(len(buffered) + len(rows), part.stop - position)
            if len(buffered):  # Complete their page alone, to avoid concatenating all the rows.
                count = min(count, part.rows_per_page)
            if position + count < part.stop:
                count -= count % part.rows_per_page
            if not count:
                state.tail_rows = buffered.tobytes() + rows.tobytes()
                return
            ready, rows = np.split(rows, [count - len(buffered)])
            if len(buffered):
                ready, buffered = np.concatenate([buffered, ready]), buffered[:0]
            self._output.write_rows(run, part, position, ready)
            state.tail_position, state.tail_rows = position + count, b""

    def _sort_regions(self, run: WriteContext, state: PagerState, staging: _Extents) -> None:
        """Second pass: load each region's staged rows, put them in order, and write their pages."""
        done, row_bytes = state.regions_sorted, self._output.source.row_bytes

        def sort(region: _Region) -> tuple[_Region, Array]:
            staged = np.empty((region.staged_size // row_bytes, row_bytes), np.uint8)
            for file, piece, offset in _file_pieces(staging, staged, region.staged_at):
                file.read_into(piece, offset)
            rows = np.zeros((region.stop - region.start, row_bytes), np.uint8)
            _copy_to_slots(rows, staged, self._output.index.slots, region.start)
            return region, rows

        run.advance(sum(region.staged_size for region in self._regions[:done]))
        for region, rows in ordered_map(sort, self._regions[done:], 1):
            # These pages overwrite staged rows that resuming from an older checkpoint would need.
            if run.checkpoint_due() or run.resumable:
                run.checkpoint()
            self._output.write_rows(run, region.part, region.start, rows)
            state.regions_sorted += 1
            run.advance(region.staged_size)


@kernel
def _group_by_region(
    rows: Array, profiled: Array, slots: Array, stops: Array
) -> tuple[Array, Array]:
    """Stably sort rows by region, with the unprofiled last. Return them and each region's end.

    `stops` has each region's last position plus one, and `slots` each profiled row's position.
    """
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
def _copy_to_slots(rows: Array, staged: Array, slots: Array, start: int) -> None:
    """Copy a region's staged rows to their places in `rows`, which begins at position `start`.

    They were staged in row order, so they correspond to the entries of `slots` within the region.
    """
    targets, count = np.empty(len(staged) + 1, np.uint32), 0
    for slot in slots:
        targets[count] = slot - start
        # A branch-free range test: as unsigned, a slot before `start` wraps to a large number.
        count += int(np.uint64(slot - start) < np.uint64(len(staged)))
    for i in range(len(staged)):
        copy_row(rows, targets[i], staged, i)
