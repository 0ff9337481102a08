"""List the files in a corpus's folder, and open files that may be compressed."""

import contextlib
import gzip
import io
import os
import sys
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ggufkit.errors import InputError

if sys.version_info >= (3, 14):
    from compression import zstd as zstd
else:
    from backports import zstd as zstd

_HEAD = 1 << 16
_GZIP_MAGIC, _ZSTD_MAGIC = b"\x1f\x8b", b"\x28\xb5\x2f\xfd"


def list_folder(root: Path) -> tuple[list[Path], dict[str, list[Path]]]:
    """Return the files below a folder, and the paths that are skipped, by their description.

    Each folder's files come in name order, and then its subfolders. Links are followed, but a
    folder that several of them lead to is listed once. An unreadable folder raises OSError.
    """
    files = []
    skipped: dict[str, list[Path]] = {}
    seen, pending = {root.resolve(), *root.resolve().parents}, [root]
    while pending:
        folder, subfolders = pending.pop(), []
        for path in (folder / name for name in sorted(os.listdir(folder))):
            if description := _why_skipped(path, seen):
                skipped.setdefault(description, []).append(path)
            elif path.is_dir():
                seen.add(path.resolve())
                subfolders.append(path)
            else:
                files.append(path)
        pending += reversed(subfolders)
    return files, skipped


def _why_skipped(path: Path, seen: set[Path]) -> str | None:
    if path.name.startswith("."):
        return "hidden files and folders"
    if not path.exists():
        return "links that lead nowhere"
    if path.is_dir():
        return "further ways into a folder" if path.resolve() in seen else None
    return None if path.is_file() else "pipes, sockets and devices"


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
        if stream.peek().startswith(_GZIP_MAGIC):
            stream = io.BufferedReader(gzip.GzipFile(fileobj=stream), _HEAD)
        elif stream.peek().startswith(_ZSTD_MAGIC):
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
