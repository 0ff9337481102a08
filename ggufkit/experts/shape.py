"""The number, size and tensors of a model's routed experts, from its GGUF header.

A *pair* is one expert of one block, numbered `block * experts per block + expert`. A *slab* is one
expert's part of a tensor.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from blake3 import blake3

from ggufkit.container.header import TensorShape
from ggufkit.container.model import Structure, block_counts
from ggufkit.container.tensors import expert_layer
from ggufkit.errors import ModelError, UsageError

MAX_PAIRS = 1 << 21  # Real models reach 25,000.


@dataclass(frozen=True)
class Experts:
    blocks: int
    layers: int  # blocks excluding those for multi-token prediction (MTP), which seldom run
    count: int  # experts in each MoE block
    used: tuple[int, ...]  # for each block, the experts that one token picks
    tensors: Mapping[int, tuple[TensorShape, ...]]  # the expert tensors, by block
    binding: str  # a digest that identifies the model, and is the same for all its quants

    @property
    def routed(self) -> list[int]:
        """The numbers of the blocks that have routed experts, excluding MTP blocks."""
        return [block for block in sorted(self.tensors) if block < self.layers]

    @property
    def nbytes(self) -> int:
        """The size of all the expert tensors, those of MTP blocks included."""
        return sum(tensor.nbytes for block in self.tensors.values() for tensor in block)

    def slabs(self, block: int) -> list[int]:
        """Return the bytes of one expert in each of a block's tensors."""
        return [tensor.nbytes // self.count for tensor in self.tensors.get(block, ())]


class RecordedModel(NamedTuple):
    """The fields by which a recording identifies its model. They are the same for all quants."""

    architecture: bytes
    blocks: int
    experts: int
    vocabulary: int


def _is_routed(tensor: TensorShape, count: int) -> bool:
    """Tell whether a tensor holds the weights of the `count` routed feed-forward experts.

    `ffn_*_chexps` counts, though several adjacent experts share each of its slabs. `attn_v_exps`
    does not: it has a separate router, which profiles do not count, and llama.cpp's --n-cpu-moe
    leaves it with the rest of its block.
    """
    if len(tensor.shape) != 3 or ".ffn_" not in tensor.name:
        return False
    slabs = tensor.shape[2]
    shared = "_chexps." in tensor.name and slabs < count and count % slabs == 0
    return slabs == count or shared


def experts_of(model: Structure) -> Experts | None:
    """Describe a model's routed experts, or return None for a dense model."""
    count, (blocks, layers) = model.parameters.integer("expert_count", 0), block_counts(model)
    by_block: dict[int, tuple[TensorShape, ...]] = {}
    for tensor in model.tensors.values():
        block = expert_layer(tensor.name)
        if block is not None and block < blocks and tensor.nbytes and _is_routed(tensor, count):
            by_block[block] = (*by_block.get(block, ()), tensor)
    if not any(block < layers for block in by_block):
        return None
    used = tuple(model.parameters.per_layer("expert_used_count", blocks))
    if blocks * count > MAX_PAIRS or not all(0 < used[b] <= count for b in by_block if b < layers):
        cause = f"{count:,} experts in each of {blocks} blocks, and {max(used):,} used by a token"
        raise ModelError("file.limit", f"{model.path} claims {cause}", "Download it again")
    binding = blake3(f"{model.architecture} {layers} {count}".encode(errors="replace"))
    if vocabulary := model.metadata.get("tokenizer.ggml.tokens"):
        binding.update(vocabulary.raw)
    return Experts(blocks, layers, count, used, by_block, binding.hexdigest(16))


def require_experts(model: Structure) -> Experts:
    if experts := experts_of(model):
        return experts
    raise UsageError(
        f"{model.path} is a {model.architecture} model with no routed experts, so there are none "
        "to count or rank",
        "`ggufkit plan` says what would help it",
    )
