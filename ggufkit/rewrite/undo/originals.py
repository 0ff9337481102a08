"""What is kept of each source file, so that it can be rebuilt to the byte.

It is only what the output lacks. For a GGUF file that is the order of its keys, the values that
changed, its list of tensors, and any padding that is not zeros. `store/confidential.py` decides
whether that goes into the manifest or into an undo file.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from ggufkit.container.files import File
from ggufkit.container.header import Header, alignment_of
from ggufkit.container.metadata import Kind, Metadata, Value
from ggufkit.container.types import TensorType, type_by_id
from ggufkit.errors import UsageError
from ggufkit.store.confidential import pack, unpack
from ggufkit.units import MIB, format_size, round_up

MAX_TRAILER = 16 * MIB


def describe_gguf(header: Header, kept: Metadata) -> dict[str, Any]:
    """`kept` is the output's metadata, which need not be stored twice."""
    return {
        "name": header.path.name,
        "version": header.version,
        "keys": [
            [key] if kept.get(key) == value else [key, value.kind, pack(value.raw)]
            for key, value in header.metadata.items()
        ],
        "tensors": [[t.name, t.shape, t.type.id, t.nbytes] for t in header.tensors],
        "gaps": [[offset, pack(gap)] for offset, gap in _unusual_gaps(header).items()],
    }


def describe_bytes(path: Path) -> dict[str, Any]:
    return {"name": path.name, "bytes": pack(path.read_bytes())}


def _unusual_gaps(header: Header) -> dict[int, bytearray]:
    if (trailer := header.file_size - header.end) > MAX_TRAILER:
        raise UsageError(
            f"{header.path} has {format_size(trailer)} after its last tensor, which would be lost",
            f"If they are not needed, cut a copy of the file to {header.end:,} bytes",
        )
    filled = [tensor for tensor in header.tensors if tensor.nbytes]
    starts = [header.size, *(tensor.end for tensor in filled)]
    stops = [*(tensor.offset for tensor in filled), header.file_size]
    alignment, gaps = alignment_of(header.metadata), {}
    with File(header.path) as file:
        for start, stop in zip(starts, stops, strict=True):
            if (gap := file.read(start, stop - start)) != bytes(round_up(start, alignment) - start):
                gaps[start] = gap
    return gaps


@dataclass(frozen=True)
class Original:
    version: int
    metadata: Metadata
    tensors: list[tuple[str, tuple[int, ...], TensorType, int]]
    gaps: Mapping[int, bytes]


class _Stored(msgspec.Struct):
    version: int
    keys: list[list[Any]]  # a name; and if the output lacks its value, a kind and packed bytes
    tensors: list[tuple[str, tuple[int, ...], int, int]]
    gaps: list[tuple[int, str]]


def read_original(entry: Mapping[str, Any], kept: Metadata) -> Original:
    stored = msgspec.convert(entry, _Stored)
    return Original(
        stored.version,
        {
            key: Value(Kind(value[0]), unpack(value[1])) if value else kept[key]
            for key, *value in stored.keys
        },
        [(name, shape, type_by_id(kind), size) for name, shape, kind, size in stored.tensors],
        {offset: unpack(gap) for offset, gap in stored.gaps},
    )
