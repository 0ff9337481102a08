"""Saving what `restore` needs to rebuild the source of an exact rewrite, byte for byte.

The manifest's `recipe` has an entry for each source file, with only what the output lacks. For a
GGUF file that is the order of its keys, the values that changed, its list of tensors, and any
nonzero padding. `store.confidential` moves the entries that must not be published to an undo file,
a private file next to the output.
"""

import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import msgspec

from ggufkit.container.files import File
from ggufkit.container.header import Header, alignment_of
from ggufkit.container.metadata import Kind, Metadata, Value
from ggufkit.container.model import SPLIT_KINDS, Model, stem_of
from ggufkit.container.types import type_by_id
from ggufkit.errors import UsageError
from ggufkit.rewrite.draft import Content, Draft, GgufFile, OutTensor, PlainFile, copy_file, literal
from ggufkit.rewrite.options import Options
from ggufkit.rewrite.table import PlannedTable
from ggufkit.store.confidential import pack, split_recipe, undo_path, unpack
from ggufkit.store.manifest import Manifest, manifest_path, undo_files
from ggufkit.store.tasks import PlannedFile, Task
from ggufkit.table.format import CHECKSUMS_TENSOR, INDEX_TENSORS, PREFIX
from ggufkit.table.model import companion_files, format_of
from ggufkit.units import MIB, format_size, round_up

INDEX_CHECKSUM, LIST_CHECKSUM = f"{PREFIX}.index_checksum", f"{PREFIX}.list_checksum"
_MAX_TRAILER = 16 * MIB
log = logging.getLogger(__name__)


def plan_undo(
    draft: Draft, table: PlannedTable, options: Options, earlier: Manifest | None, out_path: Path
) -> tuple[list[dict[str, Any]], list[Task]]:
    """Return the manifest's recipe, and the tasks that write the undo files.

    Both are empty if a tensor's values change, but edits of keys can always be undone. The draft's
    keys must be final. `earlier` is the source's manifest.
    """
    source, tasks = draft.source, []
    unpaged = (format_of(source), format_of(draft)) == ("paged", "standard")
    if draft.changes or options.table_only or unpaged:
        return [], []
    table_files = companion_files(source)
    kept = {key: value for key, value in draft.metadata.items() if key not in SPLIT_KINDS}
    entries = [describe_gguf(header, kept) for header in (*source.shards, *table_files)]
    if earlier:
        path = manifest_path(source.path)
        entries.append({"name": path.name, "bytes": pack(path.read_bytes())})
        tasks += _copy_undo_files(source, earlier, out_path)
    if table_files and table.new_curve:
        tasks += _save_old_index(table_files[0], table.reordered, options.trust_source, out_path)
    published, withheld = split_recipe(entries)
    if withheld:
        planned = PlannedFile(undo_path(out_path), len(withheld), "undo")
        tasks.append(PlainFile(planned, literal(withheld)))
    return list(published), tasks


def _copy_undo_files(source: Model, manifest: Manifest, out_path: Path) -> list[Task]:
    """Copy the source's undo files, so that every earlier step can be undone from this output."""
    found, tasks = undo_files(source, manifest), {}
    if len(found) < sum(entry.role == "undo" for entry in manifest.files):
        log.info("%s lacks an undo file, so only the later steps can be undone", source.path)
    for old, entry in found.items():
        path = out_path.with_name(f"{stem_of(out_path)}.{entry.blake3[:8]}.undo{old.suffix}")
        tasks[path] = copy_file(old, PlannedFile(path, old.stat().st_size, "undo"))
    return list(tasks.values())


def _save_old_index(hot: Header, reordered: bool, maybe_edited: bool, out_path: Path) -> list[Task]:
    """Plan an undo file for the parts of the source's hot file that cannot be recomputed.

    Those are its row order, if the table is `reordered`, and its page checksums, if the pages were
    `maybe_edited` and so may not match them.
    """
    keys, names = {}, list[str]()
    if reordered:
        keys[INDEX_CHECKSUM] = hot.metadata[INDEX_CHECKSUM]
        names += INDEX_TENSORS
    if maybe_edited and LIST_CHECKSUM in hot.metadata:
        keys[LIST_CHECKSUM] = hot.metadata[LIST_CHECKSUM]
        names.append(CHECKSUMS_TENSOR)
    tensors = [OutTensor.copy_of(tensor) for tensor in hot.tensors if tensor.name in names]
    path = out_path.with_name(f"{stem_of(out_path)}.undo.ngram")
    return [GgufFile(path, keys, tensors, role="undo")] if keys else []


def describe_gguf(header: Header, kept: Metadata) -> dict[str, Any]:
    """Return a file's recipe entry. It omits the values that the output's keys, `kept`, have."""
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
    """Return, by offset, the gaps between and after tensors that are not standard zero padding."""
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


class _RecipeEntry(msgspec.Struct):
    """The schema of what `describe_gguf` returns."""

    version: int
    keys: list[list[Any]]  # a name, and if the output lacks its value, a GGUF type and packed bytes
    tensors: list[tuple[str, tuple[int, ...], int, int]]  # name, shape, type id and bytes
    gaps: list[tuple[int, str]]


def original_keys(entry: Mapping[str, Any], kept: Metadata) -> Metadata:
    """Decode the metadata in a recipe entry, taking the values that it omits from `kept`."""
    return {
        key: Value(Kind(value[0]), unpack(value[1])) if value else kept[key]
        for key, *value in msgspec.convert(entry, _RecipeEntry).keys
    }


def original_file(
    entry: Mapping[str, Any], kept: Metadata, path: Path, content_of: Callable[[str, int], Content]
) -> GgufFile:
    """Return a task that rebuilds the GGUF file of a recipe entry at `path`.

    `content_of` is called with each tensor's name and size in bytes, and supplies its data.
    """
    stored = msgspec.convert(entry, _RecipeEntry)
    tensors = [
        OutTensor(name, shape, type_by_id(type_id), nbytes, content_of(name, nbytes))
        for name, shape, type_id, nbytes in stored.tensors
    ]
    gaps = {offset: unpack(gap) for offset, gap in stored.gaps}
    return GgufFile(path, original_keys(entry, kept), tensors, stored.version, gaps=gaps)
