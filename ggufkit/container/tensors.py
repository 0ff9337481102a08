"""Classify tensors by their names, and split fused tensors into their parts."""

import re
from dataclasses import replace

from ggufkit.container.header import Tensor
from ggufkit.container.model import Model, Structure

TABLE = "per_layer_token_embd.weight"  # the hashed n-gram embeddings
TABLE_SCALE = "per_layer_token_embd.scale"
PLAN_KEY = "ggufkit.plan"  # records the machine that a model was split for
EXPERTS_PREFIX = "ggufkit.experts"  # of the keys that hold the experts' use counts and fill order
_BLOCK = re.compile(r"blk\.(\d+)\.")
_EXPERTS = re.compile(r"blk\.(\d+)\.(?:ffn_(?!norm_)\w+_(?:ch)?exps|attn_v_exps)\.weight")
# Matrices that newer converters store as one tensor, [first; second], to save a multiplication.
# fused name: (first part, second part, the metadata key that gives the second part's row count)
_FUSED = {
    "attn_qkv_gate": ("attn_qkv", "attn_gate", "ssm.inner_size"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha", "ssm.time_step_rank"),
    "hc_attn_down_inject": ("hc_attn_down", "hc_attn_inject", "hyper_connection.count"),
    "hc_ffn_down_inject": ("hc_ffn_down", "hc_ffn_inject", "hyper_connection.count"),
}
_FUSED_NAME = re.compile(rf"(blk\.\d+\.)({'|'.join(_FUSED)})\.weight")
# All concatenated matrices and their parts, including two that no engine needs to have split.
_CONCATENATED = {name: parts[:2] for name, parts in _FUSED.items()} | {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
}


def block_of(name: str) -> int | None:
    """Return the number of the block that a tensor belongs to, if any."""
    match = _BLOCK.match(name)
    return int(match[1]) if match else None


def expert_layer(name: str) -> int | None:
    """Return the block number of a tensor of routed experts, or None for any other tensor."""
    match = _EXPERTS.fullmatch(name)
    return int(match[1]) if match else None


def is_table_only(model: Structure) -> bool:
    """Tell whether a file holds only an n-gram table, like those for llama.cpp's --ple option."""
    return list(model.tensors) == [TABLE]


def group_of(name: str) -> str:
    """Classify a tensor as `table`, `experts` or `dense`."""
    if name == TABLE:
        return "table"
    return "dense" if expert_layer(name) is None else "experts"


def describe_row(tensor: Tensor, row: int) -> str:
    """Return "NAME, row R" for a message, or "NAME, expert E, row R" for a tensor of experts."""
    if expert_layer(tensor.name) is not None and len(tensor.shape) == 3:
        expert, row = divmod(row, tensor.shape[1])
        return f"{tensor.name}, expert {expert}, row {row:,}"
    return f"{tensor.name}, row {row:,}"


def names_with_same_input(name: str) -> list[str]:
    """List a matrix's name, then those of its parts and of any fused matrix that contains it.

    They all multiply the same activations, so one imatrix entry serves any of them.
    """
    if not (match := re.fullmatch(r"(blk\.\d+\.)(\w+)\.weight", name)):
        return [name]
    wholes = [whole for whole, parts in _CONCATENATED.items() if match[2] in parts]
    others = [*_CONCATENATED.get(match[2], ()), *wholes]
    return [name, *(f"{match[1]}{other}.weight" for other in others)]


def part_names(name: str) -> list[str]:
    """Return the names of the two parts of a fused tensor, or [] for any other tensor."""
    match = _FUSED_NAME.fullmatch(name)
    return [f"{match[1]}{part}.weight" for part in _FUSED[match[2]][:2]] if match else []


def parts_of(model: Structure, tensor: Tensor) -> list[Tensor]:
    """Split a fused tensor into its two parts. Return any other tensor by itself."""
    if not (match := _FUSED_NAME.fullmatch(tensor.name)) or not tensor.type.known:
        return [tensor]
    *_, second_rows_key = _FUSED[match[2]]
    cut = tensor.rows - model.parameters.integer(second_rows_key, 0)
    if not 0 < cut < tensor.rows:
        return [tensor]
    parts, offset = [], tensor.offset
    for name, rows in zip(part_names(tensor.name), (cut, tensor.rows - cut), strict=True):
        shape, nbytes = (tensor.width, rows), rows * tensor.row_bytes
        parts.append(replace(tensor, name=name, shape=shape, nbytes=nbytes, offset=offset))
        offset += nbytes
    return parts


def unfused_tensors(model: Model) -> dict[str, Tensor]:
    """Return a model's tensors by name, with each fused one replaced by its parts."""
    return {
        part.name: part for tensor in model.tensors.values() for part in parts_of(model, tensor)
    }
