"""An independent reader of n-gram tables for `verify` and `validate`, written from docs/format.md.

It deliberately shares no addressing code with the writer, and maps in the opposite direction: the
writer computes each row's position in the files, and this computes each position's row. A mistake
in either therefore shows up as a difference.
"""

from collections.abc import Iterator
from functools import cached_property
from itertools import islice
from typing import NamedTuple

import numpy as np

from ggufkit.container.files import CHUNK, Opener
from ggufkit.container.header import Tensor
from ggufkit.container.model import Model
from ggufkit.container.tensors import TABLE
from ggufkit.container.types import F32, TensorType
from ggufkit.errors import Finding, ModelError
from ggufkit.kernels import Array
from ggufkit.quant import codec
from ggufkit.quant.formats import table_type_by_id
from ggufkit.table.model import companion_files, is_paged
from ggufkit.table.pages import page_checksums, read_checksums
from ggufkit.table.reader import scale_of
from ggufkit.units import ceil_div

_ROWS_AT_ONCE = 1 << 22
_NO_ROW = 0xFFFFFFFF
_MAX_RANGES_LISTED = 12  # A finding lists at most this many ranges of damaged pages.


class PageFile(NamedTuple):
    """The layout of a paged table's hot or cold file. An unpaged table is described in the same
    way, with one row per page."""

    tensor: Tensor
    type: TensorType
    page_size: int
    rows_per_page: int
    positions: range  # Positions count rows in storage order, through the hot and the cold file.
    first_page: int = 0  # The index of its first page in the checksum list of both files.


class PageBatch(NamedTuple):
    """Consecutive pages read from one file, and the table rows that they hold."""

    file: PageFile
    first: int  # The number of the first page, within the file.
    pages: Array  # [page, byte]
    rows: Array  # The row number at each position, or -1 for padding.

    @property
    def extent(self) -> str:
        unit = "rows" if self.file.tensor.name == TABLE else "pages"
        last = self.first + len(self.pages) - 1
        return f"{unit} {self.first:,} to {last:,} of {self.file.tensor.path}"

    def place_of(self, i: int) -> str:
        """Describe for a message which file and page hold the batch's i-th row."""
        if self.file.tensor.name == TABLE:
            return str(self.file.tensor.path)
        return f"page {self.first + i // self.file.rows_per_page:,} of {self.file.tensor.path}"

    def describe_row(self, i: int) -> str:
        return f"table row {self.rows[i]:,}, in {self.place_of(i)},"


class StoredTable:
    """Reads a paged or unpaged table in file order, and tells which row is at each position."""

    def __init__(self, model: Model, opener: Opener) -> None:
        self._opener, self.paged, self.scale = opener, is_paged(model), scale_of(model)
        self._checksums: Array | None = None
        self.profiled = 0  # The number of rows that a profile placed first, and the index lists.
        self.dropped = False  # Whether all other rows were omitted.
        self.memory = 0  # The bytes of RAM that a scan needs for the index and checksums.
        if self.paged:
            self._open_paged(model)
        else:
            tensor = model.tensors[TABLE]
            self.width, self.rows = tensor.width, tensor.rows
            self._files = [PageFile(tensor, tensor.type, tensor.row_bytes, 1, range(self.rows))]
        self.types = {file.type for file in self._files}
        # Rows are handled in their stored type if each is whole blocks of one type, or else as F32.
        self.whole_blocks = len(self.types) == 1 and self._files[0].type.fits(self.width)
        self.row_type = self._files[0].type if self.whole_blocks else F32
        self.row_bytes = self.row_type.nbytes([self.width])

    def _open_paged(self, model: Model) -> None:
        self._hot, cold = companion_files(model)
        self._keys = keys = self._hot.keys.under("ggufkit.table")
        self.width, self.rows = keys.integer("width"), keys.integer("rows")
        self.profiled, self._tail_start = keys.integer("profiled_rows"), keys.integer("tail_start")
        hot_rows, stored_rows = keys.integer("hot_rows"), keys.integer("stored_rows")
        self.dropped = stored_rows == self._tail_start and self.profiled < self.rows
        self._files = []
        for part, pages, positions, first_page in (
            ("hot", self._hot.tensors[-1], range(hot_rows), 0),
            ("cold", cold.tensors[-1], range(hot_rows, stored_rows), self._hot.tensors[-1].rows),
        ):
            qtype = table_type_by_id(keys.integer(f"{part}_type"), self.width)
            per_page = (pages.width // qtype.size) * qtype.block // self.width
            if positions:
                file = PageFile(pages, qtype, pages.width, per_page, positions, first_page)
                self._files.append(file)
        self._checksums = read_checksums(self._hot)
        self._damaged = np.zeros(0 if self._checksums is None else len(self._checksums), bool)
        self.memory = 4 * self.profiled + self.rows // 7 + 5 * len(self._damaged)

    def scan(self, within: range | None = None) -> Iterator[PageBatch]:
        """Yield all pages in batches, and record checksum failures for `damaged_pages`.

        `within` limits an unpaged table to a range of rows. A paged one is read in full."""
        row_numbers, pending = self._rows_by_position(), np.empty(0, np.int64)
        for file in self._files:
            source, per_page = self._opener(file.tensor.path), file.rows_per_page
            positions = file.positions if self.paged or within is None else within
            step = max(CHUNK // file.page_size, 1) * per_page
            for position in positions[::step]:
                count = min(step, positions.stop - position)
                first = (position - file.positions.start) // per_page
                pages = np.empty((ceil_div(count, per_page), file.page_size), np.uint8)
                source.read_into(pages, file.tensor.offset + first * file.page_size)
                if self._checksums is not None:
                    span = slice(file.first_page + first, file.first_page + first + len(pages))
                    self._damaged[span] = page_checksums(pages) != self._checksums[span]
                if not self.paged:
                    pending = np.arange(position, position + count)
                while len(pending) < count:
                    pending = np.concatenate([pending, next(row_numbers)])
                yield PageBatch(file, first, pages, pending[:count])
                pending = pending[count:]

    def decode(self, batch: PageBatch) -> codec.Floats:
        """Return a batch's values as [page, value], up to the end of each page's last block."""
        qtype = batch.file.type
        size = ceil_div(batch.file.rows_per_page * self.width, qtype.block) * qtype.size
        return codec.decode(qtype, batch.pages[:, :size]).reshape(len(batch.pages), -1)

    def bytes_of_rows(self, batch: PageBatch) -> Array:
        """Return a batch's rows as [row, byte], encoded in `row_type`."""
        data = batch.pages if self.whole_blocks else self.decode(batch).view(np.uint8)
        used = batch.file.rows_per_page * self.row_bytes
        return np.ascontiguousarray(data[:, :used]).reshape(-1, self.row_bytes)

    def damaged_pages(self) -> Iterator[Finding]:
        """Yield a finding for each file in which `scan` has found pages with wrong checksums."""
        for file in self._files if self._checksums is not None else ():
            flags = self._damaged[file.first_page :][: file.tensor.rows]
            if count := int(flags.sum()):
                # The flag changes at the start and just past the end of each damaged range.
                runs = np.flatnonzero(np.diff(flags, prepend=False, append=False)).reshape(-1, 2)
                spans = (f"{a:,} to {b - 1:,}" if b - a > 1 else f"{a:,}" for a, b in runs)
                listed = "; ".join(islice(spans, _MAX_RANGES_LISTED))
                if len(runs) > _MAX_RANGES_LISTED:
                    listed += "; and more"
                what = f"page {listed} fails its checksum"
                if count > 1:
                    what = f"{count:,} pages fail their checksums: {listed}"
                yield Finding("paged.page", f"in {file.tensor.path}, {what}. Download it again")

    def _rows_by_position(self) -> Iterator[Array]:
        """Yield row numbers in storage order: the profiled rows, -1 for padding, then the rest."""
        marks, row_in_slot = self._index
        for start in range(0, len(row_in_slot), _ROWS_AT_ONCE):
            yield row_in_slot[start : start + _ROWS_AT_ONCE]
        for start in range(self.profiled, self._tail_start, _ROWS_AT_ONCE):
            yield np.full(min(self._tail_start - start, _ROWS_AT_ONCE), -1)
        yield from self._rows_where(~marks)

    def _rows_where(self, bits: Array) -> Iterator[Array]:
        """Yield the numbers of the rows whose bit is set, in ascending batches."""
        for start in range(0, self.rows, _ROWS_AT_ONCE):
            flags = np.unpackbits(bits[start // 8 :][: _ROWS_AT_ONCE // 8], bitorder="little")
            yield start + np.flatnonzero(flags[: self.rows - start].view(bool))

    @cached_property
    def _index(self) -> tuple[Array, Array]:
        """Read and validate the index. Return its bitmap of profiled rows, and its inverse: the row
        that is stored at each of the first `profiled` positions."""
        file = self._opener(self._hot.path)
        marks_tensor, ranks_tensor, slots_tensor = self._hot.tensors[:3]
        marks = np.frombuffer(file.read(marks_tensor.offset, marks_tensor.nbytes), np.uint8)
        ranks = np.frombuffer(file.read(ranks_tensor.offset, ranks_tensor.nbytes), "<u4")
        # A rank counts the marks before each 256 rows, which are four 64-bit words of the bitmap.
        running = np.cumsum(np.bitwise_count(marks.view("<u8")), dtype=np.uint32)[3::4]
        wrong = np.flatnonzero(np.append(ranks, self.profiled) != np.append(0, running))
        if len(wrong):
            near = max(int(wrong[0]) - 1, 0) * 256
            raise self._bad_index(f"marks and ranks disagree near row {near:,}")
        checksum = _checksum(marks.view("<u4"), 0) + _checksum(ranks, len(marks) // 4)
        row_in_slot, done = np.full(self.profiled, _NO_ROW, np.uint32), 0
        for rows in self._rows_where(marks):
            slots = np.frombuffer(file.read(slots_tensor.offset + 4 * done, 4 * len(rows)), "<u4")
            checksum += _checksum(slots, len(marks) // 4 + len(ranks) + done)
            wrong = rows[slots >= self.profiled]
            if len(wrong):
                raise self._bad_index(f"the slot of row {wrong[0]:,} is out of range")
            row_in_slot[slots] = rows
            done += len(rows)
        if self.profiled and row_in_slot.max() == _NO_ROW:
            raise self._bad_index(f"no row has slot {row_in_slot.argmax():,}, so two share another")
        if checksum % 2**64 != self._keys.integer("index_checksum"):
            raise self._bad_index("it fails its checksum")
        return marks, row_in_slot

    def _bad_index(self, cause: str) -> ModelError:
        return ModelError("paged.index", f"the index in {self._hot.path} is damaged: {cause}")


def _checksum(words: Array, first: int) -> int:
    """Return these words' part of the index checksum: sum((2i + 1) * word), with i from `first`."""
    total = 0
    for start in range(0, len(words), _ROWS_AT_ONCE):
        part = words[start : start + _ROWS_AT_ONCE]
        odd = np.arange(first + start, first + start + len(part), dtype=np.uint64) * 2 + 1
        total += int((odd * part).sum())
    return total
