"""Compiling hot loops with numba, and the few machine operations that it does not offer.

Compiled kernels are cached on disk. numba checks only a kernel's own file for changes, though it
compiles in the helpers and constants of other modules. So here a digest of all those is part of
the cache files' names.

Importing numba takes a third of a second, so only modules that hold kernels import this one.
"""

import contextlib
import functools
import hashlib
import pickle
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import TYPE_CHECKING, Any, TypeVar, cast

import numba
import numpy as np
from llvmlite import ir
from numba.core import caching, cgutils, types
from numba.extending import intrinsic
from numpy.typing import NDArray

Array = NDArray[Any]
F = TypeVar("F", bound=Callable[..., Any])
_CONSTANTS = (int, float, str, bytes, tuple, np.generic, np.ndarray)
_sources: dict[str, bytes] = {}  # each module's digest, from when it was imported


def kernel(function: F) -> F:
    """Compile on first use, cache on disk, and run without the GIL. Indices are not checked."""
    _digest_sources(function.__module__)
    compiled = numba.njit(nogil=True, error_model="numpy")(function)
    compiled._cache = _LazyCache(function)
    return cast(F, compiled)


class _LazyCache:
    """Opens a kernel's disk cache on first use, when all of the kernel's helpers are defined."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    @functools.cached_property
    def _cache(self) -> Any:
        try:
            return _DigestCache(self._function)
        except RuntimeError:  # nowhere to write, as in a read-only container
            return caching.NullCache()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cache, name)


class _DigestNames(caching.CompileResultCacheImpl):  # type: ignore[misc]
    def __init__(self, function: Callable[..., Any]) -> None:
        self.digest = hashlib.sha256(b"".join(_dependencies(function, set()))).hexdigest()[:16]
        super().__init__(function)

    def get_filename_base(self, fullname: str, abiflags: str) -> str:
        return f"{super().get_filename_base(fullname, abiflags)}.{self.digest}"


class _DigestCache(caching.FunctionCache):  # type: ignore[misc]
    _impl_class = _DigestNames

    def save_overload(self, signature: Any, compiled: Any) -> None:
        """Store the kernel, and delete what was compiled from its earlier sources."""
        super().save_overload(signature, compiled)
        kernel = self._impl.filename_base.partition("-")[0]
        for path in Path(self.cache_path).glob(f"{kernel}-*.nb[ic]"):
            if self._impl.digest not in path.name:
                with contextlib.suppress(OSError):  # another process has deleted it, or reads it
                    path.unlink()


@functools.cache
def _digest_sources(module: str) -> None:
    """Digest this package's modules now, since they may be edited before a kernel first runs."""
    package = module.partition(".")[0]
    for name, each in list(sys.modules.items()):
        if name.partition(".")[0] == package and name not in _sources:
            file = Path(getattr(each, "__file__", None) or "")
            _sources[name] = hashlib.sha256(file.read_bytes() if file.is_file() else b"").digest()


def _dependencies(value: Any, seen: set[FunctionType]) -> Iterator[bytes]:
    """Yield the bytes that a cached kernel depends on: a constant's value, or a function's or
    class's name and the digest of its module. Everything that a function names is followed."""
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
            yield from _dependencies(named, seen)


def _named_by(function: FunctionType) -> Iterator[Any]:
    """Yield the globals that a function names, also through modules, and what else it captures."""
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


if TYPE_CHECKING:

    def popcount(word: Any) -> int: ...
    def load_u64(data: Array, at: Any) -> Any: ...
    def copy_row(target: Array, to: Any, source: Array, start: Any) -> None: ...

else:

    @intrinsic
    def popcount(context, word):
        return types.int64(types.uint64), lambda _, builder, __, args: builder.ctpop(args[0])

    @intrinsic
    def load_u64(context, data, at):
        """Read eight bytes of a contiguous byte vector as one number, at any alignment."""

        def generate(context, builder, signature, args):
            array = context.make_array(signature.args[0])(context, builder, args[0])
            word = ir.IntType(64).as_pointer()
            return builder.load(builder.bitcast(builder.gep(array.data, [args[1]]), word), align=1)

        return types.uint64(data, types.int64), generate

    @intrinsic
    def copy_row(context, target, to, source, start):
        """Do `target[to] = source[start]` for contiguous byte matrices, as one memcpy."""

        def generate(context, builder, signature, args):
            def row(i):
                array = context.make_array(signature.args[i])(context, builder, args[i])
                width = cgutils.unpack_tuple(builder, array.shape)[1]
                return builder.gep(array.data, [builder.mul(args[i + 1], width)]), width

            (destination, _), (origin, width) = row(0), row(2)
            cgutils.raw_memcpy(builder, destination, origin, width, ir.Constant(width.type, 1))
            return context.get_dummy_value()

        return types.void(target, types.int64, source, types.int64), generate
