"""What llama.cpp demands of a model's tensors: their names, their shapes, and which are floats."""

import functools
import math
import re
from collections import Counter
from collections.abc import Iterator

from ggufkit.container.header import TensorShape
from ggufkit.container.model import Structure
from ggufkit.container.tensors import TABLE, block_of
from ggufkit.container.types import F32, INTEGER_TYPES
from ggufkit.llamacpp.architectures import Quirk, architecture_of, hyperparameters_of
from ggufkit.llamacpp.hyperparameters import Hyperparameters
from ggufkit.llamacpp.keys import Fault, fault_in, u32_of
from ggufkit.llamacpp.kinds import has_unknown_tensor_names, is_adapter
from ggufkit.llamacpp.shapes import Reshaped, Shapes

_SMALLEST_BLOCK = 32  # values, in any quantized type
# llama-quantize never quantizes these, in any architecture. The last two lines are for projectors.
_QUANTIZER_FLOATS = (
    r"(_norm|ffn_gate_inp|ffn_gate_tid2eid|engram_gate|attn_rel_b|shortconv\.conv)\.weight"
    r"|altup|laurel|per_layer_model_proj|ssm_conv1d|indexer\.[kq]_proj\.weight"
    r"|^(position_embd|token_types)\.weight$"
    r"|time_mix_(first|[wva][012]|g[12]|decay_w[12]|lerp_fused)\.weight"
    r"|conv2d_spatial\.weight|conv_dw|\.(position_embd|rel_pos|patch_embd|patch_merger)"
    r"|^a\.(conv1d|gen\.wav\.quant)\.|a\.rvq\.codebook|mm\.a\.code_embd|sam\.(pos_embd|neck\.|net_)"
)
# llama.cpp's converter writes these in float too, even when it is asked for Q8_0.
_CONVERTER_FLOATS = r"norm|conv1d|gate_inp|router|indexer\.proj|hc_\w+_fn|pos(ition)?_embd"
# Other programs load lookup tables and convolution kernels without decoding them.
_OTHER_PROGRAMS_FLOATS = r"embed|conv|patch_|codebook|modulation|scale_shift"
# No architecture runs with these quantized.
_NEVER_QUANTIZED = re.compile(r"norm\w*\.bias|norm(_\d)?\.weight|(ssm|ple)_conv1d")
# The CPU adds these to activations, or multiplies by them value by value, only as F32.
_ELEMENTWISE = re.compile(
    r"norm(_\w+)?\.weight$|\.(bias|scale|[kv]_scale|ssm_a)$|^rope_"
    r"|(ssm_conv1d|attn_sinks|hc_\w+_(base|scale))\.weight$"
)
# These matrices may have scale tensors beside them, for themselves and for their inputs.
_SCALED = re.compile(
    r"(output|blk\.\d+\.(attn_([qkv]|qkv|output|gate)|ffn_(gate|up|gate_up|down)(_exps|_shexp)?"
    r"|ssm_(in|out|alpha|beta)|nextn\.(eh_proj|shared_head_head)))\.weight"
)
# llama.cpp takes these in more architectures than the `gguf` package lists them for.
_WIDELY_ALLOWED = re.compile(
    r"rope_\w+|cls(\.\w+)?|dense_\d|output|token_types"
    r"|blk\.N\.(nextn\.\w+|attn_([qkv]|qkv)|exp_probs_b|post_attention_norm|layer_output_norm"
    r"|ffn\.act|ffn_(gate_inp|norm_ada_\w+|latent_\w+|(gate|up|gate_up|down)(_exps|_shexp)?))"
)
_OF_A_PROJECTOR = re.compile(r"(v|a|mm|resampler)\.")
_DOWNLOAD = "Convert or download it again"


def needs_float(tensor: TensorShape, model: Structure, *, mixed: bool = False) -> bool:
    """Tell whether a tensor keeps its type when its model is quantized.

    With `mixed`, the model is to get one of llama-quantize's mixes, type for type. A tensor that
    only llama.cpp's converter would keep in float is then quantized.
    """
    row, name = architecture_of(model), tensor.name
    if is_adapter(model):
        name = re.sub(r"\.lora_[ab]$", "", name)
    patterns = [_QUANTIZER_FLOATS, row.floats]
    if not mixed:
        patterns += [_CONVERTER_FLOATS, row.converter_floats]
    if has_unknown_tensor_names(model):
        patterns += [_CONVERTER_FLOATS, _OTHER_PROGRAMS_FLOATS]
    # In a projector, only convolution kernels and stacked matrices have more than two dimensions.
    if row.role == "projector" and math.prod(tensor.shape[2:]) > 1:
        if not re.search(r"_exps\.|^a\.gen\.code\.", tensor.name):
            return True
    is_matrix = math.prod(tensor.shape[1:]) > 1 and name.endswith("weight")
    if not is_matrix or tensor.shape[0] < (1 if mixed else _SMALLEST_BLOCK):
        return True
    return any(pattern and re.search(pattern, name) for pattern in patterns)


def missing_tensor(model: Structure, name: str, severity: str = "error") -> Fault:
    return Fault("tensor.missing", f"{model.path} lacks the tensor {name}", _DOWNLOAD, severity)


def wrong_shape(model: Structure, tensor: TensorShape, shape: tuple[int, ...]) -> Fault:
    found, wanted = (" x ".join(map(str, each)) or "1" for each in (tensor.shape, shape))
    cause = f"{tensor.name} is {found}, where the keys call for {wanted}"
    return fault_in(model, "model.shapes", cause, "Correct the keys, or convert it again")


def wrong_type(model: Structure, tensor: TensorShape, wanted: str) -> Fault:
    cause = f"{tensor.name} is {tensor.type.name}, and must be {wanted}"
    return fault_in(model, "tensor.needs-float", cause, "Convert the model again")


def _unused_tensor(model: Structure, name: str) -> Fault:
    remedy = "Check the keys that size the model, or convert it again"
    if _OF_A_PROJECTOR.match(name):
        remedy = "It belongs in a projector file of its own, which the converter's --mmproj writes"
    cause = f"{model.architecture} has no use for {name}, so llama.cpp refuses the file"
    return fault_in(model, "tensor.unused", cause, remedy)


def check_any_architecture(model: Structure) -> Iterator[Fault]:
    """Check what holds for the tensors of every architecture. This needs no key to be sound."""
    blocks = u32_of(model, key := f"{model.architecture}.block_count")
    for name, tensor in model.tensors.items():
        if (block := block_of(name)) is not None and blocks is not None and block >= blocks:
            cause = f"{name} lies beyond the {blocks} blocks of {key}"
            yield fault_in(model, "tensor.unused", cause)
        if tensor.type.quantized and _NEVER_QUANTIZED.search(name):
            yield wrong_type(model, tensor, "F32")


def check_shapes(model: Structure) -> Iterator[Fault]:
    """Check every tensor of a model whose architecture's row has `block_tensors`."""
    hp = hyperparameters_of(model)
    shapes, optional = _expected_tensors(hp)
    for name, shape in shapes.items():
        if tensor := model.tensors.get(name):
            yield from _check_tensor(model, tensor, shape)
        elif name not in optional:
            yield missing_tensor(model, name)
    for name in model.tensors:
        if name not in shapes and (block_of(name) or 0) < hp.blocks:
            yield _unused_tensor(model, name)
    # llama.cpp runs on without an optional tensor, even if only one block has lost it.
    parts = {name: part for name in optional if (part := _part_of_layer(name, hp.layers))}
    held = {part for name, part in parts.items() if name in model.tensors}
    for name, part in parts.items():
        if part in held and name not in model.tensors:
            yield missing_tensor(model, f"{name}, which other blocks have", "warning")


def _expected_tensors(hp: Hyperparameters) -> tuple[Shapes, Shapes]:
    """Return all the tensors that llama.cpp looks for, and those of them that are optional."""
    row = architecture_of(hp.model)
    assert row.block_tensors
    # A file may hold only the MTP blocks, as a draft does, or none of them.
    held = {block_of(name) for name in hp.model.tensors} - {None}
    mtp_blocks = range(hp.layers, hp.blocks)
    is_draft = bool(row.mtp_tensors and held and held <= set(mtp_blocks))
    groups = [(hp, row.outer_tensors(hp))]
    if not is_draft:
        groups += [(block, row.block_tensors(block)) for block in map(hp.at, range(hp.layers))]
    if row.mtp_tensors and not held.isdisjoint(mtp_blocks):
        for block in map(hp.at, mtp_blocks):
            groups.append((block, row.block_tensors(block) | row.mtp_tensors(block)))
    shapes: Shapes = {}
    optional: Shapes = {}
    for place, group in groups:
        named = {place.full_name(name.removesuffix("?")): name for name in group}
        for name, short in named.items():
            shapes[name] = group[short]
            if short.endswith("?") or (is_draft and "output_hc" in name):
                optional[name] = group[short]
        scales = _scale_tensors(place, list(named))
        shapes |= scales
        optional |= scales
    return shapes, optional


def _scale_tensors(hp: Hyperparameters, names: list[str]) -> Shapes:
    """Return the scales that a block may have for its KV cache, and beside these tensors."""
    scales: Shapes = {}
    if hp.block is not None:
        scales = {f"blk.{hp.block}.attn_{part}.{part}_scale": (1,) for part in "kv"}
    for name in filter(_SCALED.fullmatch, names):
        stem = name.removesuffix(".weight")
        count = hp.experts if "_exps" in name else 1
        scales[f"{stem}.scale"] = scales[f"{stem}.input_scale"] = (count,)
    return scales


def _check_tensor(model: Structure, tensor: TensorShape, shape: tuple[int, ...]) -> Iterator[Fault]:
    if isinstance(shape, Reshaped):
        fits = math.prod(tensor.shape) == math.prod(shape)
    else:
        fits = (*tensor.shape, 1, 1, 1, 1)[:4] == (*shape, 1, 1, 1, 1)[:4]
    if not fits:
        yield wrong_shape(model, tensor, shape)
    if _ELEMENTWISE.search(tensor.name) and tensor.type.known and tensor.type != F32:
        yield wrong_type(model, tensor, "F32")
    elif tensor.type in INTEGER_TYPES and tensor.name != TABLE:
        yield wrong_type(model, tensor, "float or quantized")


def _part_of_layer(name: str, layers: int) -> str | None:
    """Return a name without its `blk.N.`, or None for a scale or a tensor outside the layers."""
    block = block_of(name)
    if block is None or block >= layers or name.endswith("scale"):
        return None
    return name.split(".", 2)[2]


@functools.cache
def listed_names(architecture: str) -> frozenset[str]:
    """Return the tensors that the `gguf` package lists for an architecture, with N for numbers.

    The package trails llama.cpp, so it lists none for a new architecture.
    """
    import gguf

    kinds = (kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    tensors = (tensor for kind in kinds for tensor in gguf.MODEL_TENSORS.get(kind, ()))
    return frozenset(re.sub(r"\{\w+\}", "N", gguf.TENSOR_NAMES[tensor]) for tensor in tensors)


def may_have(architecture: str, name: str) -> bool:
    """Tell whether llama.cpp might load a tensor of this name, going by the `gguf` package."""
    if not (listed := listed_names(architecture)):
        return not _OF_A_PROJECTOR.match(name)
    pattern = re.sub(r"(?<=\.)\d+(?=\.|$)", "N", name)
    stems = (pattern, pattern.rpartition(".")[0])
    return any(stem in listed or _WIDELY_ALLOWED.fullmatch(stem) for stem in stems)


def check_names(model: Structure) -> Iterator[Fault]:
    """Check what can be checked of a model whose architecture's row has no `block_tensors`."""
    row, hp = architecture_of(model), hyperparameters_of(model)
    for name in model.tensors:
        if not may_have(model.architecture, name):
            yield _unused_tensor(model, name)
    if not listed_names(model.architecture):
        return
    if embeddings := model.tensors.get("token_embd.weight"):
        shape = (hp.hidden, *embeddings.shape[1:])
        if embeddings.shape != shape and not row.has(Quirk.OTHER_EMBEDDING_WIDTH):
            yield wrong_shape(model, embeddings, shape)
    elif not row.has(Quirk.NO_EMBEDDINGS):
        yield missing_tensor(model, "token_embd.weight")
    if not row.has(Quirk.EMPTY_BLOCKS):
        yield from _check_blocks_alike(model, hp.layers)


def _check_blocks_alike(model: Structure, layers: int) -> Iterator[Fault]:
    """Report empty blocks, and a block that differs from all the others only by what it lacks."""
    parts: list[set[str]] = [set() for _ in range(layers)]
    for name in model.tensors:
        if (part := _part_of_layer(name, layers)) is not None:
            parts[block_of(name) or 0].add(part)
    holders = Counter(part for own in parts for part in own)
    for block, own in enumerate(parts):
        if holders and not own:
            cause = f"{model.path} has no tensor of block {block}, and counts {layers} blocks"
            yield Fault("tensor.missing", cause, _DOWNLOAD)
        elif 0 < block < layers - 1 and all(holders[part] > 1 for part in own):
            for part in sorted(holders.keys() - own):
                if holders[part] == layers - 1:
                    name = f"blk.{block}.{part}, which other blocks have"
                    yield missing_tensor(model, name, "warning")
