"""A sparse file with the shapes of Qwen3.8-Flash-Next at 4 bits, to plan for. It holds no weights.

    python -m scripts.qwen_shapes qwen.gguf

The table, experts, hidden size, layers and vocabulary are the real model's. Attention and
hyper-connections are sized as in transformers' default configuration for the architecture.
"""

import os
import sys
from pathlib import Path

from ggufkit.container.header import encode_header
from ggufkit.container.roles import TABLE
from ggufkit.container.types import TYPES
from ggufkit.container.values import Kind, Value, u32
from ggufkit.ngram.format import Slab
from ggufkit.synth.model import plan_synth

LAYERS, HIDDEN, EXPERTS, WIDTH, VOCABULARY, STREAMS, RANK = 48, 2560, 512, 640, 248_320, 4, 320
KEYS = {
    "block_count": LAYERS, "expert_count": EXPERTS, "expert_used_count": 10,
    "attention.head_count": 16, "attention.head_count_kv": 2, "attention.key_length": 256,
    "attention.value_length": 256, "attention.indexer.key_length": 128, "ssm.state_size": 128,
    "ssm.group_count": 16, "ssm.inner_size": 4096,
}  # fmt: skip
EVERY_LAYER = {
    "ffn_gate_inp": ("F32", HIDDEN, EXPERTS),
    **{f"ffn_{part}_exps": ("Q4_K", HIDDEN, WIDTH, EXPERTS) for part in ("gate", "up")},
    "ffn_down_exps": ("Q5_1", WIDTH, HIDDEN, EXPERTS),
    **{f"ffn_{part}_shexp": ("Q8_0", HIDDEN, WIDTH) for part in ("gate", "up")},
    "ffn_down_shexp": ("Q8_0", WIDTH, HIDDEN),
    **{f"hc_{site}_down": ("Q8_0", STREAMS * HIDDEN, RANK) for site in ("attn", "ffn")},
    **{f"hc_{site}_up": ("Q8_0", RANK, STREAMS * HIDDEN) for site in ("attn", "ffn")},
}
DELTA_NET = {
    "attn_qkv": ("Q8_0", HIDDEN, 8192),
    "attn_gate": ("Q8_0", HIDDEN, 4096),
    "ssm_conv1d": ("F32", 4, 8192),
    "ssm_out": ("Q8_0", 4096, HIDDEN),
}
ATTENTION = {
    "attn_q": ("Q8_0", HIDDEN, 8192),
    **{f"attn_{part}": ("Q8_0", HIDDEN, 512) for part in "kv"},
    "attn_output": ("Q8_0", 4096, HIDDEN),
}


def write(path):
    donor = plan_synth(path, rows_per_head=None).tasks[0]
    metadata = donor.metadata | {f"qwen4exp.{key}": u32(n) for key, n in KEYS.items()}
    ratios = (4 * (layer % 4 == 3) for layer in range(LAYERS))
    metadata["qwen4exp.attention.compress_ratios"] = Value.array(Kind.U32, ratios)
    metadata["tokenizer.ggml.tokens"] = Value.array(Kind.STRING, map(str, range(VOCABULARY)))
    shapes = dict.fromkeys(("token_embd", "output"), ("Q8_0", HIDDEN, VOCABULARY))
    for layer in range(LAYERS):
        own = EVERY_LAYER | (ATTENTION if layer % 4 == 3 else DELTA_NET)
        shapes |= {f"blk.{layer}.{name}": shape for name, shape in own.items()}
    tensors = [Slab(f"{n}.weight", tuple(shape), TYPES[t]) for n, (t, *shape) in shapes.items()]
    tensors += [tensor for tensor in donor.tensors if tensor.name == TABLE]
    return write_hollow(path, metadata, tensors)


def write_hollow(path, metadata, tensors):
    """A header, and a hole where the tensors would be."""
    with open(path, "xb") as file:
        size = file.write(encode_header(metadata, tensors))
    os.truncate(path, size + -size % 32 + sum(t.nbytes + -t.nbytes % 32 for t in tensors))
    return Path(path)


if __name__ == "__main__":
    write(sys.argv[1])
