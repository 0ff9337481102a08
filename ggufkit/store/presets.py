"""Preset files: TOML that ships with ggufkit, or the user's own."""

import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from ggufkit.decoding import Undecodable, read_text
from ggufkit.errors import InputError
from ggufkit.store.locate import ModelPath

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
        raise InputError(f"{path} says version {version!r}, and not {VERSION}. {remedy}")
    if (found := fields.pop("kind", kind)) != kind:
        raise InputError(
            f"{path} is of kind {found!r}, not a {noun}. Try one of {', '.join(shipped)}"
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
        raise InputError(f"{origin}: {error}. {_WAY_OUT}") from None


def _parse(path: Path) -> dict[str, Any]:
    if path.stat().st_size > _MAX_BYTES:
        raise InputError(f"{path} is not a small text file. {_WAY_OUT}")
    try:
        return tomllib.loads(re.sub("\r\n?", "\n", read_text(path)))
    except Undecodable as error:
        raise InputError(f"{error.cause}. Save it as UTF-8, as TOML demands") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}. {_WAY_OUT}") from None
