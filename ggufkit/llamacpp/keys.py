"""The keys that llama.cpp reads, and the form in which it wants each. It converts no type."""

import contextlib
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from ggufkit.container.metadata import Kind, Value
from ggufkit.container.model import Structure
from ggufkit.container.tensors import block_of
from ggufkit.errors import Finding, ModelError
from ggufkit.llamacpp.hyperparameters import Hyperparameters

SET_IT = "Convert the model again, or correct the key with `ggufkit repack --set`"
_EACH_BLOCK = -1
_COUNTS = (Kind.U32, Kind.I32, Kind.BOOL)


@dataclass(frozen=True)
class Form:
    """A key may be one value of the kind `scalar`, or an array of any kind in `items`."""

    words: str
    scalar: Kind | None = None
    items: tuple[Kind, ...] = ()
    length: int | None = None

    def fits(self, value: Value) -> bool:
        if value.kind is Kind.ARRAY:
            return value.item_kind in self.items
        return value.kind is self.scalar


U32, I32, F32, BOOL, STRING = (
    Form(kind.name.lower(), kind) for kind in (Kind.U32, Kind.I32, Kind.F32, Kind.BOOL, Kind.STRING)
)
U32S = Form("u32[]", items=(Kind.U32, Kind.I32))
U64S = Form("u64[]", items=(Kind.U64,))
I32S = Form("i32[]", items=(Kind.I32,))
F32S = Form("f32[]", items=(Kind.F32,))
STRINGS = Form("string[]", items=(Kind.STRING,))
_U32_BY_BLOCK = Form("u32 or u32[]", Kind.U32, _COUNTS, _EACH_BLOCK)
_F32_BY_BLOCK = Form("f32 or f32[]", Kind.F32, (Kind.F32,), _EACH_BLOCK)


def forms(names_by_form: Mapping[Form, str]) -> dict[str, Form]:
    return {name: form for form, names in names_by_form.items() for name in names.split()}


GENERAL = forms({STRING: "general.architecture general.name", U32: "general.file_type"})

# The rest are under the architecture's name. These are read for every architecture.
REQUIRED = ("context_length", "embedding_length", "block_count")
COMMON = forms({
    U32: """context_length embedding_length embedding_length_out block_count nextn_predict_layers
        pooling_type classifier.pooling_type expert_count expert_group_count expert_group_used_count
        attention.key_length attention.value_length attention.key_length_swa
        attention.value_length_swa rope.dimension_count rope.dimension_count_swa
        rope.scaling.original_context_length""",
    _U32_BY_BLOCK: """expert_used_count feed_forward_length attention.head_count
        attention.head_count_kv""",
    F32: "rope.freq_base rope.scaling.factor rope.scaling.attn_factor rope.scaling.alpha",
    BOOL: "attention.causal classifier_free_guidance rope.scaling.finetuned",
    STRING: "classifier.activation rope.scaling.type rope.section_order",
    STRINGS: "classifier.output_labels decision.labels",
})  # fmt: skip
# Only some architectures read these, but all that do want them in one form.
WIDESPREAD = forms({
    U32: """ssm.conv_kernel ssm.inner_size ssm.state_size ssm.time_step_rank ssm.group_count
        hyper_connection.count hyper_connection.low_rank embedding_length_per_layer_input
        ple.ngram_size ple.heads_per_ngram ple.conv_kernel ple.eos_token_id""",
    F32: "attention.layer_norm_epsilon attention.layer_norm_rms_epsilon",
    U64S: "ple.layer_multipliers ple.head_offsets ple.head_vocab_sizes",
})  # fmt: skip
# As the architectures in `architectures.py` read them.
PARTICULAR = WIDESPREAD | forms({
    U32: """vocab_size expert_shared_feed_forward_length expert_shared_count expert_gating_func
        leading_dense_block_count full_attention_interval hash_layer_count attention.sliding_window
        attention.q_lora_rank attention.kv_lora_rank attention.key_length_mla
        attention.value_length_mla attention.temperature_length attention.output_group_count
        attention.output_lora_rank attention.indexer.head_count attention.indexer.key_length
        attention.indexer.top_k attention.indexer.candidate_top_k_blocks
        attention.indexer.candidate_block_size hyper_connection.sinkhorn_iterations
        ple.image_token_id engram.pad_token_id""",
    I32: "attention.indexer.candidate_source_layer",
    F32: """logit_scale residual_scale embedding_scale final_logit_softcapping expert_weights_scale
        attention.scale attention.temperature_scale attention.compress_rope_freq_base
        rope.freq_base_swa rope.scaling.yarn_log_multiplier hyper_connection.epsilon""",
    BOOL: "expert_weights_norm",
    U32S: """ple.layers engram.token_map attention.kv_source_layers
        attention.indexer.source_layers""",
    _U32_BY_BLOCK: "expert_feed_forward_length attention.recurrent_layers",
    _F32_BY_BLOCK: "swiglu_clamp_exp swiglu_clamp_shexp",
    Form("u32 or u32[]", Kind.U32, _COUNTS): """attention.sliding_window_pattern
        attention.compress_ratios""",
    Form("i32[]", Kind.I32, _COUNTS, 4): "rope.dimension_sections",
})  # fmt: skip
CHOICES = {
    "rope.scaling.type": ("none", "linear", "yarn", "longrope"),
    "rope.section_order": ("tyxz", "zyxt"),
    "classifier.activation": ("gelu", "silu", "tanh"),
}


def missing(model: Structure, names: Iterable[str], prefix: str = "") -> Iterator[Finding]:
    for key in (prefix + name for name in names):
        if key not in model.metadata:
            yield Finding("key.missing", f"{model.path} lacks the key {key}. {SET_IT}")


def malformed(
    model: Structure, wanted: Mapping[str, Form], prefix: str = "", severity: str = "error"
) -> Iterator[Finding]:
    """An array with an item for each block is measured against the `block_count` under `prefix`."""
    count = model.metadata.get(f"{prefix}block_count")
    blocks = count.decode() if count and U32.fits(count) else None
    for name, form in wanted.items():
        if not (value := model.metadata.get(key := prefix + name)):
            continue
        length = blocks if form.length == _EACH_BLOCK else form.length
        if not form.fits(value):
            cause = f"{key} is {value.type_name}, and must be {form.words}"
            yield Finding("key.type", f"{model.path}: {cause}. {SET_IT}", severity)
        elif value.kind is Kind.ARRAY and length not in (None, value.count):
            each = ", one for each block" * (form.length == _EACH_BLOCK)
            cause = f"{key} has {value.count:,} items, and must have {length:,}{each}"
            yield Finding("key.length", f"{model.path}: {cause}. {SET_IT}", severity)


def unlisted(
    model: Structure, choices: Mapping[str, tuple[str, ...]], prefix: str = ""
) -> Iterator[Finding]:
    for name, allowed in choices.items():
        value = model.metadata.get(key := prefix + name)
        if value and STRING.fits(value) and value.decode() not in allowed:
            cause = f"{key} is {value.brief()!r}, and must be one of {', '.join(allowed)}"
            yield Finding("key.value", f"{model.path}: {cause}. {SET_IT}")


# Keys that llama.cpp shapes tensors by, in nearly every architecture.
#
# Some architectures shape these tensors otherwise, so a disagreement is no fault in itself. But if
# a
# key agreed with its tensors before an edit and no longer does, the edit has broken the model.


class _Dimension(NamedTuple):
    tensors: str  # a pattern for their names, without `.weight`
    axis: int
    size: Callable[[Structure], int]


def _own(*sizes: str) -> Callable[[Structure], int]:
    """The product of these properties of `Sizes`."""
    return lambda model: math.prod(getattr(Hyperparameters(model), size) for size in sizes)


def _key(name: str) -> Callable[[Structure], int]:
    return lambda model: model.keys.integer(name.format(model.architecture), 0)


def _stacked(model: Structure) -> int:
    s = Hyperparameters(model)
    return s.heads * s.key + s.groups * (s.key + s.value)


def _latent_queries(model: Structure) -> int:
    s = Hyperparameters(model)
    return s.heads * (s["attention.key_length_mla"] or s.key)


def _expert_width(model: Structure) -> int:
    return Hyperparameters(model)["expert_feed_forward_length"] or Hyperparameters(model).width


_BLOCK = r"blk\.\d+\."
_DIMENSIONS = (
    _Dimension("token_embd|output_norm", 0, _own("hidden")),
    _Dimension("position_embd", 1, _key("{}.context_length")),
    _Dimension(f"{_BLOCK}ffn_down", 0, _own("width")),
    _Dimension(f"{_BLOCK}attn_output", 0, _own("heads", "value")),
    _Dimension(f"{_BLOCK}attn_q", 1, _own("heads", "key")),
    _Dimension(f"{_BLOCK}attn_qkv", 1, _stacked),
    _Dimension(f"{_BLOCK}attn_q_b", 1, _latent_queries),
    _Dimension(f"{_BLOCK}attn_sinks", 0, _own("heads")),
    _Dimension(f"{_BLOCK}attn_k", 1, _own("groups", "key")),
    _Dimension(f"{_BLOCK}attn_v", 1, _own("groups", "value")),
    _Dimension(f"{_BLOCK}ffn_down_exps", 0, _own("expert_width")),
    _Dimension(f"{_BLOCK}ffn_down_exps", 0, _expert_width),
    _Dimension(f"{_BLOCK}ffn_down_exps", 2, _own("experts")),
    _Dimension(f"{_BLOCK}ffn_down_shexp", 0, _key("{}.expert_shared_feed_forward_length")),
    _Dimension(f"{_BLOCK}attn_q_a", 1, _key("{}.attention.q_lora_rank")),
    _Dimension(f"{_BLOCK}attn_kv_a_norm", 0, _key("{}.attention.kv_lora_rank")),
    _Dimension(f"{_BLOCK}ssm_out", 0, _key("{}.ssm.inner_size")),
    _Dimension(f"{_BLOCK}ssm_conv1d", 0, _key("{}.ssm.conv_kernel")),
    _Dimension(r"v\.blk\.0\.attn_out", 1, _key("clip.vision.embedding_length")),
    _Dimension(r"v\.patch_embd", 0, _key("clip.vision.patch_size")),
)


def lost_agreements(before: Structure, after: Structure) -> Iterator[str]:
    """Yield words for whatever agreed with the keys `before`, and does not with those `after`."""
    with contextlib.suppress(ModelError):
        held = set(map(block_of, before.tensors))
        if (
            Hyperparameters(before).trunk - 1 in held
            and (last := Hyperparameters(after).trunk - 1) not in held
        ):
            yield f"there is no tensor of block {last}, which the keys count"
    for pattern, axis, size in _DIMENSIONS:
        try:
            old, new = size(before), size(after)
        except ModelError:  # A key is missing or malformed, which the review reports.
            continue
        for name, tensor in before.tensors.items() if old != new else ():
            if re.fullmatch(rf"({pattern})\.weight", name) and tensor.shape[axis:][:1] == (old,):
                yield f"{name} has a size of {old:,}, where the keys call for {new:,}"
