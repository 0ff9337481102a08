"""Reading and writing the header of one GGUF file. Tensor data is never touched.

"GGUF" | u32 version | u64 tensors | u64 keys
for each key:     string name | u32 kind | value
for each tensor:  string name | u32 dims | u64 extent[dims] | u32 type | u64 offset
zeros up to the alignment | each tensor's data, padded to the alignment
"""

import math
import mmap
import os
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from ggufkit.container import diagnose
from ggufkit.container.metadata import (
    STRUCT_CODES,
    Keys,
    Kind,
    Metadata,
    Value,
    encode_string,
    to_text,
)
from ggufkit.container.types import TensorType, type_by_id
from ggufkit.errors import ModelError
from ggufkit.units import MIB, format_size, round_up

MAGIC = b"GGUF"
ALIGNMENT_KEY = "general.alignment"
DEFAULT_ALIGNMENT = 32
MAX_HEADER_BYTES = 256 * MIB  # real headers reach 16 MiB
MAX_FILE_BYTES = 1 << 46
MAX_KEYS = 1 << 16
MAX_TENSORS = 1 << 17
MAX_STRINGS = 1 << 23  # in all arrays together
MAX_ALIGNMENT = 16 * MIB
MAX_NAME_BYTES, MAX_DIMS = 63, 4  # in llama.cpp. Diffusion models exceed both
_MAX_FOREIGN_NAME_BYTES, _MAX_FOREIGN_DIMS = 1024, 8
_U32, _U64 = struct.Struct("<I"), struct.Struct("<Q")


class TensorShape(Protocol):
    """What a header says of a tensor, apart from where it lies."""

    @property
    def name(self) -> str: ...
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def type(self) -> TensorType: ...
    @property
    def nbytes(self) -> int: ...


@dataclass(frozen=True)
class TensorSpec:
    """A tensor that is not in any file yet."""

    name: str
    shape: tuple[int, ...]
    type: TensorType

    @property
    def nbytes(self) -> int:
        return self.type.nbytes(self.shape)


@dataclass(frozen=True)
class Tensor:
    """A tensor in a file. `shape` is in ggml's order: the row width comes first."""

    name: str
    shape: tuple[int, ...]
    type: TensorType
    nbytes: int  # for a fork's type, the distance to the next tensor
    path: Path
    offset: int  # from the start of the file

    @property
    def width(self) -> int:
        return self.shape[0] if self.shape else 1

    @property
    def rows(self) -> int:
        return math.prod(self.shape[1:])

    @property
    def row_bytes(self) -> int:
        return self.type.nbytes([self.width])

    @property
    def end(self) -> int:
        return self.offset + self.nbytes


@dataclass(frozen=True)
class Header:
    path: Path
    version: int
    metadata: Metadata
    tensors: tuple[Tensor, ...]
    size: int  # of the header, without padding
    file_size: int

    @property
    def keys(self) -> Keys:
        return Keys(self.path, self.metadata)

    @property
    def end(self) -> int:
        """Where the last tensor and its padding end. llama.cpp ignores what follows."""
        last = self.tensors[-1].end if self.tensors else self.size
        return round_up(last, alignment_of(self.metadata))


def alignment_of(metadata: Metadata) -> int:
    return int(metadata[ALIGNMENT_KEY].decode()) if ALIGNMENT_KEY in metadata else DEFAULT_ALIGNMENT


def encode_header(metadata: Metadata, tensors: Sequence[TensorShape], version: int = 3) -> bytes:
    """Return the header, without padding, of a file that holds `tensors` in this order."""
    parts = [MAGIC, struct.pack("<IQQ", version, len(tensors), len(metadata))]
    for key, value in metadata.items():
        parts += [encode_string(key), _U32.pack(value.kind), value.raw]
    offset, alignment = 0, alignment_of(metadata)
    for tensor in tensors:
        dims = len(tensor.shape)
        fields = struct.pack(f"<I{dims}QIQ", dims, *tensor.shape, tensor.type.id, offset)
        parts += [encode_string(tensor.name), fields]
        offset += round_up(tensor.nbytes, alignment)
    return b"".join(parts)


class MoreNeededError(Exception):
    """The header goes on beyond the bytes that were given."""


def parse_header(path: Path, start: bytes, file_size: int) -> Header:
    """Parse a header from the first bytes of a file, or raise MoreNeededError."""
    return _HeaderParser(path, start, file_size).parse()


def read_header(path: Path, as_finished: Path | None = None) -> Header:
    """Parse a header and check it against the rules that every reader enforces.

    For an unfinished download, `as_finished` is its final path. The data may then be cut off, and
    the header describes the file as it will be.
    """
    with open(path, "rb") as file:
        file_size = os.fstat(file.fileno()).st_size
        diagnose.require_gguf(path, file.read(512))
        length = min(file_size, MAX_HEADER_BYTES)
        with mmap.mmap(file.fileno(), length, access=mmap.ACCESS_READ) as data:
            header = _HeaderParser(
                as_finished or path, data, file_size, whole=not as_finished
            ).parse()
        file.seek(min(header.end, file_size))
        after_padding = file.read(4)
        file.seek(header.size)
        if after_padding == MAGIC or (not header.tensors and file.read(4) == MAGIC):
            raise diagnose.joined_shards_error(path)
    return header


def require_llama_cpps_limits(tensor: Tensor) -> None:
    """Refuse a tensor whose name is too long, or that has too many dimensions, for llama.cpp."""
    if _utf8_length(tensor.name) > MAX_NAME_BYTES:
        rule, cause = "tensor.name", f"has a name of over {MAX_NAME_BYTES} bytes"
    elif len(tensor.shape) > MAX_DIMS:
        rule, cause = "tensor.shape", f"has {len(tensor.shape)} dimensions, over {MAX_DIMS}"
    else:
        return
    raise ModelError(
        rule,
        f"{tensor.path}: {tensor.name[:80]!r} {cause}, and llama.cpp cannot read that",
        "Convert it again, or use the tools of the program that it was made for",
    )


def _utf8_length(name: str) -> int:
    return len(name.encode(errors="surrogateescape"))


_Entry = tuple[str, tuple[int, ...], TensorType, int]  # name, shape, type, offset in the data


class _HeaderParser:
    """Reads a header front to back. Every count is held to a limit before it is used."""

    def __init__(
        self, path: Path, data: mmap.mmap | bytes, file_size: int, whole: bool = True
    ) -> None:
        self.path, self.data, self.file_size, self.whole = path, data, file_size, whole
        self.at = len(MAGIC)
        self.strings = 0

    def parse(self) -> Header:
        version = self.number(_U32)
        n_tensors = self.require_at_most(self.number(_U64), MAX_TENSORS, "tensors")
        metadata: dict[str, Value] = {}
        for _ in range(self.require_at_most(self.number(_U64), MAX_KEYS, "keys")):
            key = self.string()
            if not key or key in metadata:
                raise self.damage_error("key.name", f"the key {key!r} is empty or occurs twice")
            metadata[key] = self.value(key)
        entries = [self.entry() for _ in range(n_tensors)]
        tensors = self.locate(entries, alignment := self.alignment(metadata))
        size = self.file_size
        if tensors and tensors[-1].end > size:
            if self.whole:
                raise diagnose.truncated_error(self.path, size, tensors[-1].end)
            size = round_up(tensors[-1].end, alignment)
        self.require_at_most(size, MAX_FILE_BYTES, "bytes")
        return Header(self.path, version, metadata, tensors, self.at, size)

    def damage_error(self, rule: str, cause: str) -> ModelError:
        return ModelError(rule, f"{self.path} is damaged: {cause}", "Download or convert it again")

    def require_at_most(self, count: int, limit: int, what: str) -> int:
        if count > limit:
            raise self.damage_error(
                "file.limit", f"it claims {count:,} {what}; the limit is {limit:,}"
            )
        return count

    def skip(self, size: int) -> int:
        """Step over `size` bytes, and return where they start."""
        start, self.at = self.at, self.at + size
        if self.at > MAX_HEADER_BYTES:
            limit = format_size(MAX_HEADER_BYTES)
            raise self.damage_error("file.limit", f"its header runs past the limit of {limit}")
        if self.at > self.file_size:
            raise diagnose.truncated_error(self.path, self.file_size, None)
        if self.at > len(self.data):
            raise MoreNeededError
        return start

    def number(self, layout: struct.Struct) -> int:
        return int(layout.unpack_from(self.data, self.skip(layout.size))[0])

    def string(self) -> str:
        start = self.skip(self.number(_U64))
        return to_text(self.data[start : self.at])

    def kind(self, key: str) -> Kind:
        number = self.number(_U32)
        if number > max(Kind):
            raise self.damage_error(
                "key.type", f"the key {key!r} has the unknown value type {number}"
            )
        return Kind(number)

    def value(self, key: str) -> Value:
        kind = item_kind = self.kind(key)
        start, count = self.at, 1
        if kind is Kind.ARRAY:
            item_kind, count = self.kind(key), self.number(_U64)
        if item_kind is Kind.ARRAY:
            raise self.damage_error("key.type", f"the key {key!r} is an array of arrays")
        if item_kind is Kind.STRING:
            self.skip_strings(count)
        else:
            self.skip(count * struct.calcsize(f"<{STRUCT_CODES[item_kind]}"))
        return Value(kind, self.data[start : self.at])

    def skip_strings(self, count: int) -> None:
        self.strings = self.require_at_most(self.strings + count, MAX_STRINGS, "strings")
        at, data, length = self.at, self.data, _U64.unpack_from
        try:
            for _ in range(count):  # the one hot loop of opening a model
                at += 8 + length(data, at)[0]
        except (struct.error, OverflowError):
            at += 8
        self.skip(at - self.at)

    def alignment(self, metadata: Metadata) -> int:
        if ALIGNMENT_KEY in metadata and metadata[ALIGNMENT_KEY].kind is not Kind.U32:
            raise self.damage_error("file.alignment", f"{ALIGNMENT_KEY} is not a u32")
        alignment = alignment_of(metadata)
        if alignment.bit_count() != 1:
            raise self.damage_error(
                "file.alignment", f"its alignment {alignment} is no power of two"
            )
        return self.require_at_most(alignment, MAX_ALIGNMENT, "bytes of alignment")

    def entry(self) -> _Entry:
        name = self.string()
        if _utf8_length(name) > _MAX_FOREIGN_NAME_BYTES:
            raise self.damage_error(
                "tensor.name", f"the name {name[:80]!r} has {_utf8_length(name):,} bytes"
            )
        dims = self.number(_U32)
        if dims > _MAX_FOREIGN_DIMS:
            raise self.damage_error("tensor.shape", f"{name} has {dims:,} dimensions")
        shape = tuple(self.number(_U64) for _ in range(dims))
        if math.prod(max(extent, 1) for extent in shape) >= 1 << 63:
            raise self.damage_error("tensor.shape", f"{name} has an impossible shape")
        tensor_type = type_by_id(self.number(_U32))
        if tensor_type.known and not tensor_type.fits(shape[0] if shape else 1):
            cause = f"the rows of {name} are not whole blocks of {tensor_type.name}"
            raise self.damage_error("tensor.shape", cause)
        return name, shape, tensor_type, self.number(_U64)

    def locate(self, entries: list[_Entry], alignment: int) -> tuple[Tensor, ...]:
        """Place the tensors in the file, checking that each follows the last one's padding."""
        data_start = round_up(self.at, alignment)
        if entries and entries[0][3] != 0:
            raise self.damage_error("tensor.offset", f"there is a gap before {entries[0][0]}")
        tensors: dict[str, Tensor] = {}
        for i, (name, shape, tensor_type, offset) in enumerate(entries):
            if name in tensors:
                raise self.damage_error("tensor.name", f"the tensor {name} occurs twice")
            last = i == len(entries) - 1
            room = (self.file_size - data_start if last else entries[i + 1][3]) - offset
            nbytes = tensor_type.nbytes(shape) if tensor_type.known else max(room, 0)
            if not last and room != round_up(nbytes, alignment):
                raise self.offset_error(name, tensor_type, nbytes, room)
            tensors[name] = Tensor(name, shape, tensor_type, nbytes, self.path, data_start + offset)
        return tuple(tensors.values())

    def offset_error(self, name: str, kind: TensorType, nbytes: int, room: int) -> ModelError:
        if room < 0:
            cause = f"{name} is not followed by the next tensor in the list"
        else:
            effect = "overlaps the next tensor" if room < nbytes else "leaves a gap"
            cause = f"{name} takes {nbytes:,} bytes as {kind.name} but has {room:,}, and {effect}"
        remedy = "This may be a fork's file: use that fork's tools, or a stock release"
        return ModelError("tensor.offset", f"{self.path}: {cause}", remedy)
