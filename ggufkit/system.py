"""Every call that differs between Linux, macOS and Windows."""

import contextlib
import os
import sys
import threading
from pathlib import Path
from typing import TYPE_CHECKING

if sys.platform == "win32":
    import msvcrt
else:
    import fcntl

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer, WriteableBuffer

O_BINARY = getattr(os, "O_BINARY", 0)
_FICLONE = 0x40049409
_seek_lock = threading.Lock()


def read_at(fd: int, buffer: "WriteableBuffer", offset: int) -> int:
    """One positioned read into `buffer`; it may be short."""
    if sys.platform == "win32":
        with _seek_lock, open(fd, "rb", buffering=0, closefd=False) as file:
            file.seek(offset)
            return file.readinto(buffer)
    return os.preadv(fd, [buffer], offset)


def write_at(fd: int, data: "ReadableBuffer", offset: int) -> int:
    """One positioned write; it may be short."""
    if sys.platform == "win32":
        with _seek_lock:
            os.lseek(fd, offset, os.SEEK_SET)
            return os.write(fd, data)
    return os.pwrite(fd, data, offset)


def advise(fd: int, advice: str, offset: int = 0, size: int = 0) -> bool:
    """posix_fadvise with SEQUENTIAL, RANDOM, WILLNEED or DONTNEED. False where there is none.

    DONTNEED drops clean pages, and starts writing dirty ones without waiting for them.
    """
    if sys.platform != "linux":
        return False
    try:
        os.posix_fadvise(fd, offset, size, getattr(os, f"POSIX_FADV_{advice}"))
    except OSError:
        return False
    return True


def sync_folder(folder: Path) -> None:
    """Make renames in `folder` durable, where the system can."""
    if sys.platform != "win32":
        fd = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(fd)
        finally:
            os.close(fd)


def try_lock(fd: int) -> bool:
    """Take an exclusive lock that dies with the process. False if another process has it."""
    if sys.platform == "win32":
        try:
            msvcrt.locking(fd, msvcrt.LK_NBLCK, 1)
        except OSError:
            return False
        return True
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def share_file(source: Path, target: Path) -> bool:
    """Make `target` share `source`'s blocks, by reflink or else hard link. False if neither."""
    if sys.platform == "linux":
        with open(source, "rb") as old, open(target, "xb") as new, contextlib.suppress(OSError):
            fcntl.ioctl(new, _FICLONE, old.fileno())
            os.fsync(new)
            return True
        target.unlink()
    try:
        os.link(source, target)
    except OSError:
        return False
    return True


def allocated_bytes(path: Path) -> int:
    """The disk space that a possibly sparse file holds."""
    status = path.lstat()
    return getattr(status, "st_blocks", status.st_size // 512) * 512
