"""Reading the n-gram table's rows by row number, whether it is one tensor or is paged."""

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

SCALE_KEY = "ggufkit.table_scale"  # the FP8 scale of a table-only file, which has only one tensor
_SPAN_BYTES = 16 * MIB  # Scattered rows are read in spans of this size, in file order.
_SPARSE = 16  # If fewer than 1 in this many pages of a span is needed, they are read one by one.


class PagedTable:
    """A reader for the rows in a hot and a cold file, with the interface of `TensorRows`.

    Each page is verified against its checksum as it is read. Pass `checked=False` if both files'
    digests will be verified instead, or if the user gave --trust-source.
    """

    name = TABLE

    def __init__(self, files: TableFiles, checked: bool = True) -> None:
        self._checked = checked
        self.files, self.paging, self.paths = files, files.paging, files.paths
        self.width, self.rows = self.paging.width, self.paging.rows
        self.stored_types = self.paging.hot_type, self.paging.cold_type
        # Rows are decoded to F32 if they share quantization blocks, or the two files' types differ.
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
        """Yield the rows from `start` to the end in their original order, `step` rows at a time.

        To avoid random reads, the reordered (profiled) rows are buffered `memory` bytes at a time.
        Each refill of the buffer costs one sequential pass over their pages.
        """
        index, tail = self.index, self.paging.tail_start
        batch = max(memory // (self.row_bytes + 32), step)
        buffer, buffer_start = np.empty((0, self.row_bytes), np.uint8), 0
        for first in range(start, self.rows, step):
            stop = min(first + step, self.rows)
            low, high = index.profiled_before(first), index.profiled_before(stop)
            if high > buffer_start + len(buffer):
                del buffer
                buffer = self._read_scattered(opener, index.slots[low : low + batch])
                buffer_start = low
            unprofiled = self.read_positions(opener, tail + first - low, tail + stop - high)
            chunk = np.empty((stop - first, self.row_bytes), np.uint8)
            mask = index.profiled_mask(first, stop)
            _interleave(chunk, mask, buffer[low - buffer_start :], unprofiled)
            yield chunk

    def gather(self, opener: Opener, rows: NDArray[np.int64]) -> Array:
        return self._read_scattered(opener, self.index.positions(rows, self.paging.tail_start))

    def read_pages(self, opener: Opener, part: TablePart, first: int, count: int) -> Array:
        tensor, size = self.files.headers[PARTS.index(part.name)].tensors[-1], self.paging.page_size
        data = read_array(opener(tensor.path), tensor.offset + first * size, count, size)
        if self._checksums is not None:
            expected = self._checksums[part.first_checksum + first :][:count]
            damaged = np.flatnonzero(pages.page_checksums(data) != expected)
            if len(damaged):
                raise ModelError(
                    "paged.page",
                    f"page {first + damaged[0]:,} of {tensor.path} fails its checksum: the file "
                    "is damaged, or was changed while in use",
                    "Check it with: ggufkit validate",
                )
        return data

    def read_positions(self, opener: Opener, start: int, stop: int) -> Array:
        """Return the rows stored at the positions [start, stop). Dropped rows read as zeros."""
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
        """Return the rows at arbitrary positions, reading the files in ascending offset order."""
        found = np.empty((len(positions), self.row_bytes), np.uint8)
        end = self.paging.tail_start + self.rows
        span = max(_SPAN_BYTES // self.row_bytes, ceil_div(end, 1 << 16))
        spans = (positions // span).astype(np.uint16)  # NumPy uses radix sort for 16 bits.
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


RowSource = TensorRows | PagedTable


def open_table(model: Model, geometry: Geometry, checked: bool = True) -> RowSource:
    """Return a reader for a model's hashed table, after checking its shape against the keys."""
    if not (tensor := model.tensors.get(TABLE)):
        raise keys_mismatch_error(model, f"there is no tensor {TABLE}")
    table = PagedTable(open_table_files(model), checked) if is_paged(model) else TensorRows(tensor)
    require_shape(model, geometry, table.width, table.rows)
    return table


def scale_of(model: Model) -> float:
    """Return the factor by which llama.cpp multiplies the table's rows. It is 1 except for FP8."""
    if tensor := model.tensors.get(TABLE_SCALE):
        if tensor.type != F32 or tensor.nbytes != 4:
            raise keys_mismatch_error(model, f"{TABLE_SCALE} is not one F32")
        return float(np.fromfile(tensor.path, "<f4", 1, offset=tensor.offset)[0])
    return model.keys.number(SCALE_KEY, 1.0)


@kernel
def _copy_rows(target: Array, target_rows: Array, source: Array, source_rows: Array) -> None:
    """Do `target[target_rows] = source[source_rows]`, several times faster than NumPy."""
    for i in range(len(target_rows)):
        copy_row(target, target_rows[i], source, source_rows[i])


@kernel
def _interleave(rows: Array, mask: Array, where_set: Array, elsewhere: Array) -> None:
    """Do `rows[mask] = where_set` and `rows[~mask] = elsewhere`, ignoring any surplus rows."""
    for i, row in enumerate(np.flatnonzero(mask)):
        copy_row(rows, row, where_set, i)
    for i, row in enumerate(np.flatnonzero(~mask)):
        copy_row(rows, row, elsewhere, i)
