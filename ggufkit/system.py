"""Portable wrappers for the system calls that differ between Linux, macOS and Windows."""

import contextlib
import ctypes
import functools
import mmap
import os
import signal
import struct
import sys
import threading
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ggufkit.units import MIB, ceil_div

if sys.platform == "win32":
    import msvcrt
else:
    import fcntl
    import resource

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer, WriteableBuffer

O_BINARY = getattr(os, "O_BINARY", 0)
# The `returncode` of a subprocess that `limit_time` has killed.
TIMEOUT_RETURNCODE = 1 if sys.platform == "win32" else -signal.SIGPROF
_FICLONE = 0x40049409  # Linux's ioctl that makes a reflink
_MLOCK_ONFAULT = 1  # mlock2's flag to lock pages only once they are touched
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # mallopt's parameter ids, from malloc.h
_seek_mutex = threading.Lock()  # Windows has no pread or pwrite, so threads share a file position.


def read_at(fd: int, buffer: "WriteableBuffer", offset: int) -> int:
    """Read into `buffer` like pread, and return the number of bytes read, which may be fewer."""
    if sys.platform == "win32":
        with _seek_mutex, open(fd, "rb", buffering=0, closefd=False) as file:
            file.seek(offset)
            return file.readinto(buffer)
    return os.preadv(fd, [buffer], offset)


def write_at(fd: int, data: "ReadableBuffer", offset: int) -> int:
    """Write like pwrite, and return the number of bytes written, which may be fewer than given."""
    if sys.platform == "win32":
        with _seek_mutex:
            os.lseek(fd, offset, os.SEEK_SET)
            return os.write(fd, data)
    return os.pwrite(fd, data, offset)


def advise(fd: int, advice: str, offset: int = 0, size: int = 0) -> bool:
    """Call posix_fadvise with SEQUENTIAL, RANDOM, WILLNEED or DONTNEED; return whether it worked.

    DONTNEED drops clean pages, and starts writing dirty ones without waiting for them.
    """
    if sys.platform != "linux":
        return False
    try:
        os.posix_fadvise(fd, offset, size, getattr(os, f"POSIX_FADV_{advice}"))
    except OSError:
        return False
    return True


def supports_direct_io(path: Path) -> bool:
    """Tell whether the file can be read with O_DIRECT, which bypasses the page cache."""
    if sys.platform != "linux":
        return False
    try:
        with (
            open(os.open(path, os.O_RDONLY | os.O_DIRECT), "rb", buffering=0) as file,
            mmap.mmap(-1, mmap.PAGESIZE) as aligned,
        ):
            file.readinto(aligned)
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


def try_lock_file(fd: int) -> bool:
    """Take an exclusive file lock (flock), or return False at once if another process holds it."""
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


def reflink_or_link(source: Path, target: Path, mode: int = 0o666) -> bool:
    """Create `target` as a reflink to `source`, or else a hard link. Return whether either worked.

    A reflink (a copy-on-write clone) is created with `mode`. A hard link keeps the source's mode.
    """
    if sys.platform == "linux":
        target.touch(mode, exist_ok=False)
        with open(source, "rb") as old, open(target, "wb") as new, contextlib.suppress(OSError):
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
    """Return the disk space that a possibly sparse file holds."""
    status = path.lstat()
    return getattr(status, "st_blocks", status.st_size // 512) * 512


def advise_mapping(mapping: mmap.mmap, advice: str, offset: int, size: int) -> None:
    """Call madvise with RANDOM or WILLNEED, on systems that have it."""
    if sys.platform != "win32":
        mapping.madvise(getattr(mmap, f"MADV_{advice}"), offset, size)


def io_counters() -> tuple[int, int]:
    """Return this process's bytes read from storage and its page faults; zeros if unknown."""
    if sys.platform == "win32":
        return 0, 0
    usage = resource.getrusage(resource.RUSAGE_SELF)
    return usage.ru_inblock * 512, usage.ru_minflt + usage.ru_majflt


@functools.cache
def _libc() -> Any:
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype = ctypes.c_ssize_t
    return libc


def raise_memlock_limit() -> int | None:
    """Raise the soft RLIMIT_MEMLOCK to the hard limit. Return it in bytes, or None if unlimited."""
    if sys.platform == "win32":
        return 0
    _, hard = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (hard, hard))
    return None if hard == resource.RLIM_INFINITY else hard


def may_exceed_memlock_limit(limit: int) -> bool:
    """Tell whether this process may mlock more than `limit` bytes, as with CAP_IPC_LOCK.

    It tries to lock an untouched mapping of that size, which uses no physical memory.
    """
    if sys.platform != "linux":
        return False
    with mmap.mmap(-1, limit + mmap.PAGESIZE) as area:
        address = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(area)))
        return bool(_libc().mlock2(address, ctypes.c_size_t(len(area)), _MLOCK_ONFAULT) == 0)


class FileMapping:
    """A read-only mmap of part of a file, with the mlock and mincore that `mmap.mmap` lacks.

    It works only on POSIX systems.
    """

    def __init__(self, fd: int, offset: int, size: int) -> None:
        self._start = offset // mmap.PAGESIZE * mmap.PAGESIZE
        self._size = offset + size - self._start
        self._address = self._call(
            "mmap", 0, self._size, mmap.PROT_READ, mmap.MAP_SHARED, fd, self._start
        )

    def close(self) -> None:
        self._call("munmap", self._address, self._size)

    def lock(self) -> None:
        """Pin the pages in the page cache with mlock, until this mapping is closed."""
        self._call("madvise", self._address, self._size, mmap.MADV_RANDOM)  # no read-ahead
        self._call("mlock", self._address, self._size)

    def resident_pages(self) -> int:
        flags = ctypes.create_string_buffer(ceil_div(self._size, mmap.PAGESIZE))
        self._call("mincore", self._address, self._size, ctypes.addressof(flags))
        # mincore gives a byte per page, whose lowest bit means resident. A lookup table masks off
        # the other bits, since a Python loop over millions of pages would be slow.
        lowest_bit = bytes(value & 1 for value in range(256))
        return flags.raw.translate(lowest_bit).count(1)

    def _call(self, name: str, *arguments: int) -> int:
        result = int(getattr(_libc(), name)(*map(ctypes.c_ssize_t, arguments)))
        if result == -1:
            number = ctypes.get_errno()
            raise OSError(number, os.strerror(number))
        return result


def resident_bytes(fd: int, offset: int, size: int) -> int | None:
    """Return how many bytes of a file's range are in the page cache, or None on Windows."""
    if sys.platform == "win32":
        return None
    if not size:
        return 0
    with contextlib.closing(FileMapping(fd, offset, size)) as mapping:
        return min(mapping.resident_pages() * mmap.PAGESIZE, size)


def evict_from_page_cache(fd: int, offset: int, size: int) -> bool:
    """Evict a whole file from the page cache. Return whether at most 0.1% of the range remains."""
    with contextlib.suppress(OSError):
        os.fsync(fd)  # dirty pages would stay
    return advise(fd, "DONTNEED") and (resident_bytes(fd, offset, size) or 0) <= size // 1000


def keep_freed_memory() -> None:
    """Make glibc's malloc reuse freed buffers of up to 32 MiB, which saves page faults."""
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(_M_MMAP_THRESHOLD, 32 * MIB)  # Smaller buffers come from the heap, not from mmap.
        mallopt(_M_TRIM_THRESHOLD, 64 * MIB)  # The heap keeps this much free memory.


def limit_time(seconds: float) -> None:
    """Kill this process after `seconds` more of CPU time, even inside native code.

    Zero removes the limit. Windows counts wall-clock time instead.
    """
    if sys.platform == "win32":
        import faulthandler

        faulthandler.cancel_dump_traceback_later()
        if seconds:
            faulthandler.dump_traceback_later(seconds, exit=True)
    else:
        signal.signal(signal.SIGPROF, signal.SIG_DFL)
        signal.setitimer(signal.ITIMER_PROF, seconds)


def limit_memory(size: int) -> None:
    """Make allocations fail once this process uses `size` bytes more than its baseline.

    The baseline is its virtual memory at the first call. On Windows it is a fixed 32 MiB, which is
    what Python has committed once it has started.
    """
    if sys.platform == "win32":
        # This is a JOBOBJECT_EXTENDED_LIMIT_INFORMATION, with LimitFlags and ProcessMemoryLimit.
        limit_process_memory, extended_limit_class = 0x100, 9  # from winnt.h
        limits = struct.pack("=16xI92xQ24x", limit_process_memory, 32 * MIB + size)
        set_information = ctypes.windll.kernel32.SetInformationJobObject
        if not set_information(_job_object(), extended_limit_class, limits, len(limits)):
            raise ctypes.WinError()
    else:
        _, hard = resource.getrlimit(resource.RLIMIT_AS)
        wanted = _baseline_virtual_memory() + size
        soft = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        resource.setrlimit(resource.RLIMIT_AS, (soft, hard))


@functools.cache
def _baseline_virtual_memory() -> int:
    """Return this process's virtual memory in bytes, as it was at the first call."""
    import psutil

    return int(psutil.Process().memory_info().vms)


if sys.platform == "win32":

    @functools.cache
    def _job_object() -> Any:
        """Put this process into a new Windows job object, through which limits are set."""
        kernel = ctypes.windll.kernel32
        job = ctypes.c_void_p(kernel.CreateJobObjectW(None, None))
        if not kernel.AssignProcessToJobObject(job, ctypes.c_void_p(-1)):  # this process
            raise ctypes.WinError()
        return job
