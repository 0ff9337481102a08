"""`synth`: random models with the geometry of a real n-gram table, for tests and benchmarks."""

import itertools
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ggufkit.container.files import Buffer
from ggufkit.container.metadata import Kind, Value, text
from ggufkit.container.model import open_model
from ggufkit.container.tensors import TABLE, TABLE_SCALE
from ggufkit.container.types import F32, TYPES, TensorType, type_by_name
from ggufkit.errors import UsageError
from ggufkit.job import ordered_map
from ggufkit.rewrite.draft import GgufFile, OutTensor
from ggufkit.rewrite.plan import Plan
from ggufkit.store.locate import AnyPath
from ggufkit.store.manifest import Manifest
from ggufkit.store.tasks import WriteContext
from ggufkit.table.format import primes_from
from ggufkit.table.geometry import MAX_ROWS
from ggufkit.units import as_number, round_up

BUILT_IN_VOCABULARY = Path(__file__).with_name("vocabulary.gguf")
_TABLE_RMS = 0.01  # as in the real tables
_ROW_PADDING = 128
_KINDS = {bool: Kind.BOOL, int: Kind.U32, float: Kind.F32}
_HEADS = 8  # for each n-gram order
_EXPERTS, _EXPERT_WIDTH = 8, 32
_Shapes = dict[str, tuple[int, ...]]
_CHUNK_VALUES = 1 << 22
# A block of one of these types starts with an f16 scale, and any bytes after that are valid. This
# is the RMS of the values that random bytes decode to, at a scale of 1.
_UNIT_RMS = {
    "Q4_0": 4.6,
    "Q4_1": 4.6,  # once its offset, which follows the scale, centres the levels
    "Q5_0": 9.2,
    "Q8_0": 74.0,
    "IQ4_NL": 67.0,
    "IQ4_XS": 1240.0,
    "IQ3_S": 130.0,
}
_TABLE_TYPES = (*_UNIT_RMS, "F32", "F16", "BF16", "F8_E4M3")


def plan_synth(
    output: AnyPath,
    *,
    architecture: str = "qwen4exp",
    rows_per_head: int | str | None = 200_000,
    table_type: str = "IQ4_NL",
    vocabulary: AnyPath | None = None,
    seed: int = 0,
    geometry: str | None = None,
) -> Plan:
    """Plan a random model that llama.cpp can run, whose n-gram table is shaped like a real one.

    `rows_per_head` may be "real" or None, for the real model's number. `vocabulary` is any GGUF
    with a tokenizer. For qwen4exp, `geometry` is "qwen3.8-flash-next" (the default) or "qwen4-35b".
    """
    donor = open_model(Path(vocabulary or BUILT_IN_VOCABULARY))
    tokens = len(donor.keys.texts("tokenizer.ggml.tokens"))
    eos = donor.keys.integer("tokenizer.ggml.eos_token_id", 0)
    trunk = _trunk_of(architecture, geometry, tokens, eos)
    qtype = type_by_name(table_type)
    usable = [name for name in _TABLE_TYPES if TYPES[name].fits(trunk.row_width)]
    if qtype.name not in usable:
        raise UsageError(
            f"synth cannot make this table in {qtype.name}", f"Use {', '.join(usable)}"
        )
    heads = trunk.bands * _HEADS
    least = trunk.real_rows_per_head
    if rows_per_head is not None and rows_per_head != "real":
        least = int(as_number("--rows-per-head", rows_per_head, least=2))
    if not 2 <= least <= 0.99 * MAX_ROWS / heads:
        raise UsageError(f"--rows-per-head must lie between 2 and {0.99 * MAX_ROWS // heads:,.0f}")
    sizes = list(itertools.islice(primes_from(least), heads))

    keys = trunk.keys | {
        "embedding_length_per_layer_input": trunk.row_width,
        "ple.head_offsets": Value.array(Kind.U64, itertools.accumulate(sizes[:-1], initial=0)),
        "ple.head_vocab_sizes": Value.array(Kind.U64, sizes),
    }
    metadata = {
        "general.architecture": text(architecture),
        "general.name": text(f"Synthetic {architecture} with random weights"),
    }
    for key, item in keys.items():
        value = item if isinstance(item, Value) else Value.of(_KINDS[type(item)], item)
        metadata[f"{architecture}.{key}"] = value
    metadata |= {
        key: value for key, value in donor.metadata.items() if key.startswith("tokenizer.")
    }

    tensors = [_weight(name, shape, seed) for name, shape in trunk.shapes.items()]
    if qtype.name == "F8_E4M3" and architecture == "qwen4exp":
        tensors.append(_random_tensor(TABLE_SCALE, (1,), F32, seed, rms=0, mean=_TABLE_RMS))
    shape = (trunk.row_width, round_up(sum(sizes), _ROW_PADDING))
    tensors.append(_random_tensor(TABLE, shape, qtype, seed, _TABLE_RMS))
    options = {"arch": architecture, "rows_per_head": least, "table_type": qtype.name, "seed": seed}
    if geometry:
        options["geometry"] = geometry
    task = GgufFile(Path(output), metadata, tensors)
    manifest = Manifest("synth", "standard", True, [], [], options=options)
    return Plan(manifest, task.path, (task,), inputs=(donor.path,))


def _weight(name: str, shape: tuple[int, ...], seed: int) -> OutTensor:
    """Return a random tensor, scaled to keep activations stable and let the table affect logits."""
    if "norm" in name:
        return _random_tensor(name, shape, F32, seed, rms=0.1, mean=1.0)
    if name.endswith("ssm_a"):  # minus a rate of decay
        return _random_tensor(name, shape, F32, seed, rms=0.1, mean=-1.0)
    large = len(shape) > 1 and min(shape[:2]) >= 32
    qtype = TYPES["Q8_0"] if large else F32
    gain = 1 / _TABLE_RMS if "ple_value" in name or "engram_kv" in name else 1.0
    return _random_tensor(name, shape, qtype, seed, gain / shape[0] ** 0.5)


@dataclass(frozen=True)
class _RandomContent:
    """Tensor content that generates random quantized blocks directly, so 27 GiB take seconds."""

    seed: tuple[int, int]
    type: TensorType
    nbytes: int
    rms: float
    mean: float

    def chunks(self, run: WriteContext, skip: int) -> Iterator[Buffer]:
        step = self.type.nbytes([_CHUNK_VALUES])

        def chunk(start: int) -> NDArray[np.generic]:
            generator = np.random.Generator(np.random.SFC64([*self.seed, start]))
            return self._blocks(generator, min(step, self.nbytes - start) // self.type.size)

        return ordered_map(chunk, range(skip, self.nbytes, step), run.job.threads)

    def _blocks(self, generator: np.random.Generator, count: int) -> NDArray[np.generic]:
        name, size = self.type.name, self.type.size
        if name in ("F32", "F16", "BF16"):
            # NumPy draws the tails with the C library's logarithm, which differs between systems.
            values = generator.standard_normal(count, np.float32)
            values = np.clip(values, -3.65, 3.65, out=values) * self.rms + self.mean
            if name == "BF16":
                return (values.view(np.uint32) >> 16).astype(np.uint16)
            return values.astype(f"<f{size}")
        data = generator.bit_generator.random_raw(count * size // 8 + 1).view(np.uint8)
        blocks: NDArray[np.uint8] = data[: count * size].reshape(count, size)
        if name == "F8_E4M3":
            return (blocks & 0b1001_1111) | 0b0010_0000  # exponents 4 to 7: from 1/8 to 2
        scales = blocks.view(np.uint16)[:, 0]
        base = np.float16(self.rms / _UNIT_RMS[name]).view(np.uint16)
        scales[:] = base + (scales & 0x803F)  # a random sign, and a few random low bits
        if name == "Q4_1":
            halves = blocks.view(np.float16)
            halves[:, 1] = -7.5 * halves[:, 0]
        return blocks


def _random_tensor(
    name: str, shape: tuple[int, ...], qtype: TensorType, seed: int, rms: float, mean: float = 0.0
) -> OutTensor:
    nbytes = qtype.nbytes(shape)
    content = _RandomContent((seed, zlib.crc32(name.encode())), qtype, nbytes, rms, mean)
    return OutTensor(name, shape, qtype, nbytes, content)


class _Trunk(NamedTuple):
    """Everything in a synthetic model but its table: the smallest network that llama.cpp runs."""

    row_width: int
    real_rows_per_head: int
    bands: int  # groups of _HEADS heads: one for each n-gram order in each n-gram module
    keys: dict[str, Any]  # without the architecture's prefix; plain numbers become u32 or f32
    shapes: _Shapes


# For each qwen4exp model: the width of a table row, the rows per head, and an expert's width. One
# row from each head makes up the hidden size.
# Qwen4-35B-A3B's figures are inferred, as no header of it was available: the rows from its hidden
# size of 2,048 and its table of 38.15 GiB in BF16, and the width from its 35 billion weights in 40
# layers of 256 experts. Its hash multipliers are taken to be Qwen3.8's.
DEFAULT_GEOMETRY = "qwen3.8-flash-next"
GEOMETRIES = {
    DEFAULT_GEOMETRY: (160, 20_000_000, _EXPERT_WIDTH),
    "qwen4-35b": (128, 10_000_000, 512),
}


def _layer(number: int, shapes: _Shapes) -> _Shapes:
    return {f"blk.{number}.{name}": shape for name, shape in shapes.items()}


def _experts(hidden: int, width: int = _EXPERT_WIDTH) -> _Shapes:
    return {
        "ffn_gate_inp.weight": (hidden, _EXPERTS),
        "ffn_gate_exps.weight": (hidden, width, _EXPERTS),
        "ffn_up_exps.weight": (hidden, width, _EXPERTS),
        "ffn_down_exps.weight": (width, hidden, _EXPERTS),
        "ffn_gate_shexp.weight": (hidden, width),
        "ffn_up_shexp.weight": (hidden, width),
        "ffn_down_shexp.weight": (width, hidden),
    }


def _common_keys(hidden: int, layers: int, multipliers: list[int]) -> dict[str, Any]:
    return {
        "block_count": layers,
        "context_length": 32768,
        "embedding_length": hidden,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.freq_base": 10000.0,
        "expert_count": _EXPERTS,
        "expert_used_count": 2,
        "expert_feed_forward_length": _EXPERT_WIDTH,
        "ple.heads_per_ngram": _HEADS,
        "ple.layer_multipliers": Value.array(Kind.U64, multipliers),
    }


def _qwen4exp(vocabulary: int, eos: int, geometry: str) -> _Trunk:
    """Return a two-layer qwen4exp: DeltaNet with the n-gram module, and then sparse attention."""
    width, real_rows_per_head, expert_width = GEOMETRIES[geometry]
    hidden, streams, rank, head = 2 * _HEADS * width, 2, 32, 32
    wide = hidden * streams
    keys = _common_keys(hidden, 2, [23703573157769, 20109073645365, 8052911324071]) | {
        "attention.head_count": 4,
        "attention.head_count_kv": 2,
        "attention.key_length": head,
        "attention.value_length": head,
        "attention.indexer.head_count": 16,
        "attention.indexer.key_length": 16,
        "attention.indexer.top_k": 128,
        "attention.compress_ratios": Value.array(Kind.U32, [0, 4]),
        "full_attention_interval": 2,
        "rope.dimension_count": 16,
        "rope.dimension_sections": Value.array(Kind.I32, [3, 3, 2, 0]),
        "expert_feed_forward_length": expert_width,
        "expert_shared_feed_forward_length": expert_width,
        "ssm.conv_kernel": 4,
        "ssm.state_size": head,
        "ssm.group_count": 2,
        "ssm.time_step_rank": 4,
        "ssm.inner_size": 4 * head,
        "hyper_connection.count": streams,
        "hyper_connection.low_rank": rank,
        "ple.layers": Value.array(Kind.U32, [0]),
        "ple.ngram_size": 3,
        "ple.conv_kernel": 4,
        "ple.eos_token_id": eos,
    }

    def mixer(name: str) -> _Shapes:
        return {
            f"{name}_norm.weight": (wide,),
            f"{name}_down.weight": (wide, rank),
            f"{name}_up.weight": (rank, wide),
        }

    every_layer = {
        **mixer("hc_attn"),
        **mixer("hc_ffn"),
        "hc_attn_inject.weight": (wide, streams),
        "hc_ffn_inject.weight": (wide, streams),
        "ffn_gate_inp_shexp.weight": (hidden,),
        **_experts(hidden, expert_width),
    }
    delta_net: _Shapes = {
        "attn_qkv.weight": (hidden, 8 * head),
        "attn_gate.weight": (hidden, 4 * head),
        "ssm_conv1d.weight": (4, 8 * head),
        "ssm_dt.bias": (4,),
        "ssm_a": (4,),
        "ssm_beta.weight": (hidden, 4),
        "ssm_alpha.weight": (hidden, 4),
        "ssm_norm.weight": (head,),
        "ssm_out.weight": (4 * head, hidden),
        "ple_key.weight": (hidden, wide),
        "ple_value.weight": (hidden, hidden),
        **{f"ple_norm_{name}.weight": (wide,) for name in ("key", "query", "conv")},
        "ple_conv1d.weight": (4, wide),
    }
    attention: _Shapes = {
        "attn_q.weight": (hidden, 2 * 4 * head),
        "attn_k.weight": (hidden, 2 * head),
        "attn_v.weight": (hidden, 2 * head),
        "attn_output.weight": (4 * head, hidden),
        "attn_q_norm.weight": (head,),
        "attn_k_norm.weight": (head,),
        "indexer.q_proj.weight": (hidden, 16 * 16),
        "indexer.k_proj.weight": (hidden, 16),
        "indexer.q_norm.weight": (16,),
        "indexer.k_norm.weight": (16,),
    }
    shapes = {"token_embd.weight": (hidden, vocabulary), **mixer("output_hc")}
    shapes |= _layer(0, every_layer | delta_net) | _layer(1, every_layer | attention)
    return _Trunk(width, real_rows_per_head, 2, keys, shapes)


def _deepseek41(vocabulary: int, eos: int) -> _Trunk:
    """Return a three-layer deepseek41: sliding-window attention, then both kinds of compressed.

    The first two layers also have n-gram modules.
    """
    hidden, streams, heads, head, rank, width = 256, 4, 4, 64, 64, 256
    multipliers = [76632096046245, 4839876093313, 35959672319349, 73987337458391]
    multipliers += [67716810739261, 51510806800915, 30921347202721, 82619226485591]
    keys = _common_keys(hidden, 3, multipliers) | {
        "attention.head_count": heads,
        "attention.head_count_kv": 1,
        "attention.key_length": head,
        "attention.value_length": head,
        "attention.q_lora_rank": rank,
        "attention.sliding_window": 128,
        "attention.output_group_count": 2,
        "attention.output_lora_rank": rank,
        "attention.compress_ratios": Value.array(Kind.U32, [0, 2, 1]),
        "attention.compress_rope_freq_base": 160000.0,
        "attention.kv_source_layers": Value.array(Kind.U32, [1, 2]),
        "attention.indexer.source_layers": Value.array(Kind.U32, [1, 2]),
        "attention.indexer.head_count": 16,
        "attention.indexer.key_length": head,
        "attention.indexer.top_k": 128,
        "rope.dimension_count": head // 2,
        "expert_shared_count": 1,
        "expert_weights_scale": 1.0,
        "expert_weights_norm": True,
        "expert_gating_func": 4,  # the square root of softplus
        "swiglu_clamp_exp": 10.0,
        "hash_layer_count": 0,
        "hyper_connection.count": streams,
        "hyper_connection.sinkhorn_iterations": 2,
        "hyper_connection.epsilon": 1e-6,
        "ple.layers": Value.array(Kind.U32, [0, 1]),
        "ple.ngram_size": 4,
        "engram.pad_token_id": eos,
        # The real map merges tokens that differ in case or spacing. This merges one token in four.
        "engram.token_map": Value.array(Kind.I32, (3 * token // 4 for token in range(vocabulary))),
    }
    mixes = (2 + streams) * streams
    every_layer: _Shapes = {
        "attn_norm.weight": (hidden,),
        "attn_sinks.weight": (heads,),
        "attn_q_a.weight": (hidden, rank),
        "attn_q_a_norm.weight": (rank,),
        "attn_q_b.weight": (rank, heads * head),
        "attn_kv.weight": (hidden, head),
        "attn_kv_a_norm.weight": (head,),
        "attn_output_a.weight": (heads * head // 2, rank, 2),
        "attn_output_b.weight": (2 * rank, hidden),
        **{f"hc_{site}_fn.weight": (streams * hidden, mixes) for site in ("attn", "ffn")},
        **{f"hc_{site}_base.weight": (mixes,) for site in ("attn", "ffn")},
        **{f"hc_{site}_scale.weight": (3,) for site in ("attn", "ffn")},
        "ffn_norm.weight": (hidden,),
        "exp_probs_b.bias": (_EXPERTS,),
        **_experts(hidden),
    }
    engram: _Shapes = {
        "engram_kv.weight": (3 * _HEADS * width, hidden * (streams + 1)),
        "engram_gate.weight": (hidden, streams),
    }
    compressor: _Shapes = {
        "attn_compressor_kv.weight": (hidden, head),
        "attn_compressor_norm.weight": (head,),
        "indexer.attn_k.weight": (head, head),
        "indexer.k_norm.weight": (head,),
        "indexer.attn_q_b.weight": (rank, 16 * head),
        "indexer.proj.weight": (hidden, 16),
    }
    gate: _Shapes = {"attn_compressor_gate.weight": (hidden, head)}
    shapes: _Shapes = {
        "token_embd.weight": (hidden, vocabulary),
        "output_norm.weight": (hidden,),
        "output.weight": (hidden, vocabulary),
        **_layer(0, every_layer | engram),
        **_layer(1, every_layer | engram | compressor | gate),
        **_layer(2, every_layer | compressor),
    }
    return _Trunk(width, 16_000_000, 6, keys, shapes)


def _trunk_of(architecture: str, geometry: str | None, vocabulary: int, eos: int) -> _Trunk:
    if architecture not in ("qwen4exp", "deepseek41"):
        raise UsageError(f"synth makes qwen4exp and deepseek41 models, not {architecture}")
    if geometry is not None and geometry not in GEOMETRIES:
        raise UsageError(f"synth knows no geometry {geometry!r}", f"Use {' or '.join(GEOMETRIES)}")
    if architecture == "qwen4exp":
        return _qwen4exp(vocabulary, eos, geometry or DEFAULT_GEOMETRY)
    if geometry:
        raise UsageError(f"{geometry} is a qwen4exp model", "Leave out --arch or --geometry")
    return _deepseek41(vocabulary, eos)
