"""What kind of file a GGUF is, going by its header. Rules, plans and launch lines depend on it."""

import re

from ggufkit.container.metadata import value_or
from ggufkit.container.model import Structure, foreign_kind
from ggufkit.container.tensors import block_of, is_table_only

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
_BY_GENERAL_TYPE = {"adapter": "adapter", "mmproj": "projector", "imatrix": "imatrix"}
# These read another model's hidden states or cache, so they cannot run alone.
_DRAFTS = ("eagle3", "dflash", "gemma4-assistant")
# These have no head that predicts a token.
_ENCODERS = re.compile(r".*bert.*|gemma-embedding\d*|llama-embed|t5encoder")
_POOLED, _RANKED = (1, 2, 3), 4  # values of `pooling_type`: mean, first and last token; a score
_CLASSIFIERS = ("cls.weight", "cls.output.weight")


def kind_of(model: Structure) -> str:
    """One of `KINDS`. It never raises. A damaged model is still a model, as is a paged trunk."""
    architecture = value_or(model.metadata, "general.architecture", "")
    declared = value_or(model.metadata, "general.type", "model")
    if declared in _BY_GENERAL_TYPE:
        return _BY_GENERAL_TYPE[declared]
    if is_table_only(model):
        return "table"
    if architecture == "clip":
        return "projector"
    if foreign := foreign_kind(model.metadata, model.tensors):
        return foreign
    if not model.tensors:  # a vocabulary
        return "other"
    if architecture in _DRAFTS or _has_only_mtp_blocks(model, architecture):
        return "draft"
    pooling = value_or(model.metadata, f"{architecture}.pooling_type", 0)
    if not (pooling in (*_POOLED, _RANKED) or _ENCODERS.fullmatch(architecture)):
        return "model"  # It generates text, even if it also has a classifier.
    ranks = pooling == _RANKED or any(name in model.tensors for name in _CLASSIFIERS)
    return "reranker" if ranks else "embedder"


def _has_only_mtp_blocks(model: Structure, architecture: str) -> bool:
    """The blocks that predict further tokens come last, and keep their numbers when cut out."""
    blocks = {block for name in model.tensors if (block := block_of(name)) is not None}
    extra = value_or(model.metadata, f"{architecture}.nextn_predict_layers", 0)
    first_extra = value_or(model.metadata, f"{architecture}.block_count", 0) - extra
    return bool(extra and blocks and min(blocks) >= first_extra)
