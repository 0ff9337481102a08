"""The second level of `verify`: the bytes of every tensor and of every table row."""

from collections.abc import Callable, Iterator

import numpy as np

from ggufkit.check.exact_table import compare_exactly
from ggufkit.check.findings import Finding
from ggufkit.check.seals import check_digests
from ggufkit.check.stored_table import StoredTable
from ggufkit.check.structure import shapes_of
from ggufkit.container.files import CHUNK, Inputs, plain_opener
from ggufkit.container.header import Tensor
from ggufkit.container.model import Model
from ggufkit.container.roles import TABLE, place_in
from ggufkit.job import Job, progress
from ggufkit.ngram.paged import files_of, is_paged
from ggufkit.rewrite.manifest import Manifest


class DataComparison:
    def __init__(self, original: Model, output: Model, manifest: Manifest | None, job: Job) -> None:
        self._original, self._output, self._manifest, self._job = original, output, manifest, job
        self._old, self._new = plain_opener(), Inputs()
        self.tensors = self.table_rows = 0

    @property
    def summary(self) -> str:
        rows = f" and {self.table_rows:,} table rows" if self.table_rows else ""
        return f"{self.tensors} tensors{rows} compared byte for byte"

    def findings(self) -> Iterator[Finding]:
        original, output = self._original, self._output
        before, after = shapes_of(original), shapes_of(output)
        total = sum(path.stat().st_size for path in files_of(original) + files_of(output))
        with progress("comparing", total) as advance:
            for name, new in output.tensors.items():
                if before.get(name) != after[name]:
                    continue  # the structure level has reported it
                if name == TABLE and (is_paged(original) or is_paged(output)):
                    yield from self._compare_tables(advance)
                else:
                    yield from self._compare_tensors(original.tensors[name], new, advance)
        yield from check_digests(output, self._manifest, self._new)

    def _compare_tables(self, advance: Callable[[int], object]) -> Iterator[Finding]:
        old, new = StoredTable(self._original), StoredTable(self._output)
        self._job.spare_memory(old.memory + new.memory, "the tables' indexes")
        self.table_rows = new.rows
        yield from compare_exactly((old, self._old), (new, self._new), self._job.threads, advance)

    def _compare_tensors(
        self, old: Tensor, new: Tensor, advance: Callable[[int], object]
    ) -> Iterator[Finding]:
        self.tensors += 1
        if old.type != new.type:
            yield Finding("data.bytes", f"{new.name} is {new.type.name}, and was {old.type.name}")
            return
        # A fork's tensor is sized from offsets, so its padding may differ in length.
        size = max(old.nbytes, new.nbytes)
        for start in range(0, size, CHUNK):
            count = min(CHUNK, size - start)
            ours, theirs = (
                opener(t.path).read(t.offset + start, max(min(count, t.nbytes - start), 0))
                for opener, t in ((self._new, new), (self._old, old))
            )
            advance(2 * count)
            if ours != theirs and ours.rstrip(b"\0") != theirs.rstrip(b"\0"):
                a, b = (
                    np.frombuffer(each.ljust(count, b"\0"), np.uint8) for each in (ours, theirs)
                )
                at = start + int((a != b).argmax())
                place = place_in(new, at // new.row_bytes) if new.type.known else new.name
                yield Finding(
                    "data.bytes", f"{place} differs, at byte {new.offset + at:,} of {new.path}"
                )
                return
