"""The keys and tensor shapes of the smallest trunks that llama.cpp runs around a real table."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from ggufkit.container.metadata import Kind, Value
from ggufkit.errors import UsageError

HEADS = 8  # per n-gram order
_EXPERTS, _EXPERT_WIDTH = 8, 32
Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class Blueprint:
    """`keys` go under the architecture's name. Integers are u32, and floats f32."""

    width: int
    real_rows_per_head: int
    bands: int
    keys: dict[str, Any]
    shapes: Shapes


class TableSizes(NamedTuple):
    """What differs between the models of the qwen4exp architecture."""

    width: int  # of a row. One row from each head makes up the hidden size
    real_rows_per_head: int
    expert_width: int


# Qwen4-35B-A3B's figures are inferred, as no header of it was at hand: the rows from its hidden
# size of 2,048 and its table of 38.15 GiB in BF16, and the width from its 35 billion weights in 40
# layers of 256 experts. Its hash multipliers are taken to be Qwen3.8's.
DEFAULT_GEOMETRY = "qwen3.8-flash-next"
GEOMETRIES = {
    DEFAULT_GEOMETRY: TableSizes(160, 20_000_000, _EXPERT_WIDTH),
    "qwen4-35b": TableSizes(128, 10_000_000, 512),
}


def _layer(number: int, shapes: Shapes) -> Shapes:
    return {f"blk.{number}.{name}": shape for name, shape in shapes.items()}


def _experts(hidden: int, width: int = _EXPERT_WIDTH) -> Shapes:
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
        "ple.heads_per_ngram": HEADS,
        "ple.layer_multipliers": Value.array(Kind.U64, multipliers),
    }


def qwen4exp(vocabulary: int, eos: int, geometry: str = DEFAULT_GEOMETRY) -> Blueprint:
    """One delta-net layer with the n-gram module, and one layer of sparse attention."""
    width, real_rows_per_head, expert_width = GEOMETRIES[geometry]
    hidden, streams, rank, head = 2 * HEADS * width, 2, 32, 32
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

    def mixer(name: str) -> Shapes:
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
    delta_net: Shapes = {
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
    attention: Shapes = {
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
    return Blueprint(width, real_rows_per_head, 2, keys, shapes)


def deepseek41(vocabulary: int, eos: int) -> Blueprint:
    """Three layers: window attention, then both kinds of compressed attention. Two have Engrams."""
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
        # The real map folds case and spacing. This one folds one token in four into its neighbour.
        "engram.token_map": Value.array(Kind.I32, (3 * token // 4 for token in range(vocabulary))),
    }
    mixes = (2 + streams) * streams
    every_layer: Shapes = {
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
    engram: Shapes = {
        "engram_kv.weight": (3 * HEADS * width, hidden * (streams + 1)),
        "engram_gate.weight": (hidden, streams),
    }
    compressor: Shapes = {
        "attn_compressor_kv.weight": (hidden, head),
        "attn_compressor_norm.weight": (head,),
        "indexer.attn_k.weight": (head, head),
        "indexer.k_norm.weight": (head,),
        "indexer.attn_q_b.weight": (rank, 16 * head),
        "indexer.proj.weight": (hidden, 16),
    }
    gate: Shapes = {"attn_compressor_gate.weight": (hidden, head)}
    shapes: Shapes = {
        "token_embd.weight": (hidden, vocabulary),
        "output_norm.weight": (hidden,),
        "output.weight": (hidden, vocabulary),
        **_layer(0, every_layer | engram),
        **_layer(1, every_layer | engram | compressor | gate),
        **_layer(2, every_layer | compressor),
    }
    return Blueprint(width, 16_000_000, 6, keys, shapes)


def blueprint_of(architecture: str, geometry: str | None, vocabulary: int, eos: int) -> Blueprint:
    if architecture not in ("qwen4exp", "deepseek41"):
        raise UsageError(f"synth makes qwen4exp and deepseek41 models, not {architecture}")
    if geometry is not None and geometry not in GEOMETRIES:
        raise UsageError(f"synth knows no geometry {geometry!r}", f"Use {' or '.join(GEOMETRIES)}")
    if architecture == "qwen4exp":
        return qwen4exp(vocabulary, eos, geometry or DEFAULT_GEOMETRY)
    if geometry:
        raise UsageError(f"{geometry} is a qwen4exp model", "Leave out --arch or --geometry")
    return deepseek41(vocabulary, eos)
