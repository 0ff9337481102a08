"""The tensors that llama.cpp's loader expects for each architecture, and their shapes.

Each function returns a dict from tensor name, without `blk.N.` and `.weight`, to shape. A name that
ends in `?` is optional. Shapes are in ggml's order, row length first. A function named after an
architecture describes one block, and `*_outer` describes the tensors outside the blocks.
"""

from collections.abc import Callable

from ggufkit.container.tensors import TABLE
from ggufkit.llamacpp.hyperparameters import Hyperparameters

Shapes = dict[str, tuple[int, ...]]
ShapesOf = Callable[[Hyperparameters], Shapes]


class Reshapable(tuple[int, ...]):
    """A shape that llama.cpp applies on loading, so any tensor with as many elements is valid."""


def _norms(hp: Hyperparameters, *names: str) -> Shapes:
    return dict.fromkeys(names, (hp.hidden,))


def _optional(shapes: Shapes) -> Shapes:
    return {f"{name}?": shape for name, shape in shapes.items()}


def _biases(matrices: Shapes) -> Shapes:
    return {f"{name}.bias": shape[1:] for name, shape in matrices.items()}


def _fused_or_separate(hp: Hyperparameters, fused: str, width: int, **rows: int) -> Shapes:
    """Return the expected shapes of matrices, such as Q, K and V, that a file may store as one.

    `rows` gives each matrix's number of rows, and `fused` is the name of the single tensor."""
    if fused and hp.has_tensor(fused):
        return {fused: (width, sum(rows.values()))}
    return {name: (width, count) for name, count in rows.items()}


# Outside the blocks


def _embeddings(hp: Hyperparameters, *, may_tie: bool = True) -> Shapes:
    """With `may_tie`, the output matrix is optional, since it can be tied to the embeddings."""
    output = "output?" if may_tie else "output"
    return dict.fromkeys(("token_embd", output), (hp.hidden, hp.vocab_size))


def outer(hp: Hyperparameters, *, may_tie: bool = True) -> Shapes:
    """Return the token embeddings, the output norm and the output matrix."""
    return _embeddings(hp, may_tie=may_tie) | _norms(hp, "output_norm")


def rope_factors(hp: Hyperparameters, *, long: bool) -> Shapes:
    names = ("rope_factors_long?", "rope_factors_short?") if long else ("rope_freqs?",)
    return dict.fromkeys(names, (hp.rope_dim // 2,))


def projection(hp: Hyperparameters, name: str) -> Shapes:
    matrix: Shapes = {name: (hp.hidden, hp["embedding_length_out"] or hp.hidden)}
    return _optional(matrix | _biases(matrix))


def ngram_table(hp: Hyperparameters) -> Shapes:
    """Return the n-gram embedding table, which is optional because --ple can supply it.

    Any row count passes here. It is checked elsewhere, against the metadata of the n-gram hashes.
    """
    if not hp.has_ngram_table():
        return {}
    rows = hp.model.tensors[TABLE].shape[1:2] if TABLE in hp.model.tensors else ()
    return {"per_layer_token_embd?": (hp["embedding_length_per_layer_input"], *rows)}


# Attention, and its recurrent replacements


def _attention(hp: Hyperparameters, *, gated: bool = False) -> Shapes:
    inner = hp.heads * hp.key_dim
    rows = {
        "attn_q": 2 * inner if gated else inner,
        "attn_k": hp.kv_heads * hp.key_dim,
        "attn_v": hp.kv_heads * hp.value_dim,
    }
    shapes = _fused_or_separate(hp, "attn_qkv", hp.hidden, **rows)
    if hp.has_tensor("attn_qkv") and hp.has_tensor("attn_qkv.bias"):
        shapes |= _biases(shapes)
    else:
        shapes |= {f"{name}.bias?": (count,) for name, count in rows.items()}
    return shapes | {"attn_output": (inner, hp.hidden)}


def _qk_norms(hp: Hyperparameters) -> Shapes:
    return dict.fromkeys(("attn_q_norm", "attn_k_norm"), (hp.key_dim,))


def _low_rank_query(hp: Hyperparameters, head_dim: int) -> Shapes:
    rank, inner = hp["attention.q_lora_rank"], hp.heads * head_dim
    return {"attn_q_a": (hp.hidden, rank), "attn_q_a_norm": (rank,), "attn_q_b": (rank, inner)}


def _latent_attention(hp: Hyperparameters) -> Shapes:
    rank, key, value = hp["attention.kv_lora_rank"], hp.key_dim, hp.value_dim
    if hp.is_mla:
        key, value = hp["attention.key_length_mla"], hp["attention.value_length_mla"]
    shapes: Shapes = {
        "attn_kv_a_mqa": (hp.hidden, rank + hp.rope_dim),
        "attn_kv_a_norm": (rank,),
        "attn_output": (hp.heads * value, hp.hidden),
    }
    if hp["attention.q_lora_rank"] and not hp.is_lite:
        shapes |= _low_rank_query(hp, key)
    else:
        shapes["attn_q"] = (hp.hidden, hp.heads * key)
    unrotated = key - hp.rope_dim
    if not hp.is_mla:
        return shapes | {"attn_kv_b": (rank, hp.heads * (unrotated + value))}
    return shapes | {"attn_k_b": (unrotated, rank, hp.heads), "attn_v_b": (rank, value, hp.heads)}


def _compressed_attention(hp: Hyperparameters) -> Shapes:
    groups, rank = hp["attention.output_group_count"], hp["attention.output_lora_rank"]
    heads, size = hp["attention.indexer.head_count"], hp["attention.indexer.key_length"]
    shapes = _low_rank_query(hp, hp.key_dim) | {
        "attn_sinks": (hp.heads,),
        "attn_kv": (hp.hidden, hp.key_dim),
        "attn_kv_a_norm": (hp.key_dim,),
        "attn_output_a": Reshapable((hp.heads * hp.key_dim // groups, rank, groups)),
        "attn_output_b": (groups * rank, hp.hidden),
    }
    if hp.is_listed_in("attention.kv_source_layers"):
        shapes["attn_compressor_kv"] = (hp.hidden, hp.key_dim)
        shapes["attn_compressor_norm"] = (hp.key_dim,)
        shapes["indexer.attn_k"] = (hp.key_dim, size)
        shapes["indexer.k_norm"] = (size,)
        if hp.array("attention.compress_ratios")[hp.block or 0] > 1:
            shapes["attn_compressor_gate"] = (hp.hidden, hp.key_dim)
    if hp.is_listed_in("attention.indexer.source_layers"):
        shapes["indexer.attn_q_b"] = (hp["attention.q_lora_rank"], heads * size)
        shapes["indexer.proj"] = (hp.hidden, heads)
    return shapes


def _delta_net_or_attention(
    hp: Hyperparameters, qkv_gate: str = "", beta_alpha: str = ""
) -> Shapes:
    """Return a gated delta net for a recurrent block, and gated attention for any other block.

    `qkv_gate` and `beta_alpha` are the names of tensors that may each fuse two of the delta net's.
    """
    if not hp.is_recurrent:
        return _attention(hp, gated=True) | _qk_norms(hp)
    head, heads = hp["ssm.state_size"], hp["ssm.time_step_rank"]
    channels = head * (2 * hp["ssm.group_count"] + heads)
    return {
        **_fused_or_separate(hp, qkv_gate, hp.hidden, attn_qkv=channels, attn_gate=head * heads),
        **_fused_or_separate(hp, beta_alpha, hp.hidden, ssm_beta=heads, ssm_alpha=heads),
        "ssm_conv1d": (hp["ssm.conv_kernel"], channels),
        "ssm_dt.bias": (heads,),
        "ssm_a": (heads,),
        "ssm_norm": (head,),
        "ssm_out": (head * heads, hp.hidden),
    }


# Feed-forward networks


def _ffn(hp: Hyperparameters, width: int, suffix: str = "", *experts: int) -> Shapes:
    return {
        f"ffn_gate{suffix}": (hp.hidden, width, *experts),
        f"ffn_up{suffix}": (hp.hidden, width, *experts),
        f"ffn_down{suffix}": (width, hp.hidden, *experts),
    }


def _experts(hp: Hyperparameters, width: int, *, may_fuse: bool = False) -> Shapes:
    shapes = {"ffn_gate_inp": (hp.hidden, hp.experts), **_ffn(hp, width, "_exps", hp.experts)}
    if may_fuse and hp.has_tensor("ffn_gate_up_exps"):
        del shapes["ffn_gate_exps"], shapes["ffn_up_exps"]
        shapes["ffn_gate_up_exps"] = (hp.hidden, 2 * width, hp.experts)
    return shapes


def _shared_experts(hp: Hyperparameters) -> Shapes:
    return _ffn(hp, hp.expert_dim * hp["expert_shared_count"], "_shexp")


def _qwen_experts(hp: Hyperparameters) -> Shapes:
    """Return the routed experts, and one shared expert with a gate of its own."""
    shapes = _experts(hp, hp.expert_dim, may_fuse=True)
    shapes |= _ffn(hp, hp["expert_shared_feed_forward_length"] or hp.ffn_dim, "_shexp")
    return shapes | {"ffn_gate_inp_shexp": (hp.hidden,)}


# Hyper-connections, which mix several residual streams


def _low_rank_mixer(hp: Hyperparameters, name: str, *, injects: bool = False) -> Shapes:
    total_width, rank = hp.hidden * hp.streams, hp["hyper_connection.low_rank"]
    shapes: Shapes = {
        f"{name}_norm": Reshapable((hp.hidden, hp.streams)),
        f"{name}_up": (rank, total_width),
    }
    if not injects:
        return shapes | {f"{name}_down": (total_width, rank)}
    rows = {f"{name}_down": rank, f"{name}_inject": hp.streams}
    return shapes | _fused_or_separate(hp, f"{name}_down_inject", total_width, **rows)


def _sinkhorn_mixer(hp: Hyperparameters, name: str) -> Shapes:
    total_width, mixes = hp.hidden * hp.streams, (2 + hp.streams) * hp.streams
    return {f"{name}_fn": (total_width, mixes), f"{name}_base": (mixes,), f"{name}_scale": (3,)}


# The architectures


def mtp(hp: Hyperparameters) -> Shapes:
    """Return the tensors that a multi-token prediction block has in addition to a normal block."""
    return {
        "nextn.eh_proj": (2 * hp.hidden, hp.hidden),
        **_norms(hp, "nextn.enorm", "nextn.hnorm", "nextn.shared_head_norm?"),
        "nextn.embed_tokens?": (hp.hidden, hp.vocab_size),
        "nextn.shared_head_head?": (hp.hidden, hp.vocab_size),
    }


def llama(hp: Hyperparameters, shared_width: int = 0) -> Shapes:
    shapes = _norms(hp, "attn_norm", "ffn_norm", "attn_output.bias?") | _attention(hp)
    if not hp.experts:
        return shapes | _ffn(hp, hp.ffn_dim) | _optional(_biases(_ffn(hp, hp.ffn_dim)))
    shapes |= _experts(hp, hp.ffn_dim) | (_ffn(hp, shared_width, "_shexp") if shared_width else {})
    shapes["ffn_gate_exps?"] = shapes.pop("ffn_gate_exps")
    return shapes


def llama_outer(hp: Hyperparameters) -> Shapes:
    scaling = hp.model.parameters.text("rope.scaling.type", "")
    return outer(hp) | rope_factors(hp, long=scaling == "longrope")


def qwen2(hp: Hyperparameters) -> Shapes:
    return _norms(hp, "attn_norm", "ffn_norm") | _attention(hp) | _ffn(hp, hp.ffn_dim)


def qwen3(hp: Hyperparameters) -> Shapes:
    return qwen2(hp) | _qk_norms(hp)


def qwen3_outer(hp: Hyperparameters) -> Shapes:
    labels = hp.model.parameters.texts("classifier.output_labels", [])
    return outer(hp) | {"cls.output?": (hp.hidden, len(labels) or 1)} | projection(hp, "dense_2")


def qwen3moe(hp: Hyperparameters) -> Shapes:
    shapes = _norms(hp, "attn_norm", "ffn_norm") | _attention(hp) | _qk_norms(hp)
    return shapes | _experts(hp, hp.expert_dim)


def qwen3next(hp: Hyperparameters) -> Shapes:
    shapes = _delta_net_or_attention(hp, "ssm_in")
    if hp.is_recurrent:
        if hp.has_tensor("attn_qkv"):  # If ssm_in is present too, llama.cpp loads but ignores it.
            shapes |= _delta_net_or_attention(hp)
        del shapes["ssm_beta"], shapes["ssm_alpha"]
        shapes["ssm_ba"] = (hp.hidden, 2 * hp["ssm.time_step_rank"])
    return shapes | _norms(hp, "attn_norm", "post_attention_norm") | _qwen_experts(hp)


def qwen35(hp: Hyperparameters) -> Shapes:
    attention = _delta_net_or_attention(hp, "attn_qkv_gate", "ssm_beta_alpha")
    return _norms(hp, "attn_norm", "post_attention_norm") | attention | _ffn(hp, hp.ffn_dim)


def qwen35moe(hp: Hyperparameters) -> Shapes:
    attention = _delta_net_or_attention(hp)
    return _norms(hp, "attn_norm", "post_attention_norm") | attention | _qwen_experts(hp)


def qwen4exp(hp: Hyperparameters) -> Shapes:
    shapes = _low_rank_mixer(hp, "hc_attn", injects=True)
    shapes |= _delta_net_or_attention(hp, "attn_qkv_gate", "ssm_beta_alpha")
    if not hp.is_recurrent:
        heads, size = hp["attention.indexer.head_count"], hp["attention.indexer.key_length"]
        shapes["indexer.q_proj"] = (hp.hidden, heads * size)
        shapes["indexer.k_proj"] = (hp.hidden, size)
        shapes["indexer.q_norm"] = shapes["indexer.k_norm"] = (size,)
    if hp.is_listed_in("ple.layers"):
        shapes["ple_key"] = (hp.hidden, hp.hidden * hp.streams)
        shapes["ple_value"] = (hp.hidden, hp.hidden)
        shapes["ple_conv1d"] = (hp["ple.conv_kernel"], hp.hidden * hp.streams)
        for name in ("ple_norm_key", "ple_norm_query", "ple_norm_conv"):
            shapes[name] = Reshapable((hp.hidden, hp.streams))
    return shapes | _low_rank_mixer(hp, "hc_ffn", injects=True) | _qwen_experts(hp)


def qwen4exp_outer(hp: Hyperparameters) -> Shapes:
    scale: Shapes = {"per_layer_token_embd.scale?": (1,)} if hp.has_ngram_table() else {}
    return _embeddings(hp) | _low_rank_mixer(hp, "output_hc") | ngram_table(hp) | scale


def qwen4exp_mtp(hp: Hyperparameters) -> Shapes:
    return {
        "nextn.eh_proj": (2 * hp.hidden, hp.hidden),
        "nextn.enorm": (hp.hidden,),
        "nextn.hnorm": Reshapable((hp.hidden, hp.streams)),
        **_low_rank_mixer(hp, "nextn.hc_head"),
    }


def deepseek2(hp: Hyperparameters) -> Shapes:
    shapes = _norms(hp, "attn_norm", "ffn_norm") | _latent_attention(hp)
    if not hp.has_experts:
        return shapes | _ffn(hp, hp.ffn_dim)
    shapes |= _experts(hp, hp["expert_feed_forward_length"], may_fuse=True)
    return shapes | {"exp_probs_b.bias?": (hp.experts,)} | _shared_experts(hp)


def deepseek41(hp: Hyperparameters) -> Shapes:
    shapes = _norms(hp, "attn_norm", "ffn_norm")
    if hp.is_listed_in("ple.layers"):
        rows = (hp["ple.ngram_size"] - 1) * hp["ple.heads_per_ngram"]
        gathered = rows * hp["embedding_length_per_layer_input"]
        shapes["engram_kv"] = (gathered, hp.hidden * (hp.streams + 1))
        shapes["engram_gate"] = (hp.hidden, hp.streams)
    shapes |= _sinkhorn_mixer(hp, "hc_attn") | _compressed_attention(hp)
    shapes |= _sinkhorn_mixer(hp, "hc_ffn") | _experts(hp, hp["expert_feed_forward_length"])
    shapes["exp_probs_b.bias"] = shapes["exp_probs_b_vl.bias?"] = (hp.experts,)
    return shapes | _shared_experts(hp)


def glm4moe(hp: Hyperparameters) -> Shapes:
    shapes = _norms(hp, "attn_norm", "post_attention_norm") | _attention(hp)
    shapes |= _optional(_qk_norms(hp))
    if not hp.has_experts:
        return shapes | _ffn(hp, hp.ffn_dim)
    shapes |= _experts(hp, hp.expert_dim) | {"exp_probs_b.bias": (hp.experts,)}
    return shapes | (_shared_experts(hp) if hp["expert_shared_count"] else {})


def gpt_oss(hp: Hyperparameters) -> Shapes:
    experts = _experts(hp, hp["expert_feed_forward_length"])
    shapes = _norms(hp, "attn_norm", "post_attention_norm", "attn_output.bias") | _attention(hp)
    return shapes | {"attn_sinks": (hp.heads,)} | experts | _biases(experts)


def gemma3(hp: Hyperparameters) -> Shapes:
    return qwen3(hp) | _norms(hp, "post_attention_norm", "post_ffw_norm")


def phi3(hp: Hyperparameters) -> Shapes:
    ffn: Shapes = {"ffn_up": (hp.hidden, 2 * hp.ffn_dim), "ffn_down": (hp.ffn_dim, hp.hidden)}
    return _norms(hp, "attn_norm", "ffn_norm") | _attention(hp) | ffn
