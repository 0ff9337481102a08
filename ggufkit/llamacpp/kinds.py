"""Classify a GGUF file (model, adapter, projector, ...), and give the command that uses it."""

from dataclasses import dataclass
from pathlib import Path

from ggufkit.container.metadata import value_or
from ggufkit.container.model import Structure, foreign_kind
from ggufkit.container.tensors import block_of, is_table_only
from ggufkit.llamacpp.architectures import architecture_of
from ggufkit.units import as_argument

# Each kind of file, and its description in messages.
KINDS = {
    "model": "a model",
    "adapter": "an adapter",
    "projector": "a multimodal projector",
    "draft": "a draft for speculative decoding",
    "reranker": "a reranker",
    "embedder": "an embedding model",
    "imatrix": "an importance matrix",
    "table": "an n-gram table",
    "diffusion": "a diffusion model",
    "other": "a GGUF file that is no language model",
}
LANGUAGE_MODELS = ("model", "draft", "reranker", "embedder")
ROTATION_KEY = "prism.hadamard.version"
RANK_POOLING = 4  # the highest pooling_type; 0 to 3 are none, mean, first token and last token
_BY_GENERAL_TYPE = {"adapter": "adapter", "mmproj": "projector", "imatrix": "imatrix"}

# In these commands, _FILE stands for the file itself, and _BASE_MODEL for the model it goes with.
_FILE, _BASE_MODEL = "FILE", "MODEL.gguf"
_SERVE, _SERVE_BASE = ("llama-server", "-m", _FILE), ("llama-server", "-m", _BASE_MODEL)
_SERVER_MODES = {"model": (), "reranker": ("--reranking",), "embedder": ("--embedding",)}
_COMPANION_COMMANDS = {
    "adapter": (*_SERVE_BASE, "--lora", _FILE),
    "projector": (*_SERVE_BASE, "--mmproj", _FILE),
    "table": (*_SERVE_BASE, "--ple", _FILE),
    "imatrix": ("ggufkit", "quantize", _BASE_MODEL, "Q4_K_M", "--imatrix", _FILE),
}


def kind_of(model: Structure) -> str:
    """Return the file's kind, a key of `KINDS`. This never raises.

    A damaged model counts as a "model", and so does the trunk (main GGUF) of a paged model.
    """
    role = architecture_of(model).role
    if declared := _BY_GENERAL_TYPE.get(value_or(model.metadata, "general.type", "model")):
        return declared
    if is_table_only(model):
        return "table"
    if role == "projector":
        return "projector"
    if foreign := foreign_kind(model.metadata, model.tensors):
        return foreign
    if not model.tensors:  # a vocabulary-only file
        return "other"
    if role == "draft" or _has_only_mtp_blocks(model):
        return "draft"
    pooling = _integer(model, "pooling_type")
    if role != "encoder" and not 0 < pooling <= RANK_POOLING:
        return "model"  # It generates text, even if it also has a classifier.
    has_classifier = "cls.weight" in model.tensors or "cls.output.weight" in model.tensors
    return "reranker" if pooling == RANK_POOLING or has_classifier else "embedder"


def is_rotated(model: Structure) -> bool:
    """Tell whether a model has Hadamard-rotated weights, which `rotation` describes."""
    return ROTATION_KEY in model.metadata


def _integer(model: Structure, key: str) -> int:
    """Return the value of `<architecture>.<key>`, or 0 if it is absent or not an integer."""
    architecture = value_or(model.metadata, "general.architecture", "")
    return int(value_or(model.metadata, f"{architecture}.{key}", 0))


def _has_only_mtp_blocks(model: Structure) -> bool:
    """Tell whether the file holds only a model's trailing multi-token prediction (MTP) blocks.

    Such a file keeps the block numbers and the `block_count` of the whole model.
    """
    blocks = {block for name in model.tensors if (block := block_of(name)) is not None}
    count = _integer(model, "nextn_predict_layers")
    return bool(count and blocks and min(blocks) >= _integer(model, "block_count") - count)


def is_adapter(model: Structure) -> bool:
    return model.keys.text("general.type", "model") == "adapter"


def has_unknown_tensor_names(model: Structure) -> bool:
    """Tell whether the file may name its tensors differently from llama.cpp.

    The sign is a missing `block_count`, except in a projector or an adapter. This also catches
    another program's file that borrows llama.cpp's tokenizer keys or `blk.N.` names, which
    `kind_of` classifies as a damaged model.
    """
    counts_blocks = "block_count" in model.parameters
    return not (counts_blocks or architecture_of(model).role == "projector" or is_adapter(model))


@dataclass(frozen=True)
class IntendedUse:
    """How a GGUF file is meant to be used, and which llama.cpp builds can load it."""

    kind: str = "model"  # a key of `KINDS`
    noun: str = KINDS["model"]  # its description in messages
    template: tuple[str, ...] = _SERVE  # argv that uses the file, or () if no command is known
    fork_types: tuple[str, ...] = ()  # its tensor types that only forks of llama.cpp support
    # Its features that the older build b9222 cannot load: () if none, and None if not checked.
    too_new: tuple[str, ...] | None = None
    unknown: tuple[str, ...] = ()  # its features that even the newest known build cannot load
    rotated: bool = False

    @property
    def served(self) -> bool:
        """Whether llama-server loads the file as its main model, with -m."""
        return self.template[: len(_SERVE)] == _SERVE

    @property
    def mode(self) -> tuple[str, ...]:
        """The flags that llama-server needs for an embedder or a reranker."""
        return _SERVER_MODES.get(self.kind, ())

    @property
    def takes_shards(self) -> bool:
        """Whether the file may be split. llama.cpp looks for the shards of language models only."""
        return self.kind in LANGUAGE_MODELS

    def command(self, path: Path, bridged: bool = False) -> list[str]:
        """Return the command that uses the file, under `ggufkit exec` if `bridged`."""
        if bridged:
            return ["ggufkit", "exec", as_argument(path), "--", "llama-server", *self.mode]
        return [as_argument(path) if argument == _FILE else argument for argument in self.template]


def intended_use(model: Structure) -> IntendedUse:
    """Return the file's intended use. `targets.checked_use` also checks which builds load it."""
    kind, arch = kind_of(model), architecture_of(model)
    noun, template = KINDS[kind], _COMPANION_COMMANDS.get(kind, ())
    if kind == "draft":
        template = (*_SERVE_BASE, "-md", _FILE, "--spec-type", arch.spec_type)
    elif kind in _SERVER_MODES and arch.role == "diffusion":
        noun, template = "a diffusion language model", ("llama-diffusion-cli", "-m", _FILE)
    elif kind in _SERVER_MODES and arch.role == "speech":
        noun = "a speech model"
    elif kind in _SERVER_MODES:
        template = (*_SERVE, *_SERVER_MODES[kind])
    elif kind == "other" and arch.role == "control vector":
        noun, template = "a control vector", (*_SERVE_BASE, "--control-vector", _FILE)
    elif kind == "other" and not model.tensors and "tokenizer.ggml.tokens" in model.metadata:
        noun = "a vocabulary"
    fork_types = {tensor.type.name for tensor in model.tensors.values() if not tensor.type.known}
    return IntendedUse(kind, noun, template, tuple(sorted(fork_types)), rotated=is_rotated(model))
