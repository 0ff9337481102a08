"""Files that serve a model, and are none themselves: adapters, projectors, importance matrices."""

import math
import re
from collections.abc import Iterator

from ggufkit.container.header import TensorShape
from ggufkit.container.model import Outline
from ggufkit.container.types import F32
from ggufkit.container.values import Kind
from ggufkit.store.finding import Finding
from ggufkit.store.loader import keys
from ggufkit.store.loader.tensors import absent, wrong_type
from ggufkit.store.loader.vocabulary import text_of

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


def check_adapter(model: Outline) -> Iterator[Finding]:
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


def check_projector(model: Outline) -> Iterator[Finding]:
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


def check_imatrix(model: Outline) -> Iterator[Finding]:
    yield from keys.malformed(model, _IMATRIX)
    yield from _unpaired(model, _STATISTICS)
    for stem, sums, counts in _pairs(model, _STATISTICS):
        yield from (wrong_type(model, each, "F32") for each in (sums, counts) if each.type != F32)
        values, matrices = math.prod(sums.shape), math.prod(counts.shape)
        if not matrices or values % matrices:
            cause = f"{stem} has {values:,} sums, which do not suit its {matrices:,} counts"
            yield Finding("model.shapes", f"{model.path}: {cause}. {_MEASURE}")


def _stems(model: Outline, endings: tuple[str, str]) -> list[str]:
    return list(dict.fromkeys(n.rpartition(".")[0] for n in model.tensors if n.endswith(endings)))


def _unpaired(model: Outline, endings: tuple[str, str]) -> Iterator[Finding]:
    for stem in _stems(model, endings) or ["*"]:
        yield from (absent(model, stem + end) for end in endings if stem + end not in model.tensors)


def _pairs(
    model: Outline, endings: tuple[str, str]
) -> Iterator[tuple[str, TensorShape, TensorShape]]:
    for stem in _stems(model, endings):
        first, second = (model.tensors.get(stem + end) for end in endings)
        if first and second:
            yield stem, first, second
