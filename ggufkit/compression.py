"""Read files that may be compressed. `zstd` is Python 3.14's module, or else its backport."""

import contextlib
import gzip
import io
import sys
import zlib
from collections.abc import Callable, Iterator
from typing import Any

from ggufkit.errors import InputError

if sys.version_info >= (3, 14):
    from compression import zstd as zstd
else:
    from backports import zstd as zstd

_BUFFER_BYTES = 1 << 16
GZIP_MAGIC, ZSTD_MAGIC = b"\x1f\x8b", b"\x28\xb5\x2f\xfd"


@contextlib.contextmanager
def decompress(
    file: Any, name: object, advance: Callable[[int], object]
) -> Iterator[io.BufferedReader]:
    """Yield a reader of a binary file's contents, decompressed if the file is gzip or zstd.

    The reader's first `peek` returns up to 64 KiB, even from a pipe. `advance` is called with the
    number of bytes of each read from `file`. Corrupt data raises an InputError that mentions
    `name`.
    """
    try:
        stream: Any = io.BufferedReader(_ProgressReader(file, advance), _BUFFER_BYTES)
        if stream.peek().startswith(GZIP_MAGIC):
            stream = io.BufferedReader(gzip.GzipFile(fileobj=stream), _BUFFER_BYTES)
        elif stream.peek().startswith(ZSTD_MAGIC):
            stream = io.BufferedReader(zstd.ZstdFile(stream), _BUFFER_BYTES)
        yield stream
    except (EOFError, zlib.error, gzip.BadGzipFile, zstd.ZstdError) as error:
        raise InputError(f"{name} is damaged or cut off ({error})", "Get it again") from None


class _ProgressReader(io.RawIOBase):
    def __init__(self, file: Any, advance: Callable[[int], object]) -> None:
        self._file, self._advance = file, advance

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        size: int = self._file.readinto(buffer)
        self._advance(size)
        return size
