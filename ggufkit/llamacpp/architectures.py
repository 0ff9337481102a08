"""The architectures whose every key and tensor is known: one row for each."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from ggufkit.llamacpp import hyperparameters
from ggufkit.llamacpp import shapes as parts
from ggufkit.llamacpp.hyperparameters import Hyperparameters, Limits
from ggufkit.llamacpp.shapes import Shapes, attention, dense, ends, head_norms, norms, routed

Part = Callable[[Hyperparameters], Shapes]


@dataclass(frozen=True)
class Architecture:
    """Keys are under the architecture's name, parted by spaces, and beside the common ones."""

    block: Part
    limits: Limits
    required: str = ""
    optional: str = ""
    required_if: Mapping[str, Callable[[Hyperparameters], object]] = field(default_factory=dict)
    outside: Part = ends
    next_token: Part | None = None  # what an MTP block adds, if it can have any

    @property
    def keys(self) -> list[str]:
        """All that it reads."""
        return [*self.needs, *" ".join((self.optional, *self.required_if)).split()]

    @property
    def needs(self) -> list[str]:
        return ["attention.layer_norm_rms_epsilon", *self.required.split()]


def _llama_ends(s: Hyperparameters) -> Shapes:
    long = s.model.parameters.text("rope.scaling.type", "") == "longrope"
    return ends(s) | parts.rope_factors(s, long=long)


def _llama(s: Hyperparameters, shared: int = 0) -> Shapes:
    shapes = norms(s, "attn_norm", "ffn_norm", "attn_output.bias?") | attention(s)
    if not s.experts:
        return shapes | dense(s, s.width) | parts.biases_of(dense(s, s.width), "?")
    shapes |= routed(s, s.width) | (dense(s, shared, "_shexp") if shared else {})
    shapes["ffn_gate_exps?"] = shapes.pop("ffn_gate_exps")
    return shapes


def _qwen2(s: Hyperparameters) -> Shapes:
    return norms(s, "attn_norm", "ffn_norm") | attention(s) | dense(s, s.width)


def _qwen3(s: Hyperparameters) -> Shapes:
    return _qwen2(s) | head_norms(s)


def _qwen3moe(s: Hyperparameters) -> Shapes:
    mixing = attention(s) | head_norms(s)
    return norms(s, "attn_norm", "ffn_norm") | mixing | routed(s, s.expert_width)


def _gemma3(s: Hyperparameters) -> Shapes:
    return _qwen3(s) | norms(s, "post_attention_norm", "post_ffw_norm")


def _phi3(s: Hyperparameters) -> Shapes:
    joined: Shapes = {"ffn_up": (s.hidden, 2 * s.width), "ffn_down": (s.width, s.hidden)}
    return norms(s, "attn_norm", "ffn_norm") | attention(s) | joined


def _gpt_oss(s: Hyperparameters) -> Shapes:
    experts = routed(s, s["expert_feed_forward_length"])
    shapes = norms(s, "attn_norm", "post_attention_norm", "attn_output.bias") | attention(s)
    return shapes | {"attn_sinks": (s.heads,)} | experts | parts.biases_of(experts)


def _glm4moe(s: Hyperparameters) -> Shapes:
    shapes = norms(s, "attn_norm", "post_attention_norm") | attention(s) | head_norms(s, "?")
    if not s.is_routed:
        return shapes | dense(s, s.width)
    shapes |= routed(s, s.expert_width) | {"exp_probs_b.bias": (s.experts,)}
    return shapes | (parts.counted_shared_experts(s) if s["expert_shared_count"] else {})


def _deepseek2(s: Hyperparameters) -> Shapes:
    shapes = norms(s, "attn_norm", "ffn_norm") | parts.latent_attention(s)
    if not s.is_routed:
        return shapes | dense(s, s.width)
    shapes |= routed(s, s["expert_feed_forward_length"], may_join=True)
    return shapes | {"exp_probs_b.bias?": (s.experts,)} | parts.counted_shared_experts(s)


def _hybrid(s: Hyperparameters, inputs: str = "", rates: str = "") -> Shapes:
    if s.is_recurrent:
        return parts.delta_net(s, inputs, rates)
    return attention(s, gated=True) | head_norms(s)


def _qwen3next(s: Hyperparameters) -> Shapes:
    shapes = _hybrid(s, "ssm_in")
    if s.is_recurrent:
        del shapes["ssm_beta"], shapes["ssm_alpha"]
        if s.has("ssm_in") and s.has("attn_qkv"):  # It loads both forms, and runs the newer one.
            shapes |= {n: shape for n, shape in _hybrid(s).items() if n.startswith("attn_")}
        shapes["ssm_ba"] = (s.hidden, 2 * s["ssm.time_step_rank"])
    shapes |= norms(s, "attn_norm", "post_attention_norm")
    return shapes | parts.experts_with_a_gated_shared_one(s)


def _qwen35(s: Hyperparameters) -> Shapes:
    mixing = _hybrid(s, "attn_qkv_gate", "ssm_beta_alpha")
    return norms(s, "attn_norm", "post_attention_norm") | mixing | dense(s, s.width)


def _qwen35moe(s: Hyperparameters) -> Shapes:
    shapes = norms(s, "attn_norm", "post_attention_norm") | _hybrid(s)
    return shapes | parts.experts_with_a_gated_shared_one(s)


def _qwen4exp_ends(s: Hyperparameters) -> Shapes:
    scale: Shapes = {"per_layer_token_embd.scale?": (1,)} if parts.table(s) else {}
    return parts.embeddings(s) | parts.mixer(s, "output_hc") | parts.table(s) | scale


def _qwen4exp(s: Hyperparameters) -> Shapes:
    return {
        **parts.mixer(s, "hc_attn", injects=True),
        **_hybrid(s, "attn_qkv_gate", "ssm_beta_alpha"),
        **({} if s.is_recurrent else parts.indexer(s)),
        **(parts.ngram_module(s) if s.among("ple.layers") else {}),
        **parts.mixer(s, "hc_ffn", injects=True),
        **parts.experts_with_a_gated_shared_one(s),
    }


def _deepseek41(s: Hyperparameters) -> Shapes:
    return {
        **norms(s, "attn_norm", "ffn_norm"),
        **(parts.engram(s) if s.among("ple.layers") else {}),
        **parts.sinkhorn_mixer(s, "hc_attn"),
        **parts.compressed_attention(s),
        **parts.sinkhorn_mixer(s, "hc_ffn"),
        **routed(s, s["expert_feed_forward_length"]),
        **dict.fromkeys(("exp_probs_b.bias", "exp_probs_b_vl.bias?"), (s.experts,)),
        **parts.counted_shared_experts(s),
    }


_SSM = "ssm.conv_kernel ssm.inner_size ssm.state_size ssm.time_step_rank ssm.group_count"
_HYBRID = "attention.recurrent_layers full_attention_interval"
_WIDTHS = "expert_feed_forward_length expert_shared_feed_forward_length"
_ROUTER = "expert_weights_scale expert_weights_norm expert_gating_func"
_WINDOW = "attention.sliding_window_pattern rope.freq_base_swa"
_INDEXER = "attention.indexer.head_count attention.indexer.key_length attention.indexer.top_k"
_HASH = """ple.ngram_size ple.heads_per_ngram ple.layer_multipliers ple.head_offsets
    ple.head_vocab_sizes embedding_length_per_layer_input"""
_LLAMA = Architecture(_llama, hyperparameters.ALL_ROTATED, outside=_llama_ends)

ARCHITECTURES = {
    "llama": replace(_LLAMA, optional="vocab_size"),
    "granitemoe": replace(
        _LLAMA,
        block=lambda s: _llama(s, s["expert_shared_feed_forward_length"]),
        required="logit_scale",
        optional="residual_scale embedding_scale attention.scale expert_shared_feed_forward_length",
    ),
    "qwen2": Architecture(
        _qwen2,
        {**hyperparameters.ALL_ROTATED, **hyperparameters.FULL_WIDTH},
        outside=lambda s: ends(s) | {"output.bias?": (s.vocabulary,)},
    ),
    "qwen3": Architecture(
        _qwen3,
        hyperparameters.ALL_ROTATED,
        outside=lambda s: ends(s) | parts.classifier(s) | parts.projection(s, "dense_2"),
    ),
    "qwen3moe": Architecture(
        _qwen3moe,
        {**hyperparameters.ALL_ROTATED, **hyperparameters.EXPERTS},
        optional="expert_feed_forward_length",
    ),
    "gemma3": Architecture(
        _gemma3,
        hyperparameters.EQUAL_HEADS,
        optional=f"attention.sliding_window {_WINDOW} final_logit_softcapping",
    ),
    "phi3": Architecture(
        _phi3,
        {**hyperparameters.EQUAL_HEADS, **hyperparameters.FULL_WIDTH},
        optional="attention.sliding_window",
        outside=lambda s: ends(s) | parts.rope_factors(s, long=True),
    ),
    "gpt-oss": Architecture(
        _gpt_oss,
        {**hyperparameters.ALL_ROTATED, **hyperparameters.EXPERTS},
        required="expert_feed_forward_length attention.sliding_window",
        optional=_WINDOW,
        outside=lambda s: ends(s, may_tie=False),
    ),
    "glm4moe": Architecture(
        _glm4moe,
        {**hyperparameters.EQUAL_HEADS, **hyperparameters.EXPERTS, **hyperparameters.GATING},
        required="expert_feed_forward_length expert_shared_count",
        optional=f"rope.dimension_sections leading_dense_block_count {_ROUTER}",
        next_token=parts.next_token,
    ),
    "deepseek2": Architecture(
        _deepseek2,
        {**hyperparameters.LATENT, **hyperparameters.GATING},
        required="attention.kv_lora_rank expert_feed_forward_length expert_shared_count",
        optional=f"""vocab_size leading_dense_block_count {_ROUTER} attention.key_length_mla
            attention.value_length_mla rope.scaling.yarn_log_multiplier attention.temperature_scale
            attention.temperature_length""",
        required_if={"attention.q_lora_rank": lambda s: not s.is_lite},
        next_token=parts.next_token,
    ),
    "qwen3next": Architecture(
        _qwen3next,
        {**hyperparameters.DELTA_NET, **hyperparameters.EXPERTS},
        required=_SSM,
        optional=f"{_HYBRID} {_WIDTHS}",
        next_token=parts.next_token,
    ),
    "qwen35": Architecture(
        _qwen35,
        {**hyperparameters.DELTA_NET, **hyperparameters.SECTIONS},
        required=f"{_SSM} rope.dimension_sections",
        optional=_HYBRID,
        outside=lambda s: ends(s) | parts.projection(s, "cls.output"),
        next_token=parts.next_token,
    ),
    "qwen35moe": Architecture(
        _qwen35moe,
        {**hyperparameters.DELTA_NET, **hyperparameters.SECTIONS, **hyperparameters.EXPERTS},
        required=f"{_SSM} rope.dimension_sections",
        optional=f"{_HYBRID} {_WIDTHS}",
        next_token=parts.next_token,
    ),
    "qwen4exp": Architecture(
        _qwen4exp,
        {
            **hyperparameters.DELTA_NET,
            **hyperparameters.SECTIONS,
            **hyperparameters.EXPERTS,
            **hyperparameters.SPARSE,
        },
        required=f"""{_SSM} {_INDEXER} rope.dimension_sections hyper_connection.count
            hyper_connection.low_rank""",
        optional=f"{_HYBRID} {_WIDTHS} attention.compress_ratios ple.layers ple.image_token_id",
        required_if={f"{_HASH} ple.conv_kernel ple.eos_token_id": lambda s: s.items("ple.layers")},
        outside=_qwen4exp_ends,
        next_token=parts.next_token_of_streams,
    ),
    "deepseek41": Architecture(
        _deepseek41,
        {**hyperparameters.COMPRESSED, **hyperparameters.EXPERTS},
        required=f"""{_INDEXER} {_ROUTER} expert_feed_forward_length expert_shared_count
            swiglu_clamp_exp hash_layer_count attention.q_lora_rank attention.sliding_window
            attention.output_group_count attention.output_lora_rank attention.compress_ratios
            attention.compress_rope_freq_base attention.kv_source_layers
            attention.indexer.source_layers hyper_connection.count hyper_connection.epsilon
            hyper_connection.sinkhorn_iterations""",
        optional="swiglu_clamp_shexp ple.layers attention.indexer.candidate_source_layer",
        required_if={
            f"{_HASH} engram.pad_token_id engram.token_map": lambda s: s.items("ple.layers"),
            "attention.indexer.candidate_top_k_blocks attention.indexer.candidate_block_size": (
                lambda s: s.get("attention.indexer.candidate_source_layer", -1) >= 0
            ),
        },
        outside=lambda s: ends(s, may_tie=False) | parts.table(s),
    ),
}
