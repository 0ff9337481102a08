"""Looking for NaN and Inf. Every block is decoded, so a bad scale shows as a bad value does."""

from collections.abc import Callable, Iterator

import numpy as np

from ggufkit.check.findings import Finding
from ggufkit.check.stored_table import Batch, StoredTable
from ggufkit.container.files import Opener
from ggufkit.container.header import Tensor
from ggufkit.container.model import Model
from ggufkit.container.roles import TABLE, place_in
from ggufkit.container.types import INTEGER_TYPES
from ggufkit.job import Job, ordered_map, progress
from ggufkit.ngram.paged import files_of, is_paged
from ggufkit.quant import codec

_VALUES_AT_ONCE = 1 << 20


def check_values(model: Model, opener: Opener, job: Job) -> Iterator[Finding]:
    with progress("reading", sum(path.stat().st_size for path in files_of(model))) as advance:
        for tensor in model.tensors.values():
            if tensor.name == TABLE and is_paged(model):
                places = _in_pages(StoredTable(model), opener, job, advance)
            elif tensor.type.known and tensor.type not in INTEGER_TYPES and tensor.nbytes:
                places = _in_tensor(tensor, opener, job, advance)
            else:
                continue
            if place := next(filter(None, places), None):
                yield Finding("tensor.not-finite", f"{place} holds NaN or Inf")


def _first_bad_row(values: codec.Floats) -> int | None:
    finite = np.isfinite(values)
    return None if finite.all() else int(finite.all(axis=1).argmin())


def _in_tensor(
    tensor: Tensor, opener: Opener, job: Job, advance: Callable[[int], object]
) -> Iterator[str | None]:
    step = max(_VALUES_AT_ONCE // tensor.width, 1)

    def read(first: int) -> tuple[int, bytearray]:
        advance(size := min(step, tensor.rows - first) * tensor.row_bytes)
        return first, opener(tensor.path).read(tensor.offset + first * tensor.row_bytes, size)

    def search(work: tuple[int, bytearray]) -> str | None:
        values = codec.decode(tensor.type, np.frombuffer(work[1], np.uint8))
        row = _first_bad_row(values.reshape(-1, tensor.width))
        return None if row is None else f"{place_in(tensor, work[0] + row)}, in {tensor.path},"

    return ordered_map(search, map(read, range(0, tensor.rows, step)), job.threads)


def _in_pages(
    table: StoredTable, opener: Opener, job: Job, advance: Callable[[int], object]
) -> Iterator[str | None]:
    """Scanning also checks the index."""
    job.spare_memory(table.memory, "the table's index")

    def search(batch: Batch) -> str | None:
        advance(batch.pages.nbytes)
        values = table.values_of(batch)[:, : batch.stretch.per_page * table.width]
        i = _first_bad_row(values.reshape(-1, table.width)[: len(batch.rows)])
        return None if i is None else f"table row {batch.rows[i]:,}, in {batch.place(i)},"

    return ordered_map(search, table.scan(opener), min(job.threads, 8))
