"""Compute the memory of llama.cpp's context, from a model's metadata and its architecture.

The context is a KV cache in F16 and recurrent states in F32. Helpers count elements, not bytes.
"""

import functools
from dataclasses import dataclass

from ggufkit.container.metadata import Kind
from ggufkit.container.model import Structure, block_counts
from ggufkit.llamacpp.architectures import Recurrence, architecture_of
from ggufkit.units import round_up

_F16_BYTES, _F32_BYTES = 2, 4
_PADDING = 256  # llama.cpp rounds a cache up to a multiple of this many tokens.
_UBATCH = 512  # A sliding-window cache also holds the tokens of one micro-batch.
_OVERLAPPING_RATIO = 4  # At this ratio, DeepSeek-V4's compressed groups overlap and are indexed.


@dataclass(frozen=True)
class _BlockMemory:
    """The element counts from which one block's share of the context is computed."""

    kv: int = 0  # keys and values, per token that the block can attend to
    window: int = 0  # the sliding window in tokens, or 0 for full attention
    index: int = 0  # the sparse-attention indexer's cache, per token
    compressed: int = 0  # the compressed KV cache, per group of `ratio` tokens
    ratio: int = 1
    state: int = 0  # the recurrent state, per sequence
    copies: int = 1  # A looped model has a separate copy of everything for each pass.

    def nbytes(self, tokens: int, sequences: int) -> int:
        visible = tokens
        if self.window:
            visible = min(round_up(sequences * self.window + _UBATCH, _PADDING), tokens)
        groups = round_up(-(-tokens // self.ratio), _PADDING)
        cache = visible * self.kv + tokens * self.index + groups * self.compressed
        return max(self.copies * (_F16_BYTES * cache + _F32_BYTES * sequences * self.state), 0)


def context_bytes(model: Structure, tokens: int, sequences: int = 1) -> list[int]:
    """Return the bytes that each block uses in a context of `tokens` tokens.

    The sequences share the KV cache, but each has its own sliding windows and recurrent states.
    With a compressed KV cache (DeepSeek-V4), each sequence has a full-length cache of its own.
    """
    tokens = round_up(tokens, _PADDING)
    if architecture_of(model).compressed_kv:
        return [sequences * block.nbytes(tokens, 1) for block in _memory_by_block(model)]
    return [block.nbytes(tokens, sequences) for block in _memory_by_block(model)]


def checkpoint_bytes(model: Structure) -> int:
    """Return the bytes of a llama-server checkpoint: one sequence's states and sliding windows."""
    return sum(
        max(block.copies * (_F16_BYTES * block.window * block.kv + _F32_BYTES * block.state), 0)
        for block in _memory_by_block(model)
    )


def attention_operations(model: Structure, tokens: int) -> float:
    """Estimate the arithmetic of a token that attends to `tokens` others.

    Each cached element costs a multiplication and an addition for each head that shares it.
    """
    blocks = [block for block in _memory_by_block(model) if block.kv]
    if not blocks:
        return 0.0
    sizer = _BlockSizer(model)
    elements = sum(min(b.window or tokens, tokens) * b.kv * b.copies for b in blocks)
    return max(2 * elements * sizer.heads / max(*sizer.kv_heads, 1), 0)


def _memory_by_block(model: Structure) -> list[_BlockMemory]:
    arch, (blocks, layers) = architecture_of(model), block_counts(model)
    if not blocks or not arch.has_context(model.parameters):
        return [_BlockMemory()] * blocks
    # Multi-token prediction blocks are cached only when drafting, unless the file has no others.
    running = blocks if arch.caches_mtp or not layers else layers
    sizer = _BlockSizer(model)
    return [sizer.memory(block) if block < running else _BlockMemory() for block in range(blocks)]


class _BlockSizer:
    """Computes each block's `_BlockMemory` from a model's metadata."""

    def __init__(self, model: Structure) -> None:
        keys = self.keys = model.parameters
        self.arch = architecture_of(model)
        self.blocks, self.layers = block_counts(model)
        heads = keys.per_layer("attention.head_count", self.blocks, 0)
        self.heads = next(filter(None, heads), 0)
        self.kv_heads = self._per_block("attention.head_count_kv") or heads
        self.hidden = keys.integer("embedding_length", 0)
        head_dim = self.hidden // self.heads if self.heads else 0
        self.key_dim = keys.integer("attention.key_length", head_dim)
        self.value_dim = keys.integer("attention.value_length", head_dim)

    def memory(self, block: int) -> _BlockMemory:
        attends, is_recurrent = self._has_attention_and_state(block)
        window = self._window(block)
        kv_heads = self.kv_heads[block] if attends and self._owns_cache(block) else 0
        if self.arch.router_cache and block == 0:
            kv_heads += 1
        compressed, ratio, state = self._compressed_cache(block)
        if is_recurrent:
            state += self._recurrent_state + self._ngram_history(block)
        index = self._indexer_elements(block) if attends else 0
        kv = kv_heads * self._kv_per_head(window)
        return _BlockMemory(kv, window, index, compressed, ratio, state, self._passes(block))

    def _per_block(self, key: str) -> list[int]:
        """Return a metadata key's value for each block, or [] if the key is absent."""
        return self.keys.per_layer(key, self.blocks) if key in self.keys else []

    def _has_attention_and_state(self, block: int) -> tuple[bool, bool]:
        keys, arch = self.keys, self.arch
        match arch.recurrence:
            case Recurrence.WITH_ATTENTION:
                return True, True
            case Recurrence.ALL_BLOCKS:
                has_state = True
            case Recurrence.BY_INTERVAL:
                interval = max(keys.integer("full_attention_interval", arch.attention_interval), 1)
                per_block = self._per_block("attention.recurrent_layers")
                has_state = bool(per_block[block] if per_block else (block + 1) % interval)
            case Recurrence.NO_KV_HEADS:
                has_state = not self.kv_heads[block]
            case Recurrence.NO_KV_HEADS_OR_FFN:
                if keys.per_layer("feed_forward_length", self.blocks, 0)[block]:
                    return False, False
                has_state = not self.kv_heads[block]
        return not has_state, has_state

    def _window(self, block: int) -> int:
        """Return the length of a block's sliding window, or 0 if it attends to all tokens."""
        keys, sliding = self.keys, self.arch.sliding
        if not sliding or sliding.only_at_layers not in (0, self.layers):
            return 0
        window = max(keys.integer("attention.sliding_window", sliding.default), 0)
        if window and sliding.fixed:
            window = sliding.fixed
        if not sliding.period:
            return window
        key = "attention.sliding_window_pattern"
        if key in keys and keys.metadata[keys.prefix + key].kind is Kind.ARRAY:
            return window if self._per_block(key)[block] else 0
        period = keys.integer(key, sliding.period)
        is_full = period and block % period == (0 if sliding.full_first else period - 1)
        return 0 if is_full else window

    def _owns_cache(self, block: int) -> bool:
        """Tell whether a block has a KV cache of its own, and does not read an earlier block's."""
        arch = self.arch
        if arch.indexer and arch.mla and (sources := self._per_block("attention.kv_source_map")):
            return sources[block] == block
        shared = self.keys.integer("attention.shared_kv_layers", 0) if arch.sliding else 0
        return block < (arch.cached_blocks or self.blocks - shared)

    def _kv_per_head(self, window: int) -> int:
        key, value = self.key_dim, self.value_dim
        if window:
            key = self.keys.integer("attention.key_length_swa", key)
            value = self.keys.integer("attention.value_length_swa", value)
        is_mla = self.arch.mla and self.keys.integer("attention.key_length_mla", 0)
        return key if is_mla or self.arch.compressed_kv else key + value

    def _indexer_elements(self, block: int) -> int:
        """Return the elements that a block's sparse-attention indexer caches per token."""
        indexer = self.arch.indexer
        if not indexer or not (key_dim := self.keys.integer("attention.indexer.key_length", 0)):
            return 0
        per_block = self._per_block("attention.indexer.types") if indexer.header_may_list else []
        if not (per_block[block] if per_block else indexer.in_block(self.keys, block)):
            return 0
        return indexer.vectors * key_dim + (self.value_dim if indexer.with_value else 0)

    def _compressed_cache(self, block: int) -> tuple[int, int, int]:
        """Size a block's compressed KV cache, which stores one vector per group of tokens.

        Return the vector's elements, the tokens per group, and the elements of the state that
        buffers an incomplete group's vectors and scores.
        """
        if not self.arch.compressed_kv:
            return 0, 1, 0
        ratio = self.keys.per_layer("attention.compress_ratios", self.blocks, 0)[block]
        # In DeepSeek-V4.1, only these blocks have a compressed cache, and the others read theirs.
        sources = self.keys.integers("attention.kv_source_layers", [])
        if ratio <= 0 or (sources and block not in sources):
            return 0, 1, 0
        with_index = self.key_dim + self.keys.integer("attention.indexer.key_length", 0)
        if ratio == _OVERLAPPING_RATIO:  # The state has twice the tokens, each twice as wide.
            return with_index, ratio, 2 * (2 * ratio) * (2 * with_index)
        return with_index if sources else self.key_dim, ratio, 2 * ratio * self.key_dim

    @functools.cached_property
    def _recurrent_state(self) -> int:
        """The elements in one block's recurrent state, or 0 if the metadata defines no state.

        A state is a short history of the block's inputs, and usually also a matrix for each head.
        """
        keys, kv_heads = self.keys, max(self.kv_heads)
        match self.arch.state:
            case "inkling":  # It convolves keys, values, and the outputs of attention and the FFN.
                channels = 2 * (kv_heads * self.key_dim + self.hidden)
                return (keys.integer("shortconv.l_cache", 1) - 1) * channels
            case "lightning":
                return self.heads * self.key_dim**2
            case "zaya":  # It convolves queries and keys twice, and delays half of the values.
                channels = (self.heads + kv_heads) * self.key_dim
                return 2 * self._conv_history() * channels + kv_heads * self.value_dim // 2
        if head := keys.integer("wkv.head_size", 0):  # RWKV
            return self.hidden * (keys.integer("token_shift_count", 2) + head)
        if taps := keys.integer("shortconv.l_cache", 0):  # LFM2
            return (taps - 1) * self.hidden
        if head := keys.integer("kda.head_dim", 0):  # KDA convolves queries, keys and values.
            return self.heads * head * (3 * self._conv_history(default_kernel=4) + head)
        # Mamba and delta nets have the same keys.
        inner, state = keys.integer("ssm.inner_size", 0), keys.integer("ssm.state_size", 0)
        channels = inner + 2 * keys.integer("ssm.group_count", 0) * state
        return self._conv_history() * channels + inner * state

    def _conv_history(self, default_kernel: int = 1) -> int:
        """Return how many earlier tokens a recurrent block's convolution needs."""
        return (self.keys.integer("ssm.conv_kernel", 0) or default_kernel) - 1

    def _ngram_history(self, block: int) -> int:
        """Return the elements of extra state in a block that reads the n-gram table.

        It is the input of a convolution over all residual streams, dilated by the n-gram size.
        """
        keys = self.keys
        tokens = max(keys.integer("ple.conv_kernel", 0) - 1, 0) * keys.integer("ple.ngram_size", 0)
        size = tokens * keys.integer("hyper_connection.count", 0) * self.hidden
        return size if size and block in keys.integers("ple.layers", []) else 0

    def _passes(self, block: int) -> int:
        """Return how often a token passes through a block, which is once unless the model loops."""
        in_loop = self.keys.integer("loop.start", 0) <= block < self.keys.integer("loop.end", 0)
        return max(self.keys.integer("loop.count" if in_loop else "num_loops", 1), 1)
