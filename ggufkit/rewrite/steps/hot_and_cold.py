"""The shards of `split --ram-gib`: metadata, hot tensors, cold tensors, and the table last."""

import dataclasses
from collections.abc import Mapping, Sequence

from ggufkit.container.model import Model
from ggufkit.rewrite.draft import Draft
from ggufkit.rewrite.output.streams import GgufFile, OutTensor
from ggufkit.rewrite.steps import sharding

_CLASSES = ("hot", "cold", "table")
Group = list[OutTensor]


def shards_for(draft: Draft, table_is_cold: bool) -> list[GgufFile]:
    classes = {name: draft.classes.get(name, "hot") for name in draft.tensors}
    groups = _in_source_slots(draft.model, draft.tensors, classes)
    groups = groups or _by_class(list(draft.tensors.values()), classes)
    if (cap := draft.options.max_size) is not None:
        groups = sharding.within(draft.metadata, groups, cap)
    shards = sharding.numbered(
        draft.main, draft.metadata, [[], *groups], draft.model.shards[0].version
    )
    elsewhere = ("cold", "table") if table_is_cold else ("cold",)
    for i, group in enumerate(groups, 1):
        kind = classes[group[0].name]
        folder = draft.options.cold_dir if kind in elsewhere else None
        shards[i] = dataclasses.replace(shards[i], folder=folder, holds=_words(kind))
    shards[0] = dataclasses.replace(shards[0], holds="metadata")
    return shards


def in_writing_order(model: Model, shards: Sequence[GgufFile]) -> list[GgufFile]:
    """The source is digested from front to back, so what a shard skips is read a second time later.
    Hot tensors are few and lie all over it, so they wait until the end."""
    places = {name: i for i, name in enumerate(model.tensors)}

    def key(shard: GgufFile) -> tuple[bool, int]:
        last = max((places.get(tensor.name, 0) for tensor in shard.tensors), default=0)
        return shard.holds == _words("hot"), last

    return sorted(shards, key=key)


def _words(kind: str) -> str:
    return "the table" if kind == "table" else f"{kind} tensors"


def _by_class(tensors: Sequence[OutTensor], classes: Mapping[str, str]) -> list[Group]:
    groups = ([t for t in tensors if classes[t.name] == kind] for kind in _CLASSES)
    return [group for group in groups if group]


def _in_source_slots(
    model: Model, tensors: Mapping[str, OutTensor], classes: Mapping[str, str]
) -> list[Group] | None:
    """As many shards as the source has, if that lets some of them be linked.

    A shard's header holds its number and the count, so it can be linked only in its own place. One
    whose tensors are unchanged and of one class keeps it, and the others share the rest.
    """
    if len(tensors) != len(model.tensors):
        return None
    slots: list[Group | None] = []
    for shard in model.shards[1:]:
        own = list(map(OutTensor.copy_of, shard.tensors))
        unchanged = all(tensors.get(tensor.name) == tensor for tensor in own)
        slots.append(own if unchanged and len({classes[t.name] for t in own}) == 1 else None)
    kept = {tensor.name for slot in slots for tensor in slot or ()}
    rest = _by_class([t for t in tensors.values() if t.name not in kept], classes)
    if not kept or not len(rest) <= slots.count(None) <= sum(map(len, rest)):
        return None
    while len(rest) < slots.count(None):
        i = max(
            range(len(rest)), key=lambda i: (len(rest[i]) > 1) * sum(t.nbytes + 1 for t in rest[i])
        )
        rest[i : i + 1] = rest[i][: len(rest[i]) // 2], rest[i][len(rest[i]) // 2 :]
    groups = [slot or rest.pop(0) for slot in slots]
    return None if any(classes[group[0].name] == "table" for group in groups[:-1]) else groups
