"""Reading a table's rows by row number, whether it is one tensor or two files of pages."""

import functools
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from ggufkit.container.files import Opener
from ggufkit.container.model import Model
from ggufkit.container.rows import TensorRows, read_array
from ggufkit.container.tensors import TABLE, TABLE_SCALE
from ggufkit.container.types import F32
from ggufkit.errors import ModelError
from ggufkit.kernels import Array, copy_row, kernel
from ggufkit.table import pages
from ggufkit.table.format import PARTS, TablePart
from ggufkit.table.geometry import Geometry, keys_mismatch_error, require_shape
from ggufkit.table.index import Index, read_index
from ggufkit.table.model import TableFiles, is_paged, open_table_files
from ggufkit.units import MIB, ceil_div

SCALE_KEY = "ggufkit.table_scale"  # in a table-only file, which can hold no second tensor
_SPAN_BYTES = 16 * MIB  # Scattered rows are read in spans of this size, in file order.
_SPARSE = 16  # A span's pages are read singly if fewer than one in this many is wanted.


class PagedTable:
    """A reader for the rows in a hot and a cold file, with the interface of `TensorRows`.

    Each page is tested against its checksum as it is read. A caller turns `checked` off if it will
    test the digests of both files, or was told to trust them.
    """

    name = TABLE

    def __init__(self, files: TableFiles, checked: bool = True) -> None:
        self._checked = checked
        self.files, self.paging, self.paths = files, files.paging, files.paths
        self.width, self.rows = self.paging.width, self.paging.rows
        self.stored_types = self.paging.hot_type, self.paging.cold_type
        # Rows that share blocks, or differ in type, are handed out as floats.
        types = {part.type for part in self.paging.parts if part.pages} or {F32}
        self.gives_stored_bytes = len(types) == 1 and all(kind.fits(self.width) for kind in types)
        self.row_type = types.pop() if self.gives_stored_bytes else F32
        self.row_bytes = self.row_type.nbytes([self.width])

    @functools.cached_property
    def index(self) -> Index:
        return read_index(self.files.headers[0])

    @functools.cached_property
    def _checksums(self) -> Array | None:
        return pages.read_checksums(self.files.headers[0]) if self._checked else None

    def scan(self, opener: Opener, start: int, step: int, memory: int) -> Iterator[Array]:
        """Yield the rows from `start` on, in row order and `step` at a time.

        Nothing is read at random: each `memory` bytes of profiled rows cost one sequential pass
        over the pages that hold profiled rows.
        """
        index, tail = self.index, self.paging.tail_start
        batch = max(memory // (self.row_bytes + 32), step)
        held, held_from = np.empty((0, self.row_bytes), np.uint8), 0
        for first in range(start, self.rows, step):
            stop = min(first + step, self.rows)
            low, high = index.profiled_before(first), index.profiled_before(stop)
            if high > held_from + len(held):
                del held
                held, held_from = self._read_scattered(opener, index.slots[low : low + batch]), low
            unprofiled = self.read_positions(opener, tail + first - low, tail + stop - high)
            chunk = np.empty((stop - first, self.row_bytes), np.uint8)
            _interleave(
                chunk, index.profiled_mask(first, stop), held[low - held_from :], unprofiled
            )
            yield chunk

    def gather(self, opener: Opener, rows: NDArray[np.int64]) -> Array:
        """Return the rows with these numbers."""
        return self._read_scattered(opener, self.index.positions(rows, self.paging.tail_start))

    def read_pages(self, opener: Opener, part: TablePart, first: int, count: int) -> Array:
        tensor, size = self.files.headers[PARTS.index(part.name)].tensors[-1], self.paging.page_size
        data = read_array(opener(tensor.path), tensor.offset + first * size, count, size)
        if self._checksums is not None:
            expected = self._checksums[part.first_checksum + first :][:count]
            if len(damaged := np.flatnonzero(pages.page_checksums(data) != expected)):
                raise ModelError(
                    "paged.page",
                    f"page {first + damaged[0]:,} of {tensor.path} fails its checksum: the file "
                    "is damaged, or was changed while in use",
                    "Check it with: ggufkit validate",
                )
        return data

    def read_positions(self, opener: Opener, start: int, stop: int) -> Array:
        """Return the rows stored at the positions from `start` up to `stop`. Dropped rows are 0."""
        pieces = []
        for part in self.paging.parts:
            low, high = max(start, part.start), min(stop, part.stop)
            if low < high:
                first, skip = divmod(low - part.start, part.rows_per_page)
                count = ceil_div(skip + high - low, part.rows_per_page)
                data = self.read_pages(opener, part, first, count)
                rows = pages.unpack(data, part, self.paging, self.row_type)
                pieces.append(rows[skip : skip + high - low])
        if (dropped := stop - start - sum(map(len, pieces))) or not pieces:
            pieces.append(np.zeros((dropped, self.row_bytes), np.uint8))
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)

    def _read_scattered(self, opener: Opener, positions: Array) -> Array:
        """Return the rows at positions that come in any order, reading the files front to back."""
        found = np.empty((len(positions), self.row_bytes), np.uint8)
        end = self.paging.tail_start + self.rows
        span = max(_SPAN_BYTES // self.row_bytes, ceil_div(end, 1 << 16))
        spans = (positions // span).astype(np.uint16)  # NumPy sorts 16-bit numbers by radix.
        order, ends = np.argsort(spans, kind="stable"), np.cumsum(np.bincount(spans))
        per_page = self.paging.cold.rows_per_page
        for members in filter(len, np.split(order, ends[:-1])):
            wanted = positions[members].astype(np.int64)
            low, high = int(wanted.min()), int(wanted.max()) + 1
            if len(wanted) * _SPARSE * per_page < high - low:
                for i, position in zip(members, wanted.tolist(), strict=True):
                    found[i] = self.read_positions(opener, position, position + 1)[0]
            else:
                _copy_rows(found, members, self.read_positions(opener, low, high), wanted - low)
        return found


Table = TensorRows | PagedTable


def open_table(model: Model, geometry: Geometry, checked: bool = True) -> Table:
    """Return a reader for a model's hashed table, after checking its shape against the keys."""
    if not (tensor := model.tensors.get(TABLE)):
        raise keys_mismatch_error(model, f"there is no tensor {TABLE}")
    table = PagedTable(open_table_files(model), checked) if is_paged(model) else TensorRows(tensor)
    require_shape(model, geometry, table.width, table.rows)
    return table


def scale_of(model: Model) -> float:
    """Return the factor that llama.cpp multiplies the table's rows by. An FP8 table has one."""
    if tensor := model.tensors.get(TABLE_SCALE):
        if tensor.type != F32 or tensor.nbytes != 4:
            raise keys_mismatch_error(model, f"{TABLE_SCALE} is not one F32")
        return float(np.fromfile(tensor.path, "<f4", 1, offset=tensor.offset)[0])
    return model.keys.number(SCALE_KEY, 1.0)


@kernel
def _copy_rows(target: Array, to: Array, source: Array, start: Array) -> None:
    """Do `target[to] = source[start]` with no copy in between, several times faster than NumPy."""
    for i in range(len(to)):
        copy_row(target, to[i], source, start[i])


@kernel
def _interleave(rows: Array, mask: Array, where_set: Array, elsewhere: Array) -> None:
    """Fill `rows` from two arrays, taking the next row of one or the other as the mask says."""
    for i, row in enumerate(np.flatnonzero(mask)):
        copy_row(rows, row, where_set, i)
    for i, row in enumerate(np.flatnonzero(~mask)):
        copy_row(rows, row, elsewhere, i)
