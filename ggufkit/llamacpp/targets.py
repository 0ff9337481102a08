"""Targets: presets that list what one build of llama.cpp, or another engine, can load."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace

from ggufkit.container.model import Model, Structure
from ggufkit.container.tensors import part_names, parts_of
from ggufkit.container.types import TensorType, type_by_name
from ggufkit.errors import InputError, UsageError
from ggufkit.llamacpp.keys import text_of
from ggufkit.llamacpp.kinds import Use, kind_of, use_of
from ggufkit.llamacpp.vocabulary import pre_tokenizer_of
from ggufkit.presets import PresetName, convert_fields, read_preset

# The newest llama.cpp that ggufkit knows, and one as old as those in Ollama and other programs.
NEWEST, OLDER = "llama.cpp", "llama.cpp-b9222"


@dataclass(frozen=True)
class Target:
    """What an engine can load. An empty list of types, architectures or tokenizers allows all."""

    name: str
    description: str = ""
    types: tuple[str, ...] = ()
    rejected_types: tuple[str, ...] = ()
    rejected_architectures: tuple[str, ...] = ()
    fused: bool = True  # whether it loads two matrices stored as one
    paged: bool = False
    architectures: tuple[str, ...] = ()
    tokenizers: tuple[str, ...] = ()
    pre_tokenizers: tuple[str, ...] = ()

    def accepts(self, kind: TensorType) -> bool:
        listed = kind.name in self.types if self.types else kind.known
        return listed and kind.name not in self.rejected_types


def load_target(name: PresetName) -> Target:
    """Load a target that ships with ggufkit by its name, or the user's own by its path."""
    path, fields = read_preset(name, "target")
    target = convert_fields(Target, path, {"name": path.stem} | fields)
    try:
        types = tuple(type_by_name(each).name for each in target.types)
        rejected = tuple(type_by_name(each).name for each in target.rejected_types)
    except UsageError as error:
        raise InputError(f"{path}: {error.cause}", error.remedy) from None
    return replace(target, types=types, rejected_types=rejected)


_shipped_target = functools.cache(load_target)


def oldest_engine_for(model: Structure) -> Target:
    """Return the older llama.cpp, unless only the newest has the model's architecture."""
    older, newest = _shipped_target(OLDER), _shipped_target(NEWEST)
    is_new = model.architecture in {*newest.architectures} - {*older.architectures}
    return newest if is_new else older


def checked_use(model: Structure) -> Use:
    """Return the model's `Use`, with what each of the two llama.cpp builds lacks to load it."""
    older, newest = _shipped_target(OLDER), _shipped_target(NEWEST)
    return replace(use_of(model), too_new=_lacks(older, model), unknown=_lacks(newest, model))


def _lacks(target: Target, model: Structure) -> tuple[str, ...]:
    tensors = model.tensors.values()
    found = [f"the {noun} {name}" for noun, name, _ in _unknown_names(target, model)]
    found += sorted({tensor.type.name for tensor in tensors if not target.accepts(tensor.type)})
    if not target.fused and any(part_names(tensor.name) for tensor in tensors):
        found.append("fused tensors")
    return tuple(found)


def _unknown_names(target: Target, model: Structure) -> Iterator[tuple[str, str, str]]:
    """Yield each name in the keys that the target lacks: what it names, the name, and its key."""
    if kind_of(model) == "imatrix":  # It belongs to no architecture.
        return
    name = text_of(model, "general.architecture") or "unknown"
    is_unlisted = target.architectures and name not in target.architectures
    if is_unlisted or name in target.rejected_architectures:
        yield "architecture", name, "general.architecture"
    name = text_of(model, "tokenizer.ggml.model")
    if name and target.tokenizers and name not in target.tokenizers:
        yield "tokenizer", name, "tokenizer.ggml.model"
    name = pre_tokenizer_of(model)
    if name and target.pre_tokenizers and name not in target.pre_tokenizers:
        yield "pre-tokenizer", name, "tokenizer.ggml.pre"


def unknown_names(target: Target, model: Structure) -> Iterator[tuple[str, str]]:
    """Yield a category and a message for an architecture or tokenizer that the target lacks.

    No conversion of tensors can help with those.
    """
    for noun, name, key in _unknown_names(target, model):
        remedy = f"Use a newer engine or another program, or correct {key} in {model.path}"
        yield noun.removeprefix("pre-"), f"{target.name} lacks the {noun} {name}. {remedy}"


def obstacles(target: Target, model: Model, paged: bool) -> Iterator[tuple[str, str]]:
    """Yield a category and a message for each part of the model that the target cannot load."""
    yield from unknown_names(target, model)
    if paged and not target.paged:
        yield "layout", f"{target.name} cannot load a paged table"
    for tensor in model.tensors.values():
        if not target.accepts(tensor.type):
            yield "type", f"{tensor.name} is {tensor.type.name}, which {target.name} cannot load"
        if not target.fused and len(parts_of(model, tensor)) > 1:
            yield "layout", f"{tensor.name} is two matrices in one, which {target.name} cannot load"
