"""Undoing one exact step: a plan that rebuilds the source files from what the manifest kept."""

import struct
from dataclasses import replace
from pathlib import Path

import msgspec
import zstandard

from ggufkit.container.header import Header, read_header
from ggufkit.container.metadata import Keys
from ggufkit.container.model import Model, PlannedModel
from ggufkit.container.tensors import TABLE, part_names
from ggufkit.errors import ModelError, UsageError
from ggufkit.job import Job
from ggufkit.llamacpp.targets import checked_use
from ggufkit.rewrite.output.conversion import Rows
from ggufkit.rewrite.output.plan import Plan
from ggufkit.rewrite.output.streams import (
    Content,
    Copied,
    GgufFile,
    Joined,
    OutTensor,
    PlainFile,
    linked,
    literal,
)
from ggufkit.rewrite.undo.originals import Original, read_original
from ggufkit.store.confidential import read_undo_file, unpack
from ggufkit.store.locate import ModelPath, find_model
from ggufkit.store.manifest import FileEntry, Manifest, manifest_of, manifest_path, undo_files
from ggufkit.store.tasks import PlannedFile, Task
from ggufkit.table.format import PARTS, PREFIX, read_paging, stub_for
from ggufkit.table.geometry import read_geometry
from ggufkit.table.index import Index
from ggufkit.table.paged import files_of, is_paged, open_table_files
from ggufkit.table.pager import pager_for
from ggufkit.table.pages import read_checksums
from ggufkit.table.profile import has_private_order
from ggufkit.table.reader import PagedTable, read_index
from ggufkit.table.writer import TableOutput

_CHECKSUM, _LIST_CHECKSUM = f"{PREFIX}.index_checksum", f"{PREFIX}.list_checksum"
_MALFORMED = (
    KeyError,
    IndexError,
    TypeError,
    ValueError,
    EOFError,
    msgspec.ValidationError,
    struct.error,
    zstandard.ZstdError,
)


def plan_restore(model: ModelPath | Model | None, folder: ModelPath, job: Job = Job()) -> Plan:
    model = find_model(model)
    manifest, path = manifest_of(model), manifest_path(model.path)
    if manifest is None:
        raise UsageError(
            f"there is no manifest for {model.path}, and restoring needs it",
            f"Put {path.name} beside the model, and keep the model's own name",
        )
    if not manifest.recipe:
        reason = "does not hold all of a source" if manifest.exact else "came from a lossy step"
        raise UsageError(
            f"{model.path} {reason}, so it cannot be undone", "Keep or get the original"
        )
    manifest = _with_undo_files(model, manifest)
    try:
        restorer = _Restorer(model, manifest, Path(folder), job)
        tasks = restorer.tasks()
    except _MALFORMED as error:
        raise ModelError(
            "manifest.recipe",
            f"what {path} keeps of the source does not fit {model.path} ({error!r})",
            "Use the manifest that was written with the model",
        ) from None
    return Plan(
        "restore",
        kind="paged" if restorer.table_id else "standard",
        exact=True,
        main=Path(folder, manifest.source[0].name),
        tasks=tuple(tasks),
        inputs=(*files_of(model), *(path.with_name(entry.name) for entry in manifest.files), path),
        new_folder=True,
        expected={entry.name: entry.blake3 for entry in manifest.source},
        use=checked_use(model),
        private=restorer.has_private_order,
    )


def _with_undo_files(model: Model, manifest: Manifest) -> Manifest:
    """Complete the recipe from the undo file, and leave out earlier undo files that are absent.

    A download has no undo files, and its last step can be undone if that step wrote none.
    """
    recipe, absent = list(manifest.recipe), set()
    for entry in (entry for entry in manifest.files if entry.role == "undo"):
        path = model.path.with_name(entry.name)
        if entry.is_inherited:
            absent |= set() if path.exists() else {entry.blake3}
        elif not path.exists():
            raise UsageError(
                f"restoring {model.path} needs {entry.name}, which is not published with a model",
                "If you have it, put it beside the model",
            )
        elif path.suffix == ".json":
            recipe += read_undo_file(path)  # These take the place of the manifest's stand-ins.
    source = [entry for entry in manifest.source if entry.blake3 not in absent]
    return replace(manifest, recipe=recipe, source=source)


class _Restorer:
    def __init__(self, model: Model, manifest: Manifest, folder: Path, job: Job) -> None:
        self._model, self._manifest, self._folder, self._job = model, manifest, folder, job
        self._stored = {entry["name"]: entry for entry in manifest.recipe}
        self.table_id = self._keys(manifest.source[0]).text(f"{PREFIX}.id", "")
        keys = self._original(manifest.source[0]).metadata
        self.has_private_order = has_private_order(PlannedModel(model.path, keys, {}))

    def tasks(self) -> list[Task]:
        unchanged = {entry.blake3: entry.name for entry in self._manifest.files}
        tasks: list[Task] = []
        for entry in self._manifest.source:
            path = self._folder / entry.name
            if entry.blake3 in unchanged:
                kept = self._model.path.with_name(unchanged[entry.blake3])
                tasks.append(linked(kept, PlannedFile(path, 0, entry.role), self._job))
            elif "bytes" in self._stored[entry.name]:
                data = unpack(self._stored[entry.name]["bytes"])
                tasks.append(PlainFile(PlannedFile(path, len(data), entry.role), literal(data)))
            elif (part := self._keys(entry).text(f"{PREFIX}.part", "")) != "cold":
                tasks.append(self._table_files() if part else self._shard(entry, path))
        return tasks

    def _original(self, entry: FileEntry) -> Original:
        return read_original(self._stored[entry.name], self._model.metadata)

    def _keys(self, entry: FileEntry) -> Keys:
        return Keys(manifest_path(self._model.path), self._original(entry).metadata)

    def _shard(self, entry: FileEntry, path: Path) -> Task:
        original = self._original(entry)
        tensors = [
            OutTensor(*facts, self._content(facts[0], facts[3])) for facts in original.tensors
        ]
        shard = GgufFile(path, original.metadata, tensors, original.version, gaps=original.gaps)
        if shard.work != entry.size:
            raise ValueError(f"{entry.name} has another size")
        return shard

    def _content(self, name: str, nbytes: int) -> Content:
        model = self._model
        if name == TABLE and is_paged(model) and not self.table_id:
            table = PagedTable(open_table_files(model), checked=False)
            size, content = table.rows * table.row_bytes, Rows(table, table.row_type)
            if size != nbytes:
                raise ValueError("the table has another size")
            return content
        if name == TABLE and self.table_id:
            unedited = self._original(self._manifest.source[0]).metadata
            geometry = read_geometry(PlannedModel(model.path, unedited, model.tensors))
            return literal(stub_for(geometry).data(self.table_id))
        if name not in model.tensors:  # two matrices that were one
            parts = [model.tensors[part] for part in part_names(name)]
            if sum(part.nbytes for part in parts) != nbytes:
                raise ValueError(f"{name} has another size")
            return Joined([Copied(part.path, part.offset, part.nbytes) for part in parts])
        tensor = model.tensors[name]
        if tensor.nbytes < nbytes or (tensor.type.known and tensor.nbytes != nbytes):
            raise ValueError(f"{name} has another size")
        return Copied(tensor.path, tensor.offset, nbytes)

    def _table_files(self) -> Task:
        table = PagedTable(open_table_files(self._model), checked=False)
        old = {e.role: e for e in self._manifest.source if e.role in PARTS}
        index = self._index(self._keys(old["hot"]).integer(_CHECKSUM), table)
        paging = read_paging(self._keys(old["hot"]))
        if (paging.rows, paging.profiled_rows) != (table.rows, len(index.slots)):
            raise ValueError("the table has another size")
        paths = {part: self._folder / old[part].name for part in PARTS}
        kept = self._undo_file(_LIST_CHECKSUM, self._keys(old["hot"]).integer(_LIST_CHECKSUM, -1))
        checksums = read_checksums(kept) if kept else None
        output = TableOutput(table, index, paging, paths, None, self.table_id, checksums)
        return pager_for(output, self._job)

    def _index(self, checksum: int, table: PagedTable) -> Index:
        """The order that the source had: the model's own, or that of one of its undo files."""
        if table.files.headers[0].keys.integer(_CHECKSUM) == checksum:
            return table.index
        if header := self._undo_file(_CHECKSUM, checksum):
            return read_index(header)
        raise ValueError("no undo file has the source's order")

    def _undo_file(self, key: str, checksum: int) -> Header | None:
        paths = undo_files(self._model, self._manifest)
        headers = (read_header(path) for path in paths if path.suffix == ".ngram")
        return next((h for h in headers if key in h.keys and h.keys.integer(key) == checksum), None)
