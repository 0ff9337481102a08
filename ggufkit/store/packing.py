"""Bytes inside JSON, as base64 of a zstd frame."""

import base64
import functools
import itertools

import zstandard

from ggufkit.container.header import MAX_HEADER_BYTES
from ggufkit.units import MIB

UNPACKING_ERRORS = (ValueError, TypeError, zstandard.ZstdError)


def pack(data: bytes | bytearray) -> str:
    return base64.b64encode(zstandard.compress(data)).decode()


def unpack(text: str) -> bytes:
    """Return no more than a header may hold, whatever the frame would expand to."""
    with zstandard.ZstdDecompressor().stream_reader(base64.b64decode(text)) as reader:
        blocks = iter(functools.partial(reader.read, MIB), b"")
        return b"".join(itertools.islice(blocks, MAX_HEADER_BYTES // MIB))
