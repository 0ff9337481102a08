"""A model's sizes as llama.cpp takes them from keys of the right form, defaults included."""

from dataclasses import dataclass, replace
from typing import Self

from ggufkit.container.model import Outline
from ggufkit.container.values import Kind

MAX_BLOCKS, MAX_EXPERTS = 512, 1024
NO_VOCABULARY = ("none", "no_vocab")


def full_name(name: str) -> str:
    """The tables leave out `.weight`."""
    ending = name.rpartition(".")[2]
    return name if ending in ("bias", "ssm_a", "scale") else f"{name}.weight"


@dataclass(frozen=True)
class Sizes:
    """`sizes[key]` is an integer key, or 0. Of one that has an item for each block it is the
    first, by which llama.cpp shapes the tensors of all blocks."""

    model: Outline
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
