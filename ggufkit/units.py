"""Sizes in and out of text, and text that is safe to show and to paste."""

import os
import re

from ggufkit.errors import UsageError

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
PAGE_SIZE = 4096  # of storage; for a paged table, the default and the least
MAX_PAGE_SIZE = MIB


def parse_size(text: str) -> int:
    """`48G` and `48GB` are decimal, as upload limits are; `48GiB` is binary."""
    match = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*(?:([KMGT])(I)?)?B?\s*", text.upper())
    if not match:
        raise UsageError(f"{text!r} is not a size. Write it like 500M, 48G or 4GiB")
    number, prefix, binary = match.groups()
    power = " KMGT".index(prefix or " ")
    return round(float(number) * (1024 if binary else 1000) ** power)  # type: ignore[no-any-return]


def format_size(size: float) -> str:
    for unit, scale in (("TiB", 1 << 40), ("GiB", GIB), ("MiB", MIB), ("KiB", KIB)):
        if size >= scale:
            return f"{size / scale:.1f} {unit}"
    return f"{size:.0f} B"


def size_at_least(size: int) -> str:
    """As an option takes it, rounded up."""
    unit, scale = next((p for p in (("GiB", GIB), ("MiB", MIB)) if size >= p[1]), ("KiB", KIB))
    return f"{ceil_div(10 * size, scale) / 10:g}{unit}"


def printable(text: object, keep: str = "") -> str:
    """Control characters, and bytes that were not UTF-8, are spelt as escapes."""
    words = str(text)
    if words.isprintable():
        return words
    return "".join(
        c if c.isprintable() or c in keep else c.encode("unicode_escape").decode() for c in words
    )


def ceil_div(count: int, divisor: int) -> int:
    return -(-count // divisor)


def round_up(count: int, multiple: int) -> int:
    return ceil_div(count, multiple) * multiple


def as_argument(path: str | os.PathLike[str]) -> str:
    """A path that no program takes for an option. `Path` drops the ./ that a user typed."""
    name = os.fspath(path)
    return os.path.join(os.curdir, name) if name.startswith("-") else name
