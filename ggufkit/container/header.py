"""Parse, check and encode the header of one GGUF file. Tensor data is never touched.

"GGUF" | u32 version | u64 tensor count | u64 key count
for each key:     string name | u32 value type | value
for each tensor:  string name | u32 dims | u64 shape[dims] | u32 ggml type | u64 offset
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

from ggufkit.container.diagnose import require_gguf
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
MAX_NAME_BYTES, MAX_DIMS = 1024, 8  # above llama.cpp's limits, which diffusion models exceed
_LLAMA_CPP_NAME_BYTES, _LLAMA_CPP_DIMS = 63, 4
_U32, _U64 = struct.Struct("<I"), struct.Struct("<Q")


class TensorShape(Protocol):
    """A tensor's name, shape, type and size in bytes, whether or not it is in a file yet."""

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
    """The name, shape and type of a tensor that has not been written yet."""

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
    nbytes: int  # for a type that only a fork of llama.cpp has, the distance to the next tensor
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
    size: int  # of the header in bytes, without padding
    file_size: int

    @property
    def keys(self) -> Keys:
        return Keys(self.path, self.metadata)

    @property
    def end(self) -> int:
        """The offset at which the last tensor's padding ends. llama.cpp ignores any later bytes."""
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
    """The header is longer than the bytes given to `parse_header`, so more must be fetched."""


def parse_header(path: Path, start: bytes, file_size: int) -> Header:
    """Parse a header from the first bytes of a file, or raise MoreNeededError."""
    return _HeaderParser(path, start, file_size).parse()


def read_header(path: Path, as_finished: Path | None = None) -> Header:
    """Read a GGUF file's header, and raise ModelError if it is malformed or the file is cut off.

    For an unfinished download, pass its final path as `as_finished`. Missing tensor data is then
    allowed, and the result has the path and size of the complete file.
    """
    # On Windows, mmap moves the file position, which a buffered reader would not notice.
    with open(path, "rb", buffering=0) as file:
        file_size = os.fstat(file.fileno()).st_size
        require_gguf(path, file.read(512))
        length = min(file_size, MAX_HEADER_BYTES)
        with mmap.mmap(file.fileno(), length, access=mmap.ACCESS_READ) as data:
            parser = _HeaderParser(as_finished or path, data, file_size)
            header = parser.parse(allow_missing_data=bool(as_finished))
        # Look for a second GGUF header. A file with no tensors may have no padding before it.
        file.seek(min(header.end, file_size))
        after_padding = file.read(4)
        file.seek(header.size)
        if after_padding == MAGIC or (not header.tensors and file.read(4) == MAGIC):
            raise ModelError(
                "file.joined",
                f"{path} is several shards joined with cat, but each shard is a GGUF file of its "
                "own",
                "Keep the original shards and name the first, or join them with `ggufkit merge`",
            )
    return header


def require_llama_cpps_limits(tensor: Tensor) -> None:
    """Refuse a tensor whose name is too long, or that has too many dimensions, for llama.cpp."""
    if _utf8_length(tensor.name) > _LLAMA_CPP_NAME_BYTES:
        rule, cause = "tensor.name", f"has a name of over {_LLAMA_CPP_NAME_BYTES} bytes"
    elif len(tensor.shape) > _LLAMA_CPP_DIMS:
        rule, cause = "tensor.shape", f"has {len(tensor.shape)} dimensions, over {_LLAMA_CPP_DIMS}"
    else:
        return
    raise ModelError(
        rule,
        f"{tensor.path}: {tensor.name[:80]!r} {cause}, and llama.cpp cannot read that",
        "Convert it again, or use the tools of the program that it was made for",
    )


def _utf8_length(name: str) -> int:
    return len(name.encode(errors="surrogateescape"))


_TensorInfo = tuple[str, tuple[int, ...], TensorType, int]  # name, shape, type, offset in the data


class _HeaderParser:
    """Parses a header front to back, checking every count against a limit before it is used."""

    def __init__(self, path: Path, data: mmap.mmap | bytes, file_size: int) -> None:
        self.path, self.data, self.file_size = path, data, file_size
        self.position = len(MAGIC)
        self.strings_seen = 0

    def parse(self, allow_missing_data: bool = False) -> Header:
        version = self.number(_U32)
        n_tensors = self.at_most(self.number(_U64), MAX_TENSORS, "tensors")
        metadata: dict[str, Value] = {}
        for _ in range(self.at_most(self.number(_U64), MAX_KEYS, "keys")):
            key = self.string()
            if not key or key in metadata:
                raise self.damaged("key.name", f"the key {key!r} is empty or occurs twice")
            metadata[key] = self.value(key)
        infos = [self.tensor_info() for _ in range(n_tensors)]
        alignment = self.alignment(metadata)
        tensors = self.place_tensors(infos, alignment)
        size = self.file_size
        if tensors and tensors[-1].end > size:
            if not allow_missing_data:
                raise self.truncated(f"it should have {tensors[-1].end:,}")
            size = round_up(tensors[-1].end, alignment)
        self.at_most(size, MAX_FILE_BYTES, "bytes")
        return Header(self.path, version, metadata, tensors, self.position, size)

    def damaged(self, rule: str, cause: str) -> ModelError:
        return ModelError(rule, f"{self.path} is damaged: {cause}", "Download or convert it again")

    def truncated(self, detail: str) -> ModelError:
        cause = f"{self.path} is cut off: it has {self.file_size:,} bytes, and {detail}"
        return ModelError("file.truncated", cause, "Finish or repeat the download")

    def at_most(self, count: int, limit: int, what: str) -> int:
        if count > limit:
            raise self.damaged("file.limit", f"it claims {count:,} {what}; the limit is {limit:,}")
        return count

    def skip(self, size: int) -> int:
        """Advance by `size` bytes, checking the bounds, and return the previous position."""
        start, self.position = self.position, self.position + size
        if self.position > MAX_HEADER_BYTES:
            limit = format_size(MAX_HEADER_BYTES)
            raise self.damaged("file.limit", f"its header runs past the limit of {limit}")
        if self.position > self.file_size:
            raise self.truncated("it ends inside its header")
        if self.position > len(self.data):
            raise MoreNeededError
        return start

    def number(self, layout: struct.Struct) -> int:
        return int(layout.unpack_from(self.data, self.skip(layout.size))[0])

    def string(self) -> str:
        start = self.skip(self.number(_U64))
        return to_text(self.data[start : self.position])

    def kind(self, key: str) -> Kind:
        if (number := self.number(_U32)) > max(Kind):
            raise self.damaged("key.type", f"the key {key!r} has the unknown value type {number}")
        return Kind(number)

    def value(self, key: str) -> Value:
        kind = item_kind = self.kind(key)
        start, count = self.position, 1
        if kind is Kind.ARRAY:
            item_kind, count = self.kind(key), self.number(_U64)
        if item_kind is Kind.ARRAY:
            raise self.damaged("key.type", f"the key {key!r} is an array of arrays")
        if item_kind is Kind.STRING:
            self.skip_strings(count)
        else:
            self.skip(count * struct.calcsize(f"<{STRUCT_CODES[item_kind]}"))
        return Value(kind, self.data[start : self.position])

    def skip_strings(self, count: int) -> None:
        self.strings_seen = self.at_most(self.strings_seen + count, MAX_STRINGS, "strings")
        # This is the one hot loop of opening a model, so bounds are checked only at its end.
        end, data, read_length = self.position, self.data, _U64.unpack_from
        try:
            for _ in range(count):
                end += 8 + read_length(data, end)[0]
        except (struct.error, OverflowError):
            end += 8  # A length field is out of bounds. Include it, so that `skip` raises.
        self.skip(end - self.position)

    def alignment(self, metadata: Metadata) -> int:
        if ALIGNMENT_KEY in metadata and metadata[ALIGNMENT_KEY].kind is not Kind.U32:
            raise self.damaged("file.alignment", f"{ALIGNMENT_KEY} is not a u32")
        alignment = alignment_of(metadata)
        if alignment.bit_count() != 1:
            raise self.damaged("file.alignment", f"its alignment {alignment} is no power of two")
        return self.at_most(alignment, MAX_ALIGNMENT, "bytes of alignment")

    def tensor_info(self) -> _TensorInfo:
        name = self.string()
        if (length := _utf8_length(name)) > MAX_NAME_BYTES:
            raise self.damaged("tensor.name", f"the name {name[:80]!r} has {length:,} bytes")
        if (dims := self.number(_U32)) > MAX_DIMS:
            raise self.damaged("tensor.shape", f"{name} has {dims:,} dimensions")
        shape = tuple(self.number(_U64) for _ in range(dims))
        if math.prod(max(extent, 1) for extent in shape) >= 1 << 63:
            raise self.damaged("tensor.shape", f"{name} has an impossible shape")
        tensor_type = type_by_id(self.number(_U32))
        if tensor_type.known and not tensor_type.fits(shape[0] if shape else 1):
            cause = f"the rows of {name} are not whole blocks of {tensor_type.name}"
            raise self.damaged("tensor.shape", cause)
        return name, shape, tensor_type, self.number(_U64)

    def place_tensors(self, infos: list[_TensorInfo], alignment: int) -> tuple[Tensor, ...]:
        """Give the tensors their file offsets, checking that there are no gaps or overlaps."""
        data_start = round_up(self.position, alignment)
        offsets = [offset for *_, offset in infos] + [self.file_size - data_start]
        if infos and offsets[0] != 0:
            raise self.damaged("tensor.offset", f"there is a gap before {infos[0][0]}")
        tensors: dict[str, Tensor] = {}
        for i, (name, shape, tensor_type, offset) in enumerate(infos):
            if name in tensors:
                raise self.damaged("tensor.name", f"the tensor {name} occurs twice")
            room = offsets[i + 1] - offset
            nbytes = tensor_type.nbytes(shape) if tensor_type.known else max(room, 0)
            if i < len(infos) - 1 and room != round_up(nbytes, alignment):
                raise self.offset_error(name, tensor_type.name, nbytes, room)
            tensors[name] = Tensor(name, shape, tensor_type, nbytes, self.path, data_start + offset)
        return tuple(tensors.values())

    def offset_error(self, name: str, type_name: str, nbytes: int, room: int) -> ModelError:
        if room < 0:
            cause = f"{name} is not followed by the next tensor in the list"
        else:
            effect = "overlaps the next tensor" if room < nbytes else "leaves a gap"
            cause = f"{name} takes {nbytes:,} bytes as {type_name} but has {room:,}, and {effect}"
        remedy = "This may be a fork's file: use that fork's tools, or a stock release"
        return ModelError("tensor.offset", f"{self.path}: {cause}", remedy)
