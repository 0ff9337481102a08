"""How keys must relate to each other. Past these llama.cpp refuses a model, or aborts on it.

Each table maps the words of a limit to its test. A test may rely on those before it.
"""

from collections.abc import Callable, Mapping

from ggufkit.store.loader.sizes import MAX_BLOCKS, MAX_EXPERTS, Sizes

Limits = Mapping[str, Callable[[Sizes], object]]
_SQRT_SOFTPLUS = 4  # of the values of expert_gating_func, which start at 1
_RATIOS = "attention.compress_ratios"
_SOURCES = ("attention.kv_source_layers", "attention.indexer.source_layers")
_CANDIDATES = "attention.indexer.candidate_source_layer"


def positive(keys: str) -> Limits:
    def limit(key: str) -> Callable[[Sizes], object]:
        return lambda s: s.get(key, 1) > 0

    return {f"{key} must be above 0": limit(key) for key in keys.split()}


def _groups_fit(s: Sizes) -> bool:
    groups, used = s["expert_group_count"], s["expert_group_used_count"]
    if groups >= max(s.experts, 1):
        return False
    return groups <= 1 or (s.experts % groups == 0 and 0 < used < groups)


def _has_dummy_expert(s: Sizes) -> bool:
    return s.model.architecture in ("hunyuan-dense", "hunyuan_vl") and s.experts <= 1


COMMON: Limits = {
    f"block_count must be from 1 to {MAX_BLOCKS}": lambda s: 0 < s.blocks <= MAX_BLOCKS,
    "nextn_predict_layers must not exceed block_count": lambda s: (
        s["nextn_predict_layers"] <= s.blocks
    ),
    f"expert_count must not exceed {MAX_EXPERTS:,}": lambda s: s.experts <= MAX_EXPERTS,
    "expert_used_count must be from 1 to expert_count, or else both must be 0": lambda s: (
        min(s.experts, 1) <= s.most_used <= s.experts or _has_dummy_expert(s)
    ),
    "expert_group_count must divide expert_count, lie below it, and exceed "
    "expert_group_used_count": _groups_fit,
}
ATTENTION: Limits = {
    **positive("context_length embedding_length"),
    "attention.head_count must be a multiple of attention.head_count_kv, above 0": lambda s: (
        s.heads and s.groups and s.heads % s.groups == 0
    ),
    "rope.dimension_count must be even, and at most attention.key_length": lambda s: (
        s.rotated % 2 == 0 and s.rotated <= s.key
    ),
}
EQUAL_HEADS: Limits = {
    **ATTENTION,
    "attention.key_length and attention.value_length must be equal": lambda s: s.key == s.value,
}
ALL_ROTATED: Limits = {
    **EQUAL_HEADS,
    "rope.dimension_count must equal attention.key_length": lambda s: s.rotated == s.key,
}
FULL_WIDTH: Limits = {
    "attention.head_count times attention.key_length must equal embedding_length": lambda s: (
        s.heads * s.key == s.hidden
    ),
}
EXPERTS: Limits = {"expert_count must be above 0": lambda s: s.experts}
GATING: Limits = {
    f"expert_gating_func must not exceed {_SQRT_SOFTPLUS}": lambda s: (
        s["expert_gating_func"] <= _SQRT_SOFTPLUS
    ),
}
SECTIONS: Limits = {
    "rope.dimension_sections must have a section above 0 among its first three": lambda s: any(
        section > 0 for section in s.items("rope.dimension_sections")[:3]
    ),
}
DELTA_NET: Limits = {
    **EQUAL_HEADS,
    **positive("ssm.conv_kernel ssm.state_size ssm.time_step_rank ssm.group_count"),
    "full_attention_interval must be above 0": lambda s: (
        s.items("attention.recurrent_layers") or s.get("full_attention_interval", 1)
    ),
    "ssm.inner_size must be ssm.state_size times ssm.time_step_rank": lambda s: (
        s["ssm.inner_size"] == s["ssm.state_size"] * s["ssm.time_step_rank"]
    ),
    "ssm.group_count must divide ssm.time_step_rank": lambda s: (
        s["ssm.time_step_rank"] % s["ssm.group_count"] == 0
    ),
}
LATENT: Limits = {
    **ATTENTION,
    "a head's key must be longer than rope.dimension_count": lambda s: (
        (s["attention.key_length_mla"] if s.is_latent else s.key) > s.rotated
    ),
    "with attention.key_length_mla, attention.head_count_kv must be 1, attention.value_length "
    "attention.kv_lora_rank, and attention.key_length that plus rope.dimension_count": lambda s: (
        not s.is_latent
        or (s.groups, s.value, s.key) == (1, s["attention.kv_lora_rank"], s.value + s.rotated)
    ),
}
_INDEXER = positive(
    "attention.indexer.head_count attention.indexer.key_length attention.indexer.top_k"
)


def _ratios(s: Sizes) -> set[int]:
    return set(s.items(_RATIOS)) - {0}


SPARSE: Limits = {
    **_INDEXER,
    **positive("hyper_connection.low_rank ple.conv_kernel"),
    "hyper_connection.count must be above 1": lambda s: s.streams > 1,
    f"{_RATIOS} must have an item for each block": lambda s: len(s.items(_RATIOS)) in (0, s.blocks),
    f"{_RATIOS} must hold only 0 and one ratio above 1 that divides attention.indexer.top_k": (
        lambda s: (
            len(_ratios(s)) <= 1
            and all(r > 1 and s["attention.indexer.top_k"] % r == 0 for r in _ratios(s))
        )
    ),
    "ple.layers must name a block that has a recurrent state": lambda s: all(
        0 <= block < s.blocks and s.at(block).is_recurrent for block in s.items("ple.layers")
    ),
}


def _sources_fit(s: Sizes) -> bool:
    """A compressed block reads the cache and the index of the last sources up to it."""
    ratios = s.items(_RATIOS)[: s.trunk]
    caches, indexes = (s.items(key) for key in _SOURCES)
    if not all(0 <= block < s.trunk and ratios[block] for block in caches + indexes):
        return False
    for block, ratio in enumerate(ratios):
        cache, index = (
            max((b for b in each if b <= block), default=-1) for each in (caches, indexes)
        )
        if ratio and not (0 <= cache <= index and ratios[cache] == ratios[index] == ratio):
            return False
    return True


def _candidates_fit(s: Sizes) -> bool:
    first, indexes = s.get(_CANDIDATES, -1), s.items(_SOURCES[1])
    ratios = {s.items(_RATIOS)[block] for block in indexes if block >= first}
    return first < 0 or (first in indexes and len(ratios) == 1)


COMPRESSED: Limits = {
    **ATTENTION,
    **_INDEXER,
    **positive("attention.output_group_count hyper_connection.count"),
    f"expert_gating_func must be {_SQRT_SOFTPLUS}": lambda s: (
        s["expert_gating_func"] == _SQRT_SOFTPLUS
    ),
    f"{_RATIOS} must have a ratio of 0, 1 or 2 for each block": lambda s: (
        len(s.items(_RATIOS)) >= s.blocks and set(s.items(_RATIOS)[: s.trunk]) <= {0, 1, 2}
    ),
    f"each compressed block needs a source of its own ratio in {' and '.join(_SOURCES)}": (
        _sources_fit
    ),
    f"{_CANDIDATES} must be a source of the index, with the ratio of all later ones": (
        _candidates_fit
    ),
    "ple.layers must name blocks in rising order": lambda s: (
        s.items("ple.layers") == [b for b in range(s.trunk) if s.at(b).among("ple.layers")]
    ),
}
