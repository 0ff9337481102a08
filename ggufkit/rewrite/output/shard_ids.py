"""Binding the shards of a set to each other. llama.cpp goes by their names and counts alone.

An id stands in its shard's header, and so comes before the tensors that it stands for. It is
therefore a digest of what they are made from: the source's tensors, and the new types. No key plays
a part, so a shard stays as it is when only keys are edited.
"""

import functools
import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from blake3 import blake3

from ggufkit.container.files import plain_opener
from ggufkit.container.header import Tensor
from ggufkit.container.metadata import Kind, Value
from ggufkit.container.model import SHARD_ID, SHARD_ID_BYTES, Model, shard_id, sum_of_ids
from ggufkit.container.tensors import TABLE
from ggufkit.rewrite.output.streams import Copied, GgufFile, OutTensor
from ggufkit.store.tasks import Run
from ggufkit.units import MIB, ceil_div
from ggufkit.version import __version__

# A source is read whole up to this size. Of a larger one, that much is read, evenly spaced.
SAMPLE_BYTES, _PIECE_BYTES = 128 * MIB, MIB // 16


def bound(shards: Sequence[GgufFile], source: Model, donor: Model | None) -> list[GgufFile]:
    """The same shards in the same order, each with its id.

    A shard that the source already has keeps its id, or its lack of one, so that it can be linked.
    `donor` is the model that the table is taken from, if any."""
    if len(shards) == 1:
        return list(shards)
    first, *others = sorted(shards, key=lambda shard: shard.path)
    tensors = [*source.tensors.values(), *([donor.tensors[TABLE]] if donor else [])]
    origin = functools.cache(lambda: _digest_of_sample(tensors))
    kept = _kept_ids(others, source)

    def id_of(shard: GgufFile, run: Run) -> int:
        if shard is first:
            return sum_of_ids(id_of(other, run) for other in others)
        if shard.path in kept:
            return kept[shard.path]
        return _new_id(shard, origin(), run.state.table_id)

    if len(kept) == len(others):
        kept[first.path] = sum_of_ids(kept.values())

    def with_id(shard: GgufFile) -> GgufFile:
        keys = {key: value for key, value in shard.metadata.items() if key != SHARD_ID}
        if shard.path in kept:
            known = {SHARD_ID: _value(kept[shard.path])} if kept[shard.path] else {}
            return replace(shard, metadata=keys | known)
        computed = {SHARD_ID: lambda run: _value(id_of(shard, run))}
        return replace(shard, metadata=keys | {SHARD_ID: _value(0)}, computed_keys=computed)

    return list(map(with_id, shards))


def _value(number: int) -> Value:
    return Value.of(Kind.U64, number)


def _kept_ids(others: Sequence[GgufFile], source: Model) -> dict[Path, int]:
    """By path, the ids of those shards after the first that are as they were in the source."""
    if len(others) != len(source.shards) - 1:
        return {}
    return {
        new.path: shard_id(old)
        for new, old in zip(others, source.shards[1:], strict=True)
        if list(new.tensors) == list(map(OutTensor.copy_of, old.tensors))
    }


def _new_id(shard: GgufFile, origin: str, table_id: str) -> int:
    """`table_id` is that of a paged table which the same run has written."""
    facts = [(t.name, list(t.shape), t.type.id, t.signature) for t in shard.tensors]
    copied = all(isinstance(tensor.content, Copied) for tensor in shard.tensors)
    encoder = "" if copied else __version__
    digest = blake3(json.dumps([origin, table_id, encoder, facts]).encode()).digest(SHARD_ID_BYTES)
    return int.from_bytes(digest, "little")


def _digest_of_sample(tensors: Sequence[Tensor]) -> str:
    """It covers the start of every tensor, and does not depend on the files that they lie in."""
    stride = _PIECE_BYTES * max(ceil_div(sum(t.nbytes for t in tensors), SAMPLE_BYTES), 1)
    digests = []
    with plain_opener() as opener:
        for tensor in tensors:
            hasher = blake3(json.dumps([tensor.name, tensor.type.id]).encode())
            for start in range(tensor.offset, tensor.end, stride):
                hasher.update(
                    opener(tensor.path).read(start, min(_PIECE_BYTES, tensor.end - start))
                )
            digests.append(hasher.digest())
    return blake3(b"".join(sorted(digests))).hexdigest()
