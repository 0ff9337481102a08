"""A table of what ggufkit knows about each of llama.cpp's architectures.

An entry states only how an architecture differs from a plain transformer, so every field is
optional. A model can be copied, split and quantized even if its architecture has no entry.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, Flag, auto
from typing import Literal

from ggufkit.container.metadata import Keys, value_or
from ggufkit.container.model import Structure
from ggufkit.llamacpp import shapes
from ggufkit.llamacpp.hyperparameters import (
    DEEPSEEK41,
    DELTA_NET,
    DUMMY_EXPERT,
    EQUAL_KEY_AND_VALUE,
    EXPERTS,
    FULL_ROPE,
    GATING,
    HEADS_FILL_EMBEDDING,
    MLA,
    QWEN4EXP,
    ROPE_SECTIONS,
    Condition,
    Hyperparameters,
    Limits,
)

Role = Literal["text", "encoder", "draft", "diffusion", "speech", "projector", "control vector"]


class Quirk(Flag):
    """Exemptions from the rules of `validate`, for architectures whose valid files break them."""

    NONE = 0
    PADDED_VOCABULARY = auto()  # The embeddings and the output have more rows than tokens.
    OTHER_OUTPUT = auto()  # The output matrix predicts something other than tokens.
    OTHER_EMBEDDING_WIDTH = auto()  # The embeddings are not `embedding_length` wide.
    NO_EMBEDDINGS = auto()  # token_embd.weight may be absent.
    EMPTY_BLOCKS = auto()  # A block may have no tensors.


class Recurrence(Enum):
    """The rule that selects which blocks have a recurrent state instead of attention."""

    WITH_ATTENTION = auto()  # Every block has attention, plus a state if the metadata defines one.
    ALL_BLOCKS = auto()
    BY_INTERVAL = auto()  # all blocks but the last of every `full_attention_interval`
    NO_KV_HEADS = auto()  # the blocks whose KV head count is 0
    NO_KV_HEADS_OR_FFN = auto()  # the same, but an FFN block has neither a state nor attention


@dataclass(frozen=True)
class SlidingWindow:
    """Which blocks use sliding-window attention, and the size of the window.

    Unless the metadata lists those blocks, they are all but one of every `period` blocks, or all
    blocks if `period` is 0. Chunked attention counts too, since it is cached in the same way.
    """

    period: int = 1
    full_first: bool = False  # The full-attention block is the first of its period, not the last.
    default: int = 0  # the window in tokens, if the metadata gives none
    fixed: int = 0  # the window in tokens, overriding any nonzero size in the metadata
    only_at_layers: int = 0  # If set, only models with this many layers use windows.


@dataclass(frozen=True)
class Indexer:
    """Sparse attention's extra cache: a small key per token, used to pick tokens to attend to."""

    vectors: int = 1  # cached per token, each of `attention.indexer.key_length` elements
    with_value: bool = False  # whether llama.cpp also allocates one head of values
    header_may_list: bool = True  # whether `attention.indexer.types` says which blocks have one
    in_block: Callable[[Keys, int], bool] = lambda keys, block: True  # the rule without that key


@dataclass(frozen=True)
class Architecture:
    """How llama.cpp loads, quantizes and allocates a context for one architecture.

    Metadata keys are written without the `<architecture>.` prefix, and separated by whitespace.
    """

    runner: str = ""  # the module in ggufkit/runner/architectures that implements it, if any
    # An encoder has no head that predicts a token. A draft reads another model's hidden states or
    # KV cache, so it cannot run alone.
    role: Role = "text"
    spec_type: str = "draft-mtp"  # llama-server's --spec-type, for a draft
    ngram_table: bool = False  # whether per_layer_token_embd is an n-gram table; Gemma's is not
    mask_takes_spaces: bool = False  # whether the token <mask> absorbs the spaces before it

    # What llama.cpp's loader requires. If `block_tensors` is None, only the names of tensors are
    # checked, and `required_keys` and `optional_keys` are ignored.
    block_tensors: shapes.ShapesOf | None = None
    mtp_tensors: shapes.ShapesOf | None = None  # what a multi-token prediction (MTP) block adds
    outer_tensors: shapes.ShapesOf = shapes.outer  # the tensors outside the blocks
    required_keys: str = ""
    optional_keys: str = ""
    keys_required_if: Mapping[str, Condition] = field(default_factory=dict)
    limits: Limits = field(default_factory=dict)
    mtp_may_be_absent: bool = False  # With no MTP tensors, `nextn_predict_layers` is ignored.
    quirks: Quirk = Quirk.NONE

    # Quantization. The regexes match tensors that stay in float, besides those in tensors.py.
    float_tensors: str = ""
    converter_float_tensors: str = ""  # llama.cpp's converter keeps these; llama-quantize does not.
    blocks_at_70b: int | None = None  # the block count at which llama-quantize's 70B rules apply

    # The context. By default each block caches a key and a value for every token.
    has_context: Callable[[Keys], bool] = lambda keys: True
    sliding: SlidingWindow | None = None
    mla: bool = False  # Only keys are cached, if the metadata has latent attention's head sizes.
    indexer: Indexer | None = None
    compressed_kv: bool = False  # Each sequence caches a window, plus compressed groups of tokens.
    recurrence: Recurrence = Recurrence.WITH_ATTENTION
    attention_interval: int = 4  # the default of `full_attention_interval`
    state: Literal["inkling", "lightning", "zaya"] | None = None  # its type, if no key implies it
    cached_blocks: int | None = None  # Only this many leading blocks have a cache; others share it.
    caches_mtp: bool = False  # MTP blocks have a cache even when nothing is drafted.
    router_cache: bool = False  # There is one more single-head cache, used to select an adapter.


def _glm_has_indexer(keys: Keys, block: int) -> bool:
    """From GLM-5.2, recognized by its context length, every four blocks share one indexer."""
    return keys.integer("context_length", 0) < 1 << 20 or block < 2 or block % 4 == 2


def _is_moe_block(keys: Keys, block: int) -> bool:
    return block >= keys.integer("leading_dense_block_count", 0)


# Groups of metadata keys that several entries share.
_SSM = "ssm.conv_kernel ssm.inner_size ssm.state_size ssm.time_step_rank ssm.group_count"
_HYBRID = "attention.recurrent_layers full_attention_interval"
_EXPERT_WIDTHS = "expert_feed_forward_length expert_shared_feed_forward_length"
_ROUTER = "expert_weights_scale expert_weights_norm expert_gating_func"
_WINDOW = "attention.sliding_window_pattern rope.freq_base_swa"
_INDEXER = "attention.indexer.head_count attention.indexer.key_length attention.indexer.top_k"
_NGRAM_HASH = """ple.ngram_size ple.heads_per_ngram ple.layer_multipliers ple.head_offsets
    ple.head_vocab_sizes embedding_length_per_layer_input"""

# Entries, and one regex of tensor names, that several architectures share.
_KIMI_INDEXER = r"indexer\.(attn_q_b|attn_k|proj)"
_NO_CONTEXT = Architecture(has_context=lambda keys: False)
_ENCODER = replace(_NO_CONTEXT, role="encoder")
_PADDED_DRAFT = Architecture(role="draft", quirks=Quirk.PADDED_VOCABULARY)
_SPARSE_MLA = Architecture(mla=True, indexer=Indexer())
_HYBRID_BY_KV_HEADS = Architecture(recurrence=Recurrence.NO_KV_HEADS)
_HYBRID_BY_INTERVAL = Architecture(recurrence=Recurrence.BY_INTERVAL)
_KDA = replace(_HYBRID_BY_KV_HEADS, mla=True)  # Kimi Delta Attention

# Architectures with identical entries share one dict key, separated by spaces.
_ENTRIES = {
    # ggufkit's runner implements these, and `validate` checks all their keys and tensors.
    "llama": Architecture(
        runner="llama",
        block_tensors=shapes.llama,
        outer_tensors=shapes.llama_outer,
        optional_keys="vocab_size",
        limits=FULL_ROPE,
        blocks_at_70b=80,
    ),
    "qwen2": Architecture(
        runner="llama",
        block_tensors=shapes.qwen2,
        outer_tensors=lambda hp: shapes.outer(hp) | {"output.bias?": (hp.vocab_size,)},
        limits=FULL_ROPE | HEADS_FILL_EMBEDDING,
        blocks_at_70b=80,
    ),
    "qwen3": Architecture(
        runner="llama",
        block_tensors=shapes.qwen3,
        outer_tensors=shapes.qwen3_outer,
        limits=FULL_ROPE,
    ),
    "qwen3moe": Architecture(
        runner="llama",
        block_tensors=shapes.qwen3moe,
        optional_keys="expert_feed_forward_length",
        limits=FULL_ROPE | EXPERTS,
    ),
    "granitemoe": Architecture(
        runner="llama",
        block_tensors=lambda hp: shapes.llama(hp, hp["expert_shared_feed_forward_length"]),
        outer_tensors=shapes.llama_outer,
        required_keys="logit_scale",
        optional_keys="""residual_scale embedding_scale attention.scale
            expert_shared_feed_forward_length""",
        limits=FULL_ROPE,
    ),
    "qwen3next": Architecture(
        runner="qwen3next",
        block_tensors=shapes.qwen3next,
        mtp_tensors=shapes.mtp,
        required_keys=_SSM,
        optional_keys=f"{_HYBRID} {_EXPERT_WIDTHS}",
        limits=DELTA_NET | EXPERTS,
        recurrence=Recurrence.BY_INTERVAL,
    ),
    "qwen35": Architecture(
        runner="qwen3next",
        block_tensors=shapes.qwen35,
        mtp_tensors=shapes.mtp,
        outer_tensors=lambda hp: shapes.outer(hp) | shapes.projection(hp, "cls.output"),
        required_keys=f"{_SSM} rope.dimension_sections",
        optional_keys=_HYBRID,
        limits=DELTA_NET | ROPE_SECTIONS,
        recurrence=Recurrence.BY_INTERVAL,
    ),
    "qwen35moe": Architecture(
        runner="qwen3next",
        block_tensors=shapes.qwen35moe,
        mtp_tensors=shapes.mtp,
        required_keys=f"{_SSM} rope.dimension_sections",
        optional_keys=f"{_HYBRID} {_EXPERT_WIDTHS}",
        limits=DELTA_NET | ROPE_SECTIONS | EXPERTS,
        recurrence=Recurrence.BY_INTERVAL,
    ),
    "qwen4exp": Architecture(
        runner="qwen4exp",
        ngram_table=True,
        block_tensors=shapes.qwen4exp,
        mtp_tensors=shapes.qwen4exp_mtp,
        outer_tensors=shapes.qwen4exp_outer,
        required_keys=f"""{_SSM} {_INDEXER} rope.dimension_sections hyper_connection.count
            hyper_connection.low_rank""",
        optional_keys=f"""{_HYBRID} {_EXPERT_WIDTHS} attention.compress_ratios ple.layers
            ple.image_token_id""",
        keys_required_if={
            f"{_NGRAM_HASH} ple.conv_kernel ple.eos_token_id": Hyperparameters.has_ngram_table
        },
        limits=DELTA_NET | ROPE_SECTIONS | EXPERTS | QWEN4EXP,
        recurrence=Recurrence.BY_INTERVAL,
        indexer=Indexer(vectors=2, header_may_list=False),
    ),
    "deepseek2": Architecture(
        runner="deepseek2",
        block_tensors=shapes.deepseek2,
        mtp_tensors=shapes.mtp,
        required_keys="attention.kv_lora_rank expert_feed_forward_length expert_shared_count",
        optional_keys=f"""vocab_size leading_dense_block_count {_ROUTER} attention.key_length_mla
            attention.value_length_mla rope.scaling.yarn_log_multiplier attention.temperature_scale
            attention.temperature_length""",
        keys_required_if={"attention.q_lora_rank": lambda hp: not hp.is_lite},
        limits=MLA | GATING,
        mla=True,
    ),
    "deepseek41": Architecture(
        runner="deepseek41",
        ngram_table=True,
        block_tensors=shapes.deepseek41,
        outer_tensors=lambda hp: shapes.outer(hp, may_tie=False) | shapes.ngram_table(hp),
        required_keys=f"""{_INDEXER} {_ROUTER} expert_feed_forward_length expert_shared_count
            swiglu_clamp_exp hash_layer_count attention.q_lora_rank attention.sliding_window
            attention.output_group_count attention.output_lora_rank attention.compress_ratios
            attention.compress_rope_freq_base attention.kv_source_layers
            attention.indexer.source_layers hyper_connection.count hyper_connection.epsilon
            hyper_connection.sinkhorn_iterations""",
        optional_keys="swiglu_clamp_shexp ple.layers attention.indexer.candidate_source_layer",
        keys_required_if={
            f"{_NGRAM_HASH} engram.pad_token_id engram.token_map": Hyperparameters.has_ngram_table,
            "attention.indexer.candidate_top_k_blocks attention.indexer.candidate_block_size": (
                lambda hp: hp.get("attention.indexer.candidate_source_layer", -1) >= 0
            ),
        },
        limits=DEEPSEEK41 | EXPERTS,
        mtp_may_be_absent=True,
        sliding=SlidingWindow(0),
        compressed_kv=True,
        caches_mtp=True,
    ),
    "glm4moe": Architecture(
        runner="glm4moe",
        block_tensors=shapes.glm4moe,
        mtp_tensors=shapes.mtp,
        required_keys="expert_feed_forward_length expert_shared_count",
        optional_keys=f"rope.dimension_sections leading_dense_block_count {_ROUTER}",
        limits=EQUAL_KEY_AND_VALUE | EXPERTS | GATING,
    ),
    "gpt-oss": Architecture(
        runner="gpt_oss",
        block_tensors=shapes.gpt_oss,
        outer_tensors=lambda hp: shapes.outer(hp, may_tie=False),
        required_keys="expert_feed_forward_length attention.sliding_window",
        optional_keys=_WINDOW,
        limits=FULL_ROPE | EXPERTS,
        sliding=SlidingWindow(2),
    ),
    "gemma3": Architecture(
        runner="gemma3",
        block_tensors=shapes.gemma3,
        optional_keys=f"attention.sliding_window {_WINDOW} final_logit_softcapping",
        limits=EQUAL_KEY_AND_VALUE,
        sliding=SlidingWindow(6),
    ),
    "phi3": Architecture(
        runner="phi3",
        block_tensors=shapes.phi3,
        outer_tensors=lambda hp: shapes.outer(hp) | shapes.rope_factors(hp, long=True),
        optional_keys="attention.sliding_window",
        limits=EQUAL_KEY_AND_VALUE | HEADS_FILL_EMBEDDING,
    ),
    # Other plain transformers
    "codeshell": Architecture(quirks=Quirk.NO_EMBEDDINGS),
    "deci": Architecture(quirks=Quirk.EMPTY_BLOCKS, blocks_at_70b=80),
    "graniteswitch": Architecture(router_cache=True),
    "hunyuan-dense hunyuan_vl": Architecture(limits=DUMMY_EXPERT),
    "jais2": Architecture(blocks_at_70b=68),
    "olmo": Architecture(blocks_at_70b=80),
    "qwen3vl": Architecture(quirks=Quirk.OTHER_OUTPUT),
    "vllm-decision2": Architecture(float_tensors=r"^decision\."),
    # Sliding windows
    "beam domynedge flint gemma4 granite_swa kolibri1 maion-coder maple mimo2 muse-spark "
    "spark2_5 step35": Architecture(sliding=SlidingWindow()),
    "afmoe cohere2 exaone-moe mellum muse-glimmer olmo2": Architecture(sliding=SlidingWindow(4)),
    "cohere2moe laguna": Architecture(sliding=SlidingWindow(4, full_first=True)),
    "exaone4": Architecture(sliding=SlidingWindow(4, default=4096, only_at_layers=64)),
    "gemma2": Architecture(sliding=SlidingWindow(2, default=4096)),
    "gemma3n": Architecture(sliding=SlidingWindow(5), cached_blocks=20),
    "inkling2 inkling2_loop": Architecture(
        sliding=SlidingWindow(),
        state="inkling",
        quirks=Quirk.PADDED_VOCABULARY,
        float_tensors=r"_(conv|clip|res_query)\.weight|attn_rel_bias\.weight|\.loop_",
    ),
    "limite": Architecture(
        sliding=SlidingWindow(4), float_tensors=r"attn_(ve_)?gate\.weight|mudd_"
    ),
    "llama4": Architecture(sliding=SlidingWindow(4, default=8192, fixed=8192)),
    "plamo3": Architecture(sliding=SlidingWindow(8)),
    "ricursive": Architecture(sliding=SlidingWindow(5)),
    "smallthinker": Architecture(sliding=SlidingWindow(4, full_first=True, fixed=4096)),
    # Latent and sparse attention
    "deepseek32": Architecture(mla=True, indexer=Indexer(header_may_list=False)),
    "deepseek4": Architecture(sliding=SlidingWindow(0), compressed_kv=True, caches_mtp=True),
    "dots3note": replace(_SPARSE_MLA, sliding=SlidingWindow()),
    "glm-dsa": Architecture(mla=True, indexer=Indexer(in_block=_glm_has_indexer)),
    "hy_v4 mistral-large4": _SPARSE_MLA,
    "minimax-m3": Architecture(
        indexer=Indexer(with_value=True, in_block=_is_moe_block),
        converter_float_tensors=r"\.indexer\.",
    ),
    "mistral4": Architecture(mla=True),
    "xing4_0": Architecture(mla=True, float_tensors="hc_"),
    # Recurrent states
    "arwkv7 mamba mamba2 rwkv6 rwkv6qwen2 rwkv7": Architecture(recurrence=Recurrence.ALL_BLOCKS),
    "bailingmoe3": replace(_KDA, caches_mtp=True),
    "clover_moe": _HYBRID_BY_INTERVAL,
    "falcon-h1": Architecture(recurrence=Recurrence.WITH_ATTENTION),
    "glm5-next": replace(
        _KDA,
        indexer=Indexer(vectors=3),
        float_tensors=rf"{_KIMI_INDEXER}|hc_|indexer_compressor_(gate|ape)"
        r"|(ssm_([fg]_[ab]|beta)|attn_(kv_a_mqa|[kv]_b))\.weight",
    ),
    "granitehybrid jamba lfm2moe plamo2": _HYBRID_BY_KV_HEADS,
    "kimi-k3 kimi-linear": _KDA,
    "kimi-k31": replace(_KDA, indexer=Indexer(), float_tensors=_KIMI_INDEXER),
    "lfm2": replace(
        _HYBRID_BY_KV_HEADS,
        sliding=SlidingWindow(0),
        has_context=lambda keys: keys.integer("decision.block_count", 0) <= 0,
    ),
    "lfm3": replace(
        _HYBRID_BY_KV_HEADS,
        sliding=SlidingWindow(),
        has_context=lambda keys: keys.flag("attention.causal", True),
    ),
    "metis16": replace(
        _HYBRID_BY_KV_HEADS,
        float_tensors=r"^depth_mem_|^cont_|stream_embd|attn_pass_lora|ffn_exp_embd|hc_",
    ),
    "minimax-01": replace(_HYBRID_BY_INTERVAL, attention_interval=8, state="lightning"),
    "nemotron_h nemotron_h_moe": Architecture(recurrence=Recurrence.NO_KV_HEADS_OR_FFN),
    "zaya1": Architecture(state="zaya", float_tensors="ffn_router_|cca_conv_grp"),
    # Models that do not generate text token by token
    "bert eurobert gemma-embedding jina-bert-v2 modern-bert neo-bert nomic-bert": _ENCODER,
    "gemma-embedding2": replace(_ENCODER, quirks=Quirk.OTHER_OUTPUT),
    "jina-bert-v3 nomic-bert-moe": replace(_ENCODER, mask_takes_spaces=True),
    "llama-embed t5encoder": Architecture(role="encoder"),
    "clef": _NO_CONTEXT,
    "dream llada llada-moe rnd1": replace(_NO_CONTEXT, role="diffusion"),
    "kokoro tiny-voca": replace(_NO_CONTEXT, role="speech"),
    "moshi qwen3tts": Architecture(role="speech", quirks=Quirk.OTHER_OUTPUT),
    "pockettts": Architecture(role="speech"),
    "wavtokenizer-dec": replace(
        _NO_CONTEXT, role="speech", quirks=Quirk.OTHER_OUTPUT | Quirk.OTHER_EMBEDDING_WIDTH
    ),
    "zonos3": replace(_HYBRID_BY_INTERVAL, role="speech"),
    # Files that are loaded together with another model
    "controlvector": Architecture(role="control vector"),
    "dflash": replace(_PADDED_DRAFT, spec_type="draft-dflash"),
    "eagle3": replace(_PADDED_DRAFT, spec_type="draft-eagle3"),
    "gemma4-assistant": Architecture(role="draft"),
    "clip": Architecture(
        role="projector",
        # llama-quantize would quantize these, but llama.cpp then fails on the projector: it
        # transposes, interpolates or concatenates them, or reads them as floats.
        float_tensors=r"^mm\.input_projection\.|^v\.sam\..*\.pos_[hw]\."
        r"|^v\.(resample_query|class_position_embd)|^a\.gen\.(code\.out_embd|hift\.m_source)\."
        r"|^a\..*(codebook|conv2d\.|seanet|vae)",
        converter_float_tensors=r"conv|codebook|seanet|vae|patch_",
    ),
}
ARCHITECTURES = {name: entry for names, entry in _ENTRIES.items() for name in names.split()}
assert len(ARCHITECTURES) == len(" ".join(_ENTRIES).split()), "an architecture is listed twice"

# Assume a full KV cache and the largest indexer, so that memory is never underestimated.
_UNKNOWN = Architecture(indexer=Indexer(vectors=3, header_may_list=False))
_UNKNOWN_ENCODER = replace(_UNKNOWN, role="encoder")
_ENCODER_NAMES = re.compile(r".*bert.*|gemma-embedding\d*")


def architecture_of(model: Structure) -> Architecture:
    """Return the entry for a model's architecture, or a conservative default if it has none."""
    name = value_or(model.metadata, "general.architecture", "")
    return ARCHITECTURES.get(name, _UNKNOWN_ENCODER if _ENCODER_NAMES.fullmatch(name) else _UNKNOWN)


def hyperparameters_of(model: Structure) -> Hyperparameters:
    return Hyperparameters(model, architecture_of(model).mtp_may_be_absent)
