"""Metadata values. They stay as the file's bytes, and are decoded only when asked for."""

import enum
import struct
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any


class Kind(enum.IntEnum):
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


STRUCT_CODES = dict(zip(Kind, "BbHhIif?  Qqd", strict=True))
del STRUCT_CODES[Kind.STRING], STRUCT_CODES[Kind.ARRAY]
INTEGER_KINDS = frozenset(STRUCT_CODES) - {Kind.F32, Kind.F64, Kind.BOOL}
_ARRAY_HEAD = struct.Struct("<IQ")


def to_text(raw: bytes) -> str:
    """Files may hold invalid UTF-8. `encode_string` gives such bytes back unchanged."""
    return raw.decode(errors="surrogateescape")


def encode_string(text: str) -> bytes:
    raw = text.encode(errors="surrogateescape")
    return len(raw).to_bytes(8, "little") + raw


@dataclass(frozen=True)
class Value:
    kind: Kind
    raw: bytes  # what follows the kind in the file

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
        """The kind of an array's items, or of a scalar itself."""
        return Kind(_ARRAY_HEAD.unpack_from(self.raw)[0]) if self.kind is Kind.ARRAY else self.kind

    @property
    def count(self) -> int:
        return int(_ARRAY_HEAD.unpack_from(self.raw)[1]) if self.kind is Kind.ARRAY else 1

    @property
    def type_name(self) -> str:
        name = self.item_kind.name.lower()
        return f"{name}[{self.count}]" if self.kind is Kind.ARRAY else name

    def decode(self) -> Any:
        """A number, a bool, a str, or a list of them."""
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
        """The value if it is short, or else words that describe it."""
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
