"""Looking for NaN, Inf and matrices of zeros. Every block is decoded, so a bad scale shows as a
bad value does."""

from collections.abc import Callable, Iterator

import numpy as np

from ggufkit.check.stored_table import Batch, StoredTable
from ggufkit.container.files import Opener
from ggufkit.container.header import Tensor
from ggufkit.container.kinds import kind_of
from ggufkit.container.model import Model
from ggufkit.container.tensors import TABLE, expert_layer, place_in
from ggufkit.container.types import INTEGER_TYPES
from ggufkit.errors import Finding
from ggufkit.job import Job, ordered_map, progress
from ggufkit.quant import codec
from ggufkit.table.paged import files_of, is_paged

_VALUES_AT_ONCE = 1 << 20
_MATRICES = (".weight", ".lora_a", ".lora_b")
_SUMMARY = ".stats"  # llama-imatrix writes NaN there for a figure that does not apply
_REMEDY = "Download it again, or make it again from a sound source"


def check_values(model: Model, opener: Opener, job: Job) -> Iterator[Finding]:
    with progress("reading", sum(path.stat().st_size for path in files_of(model))) as advance:
        for tensor in model.tensors.values():
            if tensor.name.endswith(_SUMMARY) and kind_of(model) == "imatrix":
                continue
            if tensor.name == TABLE and is_paged(model):
                table = StoredTable(model)
                places = list(filter(None, _in_pages(table, opener, job, advance)))
                yield from table.damaged_pages()
                yield from map(_not_finite, places[:1])
            elif tensor.type.known and tensor.type not in INTEGER_TYPES and tensor.nbytes:
                yield from _in_tensor(tensor, opener, job, advance)


def _not_finite(place: str) -> Finding:
    return Finding("tensor.not-finite", f"{place} holds NaN or Inf. {_REMEDY}")


def _first_bad_row(values: codec.Floats) -> int | None:
    finite = np.isfinite(values)
    return None if finite.all() else int(finite.all(axis=1).argmin())


def _in_tensor(
    tensor: Tensor, opener: Opener, job: Job, advance: Callable[[int], object]
) -> Iterator[Finding]:
    step = max(_VALUES_AT_ONCE // tensor.width, 1)
    routed = expert_layer(tensor.name) is not None and len(tensor.shape) == 3
    slab = tensor.shape[1] if routed else tensor.rows

    def read(first: int) -> tuple[int, bytearray]:
        advance(size := min(step, tensor.rows - first) * tensor.row_bytes)
        return first, opener(tensor.path).read(tensor.offset + first * tensor.row_bytes, size)

    def search(work: tuple[int, bytearray]) -> tuple[int | None, list[int]]:
        """The first bad row, and the slabs in which there is more than zeros."""
        first, data = work
        rows = codec.decode(tensor.type, np.frombuffer(data, np.uint8)).reshape(-1, tensor.width)
        pieces = enumerate(
            np.split(rows, range(slab - first % slab, len(rows), slab)), first // slab
        )
        bad = _first_bad_row(rows)
        live = [number for number, piece in pieces if piece[0].any() or piece.any()]
        return None if bad is None else first + bad, live

    alive: set[int] = set()
    for bad, live in ordered_map(search, map(read, range(0, tensor.rows, step)), job.threads):
        if bad is not None:
            yield _not_finite(f"{place_in(tensor, bad)}, in {tensor.path},")
            return
        alive.update(live)
    dead = [number for number in range(tensor.rows // slab) if number not in alive]
    if dead and tensor.rows > 1 and tensor.name.endswith(_MATRICES):
        more = f" and {len(dead) - 1} more" * (len(dead) > 1)
        place = f"{tensor.name}, expert {dead[0]}{more}" if alive else tensor.name
        message = f"{place}, in {tensor.path}, holds only zeros. {_REMEDY}"
        yield Finding("tensor.zero", message, "warning")


def _in_pages(
    table: StoredTable, opener: Opener, job: Job, advance: Callable[[int], object]
) -> Iterator[str | None]:
    """Scanning also checks the index and the pages."""
    job.spare_memory(table.memory, "the table's index")

    def search(batch: Batch) -> str | None:
        advance(batch.pages.nbytes)
        values = table.values_of(batch)[:, : batch.stretch.per_page * table.width]
        i = _first_bad_row(values.reshape(-1, table.width)[: len(batch.rows)])
        return None if i is None else f"table row {batch.rows[i]:,}, in {batch.place(i)},"

    return ordered_map(search, table.scan(opener), min(job.threads, 8))
