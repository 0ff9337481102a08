"""Files that serve a model, and are none themselves: adapters, projectors, importance matrices."""

import math
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from ggufkit.container.header import TensorShape
from ggufkit.container.kinds import kind_of
from ggufkit.container.metadata import Kind
from ggufkit.container.model import Structure
from ggufkit.container.tensors import block_of
from ggufkit.container.types import F32
from ggufkit.errors import Finding
from ggufkit.llamacpp import hyperparameters, keys, tensors, vocabulary
from ggufkit.llamacpp import tensors as names
from ggufkit.llamacpp.architectures import ARCHITECTURES
from ggufkit.llamacpp.hyperparameters import Hyperparameters
from ggufkit.llamacpp.jinja import check_templates
from ggufkit.llamacpp.tensors import absent, wrong_type
from ggufkit.llamacpp.vocabulary import text_of

_ADAPTER = keys.forms({
    keys.STRING: "adapter.type",
    keys.F32: "adapter.lora.alpha",
    keys.Form("u32[]", items=(Kind.U32,)): "adapter.alora.invocation_tokens",
})  # fmt: skip
_HALVES = (".lora_a", ".lora_b")

_EVERY_ENCODER = keys.forms({
    keys.U32: """embedding_length feed_forward_length block_count projection_dim
        attention.head_count""",
    keys.F32: "attention.layer_norm_epsilon",
})  # fmt: skip
# The flag that announces each encoder: the prefix of its keys, and those that it needs besides.
_ENCODERS = {
    "clip.has_vision_encoder": (
        "clip.vision.",
        keys.forms({keys.U32: "image_size patch_size", keys.F32S: "image_mean image_std"}),
    ),
    "clip.has_audio_encoder": ("clip.audio.", {"num_mel_bins": keys.U32}),
    "clip.has_gen_audio_encoder": ("clip.gen.audio.", {}),
}
_VISION_BLOCK = re.compile(r"v\.blk\.(\d+)\.attn_out\.weight")

_IMATRIX = dict.fromkeys(("imatrix.chunk_count", "imatrix.chunk_size"), keys.U32)
_STATISTICS = (".in_sum2", ".counts")
_MEASURE = "Make it again with llama-imatrix"


def check_adapter(model: Structure) -> Iterator[Finding]:
    yield from keys.missing(model, ("general.architecture", "adapter.type"))
    yield from keys.malformed(model, _ADAPTER)
    yield from keys.unlisted(model, {"adapter.type": ("lora",)})
    remedy = "Convert it again with convert_lora_to_gguf.py"
    for name in model.tensors:
        if not name.endswith((*_HALVES, "_norm.weight")):
            cause = f"{name} is no half of a LoRA pair, so llama.cpp refuses the adapter"
            yield Finding("tensor.unused", f"{model.path}: {cause}. {remedy}")
    yield from _unpaired(model, _HALVES)
    for stem, a, b in _pairs(model, _HALVES):
        # The embeddings' pair is looked up and not multiplied, so its first half is transposed.
        rank = (*a.shape, 1, 1)[0 if stem.endswith("token_embd.weight") else 1]
        if rank != (other := (*b.shape, 1)[0]):
            cause = f"the halves of {stem} have the ranks {rank} and {other}"
            yield Finding("model.shapes", f"{model.path}: {cause}. {remedy}")


def check_projector(model: Structure) -> Iterator[Finding]:
    if mistyped := list(keys.malformed(model, dict.fromkeys(_ENCODERS, keys.BOOL))):
        yield from mistyped
        return
    encoders = [each for flag, each in _ENCODERS.items() if model.keys.flag(flag, False)]
    if not encoders:
        cause = f"{model.path} sets none of {', '.join(_ENCODERS)}"
        yield Finding("key.missing", f"{cause}. {keys.SET_IT}")
    for prefix, own in encoders:
        yield from keys.missing(model, _EVERY_ENCODER | own, prefix)
        yield from keys.malformed(model, _EVERY_ENCODER | own, prefix)
        if not text_of(model, f"{prefix}projector_type"):
            yield from keys.missing(model, ["clip.projector_type"])
    yield from keys.malformed(model, {"clip.projector_type": keys.STRING})
    count = model.metadata.get("clip.vision.block_count")
    held = {int(match[1]) for match in map(_VISION_BLOCK.fullmatch, model.tensors) if match}
    if held and count and keys.U32.fits(count):
        if (first := min(set(range(len(held) + 1)) - held)) < count.decode():
            yield absent(model, f"v.blk.{first}.attn_out.weight")


def check_imatrix(model: Structure) -> Iterator[Finding]:
    yield from keys.malformed(model, _IMATRIX)
    yield from _unpaired(model, _STATISTICS)
    for stem, sums, counts in _pairs(model, _STATISTICS):
        yield from (wrong_type(model, each, "F32") for each in (sums, counts) if each.type != F32)
        values, matrices = math.prod(sums.shape), math.prod(counts.shape)
        if not matrices or values % matrices:
            cause = f"{stem} has {values:,} sums, which do not suit its {matrices:,} counts"
            yield Finding("model.shapes", f"{model.path}: {cause}. {_MEASURE}")


def _stems(model: Structure, endings: tuple[str, str]) -> list[str]:
    return list(dict.fromkeys(n.rpartition(".")[0] for n in model.tensors if n.endswith(endings)))


def _unpaired(model: Structure, endings: tuple[str, str]) -> Iterator[Finding]:
    for stem in _stems(model, endings) or ["*"]:
        yield from (absent(model, stem + end) for end in endings if stem + end not in model.tensors)


def _pairs(
    model: Structure, endings: tuple[str, str]
) -> Iterator[tuple[str, TensorShape, TensorShape]]:
    for stem in _stems(model, endings):
        first, second = (model.tensors.get(stem + end) for end in endings)
        if first and second:
            yield stem, first, second


# Which rules a file is held to, by its kind. They read only the header, so a plan has them too.


Rule = Callable[[Structure], Iterable[Finding]]
LANGUAGE_MODELS = ("model", "draft", "reranker", "embedder")
_NEVER_QUANTIZED = re.compile(r"norm\w*\.bias|norm(_\d)?\.weight|(ssm|ple)_conv1d")
_RANKED = 4  # the last value of pooling_type
_UNSPECIFIED = (1 << 32) - 1  # llama.cpp's -1, as its own model saver stores it


@dataclass(frozen=True)
class Review:
    findings: list[Finding]
    unchecked: str = ""  # why the tensors were not held to the keys, if they were not

    @property
    def errors(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity == "error"]


def review(model: Structure) -> Review:
    kind, found = kind_of(model), list(keys.malformed(model, keys.GENERAL))
    if "general.architecture" in model.metadata and found:
        if not keys.STRING.fits(model.metadata["general.architecture"]):
            return Review(found, "its architecture is unreadable")
    own = (_language_model if kind in LANGUAGE_MODELS else _OTHER_KINDS[kind])(model)
    return Review(found + own.findings, own.unchecked)


def _language_model(model: Structure) -> Review:
    """Each stage reads only what those before it have found sound."""
    if "general.architecture" not in model.metadata:
        return Review(list(keys.missing(model, ["general.architecture"])), "it has no architecture")
    tokenizer = _vocabulary(model)
    found = [*tokenizer.findings, *_check_any_tensor(model)]
    for stage in (_check_keys, _check_conditional_keys, _check_limits):
        found += (own := Review(list(stage(model)))).findings
        if own.errors or tokenizer.unchecked:
            return Review(found, "the keys that give their shapes are not sound")
    found += _check_pooling(model)
    if architecture := ARCHITECTURES.get(model.architecture):
        return Review([*found, *tensors.check_tensors(model, architecture)])
    checked = "only their names were" if names.is_listed(model.architecture) else "few rules were"
    cause = f"ggufkit lacks the shapes of {model.architecture}'s tensors, so {checked} checked"
    return Review([*found, *names.check_names(model)], cause)


def _vocabulary(model: Structure) -> Review:
    form = list(vocabulary.check_form(model))
    found = [*form, *vocabulary.check_spelling(model), *check_templates(model)]
    if form:
        return Review(found, "its vocabulary is not sound")
    return Review([*found, *vocabulary.check_contents(model)])


def _check_keys(model: Structure) -> Iterator[Finding]:
    prefix, architecture = f"{model.architecture}.", ARCHITECTURES.get(model.architecture)
    read = keys.WIDESPREAD
    if architecture:
        read = {key: keys.PARTICULAR[key] for key in architecture.keys}
        unread = {key: form for key, form in keys.WIDESPREAD.items() if key not in read}
        yield from keys.missing(model, architecture.needs, prefix)
        yield from keys.malformed(model, unread, prefix, "warning")
    yield from keys.missing(model, keys.REQUIRED, prefix)
    yield from keys.malformed(model, keys.COMMON | read, prefix)
    yield from keys.unlisted(model, keys.CHOICES, prefix)


def _check_conditional_keys(model: Structure) -> Iterator[Finding]:
    if architecture := ARCHITECTURES.get(model.architecture):
        for needed, applies in architecture.required_if.items():
            if applies(Hyperparameters(model)):
                yield from keys.missing(model, needed.split(), f"{model.architecture}.")


def _check_limits(model: Structure) -> Iterator[Finding]:
    architecture = ARCHITECTURES.get(model.architecture)
    for words, holds in {
        **hyperparameters.COMMON,
        **(architecture.limits if architecture else {}),
    }.items():
        if not holds(Hyperparameters(model)):
            cause = f"{model.path}: among the keys of {model.architecture}, {words}"
            yield Finding("model.shapes", f"{cause}. {keys.SET_IT}")
            return


def _check_any_tensor(model: Structure) -> Iterator[Finding]:
    count = model.metadata.get(key := f"{model.architecture}.block_count")
    blocks = count.decode() if count and keys.U32.fits(count) else math.inf
    for name, tensor in model.tensors.items():
        if (block := block_of(name)) is not None and block >= blocks:
            cause = f"{model.path}: {name} lies beyond the {blocks} blocks of {key}"
            yield Finding("tensor.unused", f"{cause}. {keys.SET_IT}")
        if tensor.type.quantized and _NEVER_QUANTIZED.search(name):
            yield tensors.wrong_type(model, tensor, "F32")


def _check_pooling(model: Structure) -> Iterator[Finding]:
    """How an embedder or a reranker makes one result of a text's tokens."""
    key, pooling = f"{model.architecture}.pooling_type", Hyperparameters(model)["pooling_type"]
    if _RANKED < pooling != _UNSPECIFIED:
        cause = f"{model.path}: {key} is {pooling:,}, and can be at most {_RANKED}"
        yield Finding("key.value", f"{cause}. {keys.SET_IT}")
    if pooling == _RANKED and not any(name.startswith("cls.") for name in model.tensors):
        yield tensors.absent(model, f"cls.output.weight, by which {key} ranks", "warning")
    labels = model.parameters.texts("classifier.output_labels", [])
    head = model.tensors.get("cls.output.weight")
    if labels and head and model.architecture not in ARCHITECTURES:
        if math.prod(head.shape[1:]) != len(labels):
            yield tensors.misshapen(model, head, (*head.shape[:1], len(labels)))


def _accessory(rule: Rule, unchecked: str = "") -> Callable[[Structure], Review]:
    return lambda model: Review(list(rule(model)), unchecked)


def _other(model: Structure) -> Review:
    if not model.tensors and f"{vocabulary.PREFIX}model" in model.metadata:
        return Review(_vocabulary(model).findings)
    found = list(keys.missing(model, ["general.architecture"]))
    return Review(found, "it is made for a program whose rules ggufkit lacks")


_OTHER_KINDS = {
    "adapter": _accessory(check_adapter, "they depend on the adapter's base model"),
    "projector": _accessory(check_projector, "ggufkit lacks those of projectors"),
    "imatrix": _accessory(check_imatrix),
    "table": _accessory(lambda model: keys.missing(model, ["general.architecture"])),
    "diffusion": lambda model: Review([], "ggufkit lacks those of diffusion models"),
    "other": _other,
}
