"""The context's size, against the sizes in llama.cpp's log."""

from pathlib import Path

import pytest

from ggufkit.container.model import open_model
from ggufkit.llamacpp.context import checkpoint_bytes, context_bytes
from oracles import contexts

TOKENS = 40_000  # more than four of the widest window, and no multiple of the padding
WINDOW, PATTERN = "attention.sliding_window", "attention.sliding_window_pattern"
UNLISTED = dict.fromkeys((PATTERN, "attention.recurrent_layers", "attention.indexer.types"))
RWKV = {
    "wkv.head_size": 64, "time_mix_extra_dim": 32, "time_decay_extra_dim": 32,
    "attention.head_count": 0, "attention.head_count_kv": 0, "token_shift_count": None,
    **{f"attention.{n}_lora_rank": 32 for n in ("decay", "iclr", "value_residual_mix", "gate")},
}  # fmt: skip
MTP = {"nextn_predict_layers": 1}


def assert_sized_as_logged(paths, sequences):
    wrong = {}
    for path, sizes in zip(paths, contexts.allocations(paths, TOKENS, sequences), strict=True):
        ours = sum(context_bytes(open_model(path), TOKENS, sequences))
        if abs(ours - sum(sizes)) > contexts.ROUNDING * len(sizes):
            wrong[path.name] = ours, sizes
    assert not wrong


@pytest.fixture(params=[1, 4])
def sequences(request):
    return request.param


def test_every_model_that_llama_cpps_tests_make_is_sized_as_logged(sequences):
    paths = list(contexts.headers().values())
    assert len(paths) > 140
    assert_sized_as_logged(paths, sequences)


@pytest.mark.parametrize(
    "base",
    ["afmoe-moe", "cohere2-dense", "cohere2moe-moe", "exaone-moe-moe", "gemma2-dense",
     "gemma3-dense", "gpt-oss-moe", "laguna-moe", "limite-dense", "llama4-moe", "mellum-moe",
     "muse-glimmer-dense", "olmo2-dense", "plamo3-dense", "ricursive-dense", "smallthinker-moe",
     "minimax-01-moe", "minimax-m3-moe", "qwen35-dense", "qwen3next-moe", "glm-dsa-moe"],
)  # fmt: skip
def test_a_header_that_lists_no_blocks_has_its_architectures_pattern(base, sequences):
    changes = UNLISTED | {WINDOW: 700, "context_length": 1 << 20}
    changes |= dict.fromkeys(("full_attention_interval", "attention.rope_pattern"))
    assert_sized_as_logged([contexts.variant(base, Path(base), changes, blocks=23)], sequences)


VARIANTS = {  # the model to start from, other keys, another architecture, and a number of blocks
    "a period": ("gemma3-dense", {PATTERN: 3}, "", 8),
    "no window": ("gemma3-dense", {WINDOW: None}),
    "a usual window": ("gemma2-dense", {WINDOW: None}),
    "usual chunks": ("llama4-moe", {WINDOW: None}),
    "no chunks": ("llama4-moe", {WINDOW: 0, PATTERN: None}),
    "a window that is ignored": ("phi3-dense", {WINDOW: 700, PATTERN: None}),
    "a size that slides": ("exaone4-dense", {WINDOW: 700, PATTERN: None}, "", 64),
    "a size that does not": ("exaone4-dense", {WINDOW: 700, PATTERN: None}, "", 30),
    "a window beside convolutions": ("lfm2-dense", {WINDOW: 700, PATTERN: None}),
    "narrower sliding heads": ("gemma4-dense", {
        "attention.key_length_swa": 32, "attention.value_length_swa": 32,
        "rope.dimension_count_swa": 32,
    }),
    "gemma3n": ("gemma3-dense", {PATTERN: None, "embedding_length": 64}, "gemma3n", 30),
    "step35": ("mimo2-moe", {"expert_shared_feed_forward_length": 32}, "step35"),
    "loops": ("nanbeige-dense", {"num_loops": 3}),
    "a looped core": ("inkling2-moe", {
        "loop.start": 2, "loop.end": 4, "loop.count": 3, "loop.gate_rank": 8,
        "attn_res.block_size": 2,
    }, "inkling2_loop", 6),
    "rwkv6": ("llama-dense", RWKV, "rwkv6"),
    "rwkv7": ("llama-dense", RWKV, "rwkv7"),
    "arwkv7": ("llama-dense", RWKV | {"token_shift_count": 1}, "arwkv7"),
    "an encoder": ("llama-dense", {}, "eurobert"),
    "MTP": ("glm4moe-moe", MTP, "", 4),
    "MTP after states": ("qwen35-dense", MTP | UNLISTED, "", 9),
    "MTP with a cache": ("bailingmoe3-moe", MTP | {"attention.head_count_kv": [0, 1, 0, 1]}, "", 4),
    "pools of many tokens": ("deepseek4-moe", {"attention.compress_ratios": [0, 128, 4, 128]}),
}  # fmt: skip


@pytest.mark.parametrize("name", VARIANTS)
def test_other_forms_of_a_header_are_sized_as_logged(name, sequences):
    base, *changes = VARIANTS[name]
    assert_sized_as_logged([contexts.variant(base, Path("m.gguf"), *changes)], sequences)


@pytest.mark.parametrize(
    "base",
    ["gemma3-dense", "gemma4-dense", "mamba2-dense", "falcon-h1-dense", "qwen3next-moe",
     "deepseek4-moe"],
)  # fmt: skip
def test_a_checkpoint_takes_what_llama_cpp_saves(base):
    path = contexts.variant(base, Path("m.gguf"), {WINDOW: 64})
    saved = contexts.checkpoint(path, 200)
    assert checkpoint_bytes(open_model(path)) == pytest.approx(saved, rel=0.05)
