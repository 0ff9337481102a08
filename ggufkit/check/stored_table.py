"""A second reader of tables, written from docs/format.md for the gates.

It shares no addressing code with the writer, and works the other way round: the writer asks where
a row goes, and this asks which row is at each position. A mistake in either shows as a difference.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ggufkit.container.files import CHUNK, File, Opener
from ggufkit.container.header import Tensor
from ggufkit.container.model import Model
from ggufkit.container.tensors import TABLE
from ggufkit.container.types import F32, TensorType
from ggufkit.errors import Finding, ModelError
from ggufkit.kernels import Array
from ggufkit.quant import codec
from ggufkit.quant.codec import Floats
from ggufkit.quant.formats import table_type_by_id
from ggufkit.table import pages as checksums
from ggufkit.table.paged import is_paged, open_table_files
from ggufkit.table.reader import scale_of

_BITS_AT_ONCE = 1 << 22
_NO_ROW = 0xFFFFFFFF
_NAMED = 12  # runs of damaged pages, in one file


@dataclass(frozen=True)
class Stretch:
    """Pages of one type in one file. A stock table is a stretch with one row to a page."""

    tensor: Tensor
    type: TensorType
    page_size: int
    per_page: int
    start: int  # positions
    stop: int
    first_page: int = 0  # its number among the pages of both files


@dataclass(frozen=True)
class Batch:
    stretch: Stretch
    position: int
    pages: Array  # [page, byte]
    rows: Array  # the row at each position; -1 where there is none

    def place(self, i: int) -> str:
        path, per_page = self.stretch.tensor.path, self.stretch.per_page
        if self.stretch.tensor.name == TABLE:
            return f"{path}"
        return f"page {(self.position + i - self.stretch.start) // per_page:,} of {path}"

    @property
    def extent(self) -> str:
        first = (self.position - self.stretch.start) // self.stretch.per_page
        span = f"{first:,} to {first + len(self.pages) - 1:,} of {self.stretch.tensor.path}"
        return f"{'rows' if self.stretch.tensor.name == TABLE else 'pages'} {span}"


class StoredTable:
    def __init__(self, model: Model) -> None:
        self.paged, self.scale = is_paged(model), scale_of(model)
        self._checked_index: tuple[Array, Array] | None = None
        self._checksums: Array | None = None
        if not self.paged:
            tensor = model.tensors[TABLE]
            self.width, self.rows, self.dropped = tensor.width, tensor.rows, False
            self.stretches = [Stretch(tensor, tensor.type, tensor.row_bytes, 1, 0, tensor.rows)]
            return
        self._hot, cold = open_table_files(model).headers
        self._keys = keys = self._hot.keys.under("ggufkit.table")
        self.width, self.rows = keys.integer("width"), keys.integer("rows")
        cuts = (0, keys.integer("hot_rows"), keys.integer("stored_rows"))
        self.dropped = cuts[2] == keys.integer("tail_start") and self.profiled < self.rows
        self.stretches = []
        for i, (part, header) in enumerate((("hot", self._hot), ("cold", cold))):
            kind = table_type_by_id(keys.integer(f"{part}_type"), self.width)
            pages, before = header.tensors[-1], i * self._hot.tensors[-1].shape[1]
            per_page = (pages.width // kind.size) * kind.block // self.width
            if cuts[i] < cuts[i + 1]:
                self.stretches.append(
                    Stretch(pages, kind, pages.width, per_page, cuts[i], cuts[i + 1], before)
                )
        self._checksums = checksums.read_checksums(self._hot)
        self._damaged = np.zeros(0 if self._checksums is None else len(self._checksums), bool)

    @property
    def profiled(self) -> int:
        return self._keys.integer("profiled_rows") if self.paged else 0

    @property
    def types(self) -> set[TensorType]:
        return {stretch.type for stretch in self.stretches}

    @property
    def memory(self) -> int:
        """What scanning holds."""
        return 4 * self.profiled + (self.rows // 7 + 5 * len(self._damaged) if self.paged else 0)

    @property
    def row_type(self) -> TensorType | None:
        """The type of every row, if each is a whole number of blocks of one type."""
        kind = self.stretches[0].type if len(self.types) == 1 else None
        return kind if kind and self.width % kind.block == 0 else None

    def values_of(self, batch: Batch) -> Floats:
        """[page, value], to the end of each page's last block."""
        kind = batch.stretch.type
        blocks = -(-batch.stretch.per_page * self.width // kind.block)
        return codec.decode(kind, batch.pages[:, : blocks * kind.size]).reshape(
            len(batch.pages), -1
        )

    def row_bytes_of(self, batch: Batch) -> Array:
        """[row, byte] in `row_type`, or if there is none as F32."""
        data = batch.pages if self.row_type else self.values_of(batch).view(np.uint8)
        size = (self.row_type or F32).nbytes([self.width])
        return np.ascontiguousarray(data[:, : batch.stretch.per_page * size]).reshape(-1, size)

    def scan(self, opener: Opener, within: range | None = None) -> Iterator[Batch]:
        """Every page, in file order. A stock table leaves out rows that are not `within`."""
        within = range(self.rows) if self.paged or within is None else within
        upcoming = self._rows_by_position(opener, within)
        held = np.empty(0, np.int64)
        for stretch in self.stretches:
            file, step = opener(stretch.tensor.path), max(CHUNK // stretch.page_size, 1)
            span = range(stretch.start, stretch.stop) if self.paged else within
            for position in span[:: step * stretch.per_page]:
                count = min(step * stretch.per_page, span.stop - position)
                pages = np.empty((-(-count // stretch.per_page), stretch.page_size), np.uint8)
                first = (position - stretch.start) // stretch.per_page
                file.read_into(pages, stretch.tensor.offset + first * stretch.page_size)
                if self._checksums is not None:
                    own = slice(stretch.first_page + first, stretch.first_page + first + len(pages))
                    self._damaged[own] = checksums.of_pages(pages) != self._checksums[own]
                while len(held) < count:
                    held = np.concatenate([held, next(upcoming)])
                yield Batch(stretch, position, pages, held[:count])
                held = held[count:]

    def damaged_pages(self) -> Iterator[Finding]:
        """Of those that have been scanned."""
        for stretch in self.stretches if self._checksums is not None else ():
            flags = self._damaged[stretch.first_page :][: stretch.tensor.shape[1]]
            if count := int(flags.sum()):
                runs = np.flatnonzero(np.diff(flags, prepend=False, append=False)).reshape(-1, 2)
                named = [f"{a:,}" + f" to {b - 1:,}" * bool(b - a > 1) for a, b in runs[:_NAMED]]
                listed = "; ".join(named) + "; and more" * (len(runs) > _NAMED)
                what = f"page {listed} fails its checksum"
                if count > 1:
                    what = f"{count:,} pages fail their checksums: {listed}"
                yield Finding("paged.page", f"in {stretch.tensor.path}, {what}. Download it again")

    def _rows_by_position(self, opener: Opener, within: range) -> Iterator[Array]:
        if not self.paged:
            for start in within[::_BITS_AT_ONCE]:
                yield np.arange(start, min(start + _BITS_AT_ONCE, within.stop))
            return
        self._checked_index = self._checked_index or self._index(opener(self._hot.path))
        marks, row_in_slot = self._checked_index
        for start in range(0, len(row_in_slot), _BITS_AT_ONCE):
            yield row_in_slot[start : start + _BITS_AT_ONCE]
        for start in range(self.profiled, self._keys.integer("tail_start"), _BITS_AT_ONCE):
            yield np.full(min(self._keys.integer("tail_start") - start, _BITS_AT_ONCE), -1)
        yield from self._rows_where(~marks)

    def _rows_where(self, bits: Array) -> Iterator[Array]:
        for start in range(0, self.rows, _BITS_AT_ONCE):
            flags = np.unpackbits(bits[start // 8 :][: _BITS_AT_ONCE // 8], bitorder="little")
            yield start + np.flatnonzero(flags[: self.rows - start].view(bool))

    def _index(self, file: File) -> tuple[Array, Array]:
        """The marks and the row in each slot, after checking all that a runtime relies on."""
        marks_tensor, ranks_tensor, slots_tensor = self._hot.tensors[:3]
        marks = np.frombuffer(file.read(marks_tensor.offset, marks_tensor.nbytes), np.uint8)
        ranks = np.frombuffer(file.read(ranks_tensor.offset, ranks_tensor.nbytes), "<u4")
        running = np.cumsum(np.bitwise_count(marks.view("<u8")), dtype=np.uint32)[3::4]
        if len(wrong := np.flatnonzero(np.append(ranks, self.profiled) != np.append(0, running))):
            near = max(int(wrong[0]) - 1, 0) * 256
            raise self._bad_index(f"marks and ranks disagree near row {near:,}")
        checksum = _Checksum(marks.view("<u4"), ranks)
        row_in_slot = np.full(self.profiled, _NO_ROW, np.uint32)
        offset = slots_tensor.offset
        for rows in self._rows_where(marks):
            slots = np.frombuffer(file.read(offset, 4 * len(rows)), "<u4")
            offset += slots.nbytes
            checksum.add(slots)
            if len(wrong := rows[slots >= self.profiled]):
                raise self._bad_index(f"the slot of row {wrong[0]:,} is out of range")
            row_in_slot[slots] = rows
        if self.profiled and row_in_slot.max() == _NO_ROW:
            raise self._bad_index(f"no row has slot {row_in_slot.argmax():,}, so two share another")
        if checksum.total != self._keys.integer("index_checksum"):
            raise self._bad_index("it fails its checksum")
        return marks, row_in_slot

    def _bad_index(self, cause: str) -> ModelError:
        return ModelError("paged.index", f"the index in {self._hot.path} is damaged: {cause}")


class _Checksum:
    def __init__(self, *arrays: Array) -> None:
        self.total = self._count = 0
        for words in arrays:
            self.add(words)

    def add(self, words: Array) -> None:
        for part in np.array_split(words, len(words) // _BITS_AT_ONCE + 1):
            odd = np.arange(self._count, self._count + len(part), dtype=np.uint64) * 2 + 1
            self.total = (self.total + int((odd * part).sum())) % 2**64
            self._count += len(part)
