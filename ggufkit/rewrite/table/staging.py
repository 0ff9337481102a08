"""Where profiled rows wait between being read in row order and being written in slot order.

The clustered pages are cut into regions that fit in memory. A region's rows are staged inside
the output files themselves, just past the place of its own finished pages:

    finished   |  region 0  |  region 1  |  region 2  |
    staged                  |  region 0  |  region 1  |  region 2  |

So finishing a region overwrites only rows that are no longer needed, and can be repeated after a
crash. What does not fit in the clustered pages lies past the end of the cold file for a while.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ggufkit.container.files import Buffer, File, as_bytes
from ggufkit.ngram.format import Paging, Section
from ggufkit.units import ceil_div


@dataclass(frozen=True)
class Region:
    section: Section
    start: int  # positions
    stop: int
    staged_at: int  # in the staging area
    staged_size: int


def clustered_bytes(paging: Paging, section: Section) -> int:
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
