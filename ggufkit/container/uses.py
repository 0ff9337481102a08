"""What a file is good for, and the command that puts it to that use."""

from dataclasses import dataclass
from pathlib import Path

from ggufkit.container.foreign import lenient
from ggufkit.container.kinds import KINDS, kind_of
from ggufkit.container.model import Outline
from ggufkit.units import as_argument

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


def use_of(model: Outline) -> Use:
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
