# OLD: ggufkit.text.files
"""Byte streams that are told apart by their first bytes: compressed or not."""

import gzip
import io
from collections.abc import Callable
from typing import Any

import zstandard

_SNIFF = 1 << 16


class Peekable(io.RawIOBase):
    """A stream whose first bytes can be looked at, even if it is a pipe."""

    def __init__(self, stream: Any, advance: Callable[[int], object] = lambda size: None) -> None:
        self._stream, self._advance = stream, advance
        self.head = b""
        while len(self.head) < _SNIFF and (more := stream.read(_SNIFF)):
            self.head += more
        self._unread = self.head

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._unread[: len(buffer)] or self._stream.read(len(buffer))
        self._unread = self._unread[len(data) :]
        buffer[: len(data)] = data
        self._advance(len(data))
        return len(data)


class ZstdReader:
    """Reads zstd frames in bounded memory, and raises EOFError if the last one is cut off."""

    _STEP = 4096  # compressed bytes at a time, which at most give 128 MiB

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self._frame: Any = None
        self._ready = bytearray()

    def read(self, size: int) -> bytes:
        while len(self._ready) < size and (data := self._stream.read(self._STEP)):
            while data:
                self._frame = self._frame or zstandard.ZstdDecompressor().decompressobj()
                self._ready += self._frame.decompress(data)
                data = b""
                if self._frame.eof:
                    data, self._frame = self._frame.unused_data, None
        if len(self._ready) < size and self._frame:
            raise EOFError("the compressed data is cut off")
        data = bytes(memoryview(self._ready)[:size])
        del self._ready[:size]
        return bytes(data)


def decompressed(stream: Peekable) -> Peekable:
    if stream.head.startswith(b"\x1f\x8b"):
        return Peekable(gzip.GzipFile(fileobj=io.BufferedReader(stream)))
    if stream.head.startswith(zstandard.FRAME_HEADER):
        return Peekable(ZstdReader(io.BufferedReader(stream)))
    return stream
