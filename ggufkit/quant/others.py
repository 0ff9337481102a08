"""Decoders for the types that ggufkit does not encode: the gguf package's, and those it lacks."""

import numpy as np

from ggufkit.container.types import TensorType
from ggufkit.kernels import Array

_PLAIN = {"I8": "<i1", "I16": "<i2", "I32": "<i4", "I64": "<i8", "F64": "<f8"}


def decode(kind: TensorType, data: Array) -> Array:
    """`data` is a byte vector of whole blocks."""
    if kind.name in _PLAIN:
        return data.view(_PLAIN[kind.name]).astype(np.float32)
    blocks = data.reshape(-1, kind.size)
    scale_size = 4 if kind.name == "Q8_K" else 2
    d = blocks[:, :scale_size].view(f"<f{scale_size}")
    match kind.name:
        case "Q8_1" | "Q8_K":  # the scale, in Q8_1 a sum, then signed bytes
            levels = blocks[:, 4 : 4 + kind.block].view(np.int8)
        case "Q1_0":  # the scale, then a bit for each value: -1 or 1
            levels = 2 * np.unpackbits(blocks[:, 2:], axis=1, bitorder="little").view(np.int8) - 1
        case _:
            import gguf

            return gguf.dequantize(blocks, gguf.GGMLQuantizationType(kind.id))
    values: Array = d.astype(np.float32) * levels
    return values
