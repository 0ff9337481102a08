"""What can be shown without llama.cpp. tests/interop/test_runner.py holds the logits against it."""

import itertools
from pathlib import Path

import numpy as np
import pytest

from ggufkit.container.model import open_model
from ggufkit.errors import ModelError, UnsupportedError
from ggufkit.runner.model import RUNNABLE, Runner, generate
from ggufkit.text.tokenizer import Tokenizer
from oracles import random_models
from oracles.random_models import (
    RECIPES,
    WINDOW,
    deepseek2,
    deepseek41,
    gemma3,
    glm4moe,
    gpt_oss,
    phi3,
)
from tests.helpers import cluster, floats, parts_of, run, write_gguf

TOKENS = np.random.default_rng(0).integers(random_models.VOCABULARY, size=(2, 140))
each_architecture = pytest.mark.parametrize("name", [n for n in RECIPES if n in RUNNABLE])


def runner_of(recipe, path="m.gguf"):
    return Runner(open_model(random_models.write(recipe, Path(path))))


def logits(runner, tokens=TOKENS, **options):
    return runner.logits(runner.hidden(tokens, **options))


@pytest.mark.parametrize(
    "name", [*(n for n in RECIPES if n in RUNNABLE), "deepseek2-unsplit", "phi3-long"]
)
def test_steps_and_batches_change_no_logits(name):
    runner, memory = runner_of(RECIPES[name]()), {}
    whole = logits(runner)
    assert whole.dtype == np.float32
    runner.require_all_used()
    assert np.abs(logits(runner, TOKENS[1:]) - whole[1:]).max() < 1e-4
    runner.context = TOKENS.shape[1]
    for start, stop in itertools.pairwise([0, 1, 2, 3, 50, 51, 52, 140]):
        part = logits(runner, TOKENS[:, start:stop], start=start, memory=memory)
        assert np.abs(part - whole[:, start:stop]).max() < 1e-4


@each_architecture
def test_generate_picks_what_a_run_without_memory_would(name):
    runner, prompt = runner_of(RECIPES[name]()), "It was a dark night, and the rain fell. " * 3
    words = Tokenizer(runner.model)
    tokens = words.encode(prompt).tolist()
    assert len(tokens) > WINDOW
    for _ in range(5):
        tokens.append(int(logits(runner, np.array([tokens]))[0, -1].argmax()))
    assert prompt + "".join(generate(runner.model, prompt, tokens=5)) == words.decode(tokens)


def test_a_window_holds_exactly_its_size_in_tokens():
    runner, other = runner_of(gemma3(layers=1)), TOKENS.copy()
    other[:, 0] += 1
    moved = np.abs(logits(runner) - logits(runner, other)).max(axis=(0, 2)) > 0
    assert np.flatnonzero(moved).tolist() == list(range(WINDOW))


def test_the_two_forms_of_latent_attention_agree():
    split = runner_of(deepseek2())
    metadata, tensors = parts_of(runner_of(deepseek2(split=False), "old.gguf").model.path)
    for layer in range(split.layers):
        k, v = (split.weights.rows(f"blk.{layer}.attn_{each}_b.weight") for each in "kv")
        heads = k.reshape(4, 64, -1).transpose(0, 2, 1), v.reshape(4, -1, 64)
        tensors[f"blk.{layer}.attn_kv_b.weight"] = floats(np.hstack(heads).reshape(-1, 64))
    old = Runner(open_model(write_gguf("old.gguf", metadata, tensors)))
    assert np.abs(logits(old) - logits(split)).max() < 1e-4


def test_a_tokens_experts_come_from_its_best_groups():
    def most_groups(recipe):
        picks = []
        logits(runner_of(recipe), on_routing=lambda layer, picked: picks.extend(picked // 3))
        return max(len(set(each)) for each in picks)

    assert most_groups(deepseek2()) == 2
    assert most_groups(deepseek2({"expert_group_count": None})) == 3


@pytest.mark.parametrize(
    ("keys", "same_up_to"),
    [
        ({"attention.indexer.top_k": 17}, 16),
        ({"attention.indexer.candidate_source_layer": None}, 32),  # 8 blocks of 4
    ],
)
def test_an_indexer_drops_pools_once_there_are_too_many(keys, same_up_to):
    other = runner_of(deepseek41(keys), "other.gguf")
    gaps = np.abs(logits(runner_of(deepseek41())) - logits(other)).max(axis=(0, 2))
    assert gaps[:same_up_to].max() < 1e-5 and gaps[100:].min() > 1e-3


def test_a_paged_deepseek41_gives_the_very_same_logits(synthetic):
    source = synthetic["deepseek"]
    plain, paged = (Runner(open_model(Path(each))) for each in (source, cluster(source)))
    assert np.array_equal(logits(paged), logits(plain))


def test_the_cap_is_in_the_logits_and_their_digest_and_hides_no_overflow():
    plain, capped = runner_of(gemma3()), runner_of(gemma3({"final_logit_softcapping": 2.0}), "c")
    assert np.allclose(logits(capped), 2 * np.tanh(logits(plain) / 2), atol=1e-6)
    assert plain.head_digest != capped.head_digest
    assert np.isinf(capped.logits(np.float32([np.inf, *[0] * 63]))).all()


def test_longrope_does_not_change_its_factors_midway():
    runner, memory = runner_of(RECIPES["phi3-long"]()), {}
    short = logits(runner, TOKENS[:, :128], memory=memory)
    assert np.abs(short - logits(runner)[:, :128]).max() > 0.1
    with pytest.raises(UnsupportedError, match="over 128 tokens"):
        runner.hidden(TOKENS[:, 128:], start=128, memory=memory)
    run("generate", "m.gguf", "-p", "a " * 125, "-n", 6)


@pytest.mark.parametrize(
    ("recipe", "cause"),
    [
        (deepseek2({"expert_gating_func": 9}), "gating function 9"),
        (deepseek2({"rope.scaling.type": "linear"}), "linear scaling"),
        (deepseek41({"attention.compress_ratios": [0, 4, 4, 1, 1, 1]}), "pools of 4"),
        (deepseek41({"attention.indexer.candidate_top_k_blocks": 2}), "too few candidates"),
        (deepseek41({"nextn_predict_layers": 1}), "MTP"),
        (glm4moe({"rope.dimension_sections": [2, 2, 2, 2]}), "fourth axis"),
        (gpt_oss({"expert_group_count": 2}), "groups of experts"),
        (gemma3({"rope.dimension_count_swa": 16}), "varies by layer"),
        (gemma3({"attention.causal": False}), "later tokens"),
        (phi3({"rope.scaling.type": "dynamic"}), "'dynamic'"),
    ],
)
def test_a_variant_that_the_runner_lacks_is_refused(recipe, cause):
    with pytest.raises(UnsupportedError, match=cause):
        logits(runner_of(recipe))


@pytest.mark.parametrize(
    "recipe",
    [
        deepseek2({"attention.kv_lora_rank": 32}),
        deepseek2({"attention.key_length_mla": 96}),
        deepseek2({"expert_group_count": 5}),
        deepseek41({"attention.kv_source_layers": [3]}),
        deepseek41({"hyper_connection.count": 1 << 30}),
        gpt_oss({"attention.sliding_window": 0}),
        gemma3({"rope.dimension_count": 1 << 31}),
    ],
)
def test_keys_that_do_not_fit_the_tensors_are_an_error(recipe):
    with pytest.raises(ModelError, match="do not fit"):
        logits(runner_of(recipe))
