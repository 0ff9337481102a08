"""Read and write files at given offsets, and compute the BLAKE3 digests of inputs while reading.

Each read or write either completes or raises an error that names the file.
"""

import contextlib
import functools
import mmap
import os
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any, Generic, Self, TypeVar

import numpy as np
from blake3 import blake3
from numpy.typing import NDArray

from ggufkit import system
from ggufkit.errors import ModelError
from ggufkit.units import MIB

CHUNK = 4 * MIB  # large enough for a hard disk, small enough for the allocator to reuse
OPEN_FILES = 32  # per cache of open files; a model may have more shards than a process may open
Buffer = Any  # bytes, a bytearray, or a contiguous array
F = TypeVar("F", bound="File")


def as_bytes(data: Buffer) -> memoryview:
    view = memoryview(data)
    return view.cast("B") if view.nbytes else memoryview(b"")  # `cast` rejects empty arrays.


class File:
    """An open file, read-only unless `writable`. Threads may share it."""

    def __init__(self, path: Path, writable: bool = False) -> None:
        self.path = path
        self.fd = system.open_file(path, writable)
        self._close = weakref.finalize(self, os.close, self.fd)  # unlike __del__, safe at exit

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self.fd = -1
        self._close()

    @property
    def size(self) -> int:
        return os.fstat(self.fd).st_size

    def read_into(self, buffer: Buffer, offset: int) -> None:
        view = as_bytes(buffer)
        while view:
            done = self._call(system.read_at, view, offset)
            if not done:
                cause = f"{self.path} ends at byte {offset:,}, too early"
                raise ModelError("file.truncated", cause, "Was it changed meanwhile?")
            view, offset = view[done:], offset + done

    def read(self, offset: int, size: int) -> bytearray:
        buffer = bytearray(size)
        self.read_into(buffer, offset)
        return buffer

    def chunks(self, offset: int, size: int) -> Iterator[bytearray]:
        for start in range(offset, offset + size, CHUNK):
            yield self.read(start, min(CHUNK, offset + size - start))

    def write(self, data: Buffer, offset: int) -> None:
        view = as_bytes(data)
        start, size = offset, len(view)
        while view:
            done = self._call(system.write_at, view, offset)
            view, offset = view[done:], offset + done
        if size >= MIB:  # Start the writeback now, rather than at the next sync.
            system.advise(self.fd, "DONTNEED", start, size)

    def resize(self, size: int) -> None:
        self._call(system.resize, size)

    def sync(self) -> None:
        self._call(os.fsync)

    def _call(self, call: Callable[..., Any], *arguments: Any) -> Any:
        """Make a system call on the descriptor, and add the path to any error."""
        try:
            return call(self.fd, *arguments)
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(self.path)) from None


class _Digest:
    """The BLAKE3 digest of a file's first `size` bytes, which is extended as the file is read."""

    def __init__(self) -> None:
        self._hasher, self.size, self._lock = blake3(), 0, threading.Lock()

    def add(self, data: memoryview) -> None:
        with self._lock:
            self._hasher.update(data)
            self.size += len(data)

    def so_far(self) -> tuple[int, str]:
        with self._lock:  # A checkpoint may call this while a prefetching thread calls `add`.
            return self.size, self._hasher.hexdigest()


class DigestedFile(File):
    """An input file that is hashed as it is read, to save a second pass over it.

    Reads may come in any order, but only from one thread at a time.
    """

    def __init__(self, path: Path, digest: _Digest | None = None) -> None:
        super().__init__(path)
        self._digest = digest or _Digest()
        system.advise(self.fd, "SEQUENTIAL")

    def read_into(self, buffer: Buffer, offset: int) -> None:
        self._catch_up(offset)
        super().read_into(buffer, offset)
        self._digest.add(as_bytes(buffer)[self._digest.size - offset :])  # only the new bytes

    def digest(self, size: int | None = None) -> str:
        """Return the whole file's digest, or that of its first `size` bytes.

        A `size` has its effect only if no byte beyond it has been read yet.
        """
        self._catch_up(self.size if size is None else size)
        return self._digest.so_far()[1]

    def _catch_up(self, offset: int) -> None:
        """Read the bytes before `offset` that were skipped, so that the digest has no gaps."""
        for _ in self.chunks(self._digest.size, offset - self._digest.size):
            pass


_closing: ContextVar[contextlib.ExitStack] = ContextVar("closing")


@contextlib.contextmanager
def closing_files() -> Iterator[None]:
    """On leaving this context, close every `OpenFiles` cache that was created within it.

    Use it as a decorator, so that a function does not leave open files to the garbage collector.
    """
    with contextlib.ExitStack() as stack:
        stack.callback(_closing.reset, _closing.set(stack))
        yield


class OpenFiles(Generic[F]):
    """An LRU cache of open files: call it with a path to get the `File`.

    An evicted file is closed once nothing refers to it. The cache can be used again after `close`.
    """

    def __init__(self, open_file: Callable[[Path], F]) -> None:
        opened: weakref.WeakSet[F] = weakref.WeakSet()

        def open_and_track(path: Path) -> F:
            file = open_file(path)
            opened.add(file)
            return file

        self._opened, self._open = opened, functools.lru_cache(OPEN_FILES)(open_and_track)
        if stack := _closing.get(None):
            stack.enter_context(self)

    def __call__(self, path: Path) -> F:
        return self._open(path)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._open.cache_clear()
        for file in list(self._opened):
            file.close()


class InputFiles(OpenFiles[DigestedFile]):
    """An LRU cache of `DigestedFile`s, whose digests survive when a file is closed and reopened."""

    def __init__(self) -> None:
        # The lambda must not capture `self`: that cycle would delay the closing of files.
        digests: dict[Path, _Digest] = defaultdict(_Digest)
        self._digests = digests
        super().__init__(lambda path: DigestedFile(path, digests[path]))

    def so_far(self) -> dict[Path, tuple[int, str]]:
        """Return how many bytes of each input have been digested, and their digest."""
        return {path: digest.so_far() for path, digest in list(self._digests.items())}


def mapped_bytes(path: Path) -> NDArray[np.uint8]:
    """Return a file that is not empty as a read-only array, without reading it."""
    with File(path) as file:
        return np.frombuffer(mmap.mmap(file.fd, 0, access=mmap.ACCESS_READ), np.uint8)


def digest_of(path: Path, advance: Callable[[int], object] = lambda size: None) -> str:
    """Return a file's BLAKE3 digest in hex, calling `advance` with the size of each chunk read."""
    with DigestedFile(path) as file:
        for chunk in file.chunks(0, file.size):
            advance(len(chunk))
        return file.digest()


Opener = Callable[[Path], File]


def plain_opener() -> OpenFiles[File]:
    """Return an LRU cache of open files that, unlike `InputFiles`, computes no digests."""
    return OpenFiles(File)


def is_bare_name(name: object) -> bool:
    """Tell whether an untrusted name is a plain file name, which cannot escape from its folder."""
    marks = "/\0\\:" if os.name == "nt" else "/\0"
    return isinstance(name, str) and name not in ("", ".", "..") and set(name).isdisjoint(marks)
