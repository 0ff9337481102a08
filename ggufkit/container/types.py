"""The ggml tensor types: the id, name and block size of each."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ggufkit.errors import UsageError


@dataclass(frozen=True)
class TensorType:
    """A ggml type, which stores each block of `block` values in `size` bytes.

    Both are 0 for an id that is not `known`, which means that only a fork of llama.cpp has it.
    """

    id: int
    name: str
    block: int
    size: int

    @property
    def known(self) -> bool:
        return self.block > 0

    @property
    def quantized(self) -> bool:
        return self.block > 1

    @property
    def bits(self) -> float:
        return 8 * self.size / self.block

    def fits(self, width: int) -> bool:
        """Tell whether a row of `width` values is a whole number of blocks."""
        return width % self.block == 0

    def nbytes(self, shape: Sequence[int]) -> int:
        return math.prod(shape) // self.block * self.size


_DEFINITIONS = (  # id, name, values per block, bytes per block
    (0, "F32", 1, 4),
    (1, "F16", 1, 2),
    (2, "Q4_0", 32, 18),
    (3, "Q4_1", 32, 20),
    (6, "Q5_0", 32, 22),
    (7, "Q5_1", 32, 24),
    (8, "Q8_0", 32, 34),
    (9, "Q8_1", 32, 36),
    (10, "Q2_K", 256, 84),
    (11, "Q3_K", 256, 110),
    (12, "Q4_K", 256, 144),
    (13, "Q5_K", 256, 176),
    (14, "Q6_K", 256, 210),
    (15, "Q8_K", 256, 292),
    (16, "IQ2_XXS", 256, 66),
    (17, "IQ2_XS", 256, 74),
    (18, "IQ3_XXS", 256, 98),
    (19, "IQ1_S", 256, 50),
    (20, "IQ4_NL", 32, 18),
    (21, "IQ3_S", 256, 110),
    (22, "IQ2_S", 256, 82),
    (23, "IQ4_XS", 256, 136),
    (24, "I8", 1, 1),
    (25, "I16", 1, 2),
    (26, "I32", 1, 4),
    (27, "I64", 1, 8),
    (28, "F64", 1, 8),
    (29, "IQ1_M", 256, 56),
    (30, "BF16", 1, 2),
    (34, "TQ1_0", 256, 54),
    (35, "TQ2_0", 256, 66),
    (39, "MXFP4", 32, 17),
    (40, "NVFP4", 64, 36),
    (41, "Q1_0", 128, 18),
    (42, "Q2_0", 64, 18),
    (43, "F8_E4M3", 1, 1),
)
TYPES = {row[1]: TensorType(*row) for row in _DEFINITIONS}
INTEGER_TYPES = frozenset(TYPES[name] for name in ("I8", "I16", "I32", "I64"))
F32 = TYPES["F32"]
_BY_ID = {each.id: each for each in TYPES.values()}


def type_by_id(type_id: int) -> TensorType:
    return _BY_ID.get(type_id) or TensorType(type_id, f"type {type_id}", 0, 0)


def type_by_name(name: str) -> TensorType:
    if found := TYPES.get({"FP8": "F8_E4M3"}.get(name.upper(), name.upper())):
        return found
    raise UsageError(f"{name!r} is not a tensor type", f"The types are {', '.join(TYPES)}")
