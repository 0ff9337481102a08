"""A model's hyperparameters as llama.cpp reads them, and the constraints that it puts on them.

Reading a metadata key of the wrong type raises ModelError, so `keys.py` checks the types first.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

from ggufkit.container.metadata import Kind
from ggufkit.container.model import Structure

NO_TOKENIZER = ("none", "no_vocab")  # values of tokenizer.ggml.model
_MAX_BLOCKS, _MAX_EXPERTS = 512, 1024


@dataclass(frozen=True)
class Hyperparameters:
    """A view of a model's integer metadata, for the whole model or, after `at`, for one block.

    `hp[key]` is the value of `<architecture>.<key>`, or 0 if the key is absent. For an array it is
    the first element, which llama.cpp uses to size the tensors of every block.
    """

    model: Structure
    mtp_may_be_absent: bool
    block: int | None = None

    def __getitem__(self, key: str) -> int:
        return self.get(key, 0)

    def get(self, key: str, default: int) -> int:
        return next(iter(self.array(key)), default)

    def array(self, key: str) -> list[int]:
        """Return a key's value as a list: a scalar is repeated per block, and no key gives []."""
        if not (value := self.model.metadata.get(f"{self.model.architecture}.{key}")):
            return []
        if value.kind is Kind.ARRAY:
            return self.model.parameters.integers(key)
        return [self.model.parameters.integer(key)] * min(max(self.blocks, 1), _MAX_BLOCKS)

    def at(self, block: int) -> Self:
        return replace(self, block=block)

    def tensor_name(self, name: str) -> str:
        """Turn a short tensor name, such as `attn_q`, into `blk.N.attn_q.weight`."""
        if name.rpartition(".")[2] not in ("bias", "ssm_a", "scale"):
            name += ".weight"
        return name if self.block is None else f"blk.{self.block}.{name}"

    def has_tensor(self, name: str) -> bool:
        return self.tensor_name(name) in self.model.tensors

    def has_ngram_table(self) -> bool:
        return bool(self.array("ple.layers"))

    def is_listed_in(self, key: str) -> bool:
        """Tell whether this block's index is in the array that the metadata key holds."""
        return self.block in self.array(key)

    @property
    def blocks(self) -> int:
        return self.model.parameters.integer("block_count")

    @property
    def layers(self) -> int:
        """The number of blocks, excluding the trailing multi-token prediction (MTP) blocks."""
        count = self.blocks - self["nextn_predict_layers"]
        if self.mtp_may_be_absent and not self.at(count).has_tensor("nextn.eh_proj"):
            return self.blocks
        return count

    @property
    def vocab_size(self) -> int:
        if self.model.keys.text("tokenizer.ggml.model") in NO_TOKENIZER:
            return self["vocab_size"]
        return self.model.metadata["tokenizer.ggml.tokens"].count

    @property
    def hidden(self) -> int:
        return self["embedding_length"]

    @property
    def heads(self) -> int:
        return self["attention.head_count"]

    @property
    def kv_heads(self) -> int:
        return self.get("attention.head_count_kv", self.heads)

    @property
    def key_dim(self) -> int:
        return self.get("attention.key_length", self.hidden // max(self.heads, 1))

    @property
    def value_dim(self) -> int:
        return self.get("attention.value_length", self.hidden // max(self.heads, 1))

    @property
    def rope_dim(self) -> int:
        return self.get("rope.dimension_count", self.key_dim)

    @property
    def ffn_dim(self) -> int:
        return self["feed_forward_length"]

    @property
    def experts(self) -> int:
        return self["expert_count"]

    @property
    def expert_dim(self) -> int:
        used = max(self["expert_used_count"], 1)
        return self["expert_feed_forward_length"] or self.ffn_dim // used

    @property
    def streams(self) -> int:
        """The number of residual streams, in a model with hyper-connections."""
        return self["hyper_connection.count"]

    @property
    def is_mla(self) -> bool:
        """Whether latent attention caches latent vectors. Older files cache expanded heads."""
        return bool(self["attention.key_length_mla"] and self["attention.value_length_mla"])

    @property
    def is_lite(self) -> bool:
        """Whether a deepseek2 model lacks the low-rank query, which llama.cpp infers from size."""
        vocabulary = self["vocab_size"] or self.vocab_size
        return self.layers in (26, 27) or (self.layers, vocabulary) == (48, 128256)

    @property
    def is_recurrent(self) -> bool:
        """Whether this block of a hybrid model has a recurrent state instead of attention."""
        block = self.block or 0
        if per_block := self.array("attention.recurrent_layers"):
            return bool(per_block[block])
        return block < self.layers and (block + 1) % self.get("full_attention_interval", 4) != 0

    @property
    def has_experts(self) -> bool:
        return (self.block or 0) >= self["leading_dense_block_count"]


Condition = Callable[[Hyperparameters], object]  # It holds if the result is truthy.
# llama.cpp rejects or aborts on a model that violates a limit. Each dict maps an error message to
# the condition that must hold. They are tested in order, so a condition may assume earlier ones.
Limits = dict[str, Condition]

_SQRT_SOFTPLUS = 4  # the highest value of expert_gating_func
_RATIOS = "attention.compress_ratios"
_CACHE_SOURCES, _INDEX_SOURCES = "attention.kv_source_layers", "attention.indexer.source_layers"
_CANDIDATES = "attention.indexer.candidate_source_layer"
_USED_EXPERTS = "expert_used_count must be from 1 to expert_count, or else both must be 0"


def _positive(keys: str) -> Limits:
    def is_positive(key: str) -> Condition:
        return lambda hp: hp.get(key, 1) > 0

    return {f"{key} must be above 0": is_positive(key) for key in keys.split()}


def _used_experts_valid(hp: Hyperparameters) -> bool:
    return min(hp.experts, 1) <= max(hp.array("expert_used_count"), default=0) <= hp.experts


def _expert_groups_valid(hp: Hyperparameters) -> bool:
    groups, used = hp["expert_group_count"], hp["expert_group_used_count"]
    if groups >= max(hp.experts, 1):
        return False
    return groups <= 1 or (hp.experts % groups == 0 and 0 < used < groups)


def _mla_sizes_valid(hp: Hyperparameters) -> bool:
    wanted = (1, hp["attention.kv_lora_rank"], hp.value_dim + hp.rope_dim)
    return not hp.is_mla or (hp.kv_heads, hp.value_dim, hp.key_dim) == wanted


def _has_one_ratio(hp: Hyperparameters) -> bool:
    ratios, top_k = set(hp.array(_RATIOS)) - {0}, hp["attention.indexer.top_k"]
    return len(ratios) <= 1 and all(ratio > 1 and top_k % ratio == 0 for ratio in ratios)


def _sources_valid(hp: Hyperparameters) -> bool:
    """Check that each compressed block has a KV cache and an index of its own compression ratio.

    A block reads each of the two from the nearest source block at or before it.
    """
    ratios = hp.array(_RATIOS)[: hp.layers]
    caches, indexes = hp.array(_CACHE_SOURCES), hp.array(_INDEX_SOURCES)
    if not all(0 <= block < hp.layers and ratios[block] for block in caches + indexes):
        return False
    for block, ratio in enumerate(ratios):
        cache = max((source for source in caches if source <= block), default=-1)
        index = max((source for source in indexes if source <= block), default=-1)
        if ratio and not (0 <= cache <= index and ratios[cache] == ratios[index] == ratio):
            return False
    return True


def _candidate_source_valid(hp: Hyperparameters) -> bool:
    first, indexes = hp.get(_CANDIDATES, -1), hp.array(_INDEX_SOURCES)
    ratios = {hp.array(_RATIOS)[block] for block in indexes if block >= first}
    return first < 0 or (first in indexes and len(ratios) == 1)


COMMON_LIMITS: Limits = {
    f"block_count must be from 1 to {_MAX_BLOCKS}": lambda hp: 0 < hp.blocks <= _MAX_BLOCKS,
    "nextn_predict_layers must not exceed block_count": lambda hp: (
        hp["nextn_predict_layers"] <= hp.blocks
    ),
    f"expert_count must not exceed {_MAX_EXPERTS:,}": lambda hp: hp.experts <= _MAX_EXPERTS,
    _USED_EXPERTS: _used_experts_valid,
    "expert_group_count must divide expert_count, lie below it, and exceed "
    "expert_group_used_count": _expert_groups_valid,
}
# This overrides the common limit, for a dense model whose metadata may declare one expert.
DUMMY_EXPERT: Limits = {_USED_EXPERTS: lambda hp: hp.experts <= 1 or _used_experts_valid(hp)}
EXPERTS: Limits = {"expert_count must be above 0": lambda hp: hp.experts}
GATING: Limits = {
    f"expert_gating_func must not exceed {_SQRT_SOFTPLUS}": lambda hp: (
        hp["expert_gating_func"] <= _SQRT_SOFTPLUS
    ),
}
_ATTENTION: Limits = _positive("context_length embedding_length") | {
    "attention.head_count must be a multiple of attention.head_count_kv, above 0": lambda hp: (
        hp.heads and hp.kv_heads and hp.heads % hp.kv_heads == 0
    ),
    "rope.dimension_count must be even, and at most attention.key_length": lambda hp: (
        hp.rope_dim % 2 == 0 and hp.rope_dim <= hp.key_dim
    ),
}
EQUAL_KEY_AND_VALUE: Limits = _ATTENTION | {
    "attention.key_length and attention.value_length must be equal": lambda hp: (
        hp.key_dim == hp.value_dim
    ),
}
FULL_ROPE: Limits = EQUAL_KEY_AND_VALUE | {
    "rope.dimension_count must equal attention.key_length": lambda hp: hp.rope_dim == hp.key_dim,
}
HEADS_FILL_EMBEDDING: Limits = {
    "attention.head_count times attention.key_length must equal embedding_length": lambda hp: (
        hp.heads * hp.key_dim == hp.hidden
    ),
}
ROPE_SECTIONS: Limits = {
    "rope.dimension_sections must have a section above 0 among its first three": lambda hp: any(
        section > 0 for section in hp.array("rope.dimension_sections")[:3]
    ),
}
DELTA_NET: Limits = {
    **EQUAL_KEY_AND_VALUE,
    **_positive("ssm.conv_kernel ssm.state_size ssm.time_step_rank ssm.group_count"),
    "full_attention_interval must be above 0": lambda hp: (
        hp.array("attention.recurrent_layers") or hp.get("full_attention_interval", 1)
    ),
    "ssm.inner_size must be ssm.state_size times ssm.time_step_rank": lambda hp: (
        hp["ssm.inner_size"] == hp["ssm.state_size"] * hp["ssm.time_step_rank"]
    ),
    "ssm.group_count must divide ssm.time_step_rank": lambda hp: (
        hp["ssm.time_step_rank"] % hp["ssm.group_count"] == 0
    ),
}
MLA: Limits = _ATTENTION | {
    "a head's key must be longer than rope.dimension_count": lambda hp: (
        (hp["attention.key_length_mla"] if hp.is_mla else hp.key_dim) > hp.rope_dim
    ),
    "with attention.key_length_mla, attention.head_count_kv must be 1, attention.value_length "
    "attention.kv_lora_rank, and attention.key_length that plus rope.dimension_count": (
        _mla_sizes_valid
    ),
}
_INDEXER = _positive(
    "attention.indexer.head_count attention.indexer.key_length attention.indexer.top_k"
)
QWEN4EXP: Limits = {
    **_INDEXER,
    **_positive("hyper_connection.low_rank ple.conv_kernel"),
    "hyper_connection.count must be above 1": lambda hp: hp.streams > 1,
    f"{_RATIOS} must have an item for each block": lambda hp: (
        len(hp.array(_RATIOS)) in (0, hp.blocks)
    ),
    f"{_RATIOS} must hold only 0 and one ratio above 1 that divides "
    "attention.indexer.top_k": _has_one_ratio,
    "ple.layers must name a block that has a recurrent state": lambda hp: all(
        0 <= block < hp.blocks and hp.at(block).is_recurrent for block in hp.array("ple.layers")
    ),
}
DEEPSEEK41: Limits = {
    **_ATTENTION,
    **_INDEXER,
    **_positive("attention.output_group_count hyper_connection.count"),
    f"expert_gating_func must be {_SQRT_SOFTPLUS}": lambda hp: (
        hp["expert_gating_func"] == _SQRT_SOFTPLUS
    ),
    f"{_RATIOS} must have a ratio of 0, 1 or 2 for each block": lambda hp: (
        len(hp.array(_RATIOS)) >= hp.blocks and set(hp.array(_RATIOS)[: hp.layers]) <= {0, 1, 2}
    ),
    f"each compressed block needs a source of its own ratio in {_CACHE_SOURCES} and "
    f"{_INDEX_SOURCES}": _sources_valid,
    f"{_CANDIDATES} must be a source of the index, with the ratio of all later "
    "ones": _candidate_source_valid,
    "ple.layers must name blocks in rising order": lambda hp: (
        hp.array("ple.layers") == sorted(set(hp.array("ple.layers")) & set(range(hp.layers)))
    ),
}
