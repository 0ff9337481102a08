"""Keeping what `restore` needs, if no tensor lost anything. Edited keys can always be undone."""

import logging
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from ggufkit.container.header import Header
from ggufkit.container.model import SPLIT_KINDS, Model, stem_of
from ggufkit.rewrite.draft import Draft
from ggufkit.rewrite.output.streams import GgufFile, OutTensor, PlainFile, linked, literal
from ggufkit.rewrite.request import Request
from ggufkit.rewrite.undo import originals
from ggufkit.store.confidential import split_recipe, undo_path
from ggufkit.store.manifest import Manifest, manifest_path, undo_files
from ggufkit.store.tasks import PlannedFile, Task
from ggufkit.table.format import CHECKSUMS_TENSOR, INDEX_TENSORS, PREFIX
from ggufkit.table.paged import is_paged, open_table_files

log = logging.getLogger(__name__)


def keep_originals(draft: Draft, request: Request) -> Draft:
    source = draft.source
    if draft.changes or request.table.alone or (is_paged(source) and not is_paged(draft)):
        return draft
    table = open_table_files(source).headers if is_paged(source) else ()
    kept = {key: value for key, value in draft.metadata.items() if key not in SPLIT_KINDS}
    entries = [originals.describe_gguf(header, kept) for header in (*source.shards, *table)]
    if manifest := request.earlier:
        entries.append(originals.describe_bytes(manifest_path(source.path)))
        draft = draft.with_tasks(*_earlier_undo_files(source, manifest, request))
    if table and draft.pages:
        undo = _undo_file(request.main, table[0], draft.pages.reordered, request.table.reseal)
        draft = draft.with_tasks(*undo)
    published, withheld = split_recipe(entries)
    if withheld:
        planned = PlannedFile(undo_path(request.main), len(withheld), "undo")
        draft = draft.with_tasks(PlainFile(planned, literal(withheld)))
    return replace(draft, originals=tuple(published))


def _undo_file(main: Path, hot: Header, reordered: bool, resealed: bool) -> Iterable[Task]:
    """The order that is being replaced, and the checksums that edited pages may no longer have."""
    kept: dict[str, tuple[str, ...]] = (
        {f"{PREFIX}.index_checksum": INDEX_TENSORS} if reordered else {}
    )
    if resealed and (key := f"{PREFIX}.list_checksum") in hot.metadata:
        kept[key] = (CHECKSUMS_TENSOR,)
    tensors = [OutTensor.copy_of(t) for t in hot.tensors if any(t.name in n for n in kept.values())]
    path = main.with_name(f"{stem_of(main)}.undo.ngram")
    return [GgufFile(path, {k: hot.metadata[k] for k in kept}, tensors, role="undo")] * bool(kept)


def _earlier_undo_files(source: Model, manifest: Manifest, request: Request) -> Iterable[Task]:
    """They come along, so that every step of a chain can be undone from its last output."""
    found, tasks = undo_files(source, manifest), {}
    if len(found) < sum(entry.role == "undo" for entry in manifest.files):
        log.info("%s lacks an undo file, so only the later steps can be undone", source.path)
    for old, entry in found.items():
        name = f"{stem_of(request.main)}.{entry.blake3[:8]}.undo{old.suffix}"
        tasks[name] = linked(old, PlannedFile(request.main.with_name(name), 0, "undo"), request.job)
    return tasks.values()
