"""The memory that llama.cpp's context takes: an F16 cache of keys and values, and F32 states.

Sliding windows and compressed attention take less, so for them this is an upper bound.
"""

from ggufkit.container.model import Outline
from ggufkit.experts.shape import block_counts
from ggufkit.units import round_up

_PADDING = 256  # tokens
_F16, _F32 = 2, 4


def context_bytes(model: Outline, tokens: int, sequences: int = 1) -> list[int]:
    """For each block. Sequences share the tokens, and each has its own states."""
    keys, (blocks, layers) = model.parameters, block_counts(model)
    heads = keys.per_layer("attention.head_count", blocks, 0)
    kv_heads = heads
    if "attention.head_count_kv" in keys:
        kv_heads = keys.per_layer("attention.head_count_kv", blocks)
    indexer = 2 * keys.integer("attention.indexer.key_length", 0)  # raw and pooled
    ssm = keys.under("ssm")
    inner, state = ssm.integer("inner_size", 0), ssm.integer("state_size", 0)
    channels = inner + 2 * ssm.integer("group_count", 0) * state
    recurrent = _F32 * (inner * state + max(ssm.integer("conv_kernel", 0) - 1, 0) * channels)

    def of_block(block: int) -> int:
        if f"blk.{block}.ssm_conv1d.weight" in model.tensors:
            return recurrent * sequences
        usual = keys.integer("embedding_length", 0) // max(heads[block], 1)
        width = sum(keys.integer(f"attention.{part}_length", usual) for part in ("key", "value"))
        return _F16 * round_up(tokens, _PADDING) * (kv_heads[block] * width + indexer)

    return [max(of_block(block), 0) if block < layers else 0 for block in range(blocks)]


def checkpoint_bytes(model: Outline) -> int:
    """What llama-server saves of a sequence to go back to: its states and its sliding windows."""
    window = model.parameters.per_layer("attention.sliding_window", 1, 0)[0]
    return sum(context_bytes(model, window))
