"""Tiny runnable models whose experts are awkward to stream."""

import os

import gguf
import numpy as np

from ggufkit.container.header import TensorSpec, encode_header
from ggufkit.container.metadata import Kind, Value, text, u32
from ggufkit.container.model import open_model, shard_paths, split_keys
from ggufkit.container.types import TYPES
from ggufkit.rewrite.synth import BUILT_IN_VOCABULARY
from tests.helpers import FIXTURE, floats, parts_of, write_gguf

HIDDEN, WIDTH, HEAD, EXPERTS, LAYERS = 96, 160, 32, 12, 3
PARTS = {"gate": (WIDTH, HIDDEN), "up": (WIDTH, HIDDEN), "down": (HIDDEN, WIDTH)}


def fused(path):
    """The trained fixture, with each expert's gate and up in one matrix."""
    metadata, tensors = parts_of(FIXTURE)
    for name in [name for name in tensors if "ffn_gate_exps" in name]:
        halves = tensors.pop(name), tensors.pop(name.replace("gate", "up"))
        kind, (width, rows, count), _ = halves[0]
        slabs = np.hstack([np.frombuffer(half[2], np.uint8).reshape(count, -1) for half in halves])
        tensors[name.replace("gate", "gate_up")] = kind, (width, 2 * rows, count), slabs.tobytes()
    return write_gguf(path, metadata, tensors)


def _random_model(path, architecture, types, more, **keys):
    """`more` has the shapes of a layer's further tensors. The experts lie last in the file."""
    random, vocabulary = np.random.default_rng(0), open_model(BUILT_IN_VOCABULARY)
    keys |= {
        "block_count": LAYERS, "context_length": 4096, "embedding_length": HIDDEN,
        "feed_forward_length": WIDTH, "expert_feed_forward_length": WIDTH, "expert_count": EXPERTS,
        "expert_used_count": 3, "attention.head_count": 3, "attention.head_count_kv": 3,
        "attention.key_length": HEAD, "attention.value_length": HEAD,
    }  # fmt: skip
    metadata = {
        **vocabulary.metadata,
        "general.architecture": text(architecture),
        f"{architecture}.attention.layer_norm_rms_epsilon": Value.of(Kind.F32, 1e-6),
        **{f"{architecture}.{key}": u32(number) for key, number in keys.items()},
    }

    def values(shape):
        return (random.standard_normal(shape) / shape[-1] ** 0.5 + (len(shape) == 1)).astype("f4")

    words = len(vocabulary.keys.texts("tokenizer.ggml.tokens"))
    shapes = dict.fromkeys(("token_embd.weight", "output.weight"), (words, HIDDEN))
    shapes["output_norm.weight"] = (HIDDEN,)
    layer = {f"attn_{part}.weight": (HIDDEN, HIDDEN) for part in ("q", "k", "v", "output")}
    layer |= {"attn_norm.weight": (HIDDEN,), "ffn_gate_inp.weight": (EXPERTS, HIDDEN), **more}
    shapes |= {f"blk.{i}.{name}": shape for i in range(LAYERS) for name, shape in layer.items()}
    tensors = {name: floats(values(shape)) for name, shape in shapes.items()}
    for i, (block, part) in enumerate((b, part) for b in range(LAYERS) for part in PARTS):
        kind, shape = types[i % len(types)], (EXPERTS, *PARTS[part])
        blocks = gguf.quantize(values(shape), gguf.GGMLQuantizationType[kind])
        tensors[f"blk.{block}.ffn_{part}_exps.weight"] = kind, shape[::-1], blocks.tobytes()
    return write_gguf(path, metadata, tensors)


def with_biases(path):
    """gpt-oss, whose biases go by the true ids."""
    more = {f"ffn_{part}_exps.bias": (EXPERTS, shape[0]) for part, shape in PARTS.items()}
    more |= {"post_attention_norm.weight": (HIDDEN,), "attn_output.bias": (HIDDEN,)}
    more |= {"attn_sinks.weight": (3,), "ffn_gate_inp.bias": (EXPERTS,)}
    return _random_model(path, "gpt-oss", ["MXFP4"], more, **{"attention.sliding_window": 128})


def uneven(path):
    """Four sizes of slab, none of them a multiple of 512 bytes."""
    more = {"ffn_norm.weight": (HIDDEN,), **{f"attn_{x}_norm.weight": (HEAD,) for x in "qk"}}
    return _random_model(path, "qwen3moe", ["Q8_0", "Q4_0", "Q5_0", "Q5_1"], more)


def larger_than(path, size):
    """`uneven` with experts of zeros that take more than `size` bytes. The first of its two shards
    has only keys, and the second is a sparse file."""
    metadata, tensors = parts_of(uneven(path))
    width, count = 4096, 1024  # llama.cpp's most experts
    layers = size // (3 * count * width * HIDDEN * 4) + 1
    keys = {"block_count": layers, "expert_count": count, "expert_feed_forward_length": width}
    metadata |= {f"qwen3moe.{key}": u32(number) for key, number in keys.items()}
    own = {name: each for name, each in tensors.items() if not name.startswith("blk.")}
    first = {n[6:]: t for n, t in tensors.items() if n.startswith("blk.0.") and "exps" not in n}
    first["ffn_gate_inp.weight"] = floats(np.random.default_rng(0).normal(size=(count, HIDDEN)))
    own |= {f"blk.{i}.{name}": each for i in range(layers) for name, each in first.items()}
    specs = [TensorSpec(name, shape, TYPES[kind]) for name, (kind, shape, _) in own.items()]
    for block, part in ((b, p) for b in range(layers) for p in PARTS):
        shape = (width, HIDDEN, count) if part == "down" else (HIDDEN, width, count)
        specs.append(TensorSpec(f"blk.{block}.ffn_{part}_exps.weight", shape, TYPES["F32"]))
    keys_only, sparse = shard_paths(path, 2)
    path.unlink()
    write_gguf(keys_only, metadata | split_keys(0, 2, len(specs)), {})
    header = encode_header(split_keys(1, 2, len(specs)), specs)
    header += bytes(-len(header) % 32)
    sparse.write_bytes(header + b"".join(bytes(data) for *_, data in own.values()))
    os.truncate(sparse, len(header) + sum(spec.nbytes for spec in specs))
    return keys_only


def lora(path):
    """Of rank 4, on every expert of `uneven`."""
    metadata = {
        "general.architecture": text("qwen3moe"),
        "general.type": text("adapter"),
        "adapter.type": text("lora"),
        "adapter.lora.alpha": Value.of(Kind.F32, 4),
    }
    random, tensors = np.random.default_rng(1), {}
    for block, (part, (rows, width)) in ((b, p) for b in range(LAYERS) for p in PARTS.items()):
        for half, shape in (("a", (4, width)), ("b", (rows, 4))):
            name = f"blk.{block}.ffn_{part}_exps.weight.lora_{half}"
            tensors[name] = floats(random.normal(0, 0.1, (EXPERTS, *shape)))
    return write_gguf(path, metadata, tensors)
