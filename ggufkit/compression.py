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

_HEAD = 1 << 16
GZIP_MAGIC, ZSTD_MAGIC = b"\x1f\x8b", b"\x28\xb5\x2f\xfd"


@contextlib.contextmanager
def decompress(
    file: Any, name: object, advance: Callable[[int], object]
) -> Iterator[io.BufferedReader]:
    """Give a buffered file's bytes, unpacked if they are gzip or zstd. Damage raises InputError.

    At the start, `peek` returns the first 64 KiB, even from a pipe. `advance` is called with the
    number of bytes that each read takes from the file.
    """
    try:
        stream: Any = io.BufferedReader(_ProgressReader(file, advance), _HEAD)
        if stream.peek().startswith(GZIP_MAGIC):
            stream = io.BufferedReader(gzip.GzipFile(fileobj=stream), _HEAD)
        elif stream.peek().startswith(ZSTD_MAGIC):
            stream = io.BufferedReader(zstd.ZstdFile(stream), _HEAD)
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
