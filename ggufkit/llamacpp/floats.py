"""Which tensors must stay as they are, by the kind of file and its architecture."""

import math
import re

from ggufkit.container.header import TensorShape
from ggufkit.container.model import Structure

_SMALLEST_BLOCK = 32
_KIMI_INDEXER = r"indexer\.(attn_q_b|attn_k|proj)"
_INKLING = r"_(conv|clip|res_query)\.weight|attn_rel_bias\.weight|\.loop_"
# What llama-quantize keeps in every file, and then by architecture.
_BY_THE_QUANTIZER = (
    r"(_norm|ffn_gate_inp|ffn_gate_tid2eid|engram_gate|attn_rel_b|shortconv\.conv)\.weight"
    r"|altup|laurel|per_layer_model_proj|ssm_conv1d|indexer\.[kq]_proj\.weight"
    r"|^(position_embd|token_types)\.weight$"
    r"|time_mix_(first|[wva][012]|g[12]|decay_w[12]|lerp_fused)\.weight"
    # in projectors
    r"|conv2d_spatial\.weight|conv_dw|\.(position_embd|rel_pos|patch_embd|patch_merger)"
    r"|^a\.(conv1d|gen\.wav\.quant)\.|a\.rvq\.codebook|mm\.a\.code_embd|sam\.(pos_embd|neck\.|net_)"
)
# llama-quantize would quantize these, but llama.cpp then fails on the projector: it transposes,
# interpolates or joins them, or reads them as floats.
_IN_A_PROJECTOR = (
    r"^mm\.input_projection\.|^v\.sam\..*\.pos_[hw]\.|^v\.(resample_query|class_position_embd)"
    r"|^a\.gen\.(code\.out_embd|hift\.m_source)\.|^a\..*(codebook|conv2d\.|seanet|vae)"
)
_BY_ARCHITECTURE = {
    "clip": _IN_A_PROJECTOR,
    "glm5-next": rf"{_KIMI_INDEXER}|hc_|indexer_compressor_(gate|ape)"
    r"|(ssm_([fg]_[ab]|beta)|attn_(kv_a_mqa|[kv]_b))\.weight",
    "inkling2": _INKLING,
    "inkling2_loop": _INKLING,
    "kimi-k31": _KIMI_INDEXER,
    "limite": r"attn_(ve_)?gate\.weight|mudd_",
    "metis16": r"^depth_mem_|^cont_|stream_embd|attn_pass_lora|ffn_exp_embd|hc_",
    "vllm-decision2": r"^decision\.",
    "xing4_0": "hc_",
    "zaya1": "ffn_router_|cca_conv_grp",
}
# What llama.cpp's converter writes in float besides, even when it is asked for Q8_0.
_BY_THE_CONVERTER = r"norm|conv1d|gate_inp|router|indexer\.proj|hc_\w+_fn|pos(ition)?_embd"
_BY_THE_CONVERTER_IN = {
    "clip": r"conv|codebook|seanet|vae|patch_",
    "minimax-m3": r"\.indexer\.",
}
# Other programs load lookup tables and kernels without decoding them.
_IN_A_FOREIGN_FILE = r"embed|conv|patch_|codebook|modulation|scale_shift"


def is_adapter(model: Structure) -> bool:
    return model.keys.text("general.type", "model") == "adapter"


def has_foreign_names(model: Structure) -> bool:
    """Made for another program, as a diffusion model is. llama.cpp's models count their blocks."""
    counted = f"{model.architecture}.block_count" in model.metadata
    return not (counted or model.architecture == "clip" or is_adapter(model))


def _is_kernel(tensor: TensorShape) -> bool:
    """In a projector, only convolutions and stacked matrices have more than two dimensions."""
    stacked = re.search(r"_exps\.|^a\.gen\.code\.", tensor.name)
    return math.prod(tensor.shape[2:]) > 1 and not stacked


def needs_float(
    tensor: TensorShape, model: Structure | None = None, *, mixed: bool = False
) -> bool:
    """Whether a tensor is kept when its model is quantized. Without a model, whether it would be
    in any. A `mixed` model gets llama-quantize's very types, so the converter has no say."""
    name, patterns = tensor.name, [_BY_THE_QUANTIZER]
    if not mixed:
        patterns.append(_BY_THE_CONVERTER)
    if model:
        name = re.sub(r"\.lora_[ab]$", "", name) if is_adapter(model) else name
        patterns.append(_BY_ARCHITECTURE.get(model.architecture, ""))
        if not mixed:
            patterns.append(_BY_THE_CONVERTER_IN.get(model.architecture, ""))
        if has_foreign_names(model):
            patterns += [_BY_THE_CONVERTER, _IN_A_FOREIGN_FILE]
        if model.architecture == "clip" and _is_kernel(tensor):
            return True
    matrix = math.prod(tensor.shape[1:]) > 1 and name.endswith("weight")
    if not matrix or tensor.shape[0] < (1 if mixed else _SMALLEST_BLOCK):
        return True
    return any(pattern and re.search(pattern, name) for pattern in patterns)
