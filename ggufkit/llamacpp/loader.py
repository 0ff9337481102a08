"""Predict whether llama.cpp will load a file, by the rules for its kind of file.

The rules are those of llama.cpp at commit f5e6915c2. They read only the header, so they also serve
a model that is planned and not yet written.
"""

import itertools
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass

from ggufkit.container.header import TensorShape
from ggufkit.container.metadata import Kind
from ggufkit.container.model import Structure
from ggufkit.container.types import F32
from ggufkit.errors import Finding
from ggufkit.llamacpp import keys, tensors
from ggufkit.llamacpp.architectures import architecture_of, hyperparameters_of
from ggufkit.llamacpp.keys import STRING, U32, Fault, KeyType, check_present, check_types, fault_in
from ggufkit.llamacpp.kinds import RANK_POOLING, kind_of
from ggufkit.llamacpp.rotation import check_rotation
from ggufkit.llamacpp.vocabulary import check_vocabulary

_ARCHITECTURE = "general.architecture"
_GENERAL_KEYS = {_ARCHITECTURE: STRING, "general.name": STRING, "general.file_type": U32}
_UNSPECIFIED_POOLING = (1 << 32) - 1  # llama.cpp's -1, as its own model saver stores it
_ADAPTER_KEYS = {
    "adapter.type": STRING,
    "adapter.lora.alpha": keys.F32,
    "adapter.alora.invocation_tokens": KeyType("u32[]", items=(Kind.U32,)),
}
_PROJECTOR_ENCODER_KEYS = {
    U32: "embedding_length feed_forward_length block_count projection_dim attention.head_count",
    keys.F32: "attention.layer_norm_epsilon",
}
# Maps the bool key that enables each encoder to the prefix of its keys, and its additional keys.
_PROJECTOR_ENCODERS: dict[str, tuple[str, keys.KeyTable]] = {
    "clip.has_vision_encoder": (
        "clip.vision.",
        {U32: "image_size patch_size", KeyType("f32[]", items=(Kind.F32,)): "image_mean image_std"},
    ),
    "clip.has_audio_encoder": ("clip.audio.", {U32: "num_mel_bins"}),
    "clip.has_gen_audio_encoder": ("clip.gen.audio.", {}),
}
_VISION_BLOCK = re.compile(r"v\.blk\.(\d+)\.attn_out\.weight")


@dataclass(frozen=True)
class Review:
    """The faults that llama.cpp's loader would find in a GGUF header."""

    faults: list[Fault]
    unchecked: str = ""  # the reason that tensor shapes were not checked, or "" if they were

    @property
    def findings(self) -> list[Finding]:
        return [Finding(each.rule, each.message, each.severity) for each in self.faults]

    @property
    def errors(self) -> list[Fault]:
        return [each for each in self.faults if each.severity == "error"]


def review(model: Structure) -> Review:
    """Check a header as llama.cpp's loader would."""
    found, unchecked = list(check_types(model, _GENERAL_KEYS)), ""
    if _ARCHITECTURE in model.metadata and not STRING.accepts(model.metadata[_ARCHITECTURE]):
        return Review(found, "its architecture is unreadable")
    match kind_of(model):
        case "adapter":
            found += _check_adapter(model)
            unchecked = "they depend on the adapter's base model"
        case "projector":
            found += _check_projector(model)
            unchecked = "ggufkit lacks those of projectors"
        case "imatrix":
            found += _check_imatrix(model)
        case "table":
            found += check_present(model, [_ARCHITECTURE])
        case "diffusion":
            unchecked = "ggufkit lacks those of diffusion models"
        case "other" if not model.tensors and "tokenizer.ggml.model" in model.metadata:
            found += check_vocabulary(model)[0]
        case "other":
            found += check_present(model, [_ARCHITECTURE])
            unchecked = "it is made for a program whose rules ggufkit lacks"
        case _:
            language_model = _review_language_model(model)
            return Review(found + language_model.faults, language_model.unchecked)
    return Review(found, unchecked)


def _review_language_model(model: Structure) -> Review:
    """Check in stages, and stop after one with errors, since later stages read the same keys."""
    if missing := list(check_present(model, [_ARCHITECTURE])):
        return Review(missing, "it has no architecture")
    found, tokenizer_is_readable = check_vocabulary(model)
    found += tensors.check_any_architecture(model)
    for check in (keys.check_architecture_keys, keys.check_conditional_keys, keys.check_limits):
        stage = Review(list(check(model)))
        found += stage.faults
        if stage.errors or not tokenizer_is_readable:
            return Review(found, "the keys that give their shapes are not sound")
    found += [*_check_pooling(model), *check_rotation(model)]
    if architecture_of(model).block_tensors:
        return Review([*found, *tensors.check_shapes(model)])
    name = model.architecture
    checked = "only their names were" if tensors.gguf_package_tensors(name) else "few rules were"
    unchecked = f"ggufkit lacks the shapes of {name}'s tensors, so {checked} checked"
    return Review([*found, *tensors.check_names(model)], unchecked)


def _check_pooling(model: Structure) -> Iterator[Fault]:
    """Check the pooling type and the classifier head, which embedders and rerankers use."""
    key, pooling = f"{model.architecture}.pooling_type", hyperparameters_of(model)["pooling_type"]
    if pooling > RANK_POOLING and pooling != _UNSPECIFIED_POOLING:
        cause = f"{key} is {pooling:,}, and can be at most {RANK_POOLING}"
        yield fault_in(model, "key.value", cause)
    if pooling == RANK_POOLING and not any(name.startswith("cls.") for name in model.tensors):
        yield tensors.missing_tensor(model, f"cls.output.weight, by which {key} ranks", "warning")
    labels = model.parameters.texts("classifier.output_labels", [])
    head = model.tensors.get("cls.output.weight")
    if labels and head and not architecture_of(model).block_tensors:
        if math.prod(head.shape[1:]) != len(labels):
            yield tensors.wrong_shape(model, head, (*head.shape[:1], len(labels)))


def _check_adapter(model: Structure) -> Iterator[Fault]:
    yield from check_present(model, (_ARCHITECTURE, "adapter.type"))
    yield from check_types(model, _ADAPTER_KEYS)
    yield from keys.check_choice(model, "adapter.type", ("lora",))
    remedy = "Convert it again with convert_lora_to_gguf.py"
    for name in model.tensors:
        if not name.endswith((".lora_a", ".lora_b", "_norm.weight")):
            cause = f"{name} is no half of a LoRA pair, so llama.cpp refuses the adapter"
            yield fault_in(model, "tensor.unused", cause, remedy)
    pairs, unpaired = _pair_up(model, ".lora_a", ".lora_b")
    yield from unpaired
    for stem, (a, b) in pairs.items():
        # For the embeddings, lora_a is indexed rather than multiplied, so it is transposed.
        rank_a = (*a.shape, 1, 1)[0 if stem.endswith("token_embd.weight") else 1]
        if rank_a != (rank_b := (*b.shape, 1)[0]):
            cause = f"the halves of {stem} have the ranks {rank_a} and {rank_b}"
            yield fault_in(model, "model.shapes", cause, remedy)


def _check_projector(model: Structure) -> Iterator[Fault]:
    if mistyped := list(check_types(model, dict.fromkeys(_PROJECTOR_ENCODERS, keys.BOOL))):
        yield from mistyped
        return
    encoders = [each for flag, each in _PROJECTOR_ENCODERS.items() if model.keys.flag(flag, False)]
    if not encoders:
        yield Fault("key.missing", f"{model.path} sets none of {', '.join(_PROJECTOR_ENCODERS)}")
    for prefix, extra_keys in encoders:
        required = keys.types_by_key(_PROJECTOR_ENCODER_KEYS, extra_keys)
        yield from check_present(model, required, prefix)
        yield from check_types(model, required, prefix)
        if not keys.string_or_empty(model, f"{prefix}projector_type"):
            yield from check_present(model, ["clip.projector_type"])
    yield from check_types(model, {"clip.projector_type": STRING})
    blocks = {int(match[1]) for match in map(_VISION_BLOCK.fullmatch, model.tensors) if match}
    first_absent = next(block for block in itertools.count() if block not in blocks)
    if blocks and first_absent < (keys.u32_or_none(model, "clip.vision.block_count") or 0):
        yield tensors.missing_tensor(model, f"v.blk.{first_absent}.attn_out.weight")


def _check_imatrix(model: Structure) -> Iterator[Fault]:
    yield from check_types(model, {"imatrix.chunk_count": U32, "imatrix.chunk_size": U32})
    pairs, unpaired = _pair_up(model, ".in_sum2", ".counts")
    yield from unpaired
    for stem, pair in pairs.items():
        yield from (tensors.wrong_type(model, each, "F32") for each in pair if each.type != F32)
        sums, counts = (math.prod(each.shape) for each in pair)
        if not counts or sums % counts:
            cause = f"{stem} has {sums:,} sums, which do not suit its {counts:,} counts"
            yield fault_in(model, "model.shapes", cause, "Make it again with llama-imatrix")


def _pair_up(model: Structure, *suffixes: str) -> tuple[dict[str, list[TensorShape]], list[Fault]]:
    """Group the tensors that end in either of two suffixes into pairs, keyed by the common stem.

    Also return a fault for each missing half. If there are no such tensors, the stem `*` is
    reported as missing.
    """
    stems = dict.fromkeys(n.rpartition(".")[0] for n in model.tensors if n.endswith(suffixes))
    pairs, unpaired = {}, []
    for stem in stems or ["*"]:
        names = [stem + suffix for suffix in suffixes]
        if absent := [name for name in names if name not in model.tensors]:
            unpaired += [tensors.missing_tensor(model, name) for name in absent]
        else:
            pairs[stem] = [model.tensors[name] for name in names]
    return pairs, unpaired
