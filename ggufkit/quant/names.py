"""The types that ggufkit can encode, by the names that users give them."""

from ggufkit.container.header import TensorShape
from ggufkit.container.roles import TABLE
from ggufkit.container.types import TYPES, TensorType
from ggufkit.errors import UsageError

# For each, llama.cpp's general.file_type, and what it falls back to where a row does not fit.
_ENCODABLE = {
    "IQ3_XXS": (23, "IQ4_NL"),
    "IQ3_S": (26, "IQ4_NL"),
    "IQ4_XS": (30, "IQ4_NL"),
    "IQ4_NL": (25, "F16"),
    "Q4_0": (2, "F16"),
    "Q4_K": (14, "Q5_0"),
    "Q5_0": (8, "F16"),
    "Q6_K": (18, "Q8_0"),
    "Q8_0": (7, "F16"),
    "F16": (1, "F16"),
    "BF16": (32, "BF16"),
    "F32": (0, "F32"),
}
ENCODABLE = tuple(TYPES[name] for name in _ENCODABLE)
EMBEDDINGS = ("token_embd.weight", "output.weight", TABLE)  # the last as Gemma uses it
_EMBEDDING_TYPE = TYPES["Q6_K"]


def encodable(name: str, width: int = 256) -> TensorType:
    """`iq3` and `int4` stand for the best type of their size, for rows of `width`."""
    best = {"IQ3": "IQ3_S", "INT4": "IQ4_XS" if TYPES["IQ4_XS"].fits(width) else "IQ4_NL"}
    if (chosen := best.get(name.upper(), name.upper())) not in _ENCODABLE:
        raise UsageError(f"ggufkit cannot encode {name!r}. Use iq3, int4, {', '.join(_ENCODABLE)}")
    return TYPES[chosen]


def fitting(kind: TensorType, width: int) -> TensorType:
    """`kind`, or the type that llama-quantize would fall back to."""
    while not kind.fits(width):
        kind = TYPES[_ENCODABLE[kind.name][1]]
    return kind


def type_for(tensor: TensorShape, name: str, pure: bool = False) -> tuple[TensorType, TensorType]:
    """The type that a matrix gets when `name` is asked for, and the one that was wanted for it."""
    asked = wanted = encodable(name, tensor.shape[0])
    if not pure and tensor.name in EMBEDDINGS and wanted.bits < _EMBEDDING_TYPE.bits:
        wanted = _EMBEDDING_TYPE
    kind = fitting(wanted, tensor.shape[0])
    if kind != asked and kind.bits >= tensor.type.bits:
        kind = tensor.type  # a substitute must not make a tensor both larger and worse
    return kind, wanted


def file_type_of(kind: TensorType) -> int:
    return _ENCODABLE[kind.name][0]
