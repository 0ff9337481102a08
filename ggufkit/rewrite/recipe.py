"""What an exact step keeps of its source, so that `restore` can rebuild it to the byte.

The manifest's `recipe` has an entry for each source file, with only what the output lacks. For a
GGUF file that is the order of its keys, the values that changed, its list of tensors, and any
padding that is not zeros. `store.confidential` moves the entries that must not be published into an
undo file.
"""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec

from ggufkit.container.files import File
from ggufkit.container.header import Header, alignment_of
from ggufkit.container.metadata import Kind, Metadata, Value
from ggufkit.container.model import SPLIT_KINDS, Model, stem_of
from ggufkit.container.types import TensorType, type_by_id
from ggufkit.errors import UsageError
from ggufkit.rewrite.draft import Draft, GgufFile, OutTensor, PlainFile, copy_file, literal
from ggufkit.store.confidential import pack, split_recipe, undo_path, unpack
from ggufkit.store.manifest import Manifest, manifest_path, undo_files
from ggufkit.store.tasks import PlannedFile, Task
from ggufkit.table.format import CHECKSUMS_TENSOR, INDEX_TENSORS, PREFIX
from ggufkit.table.model import companion_files, format_of
from ggufkit.units import MIB, format_size, round_up

if TYPE_CHECKING:
    from ggufkit.rewrite.options import Options
    from ggufkit.rewrite.table import PlannedTable

INDEX_CHECKSUM, LIST_CHECKSUM = f"{PREFIX}.index_checksum", f"{PREFIX}.list_checksum"
_MAX_TRAILER = 16 * MIB
log = logging.getLogger(__name__)


class PlannedUndo(NamedTuple):
    recipe: list[dict[str, Any]]  # for the manifest
    tasks: list[Task]  # They write the undo files.


def plan_undo(
    draft: Draft, table: "PlannedTable", options: "Options", earlier: Manifest | None, main: Path
) -> PlannedUndo:
    """Plan what `restore` needs, unless a tensor loses something. Edited keys can be undone.

    The draft's keys must be final. `earlier` is the source's manifest.
    """
    source, tasks = draft.source, []
    unpaged = (format_of(source), format_of(draft)) == ("paged", "standard")
    if draft.changes or options.table_only or unpaged:
        return PlannedUndo([], [])
    table_files = companion_files(source)
    kept = {key: value for key, value in draft.metadata.items() if key not in SPLIT_KINDS}
    entries = [describe_gguf(header, kept) for header in (*source.shards, *table_files)]
    if earlier:
        path = manifest_path(source.path)
        entries.append({"name": path.name, "bytes": pack(path.read_bytes())})
        tasks += _copy_undo_files(source, earlier, main)
    if table_files and table.new_curve:
        tasks += _save_old_index(table_files[0], table.reordered, options.trust_source, main)
    published, withheld = split_recipe(entries)
    if withheld:
        planned = PlannedFile(undo_path(main), len(withheld), "undo")
        tasks.append(PlainFile(planned, literal(withheld)))
    return PlannedUndo(list(published), tasks)


def _copy_undo_files(source: Model, manifest: Manifest, main: Path) -> list[Task]:
    """Copy earlier steps' undo files, so that a whole chain can be undone from its last output."""
    found, tasks = undo_files(source, manifest), {}
    if len(found) < sum(entry.role == "undo" for entry in manifest.files):
        log.info("%s lacks an undo file, so only the later steps can be undone", source.path)
    for old, entry in found.items():
        path = main.with_name(f"{stem_of(main)}.{entry.blake3[:8]}.undo{old.suffix}")
        tasks[path] = copy_file(old, PlannedFile(path, old.stat().st_size, "undo"))
    return list(tasks.values())


def _save_old_index(hot: Header, reordered: bool, maybe_edited: bool, main: Path) -> list[Task]:
    """Save a row order that is replaced, and the checksums that edited pages may no longer have."""
    keys, names = {}, list[str]()
    if reordered:
        keys[INDEX_CHECKSUM] = hot.metadata[INDEX_CHECKSUM]
        names += INDEX_TENSORS
    if maybe_edited and LIST_CHECKSUM in hot.metadata:
        keys[LIST_CHECKSUM] = hot.metadata[LIST_CHECKSUM]
        names.append(CHECKSUMS_TENSOR)
    tensors = [OutTensor.copy_of(tensor) for tensor in hot.tensors if tensor.name in names]
    path = main.with_name(f"{stem_of(main)}.undo.ngram")
    return [GgufFile(path, keys, tensors, role="undo")] if keys else []


def describe_gguf(header: Header, kept: Metadata) -> dict[str, Any]:
    """Return a file's entry in the recipe. The output has the keys `kept`, so those are omitted."""
    return {
        "name": header.path.name,
        "version": header.version,
        "keys": [
            [key] if kept.get(key) == value else [key, value.kind, pack(value.raw)]
            for key, value in header.metadata.items()
        ],
        "tensors": [[t.name, t.shape, t.type.id, t.nbytes] for t in header.tensors],
        "gaps": [[offset, pack(gap)] for offset, gap in _unusual_gaps(header).items()],
    }


def _unusual_gaps(header: Header) -> dict[int, bytearray]:
    """Return, by offset, the bytes between and after tensors that are not the usual padding."""
    if (trailer := header.file_size - header.end) > _MAX_TRAILER:
        raise UsageError(
            f"{header.path} has {format_size(trailer)} after its last tensor, which would be lost",
            f"If they are not needed, cut a copy of the file to {header.end:,} bytes",
        )
    filled = [tensor for tensor in header.tensors if tensor.nbytes]
    starts = [header.size, *(tensor.end for tensor in filled)]
    stops = [*(tensor.offset for tensor in filled), header.file_size]
    alignment, gaps = alignment_of(header.metadata), {}
    with File(header.path) as file:
        for start, stop in zip(starts, stops, strict=True):
            if (gap := file.read(start, stop - start)) != bytes(round_up(start, alignment) - start):
                gaps[start] = gap
    return gaps


class OriginalFile(NamedTuple):
    """A GGUF file as its entry in a recipe describes it."""

    version: int
    metadata: Metadata
    tensors: list[tuple[str, tuple[int, ...], TensorType, int]]  # name, shape, type and bytes
    gaps: Mapping[int, bytes]


class _RecipeEntry(msgspec.Struct):
    version: int
    keys: list[list[Any]]  # a name, and if the output lacks its value, a kind and packed bytes
    tensors: list[tuple[str, tuple[int, ...], int, int]]
    gaps: list[tuple[int, str]]


def read_original(entry: Mapping[str, Any], kept: Metadata) -> OriginalFile:
    """Decode what `describe_gguf` returned, taking the omitted values from `kept`."""
    stored = msgspec.convert(entry, _RecipeEntry)
    return OriginalFile(
        stored.version,
        {
            key: Value(Kind(value[0]), unpack(value[1])) if value else kept[key]
            for key, *value in stored.keys
        },
        [(name, shape, type_by_id(kind), size) for name, shape, kind, size in stored.tensors],
        {offset: unpack(gap) for offset, gap in stored.gaps},
    )
