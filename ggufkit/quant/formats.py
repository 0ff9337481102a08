"""The types that ggufkit has kernels for, one row each. Importing this brings in no numba."""

from dataclasses import dataclass

from ggufkit.container.types import TYPES, TensorType
from ggufkit.errors import UsageError


@dataclass(frozen=True)
class Format:
    name: str
    module: str  # in this package. It has the kernels `encode` and `decode`, with `suffix` added
    file_type: str = ""  # in gguf.LlamaFileType; empty for a type that is only decoded
    fallback: str = ""  # what llama-quantize takes where a row is no whole number of blocks
    suffix: str = ""


# From the fewest bits to the most.
_ROWS = (
    Format("IQ3_XXS", "iq3_xxs", "MOSTLY_IQ3_XXS", "IQ4_NL"),
    Format("IQ3_S", "iq3_s", "MOSTLY_IQ3_S", "IQ4_NL"),
    Format("IQ4_XS", "iq4_xs", "MOSTLY_IQ4_XS", "IQ4_NL"),
    Format("IQ4_NL", "iq4_nl", "MOSTLY_IQ4_NL", "F16"),
    Format("Q4_0", "q4_0", "MOSTLY_Q4_0", "F16"),
    Format("Q4_K", "q4_k", "MOSTLY_Q4_K_S", "Q5_0"),
    Format("Q5_0", "q5_0", "MOSTLY_Q5_0", "F16"),
    Format("Q6_K", "q6_k", "MOSTLY_Q6_K", "Q8_0"),
    Format("F8_E4M3", "floats", suffix="_fp8"),
    Format("Q8_0", "q8_0", "MOSTLY_Q8_0", "F16"),
    Format("F16", "floats", "MOSTLY_F16", suffix="_f16"),
    Format("BF16", "floats", "MOSTLY_BF16", suffix="_bf16"),
    Format("F32", "floats", "ALL_F32", suffix="_f32"),
)
FORMATS = {row.name: row for row in _ROWS}
ENCODABLE = tuple(TYPES[row.name] for row in _ROWS if row.file_type)
NAMES = ("iq3", "int4", *(kind.name for kind in ENCODABLE))  # all that a user may ask for


def encodable(name: str, width: int = 256) -> TensorType:
    """`iq3` and `int4` stand for the best type of their size, for rows of `width`."""
    best = {"IQ3": "IQ3_S", "INT4": "IQ4_XS" if TYPES["IQ4_XS"].fits(width) else "IQ4_NL"}
    kind = TYPES.get(best.get(name.upper(), name.upper()))
    if kind is None or kind not in ENCODABLE:
        raise UsageError(f"ggufkit cannot encode {name!r}. Use {', '.join(NAMES)}")
    return kind


def fitting(kind: TensorType, width: int) -> TensorType:
    """`kind`, or the type that llama-quantize would fall back to."""
    while not kind.fits(width):
        kind = TYPES[FORMATS[kind.name].fallback]
    return kind


def file_type_of(kind: TensorType) -> int:
    """The value of `general.file_type` for a model that is mostly `kind`."""
    from gguf import LlamaFileType

    return int(LlamaFileType[FORMATS[kind.name].file_type])
