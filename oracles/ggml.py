"""ggml's own encoders and decoders, called in the libraries of the current llama.cpp."""

import ctypes
import functools

import numpy as np

from ggufkit.container.types import TensorType
from oracles import llama_cpp

_POINTER, _COUNT = ctypes.c_void_p, ctypes.c_int64


class _Traits(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("block", _COUNT),
        ("interleave", _COUNT),
        ("size", ctypes.c_size_t),
        ("quantized", ctypes.c_bool),
        ("to_float", _POINTER),
    )


@functools.cache
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL(str(llama_cpp.tool("quantize").with_name("libggml-base.so")))
    library.ggml_get_type_traits.restype = ctypes.POINTER(_Traits)
    library.ggml_quantize_chunk.argtypes = (ctypes.c_int, *[_POINTER] * 2, *[_COUNT] * 3, _POINTER)
    return library


def traits(type_id: int) -> _Traits:
    return _library().ggml_get_type_traits(type_id).contents


def encode(kind: TensorType, rows: np.ndarray, importance: np.ndarray | None = None) -> np.ndarray:
    rows, blocks = np.ascontiguousarray(rows, np.float32), np.zeros(kind.nbytes(rows.shape), "u1")
    weights = None if importance is None else np.ascontiguousarray(importance, np.float32)
    _library().ggml_quantize_chunk(
        kind.id, rows.ctypes.data, blocks.ctypes.data, 0, *rows.shape,
        None if weights is None else weights.ctypes.data,
    )  # fmt: skip
    return blocks


def decode(kind: TensorType, blocks: np.ndarray) -> np.ndarray:
    values = np.empty(len(blocks) // kind.size * kind.block, np.float32)
    routine = traits(kind.id).to_float or getattr(_library(), f"dequantize_row_q{kind.name[1:]}")
    call = ctypes.CFUNCTYPE(None, _POINTER, _POINTER, _COUNT)(ctypes.cast(routine, _POINTER).value)
    call(blocks.ctypes.data, values.ctypes.data, len(values))
    return values
