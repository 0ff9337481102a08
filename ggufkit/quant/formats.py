"""The types that ggufkit has kernels for, one row each. Importing this brings in no numba."""

from collections.abc import Iterable
from dataclasses import dataclass

from ggufkit.container.types import TYPES, TensorType, type_by_id
from ggufkit.errors import UsageError
from ggufkit.units import ceil_div


@dataclass(frozen=True)
class Format:
    name: str
    module: str  # in this package. It has the kernels `encode` and `decode`, with `suffix` added
    file_type: int | None = None  # `general.file_type`; None for a type that is only decoded
    fallback: str = ""  # what llama-quantize takes where a row is no whole number of blocks
    suffix: str = ""


# From the fewest bits to the most.
_ROWS = (
    Format("IQ1_S", "iq1_s", 24, "IQ4_NL"),
    Format("IQ1_M", "iq1_m", 31, "IQ4_NL"),
    Format("IQ2_XXS", "iq2_xxs", 19, "IQ4_NL"),
    Format("Q2_0", "q2_0", 41, "Q4_0"),
    Format("IQ2_XS", "iq2_xs", 20, "IQ4_NL"),
    Format("IQ2_S", "iq2_s", 28, "IQ4_NL"),
    Format("Q2_K", "q2_k", 10, "Q4_0"),
    Format("IQ3_XXS", "iq3_xxs", 23, "IQ4_NL"),
    Format("IQ3_S", "iq3_s", 26, "IQ4_NL"),
    Format("Q3_K", "q3_k", 11, "Q4_0"),
    Format("IQ4_XS", "iq4_xs", 30, "IQ4_NL"),
    Format("MXFP4", "mxfp4", 38, "F16"),
    Format("IQ4_NL", "iq4_nl", 25, "F16"),
    Format("Q4_0", "q4_0", 2, "F16"),
    Format("Q4_K", "q4_k", 14, "Q5_0"),
    Format("Q4_1", "q4_1", 3, "F16"),
    Format("Q5_0", "q5_0", 8, "F16"),
    Format("Q5_K", "q5_k", 16, "Q5_1"),
    Format("Q5_1", "q5_1", 9, "F16"),
    Format("Q6_K", "q6_k", 18, "Q8_0"),
    Format("F8_E4M3", "floats", suffix="_fp8"),
    Format("Q8_0", "q8_0", 7, "F16"),
    Format("F16", "floats", 1, suffix="_f16"),
    Format("BF16", "floats", 32, suffix="_bf16"),
    Format("F32", "floats", 0, suffix="_f32"),
)
FORMATS = {row.name: row for row in _ROWS}
ENCODABLE = tuple(TYPES[row.name] for row in _ROWS if row.file_type is not None)
NAMES = ("iq3", "int4", *(kind.name for kind in ENCODABLE))  # all that a user may ask for
TRELLIS_BITS = {"TRELLIS2": 2, "TRELLIS3": 3}  # for each value; see `table_types`
# Without an importance matrix these lose too much, and llama-quantize refuses them.
NEED_IMATRIX = frozenset(("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS"))
WITH_FEEDBACK = frozenset(kind.name for kind in ENCODABLE if 2 <= kind.bits < 7)  # see `fields`


def encodable(name: str, width: int = 256) -> TensorType:
    """`iq3` and `int4` stand for the best type of their size, for rows of `width`."""
    best = {"IQ3": "IQ3_S", "INT4": "IQ4_XS" if TYPES["IQ4_XS"].fits(width) else "IQ4_NL"}
    kind = TYPES.get(best.get(name.upper(), name.upper()))
    if kind is None or kind not in ENCODABLE:
        raise cannot_encode(name, NAMES)
    return kind


def cannot_encode(name: str, names: Iterable[str]) -> UsageError:
    if name.upper() in TRELLIS_BITS:
        return UsageError(f"only an n-gram table can be {name}", f"Give --table-type {name}")
    return UsageError(f"ggufkit cannot encode {name!r}", f"Use {', '.join(names)}")


def fitting(kind: TensorType, width: int) -> TensorType:
    """`kind`, or the type that llama-quantize would fall back to."""
    while not kind.fits(width):
        kind = TYPES[FORMATS[kind.name].fallback]
    return kind


def in_vain(old: TensorType, new: TensorType) -> bool:
    """Whether encoding values of `old` as `new` would add error and save nothing. A float type
    is never in vain, since it is how a model gets dequantized."""
    return new != old and new.quantized and new.bits >= old.bits


def file_type_of(kind: TensorType) -> int:
    """The value of `general.file_type` for a model that is mostly `kind`."""
    number = FORMATS[kind.name].file_type
    assert number is not None
    return number


def furthest(kind: TensorType) -> float:
    """The RMS error that feedback may leave in one block, over that block's RMS. It is about twice
    what `verify` allows plain rounding, and less than it takes for a wreck."""
    return min(26 * 2**-kind.bits, 0.9)


# The types that a table may have: llama.cpp's, and the trellis types, which only pages can hold.
#
# A trellis type's block is one row, so there is one such type for each width. Importing this brings
# in no numba.


_FIRST_ID = 1 << 16  # far beyond ggml's. A trellis type's id is this and its bits
HEAD_BYTES = 2  # of a row: its scale and the trellis's first state


def trellis_type(name: str, width: int) -> TensorType:
    bits = TRELLIS_BITS[name]
    return TensorType(_FIRST_ID + bits, name, width, HEAD_BYTES + bits * ceil_div(width, 8))


def is_trellis(kind: TensorType) -> bool:
    return kind.name in TRELLIS_BITS


def is_standard(kind: TensorType, width: int) -> bool:
    """Whether stock llama.cpp reads such a table."""
    return kind.fits(width) and not is_trellis(kind)


def has_encoder(kind: TensorType) -> bool:
    return kind in ENCODABLE or is_trellis(kind)


def table_type_by_id(type_id: int, width: int) -> TensorType:
    name = f"TRELLIS{type_id - _FIRST_ID}"
    return trellis_type(name, width) if name in TRELLIS_BITS else type_by_id(type_id)


def table_type_by_name(name: str, width: int) -> TensorType | None:
    """As ggufkit writes it in keys and manifests."""
    return trellis_type(name, width) if name in TRELLIS_BITS else TYPES.get(name)


def encodable_for_table(name: str, width: int) -> TensorType:
    """As a user writes it."""
    if name.upper() in TRELLIS_BITS:
        return trellis_type(name.upper(), width)
    try:
        return encodable(name, width)
    except UsageError:
        raise cannot_encode(name, (*map(str.lower, TRELLIS_BITS), *NAMES)) from None
