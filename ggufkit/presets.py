"""Load presets, which are TOML files that are built into ggufkit or written by the user.

There are three kinds. A *layout* (kind "storage") describes a drive's speed. A *target* lists what
an inference engine can load, and is interpreted by llamacpp/targets.py. A *machine* is a set of the
options that describe one.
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
from ggufkit.errors import InputError, UsageError
from ggufkit.units import MAX_PAGE_SIZE, MIB, PAGE_SIZE

PresetName = str | os.PathLike[str]  # the name of a built-in preset, or the path of a file
T = TypeVar("T")

VERSION = 1
CUSTOM = "custom"  # Replaces the name of a user's layout file, since plans get published.
_PACKAGE = Path(__file__).parent
# In a wheel the presets are inside the package, and in a checkout next to it.
PRESETS = _PACKAGE / "layouts" if (_PACKAGE / "layouts").is_dir() else _PACKAGE.parent / "layouts"
_FORMAT_REMEDY = f"Write it like those in {PRESETS}"

Count = Annotated[int, Meta(ge=1, le=10**9)]
Rate = Count | Annotated[float, Meta(ge=1e-6, le=1e9)]  # An int stays an int in a plan's JSON.


@dataclass(frozen=True)
class DriveLayout:
    """The speeds of a drive, RAM and VRAM, used to forecast tokens/s. The defaults are for NVMe."""

    name: str
    description: str = ""
    latency_ms: Rate = 0.08  # of one small read
    queue_depth: Count = 32  # concurrent reads that the drive serves at that latency
    bandwidth_mb_s: Rate = 3000.0
    page_size: int = PAGE_SIZE  # in bytes, of a paged table that is written for this drive
    max_profiled_rows: Annotated[int, Meta(ge=0)] = 0  # rows to cluster; 0 sets no limit
    ram_gb_s: Rate = 50.0
    vram_gb_s: Rate = 400.0
    readahead_kib: Annotated[int, Meta(ge=0, le=1 << 22)] = 128  # read at each page fault


def load_layout(name: PresetName) -> DriveLayout:
    path, fields = read_preset(name, "storage")
    required = ("latency_ms", "queue_depth", "bandwidth_mb_s")
    if missing := [key for key in required if key not in fields]:
        remedy = "Add that, or measure the drive with `ggufkit bench --write-layout`"
        raise InputError(f"{path} does not give {', '.join(missing)}", remedy)
    return layout_from(path, fields | {"name": path.stem if path.parent == PRESETS else CUSTOM})


def layout_from(origin: object, fields: Mapping[str, Any]) -> DriveLayout:
    """Check a layout's fields and return it. `origin` names their source in messages."""
    layout = convert_fields(DriveLayout, origin, fields)
    if layout.page_size.bit_count() != 1 or not PAGE_SIZE <= layout.page_size <= MAX_PAGE_SIZE:
        wanted = f"a power of two from {PAGE_SIZE} to {MAX_PAGE_SIZE}"
        raise InputError(f"{origin}: page_size is {layout.page_size}, and must be {wanted}")
    return layout


def layout_text(layout: DriveLayout) -> str:
    """Return a layout as the text of a preset file."""
    fields = {key: value for key, value in vars(layout).items() if key != "name"}
    return msgspec.toml.encode({"version": VERSION, "kind": "storage", **fields}).decode()


def machine_presets() -> dict[str, dict[str, Any]]:
    """Return the options that each built-in machine stands for, by its name."""
    listed = tomllib.loads((PRESETS / "machines.toml").read_text("utf-8"))
    bases = listed["bases"] | {None: {}}
    return {name: bases[own.pop("like", None)] | own for name, own in listed["machines"].items()}


def machine_preset(name: str) -> dict[str, Any]:
    """Return one machine's options. `RTX 4090` and `rtx4090` are `rtx-4090` too."""
    presets = machine_presets()
    for known, options in presets.items():
        if known.replace("-", "") == re.sub(r"[\s_-]", "", name.lower()):
            return options
    remedy = f"Describe it with --ram-gib and --vram-gib, or name one of {', '.join(presets)}"
    raise UsageError(f"{name} is no machine that ggufkit knows", remedy)


def preset_files(*names: PresetName | None) -> list[Path]:
    """Return those of the given presets that are paths of existing files."""
    return [Path(name) for name in names if name and Path(name).is_file()]


def read_preset(name: PresetName, kind: str) -> tuple[Path, dict[str, Any]]:
    """Read a preset by name or path. Return its path and its fields, without version and kind."""
    noun = "storage layout" if kind == "storage" else kind
    files = {file: tomllib.loads(file.read_text("utf-8")) for file in PRESETS.glob("*.toml")}
    built_in = {file.stem: file for file in sorted(files) if files[file]["kind"] == kind}
    path, choices = built_in.get(str(name).lower(), Path(name)), ", ".join(built_in)
    if not path.is_file():
        raise InputError(f"{name} is no file, and no {noun} that ggufkit has: {choices}")
    fields = files.get(path) or _read_users_file(path)
    if (version := fields.pop("version", VERSION)) != VERSION:
        remedy = "Upgrade ggufkit" if isinstance(version, int) else _FORMAT_REMEDY
        raise InputError(f"{path} says version {version!r}, and not {VERSION}", remedy)
    if (found := fields.pop("kind", kind)) != kind:
        raise InputError(f"{path} is of kind {found!r}, not a {noun}", f"Try one of {choices}")
    return path, fields


def convert_fields(preset: type[T], origin: object, fields: Mapping[str, Any]) -> T:
    """Build the dataclass `preset` from TOML fields, refusing unknown fields and invalid values."""
    if unknown := [key for key in fields if key not in preset.__annotations__]:
        remedy = f"The fields are {', '.join(preset.__annotations__)}"
        raise InputError(f"{origin} has the unknown field {unknown[0]!r}", remedy)
    try:
        return msgspec.convert(fields, preset)
    except msgspec.ValidationError as error:
        raise InputError(f"{origin}: {error}", _FORMAT_REMEDY) from None


def _read_users_file(path: Path) -> dict[str, Any]:
    if path.stat().st_size > MIB:
        raise InputError(f"{path} is not a small text file", _FORMAT_REMEDY)
    try:
        return tomllib.loads(re.sub("\r\n?", "\n", read_text(path)))
    except InputError as error:
        raise error.with_remedy("Save it as UTF-8, as TOML demands") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}", _FORMAT_REMEDY) from None
