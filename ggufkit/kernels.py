"""The `@kernel` decorator, which compiles a hot loop with numba, and a few intrinsics.

Compiled kernels are cached on disk. numba recompiles only when a kernel's own file changes, so it
would run stale code after an edit of a helper or constant in another module. To prevent that, the
names of the cache files include a hash of everything that the kernel depends on.

Importing numba takes a third of a second, so only modules that define kernels import this one.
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
_CONSTANT_TYPES = (int, float, str, bytes, tuple, np.generic, np.ndarray)
_source_hashes: dict[str, bytes] = {}  # by module name, the hash of its source at import time


def kernel(function: F) -> F:
    """Compile a function with numba on first use, and cache the result on disk. It runs without the
    GIL and without bounds checks."""
    _hash_sources(function.__module__)
    compiled = numba.njit(nogil=True, error_model="numpy")(function)
    compiled._cache = _LazyCache(function)
    return cast(F, compiled)


class _LazyCache:
    """Delays opening a kernel's disk cache until first use. The cache's name depends on the
    kernel's helpers, and some of those are not yet defined when the decorator runs."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    @functools.cached_property
    def _cache(self) -> Any:
        try:
            return _HashedCache(self._function)
        except RuntimeError:  # nowhere to write, as in a read-only container
            return caching.NullCache()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cache, name)


class _HashedFileNames(caching.CompileResultCacheImpl):  # type: ignore[misc]
    """Adds a hash of a kernel's dependencies to the names of its cache files."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.digest = hashlib.sha256(b"".join(_dependencies(function, set()))).hexdigest()[:16]
        super().__init__(function)

    def get_filename_base(self, fullname: str, abiflags: str) -> str:
        return f"{super().get_filename_base(fullname, abiflags)}.{self.digest}"


class _HashedCache(caching.FunctionCache):  # type: ignore[misc]
    _impl_class = _HashedFileNames

    def save_overload(self, signature: Any, compiled: Any) -> None:
        """Store the compiled kernel, and delete its cache files that have an outdated hash."""
        super().save_overload(signature, compiled)
        kernel = self._impl.filename_base.partition("-")[0]
        for path in Path(self.cache_path).glob(f"{kernel}-*.nb[ic]"):
            if self._impl.digest not in path.name:
                with contextlib.suppress(OSError):  # another process has deleted it, or reads it
                    path.unlink()


@functools.cache
def _hash_sources(module: str) -> None:
    """Hash the source of each imported module in `module`'s top-level package. This is done at
    import, because a file that is edited later no longer matches the code that gets compiled."""
    package = module.partition(".")[0]
    for name, each in list(sys.modules.items()):
        if name.partition(".")[0] == package and name not in _source_hashes:
            file = Path(getattr(each, "__file__", None) or "")
            _source_hashes[name] = hashlib.sha256(
                file.read_bytes() if file.is_file() else b""
            ).digest()


def _dependencies(value: Any, seen: set[FunctionType]) -> Iterator[bytes]:
    """Yield bytes that change whenever `value` does. For a constant, they are its value. For a
    function or class, they are its name and its module's hash, and then recursively the bytes of
    everything that the function refers to."""
    if isinstance(value, _CONSTANT_TYPES):
        yield pickle.dumps(value, protocol=5)
        return
    value = getattr(value, "__wrapped__", value)  # the Python function behind a numba wrapper
    yield getattr(value, "__name__", "").encode()  # it may vary by CPU, as `simd.to_half` does
    if (module := getattr(value, "__module__", None)) not in _source_hashes:
        return
    yield _source_hashes[module]
    if isinstance(value, FunctionType) and value not in seen:
        seen.add(value)
        for named in _referenced_by(value):
            yield from _dependencies(named, seen)


def _referenced_by(function: FunctionType) -> Iterator[Any]:
    """Yield the objects that a function refers to: globals, attributes of the package's modules,
    closure variables and default arguments."""
    names = sorted(set(_names_in(function.__code__)))
    scopes = [function.__globals__]
    for scope in scopes:  # The list grows as modules are found.
        for name in filter(scope.__contains__, names):
            value = scope[name]
            if not isinstance(value, ModuleType):
                yield value
            elif value.__name__ in _source_hashes and all(
                vars(value) is not each for each in scopes
            ):
                scopes.append(vars(value))
    yield from (cell.cell_contents for cell in function.__closure__ or ())
    yield from function.__defaults__ or ()


def _names_in(code: CodeType) -> Iterator[str]:
    """Yield the global and attribute names used in `code`, including its nested functions."""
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
        """Read a uint64 from a contiguous byte array at offset `at`, which may be unaligned."""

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
