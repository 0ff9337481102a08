"""Rewriting a paged table in the order that it has: another cut, other types, or no tail."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ggufkit.job import Job
from ggufkit.kernels import Array
from ggufkit.ngram.format import Section
from ggufkit.ngram.table import PagedTable
from ggufkit.rewrite.output.plan import PlannedFile, Run
from ggufkit.rewrite.table.files import TableOutput
from ggufkit.units import MIB, ceil_div

_MAX_CHUNK = 30 * MIB


@dataclass(frozen=True)
class Repager:
    output: TableOutput
    source: PagedTable
    job: Job

    @property
    def files(self) -> tuple[PlannedFile, ...]:
        return self.output.planned()

    @property
    def signature(self) -> str:
        return self.output.signature

    @property
    def work(self) -> int:
        return 2 * self.output.size

    def write(self, run: Run) -> None:
        reached, page_size = run.state.repaged, self.output.paging.page_size
        for section in self.output.paging.sections:
            for start, stop in self._chunks(section, reached.get(section.part, section.start)):
                count = ceil_div(stop - start, section.rows_per_page)
                if twin := self._twin(section, start, stop):
                    first = (start - twin.start) // twin.rows_per_page
                    pages = self.source.read_pages(run.source, twin, first, count)
                    self.output.write_pages(run, section, start, pages)
                else:
                    self.output.write_rows(run, section, start, self._rows(run, start, stop))
                reached[section.part] = stop
                run.advance(count * page_size)
                if run.checkpoint_due():
                    run.checkpoint()
        self.output.seal(run)

    def _chunks(self, section: Section, start: int) -> Iterator[tuple[int, int]]:
        """Runs of whole pages, cut also where the source's hot file ends."""
        paging, cut = self.output.paging, self.source.paging.hot_rows
        memory = min(self.job.spare_memory(paging.index_bytes) // 8, _MAX_CHUNK)
        page_cost = max(section.rows_per_page * self.source.row_bytes, paging.page_size)
        while start < section.stop:
            stop = min(start + max(memory // page_cost, 1) * section.rows_per_page, section.stop)
            if start < cut < stop and (cut - start) % section.rows_per_page == 0:
                stop = cut
            yield start, stop
            start = stop

    def _twin(self, section: Section, start: int, stop: int) -> Section | None:
        """The source's section that holds these very pages. Copying them loses nothing, even
        where rows share blocks."""
        new, old = self.output.paging, self.source.paging
        alike = (new.page_size, new.tail_start, new.stored_rows) == (
            old.page_size,
            old.tail_start,
            old.stored_rows,
        )
        for twin in old.sections if alike else ():
            inside = twin.start <= start and stop <= twin.stop
            if (
                inside
                and twin.type == section.type
                and (start - twin.start) % twin.rows_per_page == 0
            ):
                return twin
        return None

    def _rows(self, run: Run, start: int, stop: int) -> Array:
        """By the output's positions, whose tail may start elsewhere than the source's."""
        new, old = self.output.paging, self.source.paging
        rows = np.zeros((stop - start, self.source.row_bytes), np.uint8)
        spans = ((0, new.profiled_rows, 0), (new.tail_start, stop, old.tail_start - new.tail_start))
        for low, high, shift in spans:
            if (low := max(low, start)) < (high := min(high, stop)):
                found = self.source.read_positions(run.source, low + shift, high + shift)
                rows[low - start : high - start] = found
        return rows
