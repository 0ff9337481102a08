"""The memory that llama.cpp's context takes: a KV cache in F16, and recurrent states in F32.

All of it follows from a model's header and from its architecture's row.
"""

import functools
from dataclasses import dataclass

from ggufkit.container.metadata import Kind
from ggufkit.container.model import Structure, block_counts
from ggufkit.llamacpp.architectures import Recurrence, architecture_of
from ggufkit.units import round_up

_F16, _F32 = 2, 4  # bytes
_PADDING = 256  # llama.cpp rounds a cache up to a multiple of this many tokens.
_BATCH = 512  # A sliding window has room for this many more tokens, which are computed at once.
_OVERLAPPING = 4  # DeepSeek-V4's pools of this many tokens overlap, and have an indexer.


@dataclass(frozen=True)
class _BlockMemory:
    """What one block holds of a conversation, counted in numbers and not in bytes."""

    kv: int = 0  # for each token that the block can attend to
    window: int = 0  # how many tokens those are, or 0 for all
    index: int = 0  # for each token
    pool: int = 0  # for each `ratio` tokens
    ratio: int = 1
    state: int = 0  # for each sequence
    copies: int = 1  # of all the above: one for each time that a token passes through the block

    def size(self, tokens: int, sequences: int) -> int:
        visible = tokens
        if self.window:
            visible = min(round_up(sequences * self.window + _BATCH, _PADDING), tokens)
        pools = round_up(-(-tokens // self.ratio), _PADDING)
        cache = visible * self.kv + tokens * self.index + pools * self.pool
        return max(self.copies * (_F16 * cache + _F32 * sequences * self.state), 0)


def context_bytes(model: Structure, tokens: int, sequences: int = 1) -> list[int]:
    """Return the bytes that each block takes in a context of that many tokens.

    The sequences share the tokens, but each has its own sliding windows and recurrent states. In
    an architecture that pools tokens, each sequence has room of its own for all of them.
    """
    tokens = round_up(tokens, _PADDING)
    if architecture_of(model).pooled:
        return [sequences * block.size(tokens, 1) for block in _memory_by_block(model)]
    return [block.size(tokens, sequences) for block in _memory_by_block(model)]


def checkpoint_bytes(model: Structure) -> int:
    """Return the size of one of llama-server's checkpoints: a sequence's states and windows."""
    return sum(
        max(block.copies * (_F16 * block.window * block.kv + _F32 * block.state), 0)
        for block in _memory_by_block(model)
    )


def _memory_by_block(model: Structure) -> list[_BlockMemory]:
    row, (blocks, layers) = architecture_of(model), block_counts(model)
    if not blocks or not row.has_context(model.parameters):
        return [_BlockMemory()] * blocks
    # MTP blocks get a context of their own, and only for drafting, unless there are no others.
    running = blocks if row.caches_mtp or not layers else layers
    sizer = _Sizer(model)
    return [sizer.memory(block) if block < running else _BlockMemory() for block in range(blocks)]


class _Sizer:
    """Works out from a model's keys what each of its blocks holds of a conversation."""

    def __init__(self, model: Structure) -> None:
        keys = self.keys = model.parameters
        self.row = architecture_of(model)
        self.blocks, self.layers = block_counts(model)
        heads = keys.per_layer("attention.head_count", self.blocks, 0)
        self.heads = next(filter(None, heads), 0)
        self.kv_heads = self._listed("attention.head_count_kv") or heads
        self.hidden = keys.integer("embedding_length", 0)
        head_dim = self.hidden // self.heads if self.heads else 0
        self.key_dim = keys.integer("attention.key_length", head_dim)
        self.value_dim = keys.integer("attention.value_length", head_dim)

    def memory(self, block: int) -> _BlockMemory:
        attends, is_recurrent = self._attends_and_recurs(block)
        window = self._window(block)
        kv_heads = self.kv_heads[block] if attends and self._owns_cache(block) else 0
        if self.row.router_cache and block == 0:
            kv_heads += 1
        pool, ratio, state = self._pools(block)
        if is_recurrent:
            state += self._recurrent_state + self._ngram_history(block)
        index = self._index(block) if attends else 0
        kv = kv_heads * self._kv_per_head(window)
        return _BlockMemory(kv, window, index, pool, ratio, state, self._passes(block))

    def _listed(self, key: str) -> list[int]:
        """Return a key's value for each block, or [] if the header lacks the key."""
        return self.keys.per_layer(key, self.blocks) if key in self.keys else []

    def _attends_and_recurs(self, block: int) -> tuple[bool, bool]:
        """Tell whether a block has attention, and whether it has a recurrent state."""
        match self.row.recurrence:
            case Recurrence.BESIDE:
                return True, True
            case Recurrence.UNMIXED if self.keys.per_layer("feed_forward_length", block + 1, 0)[-1]:
                return False, False
            case Recurrence.UNMIXED | Recurrence.HEADLESS:
                recurs = not self.kv_heads[block]
            case Recurrence.SPACED:
                interval = max(self.keys.integer("full_attention_interval", self.row.interval), 1)
                marks = self._listed("attention.recurrent_layers")
                recurs = bool(marks[block] if marks else (block + 1) % interval)
            case Recurrence.PURE:
                recurs = True
        return not recurs, recurs

    def _window(self, block: int) -> int:
        """Return the tokens in a block's sliding window, or 0 if it attends to all tokens."""
        keys, sliding = self.keys, self.row.sliding
        if not sliding or sliding.only_with not in (0, self.layers):
            return 0
        named = max(keys.integer("attention.sliding_window", sliding.default), 0)
        window = named and (sliding.fixed or named)
        if not sliding.period:
            return window
        key = "attention.sliding_window_pattern"
        if key in keys and keys.metadata[keys.prefix + key].kind is Kind.ARRAY:
            return window if self._listed(key)[block] else 0
        period = keys.integer(key, sliding.period)
        is_full = period and block % period == (0 if sliding.full_first else period - 1)
        return 0 if is_full else window

    def _owns_cache(self, block: int) -> bool:
        """Tell whether a block has a KV cache of its own, and does not read an earlier block's."""
        row = self.row
        if row.indexer and row.latent and (sources := self._listed("attention.kv_source_map")):
            return sources[block] == block
        shared = self.keys.integer("attention.shared_kv_layers", 0) if row.sliding else 0
        return block < (row.cache_owners or self.blocks - shared)

    def _kv_per_head(self, window: int) -> int:
        key, value = self.key_dim, self.value_dim
        if window:
            key = self.keys.integer("attention.key_length_swa", key)
            value = self.keys.integer("attention.value_length_swa", value)
        is_mla = self.row.latent and self.keys.integer("attention.key_length_mla", 0)
        return key if is_mla or self.row.pooled else key + value

    def _index(self, block: int) -> int:
        """Return the numbers that a block's indexer caches for each token."""
        indexer = self.row.indexer
        if not indexer or not (key_dim := self.keys.integer("attention.indexer.key_length", 0)):
            return 0
        marks = self._listed("attention.indexer.types") if indexer.listed else []
        if not (marks[block] if marks else indexer.in_block(self.keys, block)):
            return 0
        return indexer.vectors * key_dim + (self.value_dim if indexer.with_value else 0)

    def _pools(self, block: int) -> tuple[int, int, int]:
        """Return a pool's width, its tokens, and the size of the state that holds the tokens not
        yet pooled, each with its score."""
        if not self.row.pooled:
            return 0, 1, 0
        ratio = self.keys.per_layer("attention.compress_ratios", self.blocks, 0)[block]
        # DeepSeek-V4.1 names the few blocks that make pools for the others.
        sources = self.keys.integers("attention.kv_source_layers", [])
        if ratio <= 0 or (sources and block not in sources):
            return 0, 1, 0
        with_index = self.key_dim + self.keys.integer("attention.indexer.key_length", 0)
        if ratio == _OVERLAPPING:  # The state has twice the tokens, each twice as wide.
            return with_index, ratio, 2 * (2 * ratio) * (2 * with_index)
        return with_index if sources else self.key_dim, ratio, 2 * ratio * self.key_dim

    @functools.cached_property
    def _recurrent_state(self) -> int:
        """The numbers that a recurrent block carries from one token to the next.

        Each kind of block keeps a short history of its inputs, and most keep a matrix for each
        head as well. The result is 0 if the keys describe no state.
        """
        keys, kv_heads = self.keys, max(self.kv_heads)
        match self.row.state:
            case "inkling":  # It convolves keys, values, and the outputs of attention and the FFN.
                channels = 2 * (kv_heads * self.key_dim + self.hidden)
                return (keys.integer("shortconv.l_cache", 1) - 1) * channels
            case "lightning":
                return self.heads * self.key_dim**2
            case "zaya":  # It convolves queries and keys twice, and delays half of the values.
                channels = (self.heads + kv_heads) * self.key_dim
                return 2 * self._history() * channels + kv_heads * self.value_dim // 2
        if head := keys.integer("wkv.head_size", 0):  # RWKV
            return self.hidden * (keys.integer("token_shift_count", 2) + head)
        if taps := keys.integer("shortconv.l_cache", 0):  # LFM2
            return (taps - 1) * self.hidden
        if head := keys.integer("kda.head_dim", 0):  # KDA convolves queries, keys and values.
            return self.heads * head * (3 * self._history(usual_kernel=4) + head)
        # Mamba and delta nets have the same keys.
        inner, state = keys.integer("ssm.inner_size", 0), keys.integer("ssm.state_size", 0)
        channels = inner + 2 * keys.integer("ssm.group_count", 0) * state
        return self._history() * channels + inner * state

    def _history(self, usual_kernel: int = 1) -> int:
        """Return how many earlier tokens a recurrent block's convolution needs."""
        return (self.keys.integer("ssm.conv_kernel", 0) or usual_kernel) - 1

    def _ngram_history(self, block: int) -> int:
        """Return the numbers that a block keeps if it reads the n-gram table: the input of a
        convolution over all residual streams, whose taps are one n-gram apart."""
        keys = self.keys
        tokens = max(keys.integer("ple.conv_kernel", 0) - 1, 0) * keys.integer("ple.ngram_size", 0)
        size = tokens * keys.integer("hyper_connection.count", 0) * self.hidden
        return size if size and block in keys.integers("ple.layers", []) else 0

    def _passes(self, block: int) -> int:
        """Return how often a token passes through a block, which is once unless the model loops."""
        in_loop = self.keys.integer("loop.start", 0) <= block < self.keys.integer("loop.end", 0)
        return max(self.keys.integer("loop.count" if in_loop else "num_loops", 1), 1)
