"""llama-quantize's mixes, as data: which type each gives to a tensor, before any fallback.

tests/interop/test_mixes.py holds these tables to llama-quantize itself.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from ggufkit.container.header import TensorShape
from ggufkit.container.model import Structure
from ggufkit.container.tensors import block_of
from ggufkit.container.types import TYPES, TensorType


class Mix(NamedTuple):
    name: str
    file_type: int
    base: TensorType  # for the tensors that no rule names


_FILE_TYPES = {
    "IQ1_S": 24, "IQ1_M": 31, "IQ2_XXS": 19, "IQ2_XS": 20, "IQ2_S": 28, "IQ2_M": 29, "Q2_0": 41,
    "Q2_K_S": 21, "Q2_K": 10, "IQ3_XXS": 23, "IQ3_XS": 22, "IQ3_S": 26, "IQ3_M": 27, "Q3_K_S": 11,
    "Q3_K_M": 12, "Q3_K_L": 13, "IQ4_XS": 30, "MXFP4_MOE": 38, "IQ4_NL": 25, "Q4_0": 2,
    "Q4_K_S": 14, "Q4_K_M": 15, "Q4_1": 3, "Q5_0": 8, "Q5_K_S": 16, "Q5_K_M": 17, "Q5_1": 9,
    "Q6_K": 18, "Q8_0": 7, "F16": 1, "BF16": 32, "F32": 0,
}  # fmt: skip
# Any other mix is based on the type that its name starts with.
_BASES = {"IQ2_S": "IQ2_XS", "IQ2_M": "IQ2_S", "IQ3_XS": "IQ3_S", "IQ3_M": "IQ3_S"}
MIXES = {
    name: Mix(name, number, TYPES.get(_BASES.get(name, name)) or TYPES[name.rpartition("_")[0]])
    for name, number in _FILE_TYPES.items()
}
MIXES |= {short: MIXES[f"{short}_M"] for short in ("Q3_K", "Q4_K", "Q5_K")}

# The first that matches is a tensor's role.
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

# Role, mixes, conditions, type. The first row that applies counts. `base` is the mix's own type.
_RULES = (
    ("any", _ALL, "glm5_query", "Q8_0"),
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
    ("v", "Q4_K_M Q5_K_M", "favoured", "Q6_K"),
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
    ("down", "IQ3_M", "eight_experts favoured", "Q4_K"),
    ("down", "IQ3_XXS", "!imatrix first_eighth", "Q4_K"),
    ("down", "IQ3_XXS", "!imatrix", "Q3_K"),
    ("down", "Q3_K_M", "first_sixteenth", "Q5_K"),
    ("down", "Q3_K_M", "falcon !favoured", "Q3_K"),
    ("down", "Q3_K_M", "", "Q4_K"),
    ("down", "Q3_K_L", "falcon", "Q4_K"),
    ("down", "Q3_K_L", "", "Q5_K"),
    ("down", "IQ4_XS IQ4_NL", "!imatrix first_eighth", "Q5_K"),
    ("down", "Q4_K_S", "!falcon first_eighth", "Q5_K"),
    ("down", "Q4_K_M", "falcon !first_sixteenth favoured", "Q5_K"),
    ("down", "Q4_K_M Q5_K_M", "favoured", "Q6_K"),
    ("down", "Q4_0", "imatrix first_eighth", "Q4_1"),
    ("down", "Q5_0", "imatrix first_eighth", "Q5_1"),
)
_BLOCKS_AT_70B = {"llama": 80, "qwen2": 80, "deci": 80, "olmo": 80, "jais2": 68}


def role_of(name: str) -> str:
    return next((role for role, pattern in _ROLES.items() if re.search(pattern, name)), "other")


@dataclass(frozen=True)
class _Traits:
    """What the rules ask of a model."""

    architecture: str
    blocks: int
    experts: int
    heads_per_group: int  # in the first block
    tied: bool  # the embeddings serve as the output

    @classmethod
    def of(cls, model: Structure) -> "_Traits":
        keys, architecture = model.parameters, model.architecture
        heads = keys.per_layer("attention.head_count", 1, 0)[0]
        groups = keys.per_layer("attention.head_count_kv", 1, heads)[0]
        return cls(
            architecture,
            keys.integer("block_count", 0),
            keys.integer("expert_count", 0),
            heads // groups if groups else 0,
            tied="output.weight" not in model.tensors,
        )

    @property
    def seventy_billion(self) -> bool:
        """llama.cpp tells it by the count of blocks. Llama at 65B has as many, but no groups."""
        if self.architecture == "llama" and (self.heads_per_group == 1 or self.experts == 8):
            return False
        return self.blocks == _BLOCKS_AT_70B.get(self.architecture)


class _Place(NamedTuple):
    """A tensor is number `at` of `of` in its role."""

    model: _Traits
    tensor: TensorShape
    at: int
    of: int
    mix: Mix
    imatrix: bool


def _favoured(place: _Place) -> bool:
    """The first and last eighths, and every third between them."""
    at, count = place.at, place.of
    return not count // 8 <= at < 7 * count // 8 or (at - count // 8) % 3 == 2


_CONDITIONS: dict[str, Callable[[_Place], object]] = {
    "imatrix": lambda p: p.imatrix,
    "fits": lambda p: p.mix.base.fits(p.tensor.shape[0]),
    "routed": lambda p: re.search(r"_(ch)?exps\.", p.tensor.name),
    "grouped": lambda p: p.model.heads_per_group >= 4,
    "several_experts": lambda p: p.model.experts >= 4,
    "eight_experts": lambda p: p.model.experts == 8,
    "seventy_billion": lambda p: p.model.seventy_billion,
    "falcon": lambda p: p.model.architecture == "falcon",
    "muse_spark": lambda p: p.model.architecture == "muse-spark",
    "glm5_query": lambda p: (
        p.model.architecture == "glm5-next"
        and re.search(r"attn_q_[ab]|nextn\.eh_proj", p.tensor.name)
    ),
    "first_two": lambda p: p.at < 2,
    "first_four": lambda p: p.at < 4,
    "first_sixteenth": lambda p: p.at < p.of // 16,
    "first_eighth": lambda p: p.at < p.of // 8,
    "last_eighth": lambda p: p.at >= 7 * p.of // 8,
    "favoured": _favoured,
}


def mixed_types(
    mix: Mix, model: Structure, tensors: Iterable[TensorShape], imatrix: bool
) -> dict[str, TensorType]:
    """`tensors` are those that are left to the mix. Only they count towards a tensor's place."""
    if not mix.base.quantized:
        return {tensor.name: mix.base for tensor in tensors}
    traits, seen, found = _Traits.of(model), Counter[str](), {}
    values = sum(role_of(name) == "v" for name in model.tensors)
    rules = [
        (roles.split(), conditions.split(), TYPES.get(kind, mix.base))
        for roles, mixes, conditions, kind in _RULES
        if mix.name in mixes.split()
    ]
    for tensor in sorted(tensors, key=_turn):
        role = role_of(tensor.name)
        role = "output" if role == "embedding" and traits.tied else role
        at, block = seen[role], block_of(tensor.name)
        seen[role] += 1
        if role != "v" and traits.experts > 1 and block is not None:
            at = at if mix.name in _LOW.split() else block  # the low mixes count tensors even so
        place = _Place(traits, tensor, at, values if role == "v" else traits.blocks, mix, imatrix)
        applying = (
            kind
            for roles, conditions, kind in rules
            if {role, "any"}.intersection(roles) and all(_holds(c, place) for c in conditions)
        )
        found[tensor.name] = next(applying, mix.base)
    return found


def _holds(condition: str, place: _Place) -> bool:
    return bool(_CONDITIONS[condition.lstrip("!")](place)) != condition.startswith("!")


def _turn(tensor: TensorShape) -> tuple[int, str]:
    block = block_of(tensor.name)
    return -1 if block is None else block, tensor.name
