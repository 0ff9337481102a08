"""Check a model's tensors against llama.cpp's rules, and tell which must not be quantized."""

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
from ggufkit.llamacpp.keys import Fault, fault_in, u32_or_none
from ggufkit.llamacpp.kinds import has_unknown_tensor_names, is_adapter
from ggufkit.llamacpp.shapes import Reshapable, Shapes

_SMALLEST_BLOCK = 32  # the fewest elements in a block of any quantized type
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
# Programs other than llama.cpp cannot dequantize lookup tables and convolution kernels.
_OTHER_PROGRAMS_FLOATS = r"embed|conv|patch_|codebook|modulation|scale_shift"
# No architecture runs with these quantized.
_NEVER_QUANTIZED = re.compile(r"norm\w*\.bias|norm(_\d)?\.weight|(ssm|ple)_conv1d")
# These are elementwise operands, which llama.cpp's CPU backend supports only in F32.
_ELEMENTWISE = re.compile(
    r"norm(_\w+)?\.weight$|\.(bias|scale|[kv]_scale|ssm_a)$|^rope_"
    r"|(ssm_conv1d|attn_sinks|hc_\w+_(base|scale))\.weight$"
)
# These matrices may come with `.scale` and `.input_scale` tensors.
_MAY_HAVE_SCALES = re.compile(
    r"(output|blk\.\d+\.(attn_([qkv]|qkv|output|gate)|ffn_(gate|up|gate_up|down)(_exps|_shexp)?"
    r"|ssm_(in|out|alpha|beta)|nextn\.(eh_proj|shared_head_head)))\.weight"
)
# llama.cpp accepts these in more architectures than the `gguf` package lists them for.
_WIDELY_ALLOWED = re.compile(
    r"rope_\w+|cls(\.\w+)?|dense_\d|output|token_types"
    r"|blk\.N\.(nextn\.\w+|attn_([qkv]|qkv)|exp_probs_b|post_attention_norm|layer_output_norm"
    r"|ffn\.act|ffn_(gate_inp|norm_ada_\w+|latent_\w+|(gate|up|gate_up|down)(_exps|_shexp)?))"
)
_PROJECTOR_PREFIX = re.compile(r"(v|a|mm|resampler)\.")
_DOWNLOAD_REMEDY = "Convert or download it again"


def needs_float(tensor: TensorShape, model: Structure, *, mixed: bool = False) -> bool:
    """Tell whether a tensor must be left unquantized when its model is quantized.

    Pass `mixed` to reproduce one of llama-quantize's mixes, such as Q4_K_M, exactly. Tensors that
    only llama.cpp's converter keeps in float are then quantized.
    """
    arch, name = architecture_of(model), tensor.name
    if is_adapter(model):
        name = re.sub(r"\.lora_[ab]$", "", name)
    patterns = [_QUANTIZER_FLOATS, arch.float_tensors]
    if not mixed:
        patterns += [_CONVERTER_FLOATS, arch.converter_float_tensors]
    if has_unknown_tensor_names(model):
        patterns += [_CONVERTER_FLOATS, _OTHER_PROGRAMS_FLOATS]
    # In a projector, only convolution kernels and stacked matrices have more than two dimensions.
    if arch.role == "projector" and math.prod(tensor.shape[2:]) > 1:
        if not re.search(r"_exps\.|^a\.gen\.code\.", tensor.name):
            return True
    is_matrix = math.prod(tensor.shape[1:]) > 1 and name.endswith("weight")
    if not is_matrix or tensor.shape[0] < (1 if mixed else _SMALLEST_BLOCK):
        return True
    return any(pattern and re.search(pattern, name) for pattern in patterns)


def missing_tensor(model: Structure, name: str, severity: str = "error") -> Fault:
    return Fault(
        "tensor.missing", f"{model.path} lacks the tensor {name}", _DOWNLOAD_REMEDY, severity
    )


def wrong_shape(model: Structure, tensor: TensorShape, shape: tuple[int, ...]) -> Fault:
    found, wanted = (" x ".join(map(str, each)) or "1" for each in (tensor.shape, shape))
    cause = f"{tensor.name} is {found}, where the keys call for {wanted}"
    return fault_in(model, "model.shapes", cause, "Correct the keys, or convert it again")


def wrong_type(model: Structure, tensor: TensorShape, wanted: str) -> Fault:
    cause = f"{tensor.name} is {tensor.type.name}, and must be {wanted}"
    return fault_in(model, "tensor.needs-float", cause, "Convert the model again")


def _unused_tensor(model: Structure, name: str) -> Fault:
    remedy = "Check the keys that size the model, or convert it again"
    if _PROJECTOR_PREFIX.match(name):
        remedy = "It belongs in a projector file of its own, which the converter's --mmproj writes"
    cause = f"{model.architecture} has no use for {name}, so llama.cpp refuses the file"
    return fault_in(model, "tensor.unused", cause, remedy)


def check_any_architecture(model: Structure) -> Iterator[Fault]:
    """Check the tensor rules that apply to every architecture, even if the metadata is invalid."""
    key = f"{model.architecture}.block_count"
    blocks = u32_or_none(model, key)
    for name, tensor in model.tensors.items():
        if (block := block_of(name)) is not None and blocks is not None and block >= blocks:
            cause = f"{name} lies beyond the {blocks} blocks of {key}"
            yield fault_in(model, "tensor.unused", cause)
        if tensor.type.quantized and _NEVER_QUANTIZED.search(name):
            yield wrong_type(model, tensor, "F32")


def check_shapes(model: Structure) -> Iterator[Fault]:
    """Check the names, shapes and types of all tensors. The architecture needs `block_tensors`."""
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
    # Warn of an optional tensor that only some blocks have. llama.cpp silently runs without it.
    parts = {name: part for name in optional if (part := _name_in_layer(name, hp.layers))}
    present = {part for name, part in parts.items() if name in model.tensors}
    for name, part in parts.items():
        if part in present and name not in model.tensors:
            yield missing_tensor(model, f"{name}, which other blocks have", "warning")


def _expected_tensors(hp: Hyperparameters) -> tuple[Shapes, list[str]]:
    """Return the shapes of all tensors that llama.cpp looks for, and the optional ones' names."""
    arch = architecture_of(hp.model)
    assert arch.block_tensors
    # The multi-token prediction (MTP) blocks may be absent, or be all that a draft file has.
    present = {block_of(name) for name in hp.model.tensors} - {None}
    mtp_blocks = range(hp.layers, hp.blocks)
    is_draft = bool(arch.mtp_tensors and present and present <= set(mtp_blocks))
    groups = [(hp, arch.outer_tensors(hp))]
    if not is_draft:
        groups += [(block, arch.block_tensors(block)) for block in map(hp.at, range(hp.layers))]
    if arch.mtp_tensors and not present.isdisjoint(mtp_blocks):
        for block in map(hp.at, mtp_blocks):
            groups.append((block, arch.block_tensors(block) | arch.mtp_tensors(block)))
    shapes: Shapes = {}
    optional: list[str] = []
    for view, group in groups:
        for short_name, shape in group.items():
            name = view.tensor_name(short_name.removesuffix("?"))
            shapes[name] = shape
            if short_name.endswith("?") or (is_draft and "output_hc" in name):
                optional.append(name)
        scales = _scale_tensors(view, group)
        shapes |= scales
        optional += scales
    return shapes, optional


def _scale_tensors(hp: Hyperparameters, group: Shapes) -> Shapes:
    """Return the optional scale tensors of a block's KV cache, and of the matrices in `group`."""
    names = (hp.tensor_name(name.removesuffix("?")) for name in group)
    scales: Shapes = {}
    if hp.block is not None:
        scales = {f"blk.{hp.block}.attn_{part}.{part}_scale": (1,) for part in "kv"}
    for name in filter(_MAY_HAVE_SCALES.fullmatch, names):
        stem = name.removesuffix(".weight")
        count = hp.experts if "_exps" in name else 1
        scales[f"{stem}.scale"] = scales[f"{stem}.input_scale"] = (count,)
    return scales


def _check_tensor(model: Structure, tensor: TensorShape, shape: tuple[int, ...]) -> Iterator[Fault]:
    if isinstance(shape, Reshapable):
        fits = math.prod(tensor.shape) == math.prod(shape)
    else:
        fits = (*tensor.shape, 1, 1, 1, 1)[:4] == (*shape, 1, 1, 1, 1)[:4]  # as ggml pads shapes
    if not fits:
        yield wrong_shape(model, tensor, shape)
    if _ELEMENTWISE.search(tensor.name) and tensor.type.known and tensor.type != F32:
        yield wrong_type(model, tensor, "F32")
    elif tensor.type in INTEGER_TYPES and tensor.name != TABLE:
        yield wrong_type(model, tensor, "float or quantized")


def _name_in_layer(name: str, layers: int) -> str | None:
    """Strip `blk.N.` from a name. Return None for a scale, or unless N is below `layers`."""
    block = block_of(name)
    if block is None or block >= layers or name.endswith("scale"):
        return None
    return name.split(".", 2)[2]


@functools.cache
def gguf_package_tensors(architecture: str) -> frozenset[str]:
    """Return the `gguf` package's tensor names for an architecture, with N for each index.

    The package lags behind llama.cpp, so the set is empty for a new architecture.
    """
    import gguf

    ids = (arch_id for arch_id, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    tensors = (tensor for arch_id in ids for tensor in gguf.MODEL_TENSORS.get(arch_id, ()))
    return frozenset(re.sub(r"\{\w+\}", "N", gguf.TENSOR_NAMES[tensor]) for tensor in tensors)


def may_have_tensor(architecture: str, name: str) -> bool:
    """Tell whether the architecture may have a tensor of this name, based on the `gguf` package."""
    if not (listed := gguf_package_tensors(architecture)):
        return not _PROJECTOR_PREFIX.match(name)
    pattern = re.sub(r"(?<=\.)\d+(?=\.|$)", "N", name)
    stems = (pattern, pattern.rpartition(".")[0])
    return any(stem in listed or _WIDELY_ALLOWED.fullmatch(stem) for stem in stems)


def check_names(model: Structure) -> Iterator[Fault]:
    """Check tensor names and the embedding width, for an architecture without `block_tensors`."""
    arch, hp = architecture_of(model), hyperparameters_of(model)
    for name in model.tensors:
        if not may_have_tensor(model.architecture, name):
            yield _unused_tensor(model, name)
    if not gguf_package_tensors(model.architecture):
        return
    if embeddings := model.tensors.get("token_embd.weight"):
        shape = (hp.hidden, *embeddings.shape[1:])
        if embeddings.shape != shape and Quirk.OTHER_EMBEDDING_WIDTH not in arch.quirks:
            yield wrong_shape(model, embeddings, shape)
    elif Quirk.NO_EMBEDDINGS not in arch.quirks:
        yield missing_tensor(model, "token_embd.weight")
    if Quirk.EMPTY_BLOCKS not in arch.quirks:
        yield from _check_blocks_complete(model, hp.layers)


def _check_blocks_complete(model: Structure, layers: int) -> Iterator[Fault]:
    """Report empty blocks, and warn if one block lacks a tensor that all other blocks have.

    The warning skips the first and last blocks, and any block that has a tensor unique to it.
    """
    parts: list[set[str]] = [set() for _ in range(layers)]
    for name in model.tensors:
        if (part := _name_in_layer(name, layers)) is not None:
            parts[block_of(name) or 0].add(part)
    occurrences = Counter(part for block_parts in parts for part in block_parts)
    for block, block_parts in enumerate(parts):
        if occurrences and not block_parts:
            cause = f"{model.path} has no tensor of block {block}, and counts {layers} blocks"
            yield Fault("tensor.missing", cause, _DOWNLOAD_REMEDY)
        elif 0 < block < layers - 1 and all(occurrences[part] > 1 for part in block_parts):
            for part in sorted(occurrences.keys() - block_parts):
                if occurrences[part] == layers - 1:
                    name = f"blk.{block}.{part}, which other blocks have"
                    yield missing_tensor(model, name, "warning")
