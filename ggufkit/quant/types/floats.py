"""The float types, whose values are stored one by one.

F16      1 sign, 5 exponent, 10 fraction bits
BF16     1 sign, 8 exponent,  7 fraction bits: the top half of an F32
F8_E4M3  1 sign, 4 exponent,  3 fraction bits, with no infinity; 0x7F and 0xFF are NaN

F8_E4M3 is only decoded. The encoders clamp to the finite range, and ignore the importance that all
encoders are given. `codec.py` pads the values to whole SIMD vectors.
"""

import numpy as np

from ggufkit.kernels import Array, kernel
from ggufkit.quant import simd as v
from ggufkit.quant.layout import Kernels
from ggufkit.quant.simd import LANES
from ggufkit.quant.tiles import MAX_HALF

_MAX_BF16 = 3.3895e38


@kernel
def _encode_f16(values: Array, importance: Array, weighted: bool, out: Array) -> None:
    halves = out.view(np.uint16)
    for i in range(0, len(values), LANES):
        v.store(halves, i, v.to_half(v.clamp(v.load(values, i), -MAX_HALF, MAX_HALF)))


@kernel
def _encode_bf16(values: Array, importance: Array, weighted: bool, out: Array) -> None:
    halves = out.view(np.uint16)
    for i in range(0, len(values), LANES):
        bits = v.reinterpret(v.clamp(v.load(values, i), -_MAX_BF16, _MAX_BF16))
        v.store(halves, i, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)  # to nearest, ties to even


def _encode_f32(values: Array, importance: Array, weighted: bool, out: Array) -> None:
    out.view(np.float32)[:] = values


@kernel
def _decode_f16(blocks: Array, out: Array) -> None:
    halves = blocks.view(np.uint16)
    for i in range(0, len(halves), LANES):
        v.store(out, i, v.from_half(v.load(halves, i)))


@kernel
def _decode_bf16(blocks: Array, out: Array) -> None:
    halves = blocks.view(np.uint16)
    for i in range(0, len(halves), LANES):
        v.store(out, i, v.reinterpret(v.load(halves, i) << 16))


@kernel
def _decode_fp8(blocks: Array, out: Array) -> None:
    """Decode FP8 by moving its bits into an F16, which also handles subnormals. F16's exponent bias
    is 8 greater, so the result is multiplied by 256."""
    for i in range(0, len(blocks), LANES):
        byte = v.load(blocks, i)
        value = v.from_half(((byte & 0x80) << 8) | ((byte & 0x7F) << 7)) * 256.0
        v.store(out, i, v.select((byte & 0x7F) == 0x7F, np.nan, value))


def _decode_f32(blocks: Array, out: Array) -> None:
    out[:] = blocks.view(np.float32)


F32 = Kernels(_encode_f32, _decode_f32)
F16 = Kernels(_encode_f16, _decode_f16)
BF16 = Kernels(_encode_bf16, _decode_bf16)
F8_E4M3 = Kernels(None, _decode_fp8)
