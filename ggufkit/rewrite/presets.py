"""Reading layouts and engine targets: TOML files that ship with ggufkit, or the user's own."""

import contextlib
import dataclasses
import tomllib
from pathlib import Path
from typing import Any, TypeVar

from ggufkit.container.types import type_by_name
from ggufkit.errors import InputError, UsageError
from ggufkit.placement.targets import Target
from ggufkit.rewrite.locate import ModelPath
from ggufkit.text.streams import encoding_of

VERSION = 1
T = TypeVar("T")
_PACKAGE = Path(__file__).parent.parent
# In a wheel they lie inside the package, and in a checkout beside it.
PRESETS = _PACKAGE / "layouts" if (_PACKAGE / "layouts").is_dir() else _PACKAGE.parent / "layouts"
_MAX_BYTES = 1 << 20
_WORDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text in quotes",
          tuple: "a list of names in quotes"}  # fmt: skip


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
    shipped = {p.stem: p for p in sorted(PRESETS.glob("*.toml")) if _parse(p)["kind"] == kind}
    path = shipped.get(str(name).lower(), Path(name))
    if not path.is_file():
        raise InputError(f"{name} is no file, and no {kind} that ggufkit has: {', '.join(shipped)}")
    fields = _parse(path)
    if (version := fields.pop("version", VERSION)) != VERSION:
        raise InputError(
            f"{path} says version {version!r}, and this ggufkit reads {VERSION}. Upgrade it"
        )
    if (found := fields.pop("kind", kind)) != kind:
        raise InputError(f"{path} is a {found}, not a {kind}. Try one of {', '.join(shipped)}")
    return path, fields


def _build(defaults: T, path: Path, fields: dict[str, Any]) -> T:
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
