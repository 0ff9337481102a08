"""Asking llama.cpp for a model's compute graph, which is all that it knows of an architecture.

llama.cpp loads the model and decodes each sequence, in a subprocess since it aborts on some errors.
Its evaluation callback is shown every node before anything is computed. The callback notes the node
and then disables it, so a decode takes milliseconds and multiplies nothing.
"""

import ctypes
import os
import pickle
import struct
import subprocess
import sys
from collections.abc import Sequence
from ctypes import c_bool, c_char_p, c_int, c_size_t, c_void_p
from pathlib import Path
from typing import Any, NamedTuple

from ggufkit.confinement import server_command
from ggufkit.container.model import Model
from ggufkit.errors import UnsupportedError
from ggufkit.llamacpp.ggml import COMPUTE, Library, Node, Operand, Pointer, RawTensor
from ggufkit.llamacpp.programs import Libraries
from ggufkit.llamacpp.tools import first_error

_VIEWS = ("NONE", "VIEW", "RESHAPE", "PERMUTE", "TRANSPOSE")  # These compute nothing.
_Callback = ctypes.CFUNCTYPE(c_bool, c_void_p, c_bool, c_void_p)
# llama.cpp's option structs gain fields with most releases, so they are handled as bytes. In the
# context's defaults, these are the callback, its argument, and F16 as the type of keys and values.
_CALLBACK_FIELDS = struct.pack("2P2i", 0, 0, 1, 1)


class Graph(NamedTuple):
    """The operations that turn one sequence into logits. A buffer starts as zeros, unless it is a
    tensor of the file or has `inputs`. So the KV cache is empty."""

    nodes: tuple[Node, ...]
    sizes: tuple[int, ...]  # the bytes of each buffer
    weights: dict[int, str]  # by buffer, the name of a tensor in the model's files
    inputs: dict[int, bytes]  # by buffer: token ids, positions, masks and the like


class _Options(ctypes.Structure):
    """Room for llama.cpp's options of a model or a context, whatever their size."""

    _fields_ = (("data", ctypes.c_ubyte * 1024),)


class _Batch(ctypes.Structure):
    """llama.cpp's `llama_batch`. Null pointers select the positions from 0 on, of sequence 0."""

    _fields_ = (
        *(("count", c_int), ("tokens", c_void_p)),
        *(("unset", c_void_p * 4), ("wants_logits", c_char_p)),
    )


def graphs_of(
    libraries: Libraries, model: Model, sequences: Sequence[Sequence[int]]
) -> list[Graph]:
    """Return the graph of each token sequence. Those of one length differ only in their inputs."""
    sizes = {name: tensor.nbytes for name, tensor in model.tensors.items()}
    command, environment = server_command(__name__)
    request = pickle.dumps((libraries, model.path, sizes, sequences))
    done = subprocess.run(command, input=request, capture_output=True, env=environment)
    if done.returncode:
        cause = first_error(done.stderr.decode(errors="replace"))
        remedy = "Give --engine a llama.cpp that runs it, or leave out --calibrate"
        raise UnsupportedError(
            f"the llama.cpp in {libraries.folder} cannot run {model.path}: {cause}", remedy
        )
    return pickle.loads(done.stdout)  # type: ignore[no-any-return]


def serve() -> None:
    """Answer `graphs_of`, in the subprocess."""
    libraries, model_path, sizes, sequences = pickle.load(sys.stdin.buffer)
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # A library may print.
    try:
        tracer = _Tracer(Library(libraries), model_path, sizes, max(map(len, sequences)))
        pickle.dump(list(map(tracer.trace, sequences)), replies)
    except UnsupportedError as error:
        sys.exit(error.cause)
    replies.close()
    os._exit(0)  # Some backends crash if a context is still alive when their destructors run.


class _Tracer:
    """A model in llama.cpp, on the CPU, with a context that records graphs and computes nothing."""

    def __init__(self, library: Library, path: Path, sizes: dict[str, int], length: int) -> None:
        self._call, self._sizes = library.call, sizes
        self._disabled: list[tuple[int, int]] = []  # each node's address and operation
        self._callback = _Callback(self._disable)
        self._shared: dict[Any, Any] = {}  # Equal parts of graphs are kept once.
        self._call("llama_log_set", None, None, None)  # It logs to stderr.
        self._call("llama_backend_init", None)

        options, no_devices = self._call("llama_model_default_params", _Options), c_void_p()
        struct.pack_into("P", options, 0, ctypes.addressof(no_devices))
        # The last flag that is on by default lets llama.cpp copy weights into faster layouts. With
        # it off, they stay mapped, so a model need not fit in memory.
        options.data[len(bytes(options).rstrip(b"\0")) - 1] = 0
        model = self._call("llama_model_load_from_file", Pointer, str(path).encode(), options)
        if not model:
            raise UnsupportedError("it does not load")

        options = self._call("llama_context_default_params", _Options)
        if (at := bytes(options).find(_CALLBACK_FIELDS)) < 0:
            raise UnsupportedError("ggufkit does not know this build's options")
        struct.pack_into("P", options, at, ctypes.cast(self._callback, c_void_p).value)
        struct.pack_into("3I", options, 0, length, length, length)  # context, batch and ubatch
        self._context = self._call("llama_init_from_model", Pointer, model, options)
        if not self._context:
            raise UnsupportedError("it gets no context")

    def _disable(self, address: int, is_asking: bool, data: None) -> bool:
        node = RawTensor.from_address(address)
        self._disabled.append((address, node.op))
        node.op = 0
        return False

    def trace(self, tokens: Sequence[int]) -> Graph:
        self._disabled.clear()
        memory = self._call("llama_get_memory", Pointer, self._context)
        self._call("llama_memory_clear", None, memory, True)
        ids = (c_int * len(tokens))(*tokens)
        batch = _Batch(len(ids), ctypes.addressof(ids), wants_logits=b"\1" * len(ids))
        status = self._call("llama_decode", c_int, self._context, batch)
        for address, op in self._disabled:  # llama.cpp may use the graph again.
            RawTensor.from_address(address).op = op
        addresses = [address for address, _ in self._disabled]
        if status or not addresses or len(set(addresses)) < len(addresses):
            raise UnsupportedError("it does not decode a sequence in one graph")
        return self._read_graph(addresses)

    def _read_graph(self, addresses: list[int]) -> Graph:
        numbers: dict[int, int] = {}  # by the address of the tensor that owns a buffer
        sizes: list[int] = []
        graph = Graph((), (), {}, {})

        def operand(address: int) -> Operand:
            tensor = RawTensor.from_address(address)
            owner = RawTensor.from_address(start := tensor.view_src or address)
            if start not in numbers:
                number = numbers[start] = len(sizes)
                sizes.append(size := self._call("ggml_nbytes", c_size_t, Pointer(start)))
                if self._sizes.get(name := owner.name.decode(errors="replace")) == size:
                    graph.weights[number] = name
                elif not owner.op and (data := ctypes.string_at(owner.data, size)) != bytes(size):
                    graph.inputs[number] = self._share(data)
            shape, strides = tuple(tensor.ne), tuple(tensor.nb)
            return Operand(numbers[start], tensor.view_offs, tensor.type, shape, strides)

        nodes = []
        for address in addresses:
            node = RawTensor.from_address(address)
            op = self._call("ggml_op_name", c_char_p, node.op).decode()
            if "CUSTOM" in op:  # Such a node holds a pointer to code in this process.
                raise UnsupportedError("its graph has an operation from outside ggml")
            if op not in _VIEWS and node.flags & COMPUTE and all(node.ne):
                sources = tuple(each and operand(each) for each in node.src)
                name, parameters = node.name.decode(errors="replace"), tuple(node.op_params)
                nodes.append(Node(op, name, node.op, parameters, operand(address), sources))
        if not nodes:
            raise UnsupportedError("it is older than 2026")
        return graph._replace(nodes=self._share(tuple(nodes)), sizes=self._share(tuple(sizes)))

    def _share(self, value: Any) -> Any:
        return self._shared.setdefault(value, value)
