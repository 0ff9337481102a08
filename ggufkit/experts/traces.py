"""Routing traces of other runtimes, as a stream of pairs in the order that they were used.

llama.cpp:  "MCT1" | u32 layers | u32 used | u32 groups | the groups
            records of  i32 layer | i32 used | i32 n | i32 id[n]
Strata:     records of  i32 layer | i32 k | i32 id[k] | f32 weight[k]
CSV:        lines of    pos,layer,id,id,...

A runtime that is killed leaves its last record unfinished, and that record is passed over.
"""

import io
import struct
import zlib
from collections.abc import Iterator
from gzip import BadGzipFile
from pathlib import Path
from typing import IO

import numpy as np
import zstandard

from ggufkit.decoding import is_text, open_text
from ggufkit.errors import InputError
from ggufkit.experts.csv_traces import csv_records
from ggufkit.experts.order import Pairs
from ggufkit.experts.shape import MAX_BLOCKS, Experts
from ggufkit.job import progress
from ggufkit.text import streams

_MAX_IDS = 1 << 20  # in one record
_BATCH = 1 << 18
_DAMAGE = (EOFError, zlib.error, BadGzipFile, zstandard.ZstdError, struct.error)
_Record = tuple[int, tuple[int, ...]]  # a layer, and experts of it


def read_trace(path: Path, experts: Experts, encoding: str | None = None) -> Iterator[Pairs]:
    """The format goes by content, and gzip and zstd are unpacked. MTP blocks are left out."""
    if not path.is_file():
        raise InputError(f"{path} is not a file. Name a routing trace: MCT1, Strata or CSV")
    pairs: list[int] = []
    routed = set(experts.routed)
    with open(path, "rb") as file, progress("reading a trace", path.stat().st_size) as advance:
        try:
            stream = streams.decompressed(streams.Peekable(file, advance))
            for layer, ids in _records(stream, experts, path, encoding):
                if not 0 <= layer < experts.blocks or (layer < experts.layers) != (layer in routed):
                    raise ValueError(f"it routes in block {layer}, which has no experts")
                if stray := [each for each in ids if not 0 <= each < experts.count]:
                    raise ValueError(f"it picks expert {stray[0]}, and there are {experts.count}")
                if layer in routed:
                    pairs += [layer * experts.count + each for each in ids]
                if len(pairs) >= _BATCH:
                    yield np.array(pairs, np.int64)
                    pairs = []
        except _DAMAGE as error:
            raise InputError(f"{path} is damaged or cut off ({error}). Get it again") from None
        except ValueError as error:
            raise InputError(
                f"{path} is not a routing trace of this model: {error}. "
                "Record one with this model, in MCT1, Strata or CSV form"
            ) from None
    yield np.array(pairs, np.int64)


def _records(
    stream: streams.Peekable, experts: Experts, path: Path, encoding: str | None
) -> Iterator[_Record]:
    if stream.head.startswith(b"MCT1"):
        return _llama_cpp(io.BufferedReader(stream), experts)
    if is_text(stream.head, encoding):
        return csv_records(open_text(io.BufferedReader(stream), path, encoding), path)
    return _strata(io.BufferedReader(stream))


def _integers(file: IO[bytes], count: int) -> tuple[int, ...] | None:
    """None at the end of the file."""
    if not 0 <= count <= _MAX_IDS:
        raise ValueError(f"a record claims {count:,} numbers")
    data = file.read(4 * count)
    return struct.unpack(f"<{count}i", data) if len(data) == 4 * count else None


def _llama_cpp(file: IO[bytes], experts: Experts) -> Iterator[_Record]:
    *_, groups = struct.unpack("<4sIII", file.read(16))
    if groups > MAX_BLOCKS:
        raise ValueError(f"it claims {groups:,} groups of layers")
    for _ in range(groups):
        _, count, layers = struct.unpack("<III", file.read(12))
        if count != experts.count:
            raise ValueError(f"it has {count} experts in a layer, not {experts.count}")
        _integers(file, layers)
        (tensors,) = struct.unpack("<40xI", file.read(44))  # after two shares and three sizes
        _integers(file, 2 * tensors)
    while (head := _integers(file, 3)) and (ids := _integers(file, head[2])) is not None:
        yield head[0], ids


def _strata(file: IO[bytes]) -> Iterator[_Record]:
    while (head := _integers(file, 2)) and (both := _integers(file, 2 * head[1])) is not None:
        yield head[0], both[: head[1]]
