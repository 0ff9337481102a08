"""Reading layouts and engine targets: TOML files that ship with ggufkit, or the user's own."""

import contextlib
import dataclasses
import json
import tomllib
from pathlib import Path
from typing import Any, TypeVar

from ggufkit.container.types import type_by_name
from ggufkit.decoding import encoding_of
from ggufkit.errors import InputError, UsageError
from ggufkit.store.layouts import Layout
from ggufkit.store.locate import ModelPath
from ggufkit.store.targets import Target
from ggufkit.units import MAX_PAGE_SIZE, PAGE_SIZE

VERSION = 1
T = TypeVar("T")
_PACKAGE = Path(__file__).parent.parent
# In a wheel they lie inside the package, and in a checkout beside it.
PRESETS = _PACKAGE / "layouts" if (_PACKAGE / "layouts").is_dir() else _PACKAGE.parent / "layouts"
_MAX_BYTES = 1 << 20
_MAX_READAHEAD_KIB = 1 << 22
_MEASURED = ("latency_ms", "queue_depth", "bandwidth_mb_s")
_WORDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text in quotes",
          tuple: "a list of names in quotes"}  # fmt: skip


def load_layout(name: ModelPath) -> Layout:
    path, fields = _read(name, "storage")
    if missing := [key for key in _MEASURED if key not in fields]:
        raise InputError(
            f"{path} does not give {', '.join(missing)}. Add that, or measure the drive with "
            "`ggufkit bench --write-layout`"
        )
    return layout_from(path, {"name": path.stem} | fields)


def layout_from(origin: object, fields: dict[str, Any]) -> Layout:
    layout = _build(Layout(""), origin, fields)
    for key in (*_MEASURED, "ram_gb_s", "vram_gb_s"):
        if not 1e-6 <= getattr(layout, key) <= 1e9:
            raise InputError(f"{origin}: {key} is {fields[key]}, and must be above 0 and finite")
    if layout.page_size.bit_count() != 1 or not PAGE_SIZE <= layout.page_size <= MAX_PAGE_SIZE:
        wanted = f"a power of two from {PAGE_SIZE} to {MAX_PAGE_SIZE}"
        raise InputError(f"{origin}: page_size is {layout.page_size}, and must be {wanted}")
    if layout.max_profiled_rows < 0:
        raise InputError(f"{origin}: max_profiled_rows is negative. Leave it out to set no cap")
    if not 0 <= layout.readahead_kib <= _MAX_READAHEAD_KIB:
        wanted = f"from 0 to {_MAX_READAHEAD_KIB}"
        raise InputError(f"{origin}: readahead_kib is {layout.readahead_kib}, and must be {wanted}")
    return layout


def layout_text(layout: Layout) -> str:
    fields = {"version": VERSION, "kind": "storage", **vars(layout)}
    del fields["name"]
    return "".join(f"{key} = {json.dumps(value)}\n" for key, value in fields.items())


def load_target(name: ModelPath) -> Target:
    path, fields = _read(name, "target")
    target = _build(Target(path.stem), path, fields)
    try:
        lists = {
            key: tuple(type_by_name(n).name for n in getattr(target, key))
            for key in ("types", "rejected_types")
        }
    except UsageError as error:
        raise InputError(f"{path}: {error}") from None
    return dataclasses.replace(target, types=lists["types"], rejected_types=lists["rejected_types"])


def preset_files(*names: ModelPath | None) -> list[Path]:
    """The user's own files among these."""
    return [Path(name) for name in names if name and Path(name).is_file()]


def _parse(path: Path) -> dict[str, Any]:
    with open(path, "rb") as file:
        data = file.read(_MAX_BYTES + 1)
    if len(data) > _MAX_BYTES or not (encoding := encoding_of(data)):
        raise InputError(f"{path} is not a small text file. Write it like those in {PRESETS}")
    text = data.decode("latin-1")
    with contextlib.suppress(UnicodeError):
        text = data.decode(encoding)
    try:
        return tomllib.loads("\n".join(text.splitlines()))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}. Correct that line") from None


def _read(name: ModelPath, kind: str) -> tuple[Path, dict[str, Any]]:
    noun = "storage layout" if kind == "storage" else kind
    shipped = {p.stem: p for p in sorted(PRESETS.glob("*.toml")) if _parse(p)["kind"] == kind}
    path = shipped.get(str(name).lower(), Path(name))
    if not path.is_file():
        raise InputError(f"{name} is no file, and no {noun} that ggufkit has: {', '.join(shipped)}")
    fields = _parse(path)
    if (version := fields.pop("version", VERSION)) != VERSION:
        remedy = "Upgrade ggufkit" if isinstance(version, int) else "Write it as a bare number"
        raise InputError(f"{path} says version {version!r}, and not {VERSION}. {remedy}")
    if (found := fields.pop("kind", kind)) != kind:
        raise InputError(
            f"{path} is of kind {found!r}, not a {noun}. Try one of {', '.join(shipped)}"
        )
    return path, fields


def _build(defaults: T, path: object, fields: dict[str, Any]) -> T:
    """Each field must have the type of its default. A misspelt one must not be passed over."""
    known, values = vars(defaults), {}
    for key, value in fields.items():
        if key not in known:
            raise InputError(
                f"{path} has the unknown field {key!r}. The fields are {', '.join(known)}"
            )
        wanted = type(known[key])
        if wanted is tuple and isinstance(value, list) and all(isinstance(x, str) for x in value):
            value = tuple(value)
        if type(value) is not wanted and (wanted, type(value)) != (float, int):
            raise InputError(f"{path}: {key} is {value!r}, and must be {_WORDS[wanted]}")
        values[key] = value
    return type(defaults)(**known | values)
