"""The layout phase: assigning a draft's tensors to GGUF files.

`lay_out_shards` depends only on headers: it opens no file and logs nothing. A budget can therefore
call it to find an output's exact size.
"""

import functools
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from blake3 import blake3

from ggufkit.container.files import plain_opener
from ggufkit.container.header import ALIGNMENT_KEY, Tensor, alignment_of, encode_header
from ggufkit.container.metadata import Kind, Metadata, Value
from ggufkit.container.model import (
    SHARD_ID,
    SHARD_ID_BYTES,
    SPLIT_KINDS,
    Model,
    shard_id,
    shard_paths,
    split_keys,
    sum_of_ids,
)
from ggufkit.container.tensors import group_of, parts_of
from ggufkit.errors import UsageError
from ggufkit.rewrite.draft import Draft, GgufFile, OutTensor, SourceRange, copy_file
from ggufkit.rewrite.machine import MachineSplit
from ggufkit.store.tasks import Task, WriteContext
from ggufkit.table.model import is_stub
from ggufkit.units import MIB, ceil_div, format_size, round_up
from ggufkit.version import __version__

# Shard ids hash up to SAMPLE_BYTES of the source. A larger one is sampled at even intervals.
SAMPLE_BYTES, _PIECE_BYTES = 128 * MIB, MIB // 16
# The tiers into which `split --ram-gib` sorts tensors, in shard order, with their printed labels.
_TIERS = {"hot": "hot tensors", "cold": "cold tensors", "table": "the table"}
_Group = list[OutTensor]


@dataclass(frozen=True)
class Sharding:
    """How to split an output into shards. By default each tensor stays in its source's shard."""

    out_path: Path
    one_file: bool = False
    max_size: int | None = None
    split: MachineSplit | None = None
    cold_folder: Path | None = None  # for the shards that `split` leaves on storage


def lay_out_shards(draft: Draft, sharding: Sharding, donor: Tensor | None) -> list[Task]:
    """Return a task for each shard, in writing order. `donor` is the table of --table-from."""
    tensors, cap = list(draft.tensors.values()), sharding.max_size
    if sharding.split:
        shards = _for_machine(draft, sharding, sharding.split)
    elif cap is None and not sharding.one_file:
        shards = _as_in_source(draft, sharding.out_path)
    else:
        shards = _numbered(draft, sharding.out_path, [tensors])
        if cap is not None and shards[0].work > cap:
            groups = _split_by_size(draft.metadata, tensors, cap, starts_set=True)
            shards = _numbered(draft, sharding.out_path, groups)
    return [_as_copy(shard, draft.source) or shard for shard in _with_ids(shards, draft, donor)]


def require_within(cap: int | None, what: str, size: int) -> None:
    if cap is not None and size > cap:
        raise UsageError(
            f"{what} cannot be cut, and needs a file of {format_size(size)}, which is over "
            f"--max-size {format_size(cap)}",
            f"The least that works for it is --max-size {size}",
        )


def _as_copy(shard: GgufFile, source: Model) -> Task | None:
    """Return a task that copies an identical source shard, if there is one, so it can be linked."""
    for old in source.shards:
        same_keys = list(old.metadata.items()) == list(shard.metadata.items())
        if same_keys and list(map(OutTensor.copy_of, old.tensors)) == list(shard.tensors):
            return copy_file(old.path, replace(shard.files[0], size=old.file_size))
    return None


def _as_in_source(draft: Draft, out_path: Path) -> list[GgufFile]:
    """Shard the draft as its source is. Later shards keep their keys, except for removed ones."""
    source, count = draft.source, len(draft.source.shards)
    removed = source.metadata.keys() - draft.metadata.keys()
    shard_of = {t.name: i for i, shard in enumerate(source.shards) for t in shard.tensors}
    shard_of |= {
        p.name: shard_of[t.name] for t in source.tensors.values() for p in parts_of(source, t)
    }
    files = []
    for i, (old, path) in enumerate(zip(source.shards, shard_paths(out_path, count), strict=True)):
        keys = {k: v for k, v in (old if i else draft).metadata.items() if k not in removed}
        if count > 1 and len(draft.tensors) != len(source.tensors):
            keys |= split_keys(i, count, len(draft.tensors))
        tensors = [tensor for name, tensor in draft.tensors.items() if shard_of.get(name, 0) == i]
        files.append(GgufFile(path, keys, tensors, old.version))
    return files


def _numbered(draft: Draft, out_path: Path, groups: Sequence[_Group]) -> list[GgufFile]:
    """Return a shard for each group of tensors. A single group gives an unsplit file."""
    if (count := len(groups)) > 0xFFFF:
        raise UsageError(f"that makes {count:,} shards, of 65,535 at most", "Raise --max-size")
    version, total = draft.source.shards[0].version, len(draft.tensors)
    return [
        GgufFile(path, _shard_keys(draft.metadata, i, count, total), groups[i], version)
        for i, path in enumerate(shard_paths(out_path, count))
    ]


def _shard_keys(metadata: Metadata, number: int, count: int, tensors: int) -> dict[str, Value]:
    """Return the keys of one shard of a set. Its id is a placeholder until `_with_ids` sets it."""
    if number:  # Alignment is per file, and the size of a tensor of an unknown type depends on it.
        keys = {key: value for key, value in metadata.items() if key == ALIGNMENT_KEY}
    else:
        keys = {key: value for key, value in metadata.items() if key not in SPLIT_KINDS}
    if count == 1:
        return keys
    return keys | split_keys(number, count, tensors) | {SHARD_ID: _id_value(0)}


def _split_by_size(metadata: Metadata, tensors: _Group, cap: int, starts_set: bool) -> list[_Group]:
    """Group consecutive tensors so that no file exceeds `cap` bytes, including its header.

    If `starts_set`, the first group is for the first shard, which also holds the model's metadata.
    """
    alignment = alignment_of(metadata)

    def size(header: int, data: int) -> int:
        return round_up(header, alignment) + data

    # Each tensor costs an entry in the header, and its padded data.
    empty = len(encode_header({}, []))
    costs = [(len(encode_header({}, [t])) - empty, round_up(t.nbytes, alignment)) for t in tensors]
    # The header sizes of the first shard and of any later one, without tensors.
    first, later = (len(encode_header(_shard_keys(metadata, i, 2, 0), [])) for i in (0, 1))
    alone = [(size(later + h, d), t.name) for t, (h, d) in zip(tensors, costs, strict=True)]
    least, largest = max([(size(first, 0), "the metadata"), *alone])
    require_within(cap, largest, least)
    groups: list[_Group] = [[]]
    header, data = first if starts_set else later, 0
    for tensor, (entry, nbytes) in zip(tensors, costs, strict=True):
        if size(header + entry, data + nbytes) > cap:
            groups.append([])
            header, data = later, 0
        groups[-1].append(tensor)
        header, data = header + entry, data + nbytes
    return groups


def _for_machine(draft: Draft, sharding: Sharding, split: MachineSplit) -> list[GgufFile]:
    """Return a metadata-only shard, and then shards that each hold one tier: hot, cold or table.

    The source is hashed sequentially, so any data that one shard skips has to be read again for a
    later shard. Hot tensors are small and scattered through the source, so they are written last.
    """
    tiers = {name: "cold" if name in split.cold else "hot" for name in draft.tensors}
    for name in draft.tensors:
        if group_of(name) == "table" and not is_stub(draft, name):
            tiers[name] = "table"
    groups = _reusing_shards(draft, tiers) or _by_tier(list(draft.tensors.values()), tiers)
    if (cap := sharding.max_size) is not None:
        groups = [
            part
            for g in groups
            for part in _split_by_size(draft.metadata, g, cap, starts_set=False)
        ]
    first, *others = _numbered(draft, sharding.out_path, [[], *groups])
    positions = {name: i for i, name in enumerate(draft.source.tensors)}
    on_storage = ("cold", "table") if split.placement.is_cold("table") else ("cold",)

    def writing_order(shard: GgufFile) -> tuple[bool, int]:
        names = [tensor.name for tensor in shard.tensors]
        return tiers[names[0]] == "hot", max(positions.get(name, 0) for name in names)

    shards = [replace(first, holds="metadata")]
    for shard in sorted(others, key=writing_order):
        tier = tiers[shard.tensors[0].name]
        folder = sharding.cold_folder if tier in on_storage else None
        shards.append(replace(shard, folder=folder, holds=_TIERS[tier]))
    return shards


def _by_tier(tensors: _Group, tiers: Mapping[str, str]) -> list[_Group]:
    groups = ([t for t in tensors if tiers[t.name] == tier] for tier in _TIERS)
    return [group for group in groups if group]


def _reusing_shards(draft: Draft, tiers: Mapping[str, str]) -> list[_Group] | None:
    """Group the tensors by tier so that some source shards can be linked, or else return None.

    A shard's header holds its number and the shard count, so it can be linked only if both stay the
    same. Each source shard after the first whose tensors are unchanged and all of one tier keeps
    its number. The remaining tensors are divided among the remaining numbers.
    """
    if len(draft.tensors) != len(draft.source.tensors):
        return None
    slots: list[_Group | None] = []
    for shard in draft.source.shards[1:]:
        copies = list(map(OutTensor.copy_of, shard.tensors))
        unchanged = all(draft.tensors.get(tensor.name) == tensor for tensor in copies)
        slots.append(copies if unchanged and len({tiers[t.name] for t in copies}) == 1 else None)
    kept = {tensor.name for slot in slots for tensor in slot or ()}
    rest = _by_tier([t for t in draft.tensors.values() if t.name not in kept], tiers)
    if not kept or not len(rest) <= slots.count(None) <= sum(map(len, rest)):
        return None
    while len(rest) < slots.count(None):  # Halve the largest group that has several tensors.
        sizes = [sum(t.nbytes + 1 for t in group) if len(group) > 1 else 0 for group in rest]
        i = sizes.index(max(sizes))
        rest[i : i + 1] = rest[i][: len(rest[i]) // 2], rest[i][len(rest[i]) // 2 :]
    groups = [slot or rest.pop(0) for slot in slots]
    return None if any(tiers[group[0].name] == "table" for group in groups[:-1]) else groups


def _with_ids(shards: list[GgufFile], draft: Draft, donor: Tensor | None) -> list[GgufFile]:
    """Give each shard an id, by which a mix-up of sets is detected. llama.cpp checks only names.

    An id is in the header, which is written before the tensor data and so cannot hash that data. It
    hashes the inputs instead: the source's tensors and the new types, but no metadata. The first
    shard's id is the sum of the others. A shard that is unchanged from the source keeps its id, or
    its lack of one, so that it can still be linked when only keys are edited.
    """
    if len(shards) == 1:
        return shards
    source = draft.source
    first, *others = sorted(shards, key=lambda shard: shard.path)
    origins = [*source.tensors.values(), *([donor] if donor else [])]
    origin_digest = functools.cache(lambda: _digest_sample(origins))
    kept: dict[Path, int] = {}
    if len(shards) == len(source.shards):
        for new, old in zip(others, source.shards[1:], strict=True):
            if list(new.tensors) == list(map(OutTensor.copy_of, old.tensors)):
                kept[new.path] = shard_id(old)
    if len(kept) == len(others):
        kept[first.path] = sum_of_ids(kept.values())

    def id_of(shard: GgufFile, run: WriteContext) -> int:
        if shard.path in kept:
            return kept[shard.path]
        if shard is first:
            return sum_of_ids(id_of(other, run) for other in others)
        copied = all(isinstance(tensor.content, SourceRange) for tensor in shard.tensors)
        tensors = [(t.name, list(t.shape), t.type.id, t.signature) for t in shard.tensors]
        facts = [origin_digest(), run.state.table_id, "" if copied else __version__, tensors]
        return int.from_bytes(blake3(json.dumps(facts).encode()).digest(SHARD_ID_BYTES), "little")

    def with_id(shard: GgufFile) -> GgufFile:
        keys = {key: value for key, value in shard.metadata.items() if key != SHARD_ID}
        if shard.path in kept:
            known = {SHARD_ID: _id_value(kept[shard.path])} if kept[shard.path] else {}
            return replace(shard, metadata=keys | known)
        computed = {SHARD_ID: lambda run: _id_value(id_of(shard, run))}
        return replace(shard, metadata=keys | {SHARD_ID: _id_value(0)}, computed_keys=computed)

    return list(map(with_id, shards))


def _id_value(number: int) -> Value:
    return Value.of(Kind.U64, number)


def _digest_sample(tensors: Sequence[Tensor]) -> str:
    """Hash a sample of the tensors that includes the start of each, independently of sharding.

    If two sources differ only outside the sample, only a manifest can tell their outputs apart.
    """
    stride = _PIECE_BYTES * max(ceil_div(sum(t.nbytes for t in tensors), SAMPLE_BYTES), 1)
    digests = []
    with plain_opener() as opener:
        for tensor in tensors:
            hasher = blake3(json.dumps([tensor.name, tensor.type.id]).encode())
            for start in range(tensor.offset, tensor.end, stride):
                size = min(_PIECE_BYTES, tensor.end - start)
                hasher.update(opener(tensor.path).read(start, size))
            digests.append(hasher.digest())
    return blake3(b"".join(sorted(digests))).hexdigest()
