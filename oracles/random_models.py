"""Tiny random models, written directly with the `gguf` package, to compare with llama.cpp.

`RECIPES` has one under the name of each architecture, shaped like its best-known release, and then
the other forms that its files take. They need no torch, and take milliseconds.
"""

import functools
import itertools
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np

from oracles import REPOSITORY

VOCABULARY, HIDDEN, HEADS, WINDOW = 2048, 64, 4, 24
_DENSE_WIDTH, _EXPERT_WIDTH = 96, 32
_KINDS = {
    bool: gguf.GGUFValueType.BOOL,
    int: gguf.GGUFValueType.UINT32,
    float: gguf.GGUFValueType.FLOAT32,
    str: gguf.GGUFValueType.STRING,
    np.int32: gguf.GGUFValueType.INT32,
    np.uint64: gguf.GGUFValueType.UINT64,
}
_YARN = {
    "rope.scaling.type": "yarn",
    "rope.scaling.factor": 8.0,
    "rope.scaling.original_context_length": 256,
}
Shapes = dict[str, tuple[int, ...]]  # in ggml's order: a matrix is (inputs, outputs)


@dataclass(frozen=True)
class Recipe:
    architecture: str
    keys: dict[str, object]  # under the architecture's name
    shapes: Shapes
    gain: float = 1.0  # of the experts' gates and ups, to drive them into a clamp


def _model(
    architecture: str, keys: dict[str, object], blocks: list[Shapes], tied: bool = False,
    others: Shapes | None = None, gain: float = 1.0,
) -> Recipe:  # fmt: skip
    """Add the keys and tensors that all models have. A key whose value is None is left out."""
    keys = {
        "block_count": len(blocks),
        "context_length": 2048,
        "embedding_length": HIDDEN,
        "feed_forward_length": _DENSE_WIDTH,
        "attention.head_count": HEADS,
        "attention.head_count_kv": 2,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.freq_base": 10000.0,
    } | keys
    shapes = _weights(token_embd=(HIDDEN, VOCABULARY)) | _norms("output") | (others or {})
    shapes |= {} if tied else _weights(output=(HIDDEN, VOCABULARY))
    for number, block in enumerate(blocks):
        shapes |= {f"blk.{number}.{name}": shape for name, shape in block.items()}
    return Recipe(architecture, {k: v for k, v in keys.items() if v is not None}, shapes, gain)


def _weights(**shapes: tuple[int, ...]) -> Shapes:
    return {f"{name}.weight": shape for name, shape in shapes.items()}


def _norms(*names: str, size: int = HIDDEN) -> Shapes:
    return {f"{name}_norm.weight": (size,) for name in names}


def _biased(shapes: Shapes) -> Shapes:
    return shapes | {name.replace(".weight", ".bias"): shape[1:] for name, shape in shapes.items()}


def _qkv(head: int) -> Shapes:
    shared = (HIDDEN, 2 * head)
    return _weights(attn_q=(HIDDEN, HEADS * head), attn_k=shared, attn_v=shared)


def _head_size(head: int) -> dict[str, object]:
    return {"attention.key_length": head, "attention.value_length": head}


def _gated(kind: str = "", width: int = _DENSE_WIDTH, *experts: int) -> Shapes:
    inward = {f"ffn_{name}{kind}.weight": (HIDDEN, width, *experts) for name in ("gate", "up")}
    return inward | {f"ffn_down{kind}.weight": (width, HIDDEN, *experts)}


def _routed(experts: int) -> Shapes:
    return _weights(ffn_gate_inp=(HIDDEN, experts)) | _gated("_exps", _EXPERT_WIDTH, experts)


def _mixture(experts: int, shared: int = 1, bias: bool = True) -> Shapes:
    shapes = _routed(experts) | _gated("_shexp", shared * _EXPERT_WIDTH)
    return shapes | ({"exp_probs_b.bias": (experts,)} if bias else {})


def _expert_keys(experts: int, used: int) -> dict[str, object]:
    return {
        "expert_count": experts,
        "expert_used_count": used,
        "expert_feed_forward_length": _EXPERT_WIDTH,
    }


def _mtp() -> Shapes:
    norms = {f"nextn.{name}.weight": (HIDDEN,) for name in ("enorm", "hnorm", "shared_head_norm")}
    return norms | {"nextn.eh_proj.weight": (2 * HIDDEN, HIDDEN)}


def deepseek2(
    keys: dict[str, object] | None = None, *, layers: int = 3, split: bool = True,
    lite: bool = False, mtp: bool = False, fused: bool = False,
) -> Recipe:  # fmt: skip
    """Return DeepSeek-V3's form; or with `lite`, V2-Lite's, whose queries have no low rank."""
    plain, turned, value, rank, q_rank, experts = 32, 16, 24, 64, 96, 12
    own = _YARN | _expert_keys(experts, 3) | {
        "leading_dense_block_count": 1,
        "expert_shared_count": 2,
        "attention.kv_lora_rank": rank,
        "rope.dimension_count": turned,
        "rope.scaling.yarn_log_multiplier": 0.0707 if lite else 0.1,
        "nextn_predict_layers": 1 if mtp else None,
    }  # fmt: skip
    attention = _norms("attn", "ffn") | _norms("attn_kv_a", size=rank)
    attention |= _weights(
        attn_kv_a_mqa=(HIDDEN, rank + turned), attn_output=(HEADS * value, HIDDEN)
    )
    if lite:
        attention |= _weights(attn_q=(HIDDEN, HEADS * (plain + turned)))
    else:
        attention |= _weights(
            attn_q_a=(HIDDEN, q_rank), attn_q_b=(q_rank, HEADS * (plain + turned))
        )
        attention |= _norms("attn_q_a", size=q_rank)
        own |= {"attention.q_lora_rank": q_rank, "expert_gating_func": 2}
        own |= {"expert_weights_norm": True, "expert_weights_scale": 2.5}
        own |= {"expert_group_count": 4, "expert_group_used_count": 2}
    if split:
        attention |= _weights(attn_k_b=(plain, rank, HEADS), attn_v_b=(rank, value, HEADS))
        own |= {"attention.key_length": rank + turned, "attention.value_length": rank}
        own |= {"attention.key_length_mla": plain + turned, "attention.value_length_mla": value}
    else:
        attention |= _weights(attn_kv_b=(rank, HEADS * (plain + value)))
        own |= {"attention.key_length": plain + turned, "attention.value_length": value}
    own["attention.head_count_kv"] = 1 if split else HEADS
    mixture = _mixture(experts, shared=2, bias=not lite)
    if fused:
        del mixture["ffn_gate_exps.weight"], mixture["ffn_up_exps.weight"]
        mixture |= _weights(ffn_gate_up_exps=(HIDDEN, 2 * _EXPERT_WIDTH, experts))
    blocks = [attention | _gated(), *[attention | mixture] * (layers - 1)]
    if mtp:
        blocks.append(blocks[-1] | _mtp())
    return _model("deepseek2", own | (keys or {}), blocks)


def glm4moe(keys: dict[str, object] | None = None, *, air: bool = False) -> Recipe:
    """Return GLM-4.5's form. With `air`, it has no MTP block and no norms on the heads."""
    head = 32
    own = _head_size(head) | _expert_keys(8, 2) | {
        "rope.dimension_count": head // 2,
        "leading_dense_block_count": 1,
        "expert_shared_count": 1,
        "expert_gating_func": 2,
        "expert_weights_norm": True,
        "expert_weights_scale": 2.5,
        "nextn_predict_layers": None if air else 1,
    }  # fmt: skip
    attention = _norms("attn", "post_attention") | _biased(_qkv(head))
    attention |= _weights(attn_output=(HEADS * head, HIDDEN))
    attention |= {} if air else _norms("attn_q", "attn_k", size=head)
    blocks = [attention | _gated(), *[attention | _mixture(8)] * 2]
    if not air:
        blocks.append(blocks[-1] | _mtp())
    return _model("glm4moe", own | (keys or {}), blocks)


def gpt_oss(keys: dict[str, object] | None = None) -> Recipe:
    head = 32
    own = _YARN | _head_size(head) | _expert_keys(8, 2) | {"attention.sliding_window": WINDOW}
    block = _biased(_qkv(head) | _weights(attn_output=(HEADS * head, HIDDEN)) | _routed(8))
    block |= _norms("attn", "post_attention") | _weights(attn_sinks=(HEADS,))
    return _model("gpt-oss", own | (keys or {}), [block] * 3, gain=4.0)


def gemma3(keys: dict[str, object] | None = None, *, layers: int = 6) -> Recipe:
    head = 32
    own = _head_size(head) | {
        "attention.sliding_window": WINDOW,
        "rope.freq_base": 1e6,
        "rope.scaling.type": "linear",
        "rope.scaling.factor": 8.0,
    }
    block = _qkv(head) | _weights(attn_output=(HEADS * head, HIDDEN)) | _gated()
    block |= _norms("attn", "post_attention", "ffn", "post_ffw")
    block |= _norms("attn_q", "attn_k", size=head)
    return _model("gemma3", own | (keys or {}), [block] * layers, tied=True)


def phi3(keys: dict[str, object] | None = None, *, longrope: bool = True) -> Recipe:
    head, turned = HIDDEN // HEADS, 12
    own = {
        "attention.sliding_window": WINDOW,
        "rope.dimension_count": turned,
        "rope.scaling.original_context_length": 1024,
        "rope.scaling.attn_factor": 1.19 if longrope else None,
    }
    block = _norms("attn", "ffn") | _weights(
        attn_qkv=(HIDDEN, (HEADS + 4) * head),
        attn_output=(HIDDEN, HIDDEN),
        ffn_up=(HIDDEN, 2 * _DENSE_WIDTH),
        ffn_down=(_DENSE_WIDTH, HIDDEN),
    )
    factors = _weights(rope_factors_long=(turned // 2,), rope_factors_short=(turned // 2,))
    return _model("phi3", own | (keys or {}), [block] * 2, others=factors if longrope else None)


def deepseek41(keys: dict[str, object] | None = None, *, stacked: bool = False) -> Recipe:
    """Return a model with a layer of each kind: with only a window; making pools of two tokens, or
    of one; choosing among another's pools; and taking another's choice. With `stacked`,
    attn_output_a has three dimensions."""
    streams, head, rank, index_heads, index_head, groups, row = 4, 64, 32, 16, 32, 2, 32
    ratios, sources, indexers, engrams = [0, 2, 2, 1, 1, 1], [1, 3], [1, 3, 4], [1, 3]
    sizes = [53, 59, 61, 67, 71, 73, 79, 83, 89, 97, 101, 103]  # 2 modules, 3 orders, 2 heads
    multipliers = np.random.default_rng(0).integers(1 << 46, size=8, dtype=np.uint64) | np.uint64(1)
    own = _YARN | _head_size(head) | _expert_keys(8, 2) | {
        "feed_forward_length": None,
        "attention.head_count_kv": 1,
        "attention.q_lora_rank": rank,
        "attention.sliding_window": WINDOW,
        "attention.output_group_count": groups,
        "attention.output_lora_rank": rank,
        "attention.compress_ratios": ratios,
        "attention.compress_rope_freq_base": 160000.0,
        "attention.kv_source_layers": sources,
        "attention.indexer.source_layers": indexers,
        "attention.indexer.head_count": index_heads,
        "attention.indexer.key_length": index_head,
        "attention.indexer.top_k": 16,
        "attention.indexer.candidate_source_layer": np.int32(3),
        "attention.indexer.candidate_top_k_blocks": 8,
        "attention.indexer.candidate_block_size": 4,
        "rope.dimension_count": 16,
        "expert_shared_count": 1,
        "expert_gating_func": 4,
        "expert_weights_norm": True,
        "expert_weights_scale": 1.5,
        "swiglu_clamp_exp": [1.5, 2.0, 0.0, 1.0, 1.5, 2.0],
        "swiglu_clamp_shexp": [1.0] * len(ratios),
        "hash_layer_count": 0,
        "hyper_connection.count": streams,
        "hyper_connection.sinkhorn_iterations": 3,
        "hyper_connection.epsilon": 1e-3,
        "embedding_length_per_layer_input": row,
        "ple.layers": engrams,
        "ple.ngram_size": 4,
        "ple.heads_per_ngram": 2,
        "ple.layer_multipliers": list(multipliers),
        "ple.head_vocab_sizes": list(map(np.uint64, sizes)),
        "ple.head_offsets": list(map(np.uint64, itertools.accumulate(sizes[:-1], initial=0))),
        "engram.pad_token_id": 2,
        "engram.token_map": [np.int32(3 * token // 4) for token in range(VOCABULARY)],
    }  # fmt: skip
    mixes, group = (2 + streams) * streams, HEADS * head // groups
    every = _norms("attn", "ffn") | _norms("attn_q_a", size=rank) | _norms("attn_kv_a", size=head)
    every |= _mixture(8) | {"exp_probs_b_vl.bias": (8,)} | _weights(
        attn_sinks=(HEADS,),
        attn_q_a=(HIDDEN, rank),
        attn_q_b=(rank, HEADS * head),
        attn_kv=(HIDDEN, head),
        attn_output_a=(group, rank, groups) if stacked else (group, rank * groups),
        attn_output_b=(groups * rank, HIDDEN),
    )  # fmt: skip
    for site in ("hc_attn", "hc_ffn"):
        every |= {f"{site}_fn.weight": (streams * HIDDEN, mixes)}
        every |= {f"{site}_base.weight": (mixes,), f"{site}_scale.weight": (3,)}
    blocks = [dict(every) for _ in ratios]
    for number in sources:
        blocks[number] |= _weights(attn_compressor_kv=(HIDDEN, head), attn_compressor_norm=(head,))
        blocks[number] |= {"indexer.attn_k.weight": (head, index_head)}
        blocks[number] |= _norms("indexer.k", size=index_head)
        if ratios[number] > 1:
            blocks[number] |= _weights(attn_compressor_gate=(HIDDEN, head))
    for number in indexers:
        blocks[number] |= {"indexer.attn_q_b.weight": (rank, index_heads * index_head)}
        blocks[number] |= {"indexer.proj.weight": (HIDDEN, index_heads)}
    for number in engrams:
        blocks[number] |= _weights(engram_kv=(6 * row, (streams + 1) * HIDDEN))
        blocks[number] |= _weights(engram_gate=(HIDDEN, streams))
    table = _weights(per_layer_token_embd=(row, sum(sizes)))
    return _model("deepseek41", own | (keys or {}), blocks, others=table)


_UNSCALED = dict.fromkeys(_YARN)
RECIPES: dict[str, Callable[[], Recipe]] = {
    "deepseek2": deepseek2,
    "glm4moe": glm4moe,
    "gpt-oss": gpt_oss,
    "gemma3": gemma3,
    "phi3": phi3,
    "deepseek41": deepseek41,
    # llama.cpp knows a lite model, GLM-4.7-Flash and Gemma's 27B by their numbers of layers.
    "deepseek2-lite": lambda: deepseek2(layers=27, lite=True, split=False),
    "deepseek2-flash": lambda: deepseek2(
        _UNSCALED | {"expert_gating_func": None, "vocab_size": 154880}, layers=47
    ),
    "deepseek2-unsplit": lambda: deepseek2({"rope.scaling.attn_factor": 1.1}, split=False),
    "deepseek2-mtp": lambda: deepseek2({"expert_gating_func": 1}, mtp=True, fused=True),
    "deepseek2-temperature": lambda: deepseek2(
        {
            "attention.temperature_scale": 0.1,
            "attention.temperature_length": 64,
            "rope.scaling.yarn_log_multiplier": None,
        }
    ),
    "glm4moe-air": lambda: glm4moe({"expert_gating_func": None}, air=True),
    "glm4moe-vision": lambda: glm4moe({"rope.dimension_sections": [*np.int32([2, 3, 3, 0])]}),
    "gpt-oss-pattern": lambda: gpt_oss(
        {"attention.sliding_window_pattern": 3, "rope.freq_base_swa": 500.0}
    ),
    "gemma3-27b": lambda: gemma3(layers=62),
    "gemma3-capped": lambda: gemma3(
        _YARN | {"final_logit_softcapping": 3.0, "attention.sliding_window": None}, layers=2
    ),
    "gemma3-pattern": lambda: gemma3(
        {"attention.sliding_window_pattern": [False, True, True], "rope.freq_base_swa": 500.0},
        layers=3,
    ),
    "phi3-long": lambda: phi3({"rope.scaling.original_context_length": 128}),
    "phi3-plain": lambda: phi3({"attention.sliding_window": 0}, longrope=False),
    "deepseek41-plain": lambda: deepseek41(
        _UNSCALED
        | {
            "attention.indexer.candidate_source_layer": None,
            "expert_used_count": 1,
            "swiglu_clamp_exp": 1.5,
            "swiglu_clamp_shexp": None,
        },
        stacked=True,
    ),
}
ARCHITECTURES = tuple(name for name, recipe in RECIPES.items() if recipe().architecture == name)


def write(recipe: Recipe, path: Path) -> Path:
    writer = gguf.GGUFWriter(path, recipe.architecture)
    for key, value in recipe.keys.items():
        name = f"{recipe.architecture}.{key}"
        if isinstance(value, list):
            writer.add_key_value(name, value, gguf.GGUFValueType.ARRAY, _KINDS[type(value[0])])
        else:
            writer.add_key_value(name, value, _KINDS[type(value)])
    for field in _tokenizer():
        writer.add_key_value(*field)
    for name, shape in recipe.shapes.items():
        writer.add_tensor(name, _values(recipe, name, shape).astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _values(recipe: Recipe, name: str, shape: tuple[int, ...]) -> np.ndarray:
    """Draw weights by which signals keep their size, and the logits spread by about 1."""
    noise = np.random.default_rng(zlib.crc32(name.encode())).standard_normal(shape[::-1])
    if "norm" in name or "_scale" in name:
        return 1 + 0.2 * noise
    if "rope_factors" in name:
        return 1 + np.abs(noise) * (4 if "long" in name else 0.5)
    if name.endswith("bias"):
        return 0.2 * noise
    looked_up = "token_embd" in name and "output.weight" in recipe.shapes
    if len(shape) == 1 or looked_up or "engram_gate" in name:
        return noise
    if "_exps" in name:
        noise *= recipe.gain ** (-2 if "down" in name else 1)
    return noise / shape[0] ** 0.5


@functools.cache
def _tokenizer() -> list[tuple[object, ...]]:
    fields = gguf.GGUFReader(REPOSITORY / "ggufkit" / "rewrite" / "vocabulary.gguf").fields
    return [(k, f.contents(), *f.types) for k, f in fields.items() if k.startswith("tokenizer.")]
