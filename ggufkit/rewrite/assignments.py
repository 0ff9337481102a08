"""`--set KEY=VALUE` and `--unset KEY`: what they ask. No key changes its type by accident."""

import contextlib
import json
import struct
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ggufkit.container.header import ALIGNMENT_KEY
from ggufkit.container.metadata import INTEGER_KINDS, Kind, Metadata, Value
from ggufkit.container.model import Structure
from ggufkit.decoding import read_text
from ggufkit.errors import UsageError
from ggufkit.rewrite.spelling import nearest_key
from ggufkit.table.format import PROFILE_PREFIX

_OURS = ("split.", "ggufkit.", ALIGNMENT_KEY)
_KINDS = {kind.name.lower(): kind for kind in Kind if kind is not Kind.ARRAY} | {"str": Kind.STRING}


def parse_assignments(
    edits: Iterable[str], metadata: Metadata, encoding: str | None = None
) -> dict[str, Value]:
    """Each edit is `KEY=VALUE`, `KEY:TYPE=VALUE` or `KEY=@FILE`. Arrays are written in JSON.

    Without a TYPE an existing key keeps its own, and a new one is a bool, u32, f32 or string.
    """
    values: dict[str, Value] = {}
    for edit in edits:
        name, equals, given = edit.partition("=")
        key, _, type_name = name.partition(":")
        if not key or not equals:
            raise UsageError(f"--set {edit!r} is not KEY=VALUE", "For example: general.name=Mine")
        if key.startswith(_OURS):
            raise UsageError(f"{key} describes the files themselves, and cannot be set")
        given = read_text(path, encoding) if (path := file_in(edit)) else given.removeprefix("@")
        kind, array = _type_of(type_name, metadata.get(key), given)
        try:
            value = _value(kind, array, given)
        except (ValueError, TypeError, OverflowError, struct.error):
            wanted = kind.name.lower() + ("[]" if array else "")
            raise UsageError(
                f"--set {key}: {given[:40]!r} is not a {wanted}",
                f"Correct the value, or name another type with {key}:TYPE=VALUE",
            ) from None
        if values.setdefault(key, value) != value:
            raise UsageError(f"--set gives {key} two values", "Give it one")
    return values


def parse_removals(
    keys: Iterable[str], model: Structure, assigned: Metadata, lack: str = ""
) -> tuple[str, ...]:
    """`lack` is how to say that a key is not there, if `model` stands for several."""
    removals = tuple(dict.fromkeys(keys))
    for key in removals:
        if key in assigned:
            raise UsageError(f"--set and --unset both name {key}", "Leave one of them out")
        if key.startswith(_OURS) and key != f"{PROFILE_PREFIX}.data":
            raise UsageError(f"{key} describes the files themselves, and cannot be unset")
        if key not in model.metadata:
            raise _absent(key, lack or f"{model.path} has no key", model.metadata)
    return removals


def _absent(key: str, lack: str, keys: Iterable[str]) -> UsageError:
    near = nearest_key(key, [each for each in keys if not each.startswith(_OURS)])
    hint = f"The nearest is {near}. Correct it, or leave it out" if near else "Leave it out"
    return UsageError(f"--unset: {lack} {key!r}. {hint}")


def key_of(edit: str) -> str:
    return edit.partition("=")[0].partition(":")[0]


def file_in(edit: str) -> Path | None:
    """The file of `KEY=@FILE`. `@@` stands for a value that starts with `@`."""
    given = edit.partition("=")[2]
    return Path(given[1:]) if given.startswith("@") and not given.startswith("@@") else None


def _type_of(name: str, old: Value | None, given: str) -> tuple[Kind, bool]:
    if name:
        if kind := [k for n, k in _KINDS.items() if n == name.lower().removesuffix("[]")]:
            return kind[0], name.endswith("[]")
        raise UsageError(f"{name!r} is no value type", f"Use {', '.join(_KINDS)}, or one with []")
    if old:
        return old.item_kind, old.kind is Kind.ARRAY
    with contextlib.suppress(ValueError):
        item = json.loads(given)
        if type(item) is int:
            return (Kind.U32 if 0 <= item < 1 << 32 else Kind.I64), False
        return {bool: Kind.BOOL, float: Kind.F32}.get(type(item), Kind.STRING), False
    return Kind.STRING, False


def _value(kind: Kind, array: bool, given: str) -> Value:
    if kind is Kind.STRING and not array:
        return Value.of(kind, given)
    items: Any = json.loads(given) if array else [json.loads(given.lower())]
    allowed = {Kind.STRING: (str,), Kind.BOOL: (bool,)}.get(kind, (int, float))
    allowed = (int,) if kind in INTEGER_KINDS else allowed
    if not isinstance(items, list) or any(type(item) not in allowed for item in items):
        raise TypeError
    return Value.array(kind, items) if array else Value.of(kind, items[0])
