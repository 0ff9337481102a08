"""A runnable model of random weights, with the experts of Qwen3.8-Flash-Next in 12 layers.

It has Granite's tokenizer, so that real text gives it the repeats that real traffic has. The first
shard holds only keys, and `repack` links the second.
"""

import math

import numpy as np

from benchmarks.common import WORK
from ggufkit.container.header import TensorSpec, encode_header
from ggufkit.container.metadata import Kind, Value, text, u32
from ggufkit.container.model import open_model, shard_paths, split_keys
from ggufkit.container.types import TYPES
from oracles import models
from scripts.qwen_shapes import TRUNKS

QWEN = TRUNKS["qwen3.8-flash-next"]
HIDDEN, EXPERTS, WIDTH, EVERY_LAYER = QWEN.hidden, QWEN.experts, QWEN.width, QWEN.every_layer
LAYERS, HEAD = 12, 256
KEYS = {
    "block_count": LAYERS, "context_length": 32768, "embedding_length": HIDDEN,
    "feed_forward_length": WIDTH, "expert_feed_forward_length": WIDTH, "expert_count": EXPERTS,
    "expert_used_count": 10, "attention.head_count": 16, "attention.head_count_kv": 2,
    "attention.key_length": HEAD, "attention.value_length": HEAD,
}  # fmt: skip
LAYER = {
    **{f"{part}_norm": ("F32", HIDDEN) for part in ("attn", "ffn")},
    **{f"attn_{part}_norm": ("F32", HEAD) for part in "qk"},
    "attn_q": ("Q8_0", HIDDEN, 16 * HEAD),
    **{f"attn_{part}": ("Q8_0", HIDDEN, 2 * HEAD) for part in "kv"},
    "attn_output": ("Q8_0", 16 * HEAD, HIDDEN),
    **{name: shape for name, shape in EVERY_LAYER.items() if name.endswith(("_exps", "_inp"))},
}
# For random codes: their RMS about the middle, and the block's second f16 in units of its first.
_CODES = {"Q8_0": (74.0, None), "Q4_K": (4.6, 7.5), "Q5_1": (9.2, -15.5)}
_UNIT_SCALES = [1] * 8 + [0x11] * 4  # Q4_K's packed scales and minimums, all 1


def random_data(tensor, random):
    rms = 1.0 if tensor.name == "token_embd.weight" else tensor.shape[0] ** -0.5
    if len(tensor.shape) == 1:
        return np.ones(tensor.shape, np.float32)
    if tensor.type.name == "F32":
        return random.standard_normal(math.prod(tensor.shape), np.float32) * np.float32(rms)
    blocks = random.bit_generator.random_raw(tensor.nbytes // 8).view(np.uint8)
    blocks = blocks.reshape(-1, tensor.type.size)
    unit, second = _CODES[tensor.type.name]
    halves = np.array([1, second] if second else [1]) * rms / unit
    head = halves.astype(np.float16).view(np.uint8).tolist()
    head += _UNIT_SCALES * (tensor.type.name == "Q4_K")
    blocks[:, : len(head)] = head
    return blocks


def big_model():
    """17.9 GiB. It stays in WORK for the next run; delete it when done."""
    first, second = shard_paths(WORK / "experts.gguf", 2)
    if first.exists():
        return first
    WORK.mkdir(parents=True, exist_ok=True)
    donor = open_model(models.gguf("granite"))
    words = len(donor.keys.texts("tokenizer.ggml.tokens"))
    shapes = dict.fromkeys(("token_embd", "output"), ("Q8_0", HIDDEN, words))
    shapes["output_norm"] = ("F32", HIDDEN)
    shapes |= {f"blk.{i}.{name}": shape for i in range(LAYERS) for name, shape in LAYER.items()}
    tensors = [
        TensorSpec(f"{n}.weight", tuple(shape), TYPES[t]) for n, (t, *shape) in shapes.items()
    ]
    random = np.random.Generator(np.random.SFC64(0))
    with open(second, "wb") as file:
        file.write(encode_header(split_keys(1, 2, len(tensors)), tensors))
        for tensor in tensors:
            file.write(bytes(-file.tell() % 32))
            file.write(random_data(tensor, random))
    metadata = {
        "general.architecture": text("qwen3moe"),
        "qwen3moe.attention.layer_norm_rms_epsilon": Value.of(Kind.F32, 1e-6),
        **{f"qwen3moe.{key}": u32(number) for key, number in KEYS.items()},
        **{key: value for key, value in donor.metadata.items() if key.startswith("tokenizer.")},
    }
    header = encode_header(metadata | split_keys(0, 2, len(tensors)), [])
    first.write_bytes(header + bytes(-len(header) % 32))
    return first
