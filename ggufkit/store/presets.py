"""Preset files: TOML that ships with ggufkit, or the user's own."""

import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta

from ggufkit.decoding import Undecodable, read_text
from ggufkit.errors import InputError
from ggufkit.store.locate import ModelPath
from ggufkit.units import MAX_PAGE_SIZE, PAGE_SIZE

VERSION = 1
T = TypeVar("T")
_PACKAGE = Path(__file__).parent.parent
# In a wheel they lie inside the package, and in a checkout beside it.
PRESETS = _PACKAGE / "layouts" if (_PACKAGE / "layouts").is_dir() else _PACKAGE.parent / "layouts"
_MAX_BYTES = 1 << 20
_WAY_OUT = f"Write it like those in {PRESETS}"


def read_preset(name: ModelPath, kind: str) -> tuple[Path, dict[str, Any]]:
    """The file that `name` stands for, and its fields."""
    noun = "storage layout" if kind == "storage" else kind
    files = {
        path: tomllib.loads(path.read_text("utf-8")) for path in sorted(PRESETS.glob("*.toml"))
    }
    shipped = {path.stem: path for path, fields in files.items() if fields["kind"] == kind}
    path = shipped.get(str(name).lower(), Path(name))
    if not path.is_file():
        raise InputError(f"{name} is no file, and no {noun} that ggufkit has: {', '.join(shipped)}")
    fields = files.get(path) or _parse(path)
    if (version := fields.pop("version", VERSION)) != VERSION:
        remedy = "Upgrade ggufkit" if isinstance(version, int) else _WAY_OUT
        raise InputError(f"{path} says version {version!r}, and not {VERSION}", remedy)
    if (found := fields.pop("kind", kind)) != kind:
        raise InputError(
            f"{path} is of kind {found!r}, not a {noun}", f"Try one of {', '.join(shipped)}"
        )
    return path, fields


def preset_text(kind: str, fields: Mapping[str, Any]) -> str:
    return msgspec.toml.encode({"version": VERSION, "kind": kind, **fields}).decode()


def preset_files(*names: ModelPath | None) -> list[Path]:
    """The user's own files among these."""
    return [Path(name) for name in names if name and Path(name).is_file()]


def checked(preset: type[T], origin: object, fields: Mapping[str, Any]) -> T:
    """The dataclass with these fields. A misspelt one must not be passed over."""
    if unknown := [key for key in fields if key not in preset.__annotations__]:
        known = ", ".join(preset.__annotations__)
        raise InputError(f"{origin} has the unknown field {unknown[0]!r}. The fields are {known}")
    try:
        return msgspec.convert(fields, preset)
    except msgspec.ValidationError as error:
        raise InputError(f"{origin}: {error}", _WAY_OUT) from None


def _parse(path: Path) -> dict[str, Any]:
    if path.stat().st_size > _MAX_BYTES:
        raise InputError(f"{path} is not a small text file", _WAY_OUT)
    try:
        return tomllib.loads(re.sub("\r\n?", "\n", read_text(path)))
    except Undecodable as error:
        raise InputError(f"{error.cause}", "Save it as UTF-8, as TOML demands") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}", _WAY_OUT) from None


# A layout: a preset that describes a drive.


Count = Annotated[int, Meta(ge=1, le=10**9)]
Rate = Count | Annotated[float, Meta(ge=1e-6, le=1e9)]  # a whole number stays one, in a plan too
CUSTOM = "custom"  # Plans and reports get published, so they do not name a user's own file.
_MEASURED = ("latency_ms", "queue_depth", "bandwidth_mb_s")


@dataclass(frozen=True)
class Layout:
    """A class of storage, and the speed of the memory above it. The defaults are NVMe's."""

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


def load_layout(name: ModelPath) -> Layout:
    path, fields = read_preset(name, "storage")
    if missing := [key for key in _MEASURED if key not in fields]:
        raise InputError(
            f"{path} does not give {', '.join(missing)}",
            "Add that, or measure the drive with `ggufkit bench --write-layout`",
        )
    return layout_from(path, fields | {"name": path.stem if path.parent == PRESETS else CUSTOM})


def layout_from(origin: object, fields: Mapping[str, Any]) -> Layout:
    layout = checked(Layout, origin, fields)
    if layout.page_size.bit_count() != 1 or not PAGE_SIZE <= layout.page_size <= MAX_PAGE_SIZE:
        wanted = f"a power of two from {PAGE_SIZE} to {MAX_PAGE_SIZE}"
        raise InputError(f"{origin}: page_size is {layout.page_size}, and must be {wanted}")
    return layout


def layout_text(layout: Layout) -> str:
    return preset_text("storage", {k: v for k, v in vars(layout).items() if k != "name"})
