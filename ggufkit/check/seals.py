"""What an output has on record: its own digests, its source's, and a paged trunk's stub."""

import math
from collections.abc import Iterator

import numpy as np

from ggufkit.container.files import File, InputFiles
from ggufkit.container.model import Model
from ggufkit.container.tensors import TABLE
from ggufkit.container.types import F32
from ggufkit.errors import Finding
from ggufkit.store.manifest import Manifest, manifest_path
from ggufkit.table.format import PREFIX, STUB_MAGIC
from ggufkit.table.geometry import read_geometry
from ggufkit.table.paged import files_of, recorded_digests


def check_digests(model: Model, manifest: Manifest | None, inputs: InputFiles) -> Iterator[Finding]:
    """`inputs` may have read the files already, and then they are not read again."""
    seals = recorded_digests(model, manifest)
    if manifest:
        keeper, found = manifest_path(model.path).name, {seal.path.name for seal in seals}
        for entry in manifest.files:
            if entry.name not in found and entry.role != "undo":
                yield Finding("manifest.files", f"{keeper} lists {entry.name}, which is missing")
        listed = {entry.name for entry in manifest.files}
        for path in files_of(model):
            if path.name not in listed:
                yield Finding("manifest.files", f"{keeper} does not list {path.name}")
    for seal in seals:
        if inputs(seal.path).digest() != seal.blake3:
            yield Finding("manifest.digest", seal.complaint)


def check_source(
    original: Model, output: Model, manifest: Manifest, inputs: InputFiles
) -> Iterator[Finding]:
    """A manifest has digests of the last step's source, and only the names of earlier ones."""
    if not manifest.source or original.path.name in (s.get("source") for s in manifest.history):
        return
    for path in files_of(original):
        file = inputs(path)
        alike = [entry for entry in manifest.source if entry.size == file.size]
        if not any(entry.blake3 == file.digest() for entry in alike):
            message = (
                f"{manifest_path(output.path).name} says that it was made from another file than "
                f"{path}, named {manifest.source[0].name}. Is this the right original?"
            )
            yield Finding("manifest.source", message, "warning")
            return


def check_stub(model: Model) -> Iterator[Finding]:
    """The stub must make stock llama.cpp refuse the trunk, and let the bridge recover hashes."""
    geometry, keys = read_geometry(model), model.keys.under(PREFIX)
    sizes, offsets = keys.integers("stub_sizes"), keys.integers("stub_offsets")
    stub = model.tensors.get(TABLE)
    if not stub or stub.type != F32 or stub.width != geometry.width:
        yield Finding("paged.stub", f"{model.path} has no F32 stub as wide as the table")
        return
    if stub.rows >= geometry.rows_in_use:
        yield Finding("paged.stub", f"{stub.path}: stock llama.cpp would take the stub for a table")
        return
    bands = [sizes[i : i + geometry.heads] for i in range(0, len(sizes), geometry.heads)]
    if (
        not len(sizes) == len(offsets) == geometry.rows_per_token
        or any(math.lcm(*band) != math.prod(band) or math.prod(band) < 2**64 for band in bands)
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
