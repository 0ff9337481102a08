"""Dealing tensors out to files."""

from collections.abc import Sequence
from pathlib import Path

from ggufkit.container.header import ALIGNMENT_KEY, alignment_of, encode_header
from ggufkit.container.metadata import Kind, Metadata, Value
from ggufkit.container.model import SHARD_ID, SPLIT_KINDS, Model, shard_paths, split_keys
from ggufkit.container.tensors import parts_of
from ggufkit.errors import UsageError
from ggufkit.rewrite.output.streams import GgufFile, OutTensor
from ggufkit.units import format_size, round_up


def as_in_source(
    model: Model, main: Path, metadata: Metadata, tensors: Sequence[OutTensor]
) -> list[GgufFile]:
    """Each tensor stays in its shard, and each shard keeps its own keys, less any removed ones."""
    removed = model.metadata.keys() - metadata.keys()
    home = {t.name: i for i, shard in enumerate(model.shards) for t in shard.tensors}
    home |= {p.name: home[t.name] for t in model.tensors.values() for p in parts_of(model, t)}
    files = []
    for i, path in enumerate(shard_paths(main, len(model.shards))):
        held = model.shards[i].metadata if i else metadata
        keys = {key: value for key, value in held.items() if key not in removed}
        if len(model.shards) > 1 and len(tensors) != len(model.tensors):
            keys |= split_keys(i, len(model.shards), len(tensors))
        own = [tensor for tensor in tensors if home.get(tensor.name, 0) == i]
        files.append(GgufFile(path, keys, own, model.shards[i].version))
    return files


def numbered(
    main: Path, metadata: Metadata, groups: Sequence[Sequence[OutTensor]], version: int
) -> list[GgufFile]:
    """One shard for each group; or for one group, a plain file."""
    if len(groups) > 0xFFFF:
        raise UsageError(
            f"that makes {len(groups):,} shards, of 65,535 at most", "Raise --max-size"
        )
    total = sum(map(len, groups))
    return [
        GgufFile(path, _shard_keys(metadata, i, len(groups), total), group, version)
        for i, (path, group) in enumerate(zip(shard_paths(main, len(groups)), groups, strict=True))
    ]


def by_size(metadata: Metadata, tensors: Sequence[OutTensor], cap: int) -> list[list[OutTensor]]:
    """Consecutive tensors, grouped so that no file exceeds `cap` bytes, header and all."""
    if GgufFile(Path(), _shard_keys(metadata, 0, 1, 0), tensors).work <= cap:
        return [list(tensors)]
    return _cut(metadata, tensors, cap, shard=0)


def within(
    metadata: Metadata, groups: Sequence[Sequence[OutTensor]], cap: int
) -> list[list[OutTensor]]:
    """The groups that follow a shard of metadata, cut further where they exceed `cap`."""
    return [piece for group in groups for piece in _cut(metadata, group, cap, shard=1)]


def _cut(
    metadata: Metadata, tensors: Sequence[OutTensor], cap: int, shard: int
) -> list[list[OutTensor]]:
    alignment = alignment_of(metadata)

    def size(header: int, data: int) -> int:
        return round_up(header, alignment) + data

    empty = len(encode_header({}, []))
    costs = [(len(encode_header({}, [t])) - empty, round_up(t.nbytes, alignment)) for t in tensors]
    first, later = (len(encode_header(_shard_keys(metadata, i, 2, 0), [])) for i in (0, 1))
    needs = [(size(later + h, d), t.name) for t, (h, d) in zip(tensors, costs, strict=True)]
    least, culprit = max([(size(first, 0), "the metadata"), *needs])
    if least > cap:
        raise too_big(culprit, least, cap)
    groups: list[list[OutTensor]] = [[]]
    header, data = later if shard else first, 0
    for tensor, (entry, nbytes) in zip(tensors, costs, strict=True):
        if size(header + entry, data + nbytes) > cap:
            groups.append([])
            header, data = later, 0
        groups[-1].append(tensor)
        header, data = header + entry, data + nbytes
    return groups


def too_big(what: str, size: int, cap: int) -> UsageError:
    return UsageError(
        f"{what} cannot be cut, and needs a file of {format_size(size)}, which is over "
        f"--max-size {format_size(cap)}. The least that works for it is --max-size {size}"
    )


def _shard_keys(metadata: Metadata, number: int, count: int, tensors: int) -> dict[str, Value]:
    """The id only holds its place here, until `shard_ids.bound` sets it."""
    if number:  # alignment is per file, and a fork's tensors were sized with it
        keys = {key: value for key, value in metadata.items() if key == ALIGNMENT_KEY}
    else:
        keys = {key: value for key, value in metadata.items() if key not in SPLIT_KINDS}
    if count == 1:
        return keys
    return keys | split_keys(number, count, tensors) | {SHARD_ID: Value.of(Kind.U64, 0)}
