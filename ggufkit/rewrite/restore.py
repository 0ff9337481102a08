"""Undoing one exact rewrite, by rebuilding the source's files from the recipe in the manifest."""

import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from ggufkit.compression import zstd
from ggufkit.container.files import Buffer
from ggufkit.container.header import Header, read_header
from ggufkit.container.model import Model, PlannedModel
from ggufkit.container.tensors import part_names
from ggufkit.errors import ModelError, UsageError
from ggufkit.job import Job
from ggufkit.llamacpp.targets import checked_use
from ggufkit.rewrite.draft import (
    Content,
    PlainFile,
    SourceRange,
    copy_file,
    link_if_possible,
    literal,
)
from ggufkit.rewrite.encode import EncodedRows
from ggufkit.rewrite.plan import Plan
from ggufkit.rewrite.recipe import INDEX_CHECKSUM, LIST_CHECKSUM, original_file, original_keys
from ggufkit.store.confidential import read_undo_file, unpack
from ggufkit.store.locate import AnyPath, find_model
from ggufkit.store.manifest import FileEntry, Manifest, manifest_of, manifest_path, undo_files
from ggufkit.store.tasks import PlannedFile, Task, WriteContext
from ggufkit.table.format import PARTS, PREFIX, read_paging, stub_for
from ggufkit.table.geometry import read_geometry
from ggufkit.table.index import read_index
from ggufkit.table.model import files_of, is_stub, open_table_files
from ggufkit.table.pager import pager_for
from ggufkit.table.pages import read_checksums
from ggufkit.table.profile import has_private_order
from ggufkit.table.reader import PagedTable
from ggufkit.table.writer import TableOutput

# What decoding a damaged recipe, or one for another model, can raise.
_MALFORMED = (
    *(LookupError, TypeError, ValueError, EOFError),
    *(msgspec.ValidationError, struct.error, zstd.ZstdError),
)


def plan_restore(model: AnyPath | Model | None, folder: AnyPath, job: Job = Job()) -> Plan:
    """Plan to rebuild, in `folder`, the files from which an exact rewrite made this model."""
    model, folder = find_model(model), Path(folder)
    manifest, path = manifest_of(model), manifest_path(model.path)
    if manifest is None:
        raise UsageError(
            f"there is no manifest for {model.path}, and restoring needs it",
            f"Put {path.name} beside the model, and keep the model's own name",
        )
    if not manifest.recipe:
        reason = "does not hold all of a source" if manifest.exact else "came from a lossy step"
        cause = f"{model.path} {reason}, so it cannot be undone"
        raise UsageError(cause, "Keep or get the original")
    manifest = _with_undo_files(model, manifest)
    try:
        restorer = _Restorer(model, manifest, folder, job)
        tasks = tuple(link_if_possible(task, job) for task in restorer.tasks())
    except _MALFORMED as error:
        raise ModelError(
            "manifest.recipe",
            f"what {path} keeps of the source does not fit {model.path} ({error!r})",
            "Use the manifest that was written with the model",
        ) from None
    return Plan(
        Manifest("restore", "paged" if restorer.table_id else "standard", True, [], []),
        main=folder / manifest.source[0].name,
        tasks=tasks,
        inputs=(*files_of(model), *(path.with_name(entry.name) for entry in manifest.files), path),
        output_digests={entry.name: entry.blake3 for entry in manifest.source},
        use=checked_use(model),
        private=has_private_order(restorer.original),
    )


def _with_undo_files(model: Model, manifest: Manifest) -> Manifest:
    """Return the manifest with the recipe entries of this step's undo file added.

    Undo files are not published, so a downloaded model lacks them. That is an error only for this
    step's own. Missing ones from earlier steps are just dropped from the files to restore.
    """
    recipe, absent = list(manifest.recipe), set()
    for entry in (entry for entry in manifest.files if entry.role == "undo"):
        path = model.path.with_name(entry.name)
        if entry.is_inherited:
            if not path.exists():
                absent.add(entry.blake3)
        elif not path.exists():
            raise UsageError(
                f"restoring {model.path} needs {entry.name}, which is not published with a model",
                "If you have it, put it beside the model",
            )
        elif path.suffix == ".json":
            recipe += read_undo_file(path)  # These replace the manifest's placeholders.
    source = [entry for entry in manifest.source if entry.blake3 not in absent]
    return replace(manifest, recipe=recipe, source=source)


@dataclass(frozen=True)
class _Fused:
    """Content that concatenates the parts into which --target had split a fused tensor."""

    parts: Sequence[SourceRange]

    def chunks(self, run: WriteContext, skip: int) -> Iterator[Buffer]:
        for part in self.parts:
            yield from part.chunks(run, min(skip, part.size))
            skip = max(skip - part.size, 0)


class _Restorer:
    """Builds the tasks that recreate the source's files. A bad recipe raises `_MALFORMED`."""

    def __init__(self, model: Model, manifest: Manifest, folder: Path, job: Job) -> None:
        self._model, self._manifest, self._folder, self._job = model, manifest, folder, job
        self._recipe = {entry["name"]: entry for entry in manifest.recipe}
        self.original = self._header_of(manifest.source[0])
        self.table_id = self.original.keys.text(f"{PREFIX}.id", "")  # if the source was paged

    def tasks(self) -> Iterator[Task]:
        unchanged = {entry.blake3: entry.name for entry in self._manifest.files}
        for entry in self._manifest.source:
            path = self._folder / entry.name
            if entry.blake3 in unchanged:
                kept = self._model.path.with_name(unchanged[entry.blake3])
                yield copy_file(kept, PlannedFile(path, kept.stat().st_size, entry.role))
            elif "bytes" in self._recipe[entry.name]:
                data = unpack(self._recipe[entry.name]["bytes"])
                yield PlainFile(PlannedFile(path, len(data), entry.role), literal(data))
            elif not (part := self._header_of(entry).keys.text(f"{PREFIX}.part", "")):
                keys = self._model.metadata
                shard = original_file(self._recipe[entry.name], keys, path, self._content)
                _require_size(entry.name, shard.work == entry.size)
                yield shard
            elif part != "cold":  # One task writes both table files.
                yield self._table_files()

    def _header_of(self, entry: FileEntry) -> PlannedModel:
        """Return a stand-in for a source file: its metadata, with the present model's tensors."""
        metadata = original_keys(self._recipe[entry.name], self._model.metadata)
        return PlannedModel(manifest_path(self._model.path), metadata, self._model.tensors)

    def _content(self, name: str, nbytes: int) -> Content:
        """Find the data of one of the source's tensors in the present model."""
        model = self._model
        if self.table_id and is_stub(self.original, name):
            return literal(stub_for(read_geometry(self.original)).data(self.table_id))
        if is_stub(model, name):
            table = PagedTable(open_table_files(model), checked=False)
            _require_size("the table", table.rows * table.row_bytes == nbytes)
            return EncodedRows(table, table.row_type)
        if name not in model.tensors:
            parts = [model.tensors[part] for part in part_names(name)]
            _require_size(name, sum(part.nbytes for part in parts) == nbytes)
            return _Fused([SourceRange(part.path, part.offset, part.nbytes) for part in parts])
        tensor = model.tensors[name]
        padded = not tensor.type.known  # An unknown type's size is inferred, and includes padding.
        _require_size(name, tensor.nbytes >= nbytes if padded else tensor.nbytes == nbytes)
        return SourceRange(tensor.path, tensor.offset, nbytes)

    def _table_files(self) -> Task:
        table = PagedTable(open_table_files(self._model), checked=False)
        old = {entry.role: entry for entry in self._manifest.source if entry.role in PARTS}
        keys = self._header_of(old["hot"]).keys
        # The source's row order is either the same as the model's, or saved in an undo file.
        if table.files.headers[0].keys.integer(INDEX_CHECKSUM) == keys.integer(INDEX_CHECKSUM):
            index = table.index
        elif saved := self._undo_file_with(INDEX_CHECKSUM, keys.integer(INDEX_CHECKSUM)):
            index = read_index(saved)
        else:
            raise ValueError("no undo file has the source's order")
        paging = read_paging(keys)
        same_rows = (paging.rows, paging.profiled_rows) == (table.rows, len(index.slots))
        _require_size("the table", same_rows)
        saved = self._undo_file_with(LIST_CHECKSUM, keys.integer(LIST_CHECKSUM, -1))
        checksums = read_checksums(saved) if saved else None
        paths = {part: self._folder / old[part].name for part in PARTS}
        output = TableOutput(table, index, paging, paths, None, self.table_id, checksums)
        return pager_for(output, self._job)

    def _undo_file_with(self, key: str, checksum: int) -> Header | None:
        paths = undo_files(self._model, self._manifest)
        headers = (read_header(path) for path in paths if path.suffix == ".ngram")
        return next((h for h in headers if key in h.keys and h.keys.integer(key) == checksum), None)


def _require_size(name: str, fits: bool) -> None:
    if not fits:
        raise ValueError(f"{name} has another size")
