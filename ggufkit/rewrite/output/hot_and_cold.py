"""Grouping tensors into shards by class: hot ones, cold ones, and the table last."""

from collections.abc import Mapping, Sequence

from ggufkit.container.model import Model
from ggufkit.rewrite.output.streams import OutTensor

_CLASSES = ("hot", "cold", "table")
Group = list[OutTensor]


def groups_of(
    source: Model, tensors: Mapping[str, OutTensor], classes: Mapping[str, str]
) -> list[Group]:
    """`classes` has one for each tensor, and no group mixes two."""
    return _in_source_slots(source, tensors, classes) or _by_class(list(tensors.values()), classes)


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
