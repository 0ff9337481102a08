"""What a tensor is for, going by its name."""

import re
from dataclasses import replace

from ggufkit.container.header import Tensor
from ggufkit.container.model import Model, Structure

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


def is_table_only(model: Structure) -> bool:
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


# Matrices that newer converters store as one tensor, [first; second], to save a multiplication.


# The fused name: its two parts, and the key that counts the second part's rows.
_FUSED = {
    "attn_qkv_gate": ("attn_qkv", "attn_gate", "ssm.inner_size"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha", "ssm.time_step_rank"),
    "hc_attn_down_inject": ("hc_attn_down", "hc_attn_inject", "hyper_connection.count"),
    "hc_ffn_down_inject": ("hc_ffn_down", "hc_ffn_inject", "hyper_connection.count"),
}
_NAME = re.compile(rf"(blk\.\d+\.)({'|'.join(_FUSED)})\.weight")
# These are joined too, though no engine needs them apart.
_JOINED = {name: parts[:2] for name, parts in _FUSED.items()} | {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
}


def same_input(name: str) -> list[str]:
    """`name`, and then its parts or what it is a part of. All multiply the same values."""
    if not (match := re.fullmatch(r"(blk\.\d+\.)(\w+)\.weight", name)):
        return [name]
    wholes = [whole for whole, parts in _JOINED.items() if match[2] in parts]
    others = [*_JOINED.get(match[2], ()), *wholes]
    return [name, *(f"{match[1]}{other}.weight" for other in others)]


def part_names(name: str) -> list[str]:
    match = _NAME.fullmatch(name)
    return [f"{match[1]}{part}.weight" for part in _FUSED[match[2]][:2]] if match else []


def parts_of(model: Structure, tensor: Tensor) -> list[Tensor]:
    """The two tensors inside a fused one; any other tensor by itself."""
    if not (match := _NAME.fullmatch(tensor.name)) or not tensor.type.known:
        return [tensor]
    names, key = part_names(tensor.name), _FUSED[match[2]][2]
    cut = tensor.rows - model.parameters.integer(key, 0)
    if not 0 < cut < tensor.rows:
        return [tensor]
    return [
        replace(
            tensor,
            name=name,
            shape=(tensor.width, len(rows)),
            nbytes=len(rows) * tensor.row_bytes,
            offset=tensor.offset + rows.start * tensor.row_bytes,
        )
        for name, rows in zip(names, (range(cut), range(cut, tensor.rows)), strict=True)
    ]


def unfused(model: Model) -> dict[str, Tensor]:
    return {
        part.name: part for tensor in model.tensors.values() for part in parts_of(model, tensor)
    }
