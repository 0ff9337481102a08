"""Checks of a model's metadata keys against what llama.cpp reads. It converts no key's type."""

import contextlib
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass

from ggufkit.container.metadata import Kind, Value, value_or
from ggufkit.container.model import Structure
from ggufkit.container.tensors import block_of
from ggufkit.errors import ModelError
from ggufkit.llamacpp.architectures import architecture_of, hyperparameters_of
from ggufkit.llamacpp.hyperparameters import COMMON_LIMITS, Hyperparameters

SET_KEY = "Convert the model again, or correct the key with `ggufkit repack --set`"
_EACH_BLOCK = -1


@dataclass(frozen=True)
class KeyType:
    """A key may hold one value of the kind `scalar`, or an array of any kind in `items`."""

    name: str
    scalar: Kind | None = None
    items: tuple[Kind, ...] = ()
    length: int | None = None  # of an array

    def fits(self, value: Value) -> bool:
        if value.kind is Kind.ARRAY:
            return value.item_kind in self.items
        return value.kind is self.scalar


# For each type, the keys that must have it, separated by white space.
KeyTable = Mapping[KeyType, str]

U32, F32 = KeyType("u32", Kind.U32), KeyType("f32", Kind.F32)
BOOL, STRING = KeyType("bool", Kind.BOOL), KeyType("string", Kind.STRING)
STRINGS = KeyType("string[]", items=(Kind.STRING,))
_COUNTS = (Kind.U32, Kind.I32, Kind.BOOL)
_U32_BY_BLOCK = KeyType("u32 or u32[]", Kind.U32, _COUNTS, _EACH_BLOCK)

# The keys in these tables are under the architecture's name. Every architecture reads the first.
_COMMON = {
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
}
# Only some architectures read these, but all that do want the same type.
_WIDESPREAD = {
    U32: """ssm.conv_kernel ssm.inner_size ssm.state_size ssm.time_step_rank ssm.group_count
        hyper_connection.count hyper_connection.low_rank embedding_length_per_layer_input
        ple.ngram_size ple.heads_per_ngram ple.conv_kernel ple.eos_token_id""",
    F32: "attention.layer_norm_epsilon attention.layer_norm_rms_epsilon",
    KeyType("u64[]", items=(Kind.U64,)): """ple.layer_multipliers ple.head_offsets
        ple.head_vocab_sizes""",
}
# These types hold only where an architecture's row names the key. Any other such key is a u32.
_PARTICULAR = {
    KeyType("i32", Kind.I32): "attention.indexer.candidate_source_layer",
    F32: """logit_scale residual_scale embedding_scale final_logit_softcapping expert_weights_scale
        attention.scale attention.temperature_scale attention.compress_rope_freq_base
        rope.freq_base_swa rope.scaling.yarn_log_multiplier hyper_connection.epsilon""",
    BOOL: "expert_weights_norm",
    KeyType("u32[]", items=(Kind.U32, Kind.I32)): """ple.layers engram.token_map
        attention.kv_source_layers attention.indexer.source_layers""",
    _U32_BY_BLOCK: "expert_feed_forward_length attention.recurrent_layers",
    KeyType("f32 or f32[]", Kind.F32, (Kind.F32,), _EACH_BLOCK): """swiglu_clamp_exp
        swiglu_clamp_shexp""",
    KeyType("u32 or u32[]", Kind.U32, _COUNTS): """attention.sliding_window_pattern
        attention.compress_ratios""",
    KeyType("i32[]", Kind.I32, _COUNTS, 4): "rope.dimension_sections",
}
# llama.cpp computes with these keys too, beside those under the architecture's name.
_GRAPH_KEYS = ("general.architecture", "adapter.", "xielu.", "prism.", "lilicorr.")
_CHOICES = {
    "rope.scaling.type": ("none", "linear", "yarn", "longrope"),
    "rope.section_order": ("tyxz", "zyxt"),
    "classifier.activation": ("gelu", "silu", "tanh"),
}


@dataclass(frozen=True)
class Fault:
    """One broken rule. What llama.cpp refuses or aborts on is an error, and what it loads and may
    then get wrong is mostly a warning."""

    rule: str  # the id that `validate` reports
    cause: str
    remedy: str = SET_KEY
    severity: str = "error"

    @property
    def message(self) -> str:
        return f"{self.cause}. {self.remedy}"


def fault_in(
    model: Structure, rule: str, cause: str, remedy: str = SET_KEY, severity: str = "error"
) -> Fault:
    """Return a fault whose cause starts with the name of the model's file."""
    return Fault(rule, f"{model.path}: {cause}", remedy, severity)


def text_of(model: Structure, key: str) -> str:
    """Return a string key, or "" if it is absent or has another type, which is reported apart."""
    return str(value_or(model.metadata, key, ""))


def u32_of(model: Structure, key: str) -> int | None:
    """Return a u32 key, or None if it is absent or has another type, which is reported apart."""
    value = model.metadata.get(key)
    return value.decode() if value and U32.fits(value) else None


def types_by_key(*tables: KeyTable) -> dict[str, KeyType]:
    return {key: kind for table in tables for kind, keys in table.items() for key in keys.split()}


def check_present(model: Structure, keys: Iterable[str], prefix: str = "") -> Iterator[Fault]:
    for key in keys:
        if prefix + key not in model.metadata:
            yield Fault("key.missing", f"{model.path} lacks the key {prefix}{key}")


def check_types(
    model: Structure, types: Mapping[str, KeyType], prefix: str = "", severity: str = "error"
) -> Iterator[Fault]:
    """Report each of these keys that is present with the wrong type, or as too long or short an
    array. An array with an item for each block is held to the `block_count` under `prefix`."""
    for name, wanted in types.items():
        if not (value := model.metadata.get(key := prefix + name)):
            continue
        length, reason = wanted.length, ""
        if length == _EACH_BLOCK:
            length, reason = u32_of(model, f"{prefix}block_count"), ", one for each block"
        if not wanted.fits(value):
            cause = f"{key} is {value.type_name}, and must be {wanted.name}"
            yield fault_in(model, "key.type", cause, severity=severity)
        elif value.kind is Kind.ARRAY and length not in (None, value.count):
            cause = f"{key} has {value.count:,} items, and must have {length:,}{reason}"
            yield fault_in(model, "key.length", cause, severity=severity)


def check_choice(model: Structure, key: str, allowed: tuple[str, ...]) -> Iterator[Fault]:
    value = model.metadata.get(key)
    if value and STRING.fits(value) and value.decode() not in allowed:
        cause = f"{key} is {value.brief()!r}, and must be one of {', '.join(allowed)}"
        yield fault_in(model, "key.value", cause)


def check_architecture_keys(model: Structure) -> Iterator[Fault]:
    """Check that the keys under the architecture's name are present and have the right types."""
    prefix, row = f"{model.architecture}.", architecture_of(model)
    read = widespread = types_by_key(_WIDESPREAD)
    if row.block_tensors:
        required = f"attention.layer_norm_rms_epsilon {row.required_keys}"
        named = " ".join((required, row.optional_keys, *row.keys_required_if))
        known = types_by_key(_WIDESPREAD, _PARTICULAR)
        read = {key: known.get(key, U32) for key in named.split()}
        unread = {key: kind for key, kind in widespread.items() if key not in read}
        yield from check_present(model, required.split(), prefix)
        yield from check_types(model, unread, prefix, "warning")
    yield from check_present(model, ("context_length", "embedding_length", "block_count"), prefix)
    yield from check_types(model, types_by_key(_COMMON) | read, prefix)
    for key, allowed in _CHOICES.items():
        yield from check_choice(model, prefix + key, allowed)


def check_conditional_keys(model: Structure) -> Iterator[Fault]:
    """Report the missing keys that llama.cpp needs only because of another key's value."""
    for keys, applies in architecture_of(model).keys_required_if.items():
        if applies(hyperparameters_of(model)):
            yield from check_present(model, keys.split(), f"{model.architecture}.")


def check_limits(model: Structure) -> Iterator[Fault]:
    """Report the first limit that the keys break. The later tests cannot be run after that."""
    hp = hyperparameters_of(model)
    for words, holds in (COMMON_LIMITS | architecture_of(model).limits).items():
        if not holds(hp):
            yield fault_in(
                model, "model.shapes", f"among the keys of {model.architecture}, {words}"
            )
            return


def changed_graph_keys(before: Structure, after: Structure, keys: Iterable[str]) -> list[str]:
    """Return those of `keys` that differ between two models and that llama.cpp builds its graph
    from. With other values in them, the same tensors may give other logits."""
    prefixes = (*_GRAPH_KEYS, f"{before.architecture}.", f"{after.architecture}.")
    changed = (key for key in keys if before.metadata.get(key) != after.metadata.get(key))
    return [key for key in changed if key.startswith(prefixes)]


def _integer_key(name: str) -> Callable[[Hyperparameters], int]:
    """Return a reader of one key. `{}` in its name stands for the architecture."""
    return lambda hp: hp.model.keys.integer(name.format(hp.model.architecture), 0)


# How the keys size tensors in nearly every architecture: a pattern for the tensors' names without
# `blk.N.` and `.weight`, an axis, and the size of that axis.
_USUAL_SIZES: tuple[tuple[str, int, Callable[[Hyperparameters], int]], ...] = (
    ("token_embd|output_norm", 0, lambda hp: hp.hidden),
    ("position_embd", 1, _integer_key("{}.context_length")),
    ("ffn_down", 0, lambda hp: hp.ffn_dim),
    ("attn_output", 0, lambda hp: hp.heads * hp.value_dim),
    ("attn_q", 1, lambda hp: hp.heads * hp.key_dim),
    ("attn_qkv", 1, lambda hp: hp.heads * hp.key_dim + hp.kv_heads * (hp.key_dim + hp.value_dim)),
    ("attn_q_b", 1, lambda hp: hp.heads * (hp["attention.key_length_mla"] or hp.key_dim)),
    ("attn_sinks", 0, lambda hp: hp.heads),
    ("attn_k", 1, lambda hp: hp.kv_heads * hp.key_dim),
    ("attn_v", 1, lambda hp: hp.kv_heads * hp.value_dim),
    ("ffn_down_exps", 0, lambda hp: hp.expert_dim),
    ("ffn_down_exps", 0, lambda hp: hp["expert_feed_forward_length"] or hp.ffn_dim),
    ("ffn_down_exps", 2, lambda hp: hp.experts),
    ("ffn_down_shexp", 0, _integer_key("{}.expert_shared_feed_forward_length")),
    ("attn_q_a", 1, _integer_key("{}.attention.q_lora_rank")),
    ("attn_kv_a_norm", 0, _integer_key("{}.attention.kv_lora_rank")),
    ("ssm_out", 0, _integer_key("{}.ssm.inner_size")),
    ("ssm_conv1d", 0, _integer_key("{}.ssm.conv_kernel")),
    (r"v\.blk\.0\.attn_out", 1, _integer_key("clip.vision.embedding_length")),
    (r"v\.patch_embd", 0, _integer_key("clip.vision.patch_size")),
)


def new_disagreements(before: Structure, after: Structure) -> Iterator[str]:
    """Describe each tensor that matched the keys before an edit, and does not match them after it.

    Some architectures shape tensors otherwise than is usual, so a mismatch alone is no fault. But
    an edit that causes one has broken the model, whatever its architecture.
    """
    old_hp, new_hp = hyperparameters_of(before), hyperparameters_of(after)
    blocks = set(map(block_of, before.tensors))
    with contextlib.suppress(ModelError):
        if old_hp.layers - 1 in blocks and new_hp.layers - 1 not in blocks:
            yield f"there is no tensor of block {new_hp.layers - 1}, which the keys count"
    for pattern, axis, size in _USUAL_SIZES:
        try:
            old, new = size(old_hp), size(new_hp)
        except ModelError:  # A key is missing or has the wrong type, which other checks report.
            continue
        if old == new:
            continue
        names = re.compile(rf"(blk\.\d+\.)?({pattern})\.weight")
        for name, tensor in before.tensors.items():
            if names.fullmatch(name) and tensor.shape[axis : axis + 1] == (old,):
                yield f"{name} has a size of {old:,}, where the keys call for {new:,}"
