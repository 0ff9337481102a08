"""Portable wrappers for the system calls that differ between Linux, macOS and Windows."""

import contextlib
import ctypes
import errno
import functools
import mmap
import os
import signal
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from ggufkit.units import MIB, ceil_div

if sys.platform == "win32":
    import msvcrt

    from ggufkit import windows
else:
    import fcntl
    import resource

if TYPE_CHECKING:
    import psutil
    from _typeshed import ReadableBuffer, WriteableBuffer

# The `returncode` of a subprocess that `limit_time` has killed.
TIMEOUT_RETURNCODE = 1 if sys.platform == "win32" else -signal.SIGPROF
_FICLONE = 0x40049409  # Linux's ioctl that makes a reflink
_MLOCK_ONFAULT = 1  # mlock2's flag to lock pages only once they are touched
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # mallopt's parameter ids, from malloc.h


def name() -> str:
    """Return the operating system's name: "linux", "windows", "macos", or Python's for another."""
    return {"win32": "windows", "darwin": "macos"}.get(sys.platform, sys.platform)


def cache_folder() -> Path:
    """Return ggufkit's cache folder. XDG_CACHE_HOME moves it on every system."""
    import platformdirs

    if home := os.environ.get("XDG_CACHE_HOME", "").strip():
        return Path(home, "ggufkit").absolute()
    return platformdirs.user_cache_path("ggufkit")


def open_file(path: Path, writable: bool) -> int:
    """Return a file's descriptor. A `writable` file is created if need be."""
    if sys.platform == "win32":
        return windows.open_file(path, writable)
    return os.open(path, os.O_RDWR | os.O_CREAT if writable else os.O_RDONLY, 0o666)


def read_at(fd: int, buffer: "WriteableBuffer", offset: int) -> int:
    """Read into `buffer` like pread, and return the number of bytes read, which may be fewer."""
    if sys.platform == "win32":
        return windows.pread(fd, buffer, offset)
    return os.preadv(fd, [buffer], offset)


def write_at(fd: int, data: "ReadableBuffer", offset: int) -> int:
    """Write like pwrite, and return the number of bytes written, which may be fewer than given."""
    if sys.platform == "win32":
        return windows.pwrite(fd, data, offset)
    return os.pwrite(fd, data, offset)


def resize(fd: int, size: int) -> None:
    if sys.platform == "win32":
        return windows.resize(fd, size)
    os.ftruncate(fd, size)


def create(path: Path, private: bool) -> None:
    """Create an empty file that does not exist yet. Only its owner may use a `private` one."""
    if sys.platform == "win32" and private:
        return os.close(windows.create_private(path))
    path.touch(0o600 if private else 0o666, exist_ok=False)


def scratch_file(folder: Path) -> IO[bytes]:
    """Open a new file that no other user can read, and that is gone once it is closed."""
    if sys.platform == "win32":  # `tempfile`'s would have its folder's permissions.
        path = folder / f".ggufkit-{os.urandom(8).hex()}"
        return open(windows.create_private(path, delete_on_close=True), "r+b")
    return tempfile.TemporaryFile(dir=folder)


def is_in_use(path: Path) -> bool:
    """Tell whether another program keeps a file from being replaced, as only Windows lets it."""
    if sys.platform == "win32":
        return windows.is_in_use(path)
    return False


def can_symlink(folder: Path) -> bool:
    """Tell whether a symlink can be made in a folder. FAT has none, and on Windows they need a
    privilege. It raises OSError if nothing can be written there."""
    with tempfile.TemporaryDirectory(prefix=".ggufkit-", dir=folder) as scratch:
        link = Path(scratch, "link")
        with contextlib.suppress(OSError):
            link.symlink_to("target")
        return link.is_symlink()


def ansi_path(path: Path) -> str:
    """Return a name for a file that a Windows program can read in its ANSI code page, if any."""
    if sys.platform == "win32" and not str(path).isascii():
        return windows.short_path(path)
    return str(path)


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
    """Tell whether the file can be read past the page cache."""
    try:
        if sys.platform == "win32":
            with windows.unbuffered_reader(path, mmap.PAGESIZE, 1) as read:
                read([0])
        elif sys.platform == "linux":
            with (
                open(os.open(path, os.O_RDONLY | os.O_DIRECT), "rb", buffering=0) as file,
                mmap.mmap(-1, mmap.PAGESIZE) as aligned,
            ):
                file.readinto(aligned)
        else:
            return False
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
            os.lseek(fd, 0, os.SEEK_SET)
            msvcrt.locking(fd, msvcrt.LK_NBLCK, 1)
        except OSError:
            return False
        return True
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def reflink_or_link(source: Path, target: Path, private: bool = False) -> bool:
    """Create `target` as a reflink to `source`, or else a hard link. Return whether either worked.

    A reflink (a copy-on-write clone) can be `private`. A hard link keeps the source's permissions.
    """
    if sys.platform == "linux":
        create(target, private)
        with open(source, "rb") as old, open(target, "wb") as new, contextlib.suppress(OSError):
            fcntl.ioctl(new, _FICLONE, old.fileno())
            os.fsync(new)
            return True
        target.unlink()
    if is_in_use(source):  # The link could not be renamed into place.
        return False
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


def io_counters() -> tuple[int, int] | None:
    """Return this process's bytes read from storage and its page faults, or None on Windows."""
    if sys.platform == "win32":
        return None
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
        return None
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


class _FileMapping:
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
            if number in (errno.ENOMEM, errno.EAGAIN):
                raise MemoryError
            raise OSError(number, os.strerror(number))
        return result


@contextlib.contextmanager
def locked_in_memory(fd: int, offset: int, size: int) -> Iterator[None]:
    """Keep a range of a file in the page cache. It raises MemoryError if the system will not."""
    if sys.platform == "win32":
        mapping = windows.FileMapping(fd, offset, size)
    else:
        mapping = _FileMapping(fd, offset, size)
    with contextlib.closing(mapping):
        mapping.lock()
        yield


def resident_bytes(fd: int, offset: int, size: int) -> int | None:
    """Return how many bytes of a file's range are in the page cache, or None on Windows."""
    if sys.platform == "win32":
        return None
    if not size:
        return 0
    with contextlib.closing(_FileMapping(fd, offset, size)) as mapping:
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


def process_tree(pid: int) -> list["psutil.Process"]:
    """Return a process and all that it has started, or nothing if it has ended."""
    import psutil

    with contextlib.suppress(psutil.Error):
        top = psutil.Process(pid)
        return [top, *top.children(recursive=True)]
    return []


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

    The baseline is its virtual memory at the first call.
    """
    if sys.platform == "win32":
        windows.limit_memory(size)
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
