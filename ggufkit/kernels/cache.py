"""numba's disk cache, keyed on everything that goes into a kernel.

numba itself checks only the kernel's own file, though it compiles in the helpers and the constants
of other modules. Here a digest of all those is part of the cache files' names.
"""

import contextlib
import functools
import hashlib
import pickle
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
from numba.core import caching

_CONSTANTS = (int, float, str, bytes, tuple, np.generic, np.ndarray)
_sources: dict[str, bytes] = {}  # each module's digest, from when it was imported


class KernelCache:
    """A dispatcher's cache. It is opened on first use, when all of the kernel's helpers exist."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        _read_sources(function.__module__)

    @functools.cached_property
    def _cache(self) -> Any:
        try:
            return _Cache(self._function)
        except RuntimeError:  # nowhere to write, as in a read-only container
            return caching.NullCache()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cache, name)


class _Names(caching.CompileResultCacheImpl):  # type: ignore[misc]
    def __init__(self, function: Callable[..., Any]) -> None:
        self.digest = hashlib.sha256(b"".join(_ingredients(function, set()))).hexdigest()[:16]
        super().__init__(function)

    def get_filename_base(self, fullname: str, abiflags: str) -> str:
        return f"{super().get_filename_base(fullname, abiflags)}.{self.digest}"


class _Cache(caching.FunctionCache):  # type: ignore[misc]
    _impl_class = _Names

    def save_overload(self, signature: Any, compiled: Any) -> None:
        """Store the kernel, and delete what was compiled from its earlier sources."""
        super().save_overload(signature, compiled)
        kernel = self._impl.filename_base.partition("-")[0]
        for path in Path(self.cache_path).glob(f"{kernel}-*.nb[ic]"):
            if self._impl.digest not in path.name:
                with contextlib.suppress(OSError):  # another process has deleted it, or reads it
                    path.unlink()


@functools.cache
def _read_sources(module: str) -> None:
    """Digest this package's modules now, since they may be edited before a kernel first runs."""
    package = module.partition(".")[0]
    for name, each in list(sys.modules.items()):
        if name.partition(".")[0] == package and name not in _sources:
            file = Path(getattr(each, "__file__", None) or "")
            _sources[name] = hashlib.sha256(file.read_bytes() if file.is_file() else b"").digest()


def _ingredients(value: Any, seen: set[FunctionType]) -> Iterator[bytes]:
    """Yield a constant's value, or the name of a function or a class with the digest of its
    module. For a function, also yield the ingredients of everything that it names."""
    if isinstance(value, _CONSTANTS):
        yield pickle.dumps(value, protocol=5)
        return
    value = getattr(value, "__wrapped__", value)  # what numba has compiled, or made an intrinsic of
    yield getattr(value, "__name__", "").encode()  # a global may be bound to one of several
    if (module := getattr(value, "__module__", None)) not in _sources:
        return
    yield _sources[module]
    if isinstance(value, FunctionType) and value not in seen:
        seen.add(value)
        for named in _named_by(value):
            yield from _ingredients(named, seen)


def _named_by(function: FunctionType) -> Iterator[Any]:
    """The globals that a function names, directly or through a module, and its other captures."""
    names = sorted(set(_names_in(function.__code__)))
    scopes = [function.__globals__]
    for scope in scopes:
        for name in filter(scope.__contains__, names):
            if not isinstance(value := scope[name], ModuleType):
                yield value
            elif value.__name__ in _sources and all(vars(value) is not each for each in scopes):
                scopes.append(vars(value))
    yield from (cell.cell_contents for cell in function.__closure__ or ())
    yield from function.__defaults__ or ()


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
