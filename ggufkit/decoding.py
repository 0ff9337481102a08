"""Bytes to text."""

import codecs
import re

_BOMS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


_BINARY_MAGICS = (b"%PDF", b"PK\x03\x04", b"\x89PNG", b"\xff\xd8\xff", b"\xfd7zXZ", b"BZh9")


_CONTROL = re.compile("[\0-\x08\x0e-\x1a]")


def encoding_of(head: bytes) -> str | None:
    """The encoding of a text that starts with `head`; None if it is not text."""
    for bom, encoding in _BOMS:
        if head.startswith(bom):
            return encoding
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) > 0.3 * len(head) and min(even, odd) <= 0.01 * len(head):
        encoding = "utf-16-le" if odd > even else "utf-16-be"
        # An array of 16-bit numbers has as many zeros, but it also has control characters.
        return None if _CONTROL.search(head.decode(encoding, "ignore")) else encoding
    return None if even or odd or head.startswith(_BINARY_MAGICS) else "utf-8-sig"
