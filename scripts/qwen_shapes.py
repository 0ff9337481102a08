"""A sparse file with the shapes of a Qwen model at 4 bits, to plan for. It holds no weights.

    python -m scripts.qwen_shapes qwen.gguf
    python -m scripts.qwen_shapes qwen35b.gguf qwen4-35b

For Qwen3.8-Flash-Next the table, experts, hidden size, layers and vocabulary are the real model's.
Attention and hyper-connections are sized as in transformers' default configuration for the
architecture. For Qwen4-35B-A3B the layers, hidden size and counts of experts are as reported. Its
table and its experts' width are inferred (see `ggufkit.rewrite.synth`), the rest is Qwen3.8's
at that hidden size, and its MTP block is left out.
"""

import argparse
import ctypes
import sys
from pathlib import Path
from typing import NamedTuple

from ggufkit.container.files import File
from ggufkit.container.header import TensorSpec, encode_header
from ggufkit.container.metadata import Kind, Value, u32
from ggufkit.container.tensors import TABLE
from ggufkit.container.types import TYPES
from ggufkit.rewrite.synth import DEFAULT_GEOMETRY, plan_synth

VOCABULARY, STREAMS = 248_320, 4
KEYS = {
    "attention.head_count": 16, "attention.head_count_kv": 2, "attention.key_length": 256,
    "attention.value_length": 256, "attention.indexer.key_length": 128, "ssm.state_size": 128,
    "ssm.group_count": 16, "ssm.inner_size": 4096, "full_attention_interval": 4,
}  # fmt: skip


class Trunk(NamedTuple):
    layers: int
    hidden: int
    experts: int
    used: int
    width: int  # of an expert
    down_type: str  # 640 is no whole number of a K-quant's blocks

    @property
    def every_layer(self):
        _, hidden, experts, _, width, down_type = self
        wide, rank = STREAMS * hidden, hidden // 8
        return {
            "ffn_gate_inp": ("F32", hidden, experts),
            **{f"ffn_{part}_exps": ("Q4_K", hidden, width, experts) for part in ("gate", "up")},
            "ffn_down_exps": (down_type, width, hidden, experts),
            **{f"ffn_{part}_shexp": ("Q8_0", hidden, width) for part in ("gate", "up")},
            "ffn_down_shexp": ("Q8_0", width, hidden),
            **{f"hc_{site}_down": ("Q8_0", wide, rank) for site in ("attn", "ffn")},
            **{f"hc_{site}_up": ("Q8_0", rank, wide) for site in ("attn", "ffn")},
        }

    @property
    def delta_net(self):
        return {
            "attn_qkv": ("Q8_0", self.hidden, 8192),
            "attn_gate": ("Q8_0", self.hidden, 4096),
            "ssm_conv1d": ("F32", 4, 8192),
            "ssm_out": ("Q8_0", 4096, self.hidden),
        }

    @property
    def attention(self):
        return {
            "attn_q": ("Q8_0", self.hidden, 8192),
            **{f"attn_{part}": ("Q8_0", self.hidden, 512) for part in "kv"},
            "attn_output": ("Q8_0", 4096, self.hidden),
        }


TRUNKS = {
    DEFAULT_GEOMETRY: Trunk(48, 2560, 512, 10, 640, "Q5_1"),
    "qwen4-35b": Trunk(40, 2048, 256, 8, 512, "Q5_K"),
}


def write(path, geometry=DEFAULT_GEOMETRY, experts_type=None, keys=None):
    """`keys` replace or add to its own."""
    trunk = TRUNKS[geometry]
    donor = plan_synth(path, rows_per_head=None, geometry=geometry).tasks[0]
    counts = {
        "block_count": trunk.layers, "expert_count": trunk.experts, "expert_used_count": trunk.used,
    }  # fmt: skip
    metadata = donor.metadata | {f"qwen4exp.{key}": u32(n) for key, n in (counts | KEYS).items()}
    ratios = (4 * (layer % 4 == 3) for layer in range(trunk.layers))
    metadata["qwen4exp.attention.compress_ratios"] = Value.array(Kind.U32, ratios)
    metadata["tokenizer.ggml.tokens"] = Value.array(Kind.STRING, map(str, range(VOCABULARY)))
    shapes = dict.fromkeys(("token_embd", "output"), ("Q8_0", trunk.hidden, VOCABULARY))
    for layer in range(trunk.layers):
        own = trunk.every_layer | (trunk.attention if layer % 4 == 3 else trunk.delta_net)
        shapes |= {f"blk.{layer}.{name}": shape for name, shape in own.items()}
    if experts_type:
        shapes |= {n: (experts_type, *each[1:]) for n, each in shapes.items() if "_exps" in n}
    tensors = [
        TensorSpec(f"{n}.weight", tuple(shape), TYPES[t]) for n, (t, *shape) in shapes.items()
    ]
    tensors += [tensor for tensor in donor.tensors if tensor.name == TABLE]
    return write_hollow(path, metadata | (keys or {}), tensors)


def write_hollow(path, metadata, tensors):
    """A header, and a hole where the tensors would be."""
    with open(path, "xb") as file:
        size = file.write(encode_header(metadata, tensors))
    return with_hole(path, size + -size % 32 + sum(t.nbytes + -t.nbytes % 32 for t in tensors))


def with_hole(path, size):
    """Extend or create a file, with no zeros written."""
    with File(Path(path), writable=True) as file:
        if sys.platform == "win32":
            import msvcrt

            handle, set_sparse = ctypes.c_void_p(msvcrt.get_osfhandle(file.fd)), 0x900C4
            nothing, count = (None, 0, None, 0), ctypes.byref(ctypes.c_ulong())
            ctypes.windll.kernel32.DeviceIoControl(handle, set_sparse, *nothing, count, None)
        file.resize(size)
    return Path(path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("path")
    parser.add_argument("geometry", nargs="?", choices=TRUNKS, default=DEFAULT_GEOMETRY)
    write(**vars(parser.parse_args()))
