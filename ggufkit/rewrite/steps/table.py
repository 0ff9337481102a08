"""The n-gram table: rewriting it, or bringing its files along. `rewrite/table` does the work."""

from dataclasses import replace

from ggufkit.container.metadata import text
from ggufkit.rewrite.draft import Draft
from ggufkit.rewrite.output.plan import table_paths
from ggufkit.rewrite.output.streams import linked
from ggufkit.rewrite.request import Request
from ggufkit.store.tasks import PlannedFile
from ggufkit.table.format import PARTS, PREFIX, binding_keys
from ggufkit.table.geometry import binding_of, has_table, read_geometry
from ggufkit.table.paged import is_paged, open_table_files


def rewrite(draft: Draft, request: Request) -> Draft:
    if draft.table_type:
        request = replace(request, table=replace(request.table, type=draft.table_type))
    profiled = request.profile and has_table(draft)
    recut = (request.machine or request.table.reseal) and is_paged(draft)
    paged_for = request.layout and not request.machine
    if not (request.table or profiled or recut or paged_for):
        return draft
    from ggufkit.rewrite.table.apply import rewrite_table  # brings in numba

    return rewrite_table(draft, request)


def carry(draft: Draft, request: Request) -> Draft:
    """An untouched paged table comes along under the output's name."""
    if draft.pages or not is_paged(draft):
        return draft
    if request.edits or request.removals:
        draft = draft.with_keys(binding_keys(binding_of(draft, read_geometry(draft))))
    files = open_table_files(draft.source)
    paths = table_paths(request.main, files.id)
    for part, old in zip(PARTS, files.paths, strict=True):
        folder = request.shards.cold_dir if part == "cold" else None
        task = linked(old, PlannedFile(paths[part], 0, part, folder=folder), request.job)
        draft = draft.with_tasks(task).with_keys({f"{PREFIX}.{part}_file": text(paths[part].name)})
    return draft
