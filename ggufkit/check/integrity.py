"""Look for damage in a model's files: digest mismatches, NaN, Inf, all-zero matrices, and a broken
stub (the placeholder that a paged model has for its n-gram table).

Every block is dequantized, so a bad scale is found just as a bad value is.
"""

import math
from collections.abc import Callable, Iterator

import numpy as np

from ggufkit.check.stored_table import PageBatch, StoredTable
from ggufkit.container.files import File, InputFiles, Opener
from ggufkit.container.header import Tensor
from ggufkit.container.model import Model
from ggufkit.container.tensors import TABLE, describe_row, expert_layer
from ggufkit.container.types import F32, INTEGER_TYPES
from ggufkit.errors import Finding
from ggufkit.job import Job, ordered_map, progress
from ggufkit.llamacpp.kinds import kind_of
from ggufkit.quant import codec
from ggufkit.store.manifest import Manifest, manifest_path
from ggufkit.table.format import PREFIX, STUB_MAGIC
from ggufkit.table.geometry import read_geometry
from ggufkit.table.model import files_of, is_stub, recorded_digests

_VALUES_AT_ONCE = 1 << 20
_MATRIX_ENDINGS = (".weight", ".lora_a", ".lora_b")
_REMEDY = "Download it again, or make it again from a sound source"


def check_digests(model: Model, manifest: Manifest | None, inputs: InputFiles) -> Iterator[Finding]:
    """Compare files with their recorded digests, hashing only what `inputs` has not yet read."""
    recorded = recorded_digests(model, manifest)
    if manifest:
        name, present = manifest_path(model.path).name, {each.path.name for each in recorded}
        for entry in manifest.files:
            if entry.name not in present and entry.role != "undo":
                yield Finding("manifest.files", f"{name} lists {entry.name}, which is missing")
        listed = {entry.name for entry in manifest.files}
        for path in files_of(model):
            if path.name not in listed:
                yield Finding("manifest.files", f"{name} does not list {path.name}")
    for each in recorded:
        if inputs(each.path).digest() != each.blake3:
            yield Finding("manifest.digest", each.mismatch_message)


def check_source(
    original: Model, output: Model, manifest: Manifest, inputs: InputFiles
) -> Iterator[Finding]:
    """Warn if the manifest says that the output was made from a file other than `original`.

    It is only a warning, since that file may be a sound copy of the same model in another type."""
    # A manifest has digests of the last step's source, and only the names of earlier ones.
    if not manifest.source or original.path.name in (s.get("source") for s in manifest.history):
        return
    for path in files_of(original):
        file = inputs(path)
        if not any(e.size == file.size and e.blake3 == file.digest() for e in manifest.source):
            message = (
                f"{manifest_path(output.path).name} says that it was made from another file than "
                f"{path}, named {manifest.source[0].name}. Is this the right original?"
            )
            yield Finding("manifest.source", message, "warning")
            return


def check_stub(model: Model) -> Iterator[Finding]:
    """Check the placeholder tensor that a paged model has for its n-gram table.

    The stub must have too few rows for stock llama.cpp to load it. Its head sizes must also be
    coprime, with a product of at least 2^64 for each n-gram order, because the bridge recovers each
    64-bit hash from its remainders by those sizes."""
    geometry, keys = read_geometry(model), model.keys.under(PREFIX)
    sizes, offsets = keys.integers("stub_sizes"), keys.integers("stub_offsets")
    stub = model.tensors.get(TABLE)
    if not stub or stub.type != F32 or stub.width != geometry.width:
        yield Finding("paged.stub", f"{model.path} has no F32 stub as wide as the table")
        return
    if stub.rows >= geometry.rows_in_use:
        yield Finding("paged.stub", f"{stub.path}: stock llama.cpp would take the stub for a table")
        return
    by_order = [sizes[i : i + geometry.heads] for i in range(0, len(sizes), geometry.heads)]
    if (
        not len(sizes) == len(offsets) == geometry.rows_per_token
        or not all(math.lcm(*moduli) == math.prod(moduli) >= 2**64 for moduli in by_order)
        or not all(0 < o and 0 < s <= stub.rows - o for o, s in zip(offsets, sizes, strict=True))
    ):
        yield Finding("paged.stub", f"{model.path}: the stub's moduli cannot recover a hash")
    label = STUB_MAGIC + bytes.fromhex(keys.text("id"))
    with File(stub.path) as file:
        data = file.read(stub.offset, stub.nbytes)
    if not data.startswith(label):
        yield Finding("paged.binding", f"the stub in {stub.path} names another table")
    elif not np.isnan(np.frombuffer(data, np.float32, offset=len(label))).all():
        yield Finding("paged.stub", f"the stub in {stub.path} is not all NaN")


def check_values(model: Model, opener: Opener, job: Job) -> Iterator[Finding]:
    """Dequantize every tensor and table page, and report NaN, Inf and all-zero matrices."""
    with progress("reading", sum(path.stat().st_size for path in files_of(model))) as advance:
        for tensor in model.tensors.values():
            if tensor.name.endswith(".stats") and kind_of(model) == "imatrix":
                continue  # llama-imatrix writes NaN there for a figure that does not apply.
            if is_stub(model, tensor.name):
                yield from _check_pages(StoredTable(model, opener), job, advance)
            elif tensor.type.known and tensor.type not in INTEGER_TYPES and tensor.nbytes:
                yield from _check_tensor(tensor, opener, job, advance)


def _check_tensor(
    tensor: Tensor, opener: Opener, job: Job, advance: Callable[[int], object]
) -> Iterator[Finding]:
    step = max(_VALUES_AT_ONCE // tensor.width, 1)
    routed = expert_layer(tensor.name) is not None and len(tensor.shape) == 3
    slab = tensor.shape[1] if routed else tensor.rows

    def read(first: int) -> tuple[int, bytearray]:
        size = min(step, tensor.rows - first) * tensor.row_bytes
        advance(size)
        return first, opener(tensor.path).read(tensor.offset + first * tensor.row_bytes, size)

    def search(work: tuple[int, bytearray]) -> tuple[int | None, list[int]]:
        """Return the first row with NaN or Inf, if any, and the experts that are not all zero."""
        first, data = work
        rows = codec.decode(tensor.type, np.frombuffer(data, np.uint8)).reshape(-1, tensor.width)
        parts = np.split(rows, range(slab - first % slab, len(rows), slab))  # One for each expert.
        # Testing the first row alone is much faster, and nearly always enough.
        found = [i for i, part in enumerate(parts, first // slab) if part[0].any() or part.any()]
        bad = _first_bad_row(rows)
        return None if bad is None else first + bad, found

    nonzero: set[int] = set()
    for bad, found in ordered_map(search, map(read, range(0, tensor.rows, step)), job.threads):
        if bad is not None:
            yield _not_finite(f"{describe_row(tensor, bad)}, in {tensor.path},")
            return
        nonzero.update(found)
    zeroed = [expert for expert in range(tensor.rows // slab) if expert not in nonzero]
    if zeroed and tensor.rows > 1 and tensor.name.endswith(_MATRIX_ENDINGS):
        more = f" and {len(zeroed) - 1} more" if len(zeroed) > 1 else ""
        place = f"{tensor.name}, expert {zeroed[0]}{more}" if nonzero else tensor.name
        message = f"{place}, in {tensor.path}, holds only zeros. {_REMEDY}"
        yield Finding("tensor.zero", message, "warning")


def _check_pages(table: StoredTable, job: Job, advance: Callable[[int], object]) -> list[Finding]:
    """Scan a paged table for NaN and Inf. The scan also checks its index and page checksums."""
    job.spare_memory(table.memory, "the table's index")

    def search(batch: PageBatch) -> Finding | None:
        advance(batch.pages.nbytes)
        values = table.decode(batch)[:, : batch.file.rows_per_page * table.width]
        i = _first_bad_row(values.reshape(-1, table.width)[: len(batch.rows)])
        return None if i is None else _not_finite(batch.describe_row(i))

    found = list(filter(None, ordered_map(search, table.scan(), min(job.threads, 8))))
    return [*table.damaged_pages(), *found[:1]]


def _first_bad_row(values: codec.Floats) -> int | None:
    finite = np.isfinite(values)
    return None if finite.all() else int(finite.all(axis=1).argmin())


def _not_finite(place: str) -> Finding:
    return Finding("tensor.not-finite", f"{place} holds NaN or Inf. {_REMEDY}")
