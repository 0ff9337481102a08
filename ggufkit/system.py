"""Every call that differs between Linux, macOS and Windows."""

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

if sys.platform == "win32":
    import msvcrt
else:
    import fcntl
    import resource

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer, WriteableBuffer

O_BINARY = getattr(os, "O_BINARY", 0)
OUT_OF_TIME = 1 if sys.platform == "win32" else -signal.SIGPROF  # a return code
_WINDOWS_INTERPRETER = 32 << 20  # bytes that Python has committed once it has started
_FICLONE = 0x40049409
_MLOCK_ONFAULT = 1
_seek_lock = threading.Lock()


def read_at(fd: int, buffer: "WriteableBuffer", offset: int) -> int:
    """Read into `buffer` from an offset, and return the count of bytes, which may be short."""
    if sys.platform == "win32":
        with _seek_lock, open(fd, "rb", buffering=0, closefd=False) as file:
            file.seek(offset)
            return file.readinto(buffer)
    return os.preadv(fd, [buffer], offset)


def write_at(fd: int, data: "ReadableBuffer", offset: int) -> int:
    """Write at an offset, and return the count of bytes, which may be short."""
    if sys.platform == "win32":
        with _seek_lock:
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


def reads_directly(path: Path) -> bool:
    """Tell whether the file can be read with O_DIRECT, past the page cache."""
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


def try_lock(fd: int) -> bool:
    """Take an exclusive lock that dies with the process. Return False if another has it."""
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


def share_file(source: Path, target: Path, mode: int = 0o666) -> bool:
    """Make `target` a reflink to `source`, or else a hard link, and return whether either worked.

    A reflink is created with `mode`. A hard link has the permissions of `source`.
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


def lock_limit() -> int | None:
    """Raise the memlock limit as far as allowed, and return it; None if there is none."""
    if sys.platform == "win32":
        return 0
    _, hard = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (hard, hard))
    return None if hard == resource.RLIM_INFINITY else hard


def may_lock_beyond(limit: int) -> bool:
    """Tell whether this process is exempt from the memlock limit, without using any memory."""
    if sys.platform != "linux":
        return False
    with mmap.mmap(-1, limit + mmap.PAGESIZE) as area:
        address = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(area)))
        return bool(_libc().mlock2(address, ctypes.c_size_t(len(area)), _MLOCK_ONFAULT) == 0)


class Mapping:
    """A read-only mapping of part of a file, for the calls that `mmap.mmap` lacks. POSIX only."""

    def __init__(self, fd: int, offset: int, size: int) -> None:
        self._start = offset // mmap.PAGESIZE * mmap.PAGESIZE
        self._size = offset + size - self._start
        self._address = self._call(
            "mmap", 0, self._size, mmap.PROT_READ, mmap.MAP_SHARED, fd, self._start
        )

    def close(self) -> None:
        self._call("munmap", self._address, self._size)

    def lock(self) -> None:
        """Hold the pages in the page cache, for every process, until this mapping is closed."""
        self._call("madvise", self._address, self._size, mmap.MADV_RANDOM)  # no read-ahead
        self._call("mlock", self._address, self._size)

    def resident_pages(self) -> int:
        flags = ctypes.create_string_buffer(-(-self._size // mmap.PAGESIZE))
        self._call("mincore", self._address, self._size, ctypes.addressof(flags))
        return flags.raw.translate(bytes(value & 1 for value in range(256))).count(1)

    def _call(self, name: str, *arguments: int) -> int:
        result = int(getattr(_libc(), name)(*map(ctypes.c_ssize_t, arguments)))
        if result == -1:
            number = ctypes.get_errno()
            raise OSError(number, os.strerror(number))
        return result


def resident_bytes(fd: int, offset: int, size: int) -> int | None:
    """Return how much of a file's range is in the page cache, or None if that cannot be asked."""
    if sys.platform == "win32":
        return None
    if not size:
        return 0
    with contextlib.closing(Mapping(fd, offset, size)) as mapping:
        return min(mapping.resident_pages() * mmap.PAGESIZE, size)


def drop_cache(fd: int, offset: int, size: int) -> bool:
    """Evict a file from the page cache, and return whether the given range is really gone."""
    with contextlib.suppress(OSError):
        os.fsync(fd)  # dirty pages would stay
    return advise(fd, "DONTNEED") and (resident_bytes(fd, offset, size) or 0) <= size // 1000


def keep_freed_memory() -> None:
    """Have glibc reuse buffers of a few MiB, rather than fault fresh pages in for each one."""
    if sys.platform == "linux":
        trim_threshold, mmap_threshold = -1, -3  # from malloc.h
        if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
            mallopt(mmap_threshold, 32 << 20)
            mallopt(trim_threshold, 64 << 20)


def limit_time(seconds: float) -> None:
    """End this process with `OUT_OF_TIME` after that much more CPU time, whatever it is doing.

    Zero lifts the limit. Windows counts the time on the clock instead.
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
    """Make allocations fail once this process has grown by `size` since the first such call."""
    if sys.platform == "win32":
        # A JOBOBJECT_EXTENDED_LIMIT_INFORMATION with JOB_OBJECT_LIMIT_PROCESS_MEMORY.
        limits = struct.pack("=16xI92xQ24x", 0x100, _WINDOWS_INTERPRETER + size)
        if not ctypes.windll.kernel32.SetInformationJobObject(_own_job(), 9, limits, len(limits)):
            raise ctypes.WinError()
    else:
        wanted, hard = _first_address_space() + size, resource.getrlimit(resource.RLIMIT_AS)[1]
        soft = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        resource.setrlimit(resource.RLIMIT_AS, (soft, hard))


@functools.cache
def _first_address_space() -> int:
    import psutil

    return int(psutil.Process().memory_info().vms)


if sys.platform == "win32":

    @functools.cache
    def _own_job() -> Any:
        kernel = ctypes.windll.kernel32
        job = ctypes.c_void_p(kernel.CreateJobObjectW(None, None))
        if not kernel.AssignProcessToJobObject(job, ctypes.c_void_p(-1)):  # this process
            raise ctypes.WinError()
        return job
