"""Parse and format sizes and numbers, and escape strings for terminals and command lines."""

import contextlib
import math
import os
import re
from typing import Any

from ggufkit.errors import UsageError

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
PAGE_SIZE = 4096  # a drive's page in bytes, and the default and minimum page of a paged table
MAX_PAGE_SIZE = MIB


def parse_size(text: str) -> int:
    """Read a size in bytes. `48G` and `48GB` are decimal, like upload limits; `48GiB` is binary."""
    match = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*(?:([KMGT])(I)?)?B?\s*", text.upper())
    if not match:
        raise UsageError(f"{text!r} is not a size", "Write it like 500M, 48G or 4GiB")
    number, prefix, binary = match.groups()
    power = " KMGT".index(prefix or " ")
    return round(float(number) * (1024 if binary else 1000) ** power)  # type: ignore[no-any-return]


def parse_gib(text: str) -> float:
    """Read an amount of memory as GiB. It is sold in binary units, so `12GB` is 12 GiB too."""
    return _parse_scaled(text, r"(?:([MGT])I?B?)?", " MGT", 2, "12, 12GB or 512MiB")


def parse_count(text: str) -> float:
    """Read a count. As is usual for contexts, `128k` is 131,072, and `1M` is 1,048,576."""
    return _parse_scaled(text, r"([KM])?", " KM", 0, "8192, 8k or 1M")


def _parse_scaled(text: str, unit: str, prefixes: str, default: int, examples: str) -> float:
    """Read a number and a unit. Each of `prefixes` is 1,024 times the one before it, and the one
    at the index `default` stands for 1."""
    if not (match := re.fullmatch(rf"\s*([\d.E+_-]+)\s*{unit}\s*", text.upper())):
        raise ValueError(f"{text!r} is no amount. Write it like {examples}")
    power = prefixes.index(match[2]) - default if match[2] else 0
    return float(match[1]) * 1024.0**power


def format_size(size: float) -> str:
    for unit, scale in (("TiB", 1 << 40), ("GiB", GIB), ("MiB", MIB), ("KiB", KIB)):
        if size >= scale:
            return f"{size / scale:.1f} {unit}"
    return f"{size:.0f} B"


def size_at_least(size: int) -> str:
    """Format a size as a command-line value such as `1.5GiB`, rounding up."""
    unit, scale = ("GiB", GIB) if size >= GIB else ("MiB", MIB) if size >= MIB else ("KiB", KIB)
    return f"{ceil_div(10 * size, scale) / 10:g}{unit}"


def printable(text: object, keep: str = "") -> str:
    """Escape control characters, other than those in `keep`, and bytes that were not UTF-8."""
    string = str(text)
    if string.isprintable():
        return string
    return "".join(
        c if c.isprintable() or c in keep else c.encode("unicode_escape").decode() for c in string
    )


def ceil_div(count: int, divisor: int) -> int:
    return -(-count // divisor)


def round_up(count: int, multiple: int) -> int:
    return ceil_div(count, multiple) * multiple


def as_argument(path: str | os.PathLike[str]) -> str:
    """Put ./ before a path that starts with a dash, so that no program takes it for an option."""
    name = os.fspath(path)
    return os.path.join(os.curdir, name) if name.startswith("-") else name


# The functions below let the Python API accept arguments in the same forms as the command line.


def as_tuple(items: Any) -> tuple[Any, ...]:
    """Return a repeatable option as a tuple, whether one item was given, or several, or None."""
    return (items,) if isinstance(items, str | os.PathLike | int | float) else tuple(items or ())


def as_size(size: int | str) -> int:
    return parse_size(size) if isinstance(size, str) else size


def with_unit(name: str, value: float | str) -> float:
    """Read a string as the option `name` takes it: as memory if it ends in gib, or as a count."""
    if not isinstance(value, str):
        return value
    number = parse_gib(value) if name.endswith("gib") else parse_count(value)
    return int(number) if number.is_integer() else number


def as_number(name: str, value: float | str, least: int) -> float:
    """Convert the option `name` to a finite number of at least `least`, or raise UsageError."""
    with contextlib.suppress(ValueError):
        number = with_unit(name, value)
        if least <= number < math.inf:
            return number
    raise UsageError(f"{name} is {value!r}, and must be a number of at least {least}")


def as_numbers(name: str, value: Any) -> tuple[float, ...]:
    """Convert a number, a list or a comma-separated string to a tuple of non-negative numbers."""
    items = value.split(",") if isinstance(value, str) else as_tuple(value)
    return tuple(as_number(name, item, least=0) for item in items)


def require_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise UsageError(f"{name} is {value!r}, and must be one of {', '.join(choices)}")
