"""Check that a model has the metadata keys that llama.cpp reads, with valid types and values.

Types must match exactly, because llama.cpp does not convert them: it rejects a u64 for a u32.
"""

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

KEY_REMEDY = "Convert the model again, or correct the key with `ggufkit repack --set`"
_BLOCK_COUNT = -1  # as a `KeyType.length`: the array must have one element per block


@dataclass(frozen=True)
class KeyType:
    """The GGUF value types that llama.cpp accepts for a metadata key."""

    name: str  # as messages show it
    scalar: Kind | None = None  # the type of a single value, if one is accepted
    items: tuple[Kind, ...] = ()  # the element types of an array, if one is accepted
    length: int | None = None  # the required length of an array

    def accepts(self, value: Value) -> bool:
        if value.kind is Kind.ARRAY:
            return value.item_kind in self.items
        return value.kind is self.scalar


# Maps a type to the metadata keys that must have it, separated by whitespace.
KeyTable = Mapping[KeyType, str]

U32, F32 = KeyType("u32", Kind.U32), KeyType("f32", Kind.F32)
BOOL, STRING = KeyType("bool", Kind.BOOL), KeyType("string", Kind.STRING)
STRINGS = KeyType("string[]", items=(Kind.STRING,))
_INTEGER_ITEMS = (Kind.U32, Kind.I32, Kind.BOOL)  # llama.cpp also reads a bool array as integers.
_U32_PER_BLOCK = KeyType("u32 or u32[]", Kind.U32, _INTEGER_ITEMS, _BLOCK_COUNT)

# These three tables omit the `<architecture>.` prefix.
_READ_BY_ALL = {
    U32: """context_length embedding_length embedding_length_out block_count nextn_predict_layers
        pooling_type classifier.pooling_type expert_count expert_group_count expert_group_used_count
        attention.key_length attention.value_length attention.key_length_swa
        attention.value_length_swa rope.dimension_count rope.dimension_count_swa
        rope.scaling.original_context_length""",
    _U32_PER_BLOCK: """expert_used_count feed_forward_length attention.head_count
        attention.head_count_kv""",
    F32: "rope.freq_base rope.scaling.factor rope.scaling.attn_factor rope.scaling.alpha",
    BOOL: "attention.causal classifier_free_guidance rope.scaling.finetuned",
    STRING: "classifier.activation rope.scaling.type rope.section_order",
    STRINGS: "classifier.output_labels decision.labels",
}
# Every architecture that reads one of these keys requires the same type.
_READ_BY_SOME = {
    U32: """ssm.conv_kernel ssm.inner_size ssm.state_size ssm.time_step_rank ssm.group_count
        hyper_connection.count hyper_connection.low_rank embedding_length_per_layer_input
        ple.ngram_size ple.heads_per_ngram ple.conv_kernel ple.eos_token_id""",
    F32: "attention.layer_norm_epsilon attention.layer_norm_rms_epsilon",
    KeyType("u64[]", items=(Kind.U64,)): """ple.layer_multipliers ple.head_offsets
        ple.head_vocab_sizes""",
}
# These apply only if the `Architecture` lists the key. A listed key that no table has is a u32.
_TYPED_BY_ARCHITECTURE = {
    KeyType("i32", Kind.I32): "attention.indexer.candidate_source_layer",
    F32: """logit_scale residual_scale embedding_scale final_logit_softcapping expert_weights_scale
        attention.scale attention.temperature_scale attention.compress_rope_freq_base
        rope.freq_base_swa rope.scaling.yarn_log_multiplier hyper_connection.epsilon""",
    BOOL: "expert_weights_norm",
    KeyType("u32[]", items=(Kind.U32, Kind.I32)): """ple.layers engram.token_map
        attention.kv_source_layers attention.indexer.source_layers""",
    _U32_PER_BLOCK: "expert_feed_forward_length attention.recurrent_layers",
    KeyType("f32 or f32[]", Kind.F32, (Kind.F32,), _BLOCK_COUNT): """swiglu_clamp_exp
        swiglu_clamp_shexp""",
    KeyType("u32 or u32[]", Kind.U32, _INTEGER_ITEMS): """attention.sliding_window_pattern
        attention.compress_ratios""",
    # llama.cpp also accepts a scalar here, and repeats it for all four sections.
    KeyType("i32[]", Kind.I32, _INTEGER_ITEMS, 4): "rope.dimension_sections",
}
# Prefixes of the keys that affect llama.cpp's compute graph, in addition to `<architecture>.`.
_GRAPH_KEYS = ("general.architecture", "adapter.", "xielu.", "prism.", "lilicorr.")
_CHOICES = {
    "rope.scaling.type": ("none", "linear", "yarn", "longrope"),
    "rope.section_order": ("tyxz", "zyxt"),
    "classifier.activation": ("gelu", "silu", "tanh"),
}


@dataclass(frozen=True)
class Fault:
    """A violation of one of llama.cpp's loading rules.

    It is an error if llama.cpp would reject the file or abort. If the file would load but might
    misbehave, it is usually a warning.
    """

    rule: str  # the id that `validate` reports
    cause: str
    remedy: str = KEY_REMEDY
    severity: str = "error"

    @property
    def message(self) -> str:
        return f"{self.cause}. {self.remedy}"


def fault_in(
    model: Structure, rule: str, cause: str, remedy: str = KEY_REMEDY, severity: str = "error"
) -> Fault:
    """Return a fault whose cause starts with the name of the model's file."""
    return Fault(rule, f"{model.path}: {cause}", remedy, severity)


def string_or_empty(model: Structure, key: str) -> str:
    """Return a metadata key's string value, or "" if the key is absent or is not a string."""
    return str(value_or(model.metadata, key, ""))


def u32_or_none(model: Structure, key: str) -> int | None:
    """Return a metadata key's value, or None if the key is absent or is not a u32."""
    value = model.metadata.get(key)
    return value.decode() if value and U32.accepts(value) else None


def types_by_key(*tables: KeyTable) -> dict[str, KeyType]:
    return {key: kind for table in tables for kind, keys in table.items() for key in keys.split()}


def check_present(model: Structure, keys: Iterable[str], prefix: str = "") -> Iterator[Fault]:
    for key in keys:
        if prefix + key not in model.metadata:
            yield Fault("key.missing", f"{model.path} lacks the key {prefix}{key}")


def check_types(
    model: Structure, types: Mapping[str, KeyType], prefix: str = "", severity: str = "error"
) -> Iterator[Fault]:
    """Report each key in `types` that is present but has the wrong type or array length.

    The keys are looked up under `prefix`, as is the `block_count` that sizes per-block arrays.
    """
    for name, wanted in types.items():
        key = prefix + name
        if not (value := model.metadata.get(key)):
            continue
        length, reason = wanted.length, ""
        if length == _BLOCK_COUNT:
            length, reason = u32_or_none(model, f"{prefix}block_count"), ", one for each block"
        if not wanted.accepts(value):
            cause = f"{key} is {value.type_name}, and must be {wanted.name}"
            yield fault_in(model, "key.type", cause, severity=severity)
        elif value.kind is Kind.ARRAY and length not in (None, value.count):
            cause = f"{key} has {value.count:,} items, and must have {length:,}{reason}"
            yield fault_in(model, "key.length", cause, severity=severity)


def check_choice(model: Structure, key: str, allowed: tuple[str, ...]) -> Iterator[Fault]:
    value = model.metadata.get(key)
    if value and STRING.accepts(value) and value.decode() not in allowed:
        cause = f"{key} is {value.brief()!r}, and must be one of {', '.join(allowed)}"
        yield fault_in(model, "key.value", cause)


def check_architecture_keys(model: Structure) -> Iterator[Fault]:
    """Check the presence, types and string values of the `<architecture>.*` keys."""
    prefix, arch = f"{model.architecture}.", architecture_of(model)
    used = types_by_key(_READ_BY_SOME)
    if arch.block_tensors:  # Only these architectures list all the keys that they read.
        required = f"attention.layer_norm_rms_epsilon {arch.required_keys}"
        listed = " ".join((required, arch.optional_keys, *arch.keys_required_if)).split()
        ignored = {key: wanted for key, wanted in used.items() if key not in listed}
        types = types_by_key(_READ_BY_SOME, _TYPED_BY_ARCHITECTURE)
        used = {key: types.get(key, U32) for key in listed}
        yield from check_present(model, required.split(), prefix)
        yield from check_types(model, ignored, prefix, "warning")
    yield from check_present(model, ("context_length", "embedding_length", "block_count"), prefix)
    yield from check_types(model, types_by_key(_READ_BY_ALL) | used, prefix)
    for key, allowed in _CHOICES.items():
        yield from check_choice(model, prefix + key, allowed)


def check_conditional_keys(model: Structure) -> Iterator[Fault]:
    """Report the missing keys that llama.cpp needs only because of another key's value."""
    for keys, applies in architecture_of(model).keys_required_if.items():
        if applies(hyperparameters_of(model)):
            yield from check_present(model, keys.split(), f"{model.architecture}.")


def check_limits(model: Structure) -> Iterator[Fault]:
    """Report only the first violated limit, since each limit assumes that earlier ones hold."""
    hp = hyperparameters_of(model)
    for message, condition in (COMMON_LIMITS | architecture_of(model).limits).items():
        if not condition(hp):
            cause = f"among the keys of {model.architecture}, {message}"
            yield fault_in(model, "model.shapes", cause)
            return


def changed_graph_keys(before: Structure, after: Structure, keys: Iterable[str]) -> list[str]:
    """Return those of `keys` that differ between two models and affect llama.cpp's compute graph.

    If there are any, the same tensors may give different logits.
    """
    prefixes = (*_GRAPH_KEYS, f"{before.architecture}.", f"{after.architecture}.")
    changed = (key for key in keys if before.metadata.get(key) != after.metadata.get(key))
    return [key for key in changed if key.startswith(prefixes)]


def _integer_key(name: str) -> Callable[[Hyperparameters], int]:
    """Return a function that reads a scalar key, or 0. `{}` in `name` is the architecture."""
    return lambda hp: hp.model.keys.integer(name.format(hp.model.architecture), 0)


# Tensor dimensions that the metadata determines in nearly every architecture. Each entry is a regex
# of names without `blk.N.` and `.weight`, an index into the shape, and the expected length there.
_DIMENSIONS: tuple[tuple[str, int, Callable[[Hyperparameters], int]], ...] = (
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
    # Without expert_feed_forward_length, some architectures divide `ffn_dim` and others do not.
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


def new_shape_mismatches(before: Structure, after: Structure) -> Iterator[str]:
    """Yield a message for each tensor shape or layer count that a metadata edit made wrong.

    Some architectures size their tensors differently, so a mismatch alone proves nothing. But if
    the tensors matched the metadata before the edit and no longer do, the model is broken.
    """
    old_hp, new_hp = hyperparameters_of(before), hyperparameters_of(after)
    blocks = set(map(block_of, before.tensors))
    with contextlib.suppress(ModelError):
        if old_hp.layers - 1 in blocks and new_hp.layers - 1 not in blocks:
            yield f"there is no tensor of block {new_hp.layers - 1}, which the keys count"
    for pattern, axis, size in _DIMENSIONS:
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
