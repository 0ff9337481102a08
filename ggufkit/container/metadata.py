"""GGUF metadata values, and typed access to them by key.

A value is kept as the file's raw bytes and decoded on demand, so a copy is always byte-exact.
"""

import enum
import struct
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ggufkit.errors import ModelError


class Kind(enum.IntEnum):
    """The type of a metadata value, as GGUF numbers it."""

    U8 = 0
    I8 = 1
    U16 = 2
    I16 = 3
    U32 = 4
    I32 = 5
    F32 = 6
    BOOL = 7
    STRING = 8
    ARRAY = 9
    U64 = 10
    I64 = 11
    F64 = 12


_FIXED_SIZE_KINDS: list[Kind] = [kind for kind in Kind if kind not in (Kind.STRING, Kind.ARRAY)]
STRUCT_CODES = dict(zip(_FIXED_SIZE_KINDS, "BbHhIif?Qqd", strict=True))  # for `struct.pack`
INTEGER_KINDS = frozenset(STRUCT_CODES) - {Kind.F32, Kind.F64, Kind.BOOL}
_ARRAY_HEAD = struct.Struct("<IQ")  # the items' type, and their count


def to_text(raw: bytes) -> str:
    """Decode UTF-8 in such a way that `encode_string` restores even invalid bytes."""
    return raw.decode(errors="surrogateescape")


def encode_string(text: str) -> bytes:
    raw = text.encode(errors="surrogateescape")
    return len(raw).to_bytes(8, "little") + raw


@dataclass(frozen=True)
class Value:
    kind: Kind
    raw: bytes  # the bytes that follow the value's type in the file

    @classmethod
    def of(cls, kind: Kind, item: Any) -> "Value":
        if kind is Kind.STRING:
            return cls(kind, encode_string(item))
        return cls(kind, struct.pack(f"<{STRUCT_CODES[kind]}", item))

    @classmethod
    def array(cls, kind: Kind, items: Iterable[Any]) -> "Value":
        items = list(items)
        if kind is Kind.STRING:
            body = b"".join(map(encode_string, items))
        else:
            body = struct.pack(f"<{len(items)}{STRUCT_CODES[kind]}", *items)
        return cls(Kind.ARRAY, _ARRAY_HEAD.pack(kind, len(items)) + body)

    @property
    def item_kind(self) -> Kind:
        """The type of an array's items. For a scalar, this is the same as `kind`."""
        return Kind(_ARRAY_HEAD.unpack_from(self.raw)[0]) if self.kind is Kind.ARRAY else self.kind

    @property
    def count(self) -> int:
        return int(_ARRAY_HEAD.unpack_from(self.raw)[1]) if self.kind is Kind.ARRAY else 1

    @property
    def type_name(self) -> str:
        name = self.item_kind.name.lower()
        return f"{name}[{self.count}]" if self.kind is Kind.ARRAY else name

    def decode(self) -> Any:
        """Return the value as a number, a bool, a str, or a list of those."""
        start = _ARRAY_HEAD.size if self.kind is Kind.ARRAY else 0
        if self.item_kind is Kind.STRING:
            items = []
            for _ in range(self.count):
                end = start + 8 + int.from_bytes(self.raw[start : start + 8], "little")
                items.append(to_text(self.raw[start + 8 : end]))
                start = end
        else:
            layout = f"<{self.count}{STRUCT_CODES[self.item_kind]}"
            items = list(struct.unpack_from(layout, self.raw, start))
        return items if self.kind is Kind.ARRAY else items[0]

    def brief(self) -> Any:
        """Return the decoded value if it is short, or else its type and size, for display."""
        if len(self.raw) <= 600:
            return self.decode()
        return f"<{self.type_name}, {len(self.raw):,} bytes>"


Metadata = Mapping[str, Value]


def text(item: str) -> Value:
    return Value.of(Kind.STRING, item)


def u32(item: int) -> Value:
    return Value.of(Kind.U32, item)


def u64(item: int) -> Value:
    return Value.of(Kind.U64, item)


def value_or(metadata: Metadata, key: str, default: object) -> Any:
    """Return a key's value, or `default` if the key is absent or its type is not `default`'s.

    Unlike `Keys`, this never raises, which leaves a key of the wrong type for `validate` to report.
    """
    value = metadata[key].decode() if key in metadata else default
    return value if type(value) is type(default) else default


@dataclass(frozen=True)
class Keys:
    """Typed getters for the metadata keys that start with `prefix`.

    Each raises ModelError if the key has the wrong type, or is missing and no default was given.
    """

    path: Path
    metadata: Metadata
    prefix: str = ""

    def __contains__(self, key: str) -> bool:
        return self.prefix + key in self.metadata

    def under(self, prefix: str) -> "Keys":
        return replace(self, prefix=f"{self.prefix}{prefix}.")

    def integer(self, key: str, default: int | None = None) -> int:
        return int(self._get(key, default, INTEGER_KINDS, "an integer"))

    def number(self, key: str, default: float | None = None) -> float:
        return float(self._get(key, default, (Kind.F32, Kind.F64), "a float"))

    def flag(self, key: str, default: bool | None = None) -> bool:
        return bool(self._get(key, default, (Kind.BOOL,), "a bool"))

    def text(self, key: str, default: str | None = None) -> str:
        return str(self._get(key, default, (Kind.STRING,), "a string"))

    def integers(self, key: str, default: list[int] | None = None) -> list[int]:
        kinds = {*INTEGER_KINDS, Kind.BOOL}
        return list(self._get(key, default, kinds, "an array of integers", array=True))

    def numbers(self, key: str, default: list[float] | None = None) -> list[float]:
        return list(self._get(key, default, (Kind.F32, Kind.F64), "an array of floats", array=True))

    def texts(self, key: str, default: list[str] | None = None) -> list[str]:
        return list(self._get(key, default, (Kind.STRING,), "an array of strings", array=True))

    def per_layer(self, key: str, layers: int, default: int | None = None) -> list[int]:
        """Return one integer per layer. A scalar is repeated, and a short array is zero-padded."""
        value = self.metadata.get(self.prefix + key)
        if value is None or value.kind is not Kind.ARRAY:
            return [self.integer(key, default)] * layers
        return (self.integers(key) + [0] * layers)[:layers]

    def _get(
        self, key: str, default: Any, kinds: Collection[Kind], wanted: str, array: bool = False
    ) -> Any:
        name = self.prefix + key
        value = self.metadata.get(name)
        if value is None:
            if default is None:
                cause = f"{self.path} lacks the key {name}"
                raise ModelError("key.missing", cause, "Get a complete copy of the model")
            return default
        if value.item_kind not in kinds or array != (value.kind is Kind.ARRAY):
            raise ModelError(
                "key.type",
                f"{self.path}: the key {name} is {value.type_name}, not {wanted}",
                "Convert the model again, or correct the key with `ggufkit repack --set`",
            )
        return value.decode()
