"""Writing a paged table's hot and cold file: their pages, index, headers and digests.

`pager.py` decides which rows to write when.
"""

import functools
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np
from blake3 import blake3

from ggufkit.container.files import File, digest_of
from ggufkit.container.header import encode_header
from ggufkit.container.metadata import Value, text
from ggufkit.container.tensors import TABLE
from ggufkit.errors import UsageError
from ggufkit.job import ordered_map
from ggufkit.kernels import Array
from ggufkit.quant.codec import Loss, NotFiniteError
from ggufkit.store.tasks import PlannedFile, WriteContext, add_squared_error, not_finite_error
from ggufkit.table import pages
from ggufkit.table.format import ID_BYTES, INDEX_TENSORS, PARTS, PREFIX, Paging, TablePart
from ggufkit.table.index import Index
from ggufkit.table.reader import PagedTable, RowSource
from ggufkit.units import ceil_div, round_up
from ggufkit.version import __version__

_ENCODED_AT_ONCE = 3 << 20  # values in a batch, which makes each write to disk large enough
_MEASURED_IN_FULL = 1 << 31  # values; a larger table's quantization error is only sampled
_PLACEHOLDER_ID, _PLACEHOLDER_DIGEST = "x" * 2 * ID_BYTES, "x" * 64


@dataclass(frozen=True)
class TableOutput:
    """The hot and cold file to be written from the rows of `source`, in the order of `index`."""

    source: RowSource
    index: Index
    paging: Paging
    paths: Mapping[str, Path]  # by "hot" and "cold"
    cold_folder: Path | None = None
    known_id: str = ""  # the original table's id, when `restore` rebuilds its files
    known_checksums: Array | None = None  # for `restore`, if the original's did not match its pages

    @functools.cached_property
    def files(self) -> tuple[PlannedFile, PlannedFile]:
        hot, cold = (self.offsets[part][-1] for part in PARTS)
        return (
            PlannedFile(self.paths["hot"], hot, "hot"),
            PlannedFile(self.paths["cold"], cold, "cold", folder=self.cold_folder),
        )

    @functools.cached_property
    def offsets(self) -> dict[str, list[int]]:
        """For each file, the byte offset of each of its tensors, followed by the file's size."""
        found, page_size = {}, self.paging.page_size
        for part in PARTS:
            found[part] = [round_up(len(self._header(part, _PLACEHOLDER_ID, 0, 0)), page_size)]
            for tensor in self.paging.tensors(part):
                found[part].append(found[part][-1] + round_up(tensor.nbytes, page_size))
        return found

    def pages_offset(self, part: TablePart) -> int:
        return self.offsets[part.name][-2]  # The pages are the last tensor.

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    @functools.cached_property
    def signature(self) -> str:
        return json.dumps([__version__, asdict(self.paging), self.index.digest()])

    @property
    def keeps_order(self) -> bool:
        return isinstance(self.source, PagedTable) and self.source.index is self.index

    @property
    def exact(self) -> bool:
        """Whether the rewrite is lossless: rows or whole pages are copied, and none re-encoded."""
        source, new = self.source, self.paging
        if all(part.type == source.row_type for part in new.parts if part.pages):
            return not isinstance(source, PagedTable) or source.gives_stored_bytes
        if not (self.keeps_order and isinstance(source, PagedTable)):
            return False
        old = source.paging
        same_cut = old.hot_rows == new.hot_rows or new.hot_type == new.cold_type
        return same_cut and old == replace(new, hot_rows=old.hot_rows, version=old.version)

    def trunk_keys(self) -> dict[str, Value]:
        """Return the metadata by which the trunk GGUF refers to these files.

        The id and the digests are placeholders of the right length, until `finish` computes them.
        """
        names = {part: path.name for part, path in self.paths.items()}
        keys = _naming_keys(_PLACEHOLDER_ID, names, dict.fromkeys(PARTS, _PLACEHOLDER_DIGEST))
        return {key: text(item) for key, item in keys.items()}

    def open(self, run: WriteContext) -> dict[str, File]:
        files = {planned.role: file for planned in self.files if (file := run.output(planned))}
        if not files:
            cause = "table files cannot be rebuilt without being written"
            raise UsageError(cause, "Restore with -o")
        return files

    def write_rows(self, run: WriteContext, part: TablePart, position: int, rows: Array) -> None:
        """Write rows at `position`, the start of a page, and re-encode them if their type differs.

        They must fill whole pages, unless they reach the end of the file.
        """
        paging, per_page, row_type = self.paging, part.rows_per_page, self.source.row_type
        if part.type == row_type:
            self.write_pages(run, part, position, pages.pack(rows, per_page, paging.page_size))
            return
        step = max(_ENCODED_AT_ONCE // (per_page * paging.width), 1) * per_page
        measured_one_in = min(ceil_div(paging.stored_rows * paging.width, _MEASURED_IN_FULL), 16)

        def encode(start: int) -> Loss:
            first, batch = position + start, rows[start : start + step]
            measure = first // step % measured_one_in == 0
            try:
                data, loss = pages.encode(batch, row_type, part, paging, measure)
            except NotFiniteError as error:
                row = self.index.row_at(first + error.row, paging.tail_start)
                raise not_finite_error(f"{TABLE}, row {row:,}", self.source.paths[-1]) from None
            pages.clear_unused(data, part, paging, first)
            self.write_pages(run, part, first, data)
            return loss

        self.open(run)  # Otherwise the threads would race to open the files.
        threads = min(run.job.threads, max(run.job.spare_memory() // (24 * _ENCODED_AT_ONCE), 1))
        loss = sum(ordered_map(encode, range(0, len(rows), step), threads), Loss())
        add_squared_error(run, TABLE, loss.signal, loss.noise)

    def write_pages(self, run: WriteContext, part: TablePart, position: int, data: Array) -> None:
        """Write encoded pages at row position `position`, and their checksums to the hot file."""
        files, page = self.open(run), (position - part.start) // part.rows_per_page
        files[part.name].write(data, self.pages_offset(part) + page * self.paging.page_size)
        if self.paging.checksum_count:
            offset = self._checksums_offset + 4 * (part.first_checksum + page)
            files["hot"].write(pages.page_checksums(data), offset)

    def finish(self, run: WriteContext) -> None:
        """Complete the hot and cold files once their pages are written, by adding the index and
        the headers. The digests of the two files are left in `run.state`."""
        sources = [run.source(path).digest() for path in self.source.paths]
        new_id = blake3(json.dumps([self.signature, sources]).encode()).hexdigest(ID_BYTES)
        table_id = run.state.table_id = self.known_id or new_id
        files = self.open(run)
        for array, offset in zip(self.index.arrays, self.offsets["hot"], strict=False):
            files["hot"].write(array.view(np.uint8), offset)
        if self.known_checksums is not None:
            files["hot"].write(self.known_checksums, self._checksums_offset)
        listed = files["hot"].read(self._checksums_offset, 4 * self.paging.checksum_count)
        checksums = self.index.checksum(), pages.list_checksum(np.frombuffer(listed, "<u4"))
        for part, file in files.items():
            file.write(self._header(part, table_id, *checksums), 0)
        if run.resumable:
            run.checkpoint()  # Resizing discards the pager's temporary rows past the end.
        for part, file in files.items():
            file.resize(self.offsets[part][-1])
        read_back = ordered_map(lambda file: digest_of(file.path, run.advance), files.values(), 2)
        digests = dict(zip(PARTS, read_back, strict=True))
        names = {part: run.final_path(path).name for part, path in self.paths.items()}
        run.state.late_keys.update(_naming_keys(table_id, names, digests))
        run.state.digests.update({self.paths[part].name: digests[part] for part in PARTS})

    @property
    def _checksums_offset(self) -> int:
        return self.offsets["hot"][len(INDEX_TENSORS)]

    def _header(self, part: str, table_id: str, index_checksum: int, list_checksum: int) -> bytes:
        keys = self.paging.file_keys(part, table_id, index_checksum, list_checksum)
        return encode_header(keys, self.paging.tensors(part))


def _naming_keys(table_id: str, names: dict[str, str], digests: dict[str, str]) -> dict[str, str]:
    keys = {"id": table_id}
    for part in PARTS:
        keys |= {f"{part}_file": names[part], f"{part}_blake3": digests[part]}
    return {f"{PREFIX}.{name}": item for name, item in keys.items()}
