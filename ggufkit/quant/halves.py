"""Half floats to and from vectors of floats, on processors with and without instructions for it.

A half is the low 16 bits of an integer: 1 of sign, 5 of exponent and 10 of fraction.
"""

from llvmlite.binding import get_process_triple
from numba.core import config
from numba.core.codegen import get_host_cpu_features

from ggufkit.quant import simd as v
from ggufkit.quant.simd import Lanes, step

_SPARE_BITS = 13  # of an F32's fraction
_BIAS_GAP = 112  # between the two exponents
_HALF_INFINITY, _HALF_NAN, _F32_INFINITY = 0x7C00, 0x7E00, 0x7F800000
_LEAST_NORMAL_HALF = 2.0**-14


@step
def _portable_from_half(bits: Lanes) -> Lanes:
    size = v.ints(bits) & 0x7FFF
    # Multiplying corrects the exponent, of subnormals too.
    finite = v.reinterpret(v.reinterpret(size << _SPARE_BITS) * 2.0**_BIAS_GAP)
    unsigned = v.select(size < _HALF_INFINITY, finite, size << _SPARE_BITS | _F32_INFINITY)
    return v.reinterpret(unsigned | (v.ints(bits) & 0x8000) << 16)


@step
def _portable_to_half(x: Lanes) -> Lanes:
    """To nearest, and ties to even, as the instruction rounds."""
    size, bits = v.absolute(x), v.reinterpret(v.absolute(x))
    nearly_half = (1 << _SPARE_BITS - 1) - 1
    normal = (bits + nearly_half + (bits >> _SPARE_BITS & 1) >> _SPARE_BITS) - (_BIAS_GAP << 10)
    subnormal = v.reinterpret(size + 0.5) & 0x7FF  # an F32 near 0.5 has the same steps, of 2^-24
    unsigned = v.select(size < _LEAST_NORMAL_HALF, subnormal, v.minimum(normal, _HALF_INFINITY))
    return v.select(bits > _F32_INFINITY, _HALF_NAN, unsigned) | v.reinterpret(x) >> 16 & 0x8000


def _converts_halves() -> bool:
    """Without the instructions, LLVM calls helpers that numba does not link."""
    features = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
    arm = get_process_triple().startswith(("aarch64", "arm64"))
    return arm or {"+avx", "+f16c"} <= set(features.split(","))


from_half, to_half = (
    (v.native_from_half, v.native_to_half)
    if _converts_halves()
    else (_portable_from_half, _portable_to_half)
)
