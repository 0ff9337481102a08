"""A model's sizes as llama.cpp takes them from keys of the right form, defaults included."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Self

from ggufkit.container.metadata import Kind
from ggufkit.container.model import Structure

MAX_BLOCKS, MAX_EXPERTS = 512, 1024
NO_VOCABULARY = ("none", "no_vocab")


def full_name(name: str) -> str:
    """The tables leave out `.weight`."""
    ending = name.rpartition(".")[2]
    return name if ending in ("bias", "ssm_a", "scale") else f"{name}.weight"


@dataclass(frozen=True)
class Hyperparameters:
    """`sizes[key]` is an integer key, or 0. Of one that has an item for each block it is the
    first, by which llama.cpp shapes the tensors of all blocks."""

    model: Structure
    block: int | None = None

    def __getitem__(self, key: str) -> int:
        return self.get(key, 0)

    def get(self, key: str, default: int) -> int:
        return next(iter(self.items(key)), default)

    def items(self, key: str) -> list[int]:
        """An array, or a scalar once for each block. Empty if the key is absent."""
        if not (value := self.model.metadata.get(f"{self.model.architecture}.{key}")):
            return []
        if value.kind is Kind.ARRAY:
            return self.model.parameters.integers(key)
        return [self.model.parameters.integer(key)] * min(max(self.blocks, 1), MAX_BLOCKS)

    def at(self, block: int) -> Self:
        return replace(self, block=block)

    @property
    def prefix(self) -> str:
        return "" if self.block is None else f"blk.{self.block}."

    def has(self, name: str) -> bool:
        return self.prefix + full_name(name) in self.model.tensors

    def among(self, key: str) -> bool:
        """Whether this block is one of those that the key lists."""
        return self.block in self.items(key)

    @property
    def blocks(self) -> int:
        return self.model.parameters.integer("block_count")

    @property
    def trunk(self) -> int:
        """The blocks before those that predict further tokens."""
        count = self.blocks - self["nextn_predict_layers"]
        if self.model.architecture == "deepseek41" and not self.at(count).has("nextn.eh_proj"):
            return self.blocks  # it disregards the key when the tensors were left out
        return count

    @property
    def vocabulary(self) -> int:
        if self.model.keys.text("tokenizer.ggml.model") in NO_VOCABULARY:
            return self["vocab_size"]
        return self.model.metadata["tokenizer.ggml.tokens"].count

    @property
    def hidden(self) -> int:
        return self["embedding_length"]

    @property
    def heads(self) -> int:
        return self["attention.head_count"]

    @property
    def groups(self) -> int:
        """Of heads that share their keys and values."""
        return self.get("attention.head_count_kv", self.heads)

    @property
    def key(self) -> int:
        return self.get("attention.key_length", self.hidden // max(self.heads, 1))

    @property
    def value(self) -> int:
        return self.get("attention.value_length", self.hidden // max(self.heads, 1))

    @property
    def rotated(self) -> int:
        return self.get("rope.dimension_count", self.key)

    @property
    def width(self) -> int:
        return self["feed_forward_length"]

    @property
    def experts(self) -> int:
        return self["expert_count"]

    @property
    def most_used(self) -> int:
        return max(self.items("expert_used_count"), default=0)

    @property
    def expert_width(self) -> int:
        return self["expert_feed_forward_length"] or self.width // max(self["expert_used_count"], 1)

    @property
    def streams(self) -> int:
        return self["hyper_connection.count"]

    @property
    def is_latent(self) -> bool:
        """Whether the cache holds latent vectors. Older files expand them into heads first."""
        return bool(self["attention.key_length_mla"] and self["attention.value_length_mla"])

    @property
    def is_lite(self) -> bool:
        """llama.cpp tells by their depth which deepseek2 models have no low-rank query."""
        vocabulary = self["vocab_size"] or self.vocabulary
        return self.trunk in (26, 27) or (self.trunk, vocabulary) == (48, 128256)

    @property
    def is_recurrent(self) -> bool:
        block = self.block or 0
        if marks := self.items("attention.recurrent_layers"):
            return bool(marks[block])
        return block < self.trunk and (block + 1) % self.get("full_attention_interval", 4) != 0

    @property
    def is_routed(self) -> bool:
        return (self.block or 0) >= self["leading_dense_block_count"]


# How keys must relate to each other. Past these llama.cpp refuses a model, or aborts on it.
#
# Each table maps the words of a limit to its test. A test may rely on those before it.


Limits = Mapping[str, Callable[[Hyperparameters], object]]
_SQRT_SOFTPLUS = 4  # of the values of expert_gating_func, which start at 1
_RATIOS = "attention.compress_ratios"
_SOURCES = ("attention.kv_source_layers", "attention.indexer.source_layers")
_CANDIDATES = "attention.indexer.candidate_source_layer"


def positive(keys: str) -> Limits:
    def limit(key: str) -> Callable[[Hyperparameters], object]:
        return lambda s: s.get(key, 1) > 0

    return {f"{key} must be above 0": limit(key) for key in keys.split()}


def _groups_fit(s: Hyperparameters) -> bool:
    groups, used = s["expert_group_count"], s["expert_group_used_count"]
    if groups >= max(s.experts, 1):
        return False
    return groups <= 1 or (s.experts % groups == 0 and 0 < used < groups)


def _has_dummy_expert(s: Hyperparameters) -> bool:
    return s.model.architecture in ("hunyuan-dense", "hunyuan_vl") and s.experts <= 1


COMMON: Limits = {
    f"block_count must be from 1 to {MAX_BLOCKS}": lambda s: 0 < s.blocks <= MAX_BLOCKS,
    "nextn_predict_layers must not exceed block_count": lambda s: (
        s["nextn_predict_layers"] <= s.blocks
    ),
    f"expert_count must not exceed {MAX_EXPERTS:,}": lambda s: s.experts <= MAX_EXPERTS,
    "expert_used_count must be from 1 to expert_count, or else both must be 0": lambda s: (
        min(s.experts, 1) <= s.most_used <= s.experts or _has_dummy_expert(s)
    ),
    "expert_group_count must divide expert_count, lie below it, and exceed "
    "expert_group_used_count": _groups_fit,
}
ATTENTION: Limits = {
    **positive("context_length embedding_length"),
    "attention.head_count must be a multiple of attention.head_count_kv, above 0": lambda s: (
        s.heads and s.groups and s.heads % s.groups == 0
    ),
    "rope.dimension_count must be even, and at most attention.key_length": lambda s: (
        s.rotated % 2 == 0 and s.rotated <= s.key
    ),
}
EQUAL_HEADS: Limits = {
    **ATTENTION,
    "attention.key_length and attention.value_length must be equal": lambda s: s.key == s.value,
}
ALL_ROTATED: Limits = {
    **EQUAL_HEADS,
    "rope.dimension_count must equal attention.key_length": lambda s: s.rotated == s.key,
}
FULL_WIDTH: Limits = {
    "attention.head_count times attention.key_length must equal embedding_length": lambda s: (
        s.heads * s.key == s.hidden
    ),
}
EXPERTS: Limits = {"expert_count must be above 0": lambda s: s.experts}
GATING: Limits = {
    f"expert_gating_func must not exceed {_SQRT_SOFTPLUS}": lambda s: (
        s["expert_gating_func"] <= _SQRT_SOFTPLUS
    ),
}
SECTIONS: Limits = {
    "rope.dimension_sections must have a section above 0 among its first three": lambda s: any(
        section > 0 for section in s.items("rope.dimension_sections")[:3]
    ),
}
DELTA_NET: Limits = {
    **EQUAL_HEADS,
    **positive("ssm.conv_kernel ssm.state_size ssm.time_step_rank ssm.group_count"),
    "full_attention_interval must be above 0": lambda s: (
        s.items("attention.recurrent_layers") or s.get("full_attention_interval", 1)
    ),
    "ssm.inner_size must be ssm.state_size times ssm.time_step_rank": lambda s: (
        s["ssm.inner_size"] == s["ssm.state_size"] * s["ssm.time_step_rank"]
    ),
    "ssm.group_count must divide ssm.time_step_rank": lambda s: (
        s["ssm.time_step_rank"] % s["ssm.group_count"] == 0
    ),
}
LATENT: Limits = {
    **ATTENTION,
    "a head's key must be longer than rope.dimension_count": lambda s: (
        (s["attention.key_length_mla"] if s.is_latent else s.key) > s.rotated
    ),
    "with attention.key_length_mla, attention.head_count_kv must be 1, attention.value_length "
    "attention.kv_lora_rank, and attention.key_length that plus rope.dimension_count": lambda s: (
        not s.is_latent
        or (s.groups, s.value, s.key) == (1, s["attention.kv_lora_rank"], s.value + s.rotated)
    ),
}
_INDEXER = positive(
    "attention.indexer.head_count attention.indexer.key_length attention.indexer.top_k"
)


def _ratios(s: Hyperparameters) -> set[int]:
    return set(s.items(_RATIOS)) - {0}


SPARSE: Limits = {
    **_INDEXER,
    **positive("hyper_connection.low_rank ple.conv_kernel"),
    "hyper_connection.count must be above 1": lambda s: s.streams > 1,
    f"{_RATIOS} must have an item for each block": lambda s: len(s.items(_RATIOS)) in (0, s.blocks),
    f"{_RATIOS} must hold only 0 and one ratio above 1 that divides attention.indexer.top_k": (
        lambda s: (
            len(_ratios(s)) <= 1
            and all(r > 1 and s["attention.indexer.top_k"] % r == 0 for r in _ratios(s))
        )
    ),
    "ple.layers must name a block that has a recurrent state": lambda s: all(
        0 <= block < s.blocks and s.at(block).is_recurrent for block in s.items("ple.layers")
    ),
}


def _sources_fit(s: Hyperparameters) -> bool:
    """A compressed block reads the cache and the index of the last sources up to it."""
    ratios = s.items(_RATIOS)[: s.trunk]
    caches, indexes = (s.items(key) for key in _SOURCES)
    if not all(0 <= block < s.trunk and ratios[block] for block in caches + indexes):
        return False
    for block, ratio in enumerate(ratios):
        cache, index = (
            max((b for b in each if b <= block), default=-1) for each in (caches, indexes)
        )
        if ratio and not (0 <= cache <= index and ratios[cache] == ratios[index] == ratio):
            return False
    return True


def _candidates_fit(s: Hyperparameters) -> bool:
    first, indexes = s.get(_CANDIDATES, -1), s.items(_SOURCES[1])
    ratios = {s.items(_RATIOS)[block] for block in indexes if block >= first}
    return first < 0 or (first in indexes and len(ratios) == 1)


COMPRESSED: Limits = {
    **ATTENTION,
    **_INDEXER,
    **positive("attention.output_group_count hyper_connection.count"),
    f"expert_gating_func must be {_SQRT_SOFTPLUS}": lambda s: (
        s["expert_gating_func"] == _SQRT_SOFTPLUS
    ),
    f"{_RATIOS} must have a ratio of 0, 1 or 2 for each block": lambda s: (
        len(s.items(_RATIOS)) >= s.blocks and set(s.items(_RATIOS)[: s.trunk]) <= {0, 1, 2}
    ),
    f"each compressed block needs a source of its own ratio in {' and '.join(_SOURCES)}": (
        _sources_fit
    ),
    f"{_CANDIDATES} must be a source of the index, with the ratio of all later ones": (
        _candidates_fit
    ),
    "ple.layers must name blocks in rising order": lambda s: (
        s.items("ple.layers") == [b for b in range(s.trunk) if s.at(b).among("ple.layers")]
    ),
}
