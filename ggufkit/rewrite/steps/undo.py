"""Keeping what `restore` needs, if no tensor lost anything."""

from dataclasses import replace
from pathlib import Path

from ggufkit.container.header import Header
from ggufkit.container.model import SPLIT_KINDS, stem_of
from ggufkit.ngram.format import PREFIX
from ggufkit.ngram.paged import is_paged, open_table_files
from ggufkit.rewrite.draft import Draft
from ggufkit.rewrite.output.streams import GgufFile, OutTensor
from ggufkit.rewrite.request import Request
from ggufkit.rewrite.undo import originals
from ggufkit.store.manifest import manifest_of, manifest_path


def keep_originals(draft: Draft, request: Request) -> Draft:
    source = draft.source
    if draft.changes or request.table.alone or (is_paged(source) and not is_paged(draft)):
        return draft
    table = open_table_files(source).headers if is_paged(source) else ()
    kept = {key: value for key, value in draft.metadata.items() if key not in SPLIT_KINDS}
    entries = [originals.describe_gguf(header, kept) for header in (*source.shards, *table)]
    if manifest_of(source):
        entries.append(originals.describe_bytes(manifest_path(source.path)))
    if table and draft.pages and draft.pages.reordered:
        draft = draft.with_tasks(_undo_file(request.main, table[0]))
    return replace(draft, originals=tuple(entries))


def _undo_file(main: Path, hot: Header) -> GgufFile:
    """The order that is being replaced."""
    checksum = f"{PREFIX}.index_checksum"
    index = [OutTensor.copy_of(tensor) for tensor in hot.tensors[:-1]]
    path = main.with_name(f"{stem_of(main)}.undo.ngram")
    return GgufFile(path, {checksum: hot.metadata[checksum]}, index, role="undo")
