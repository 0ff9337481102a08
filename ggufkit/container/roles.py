"""What a tensor is for, going by its name."""

import re

from ggufkit.container.header import Tensor
from ggufkit.container.model import Outline

TABLE = "per_layer_token_embd.weight"
TABLE_SCALE = "per_layer_token_embd.scale"
PLAN_KEY = "ggufkit.plan"
EXPERTS_PREFIX = "ggufkit.experts"  # of the keys that hold counts and the fill order
_BLOCK = re.compile(r"blk\.(\d+)\.")
_EXPERTS = re.compile(r"blk\.(\d+)\.(?:ffn_(?!norm_)\w+_(?:ch)?exps|attn_v_exps)\.weight")


def block_of(name: str) -> int | None:
    """The number of the block that a tensor belongs to, if any."""
    match = _BLOCK.match(name)
    return int(match[1]) if match else None


def expert_layer(name: str) -> int | None:
    """The block number, if the tensor holds slabs among which a router picks."""
    match = _EXPERTS.fullmatch(name)
    return int(match[1]) if match else None


def is_table_only(model: Outline) -> bool:
    """A file for llama.cpp's --ple."""
    return list(model.tensors) == [TABLE]


def group_of(name: str) -> str:
    """`table`, `experts` or `dense`."""
    if name == TABLE:
        return "table"
    return "dense" if expert_layer(name) is None else "experts"


def place_in(tensor: Tensor, row: int) -> str:
    """Words for one row of a tensor, counting rows through all its dimensions."""
    if expert_layer(tensor.name) is not None and len(tensor.shape) == 3:
        expert, row = divmod(row, tensor.shape[1])
        return f"{tensor.name}, expert {expert}, row {row:,}"
    return f"{tensor.name}, row {row:,}"
