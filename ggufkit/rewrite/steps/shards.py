"""Dealing the tensors out to files: by a machine's plan, by size, into one, or as in the source."""

import logging
from dataclasses import replace

from ggufkit.container.tensors import TABLE
from ggufkit.llamacpp.programs import find_installation
from ggufkit.plan.launch_line import launch_line
from ggufkit.plan.placement import Placement
from ggufkit.rewrite.draft import Draft
from ggufkit.rewrite.output import hot_and_cold, shard_ids, sharding
from ggufkit.rewrite.output.streams import GgufFile
from ggufkit.rewrite.request import Request
from ggufkit.table.paged import is_paged

_HOLDS = {"hot": "hot tensors", "cold": "cold tensors", "table": "the table"}
log = logging.getLogger(__name__)


def cut(draft: Draft, request: Request) -> Draft:
    cap = request.shards.max_size
    for file in (file for task in draft.tasks for file in task.files):
        if cap is not None and file.size > cap:
            raise sharding.too_big(f"the {file.role} table file", file.size, cap)
    if draft.placement:
        shards = _for_machine(draft, request, draft.placement)
        main = str(min(shard.path for shard in shards))
        line = launch_line(
            draft.placement, main, is_paged(draft), find_installation(), embedded=True
        )
        draft = replace(draft, launch=tuple(line))
    else:
        shards = _plain(draft, request)
    shards = shard_ids.bound(shards, draft.source, request.table.donor)
    draft = draft.with_tasks(*(shard.or_link(draft.source.shards, request.job) for shard in shards))
    if request.shards.cold_dir and not any(f.folder for task in draft.tasks for f in task.files):
        log.warning("everything fits this machine's memory, so nothing goes to --cold-dir")
    return draft


def _plain(draft: Draft, request: Request) -> list[GgufFile]:
    tensors = list(draft.tensors.values())
    if request.shards.max_size is not None:
        groups = sharding.by_size(draft.metadata, tensors, request.shards.max_size)
    elif request.shards.merge or request.table.alone:
        groups = [tensors]
    else:
        return sharding.as_in_source(draft.source, request.main, draft.metadata, tensors)
    return sharding.numbered(request.main, draft.metadata, groups, draft.source.shards[0].version)


def _for_machine(draft: Draft, request: Request, placement: Placement) -> list[GgufFile]:
    """A shard of metadata and then the classes, in the order in which to write them.

    The source is digested from front to back, so what a shard skips is read a second time later.
    Hot tensors are few and lie all over it, so they wait until the end.
    """
    source = draft.source
    classes = {name: "cold" if name in draft.cold else "hot" for name in draft.tensors}
    if TABLE in classes and not is_paged(draft):
        classes[TABLE] = "table"
    groups = hot_and_cold.groups_of(source, draft.tensors, classes)
    if request.shards.max_size is not None:
        groups = sharding.within(draft.metadata, groups, request.shards.max_size)
    first, *others = sharding.numbered(
        request.main, draft.metadata, [[], *groups], source.shards[0].version
    )
    places = {name: i for i, name in enumerate(source.tensors)}
    elsewhere = ("cold", "table") if placement.is_cold("table") else ("cold",)

    def turn(shard: GgufFile) -> tuple[bool, int]:
        names = [tensor.name for tensor in shard.tensors]
        return classes[names[0]] == "hot", max(places.get(name, 0) for name in names)

    def placed(shard: GgufFile) -> GgufFile:
        kind = classes[shard.tensors[0].name]
        folder = request.shards.cold_dir if kind in elsewhere else None
        return replace(shard, folder=folder, holds=_HOLDS[kind])

    return [replace(first, holds="metadata"), *map(placed, sorted(others, key=turn))]
