"""The tensors that architectures are made of, with their shapes in ggml's order.

A name leaves out `blk.N.` and `.weight`. One that ends in `?` is optional.
"""

from ggufkit.container.tensors import TABLE
from ggufkit.llamacpp.hyperparameters import Hyperparameters

Shapes = dict[str, tuple[int, ...]]


class Reshaped(tuple[int, ...]):
    """Any shape with as many values will do."""


def norms(s: Hyperparameters, *names: str) -> Shapes:
    return dict.fromkeys(names, (s.hidden,))


def either(s: Hyperparameters, joined: Shapes, apart: Shapes) -> Shapes:
    """A file holds some matrices as one tensor, or apart, but never both ways."""
    return joined if s.has(next(iter(joined))) else apart


def stacked(s: Hyperparameters, name: str, width: int, **rows: int) -> Shapes:
    apart: Shapes = {part: (width, count) for part, count in rows.items()}
    return either(s, {name: (width, sum(rows.values()))}, apart)


# Outside the blocks


def embeddings(s: Hyperparameters, *, may_tie: bool = True) -> Shapes:
    return dict.fromkeys(("token_embd", "output" + "?" * may_tie), (s.hidden, s.vocabulary))


def ends(s: Hyperparameters, *, may_tie: bool = True) -> Shapes:
    return embeddings(s, may_tie=may_tie) | norms(s, "output_norm")


def rope_factors(s: Hyperparameters, *, long: bool) -> Shapes:
    names = ("rope_factors_long?", "rope_factors_short?") if long else ("rope_freqs?",)
    return dict.fromkeys(names, (s.rotated // 2,))


def projection(s: Hyperparameters, name: str) -> Shapes:
    size = s["embedding_length_out"] or s.hidden
    return {f"{name}?": (s.hidden, size), f"{name}.bias?": (size,)}


def classifier(s: Hyperparameters) -> Shapes:
    labels = s.model.parameters.texts("classifier.output_labels", [])
    return {"cls.output?": (s.hidden, len(labels) or 1)}


def table(s: Hyperparameters) -> Shapes:
    """Optional, as `--ple` can supply it. Its rows are for the hash keys to judge."""
    if not s.items("ple.layers"):
        return {}
    rows = s.model.tensors[TABLE].shape[1:2] if TABLE in s.model.tensors else ()
    return {"per_layer_token_embd?": (s["embedding_length_per_layer_input"], *rows)}


# Attention


def attention(s: Hyperparameters, *, gated: bool = False) -> Shapes:
    """A gate doubles the query."""
    inner = s.heads * s.key
    rows = {"attn_q": inner * (1 + gated), "attn_k": s.groups * s.key, "attn_v": s.groups * s.value}
    biases: Shapes = {f"{name}.bias?": (count,) for name, count in rows.items()}
    if s.has("attn_qkv"):
        biases = either(s, {"attn_qkv.bias": (sum(rows.values()),)}, biases)
    return stacked(s, "attn_qkv", s.hidden, **rows) | biases | {"attn_output": (inner, s.hidden)}


def head_norms(s: Hyperparameters, mark: str = "") -> Shapes:
    return {f"attn_{part}_norm{mark}": (s.key,) for part in "qk"}


def low_rank_query(s: Hyperparameters, head: int) -> Shapes:
    rank = s["attention.q_lora_rank"]
    return {
        "attn_q_a": (s.hidden, rank),
        "attn_q_a_norm": (rank,),
        "attn_q_b": (rank, s.heads * head),
    }


def latent_attention(s: Hyperparameters) -> Shapes:
    rank, key, value = s["attention.kv_lora_rank"], s.key, s.value
    if s.is_latent:
        key, value = s["attention.key_length_mla"], s["attention.value_length_mla"]
    shapes: Shapes = {
        "attn_kv_a_mqa": (s.hidden, rank + s.rotated),
        "attn_kv_a_norm": (rank,),
        "attn_output": (s.heads * value, s.hidden),
    }
    if s["attention.q_lora_rank"] and not s.is_lite:
        shapes |= low_rank_query(s, key)
    else:
        shapes["attn_q"] = (s.hidden, s.heads * key)
    if not s.is_latent:
        return shapes | {"attn_kv_b": (rank, s.heads * (key - s.rotated + value))}
    return shapes | {
        "attn_k_b": (key - s.rotated, rank, s.heads),
        "attn_v_b": (rank, value, s.heads),
    }


def indexer(s: Hyperparameters) -> Shapes:
    heads, size = s["attention.indexer.head_count"], s["attention.indexer.key_length"]
    return {
        "indexer.q_proj": (s.hidden, heads * size),
        "indexer.k_proj": (s.hidden, size),
        "indexer.q_norm": (size,),
        "indexer.k_norm": (size,),
    }


def compressed_attention(s: Hyperparameters) -> Shapes:
    groups, rank = s["attention.output_group_count"], s["attention.output_lora_rank"]
    heads, size = s["attention.indexer.head_count"], s["attention.indexer.key_length"]
    shapes = low_rank_query(s, s.key) | {
        "attn_sinks": (s.heads,),
        "attn_kv": (s.hidden, s.key),
        "attn_kv_a_norm": (s.key,),
        "attn_output_a": Reshaped((s.heads * s.key // groups, rank, groups)),
        "attn_output_b": (groups * rank, s.hidden),
    }
    if s.among("attention.kv_source_layers"):
        shapes |= {
            "attn_compressor_kv": (s.hidden, s.key),
            "attn_compressor_norm": (s.key,),
            "indexer.attn_k": (s.key, size),
            "indexer.k_norm": (size,),
        }
        if s.items("attention.compress_ratios")[s.block or 0] > 1:
            shapes["attn_compressor_gate"] = (s.hidden, s.key)
    if s.among("attention.indexer.source_layers"):
        shapes["indexer.attn_q_b"] = (s["attention.q_lora_rank"], heads * size)
        shapes["indexer.proj"] = (s.hidden, heads)
    return shapes


def delta_net(s: Hyperparameters, inputs: str, rates: str) -> Shapes:
    """`inputs` and `rates` name the tensors that may stand for two each, if any may."""
    head, heads = s["ssm.state_size"], s["ssm.time_step_rank"]
    mixed = head * (2 * s["ssm.group_count"] + heads)
    return {
        **stacked(s, inputs, s.hidden, attn_qkv=mixed, attn_gate=head * heads),
        **stacked(s, rates, s.hidden, ssm_beta=heads, ssm_alpha=heads),
        "ssm_conv1d": (s["ssm.conv_kernel"], mixed),
        "ssm_dt.bias": (heads,),
        "ssm_a": (heads,),
        "ssm_norm": (head,),
        "ssm_out": (head * heads, s.hidden),
    }


# Feed-forward


def dense(s: Hyperparameters, width: int, ending: str = "", *experts: int) -> Shapes:
    return {
        f"ffn_gate{ending}": (s.hidden, width, *experts),
        f"ffn_up{ending}": (s.hidden, width, *experts),
        f"ffn_down{ending}": (width, s.hidden, *experts),
    }


def biases_of(matrices: Shapes, mark: str = "") -> Shapes:
    return {f"{name}.bias{mark}": shape[1:] for name, shape in matrices.items()}


def routed(s: Hyperparameters, width: int, *, may_join: bool = False) -> Shapes:
    shapes = {"ffn_gate_inp": (s.hidden, s.experts), **dense(s, width, "_exps", s.experts)}
    if may_join and s.has("ffn_gate_up_exps"):
        del shapes["ffn_gate_exps"], shapes["ffn_up_exps"]
        shapes["ffn_gate_up_exps"] = (s.hidden, 2 * width, s.experts)
    return shapes


def counted_shared_experts(s: Hyperparameters) -> Shapes:
    return dense(s, s.expert_width * s["expert_shared_count"], "_shexp")


def experts_with_a_gated_shared_one(s: Hyperparameters) -> Shapes:
    shared = dense(s, s["expert_shared_feed_forward_length"] or s.width, "_shexp")
    return routed(s, s.expert_width, may_join=True) | shared | {"ffn_gate_inp_shexp": (s.hidden,)}


# Several residual streams, and n-grams


def mixer(s: Hyperparameters, name: str, *, injects: bool = False) -> Shapes:
    wide, rank = s.hidden * s.streams, s["hyper_connection.low_rank"]
    shapes: Shapes = {f"{name}_norm": Reshaped((s.hidden, s.streams)), f"{name}_up": (rank, wide)}
    if not injects:
        return shapes | {f"{name}_down": (wide, rank)}
    rows = {f"{name}_down": rank, f"{name}_inject": s.streams}
    return shapes | stacked(s, f"{name}_down_inject", wide, **rows)


def sinkhorn_mixer(s: Hyperparameters, name: str) -> Shapes:
    mixes = (2 + s.streams) * s.streams
    return {
        f"{name}_fn": (s.streams * s.hidden, mixes),
        f"{name}_base": (mixes,),
        f"{name}_scale": (3,),
    }


def ngram_module(s: Hyperparameters) -> Shapes:
    wide, names = s.hidden * s.streams, ("ple_norm_key", "ple_norm_query", "ple_norm_conv")
    return {
        "ple_key": (s.hidden, wide),
        "ple_value": (s.hidden, s.hidden),
        "ple_conv1d": (s["ple.conv_kernel"], wide),
        **dict.fromkeys(names, Reshaped((s.hidden, s.streams))),
    }


def engram(s: Hyperparameters) -> Shapes:
    heads = (s["ple.ngram_size"] - 1) * s["ple.heads_per_ngram"]
    gathered = heads * s["embedding_length_per_layer_input"]
    return {
        "engram_kv": (gathered, s.hidden * (s.streams + 1)),
        "engram_gate": (s.hidden, s.streams),
    }


# What a block that predicts further tokens has besides


def next_token(s: Hyperparameters) -> Shapes:
    return {
        "nextn.eh_proj": (2 * s.hidden, s.hidden),
        **norms(s, "nextn.enorm", "nextn.hnorm", "nextn.shared_head_norm?"),
        "nextn.embed_tokens?": (s.hidden, s.vocabulary),
        "nextn.shared_head_head?": (s.hidden, s.vocabulary),
    }


def next_token_of_streams(s: Hyperparameters) -> Shapes:
    return {
        "nextn.eh_proj": (2 * s.hidden, s.hidden),
        "nextn.enorm": (s.hidden,),
        "nextn.hnorm": Reshaped((s.hidden, s.streams)),
        **mixer(s, "nextn.hc_head"),
    }
