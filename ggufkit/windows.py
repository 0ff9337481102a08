"""The calls of Windows that the standard library lacks. They do for `system` what POSIX's do."""

import contextlib
import ctypes
import functools
import mmap
import msvcrt
import os
import struct
import sys
from collections.abc import Iterator, Sequence
from ctypes import byref, c_size_t, c_ulong, c_ulonglong, c_void_p
from pathlib import Path
from typing import Any

from ggufkit.units import MIB

assert sys.platform == "win32"  # This tells mypy to skip the rest on other systems.

# These are from the Windows SDK's headers.
_SHARING_VIOLATION, _END_OF_FILE, _PENDING = 32, 38, 997
_READ, _WRITE, _DELETE, _SHARE_ALL = 0x80000000, 0x40000000, 0x10000, 7
_CREATE_NEW, _OPEN_EXISTING, _OPEN_ALWAYS = 1, 3, 4
_DIRECT = 0x20000000 | 0x40000000  # FILE_FLAG_NO_BUFFERING and FILE_FLAG_OVERLAPPED
_DELETE_ON_CLOSE = 0x04000000
_END_OF_FILE_CLASS, _EXTENDED_LIMITS_CLASS = 6, 9
_LIMIT_PROCESS_MEMORY, _KILL_ON_CLOSE = 0x100, 0x2000
_REMOTE_DRIVE = 4
_THIS_PROCESS = _INVALID_HANDLE = c_void_p(-1)
_MAX_TRANSFER = 1 << 30
# It inherits no rights, and gives all to the system, the administrators and its owner.
_PRIVATE_RIGHTS = "D:P(A;;FA;;;SY)(A;;FA;;;BA)(A;;FA;;;OW)"

_kernel = ctypes.WinDLL("kernel32", use_last_error=True)
for _name in ("CreateFileW", "CreateEventW", "CreateJobObjectW"):
    getattr(_kernel, _name).restype = c_void_p


class _Overlapped(ctypes.Structure):
    _fields_ = (("status", c_size_t * 2), ("offset", c_ulonglong), ("event", c_void_p))


class _SecurityAttributes(ctypes.Structure):
    _fields_ = (("size", c_ulong), ("descriptor", c_void_p), ("inherited", c_ulong))


def _check(result: Any, path: Path | None = None, harmless: int = 0) -> Any:
    """Return a call's result, or raise the error that it stands for, unless that is `harmless`."""
    code = ctypes.get_last_error()
    if (not result or result == _INVALID_HANDLE.value) and code != harmless:
        # In a variable, the error would form a cycle with its traceback. Every caller's mapped
        # files would then stay locked until the garbage collector ran, even if it was handled.
        raise OSError(None, ctypes.FormatError(code).strip(), path and str(path), code)
    return result


@contextlib.contextmanager
def _closing(handle: int) -> Iterator[c_void_p]:
    try:
        yield c_void_p(handle)
    finally:
        _kernel.CloseHandle(c_void_p(handle))


def _create_file(
    path: Path, access: int, creation: int = _OPEN_EXISTING, flags: int = 0, security: Any = None
) -> int:
    arguments = c_ulong(access), _SHARE_ALL, security, creation, c_ulong(flags), None
    return int(_check(_kernel.CreateFileW(str(path), *arguments), path))


def open_file(path: Path, writable: bool) -> int:
    """Return a descriptor which, unlike one of `os.open`, lets the file be renamed meanwhile."""
    if "\0" in str(path):
        raise ValueError("embedded null character")
    how = (_READ | _WRITE, _OPEN_ALWAYS) if writable else (_READ, _OPEN_EXISTING)
    flags = os.O_NOINHERIT | (os.O_RDWR if writable else os.O_RDONLY)
    return msvcrt.open_osfhandle(_create_file(path, *how), flags)


def _handle_of(fd: int) -> c_void_p:
    return c_void_p(msvcrt.get_osfhandle(fd))


def _address_of(buffer: Any) -> c_void_p:
    import numpy as np  # ctypes gives no address of a buffer that is read-only.

    return c_void_p(np.frombuffer(buffer, np.uint8).__array_interface__["data"][0])


def _transfer(call: Any, fd: int, buffer: Any, offset: int) -> int:
    done, size = c_ulong(), min(memoryview(buffer).nbytes, _MAX_TRANSFER)
    place = _Overlapped(offset=offset)
    result = call(_handle_of(fd), _address_of(buffer), size, byref(done), byref(place))
    _check(result, harmless=_END_OF_FILE)
    return done.value


pread = functools.partial(_transfer, _kernel.ReadFile)
pwrite = functools.partial(_transfer, _kernel.WriteFile)


def resize(fd: int, size: int) -> None:
    """Set a file's size. The C runtime's call, which `os` makes, writes zeros up to the new end."""
    end = byref(c_ulonglong(size))
    _check(_kernel.SetFileInformationByHandle(_handle_of(fd), _END_OF_FILE_CLASS, end, 8))


def create_private(path: Path, delete_on_close: bool = False) -> int:
    """Create a file that only its owner may use, and return its descriptor."""
    security = _SecurityAttributes(ctypes.sizeof(_SecurityAttributes), _private_descriptor())
    flags = _DELETE_ON_CLOSE if delete_on_close else 0
    handle = _create_file(path, _READ | _WRITE, _CREATE_NEW, flags, byref(security))
    return msvcrt.open_osfhandle(handle, os.O_RDWR | os.O_NOINHERIT)


@functools.cache
def _private_descriptor() -> int | None:
    descriptor, library = c_void_p(), ctypes.WinDLL("advapi32", use_last_error=True)
    convert = library.ConvertStringSecurityDescriptorToSecurityDescriptorW
    _check(convert(_PRIVATE_RIGHTS, 1, byref(descriptor), None))
    return descriptor.value


def is_in_use(path: Path) -> bool:
    """Tell whether a program has the file open in a way that keeps it from being replaced."""
    try:
        with _closing(_create_file(path, _DELETE)):
            return False
    except OSError as error:
        return error.winerror == _SHARING_VIOLATION


@contextlib.contextmanager
def unbuffered_reader(path: Path, size: int, in_flight: int) -> Iterator[Any]:
    """Yield a function that reads `size` bytes at each of up to `in_flight` offsets, all at once
    and past the page cache, and drops them. The offsets and the size must be whole pages."""

    def read(offsets: Sequence[int]) -> None:
        places = [_Overlapped(offset=at, event=e) for at, e in zip(offsets, events, strict=False)]
        with contextlib.ExitStack() as reads:  # Every read that began is waited for.
            for place in map(byref, places):
                _check(_kernel.ReadFile(file, into, size, None, place), path, harmless=_PENDING)
                reads.callback(finish, place)

    def finish(place: Any) -> None:
        _check(_kernel.GetOverlappedResult(file, place, byref(c_ulong()), True), path)

    with contextlib.ExitStack() as stack:
        file = stack.enter_context(_closing(_create_file(path, _READ, flags=_DIRECT)))
        into = _address_of(stack.enter_context(mmap.mmap(-1, size)))
        events = [stack.enter_context(event(None)) for _ in range(in_flight)]
        yield read


def is_on_network(path: Path) -> bool:
    return bool(_kernel.GetDriveTypeW(path.resolve().anchor) == _REMOTE_DRIVE)


def short_path(path: Path) -> str:
    """Return a path's 8.3 form, which is in ASCII, or the path itself on a drive that has none."""
    buffer = ctypes.create_unicode_buffer(1 << 15)
    _check(_kernel.GetShortPathNameW(str(path), buffer, len(buffer)), path)
    return buffer.value


class FileMapping:
    """A read-only view of part of a file, which can be locked in memory."""

    def __init__(self, fd: int, offset: int, size: int) -> None:
        self._lead = offset % mmap.ALLOCATIONGRANULARITY
        start, end = offset - self._lead, min(offset + size, os.fstat(fd).st_size)
        self._view = mmap.mmap(fd, end - start, access=mmap.ACCESS_READ, offset=start)

    def close(self) -> None:
        self._view.close()

    def lock(self) -> None:
        """A process may lock only as much as its minimum working set, so this raises that first."""
        least, most, size = c_size_t(), c_size_t(), len(self._view) - self._lead
        _check(_kernel.GetProcessWorkingSetSize(_THIS_PROCESS, byref(least), byref(most)))
        sizes = (c_size_t(each.value + size + 2 * mmap.PAGESIZE) for each in (least, most))
        start = _address_of(memoryview(self._view)[self._lead :])
        if not (
            _kernel.SetProcessWorkingSetSize(_THIS_PROCESS, *sizes)
            and _kernel.VirtualLock(start, c_size_t(size))
        ):
            raise MemoryError


def event(name: str | None) -> contextlib.AbstractContextManager[c_void_p]:
    """Create an event that stays set. Another process can set one that has a name."""
    return _closing(_check(_kernel.CreateEventW(None, True, False, name)))


def wait_for(handle: c_void_p, seconds: float) -> bool:
    """Wait until an event is set, for `seconds` at most, and tell whether it is."""
    return not _kernel.WaitForSingleObject(handle, round(1000 * seconds))


def limit_memory(size: int) -> None:
    """Make allocations fail beyond `size` bytes and the 32 MiB that Python starts with."""
    _set_limits(_LIMIT_PROCESS_MEMORY, 32 * MIB + size)


def end_children_with_this_process() -> None:
    _set_limits(_KILL_ON_CLOSE)


def _set_limits(flags: int, memory: int = 0) -> None:
    # This is a JOBOBJECT_EXTENDED_LIMIT_INFORMATION, with LimitFlags and ProcessMemoryLimit.
    limits = struct.pack("=16xI92xQ24x", flags, memory)
    _check(_kernel.SetInformationJobObject(_job(), _EXTENDED_LIMITS_CLASS, limits, len(limits)))


@functools.cache
def _job() -> c_void_p:
    """Put this process into a new job object, through which limits are set."""
    job = c_void_p(_check(_kernel.CreateJobObjectW(None, None)))
    _check(_kernel.AssignProcessToJobObject(job, _THIS_PROCESS))
    return job
