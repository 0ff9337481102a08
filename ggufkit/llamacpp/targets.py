"""An engine target: what one runtime or importer can load."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from ggufkit.container.kinds import KINDS, kind_of
from ggufkit.container.model import Model, Structure, lenient
from ggufkit.container.tensors import part_names, parts_of
from ggufkit.container.types import TensorType, type_by_name
from ggufkit.errors import InputError, UsageError
from ggufkit.llamacpp.vocabulary import PREFIX, pre_tokenizer_of, text_of
from ggufkit.store.locate import ModelPath
from ggufkit.store.presets import checked, read_preset
from ggufkit.units import as_argument

# What a file is good for, and the command that puts it to that use.


_FILE, _OTHER = "FILE", "MODEL.gguf"
_SERVER, _BESIDE = ("llama-server", "-m", _FILE), ("llama-server", "-m", _OTHER)
_MODES = {"model": (), "reranker": ("--reranking",), "embedder": ("--embedding",)}
_COMPANIONS = {
    "adapter": (*_BESIDE, "--lora", _FILE),
    "projector": (*_BESIDE, "--mmproj", _FILE),
    "table": (*_BESIDE, "--ple", _FILE),
    "imatrix": ("ggufkit", "quantize", _OTHER, "Q4_K_M", "--imatrix", _FILE),
}
_SPECULATIONS = {"eagle3": "draft-eagle3", "dflash": "draft-dflash"}  # the others are MTP heads
_TEXT_DIFFUSERS = ("dream", "llada", "llada-moe", "rnd1")
_SPEECH = ("kokoro", "moshi", "pockettts", "qwen3tts", "tiny-voca", "wavtokenizer-dec", "zonos3")


@dataclass(frozen=True)
class Use:
    kind: str = "model"  # one of `KINDS`
    noun: str = KINDS["model"]
    template: tuple[str, ...] = _SERVER  # empty if no command is known
    fork_types: tuple[str, ...] = ()  # the types that stock llama.cpp does not know
    too_new: tuple[str, ...] | None = None  # what llama.cpp b9222 lacks of it; None if not checked
    unknown: tuple[str, ...] = ()  # what the newest llama.cpp that ggufkit knows lacks too

    @property
    def served(self) -> bool:
        """Whether llama-server runs it as its model."""
        return self.template[: len(_SERVER)] == _SERVER

    @property
    def mode(self) -> tuple[str, ...]:
        """What else llama-server must then be told."""
        return _MODES.get(self.kind, ())

    @property
    def takes_shards(self) -> bool:
        """llama.cpp looks for further shards only in what it loads as a model."""
        return self.kind in (*_MODES, "draft")

    def command(self, path: Path) -> list[str]:
        return [as_argument(path) if word == _FILE else word for word in self.template]


def use_of(model: Structure) -> Use:
    kind = kind_of(model)
    noun, template = KINDS[kind], _COMPANIONS.get(kind, ())
    architecture = lenient(model.metadata, "general.architecture", "")
    if kind == "draft":
        method = _SPECULATIONS.get(architecture, "draft-mtp")
        template = (*_BESIDE, "-md", _FILE, "--spec-type", method)
    elif kind in _MODES and architecture in _TEXT_DIFFUSERS:
        noun, template = "a diffusion language model", ("llama-diffusion-cli", "-m", _FILE)
    elif kind in _MODES and architecture in _SPEECH:
        noun = "a speech model"
    elif kind in _MODES:
        template = (*_SERVER, *_MODES[kind])
    elif kind == "other" and architecture == "controlvector":
        noun, template = "a control vector", (*_BESIDE, "--control-vector", _FILE)
    elif kind == "other" and not model.tensors and "tokenizer.ggml.tokens" in model.metadata:
        noun = "a vocabulary"
    unknown = {tensor.type.name for tensor in model.tensors.values() if not tensor.type.known}
    return Use(kind, noun, template, tuple(sorted(unknown)))


# The newest llama.cpp that ggufkit knows, and one as old as those in Ollama and other programs.
NEWEST, OLDER = "llama.cpp", "llama.cpp-b9222"


@dataclass(frozen=True)
class Target:
    name: str
    description: str = ""
    types: tuple[str, ...] = ()  # if any are listed, only these
    rejected_types: tuple[str, ...] = ()
    rejected_architectures: tuple[str, ...] = ()
    fused: bool = True  # whether it loads two matrices stored as one
    paged: bool = False
    # As with `types`: if any are listed, only these.
    architectures: tuple[str, ...] = ()
    tokenizers: tuple[str, ...] = ()
    pre_tokenizers: tuple[str, ...] = ()

    def accepts(self, kind: TensorType) -> bool:
        listed = kind.name in self.types if self.types else kind.known
        return listed and kind.name not in self.rejected_types


def load_target(name: ModelPath) -> Target:
    path, fields = read_preset(name, "target")
    target = checked(Target, path, {"name": path.stem} | fields)
    try:
        types, rejected = (
            tuple(type_by_name(each).name for each in names)
            for names in (target.types, target.rejected_types)
        )
    except UsageError as error:
        raise InputError(f"{path}: {error}") from None
    return replace(target, types=types, rejected_types=rejected)


_shipped = functools.cache(load_target)


def oldest_engine_for(model: Structure) -> Target:
    """Returns the older llama.cpp, unless only the newest has the model's architecture."""
    older, newest = _shipped(OLDER), _shipped(NEWEST)
    is_new = model.architecture in {*newest.architectures} - {*older.architectures}
    return newest if is_new else older


def checked_use(model: Structure) -> Use:
    """Returns `use_of` the model, with what each of the two llama.cpp builds lacks of it."""
    older, newest = (_lacking(_shipped(name), model) for name in (OLDER, NEWEST))
    return replace(use_of(model), too_new=older, unknown=newest)


def _lacking(target: Target, model: Structure) -> tuple[str, ...]:
    tensors = model.tensors.values()
    found = [f"the {noun} {name}" for noun, name, _ in _unknown(target, model)]
    found += sorted({tensor.type.name for tensor in tensors if not target.accepts(tensor.type)})
    if not target.fused and any(part_names(tensor.name) for tensor in tensors):
        found.append("fused tensors")
    return tuple(found)


def unknown_names(target: Target, model: Structure) -> Iterator[tuple[str, str]]:
    """What no conversion of tensors can help, as a kind and words."""
    for noun, name, key in _unknown(target, model):
        kind = "architecture" if noun == "architecture" else "tokenizer"
        yield kind, f"{target.name} lacks the {noun} {name}. {_remedy(model, key)}"


def _unknown(target: Target, model: Structure) -> Iterator[tuple[str, str, str]]:
    """Yields each name that the target lacks: what it names, the name, and its key."""
    if kind_of(model) == "imatrix":  # it belongs to no architecture
        return
    architecture = text_of(model, "general.architecture") or "unknown"
    if architecture in target.rejected_architectures or _lacks(target.architectures, architecture):
        yield "architecture", architecture, "general.architecture"
    for noun, key, known, name in (
        ("tokenizer", "model", target.tokenizers, text_of(model, f"{PREFIX}model")),
        ("pre-tokenizer", "pre", target.pre_tokenizers, pre_tokenizer_of(model)),
    ):
        if name and _lacks(known, name):
            yield noun, name, PREFIX + key


def _lacks(known: tuple[str, ...], name: str) -> bool:
    return bool(known) and name not in known


def _remedy(model: Structure, key: str) -> str:
    return f"Use a newer engine or another program, or correct {key} in {model.path}"


def obstacles(target: Target, model: Model, paged: bool) -> Iterator[tuple[str, str]]:
    """Each thing that the engine cannot load, as a kind and words."""
    yield from unknown_names(target, model)
    if paged and not target.paged:
        yield "layout", f"{target.name} cannot load a paged table"
    for tensor in model.tensors.values():
        if not target.accepts(tensor.type):
            yield "type", f"{tensor.name} is {tensor.type.name}, which {target.name} cannot load"
        if not target.fused and len(parts_of(model, tensor)) > 1:
            yield "layout", f"{tensor.name} is two matrices in one, which {target.name} cannot load"
