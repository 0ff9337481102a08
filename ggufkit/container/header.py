"""One GGUF file's header: read without touching tensor data, and written back.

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
    size: int  # without padding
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
    """The header, without padding, of a file that holds `tensors` in this order."""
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
    """From the first bytes of a GGUF file of that size."""
    return _Parser(path, start, file_size).parse()


def read_header(path: Path, as_finished: Path | None = None) -> Header:
    """Parse a header and check it against the rules that every reader enforces.

    With `as_finished` the data may be cut off, and the header is that of the whole file there.
    """
    with open(path, "rb") as file:
        file_size = os.fstat(file.fileno()).st_size
        diagnose.require_gguf(path, file.read(512))
        length = min(file_size, MAX_HEADER_BYTES)
        with mmap.mmap(file.fileno(), length, access=mmap.ACCESS_READ) as data:
            header = _Parser(as_finished or path, data, file_size, whole=not as_finished).parse()
        file.seek(min(header.end, file_size))
        after_padding = file.read(4)
        file.seek(header.size)
        if after_padding == MAGIC or (not header.tensors and file.read(4) == MAGIC):
            raise diagnose.joined_shards(path)
    return header


def require_llama_cpps_limits(tensor: Tensor) -> None:
    if _length(tensor.name) > MAX_NAME_BYTES:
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


def _length(name: str) -> int:
    return len(name.encode(errors="surrogateescape"))


_Entry = tuple[str, tuple[int, ...], TensorType, int]  # name, shape, type, offset in the data


class _Parser:
    def __init__(
        self, path: Path, data: mmap.mmap | bytes, file_size: int, whole: bool = True
    ) -> None:
        self.path, self.data, self.file_size, self.whole = path, data, file_size, whole
        self.at = len(MAGIC)
        self.strings = 0

    def parse(self) -> Header:
        version = self.number(_U32)
        n_tensors = self.limited(self.number(_U64), MAX_TENSORS, "tensors")
        metadata: dict[str, Value] = {}
        for _ in range(self.limited(self.number(_U64), MAX_KEYS, "keys")):
            key = self.string()
            if not key or key in metadata:
                raise self.broken("key.name", f"the key {key!r} is empty or occurs twice")
            metadata[key] = self.value(key)
        entries = [self.entry() for _ in range(n_tensors)]
        tensors = self.place(entries, alignment := self.alignment(metadata))
        size = self.file_size
        if tensors and tensors[-1].end > size:
            if self.whole:
                raise diagnose.cut_off(self.path, size, tensors[-1].end)
            size = round_up(tensors[-1].end, alignment)
        self.limited(size, MAX_FILE_BYTES, "bytes")
        return Header(self.path, version, metadata, tensors, self.at, size)

    def broken(self, rule: str, cause: str) -> ModelError:
        return ModelError(rule, f"{self.path} is damaged: {cause}", "Download or convert it again")

    def limited(self, count: int, limit: int, what: str) -> int:
        if count > limit:
            raise self.broken("file.limit", f"it claims {count:,} {what}; the limit is {limit:,}")
        return count

    def skip(self, size: int) -> int:
        """Step over `size` bytes, and return where they start."""
        start, self.at = self.at, self.at + size
        if self.at > MAX_HEADER_BYTES:
            limit = format_size(MAX_HEADER_BYTES)
            raise self.broken("file.limit", f"its header runs past the limit of {limit}")
        if self.at > self.file_size:
            raise diagnose.cut_off(self.path, self.file_size, None)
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
            raise self.broken("key.type", f"the key {key!r} has the unknown value type {number}")
        return Kind(number)

    def value(self, key: str) -> Value:
        kind = item_kind = self.kind(key)
        start, count = self.at, 1
        if kind is Kind.ARRAY:
            item_kind, count = self.kind(key), self.number(_U64)
        if item_kind is Kind.ARRAY:
            raise self.broken("key.type", f"the key {key!r} is an array of arrays")
        if item_kind is Kind.STRING:
            self.skip_strings(count)
        else:
            self.skip(count * struct.calcsize(f"<{STRUCT_CODES[item_kind]}"))
        return Value(kind, self.data[start : self.at])

    def skip_strings(self, count: int) -> None:
        self.strings = self.limited(self.strings + count, MAX_STRINGS, "strings")
        at, data, length = self.at, self.data, _U64.unpack_from
        try:
            for _ in range(count):  # the one hot loop of opening a model
                at += 8 + length(data, at)[0]
        except (struct.error, OverflowError):
            at += 8
        self.skip(at - self.at)

    def alignment(self, metadata: Metadata) -> int:
        if ALIGNMENT_KEY in metadata and metadata[ALIGNMENT_KEY].kind is not Kind.U32:
            raise self.broken("file.alignment", f"{ALIGNMENT_KEY} is not a u32")
        alignment = alignment_of(metadata)
        if alignment.bit_count() != 1:
            raise self.broken("file.alignment", f"its alignment {alignment} is no power of two")
        return self.limited(alignment, MAX_ALIGNMENT, "bytes of alignment")

    def entry(self) -> _Entry:
        name = self.string()
        if _length(name) > _MAX_FOREIGN_NAME_BYTES:
            raise self.broken("tensor.name", f"the name {name[:80]!r} has {_length(name):,} bytes")
        dims = self.number(_U32)
        if dims > _MAX_FOREIGN_DIMS:
            raise self.broken("tensor.shape", f"{name} has {dims:,} dimensions")
        shape = tuple(self.number(_U64) for _ in range(dims))
        if math.prod(max(extent, 1) for extent in shape) >= 1 << 63:
            raise self.broken("tensor.shape", f"{name} has an impossible shape")
        tensor_type = type_by_id(self.number(_U32))
        if tensor_type.known and not tensor_type.fits(shape[0] if shape else 1):
            cause = f"the rows of {name} are not whole blocks of {tensor_type.name}"
            raise self.broken("tensor.shape", cause)
        return name, shape, tensor_type, self.number(_U64)

    def place(self, entries: list[_Entry], alignment: int) -> tuple[Tensor, ...]:
        """The layout rule: tensors follow each other in table order, each one padded."""
        data_start = round_up(self.at, alignment)
        if entries and entries[0][3] != 0:
            raise self.broken("tensor.offset", f"there is a gap before {entries[0][0]}")
        tensors: dict[str, Tensor] = {}
        for i, (name, shape, tensor_type, offset) in enumerate(entries):
            if name in tensors:
                raise self.broken("tensor.name", f"the tensor {name} occurs twice")
            last = i == len(entries) - 1
            room = (self.file_size - data_start if last else entries[i + 1][3]) - offset
            nbytes = tensor_type.nbytes(shape) if tensor_type.known else max(room, 0)
            if not last and room != round_up(nbytes, alignment):
                raise diagnose.wrong_size(self.path, name, tensor_type.name, nbytes, room)
            tensors[name] = Tensor(name, shape, tensor_type, nbytes, self.path, data_start + offset)
        return tuple(tensors.values())
