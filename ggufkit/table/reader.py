"""Reading a table's rows, whether it is stored in stock form or in pages."""

import functools
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from ggufkit.container.files import Opener
from ggufkit.container.header import Header
from ggufkit.container.model import Model
from ggufkit.container.rows import TensorRows as TensorRows  # MOVED
from ggufkit.container.rows import read_array
from ggufkit.container.tensors import TABLE, TABLE_SCALE
from ggufkit.container.types import F32
from ggufkit.errors import ModelError
from ggufkit.kernels import Array
from ggufkit.table import pages
from ggufkit.table import pages as checksums
from ggufkit.table.format import PREFIX, TablePart
from ggufkit.table.geometry import Geometry, misfit, require_shape
from ggufkit.table.index import Index
from ggufkit.table.model import TableFiles, is_paged, open_table_files
from ggufkit.units import MIB, ceil_div

SCALE_KEY = "ggufkit.table_scale"  # in a table-only file, which can hold no second tensor
_SWEEP = 16 * MIB  # the unit in which wanted pages are read in file order
_SPARSE = 16  # pages are read singly if fewer than one in this many is wanted


class PagedTable:
    """A hot and a cold file. Pages are `checked` as they are read, unless the caller is going to
    hold both files to their digests, or was told to trust them."""

    name = TABLE

    def __init__(self, files: TableFiles, checked: bool = True) -> None:
        self._checked = checked
        self.files, self.paging, self.paths = files, files.paging, files.paths
        self.width, self.rows = self.paging.width, self.paging.rows
        self.stored_types = self.paging.hot_type, self.paging.cold_type
        # Rows that share blocks, or differ in type, are handed out as floats.
        types = {section.type for section in self.paging.sections if section.pages}
        self.row_type = min(types, key=lambda kind: kind.id, default=F32)
        self.holds_rows_whole = len(types) <= 1 and self.row_type.fits(self.width)
        if not self.holds_rows_whole:
            self.row_type = F32
        self.row_bytes = self.row_type.nbytes([self.width])

    @functools.cached_property
    def index(self) -> Index:
        return read_index(self.files.headers[0])

    @functools.cached_property
    def _checksums(self) -> Array | None:
        return checksums.read_checksums(self.files.headers[0]) if self._checked else None

    def scan(self, opener: Opener, start: int, step: int, memory: int) -> Iterator[Array]:
        """As `TensorRows.scan`. Each `memory` bytes of profiled rows cost one sweep of the
        clustered pages; nothing is read at random."""
        index, batch = self.index, max(memory // (self.row_bytes + 32), step)
        held, held_from = np.empty((0, self.row_bytes), np.uint8), 0
        for first in range(start, self.rows, step):
            stop = min(first + step, self.rows)
            low, high = index.profiled_before(first), index.profiled_before(stop)
            if high > held_from + len(held):
                del held
                held, held_from = self._collect(opener, index.slots[low : low + batch]), low
            tail = self.paging.tail_start
            plain = self.read_positions(opener, tail + first - low, tail + stop - high)
            chunk = np.empty((stop - first, self.row_bytes), np.uint8)
            profiled = index.profiled(first, stop)
            pages.scatter_rows(chunk, np.flatnonzero(profiled), held[low - held_from :])
            pages.scatter_rows(chunk, np.flatnonzero(~profiled), plain)
            yield chunk

    def gather(self, opener: Opener, rows: NDArray[np.int64]) -> Array:
        return self._collect(opener, self.index.positions(rows, self.paging.tail_start))

    def read_pages(self, opener: Opener, section: TablePart, first: int, count: int) -> Array:
        tensor = self.files.headers[section.part == "cold"].tensors[-1]
        size = self.paging.page_size
        data = read_array(opener(tensor.path), tensor.offset + first * size, count, size)
        if self._checksums is not None:
            due = self._checksums[self.paging.page_number(section, first) :][:count]
            if len(damaged := np.flatnonzero(checksums.of_pages(data) != due)):
                raise ModelError(
                    "paged.page",
                    f"page {first + damaged[0]:,} of {tensor.path} fails its checksum: the file "
                    "is damaged, or was changed while in use",
                    "Check it with: ggufkit validate",
                )
        return data

    def read_positions(self, opener: Opener, start: int, stop: int) -> Array:
        parts = []
        for section in self.paging.sections:
            low, high = (min(max(p, section.start), section.stop) for p in (start, stop))
            if low < high:
                first, skip = divmod(low - section.start, section.rows_per_page)
                count = ceil_div(skip + high - low, section.rows_per_page)
                data = self.read_pages(opener, section, first, count)
                rows = pages.unpack(data, section, self.paging, self.row_type)
                parts.append(rows[skip : skip + high - low])
        if missing := stop - start - sum(map(len, parts)):  # dropped rows
            parts.append(np.zeros((missing, self.row_bytes), np.uint8))
        if len(parts) == 1:
            return parts[0]
        return np.concatenate([np.empty((0, self.row_bytes), np.uint8), *parts])

    def _collect(self, opener: Opener, positions: Array) -> Array:
        """The rows at `positions`, read in file order."""
        found = np.empty((len(positions), self.row_bytes), np.uint8)
        span = max(_SWEEP // self.row_bytes, ceil_div(self.paging.tail_start + self.rows, 1 << 16))
        sweeps = (positions // span).astype(np.uint16)  # which NumPy sorts by radix
        order, ends = np.argsort(sweeps, kind="stable"), np.cumsum(np.bincount(sweeps))
        per_page = self.paging.sections[1].rows_per_page
        for members in filter(len, np.split(order, ends[:-1])):
            wanted = positions[members].astype(np.int64)
            low, high = int(wanted.min()), int(wanted.max()) + 1
            if len(wanted) * _SPARSE * per_page < high - low:
                for i, position in zip(members, wanted.tolist(), strict=True):
                    found[i] = self.read_positions(opener, position, position + 1)[0]
            else:
                pages.move_rows(
                    found, members, self.read_positions(opener, low, high), wanted - low
                )
        return found


Table = TensorRows | PagedTable


def read_index(header: Header) -> Index:
    """The index that a file starts with, mapped rather than read, and checked."""
    arrays: list[Array] = [
        np.asarray(np.memmap(header.path, dtype, "r", tensor.offset, tensor.shape))
        if tensor.nbytes
        else np.empty(0, dtype)
        for tensor, dtype in zip(header.tensors, ("<u8", "<u4", "<u4"), strict=False)
    ]
    index = Index(*arrays)
    if index.checksum() != header.keys.integer(f"{PREFIX}.index_checksum") or not index.in_range():
        message = f"{header.path} is damaged: its index fails its checksum. Download it again"
        raise ModelError("paged.index", message)
    return index


def scale_of(model: Model) -> float:
    """What llama.cpp multiplies this model's rows by."""
    if tensor := model.tensors.get(TABLE_SCALE):
        if tensor.type != F32 or tensor.nbytes != 4:
            raise misfit(model, f"{TABLE_SCALE} is not one F32")
        return float(np.fromfile(tensor.path, "<f4", 1, offset=tensor.offset)[0])
    return model.keys.number(SCALE_KEY, 1.0)


def open_table(model: Model, geometry: Geometry, checked: bool = True) -> Table:
    if TABLE not in model.tensors:
        raise misfit(model, f"there is no tensor {TABLE}")
    stock, paged = model.tensors[TABLE], is_paged(model)
    table = PagedTable(open_table_files(model), checked) if paged else TensorRows(stock)
    require_shape(model, geometry, table.width, table.rows)
    return table
