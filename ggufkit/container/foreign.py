"""GGUF files that were made for other programs, which llama.cpp's limits do not bind."""

import re
from collections.abc import Collection
from typing import Any

from ggufkit.container.values import Metadata

# Image and video models. Some converters name the architecture, and some write no keys at all.
_DIFFUSERS = re.compile(r"aura|cosmos|flux|hidream|hyvid|ltxv|lumina|qwen_image|sd[\dx]|wan")
_DIFFUSER_TENSORS = re.compile(
    r"(^|\.)(diffusion_model|first_stage_model|(double|single|joint|input)_blocks"
    r"|time_embed(ding)?|time_text_embed|t_embedder)\."
)
_OUR_TENSORS = re.compile(r"blk\.|(per_layer_)?token_embd\.weight$")


def foreign_kind(metadata: Metadata, tensors: Collection[str]) -> str | None:
    """`diffusion` or `other`; None for a file of llama.cpp's. Any one sign of that will do, so
    that a model that lost a key is not excused as a foreign file."""
    architecture = lenient(metadata, "general.architecture", "")
    declared = lenient(metadata, "general.type", "")
    if (
        declared in ("adapter", "mmproj", "imatrix")
        or architecture == "clip"
        or f"{architecture}.block_count" in metadata
        or "tokenizer.ggml.model" in metadata
        or any(map(_OUR_TENSORS.match, tensors))
    ):
        return None
    named = _DIFFUSERS.match(architecture) or declared == "diffusion"
    return "diffusion" if named or any(map(_DIFFUSER_TENSORS.search, tensors)) else "other"


def lenient(metadata: Metadata, key: str, default: object) -> Any:
    """A key of the wrong type is for the gates to report. Here it counts as absent."""
    value = metadata[key].decode() if key in metadata else default
    return value if type(value) is type(default) else default
