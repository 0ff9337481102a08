"""A model's tensors against those that its keys call for."""

import functools
import math
import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from ggufkit.container.header import TensorShape
from ggufkit.container.model import Structure
from ggufkit.container.tensors import TABLE, block_of
from ggufkit.container.types import F32, INTEGER_TYPES
from ggufkit.errors import Finding
from ggufkit.llamacpp.architectures import Architecture
from ggufkit.llamacpp.hyperparameters import Hyperparameters, full_name
from ggufkit.llamacpp.shapes import Reshaped, Shapes

CONVERT = "Convert the model again"
_OF_A_PROJECTOR = re.compile(r"(v|a|mm|resampler)\.")
# These matrices may have factors beside them, for themselves and for their inputs.
_SCALED = re.compile(
    r"(output|blk\.\d+\.(attn_([qkv]|qkv|output|gate)|ffn_(gate|up|gate_up|down)(_exps|_shexp)?"
    r"|ssm_(in|out|alpha|beta)|nextn\.(eh_proj|shared_head_head)))\.weight"
)
# The CPU adds these to activations, or multiplies by them value by value, only as F32.
_ELEMENTWISE = re.compile(
    r"norm(_\w+)?\.weight$|\.(bias|scale|[kv]_scale|ssm_a)$|^rope_"
    r"|(ssm_conv1d|attn_sinks|hc_\w+_(base|scale))\.weight$"
)


class Wanted(NamedTuple):
    shape: tuple[int, ...]
    required: bool


def check_tensors(model: Structure, architecture: Architecture) -> Iterator[Finding]:
    sizes = Hyperparameters(model)
    wanted = _wanted(sizes, architecture)
    for name, (shape, required) in wanted.items():
        if tensor := model.tensors.get(name):
            yield from _check_tensor(model, tensor, shape)
        elif required:
            yield absent(model, name)
    for name in model.tensors:
        if name not in wanted and (block_of(name) or 0) < sizes.blocks:
            yield stray(model, name)
    yield from _gaps(sizes, wanted)


def absent(model: Structure, name: str, severity: str = "error") -> Finding:
    message = f"{model.path} lacks the tensor {name}. Convert or download it again"
    return Finding("tensor.missing", message, severity)


def is_of_a_projector(name: str) -> bool:
    return bool(_OF_A_PROJECTOR.match(name))


def stray(model: Structure, name: str) -> Finding:
    remedy = "Check the keys that size the model, or convert it again"
    if is_of_a_projector(name):
        remedy = "It belongs in a projector file of its own, which the converter's --mmproj writes"
    cause = f"{model.architecture} has no use for {name}, so llama.cpp refuses the file"
    return Finding("tensor.unused", f"{model.path}: {cause}. {remedy}")


def misshapen(model: Structure, tensor: TensorShape, shape: tuple[int, ...]) -> Finding:
    found, wanted = (" x ".join(map(str, each)) or "1" for each in (tensor.shape, shape))
    cause = f"{tensor.name} is {found}, where the keys call for {wanted}"
    return Finding("model.shapes", f"{model.path}: {cause}. Correct the keys, or convert it again")


def _wanted(sizes: Hyperparameters, architecture: Architecture) -> dict[str, Wanted]:
    """A file may hold only the trunk, or only the blocks that predict further tokens."""
    held = {block_of(name) for name in sizes.model.tensors} - {None}
    trunk, extra = range(sizes.trunk), range(sizes.trunk, sizes.blocks)
    is_draft = bool(architecture.next_token and held and held <= set(extra))
    wanted = _named(sizes, architecture.outside(sizes))
    if is_draft:
        wanted |= {n: w._replace(required=False) for n, w in wanted.items() if "output_hc" in n}
    for s in map(sizes.at, () if is_draft else trunk):
        wanted |= _named(s, architecture.block(s))
    if architecture.next_token and not held.isdisjoint(extra):
        for s in map(sizes.at, extra):
            wanted |= _named(s, architecture.block(s) | architecture.next_token(s))
    return wanted


def _named(s: Hyperparameters, shapes: Shapes) -> dict[str, Wanted]:
    wanted = {
        s.prefix + full_name(name.removesuffix("?")): Wanted(shape, not name.endswith("?"))
        for name, shape in shapes.items()
    }
    factors = {f"{s.prefix}attn_{part}.{part}_scale": (1,) for part in "kv" if s.prefix}
    for name in filter(_SCALED.fullmatch, wanted):
        for ending in ("scale", "input_scale"):
            factors[name.removesuffix("weight") + ending] = (s.experts if "_exps" in name else 1,)
    return wanted | {name: Wanted(shape, False) for name, shape in factors.items()}


def _check_tensor(
    model: Structure, tensor: TensorShape, shape: tuple[int, ...]
) -> Iterator[Finding]:
    if isinstance(shape, Reshaped):
        fits = math.prod(tensor.shape) == math.prod(shape)
    else:
        fits = (*tensor.shape, 1, 1, 1, 1)[:4] == (*shape, 1, 1, 1, 1)[:4]
    if not fits:
        yield misshapen(model, tensor, shape)
    if _ELEMENTWISE.search(tensor.name) and tensor.type.known and tensor.type != F32:
        yield wrong_type(model, tensor, "F32")
    elif tensor.type in INTEGER_TYPES and tensor.name != TABLE:
        yield wrong_type(model, tensor, "float or quantized")


def wrong_type(model: Structure, tensor: TensorShape, wanted: str) -> Finding:
    cause = f"{tensor.name} is {tensor.type.name}, and must be {wanted}"
    return Finding("tensor.needs-float", f"{model.path}: {cause}. {CONVERT}")


def _gaps(sizes: Hyperparameters, wanted: dict[str, Wanted]) -> Iterator[Finding]:
    """llama.cpp runs on without an optional tensor, even if only one block has lost it."""
    optional = {
        name: name.split(".", 2)[2]
        for name, each in wanted.items()
        if not each.required and not name.endswith("scale")
        if (block := block_of(name)) is not None and block < sizes.trunk
    }
    held = {part for name, part in optional.items() if name in sizes.model.tensors}
    for name, part in optional.items():
        if part in held and name not in sizes.model.tensors:
            yield absent(sizes.model, f"{name}, which other blocks have", "warning")


# What can be said of an architecture's tensors without a table of their shapes.
#
# The `gguf` package lists the names that each architecture may have. It trails llama.cpp, so an
# architecture that it lacks is held only to what is true of all.


# llama.cpp takes these in more architectures than the package lists them for.
_LISTED_TOO_RARELY = re.compile(
    r"rope_\w+|cls(\.\w+)?|dense_\d|output|token_types"
    r"|blk\.N\.(nextn\.\w+|attn_([qkv]|qkv)|exp_probs_b|post_attention_norm|layer_output_norm"
    r"|ffn\.act|ffn_(gate_inp|norm_ada_\w+|latent_\w+|(gate|up|gate_up|down)(_exps|_shexp)?))"
)
_MAY_HAVE_EMPTY_BLOCKS = ("deci",)
_MAY_LACK_EMBEDDINGS = ("codeshell",)
_EMBEDS_AT_ANOTHER_WIDTH = ("wavtokenizer-dec",)


@functools.cache
def _listed(architecture: str) -> frozenset[str]:
    import gguf

    kinds = (k for k, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    tensors = (tensor for kind in kinds for tensor in gguf.MODEL_TENSORS.get(kind, ()))
    return frozenset(re.sub(r"\{\w+\}", "N", gguf.TENSOR_NAMES[tensor]) for tensor in tensors)


def is_listed(architecture: str) -> bool:
    return bool(_listed(architecture))


def may_have(architecture: str, name: str) -> bool:
    if not (listed := _listed(architecture)):
        return not is_of_a_projector(name)
    pattern = re.sub(r"(?<=\.)\d+(?=\.|$)", "N", name)
    stems = (pattern, pattern.rpartition(".")[0])
    return any(stem in listed or _LISTED_TOO_RARELY.fullmatch(stem) for stem in stems)


def check_names(model: Structure) -> Iterator[Finding]:
    architecture, sizes = model.architecture, Hyperparameters(model)
    yield from (stray(model, name) for name in model.tensors if not may_have(architecture, name))
    if not is_listed(architecture):
        return
    if embeddings := model.tensors.get("token_embd.weight"):
        shape = (sizes.hidden, *embeddings.shape[1:])
        if embeddings.shape != shape and architecture not in _EMBEDS_AT_ANOTHER_WIDTH:
            yield misshapen(model, embeddings, shape)
    elif architecture not in _MAY_LACK_EMBEDDINGS:
        yield absent(model, "token_embd.weight")
    if architecture not in _MAY_HAVE_EMPTY_BLOCKS:
        yield from _gaps_in_names(model, sizes.trunk)


def _gaps_in_names(model: Structure, trunk: int) -> Iterator[Finding]:
    """Empty blocks, and one that differs from all the others only by what it lacks."""
    parts: list[set[str]] = [set() for _ in range(trunk)]
    for name in model.tensors:
        if (block := block_of(name)) is not None and block < trunk and not name.endswith("scale"):
            parts[block].add(name.split(".", 2)[2])
    holders = Counter(part for each in parts for part in each)
    for block, own in enumerate(parts):
        if holders and not own:
            cause = f"{model.path} has no tensor of block {block}, and counts {trunk} blocks"
            yield Finding("tensor.missing", f"{cause}. Convert or download it again")
        elif 0 < block < trunk - 1 and all(holders[part] > 1 for part in own):
            for part in sorted(holders.keys() - own):
                if holders[part] == trunk - 1:
                    yield absent(model, f"blk.{block}.{part}, which other blocks have", "warning")
