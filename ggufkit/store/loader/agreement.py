"""Keys that llama.cpp shapes tensors by, in nearly every architecture.

Some architectures shape these tensors otherwise, so a disagreement is no fault in itself. But if a
key agreed with its tensors before an edit and no longer does, the edit has broken the model.
"""

import contextlib
import math
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ggufkit.container.model import Outline
from ggufkit.container.roles import block_of
from ggufkit.errors import ModelError
from ggufkit.store.loader.sizes import Sizes


class _Dimension(NamedTuple):
    tensors: str  # a pattern for their names, without `.weight`
    axis: int
    size: Callable[[Outline], int]


def _own(*sizes: str) -> Callable[[Outline], int]:
    """The product of these properties of `Sizes`."""
    return lambda model: math.prod(getattr(Sizes(model), size) for size in sizes)


def _key(name: str) -> Callable[[Outline], int]:
    return lambda model: model.keys.integer(name.format(model.architecture), 0)


def _stacked(model: Outline) -> int:
    s = Sizes(model)
    return s.heads * s.key + s.groups * (s.key + s.value)


def _latent_queries(model: Outline) -> int:
    s = Sizes(model)
    return s.heads * (s["attention.key_length_mla"] or s.key)


def _expert_width(model: Outline) -> int:
    return Sizes(model)["expert_feed_forward_length"] or Sizes(model).width


_BLOCK = r"blk\.\d+\."
_DIMENSIONS = (
    _Dimension("token_embd|output_norm", 0, _own("hidden")),
    _Dimension("position_embd", 1, _key("{}.context_length")),
    _Dimension(f"{_BLOCK}ffn_down", 0, _own("width")),
    _Dimension(f"{_BLOCK}attn_output", 0, _own("heads", "value")),
    _Dimension(f"{_BLOCK}attn_q", 1, _own("heads", "key")),
    _Dimension(f"{_BLOCK}attn_qkv", 1, _stacked),
    _Dimension(f"{_BLOCK}attn_q_b", 1, _latent_queries),
    _Dimension(f"{_BLOCK}attn_sinks", 0, _own("heads")),
    _Dimension(f"{_BLOCK}attn_k", 1, _own("groups", "key")),
    _Dimension(f"{_BLOCK}attn_v", 1, _own("groups", "value")),
    _Dimension(f"{_BLOCK}ffn_down_exps", 0, _own("expert_width")),
    _Dimension(f"{_BLOCK}ffn_down_exps", 0, _expert_width),
    _Dimension(f"{_BLOCK}ffn_down_exps", 2, _own("experts")),
    _Dimension(f"{_BLOCK}ffn_down_shexp", 0, _key("{}.expert_shared_feed_forward_length")),
    _Dimension(f"{_BLOCK}attn_q_a", 1, _key("{}.attention.q_lora_rank")),
    _Dimension(f"{_BLOCK}attn_kv_a_norm", 0, _key("{}.attention.kv_lora_rank")),
    _Dimension(f"{_BLOCK}ssm_out", 0, _key("{}.ssm.inner_size")),
    _Dimension(f"{_BLOCK}ssm_conv1d", 0, _key("{}.ssm.conv_kernel")),
    _Dimension(r"v\.blk\.0\.attn_out", 1, _key("clip.vision.embedding_length")),
    _Dimension(r"v\.patch_embd", 0, _key("clip.vision.patch_size")),
)


def lost_agreements(before: Outline, after: Outline) -> Iterator[str]:
    """Yield words for whatever agreed with the keys `before`, and does not with those `after`."""
    with contextlib.suppress(ModelError):
        held = set(map(block_of, before.tensors))
        if Sizes(before).trunk - 1 in held and (last := Sizes(after).trunk - 1) not in held:
            yield f"there is no tensor of block {last}, which the keys count"
    for pattern, axis, size in _DIMENSIONS:
        try:
            old, new = size(before), size(after)
        except ModelError:  # A key is missing or malformed, which the review reports.
            continue
        for name, tensor in before.tensors.items() if old != new else ():
            if re.fullmatch(rf"({pattern})\.weight", name) and tensor.shape[axis:][:1] == (old,):
                yield f"{name} has a size of {old:,}, where the keys call for {new:,}"
