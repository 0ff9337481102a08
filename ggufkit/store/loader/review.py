"""Which rules a file is held to, by its kind. They read only the header, so a plan has them too."""

import math
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from ggufkit.container.kinds import kind_of
from ggufkit.container.model import Outline
from ggufkit.container.roles import block_of
from ggufkit.store.finding import Finding
from ggufkit.store.loader import accessories, keys, limits, names, tensors, vocabulary
from ggufkit.store.loader.architectures import ARCHITECTURES
from ggufkit.store.loader.sizes import Sizes
from ggufkit.store.loader.template import check_templates

Rule = Callable[[Outline], Iterable[Finding]]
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


def review(model: Outline) -> Review:
    kind, found = kind_of(model), list(keys.malformed(model, keys.GENERAL))
    if "general.architecture" in model.metadata and found:
        if not keys.STRING.fits(model.metadata["general.architecture"]):
            return Review(found, "its architecture is unreadable")
    own = (_language_model if kind in LANGUAGE_MODELS else _OTHER_KINDS[kind])(model)
    return Review(found + own.findings, own.unchecked)


def _language_model(model: Outline) -> Review:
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


def _vocabulary(model: Outline) -> Review:
    form = list(vocabulary.check_form(model))
    found = [*form, *vocabulary.check_spelling(model), *check_templates(model)]
    if form:
        return Review(found, "its vocabulary is not sound")
    return Review([*found, *vocabulary.check_contents(model)])


def _check_keys(model: Outline) -> Iterator[Finding]:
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


def _check_conditional_keys(model: Outline) -> Iterator[Finding]:
    if architecture := ARCHITECTURES.get(model.architecture):
        for needed, applies in architecture.required_if.items():
            if applies(Sizes(model)):
                yield from keys.missing(model, needed.split(), f"{model.architecture}.")


def _check_limits(model: Outline) -> Iterator[Finding]:
    architecture = ARCHITECTURES.get(model.architecture)
    for words, holds in {**limits.COMMON, **(architecture.limits if architecture else {})}.items():
        if not holds(Sizes(model)):
            cause = f"{model.path}: among the keys of {model.architecture}, {words}"
            yield Finding("model.shapes", f"{cause}. {keys.SET_IT}")
            return


def _check_any_tensor(model: Outline) -> Iterator[Finding]:
    count = model.metadata.get(key := f"{model.architecture}.block_count")
    blocks = count.decode() if count and keys.U32.fits(count) else math.inf
    for name, tensor in model.tensors.items():
        if (block := block_of(name)) is not None and block >= blocks:
            cause = f"{model.path}: {name} lies beyond the {blocks} blocks of {key}"
            yield Finding("tensor.unused", f"{cause}. {keys.SET_IT}")
        if tensor.type.quantized and _NEVER_QUANTIZED.search(name):
            yield tensors.wrong_type(model, tensor, "F32")


def _check_pooling(model: Outline) -> Iterator[Finding]:
    """How an embedder or a reranker makes one result of a text's tokens."""
    key, pooling = f"{model.architecture}.pooling_type", Sizes(model)["pooling_type"]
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


def _accessory(rule: Rule, unchecked: str = "") -> Callable[[Outline], Review]:
    return lambda model: Review(list(rule(model)), unchecked)


def _other(model: Outline) -> Review:
    if not model.tensors and f"{vocabulary.PREFIX}model" in model.metadata:
        return Review(_vocabulary(model).findings)
    found = list(keys.missing(model, ["general.architecture"]))
    return Review(found, "it is made for a program whose rules ggufkit lacks")


_OTHER_KINDS = {
    "adapter": _accessory(accessories.check_adapter, "they depend on the adapter's base model"),
    "projector": _accessory(accessories.check_projector, "ggufkit lacks those of projectors"),
    "imatrix": _accessory(accessories.check_imatrix),
    "table": _accessory(lambda model: keys.missing(model, ["general.architecture"])),
    "diffusion": lambda model: Review([], "ggufkit lacks those of diffusion models"),
    "other": _other,
}
