"""What the ways of writing a hot and a cold file share: names, headers, the id and digests."""

import functools
import json
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np
from blake3 import blake3

from ggufkit.container.files import File, digest_of
from ggufkit.container.header import encode_header
from ggufkit.container.metadata import Value, text
from ggufkit.container.tensors import TABLE
from ggufkit.errors import UsageError
from ggufkit.job import Job, ordered_map
from ggufkit.kernels import Array
from ggufkit.quant.convert import Loss, NotFiniteError
from ggufkit.store.tasks import PlannedFile, Run, not_finite, note_loss
from ggufkit.table import pages
from ggufkit.table import pages as checksums
from ggufkit.table.format import ID_BYTES, INDEX_TENSORS, PARTS, PREFIX, Paging, TablePart
from ggufkit.table.index import Index
from ggufkit.table.reader import PagedTable, Table
from ggufkit.units import MIB, ceil_div, round_up
from ggufkit.version import __version__

_ENCODED_AT_ONCE = 3 << 20  # values, whose pages are large enough to be sent to the disk at once
_MEASURED_IN_FULL = 1 << 31  # values; a larger table's error is taken on an even sample of it
_PLACEHOLDER_ID, _PLACEHOLDER_DIGEST = "x" * 2 * ID_BYTES, "x" * 64


def _naming_keys(
    table_id: str, names: Mapping[str, str], digests: Mapping[str, str]
) -> dict[str, str]:
    keys = {"id": table_id}
    for part in PARTS:
        keys |= {f"{part}_file": names[part], f"{part}_blake3": digests[part]}
    return {f"{PREFIX}.{name}": item for name, item in keys.items()}


@dataclass(frozen=True)
class TableOutput:
    """A paged table to be made of `source`'s rows."""

    source: Table
    index: Index
    paging: Paging
    paths: Mapping[str, Path]
    cold_folder: Path | None = None
    known_id: str = ""  # when rebuilding files that existed before
    known_checksums: Array | None = None  # likewise, if those were not their pages' own

    def planned(self, scratch: int = 0) -> tuple[PlannedFile, ...]:
        hot, cold = (self.offsets(part)[-1] for part in PARTS)
        return (
            PlannedFile(self.paths["hot"], hot, "hot"),
            PlannedFile(self.paths["cold"], cold, "cold", scratch=scratch, folder=self.cold_folder),
        )

    @property
    def size(self) -> int:
        return sum(file.size for file in self.planned())

    @functools.cached_property
    def signature(self) -> str:
        return json.dumps([__version__, asdict(self.paging), self.index.digest()])

    def trunk_keys(self) -> dict[str, Value]:
        """With stand-ins of the right length for what is known only after writing."""
        names = {part: path.name for part, path in self.paths.items()}
        keys = _naming_keys(_PLACEHOLDER_ID, names, dict.fromkeys(PARTS, _PLACEHOLDER_DIGEST))
        return {key: text(item) for key, item in keys.items()}

    def offsets(self, part: str) -> list[int]:
        """Where each tensor of a file starts, and then where the file ends."""
        offsets = [round_up(len(self._header(part, _PLACEHOLDER_ID, 0)), self.paging.page_size)]
        for slab in self.paging.slabs(part):
            offsets.append(offsets[-1] + round_up(slab.nbytes, self.paging.page_size))
        return offsets

    def open(self, run: Run) -> dict[str, File]:
        files = {planned.role: file for planned in self._files if (file := run.output(planned))}
        if not files:
            raise UsageError(
                "table files cannot be rebuilt without being written", "Restore with -o"
            )
        return files

    @property
    def keeps_order(self) -> bool:
        return isinstance(self.source, PagedTable) and self.source.index is self.index

    @property
    def exact(self) -> bool:
        """Whether every stored row can be copied, alone or with its page."""
        new = self.paging
        if all(section.type == self.source.row_type for section in new.sections if section.pages):
            return not isinstance(self.source, PagedTable) or self.source.holds_rows_whole
        if not (self.keeps_order and isinstance(self.source, PagedTable)):
            return False
        old = self.source.paging
        same_cut = old.hot_rows == new.hot_rows or new.hot_type == new.cold_type
        return same_cut and old == replace(new, hot_rows=old.hot_rows, version=old.version)

    def write_rows(self, run: Run, section: TablePart, position: int, rows: Array) -> None:
        """`position` is a page's first, and only the section's last page may be left part full."""
        paging, per_page = self.paging, section.rows_per_page
        if section.type == self.source.row_type:
            return self.write_pages(
                run, section, position, pages.pack(rows, per_page, paging.page_size)
            )
        step = max(_ENCODED_AT_ONCE // (per_page * paging.width), 1) * per_page
        measured_one_in = min(ceil_div(paging.stored_rows * paging.width, _MEASURED_IN_FULL), 16)

        def encode(start: int) -> Loss:
            measure = (position + start) // step % measured_one_in == 0
            try:
                data, loss = pages.encode(
                    rows[start : start + step], self.source.row_type, section, paging, measure
                )
            except NotFiniteError as error:
                row = self.index.row_at(position + start + error.row, paging.tail_start)
                raise not_finite(f"{TABLE}, row {row:,}", self.source.paths[-1]) from None
            pages.clear_unused(data, section, paging, position + start)
            self.write_pages(run, section, position + start, data)
            return loss

        self.open(run)  # before the threads would race to
        threads = min(run.job.threads, max(run.job.spare_memory() // (24 * _ENCODED_AT_ONCE), 1))
        loss = sum(ordered_map(encode, range(0, len(rows), step), threads), Loss())
        note_loss(run, TABLE, loss.signal, loss.noise)

    def write_pages(self, run: Run, section: TablePart, position: int, data: Array) -> None:
        page = (position - section.start) // section.rows_per_page
        files, offset = self.open(run), self._pages_at[section.part] + page * self.paging.page_size
        files[section.part].write(data, offset)
        if self.paging.checked_pages:
            number = self.paging.page_number(section, page)
            files["hot"].write(checksums.of_pages(data), self._checksums_at + 4 * number)

    def seal(self, run: Run) -> None:
        """With the pages written: add index and headers, and read both files back for digests."""
        sources = [run.source(path).digest() for path in self.source.paths]
        fresh_id = blake3(json.dumps([self.signature, sources]).encode()).hexdigest(ID_BYTES)
        table_id = run.state.table_id = self.known_id or fresh_id
        files, checksum = self.open(run), self.index.checksum()
        for array, offset in zip(self.index.arrays, self.offsets("hot"), strict=False):
            files["hot"].write(array.view(np.uint8), offset)
        if self.known_checksums is not None:
            files["hot"].write(self.known_checksums, self._checksums_at)
        listed = files["hot"].read(self._checksums_at, 4 * self.paging.checked_pages)
        list_checksum = checksums.of_list(np.frombuffer(listed, "<u4"))
        for part, file in files.items():
            file.write(self._header(part, table_id, checksum, list_checksum), 0)
        if run.transaction and run.transaction.resumable:
            run.checkpoint()  # the last staged rows are about to be cut off
        for part, file in files.items():
            file.resize(self.offsets(part)[-1])
        read_back = ordered_map(lambda file: digest_of(file.path, run.advance), files.values(), 2)
        digests = dict(zip(PARTS, read_back, strict=True))
        names = {part: run.final_path(path).name for part, path in self.paths.items()}
        run.state.late_keys.update(_naming_keys(table_id, names, digests))
        run.state.digests.update({self.paths[part].name: digests[part] for part in PARTS})

    @functools.cached_property
    def _files(self) -> tuple[PlannedFile, ...]:
        return self.planned()

    @functools.cached_property
    def _pages_at(self) -> dict[str, int]:
        return {part: self.offsets(part)[-2] for part in PARTS}

    @functools.cached_property
    def _checksums_at(self) -> int:
        return self.offsets("hot")[len(INDEX_TENSORS)]

    def _header(self, part: str, table_id: str, *sums: int) -> bytes:
        keys = self.paging.file_keys(part, table_id, *sums)
        return encode_header(keys, self.paging.slabs(part))


# Rewriting a paged table in the order that it has: another cut, other types, or no tail.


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

    def _chunks(self, section: TablePart, start: int) -> Iterator[tuple[int, int]]:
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

    def _twin(self, section: TablePart, start: int, stop: int) -> TablePart | None:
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
