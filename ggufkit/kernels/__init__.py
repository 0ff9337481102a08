"""Compiling hot loops with numba, and the few machine operations that it does not offer.

Importing numba takes a third of a second, so only modules that hold kernels import this one.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar, cast

import numba
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic
from numpy.typing import NDArray

from ggufkit.kernels.cache import KernelCache

Array = NDArray[Any]
F = TypeVar("F", bound=Callable[..., Any])


def kernel(function: F) -> F:
    """Compile on first use, cache on disk, and run without the GIL. Indices are not checked."""
    compiled = numba.njit(nogil=True, error_model="numpy")(function)
    compiled._cache = KernelCache(function)
    return cast(F, compiled)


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
        """Eight bytes of a contiguous byte vector, at any alignment."""

        def generate(context, builder, signature, args):
            array = context.make_array(signature.args[0])(context, builder, args[0])
            word = ir.IntType(64).as_pointer()
            return builder.load(builder.bitcast(builder.gep(array.data, [args[1]]), word), align=1)

        return types.uint64(data, types.int64), generate

    @intrinsic
    def copy_row(context, target, to, source, start):
        """`target[to] = source[start]` for contiguous byte matrices, as one memcpy."""

        def generate(context, builder, signature, args):
            def row(i):
                array = context.make_array(signature.args[i])(context, builder, args[i])
                width = cgutils.unpack_tuple(builder, array.shape)[1]
                return builder.gep(array.data, [builder.mul(args[i + 1], width)]), width

            (destination, _), (origin, width) = row(0), row(2)
            cgutils.raw_memcpy(builder, destination, origin, width, ir.Constant(width.type, 1))
            return context.get_dummy_value()

        return types.void(target, types.int64, source, types.int64), generate
