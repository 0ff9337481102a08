"""Matrices that newer converters store as one tensor, [first; second], to save a multiplication."""

import re
from dataclasses import replace

from ggufkit.container.header import Tensor
from ggufkit.container.model import Model, Outline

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


def parts_of(model: Outline, tensor: Tensor) -> list[Tensor]:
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
