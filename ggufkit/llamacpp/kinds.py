"""What kind of file a GGUF is, going by its header, and the command that puts it to use."""

from dataclasses import dataclass
from pathlib import Path

from ggufkit.container.metadata import value_or
from ggufkit.container.model import Structure, foreign_kind
from ggufkit.container.tensors import block_of, is_table_only
from ggufkit.llamacpp.architectures import architecture_of
from ggufkit.units import as_argument

# Each kind, and what a sentence calls it.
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
RANK_POOLING = 4  # the last value of pooling_type. Before it are none, mean, first and last token
_BY_GENERAL_TYPE = {"adapter": "adapter", "mmproj": "projector", "imatrix": "imatrix"}

# In these commands, _FILE stands for the file itself and _OTHER for the model that it serves.
_FILE, _OTHER = "FILE", "MODEL.gguf"
_SERVE, _SERVE_OTHER = ("llama-server", "-m", _FILE), ("llama-server", "-m", _OTHER)
_SERVER_MODES = {"model": (), "reranker": ("--reranking",), "embedder": ("--embedding",)}
_ACCESSORY_COMMANDS = {
    "adapter": (*_SERVE_OTHER, "--lora", _FILE),
    "projector": (*_SERVE_OTHER, "--mmproj", _FILE),
    "table": (*_SERVE_OTHER, "--ple", _FILE),
    "imatrix": ("ggufkit", "quantize", _OTHER, "Q4_K_M", "--imatrix", _FILE),
}


def kind_of(model: Structure) -> str:
    """Return one of `KINDS`. It never raises: a damaged model is a model, as is a paged trunk."""
    role = architecture_of(model).role
    if declared := _BY_GENERAL_TYPE.get(value_or(model.metadata, "general.type", "model")):
        return declared
    if is_table_only(model):
        return "table"
    if role == "projector":
        return "projector"
    if foreign := foreign_kind(model.metadata, model.tensors):
        return foreign
    if not model.tensors:  # a vocabulary
        return "other"
    if role == "draft" or _has_only_mtp_blocks(model):
        return "draft"
    pooling = _integer(model, "pooling_type")
    if role != "encoder" and not 0 < pooling <= RANK_POOLING:
        return "model"  # It generates text, even if it also has a classifier.
    has_classifier = "cls.weight" in model.tensors or "cls.output.weight" in model.tensors
    return "reranker" if pooling == RANK_POOLING or has_classifier else "embedder"


def _integer(model: Structure, key: str) -> int:
    """Return a key under the architecture's name, or 0 if it is absent or no integer."""
    architecture = value_or(model.metadata, "general.architecture", "")
    return int(value_or(model.metadata, f"{architecture}.{key}", 0))


def _has_only_mtp_blocks(model: Structure) -> bool:
    """MTP blocks come last in a model, and keep their numbers in a file of their own."""
    blocks = {block for name in model.tensors if (block := block_of(name)) is not None}
    count = _integer(model, "nextn_predict_layers")
    return bool(count and blocks and min(blocks) >= _integer(model, "block_count") - count)


def is_adapter(model: Structure) -> bool:
    return model.keys.text("general.type", "model") == "adapter"


def has_unknown_tensor_names(model: Structure) -> bool:
    """Tell whether llama.cpp's rules for tensor names may not hold, since no key counts blocks.

    That is so for every foreign file, and also for another program's file that only borrows
    llama.cpp's tokenizer keys or `blk.N.` names, which `kind_of` takes for a damaged model.
    """
    counts_blocks = "block_count" in model.parameters
    return not (counts_blocks or architecture_of(model).role == "projector" or is_adapter(model))


@dataclass(frozen=True)
class Use:
    """What a file is good for, and what a program needs in order to load it."""

    kind: str = "model"  # one of `KINDS`
    noun: str = KINDS["model"]
    template: tuple[str, ...] = _SERVE  # the command that uses the file, if one is known
    fork_types: tuple[str, ...] = ()  # the tensor types that stock llama.cpp does not know
    too_new: tuple[str, ...] | None = None  # what llama.cpp b9222 lacks of it; None if not checked
    unknown: tuple[str, ...] = ()  # what the newest llama.cpp that ggufkit knows lacks too

    @property
    def served(self) -> bool:
        """Whether llama-server runs the file as its model."""
        return self.template[: len(_SERVE)] == _SERVE

    @property
    def mode(self) -> tuple[str, ...]:
        """The flags that llama-server needs for an embedder or a reranker."""
        return _SERVER_MODES.get(self.kind, ())

    @property
    def takes_shards(self) -> bool:
        """Whether the file may be split. llama.cpp looks for the shards of language models only."""
        return self.kind in LANGUAGE_MODELS

    def command(self, path: Path) -> list[str]:
        return [as_argument(path) if word == _FILE else word for word in self.template]


def use_of(model: Structure) -> Use:
    kind, row = kind_of(model), architecture_of(model)
    noun, template = KINDS[kind], _ACCESSORY_COMMANDS.get(kind, ())
    if kind == "draft":
        template = (*_SERVE_OTHER, "-md", _FILE, "--spec-type", row.spec_type)
    elif kind in _SERVER_MODES and row.role == "diffusion":
        noun, template = "a diffusion language model", ("llama-diffusion-cli", "-m", _FILE)
    elif kind in _SERVER_MODES and row.role == "speech":
        noun = "a speech model"
    elif kind in _SERVER_MODES:
        template = (*_SERVE, *_SERVER_MODES[kind])
    elif kind == "other" and row.role == "control vector":
        noun, template = "a control vector", (*_SERVE_OTHER, "--control-vector", _FILE)
    elif kind == "other" and not model.tensors and "tokenizer.ggml.tokens" in model.metadata:
        noun = "a vocabulary"
    fork_types = {tensor.type.name for tensor in model.tensors.values() if not tensor.type.known}
    return Use(kind, noun, template, tuple(sorted(fork_types)))
