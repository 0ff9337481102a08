"""Calling the shared libraries of the user's llama.cpp, to compute single nodes of its graphs.

Nothing here is compiled against llama.cpp, so only its most stable functions are used. The one
struct that must be known is `ggml_tensor`, and its layout is checked when the libraries are loaded.
"""

import contextlib
import ctypes
import functools
import threading
from collections.abc import Iterator, Sequence
from ctypes import c_bool, c_char, c_char_p, c_int, c_int64, c_size_t, c_void_p
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ggufkit.errors import InputError, UnsupportedError
from ggufkit.llamacpp.programs import Libraries

Floats = NDArray[np.float32]
F32, I32 = 0, 26  # values of `ggml_type`
COMPUTE = 16  # the flag of a node that is to be computed, unlike one in a branch that is not taken
_CPU, _GPU, _INTEGRATED_GPU = range(3)  # values of `ggml_backend_dev_type`
_CONTEXT_BYTES = 1 << 16  # enough for a few tensors without data, and a graph of them
_GRAPH_NODES = 8
_FULL_PRECISION = 10  # GGML_PREC_F32, without which some GPUs add up a product in 16 bits
_WINDOWS_CORE = ("ggml", "ggml-base")
# Below this many tokens, sending a matrix to the GPU takes longer than multiplying by it here.
_MIN_GPU_TOKENS = 64
_IGNORE_LOG = ctypes.CFUNCTYPE(None, c_int, c_void_p, c_void_p)(lambda *message: None)
_REMEDY = "Give --engine a llama.cpp from 2026 or later that has shared libraries"


class Pointer(c_void_p):
    """An opaque C pointer. ctypes would turn a plain `c_void_p` into an int, and later cut it."""


class RawTensor(ctypes.Structure):
    """ggml's `struct ggml_tensor`."""

    _fields_ = (
        *(("type", c_int), ("buffer", c_void_p), ("ne", c_int64 * 4), ("nb", c_size_t * 4)),
        *(("op", c_int), ("op_params", c_int * 16), ("flags", c_int), ("src", c_void_p * 10)),
        *(("view_src", c_void_p), ("view_offs", c_size_t), ("data", c_void_p)),
        *(("name", c_char * 64), ("extra", c_void_p), ("padding", c_char * 8)),
    )


class _ContextOptions(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("memory", c_void_p), ("no_alloc", c_bool))


class Operand(NamedTuple):
    """A tensor of a graph, as a view of a numbered buffer. Its axes are in ggml's order."""

    buffer: int
    offset: int
    type: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class Node(NamedTuple):
    """One operation of a graph. `result` may be a view of a buffer that it changes in place."""

    op: str
    name: str
    code: int  # the number of `op` in this build
    parameters: tuple[int, ...]
    result: Operand
    sources: tuple[Operand | None, ...]

    def source(self, number: int) -> Operand:
        source = self.sources[number]
        assert source, f"{self.op} always has this source"
        return source

    @property
    def operands(self) -> list[Operand]:
        return [self.result, *filter(None, self.sources)]


class Library:
    """libllama and the ggml libraries that it links, with their backends loaded."""

    def __init__(self, libraries: Libraries) -> None:
        self.path = path = libraries.llama
        # Except on Windows, a library's handle also finds the functions of those that it links.
        others = [each for each in path.parent.glob("ggml*.dll") if each.stem in _WINDOWS_CORE]
        try:
            self._handles = [ctypes.CDLL(str(each)) for each in (path, *others)]
        except OSError as error:
            raise InputError(f"{path} cannot be loaded ({error})", _REMEDY) from None
        self.call("ggml_log_set", None, _IGNORE_LOG, None)
        if not self._device(_CPU):
            self.call("ggml_backend_load_all_from_path", None, str(libraries.folder).encode())
        if not self._device(_CPU):  # A distribution's build knows a folder of its own.
            self.call("ggml_backend_load_all", None)
        if not (self._device(_CPU) and self._has_known_layout()):
            raise UnsupportedError(f"ggufkit cannot use the ggml of {path}", _REMEDY)
        self._gpu_lock = threading.Lock()

    def call(self, name: str, returns: Any, *arguments: object) -> Any:
        """Call a C function. A Python int is passed as a C int, and a pointer stays a `Pointer`."""
        return self._function(name, returns)(*arguments)

    @functools.cache  # noqa: B019 (A library is never unloaded.)
    def _function(self, name: str, returns: Any) -> Any:
        for handle in self._handles:
            if hasattr(handle, name):
                function = handle[name]
                function.restype = returns
                return function
        raise UnsupportedError(f"{self.path} lacks the function {name}", _REMEDY)

    def _device(self, kind: int) -> Pointer:
        return self.call("ggml_backend_dev_by_type", Pointer, kind)  # type: ignore[no-any-return]

    @contextlib.contextmanager
    def _freed(self, pointer: Pointer, free: str) -> Iterator[Pointer]:
        if not pointer:
            raise InputError(f"{self.path} ran out of memory", "Close other programs on the GPU")
        try:
            yield pointer
        finally:
            self.call(free, None, pointer)

    def _context(self) -> contextlib.AbstractContextManager[Pointer]:
        options = _ContextOptions(_CONTEXT_BYTES, None, True)
        return self._freed(self.call("ggml_init", Pointer, options), "ggml_free")

    def _matrix(self, context: Pointer, rows: int, width: int) -> Pointer:
        shape = c_int64(width), c_int64(rows)
        return self.call("ggml_new_tensor_2d", Pointer, context, F32, *shape)  # type: ignore[no-any-return]

    def _compute(self, backend: Pointer, graph: Pointer) -> None:
        if status := self.call("ggml_backend_graph_compute", c_int, backend, graph):
            raise InputError(f"{self.path} failed to compute, with status {status}")

    def _has_known_layout(self) -> bool:
        with self._context() as context:
            a, b = self._matrix(context, 3, 2), self._matrix(context, 5, 2)
            product = self.call("ggml_mul_mat", Pointer, context, a, b)
            self.call("ggml_set_name", Pointer, product, b"product")
            raw = RawTensor.from_address(product.value)
            found = raw.ne[:2], raw.nb[:2], raw.src[:2], raw.name
            return found == ([3, 5], [4, 12], [a.value, b.value], b"product")

    def compute(self, node: Node, addresses: Sequence[Sequence[int]]) -> None:
        """Compute a node on the calling thread, once for each list of its `operands`' buffers."""
        tensors = [RawTensor(each.type, None, each.shape, each.strides) for each in node.operands]
        result, sources = tensors[0], map(ctypes.addressof, tensors[1:])
        result.op, result.op_params, result.flags = node.code, node.parameters, COMPUTE
        result.src = tuple(each and next(sources) for each in node.sources)
        backend = self.call("ggml_backend_dev_init", Pointer, self._device(_CPU), None)
        with self._freed(backend, "ggml_backend_free"), self._context() as context:
            self._set_threads(backend, 1)
            graph = self.call("ggml_new_graph_custom", Pointer, context, c_size_t(1), False)
            self.call("ggml_graph_add_node", None, graph, ctypes.byref(result))
            for buffers in addresses:
                for tensor, operand, start in zip(tensors, node.operands, buffers, strict=True):
                    tensor.data = start + operand.offset
                self._compute(backend, graph)

    @functools.cached_property
    def _set_threads(self) -> Any:
        registry = self.call("ggml_backend_dev_backend_reg", Pointer, self._device(_CPU))
        name = b"ggml_backend_set_n_threads"
        address = self.call("ggml_backend_reg_get_proc_address", c_void_p, registry, name)
        return ctypes.CFUNCTYPE(None, c_void_p, c_int)(address)

    @functools.cached_property
    def gpu(self) -> Pointer:
        """The first GPU, or a null pointer."""
        return self._device(_GPU) or self._device(_INTEGRATED_GPU)

    @property
    def device_name(self) -> str:
        if not self.gpu:
            return "the CPU"
        name: bytes = self.call("ggml_backend_dev_description", c_char_p, self.gpu)
        return name.decode(errors="replace")

    @functools.cached_property
    def _gpu_backend(self) -> Pointer:
        if backend := self.call("ggml_backend_dev_init", Pointer, self.gpu, None):
            return backend  # type: ignore[no-any-return]
        raise InputError(f"{self.path} cannot start {self.device_name}", "Check its driver")

    def multiply(self, x: Floats, rows: Floats, out: Floats) -> None:
        """Set `out` to `x @ rows.T`, on the GPU if there is one and `x` is large enough."""
        if not self.gpu or len(x) < _MIN_GPU_TOKENS:
            np.matmul(x, rows.T, out=out)
            return
        arrays = [np.ascontiguousarray(each, np.float32) for each in (rows, x)]
        result = np.empty(out.shape, np.float32)
        with self._gpu_lock, self._context() as context:
            backend = self._gpu_backend
            factors = [self._matrix(context, *each.shape) for each in arrays]
            product = self.call("ggml_mul_mat", Pointer, context, *factors)
            RawTensor.from_address(product.value).op_params[0] = _FULL_PRECISION
            size = c_size_t(_GRAPH_NODES)
            graph = self.call("ggml_new_graph_custom", Pointer, context, size, False)
            self.call("ggml_build_forward_expand", None, graph, product)
            buffer = self.call("ggml_backend_alloc_ctx_tensors", Pointer, context, backend)
            with self._freed(buffer, "ggml_backend_buffer_free"):
                for tensor, array in zip(factors, arrays, strict=True):
                    self.call("ggml_backend_tensor_set", None, tensor, *_whole(array))
                self._compute(backend, graph)
                self.call("ggml_backend_tensor_get", None, product, *_whole(result))
        out[:] = result


def _whole(array: Floats) -> tuple[Pointer, c_size_t, c_size_t]:
    """Return the address, offset and size with which ggml copies to or from all of an array."""
    return Pointer(array.ctypes.data), c_size_t(0), c_size_t(array.nbytes)


load_library = functools.cache(Library)
