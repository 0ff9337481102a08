"""The tensor types that ggufkit has kernels for, with one row of facts for each.

container/types.py lists all types that ggml knows. A `Format` adds what quantizing, planning and
verifying need to know, and names the module with the type's kernels. This module does not import
numba.
"""

import enum
from collections.abc import Iterable
from dataclasses import dataclass

from ggufkit.container.types import TYPES, TensorType, type_by_id
from ggufkit.errors import UsageError
from ggufkit.units import ceil_div


class Preserves(enum.IntEnum):
    """What a type's rounding guarantees at any scale. `verify` uses it to detect damaged blocks."""

    NOTHING = 0
    ORDER = 1  # values go to their nearest levels, so two in one sub-block never swap order
    SIGNS = 2  # a codebook holds the magnitudes, and every value has a bit for its sign
    SEVEN_SIGNS = 3  # eight values have seven sign bits, so one sign in eight may be wrong


NOTHING, ORDER, SIGNS, SEVEN_SIGNS = Preserves


@dataclass(frozen=True)
class Format:
    """The facts about one tensor type that quantizing, planning and verifying need."""

    name: str
    module: str  # in quant/types/; except for trellis types, it has a `Kernels` called `name`
    file_type: int | None  # `general.file_type`; None if a whole model cannot get this type
    error: float | None  # the relative squared error, as measured on SmolLM2
    fallback: str = ""  # llama-quantize's substitute if a row is not a whole number of blocks
    preserves: Preserves = ORDER
    needs_imatrix: bool = False  # it loses too much without one, so llama-quantize refuses it
    shrinks: bool = False  # with an imatrix, `codec.shrinkage_correction` is applied
    float_limit: float = 1e-7  # the relative RMS error that `verify` allows a float type


# From the fewest bits to the most.
_ROWS = (
    Format("IQ1_S", "iq1", 24, 0.22, "IQ4_NL", NOTHING, needs_imatrix=True),
    Format("IQ1_M", "iq1", 31, 0.19, "IQ4_NL", NOTHING, needs_imatrix=True),
    Format("IQ2_XXS", "iq2", 19, 0.114, "IQ4_NL", SEVEN_SIGNS, needs_imatrix=True, shrinks=True),
    Format("TRELLIS2", "trellis", None, 0.083, preserves=NOTHING),
    Format("Q2_0", "q2_0", 41, 0.138, "Q4_0"),
    Format("IQ2_XS", "iq2", 20, 0.087, "IQ4_NL", SEVEN_SIGNS, needs_imatrix=True, shrinks=True),
    Format("IQ2_S", "iq2", 28, 0.064, "IQ4_NL", SIGNS, needs_imatrix=True, shrinks=True),
    Format("Q2_K", "k_quants", 10, 0.072, "Q4_0"),
    Format("IQ3_XXS", "iq3", 23, 0.033, "IQ4_NL", SEVEN_SIGNS, needs_imatrix=True),
    Format("TRELLIS3", "trellis", None, 0.0226, preserves=NOTHING),
    Format("IQ3_S", "iq3", 26, 0.018, "IQ4_NL", SIGNS),
    Format("Q3_K", "k_quants", 11, 0.024, "Q4_0"),
    Format("IQ4_XS", "iq4", 30, 0.0059, "IQ4_NL"),
    Format("MXFP4", "mxfp4", 38, 0.013, "F16"),
    Format("IQ4_NL", "iq4", 25, 0.0058, "F16"),
    Format("Q4_0", "legacy", 2, 0.0074, "F16"),
    Format("Q4_K", "k_quants", 14, 0.0052, "Q5_0"),
    Format("Q4_1", "legacy", 3, 0.0059, "F16"),
    Format("Q5_0", "legacy", 8, 0.0019, "F16"),
    Format("Q5_K", "k_quants", 16, 0.0013, "Q5_1"),
    Format("Q5_1", "legacy", 9, 0.0014, "F16"),
    Format("Q6_K", "k_quants", 18, 3.1e-4, "Q8_0"),
    Format("F8_E4M3", "floats", None, None, float_limit=0.13),  # it is only decoded
    Format("Q8_0", "legacy", 7, 3.2e-5, "F16"),
    Format("F16", "floats", 1, 4e-8, float_limit=1e-3),
    Format("BF16", "floats", 32, 2.7e-6, float_limit=8e-3),
    Format("F32", "floats", 0, 0.0),
)
FORMATS = {row.name: row for row in _ROWS}
FILE_TYPES = {row.name: row.file_type for row in _ROWS if row.file_type is not None}
TYPICAL_ERRORS = {row.name: row.error for row in _ROWS if row.error is not None}
NEED_IMATRIX = frozenset(row.name for row in _ROWS if row.needs_imatrix)
ENCODABLE = tuple(TYPES[name] for name in FILE_TYPES)
GPTQ_TYPES = tuple(kind for kind in ENCODABLE if 2 <= kind.bits < 7)  # each has a `BitLayout`
TYPE_NAMES = ("iq3", "int4", *FILE_TYPES)  # all that a user may give a tensor

# The trellis types are ggufkit's own, and only a paged table can have one. Their block is a whole
# row, so there is one `TensorType` for each width.
TRELLIS_BITS = {"TRELLIS2": 2, "TRELLIS3": 3}  # bits for each value
TRELLIS_HEAD_BYTES = 2  # at the start of a row: its scale and the trellis's first state
_TRELLIS_ID = 1 << 16  # far beyond ggml's ids. A trellis type's id is this plus its bits


def row_of(kind: TensorType) -> Format:
    """Return a type's `Format`, or one with default values if ggufkit has no kernels for it."""
    return FORMATS.get(kind.name) or Format(kind.name, "", None, None)


def parse_type(name: str, width: int = 256) -> TensorType:
    """Return the encodable type that a user named. `iq3` and `int4` stand for the best type of
    their size for rows of `width` values."""
    best = {"IQ3": "IQ3_S", "INT4": "IQ4_XS" if TYPES["IQ4_XS"].fits(width) else "IQ4_NL"}
    wanted = best.get(name.upper(), name.upper())
    if wanted not in FILE_TYPES:
        raise cannot_encode(name, TYPE_NAMES)
    return TYPES[wanted]


def cannot_encode(name: str, names: Iterable[str]) -> UsageError:
    """Return the error for an unusable type name. Its remedy lists the allowed `names`."""
    if name.upper() in TRELLIS_BITS:
        return UsageError(f"only an n-gram table can be {name}", f"Give --table-type {name}")
    return UsageError(f"ggufkit cannot encode {name!r}", f"Use {', '.join(names)}")


def with_fallback(kind: TensorType, width: int) -> TensorType:
    """Return the type itself if its blocks fit the row width, or else llama-quantize's fallback."""
    while not kind.fits(width):
        kind = TYPES[FORMATS[kind.name].fallback]
    return kind


def saves_nothing(old: TensorType, new: TensorType) -> bool:
    """Tell whether converting from `old` to `new` would add error without saving bytes. It is
    always false if `new` is a float type, since that is how a model is dequantized."""
    return new != old and new.quantized and new.bits >= old.bits


def quantized_already(kind: TensorType) -> bool:
    """Tell whether a source type has lost precision that F16 keeps, so that quantizing it again
    deserves a warning. FP8 counts, though it has no blocks."""
    return kind.known and kind.bits < 16


def file_type_of(kind: TensorType) -> int:
    """Return the value of `general.file_type` for a model that mostly has this type."""
    return FILE_TYPES[kind.name]


def gptq_error_limit(kind: TensorType) -> float:
    """Return the RMS error that GPTQ may leave in one quantization block, divided by its RMS.

    GPTQ minimizes the error of a matrix's outputs, and so moves single weights further than plain
    rounding does. The limit is about twice plain rounding's, and below a damaged block's error. A
    type that is finer than Q6_K may still be shifted as far as that one."""
    return min(26 * 2 ** -min(kind.bits, GPTQ_TYPES[-1].bits), 0.9)


def trellis_type(name: str, width: int) -> TensorType:
    bits = TRELLIS_BITS[name]
    size = TRELLIS_HEAD_BYTES + bits * ceil_div(width, 8)
    return TensorType(_TRELLIS_ID + bits, name, width, size)


def is_trellis(kind: TensorType) -> bool:
    return kind.name in TRELLIS_BITS


def is_standard(kind: TensorType, width: int) -> bool:
    """Tell whether stock llama.cpp reads an n-gram table of this type and row width."""
    return kind.fits(width) and not is_trellis(kind)


def has_encoder(kind: TensorType) -> bool:
    return kind in ENCODABLE or is_trellis(kind)


def table_type_by_id(type_id: int, width: int) -> TensorType:
    """Return the type of a paged table's rows from its stored id, which may be a trellis type's."""
    name = f"TRELLIS{type_id - _TRELLIS_ID}"
    return trellis_type(name, width) if name in TRELLIS_BITS else type_by_id(type_id)


def parse_table_type(name: str, width: int) -> TensorType:
    """Return the type that a user named for an n-gram table, which may be a trellis type."""
    if name.upper() in TRELLIS_BITS:
        return trellis_type(name.upper(), width)
    try:
        return parse_type(name, width)
    except UsageError:
        raise cannot_encode(name, (*map(str.lower, TRELLIS_BITS), *TYPE_NAMES)) from None
