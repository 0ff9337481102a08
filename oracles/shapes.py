"""Sparse F16 files in the shapes of real models, for llama-quantize's dry runs. They hold zeros.

The figures are from each model's published configuration.
"""

import os
import re
from pathlib import Path

from ggufkit.container.header import TensorSpec, encode_header
from ggufkit.container.metadata import Kind, Value, text, u32
from ggufkit.container.model import open_model
from ggufkit.container.types import TYPES
from oracles import llama_cpp
from scripts import qwen_shapes

# What llama.cpp will not open a model without, though no type depends on it.
_NEEDED = {
    "context_length": 4096, "attention.layer_norm_rms_epsilon": 1e-6,
    "attention.layer_norm_epsilon": 1e-6, "attention.sliding_window": 128,
    "attention.q_lora_rank": 1536, "attention.kv_lora_rank": 512,
    "expert_feed_forward_length": 512, "expert_shared_count": 1, "ssm.conv_kernel": 4,
    "ssm.inner_size": 4096, "ssm.state_size": 128, "ssm.time_step_rank": 32, "ssm.group_count": 16,
    "rope.dimension_sections": [11, 11, 10, 0],
}  # fmt: skip
_EXOTIC = {
    **dict.fromkeys((
        "attention.indexer.head_count", "attention.indexer.key_length", "attention.indexer.kpool",
        "attention.indexer.top_k", "attention.key_length_mla", "attention.pass_lora_rank",
        "attention.value_length_mla", "attn_res.block_size", "expert_gating_func",
        "expert_shared_feed_forward_length", "hyper_connection.count",
        "hyper_connection.sinkhorn_iterations", "kda.head_dim", "metis.memory_length",
        "metis.pass_count", "metis.route_length", "moe_latent_size",
    ), 4),
    **dict.fromkeys((
        "activation.situ_beta", "activation.situ_linear_beta", "attention.scale",
        "expert_weights_scale", "final_logit_softcapping", "hyper_connection.epsilon",
        "logit_scale", "metis.continuation_logit_limit", "post_norm_epsilon", "rope.freq_base_swa",
        "ssm.norm_epsilon",
    ), 1.0),
    "attention.sliding_window_pattern": [1] * 4, "expert_weights_norm": True,
}  # fmt: skip


def attention(hidden, heads, groups, size=128):
    return {
        "attn_norm": (hidden,),
        "attn_q": (hidden, heads * size),
        **dict.fromkeys(("attn_k", "attn_v"), (hidden, groups * size)),
        "attn_output": (heads * size, hidden),
    }


def dense(hidden, width, ending="", *experts):
    shapes = dict.fromkeys(("gate", "up"), (hidden, width)) | {"down": (width, hidden)}
    return {f"ffn_{part}{ending}": (*shape, *experts) for part, shape in shapes.items()}


def routed(hidden, width, experts, shared=True):
    own = {"ffn_gate_inp": (hidden, experts), **dense(hidden, width, "_exps", experts)}
    return own | (dense(hidden, width, "_shexp") if shared else {})


def delta_net(hidden, inner, mixed):
    return {
        "attn_qkv": (hidden, mixed),
        "attn_gate": (hidden, inner),
        "ssm_conv1d": (4, mixed),
        "ssm_ba": (hidden, inner // 64),
        "ssm_out": (inner, hidden),
    }


_LATENT = {
    "attn_q_a": (7168, 1536), "attn_q_b": (1536, 24576), "attn_kv_a_mqa": (7168, 576),
    "attn_k_b": (128, 512, 128), "attn_v_b": (512, 128, 128), "attn_output": (16384, 7168),
}  # fmt: skip
_FALCON = {
    "attn_qkv": (8192, 9216), "attn_output": (8192, 8192), "ffn_up": (8192, 32768),
    "ffn_down": (32768, 8192),
}  # fmt: skip
# Architecture, blocks, hidden size, heads, groups of heads, experts, vocabulary, and block i.
_MODELS = {
    "deepseek-v3.1": ("deepseek2", 61, 7168, 128, 1, 256, 129280,
        lambda i: _LATENT | (dense(7168, 18432) if i < 3 else routed(7168, 2048, 256))),
    "falcon-40b": ("falcon", 60, 8192, 128, 8, 0, 65024, lambda i: _FALCON),
    "gemma-3-4b": ("gemma3", 34, 2560, 8, 4, 0, 262144,
        lambda i: attention(2560, 8, 4, 256) | dense(2560, 10240)),
    "glm-4.6v": ("glm4moe", 46, 4096, 96, 8, 128, 151552,
        lambda i: attention(4096, 96, 8) | (routed(4096, 1408, 128) if i else dense(4096, 10944))),
    "gpt-oss-120b": ("gpt-oss", 36, 2880, 64, 8, 128, 201088,
        lambda i: attention(2880, 64, 8, 64) | routed(2880, 2880, 128, shared=False)),
    "llama-3.1-70b": ("llama", 80, 8192, 64, 8, 0, 128256,
        lambda i: attention(8192, 64, 8) | dense(8192, 28672)),
    "mixtral-8x7b": ("llama", 32, 4096, 32, 8, 8, 32000,
        lambda i: attention(4096, 32, 8) | routed(4096, 14336, 8, shared=False)),
    "qwen3-0.6b": ("qwen3", 28, 1024, 16, 8, 0, 151936,
        lambda i: attention(1024, 16, 8) | dense(1024, 3072)),
    "qwen3-14b": ("qwen3", 40, 5120, 40, 8, 0, 151936,
        lambda i: attention(5120, 40, 8) | dense(5120, 17408)),
    "qwen3-coder-next": ("qwen3next", 48, 2048, 16, 2, 512, 151936,
        lambda i: routed(2048, 512, 512)
        | (attention(2048, 16, 2, 256) if i % 4 == 3 else delta_net(2048, 4096, 8192))),
    "qwen3.6-27b": ("qwen35", 64, 5120, 24, 4, 0, 248320,
        lambda i: dense(5120, 17408)
        | (attention(5120, 24, 4, 256) if i % 4 == 3 else delta_net(5120, 6144, 10240))),
}  # fmt: skip
_TIED = ("gemma-3-4b",)
NAMES = (*_MODELS, "qwen3.8-flash-next")


def real(name: str, path: Path) -> Path:
    if name not in _MODELS:
        model = open_model(qwen_shapes.write(path))
        return _hollow(path, model.metadata, {n: t.shape for n, t in model.tensors.items()})
    architecture, blocks, hidden, heads, groups, experts, vocabulary, block = _MODELS[name]
    ends = ("token_embd",) if name in _TIED else ("token_embd", "output")
    shapes = {f"{end}.weight": (hidden, vocabulary) for end in ends}
    shapes |= {f"blk.{i}.{n}.weight": s for i in range(blocks) for n, s in block(i).items()}
    return _hollow(path, _keys(architecture, blocks, hidden, heads, groups, experts), shapes)


def with_every_name(architecture: str, path: Path) -> Path:
    """Each tensor name that llama.cpp has for any model, or else for any projector, as a matrix."""
    file, pattern = "src/llama-arch.cpp", r'LLM_TENSOR_\w+, +"(.+?)"'
    if architecture == "clip":
        file, pattern = "tools/mtmd/mtmd-impl.h", r'#define TN_\w+ +"(.+?)(?:\.%s|\.weight)?"'
    names = re.findall(pattern, (llama_cpp.source() / file).read_text())
    shapes = {f"{n.replace('%d', '0').replace('%s', 'v')}.weight": (256, 2) for n in names}
    keys = _keys(architecture, 0 if architecture == "clip" else 4, 256, 4, 4, 0, **_EXOTIC)
    return _hollow(path, keys, {name: shape for name, shape in shapes.items() if len(name) < 64})


def _keys(architecture, blocks, hidden, heads, groups, experts, **more):
    own = {
        "block_count": blocks, "embedding_length": hidden, "attention.head_count": heads,
        "attention.head_count_kv": groups, "expert_count": experts,
        "expert_used_count": min(experts, 2), **_NEEDED, **more,
    }  # fmt: skip

    def value(item):
        if isinstance(item, list):
            return Value.array(Kind.I32, item)
        return Value.of({float: Kind.F32, bool: Kind.BOOL}.get(type(item), Kind.U32), item)

    keys = {f"{architecture}.{key}": value(item) for key, item in own.items()}
    return {"general.architecture": text(architecture), "general.file_type": u32(1), **keys}


def _hollow(path, metadata, shapes):
    tensors = [
        TensorSpec(name, shape, TYPES["F32" if "gate_inp" in name or not shape[1:] else "F16"])
        for name, shape in shapes.items()
    ]
    size = path.write_bytes(encode_header(metadata, tensors))
    os.truncate(path, size + -size % 32 + sum(t.nbytes + -t.nbytes % 32 for t in tensors))
    return path
