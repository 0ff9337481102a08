"""Presets: TOML files that ship with ggufkit, or the user's own.

A preset is of one of two kinds: a storage layout, which describes a drive, or a target, which
describes an engine and is read by llamacpp/targets.py.
"""

import os
import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta

from ggufkit.decoding import read_text
from ggufkit.errors import InputError
from ggufkit.units import MAX_PAGE_SIZE, MIB, PAGE_SIZE

PresetName = str | os.PathLike[str]  # the name of a shipped preset, or the path of a file
T = TypeVar("T")

VERSION = 1
CUSTOM = "custom"  # Plans and reports get published, so they call a user's own layout this.
_PACKAGE = Path(__file__).parent
# In a wheel the presets lie inside the package, and in a checkout beside it.
PRESETS = _PACKAGE / "layouts" if (_PACKAGE / "layouts").is_dir() else _PACKAGE.parent / "layouts"
_REWRITE = f"Write it like those in {PRESETS}"

Count = Annotated[int, Meta(ge=1, le=10**9)]
Rate = Count | Annotated[float, Meta(ge=1e-6, le=1e9)]  # A whole number stays one, in a plan too.


@dataclass(frozen=True)
class Layout:
    """The speed of a class of storage, and of the memory above it. The defaults are NVMe's."""

    name: str
    description: str = ""
    latency_ms: Rate = 0.08  # of one small read
    queue_depth: Count = 32  # reads that it serves in that time
    bandwidth_mb_s: Rate = 3000.0
    page_size: int = PAGE_SIZE  # for a table that is paged for it
    max_profiled_rows: Annotated[int, Meta(ge=0)] = 0  # 0 sets no cap of its own
    ram_gb_s: Rate = 50.0
    vram_gb_s: Rate = 400.0
    readahead_kib: Annotated[int, Meta(ge=0, le=1 << 22)] = 128  # around a page fault


def load_layout(name: PresetName) -> Layout:
    path, fields = read_preset(name, "storage")
    required = ("latency_ms", "queue_depth", "bandwidth_mb_s")
    if missing := [key for key in required if key not in fields]:
        remedy = "Add that, or measure the drive with `ggufkit bench --write-layout`"
        raise InputError(f"{path} does not give {', '.join(missing)}", remedy)
    return layout_from(path, fields | {"name": path.stem if path.parent == PRESETS else CUSTOM})


def layout_from(origin: object, fields: Mapping[str, Any]) -> Layout:
    """Check a layout's fields and return it. `origin` names their source in messages."""
    layout = convert_fields(Layout, origin, fields)
    if layout.page_size.bit_count() != 1 or not PAGE_SIZE <= layout.page_size <= MAX_PAGE_SIZE:
        wanted = f"a power of two from {PAGE_SIZE} to {MAX_PAGE_SIZE}"
        raise InputError(f"{origin}: page_size is {layout.page_size}, and must be {wanted}")
    return layout


def layout_text(layout: Layout) -> str:
    """Return a layout as the text of a preset file."""
    fields = {key: value for key, value in vars(layout).items() if key != "name"}
    return msgspec.toml.encode({"version": VERSION, "kind": "storage", **fields}).decode()


def preset_files(*names: PresetName | None) -> list[Path]:
    """Return those of these names that are the user's own files, and so are inputs."""
    return [Path(name) for name in names if name and Path(name).is_file()]


def read_preset(name: PresetName, kind: str) -> tuple[Path, dict[str, Any]]:
    """Return the file that a preset's name stands for, and its fields but for version and kind."""
    noun = "storage layout" if kind == "storage" else kind
    files = {file: tomllib.loads(file.read_text("utf-8")) for file in PRESETS.glob("*.toml")}
    shipped = {file.stem: file for file in sorted(files) if files[file]["kind"] == kind}
    path, choices = shipped.get(str(name).lower(), Path(name)), ", ".join(shipped)
    if not path.is_file():
        raise InputError(f"{name} is no file, and no {noun} that ggufkit has: {choices}")
    fields = files.get(path) or _read_users_file(path)
    if (version := fields.pop("version", VERSION)) != VERSION:
        remedy = "Upgrade ggufkit" if isinstance(version, int) else _REWRITE
        raise InputError(f"{path} says version {version!r}, and not {VERSION}", remedy)
    if (found := fields.pop("kind", kind)) != kind:
        raise InputError(f"{path} is of kind {found!r}, not a {noun}", f"Try one of {choices}")
    return path, fields


def convert_fields(preset: type[T], origin: object, fields: Mapping[str, Any]) -> T:
    """Make a dataclass of a preset's fields. A misspelt field is refused, and not passed over."""
    if unknown := [key for key in fields if key not in preset.__annotations__]:
        known = ", ".join(preset.__annotations__)
        raise InputError(
            f"{origin} has the unknown field {unknown[0]!r}", f"The fields are {known}"
        )
    try:
        return msgspec.convert(fields, preset)
    except msgspec.ValidationError as error:
        raise InputError(f"{origin}: {error}", _REWRITE) from None


def _read_users_file(path: Path) -> dict[str, Any]:
    if path.stat().st_size > MIB:
        raise InputError(f"{path} is not a small text file", _REWRITE)
    try:
        return tomllib.loads(re.sub("\r\n?", "\n", read_text(path)))
    except InputError as error:
        raise error.with_remedy("Save it as UTF-8, as TOML demands") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}", _REWRITE) from None
