"""A model's tensors against those that its keys call for."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from ggufkit.container.header import TensorShape
from ggufkit.container.model import Outline
from ggufkit.container.roles import TABLE, block_of
from ggufkit.container.types import F32, INTEGER_TYPES
from ggufkit.store.finding import Finding
from ggufkit.store.loader.architectures import Architecture
from ggufkit.store.loader.shapes import Reshaped, Shapes
from ggufkit.store.loader.sizes import Sizes, full_name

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


def check_tensors(model: Outline, architecture: Architecture) -> Iterator[Finding]:
    sizes = Sizes(model)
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


def absent(model: Outline, name: str, severity: str = "error") -> Finding:
    message = f"{model.path} lacks the tensor {name}. Convert or download it again"
    return Finding("tensor.missing", message, severity)


def is_of_a_projector(name: str) -> bool:
    return bool(_OF_A_PROJECTOR.match(name))


def stray(model: Outline, name: str) -> Finding:
    remedy = "Check the keys that size the model, or convert it again"
    if is_of_a_projector(name):
        remedy = "It belongs in a projector file of its own, which the converter's --mmproj writes"
    cause = f"{model.architecture} has no use for {name}, so llama.cpp refuses the file"
    return Finding("tensor.unused", f"{model.path}: {cause}. {remedy}")


def misshapen(model: Outline, tensor: TensorShape, shape: tuple[int, ...]) -> Finding:
    found, wanted = (" x ".join(map(str, each)) or "1" for each in (tensor.shape, shape))
    cause = f"{tensor.name} is {found}, where the keys call for {wanted}"
    return Finding("model.shapes", f"{model.path}: {cause}. Correct the keys, or convert it again")


def _wanted(sizes: Sizes, architecture: Architecture) -> dict[str, Wanted]:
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


def _named(s: Sizes, shapes: Shapes) -> dict[str, Wanted]:
    wanted = {
        s.prefix + full_name(name.removesuffix("?")): Wanted(shape, not name.endswith("?"))
        for name, shape in shapes.items()
    }
    factors = {f"{s.prefix}attn_{part}.{part}_scale": (1,) for part in "kv" if s.prefix}
    for name in filter(_SCALED.fullmatch, wanted):
        for ending in ("scale", "input_scale"):
            factors[name.removesuffix("weight") + ending] = (s.experts if "_exps" in name else 1,)
    return wanted | {name: Wanted(shape, False) for name, shape in factors.items()}


def _check_tensor(model: Outline, tensor: TensorShape, shape: tuple[int, ...]) -> Iterator[Finding]:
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


def wrong_type(model: Outline, tensor: TensorShape, wanted: str) -> Finding:
    cause = f"{tensor.name} is {tensor.type.name}, and must be {wanted}"
    return Finding("tensor.needs-float", f"{model.path}: {cause}. {CONVERT}")


def _gaps(sizes: Sizes, wanted: dict[str, Wanted]) -> Iterator[Finding]:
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
