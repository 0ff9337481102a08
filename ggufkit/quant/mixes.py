"""llama-quantize's mixes, such as Q4_K_M, as a table of rules that give each tensor a type.

policy.py applies the fallback for a row width that the type does not fit.
tests/interop/test_mixes.py compares the rules with llama-quantize itself.
"""

import re
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from ggufkit.container.header import TensorShape
from ggufkit.container.model import Structure
from ggufkit.container.tensors import block_of
from ggufkit.container.types import TYPES, TensorType
from ggufkit.llamacpp.architectures import architecture_of
from ggufkit.quant.formats import ENCODABLE, FILE_TYPES


class Mix(NamedTuple):
    name: str
    file_type: int
    base: TensorType  # for the tensors that no rule matches


# Every encodable type has a mix with the same `general.file_type`. Usually the mix has the type's
# name, and the type as its base. These are the exceptions.
_NAMES = {"Q3_K": "Q3_K_S", "Q4_K": "Q4_K_S", "Q5_K": "Q5_K_S", "MXFP4": "MXFP4_MOE"}
_BASES = {"IQ2_S": "IQ2_XS"}
_MIXES = (
    *(
        Mix(_NAMES.get(name, name), file_type, TYPES[_BASES.get(name, name)])
        for name, file_type in FILE_TYPES.items()
    ),
    Mix("IQ2_M", 29, TYPES["IQ2_S"]),
    Mix("Q2_K_S", 21, TYPES["Q2_K"]),
    Mix("IQ3_XS", 22, TYPES["IQ3_S"]),
    Mix("IQ3_M", 27, TYPES["IQ3_S"]),
    Mix("Q3_K_M", 12, TYPES["Q3_K"]),
    Mix("Q3_K_L", 13, TYPES["Q3_K"]),
    Mix("Q4_K_M", 15, TYPES["Q4_K"]),
    Mix("Q5_K_M", 17, TYPES["Q5_K"]),
)
MIXES = {mix.name: mix for mix in sorted(_MIXES, key=lambda mix: ENCODABLE.index(mix.base))}
MIXES |= {short: MIXES[f"{short}_M"] for short in ("Q3_K", "Q4_K", "Q5_K")}

# A tensor has the first role whose pattern matches its name.
_ROLES = {
    "output": r"^output\.weight$",
    "embedding": r"^(per_layer_)?token_embd\.weight$",
    "v": r"attn_(qkv|qkv_gate|kv_b|v)\.weight",
    "k": r"attn_k\.weight",
    "q": r"attn_q\.weight",
    "attn_output": r"attn_output\.weight",
    "up": "ffn_up",
    "gate": "ffn_gate",
    "side": r"ffn_latent|attn_gate\.weight",
    "down": "ffn_down",
}
_IQ1, _UPPER_IQ2 = "IQ1_S IQ1_M", "IQ2_S IQ2_M"
_LOWEST = f"{_IQ1} IQ2_XXS IQ2_XS"
_LOW = f"{_LOWEST} {_UPPER_IQ2}"
_ALL = " ".join(MIXES)
_NOT_LOW = " ".join(name for name in MIXES if name not in _LOW.split())
_BELOW_5_BITS = "Q2_K IQ3_XXS IQ3_XS IQ3_S IQ3_M Q3_K_S Q3_K_M IQ4_XS IQ4_NL Q4_K_S Q4_K_M"

# Each rule is (roles, mixes, conditions, type), and the first that matches a tensor wins. All of
# its conditions must hold, and "!" negates one. The `_conditions` functions below define them. The
# type `base` is the mix's base type.
_RULES = (
    ("any", _ALL, "glm5_next latent_query", "Q8_0"),
    ("output", "MXFP4_MOE Q8_0", "", "Q8_0"),
    ("output", _ALL, "falcon", "Q8_0"),
    ("output", _ALL, "!fits", "Q8_0"),
    ("output", f"{_LOW} IQ3_XXS", "", "Q5_K"),
    ("output", _ALL, "", "Q6_K"),
    ("any", "MXFP4_MOE", "routed", "MXFP4"),
    ("any", "MXFP4_MOE", "", "Q8_0"),
    ("side", _ALL, "muse_spark", "Q8_0"),
    ("embedding", _LOWEST, "", "Q2_K"),
    ("embedding", f"{_UPPER_IQ2} IQ3_XXS", "", "IQ3_S"),
    ("embedding", "Q2_0", "", "Q4_K"),
    ("v", _LOW, "grouped", "Q4_K"),
    ("v", _LOW, "several_experts", "Q4_K"),
    ("v", _UPPER_IQ2, "", "IQ3_S"),
    ("v", _LOWEST, "", "Q2_K"),
    ("v", _NOT_LOW, "eight_experts", "Q8_0"),
    ("v", "Q2_K IQ3_M Q3_K_S Q3_K_M Q4_K_S", "seventy_billion", "Q5_K"),
    ("v", "Q2_K_S IQ3_XXS IQ3_XS IQ3_S", "seventy_billion grouped", "Q5_K"),
    ("v", "Q2_K Q2_K_S IQ3_XXS IQ3_XS IQ3_S", "grouped", "Q4_K"),
    ("v", "Q2_K", "", "Q3_K"),
    ("v", "IQ3_XXS", "!imatrix", "IQ3_S"),
    ("v", "Q3_K_M", "first_two", "Q5_K"),
    ("v", "IQ3_M Q3_K_M", "", "Q4_K"),
    ("v", "Q3_K_L", "", "Q5_K"),
    ("v", "IQ4_XS IQ4_NL", "grouped", "Q5_K"),
    ("v", "Q4_K_S", "first_four", "Q5_K"),
    ("v", "Q4_K_M Q5_K_M", "more_bits", "Q6_K"),
    ("v", "Q4_K_M", "seventy_billion", "Q5_K"),
    ("k", _LOW, "eight_experts", "Q4_K"),
    ("k", _NOT_LOW, "eight_experts", "Q8_0"),
    ("k q", "IQ3_XS", "", "IQ3_XXS"),
    ("k q", "IQ3_XXS", "", "IQ2_S"),
    ("attn_output", _LOW, "eight_experts", "Q5_K"),
    ("attn_output", _IQ1, "", "IQ2_XXS"),
    ("attn_output", _UPPER_IQ2, "", "IQ3_S"),
    ("attn_output", "Q3_K_L", "falcon", "Q4_K"),
    ("attn_output", _ALL, "falcon", "base"),
    ("attn_output", _BELOW_5_BITS, "eight_experts", "Q5_K"),
    ("attn_output", _ALL, "eight_experts", "base"),
    ("attn_output", "Q2_K", "", "Q3_K"),
    ("attn_output", "IQ3_XXS", "", "IQ3_S"),
    ("attn_output", "IQ3_M Q3_K_M", "", "Q4_K"),
    ("attn_output", "Q3_K_L", "", "Q5_K"),
    ("up gate", "IQ3_XS", "!first_eighth !last_eighth", "IQ3_XXS"),
    ("down", _UPPER_IQ2, "first_eighth", "IQ3_S"),
    ("down", _LOWEST, "first_eighth", "Q2_K"),
    ("down", "Q2_K", "", "Q3_K"),
    ("down", "Q2_K_S IQ3_M", "first_eighth", "Q4_K"),
    ("down", "IQ3_M", "eight_experts more_bits", "Q4_K"),
    ("down", "IQ3_XXS", "!imatrix first_eighth", "Q4_K"),
    ("down", "IQ3_XXS", "!imatrix", "Q3_K"),
    ("down", "Q3_K_M", "first_sixteenth", "Q5_K"),
    ("down", "Q3_K_M", "falcon !more_bits", "Q3_K"),
    ("down", "Q3_K_M", "", "Q4_K"),
    ("down", "Q3_K_L", "falcon", "Q4_K"),
    ("down", "Q3_K_L", "", "Q5_K"),
    ("down", "IQ4_XS IQ4_NL", "!imatrix first_eighth", "Q5_K"),
    ("down", "Q4_K_S", "!falcon first_eighth", "Q5_K"),
    ("down", "Q4_K_M", "falcon !first_sixteenth more_bits", "Q5_K"),
    ("down", "Q4_K_M Q5_K_M", "more_bits", "Q6_K"),
    ("down", "Q4_0", "imatrix first_eighth", "Q4_1"),
    ("down", "Q5_0", "imatrix first_eighth", "Q5_1"),
)


def mixed_types(
    mix: Mix, model: Structure, tensors: Iterable[TensorShape], imatrix: bool
) -> dict[str, TensorType]:
    """Return the type that a mix gives each of `tensors`, by name. Omit tensors whose type an
    option sets: the rules depend on a tensor's position, and llama-quantize does not count
    those."""
    if not mix.base.quantized:
        return {tensor.name: mix.base for tensor in tensors}
    rules = [
        (roles.split(), set(conditions.split()), TYPES.get(kind, mix.base))
        for roles, mixes, conditions, kind in _RULES
        if mix.name in mixes.split()
    ]
    model_conditions = _model_conditions(model) | {"imatrix": imatrix}
    blocks = model.parameters.integer("block_count", 0)
    v_tensors = sum(_role_of(name) == "v" for name in model.tensors)
    # With experts, a tensor's position is its block's number, except in the low mixes.
    by_block = model.parameters.integer("expert_count", 0) > 1 and mix.name not in _LOW.split()
    seen, found = Counter[str](), {}
    for tensor in sorted(tensors, key=_sort_key):
        role, block = _role_of(tensor.name), block_of(tensor.name)
        if role == "embedding" and "output.weight" not in model.tensors:
            role = "output"
        position = block if by_block and role != "v" and block is not None else seen[role]
        seen[role] += 1
        conditions = model_conditions | _tensor_conditions(tensor, mix)
        conditions |= _position_conditions(position, v_tensors if role == "v" else blocks)
        true = {name if holds else f"!{name}" for name, holds in conditions.items()}
        applying = (
            kind for roles, needed, kind in rules if {role, "any"} & {*roles} and needed <= true
        )
        found[tensor.name] = next(applying, mix.base)
    return found


def _role_of(name: str) -> str:
    return next((role for role, pattern in _ROLES.items() if re.search(pattern, name)), "other")


def _sort_key(tensor: TensorShape) -> tuple[int, str]:
    """Return the key by which llama-quantize sorts tensors: their block, and then their name."""
    block = block_of(tensor.name)
    return -1 if block is None else block, tensor.name


def _model_conditions(model: Structure) -> dict[str, bool]:
    keys, architecture = model.parameters, model.architecture
    heads = keys.per_layer("attention.head_count", 1, 0)[0]
    groups = keys.per_layer("attention.head_count_kv", 1, heads)[0]
    heads_per_group = heads // groups if groups else 0
    experts = keys.integer("expert_count", 0)
    # llama.cpp recognizes a 70B model by its block count. Llama 65B has the same count, but no
    # grouped-query attention.
    is_70b = keys.integer("block_count", 0) == architecture_of(model).blocks_at_70b
    lookalike = architecture == "llama" and (heads_per_group == 1 or experts == 8)
    return {
        "grouped": heads_per_group >= 4,
        "several_experts": experts >= 4,
        "eight_experts": experts == 8,
        "seventy_billion": is_70b and not lookalike,
        "falcon": architecture == "falcon",
        "muse_spark": architecture == "muse-spark",
        "glm5_next": architecture == "glm5-next",
    }


def _tensor_conditions(tensor: TensorShape, mix: Mix) -> dict[str, bool]:
    return {
        "fits": mix.base.fits(tensor.shape[0]),
        "routed": bool(re.search(r"_(ch)?exps\.", tensor.name)),
        "latent_query": bool(re.search(r"attn_q_[ab]|nextn\.eh_proj", tensor.name)),
    }


def _position_conditions(position: int, count: int) -> dict[str, bool]:
    """Return the conditions on a tensor's position among the `count` tensors of its role."""
    first_eighth, last_eighth = position < count // 8, position >= 7 * count // 8
    return {
        "first_two": position < 2,
        "first_four": position < 4,
        "first_sixteenth": position < count // 16,
        "first_eighth": first_eighth,
        "last_eighth": last_eighth,
        # This is llama-quantize's `use_more_bits`.
        "more_bits": first_eighth or last_eighth or (position - count // 8) % 3 == 2,
    }
