"""Bytes to text, in the encodings that editors and shells save."""

import io
from typing import IO

_SAVED_AS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")


def encoding_of(head: bytes) -> str:
    """Of a file that starts with `head`. What follows a plain start is taken for UTF-8."""
    import chardet

    found = chardet.detect(
        head, include_encodings=_SAVED_AS, compat_names=False, prefer_superset=False
    )["encoding"]
    return found if found and (found.startswith("utf") or not head.isascii()) else "utf-8"


def as_text(stream: IO[bytes], encoding: str) -> IO[str]:
    """Every line ends in a line feed, and bytes that are not valid become U+FFFD."""
    return io.TextIOWrapper(stream, encoding, "replace")
