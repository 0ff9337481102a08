"""One table of what ggufkit knows about llama.cpp's architectures, with a row for each.

A row holds only what departs from a plain transformer. An architecture needs no row to be copied,
split or quantized, and every field of a row is optional.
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
    ALL_ROTATED,
    COMPRESSED,
    DELTA_NET,
    DUMMY_EXPERT,
    EQUAL_HEADS,
    EXPERTS,
    FULL_WIDTH,
    GATING,
    LATENT,
    SECTIONS,
    SPARSE,
    Hyperparameters,
    Limits,
)

Role = Literal["text", "encoder", "draft", "diffusion", "speech", "projector", "control vector"]


class Quirk(Flag):
    """A sound file of some architectures breaks a rule that `validate` holds all others to."""

    PADDED_VOCABULARY = auto()  # The embeddings and the output have more rows than tokens.
    OTHER_OUTPUT = auto()  # The output matrix predicts something other than tokens.
    OTHER_EMBEDDING_WIDTH = auto()  # The embeddings are not `embedding_length` wide.
    NO_EMBEDDINGS = auto()
    EMPTY_BLOCKS = auto()


class Recurrence(Enum):
    """Which blocks have a recurrent state. It takes the place of attention, except in `BESIDE`."""

    BESIDE = auto()  # all of them, if the header describes a state
    PURE = auto()  # all of them, and there is no attention
    SPACED = auto()  # all but one in `full_attention_interval`
    HEADLESS = auto()  # those with no KV heads
    UNMIXED = auto()  # as HEADLESS, but a block with a feed-forward part has nothing else


@dataclass(frozen=True)
class Sliding:
    """Some blocks attend only to a sliding window, or to a chunk, which is cached in the same way.

    Unless the header lists those blocks, they are all but one in each `period`, or all if it is 0.
    """

    period: int = 1
    full_first: bool = False  # whether the block with full attention opens its period, or ends it
    default: int = 0  # the window in tokens, where the header names none
    fixed: int = 0  # the window in tokens, whatever the header names
    only_with: int = 0  # the one number of layers at which the model has windows


@dataclass(frozen=True)
class Indexer:
    """Sparse attention caches a small key for each token, by which it picks those to attend to."""

    vectors: int = 1  # of that key's size, for each token
    with_value: bool = False  # whether llama.cpp allocates one head of values too
    listed: bool = True  # whether the header may list the blocks that have an indexer
    in_block: Callable[[Keys, int], bool] = lambda keys, block: True  # where it lists none


@dataclass(frozen=True)
class Architecture:
    """The facts of one architecture. Its metadata keys are given without the architecture's name
    in front, and several in one string are separated by white space."""

    runner: str = ""  # the module in ggufkit/runner/architectures that runs it, if any does
    # An encoder has no head that predicts a token. A draft reads another model's hidden states or
    # KV cache, so it cannot run alone.
    role: Role = "text"
    spec_type: str = "draft-mtp"  # llama-server's --spec-type, for a draft
    ngram_table: bool = False  # Gemma has a tensor of the table's name too, for something else.
    mask_takes_spaces: bool = False  # whether the token <mask> swallows the spaces before it

    # What llama.cpp's loader demands. Without `block_tensors`, tensors are checked by name only,
    # and the three fields of keys are not read.
    block_tensors: shapes.Recipe | None = None
    mtp_tensors: shapes.Recipe | None = None  # what an MTP block adds, if it can have any
    outer_tensors: shapes.Recipe = shapes.ends
    required_keys: str = ""
    optional_keys: str = ""
    keys_required_if: Mapping[str, Callable[[Hyperparameters], object]] = field(
        default_factory=dict
    )
    limits: Limits = field(default_factory=dict)
    mtp_may_be_absent: bool = False  # With no MTP tensors, `nextn_predict_layers` is ignored.
    quirks: Quirk | None = None

    # Quantizing. The patterns add tensors to those that stay in float in every architecture.
    floats: str = ""
    converter_floats: str = ""  # These are floats from the converter, but not from llama-quantize.
    blocks_at_70b: int | None = None  # llama-quantize has rules for that size, and tells it so.

    # The context. By default each block caches a key and a value for every token.
    has_context: Callable[[Keys], bool] = lambda keys: True
    sliding: Sliding | None = None
    latent: bool = False  # Values are read out of the keys, if the header has MLA head sizes.
    indexer: Indexer | None = None
    pooled: bool = False  # Blocks cache pooled tokens beside a window, apart for each sequence.
    recurrence: Recurrence = Recurrence.BESIDE
    interval: int = 4  # for `Recurrence.SPACED`, where the header names none
    state: Literal["inkling", "lightning", "zaya"] | None = None  # where no key tells its kind
    cache_owners: int | None = None  # the number of first blocks, whose caches the others read
    caches_mtp: bool = False  # MTP blocks have a cache even when nothing is drafted.
    router_cache: bool = False  # There is one more cache of a single head, which picks an adapter.

    def has(self, quirks: Quirk) -> bool:
        """Tell whether the architecture has any of these quirks."""
        return bool(self.quirks and self.quirks & quirks)


def _glm_has_indexer(keys: Keys, block: int) -> bool:
    """From GLM-5.2, which is known by its long context, four blocks share one indexer."""
    return keys.integer("context_length", 0) < 1 << 20 or block < 2 or block % 4 == 2


def _is_past_dense(keys: Keys, block: int) -> bool:
    return block >= keys.integer("leading_dense_block_count", 0)


_SSM = "ssm.conv_kernel ssm.inner_size ssm.state_size ssm.time_step_rank ssm.group_count"
_HYBRID = "attention.recurrent_layers full_attention_interval"
_WIDTHS = "expert_feed_forward_length expert_shared_feed_forward_length"
_ROUTER = "expert_weights_scale expert_weights_norm expert_gating_func"
_WINDOW = "attention.sliding_window_pattern rope.freq_base_swa"
_INDEXER = "attention.indexer.head_count attention.indexer.key_length attention.indexer.top_k"
_HASH = """ple.ngram_size ple.heads_per_ngram ple.layer_multipliers ple.head_offsets
    ple.head_vocab_sizes embedding_length_per_layer_input"""
_KIMI_INDEXER = r"indexer\.(attn_q_b|attn_k|proj)"

# Rows that others vary.
_NO_CONTEXT = Architecture(has_context=lambda keys: False)
_ENCODER = replace(_NO_CONTEXT, role="encoder")
_PADDED_DRAFT = Architecture(role="draft", quirks=Quirk.PADDED_VOCABULARY)
_SPARSE_MLA = Architecture(latent=True, indexer=Indexer())
_HEADLESS = Architecture(recurrence=Recurrence.HEADLESS)
_SPACED = Architecture(recurrence=Recurrence.SPACED)
_KDA = replace(_HEADLESS, latent=True)

_ROWS = {
    # The reference runner runs these, and `validate` knows their every key and tensor.
    "llama": Architecture(
        runner="llama",
        block_tensors=shapes.llama,
        outer_tensors=shapes.llama_ends,
        optional_keys="vocab_size",
        limits=ALL_ROTATED,
        blocks_at_70b=80,
    ),
    "qwen2": Architecture(
        runner="llama",
        block_tensors=shapes.qwen2,
        outer_tensors=lambda hp: shapes.ends(hp) | {"output.bias?": (hp.vocabulary,)},
        limits=ALL_ROTATED | FULL_WIDTH,
        blocks_at_70b=80,
    ),
    "qwen3": Architecture(
        runner="llama",
        block_tensors=shapes.qwen3,
        outer_tensors=shapes.qwen3_ends,
        limits=ALL_ROTATED,
    ),
    "qwen3moe": Architecture(
        runner="llama",
        block_tensors=shapes.qwen3moe,
        optional_keys="expert_feed_forward_length",
        limits=ALL_ROTATED | EXPERTS,
    ),
    "granitemoe": Architecture(
        runner="llama",
        block_tensors=lambda hp: shapes.llama(hp, hp["expert_shared_feed_forward_length"]),
        outer_tensors=shapes.llama_ends,
        required_keys="logit_scale",
        optional_keys="""residual_scale embedding_scale attention.scale
            expert_shared_feed_forward_length""",
        limits=ALL_ROTATED,
    ),
    "qwen3next": Architecture(
        runner="qwen3next",
        block_tensors=shapes.qwen3next,
        mtp_tensors=shapes.mtp,
        required_keys=_SSM,
        optional_keys=f"{_HYBRID} {_WIDTHS}",
        limits=DELTA_NET | EXPERTS,
        recurrence=Recurrence.SPACED,
    ),
    "qwen35": Architecture(
        runner="qwen3next",
        block_tensors=shapes.qwen35,
        mtp_tensors=shapes.mtp,
        outer_tensors=lambda hp: shapes.ends(hp) | shapes.projection(hp, "cls.output"),
        required_keys=f"{_SSM} rope.dimension_sections",
        optional_keys=_HYBRID,
        limits=DELTA_NET | SECTIONS,
        recurrence=Recurrence.SPACED,
    ),
    "qwen35moe": Architecture(
        runner="qwen3next",
        block_tensors=shapes.qwen35moe,
        mtp_tensors=shapes.mtp,
        required_keys=f"{_SSM} rope.dimension_sections",
        optional_keys=f"{_HYBRID} {_WIDTHS}",
        limits=DELTA_NET | SECTIONS | EXPERTS,
        recurrence=Recurrence.SPACED,
    ),
    "qwen4exp": Architecture(
        runner="qwen4exp",
        ngram_table=True,
        block_tensors=shapes.qwen4exp,
        mtp_tensors=shapes.qwen4exp_mtp,
        outer_tensors=shapes.qwen4exp_ends,
        required_keys=f"""{_SSM} {_INDEXER} rope.dimension_sections hyper_connection.count
            hyper_connection.low_rank""",
        optional_keys=f"""{_HYBRID} {_WIDTHS} attention.compress_ratios ple.layers
            ple.image_token_id""",
        keys_required_if={f"{_HASH} ple.conv_kernel ple.eos_token_id": Hyperparameters.has_table},
        limits=DELTA_NET | SECTIONS | EXPERTS | SPARSE,
        recurrence=Recurrence.SPACED,
        indexer=Indexer(vectors=2, listed=False),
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
        limits=LATENT | GATING,
        latent=True,
    ),
    "deepseek41": Architecture(
        runner="deepseek41",
        ngram_table=True,
        block_tensors=shapes.deepseek41,
        outer_tensors=lambda hp: shapes.ends(hp, may_tie=False) | shapes.ngram_table(hp),
        required_keys=f"""{_INDEXER} {_ROUTER} expert_feed_forward_length expert_shared_count
            swiglu_clamp_exp hash_layer_count attention.q_lora_rank attention.sliding_window
            attention.output_group_count attention.output_lora_rank attention.compress_ratios
            attention.compress_rope_freq_base attention.kv_source_layers
            attention.indexer.source_layers hyper_connection.count hyper_connection.epsilon
            hyper_connection.sinkhorn_iterations""",
        optional_keys="swiglu_clamp_shexp ple.layers attention.indexer.candidate_source_layer",
        keys_required_if={
            f"{_HASH} engram.pad_token_id engram.token_map": Hyperparameters.has_table,
            "attention.indexer.candidate_top_k_blocks attention.indexer.candidate_block_size": (
                lambda hp: hp.get("attention.indexer.candidate_source_layer", -1) >= 0
            ),
        },
        limits=COMPRESSED | EXPERTS,
        mtp_may_be_absent=True,
        sliding=Sliding(0),
        pooled=True,
        caches_mtp=True,
    ),
    "glm4moe": Architecture(
        runner="glm4moe",
        block_tensors=shapes.glm4moe,
        mtp_tensors=shapes.mtp,
        required_keys="expert_feed_forward_length expert_shared_count",
        optional_keys=f"rope.dimension_sections leading_dense_block_count {_ROUTER}",
        limits=EQUAL_HEADS | EXPERTS | GATING,
    ),
    "gpt-oss": Architecture(
        runner="gpt_oss",
        block_tensors=shapes.gpt_oss,
        outer_tensors=lambda hp: shapes.ends(hp, may_tie=False),
        required_keys="expert_feed_forward_length attention.sliding_window",
        optional_keys=_WINDOW,
        limits=ALL_ROTATED | EXPERTS,
        sliding=Sliding(2),
    ),
    "gemma3": Architecture(
        runner="gemma3",
        block_tensors=shapes.gemma3,
        optional_keys=f"attention.sliding_window {_WINDOW} final_logit_softcapping",
        limits=EQUAL_HEADS,
        sliding=Sliding(6),
    ),
    "phi3": Architecture(
        runner="phi3",
        block_tensors=shapes.phi3,
        outer_tensors=lambda hp: shapes.ends(hp) | shapes.rope_factors(hp, long=True),
        optional_keys="attention.sliding_window",
        limits=EQUAL_HEADS | FULL_WIDTH,
    ),
    # Other plain transformers
    "codeshell": Architecture(quirks=Quirk.NO_EMBEDDINGS),
    "deci": Architecture(quirks=Quirk.EMPTY_BLOCKS, blocks_at_70b=80),
    "graniteswitch": Architecture(router_cache=True),
    "hunyuan-dense hunyuan_vl": Architecture(limits=DUMMY_EXPERT),
    "jais2": Architecture(blocks_at_70b=68),
    "olmo": Architecture(blocks_at_70b=80),
    "qwen3vl": Architecture(quirks=Quirk.OTHER_OUTPUT),
    "vllm-decision2": Architecture(floats=r"^decision\."),
    # Sliding windows
    "beam domynedge flint gemma4 granite_swa kolibri1 maion-coder maple mimo2 muse-spark "
    "spark2_5 step35": Architecture(sliding=Sliding()),
    "afmoe cohere2 exaone-moe mellum muse-glimmer olmo2": Architecture(sliding=Sliding(4)),
    "cohere2moe laguna": Architecture(sliding=Sliding(4, full_first=True)),
    "exaone4": Architecture(sliding=Sliding(4, default=4096, only_with=64)),
    "gemma2": Architecture(sliding=Sliding(2, default=4096)),
    "gemma3n": Architecture(sliding=Sliding(5), cache_owners=20),
    "inkling2 inkling2_loop": Architecture(
        sliding=Sliding(),
        state="inkling",
        quirks=Quirk.PADDED_VOCABULARY,
        floats=r"_(conv|clip|res_query)\.weight|attn_rel_bias\.weight|\.loop_",
    ),
    "limite": Architecture(sliding=Sliding(4), floats=r"attn_(ve_)?gate\.weight|mudd_"),
    "llama4": Architecture(sliding=Sliding(4, default=8192, fixed=8192)),
    "plamo3": Architecture(sliding=Sliding(8)),
    "ricursive": Architecture(sliding=Sliding(5)),
    "smallthinker": Architecture(sliding=Sliding(4, full_first=True, fixed=4096)),
    # Latent and sparse attention
    "deepseek32": Architecture(latent=True, indexer=Indexer(listed=False)),
    "deepseek4": Architecture(sliding=Sliding(0), pooled=True, caches_mtp=True),
    "dots3note": replace(_SPARSE_MLA, sliding=Sliding()),
    "glm-dsa": Architecture(latent=True, indexer=Indexer(in_block=_glm_has_indexer)),
    "hy_v4 mistral-large4": _SPARSE_MLA,
    "minimax-m3": Architecture(
        indexer=Indexer(with_value=True, in_block=_is_past_dense), converter_floats=r"\.indexer\."
    ),
    "mistral4": Architecture(latent=True),
    "xing4_0": Architecture(latent=True, floats="hc_"),
    # Recurrent states
    "arwkv7 mamba mamba2 rwkv6 rwkv6qwen2 rwkv7": Architecture(recurrence=Recurrence.PURE),
    "bailingmoe3": replace(_KDA, caches_mtp=True),
    "clover_moe": _SPACED,
    "falcon-h1": Architecture(recurrence=Recurrence.BESIDE),
    "glm5-next": replace(
        _KDA,
        indexer=Indexer(vectors=3),
        floats=rf"{_KIMI_INDEXER}|hc_|indexer_compressor_(gate|ape)"
        r"|(ssm_([fg]_[ab]|beta)|attn_(kv_a_mqa|[kv]_b))\.weight",
    ),
    "granitehybrid jamba lfm2moe plamo2": _HEADLESS,
    "kimi-k3 kimi-linear": _KDA,
    "kimi-k31": replace(_KDA, indexer=Indexer(), floats=_KIMI_INDEXER),
    "lfm2": replace(
        _HEADLESS,
        sliding=Sliding(0),
        has_context=lambda keys: keys.integer("decision.block_count", 0) <= 0,
    ),
    "lfm3": replace(
        _HEADLESS, sliding=Sliding(), has_context=lambda keys: keys.flag("attention.causal", True)
    ),
    "metis16": replace(
        _HEADLESS, floats=r"^depth_mem_|^cont_|stream_embd|attn_pass_lora|ffn_exp_embd|hc_"
    ),
    "minimax-01": replace(_SPACED, interval=8, state="lightning"),
    "nemotron_h nemotron_h_moe": Architecture(recurrence=Recurrence.UNMIXED),
    "zaya1": Architecture(state="zaya", floats="ffn_router_|cca_conv_grp"),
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
    "zonos3": replace(_SPACED, role="speech"),
    # Files that serve another model
    "controlvector": Architecture(role="control vector"),
    "dflash": replace(_PADDED_DRAFT, spec_type="draft-dflash"),
    "eagle3": replace(_PADDED_DRAFT, spec_type="draft-eagle3"),
    "gemma4-assistant": Architecture(role="draft"),
    "clip": Architecture(
        role="projector",
        # llama-quantize would quantize these, but llama.cpp then fails on the projector: it
        # transposes, interpolates or joins them, or reads them as floats.
        floats=r"^mm\.input_projection\.|^v\.sam\..*\.pos_[hw]\."
        r"|^v\.(resample_query|class_position_embd)|^a\.gen\.(code\.out_embd|hift\.m_source)\."
        r"|^a\..*(codebook|conv2d\.|seanet|vae)",
        converter_floats=r"conv|codebook|seanet|vae|patch_",
    ),
}
ARCHITECTURES = {name: row for names, row in _ROWS.items() for name in names.split()}
assert len(ARCHITECTURES) == len(" ".join(_ROWS).split()), "an architecture is in two rows"

# A full KV cache and the widest indexer are the most that any architecture takes.
_UNKNOWN = Architecture(indexer=Indexer(vectors=3, listed=False))
_UNKNOWN_ENCODER = replace(_UNKNOWN, role="encoder")
_ENCODER_NAMES = re.compile(r".*bert.*|gemma-embedding\d*")


def architecture_of(model: Structure) -> Architecture:
    """Return the row of a model's architecture, or a cautious default if it has none."""
    name = value_or(model.metadata, "general.architecture", "")
    return ARCHITECTURES.get(name, _UNKNOWN_ENCODER if _ENCODER_NAMES.fullmatch(name) else _UNKNOWN)


def hyperparameters_of(model: Structure) -> Hyperparameters:
    return Hyperparameters(model, architecture_of(model).mtp_may_be_absent)
