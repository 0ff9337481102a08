from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ggufkit.container.metadata import Kind, Value, text
from ggufkit.container.model import PlannedModel
from ggufkit.errors import ModelError
from ggufkit.llamacpp.architectures import ARCHITECTURES
from ggufkit.llamacpp.context import checkpoint_bytes, context_bytes
from ggufkit.units import MIB
from tests.helpers import floats, run_json, write_gguf

WINDOW, PATTERN = "attention.sliding_window", "attention.sliding_window_pattern"
KV_HEADS = "attention.head_count_kv"
USUAL = {"block_count": 4, "embedding_length": 64, "attention.head_count": 4, KV_HEADS: 2}
CELL = 2 * (16 + 16) * 2  # bytes: two heads of keys and values, in F16
MAMBA = {"ssm.conv_kernel": 4, "ssm.inner_size": 128, "ssm.state_size": 16}
STATE = (3 * 128 + 128 * 16) * 4
LATENT = {KV_HEADS: 1, "attention.key_length": 80, "attention.value_length": 64,
          "attention.key_length_mla": 48, "attention.value_length_mla": 32}  # fmt: skip


def header(architecture, keys=None):
    metadata = {"general.architecture": text(architecture)}
    for key, item in (USUAL | (keys or {})).items():
        make = Value.array if isinstance(item, list) else Value.of
        metadata[f"{architecture}.{key}"] = make(Kind.I32, item)
    return PlannedModel(Path("m.gguf"), metadata, {})


def test_plan_counts_only_a_window_for_a_sliding_layer():
    keys = {
        "block_count": 6, "attention.head_count": 8, KV_HEADS: [8] * 5 + [1], WINDOW: 1024,
        PATTERN: [1] * 5 + [0], "attention.key_length": 128, "attention.value_length": 128,
        "attention.key_length_swa": 64, "attention.value_length_swa": 64,
    }  # fmt: skip
    tensors = {f"blk.{i}.ffn_up.weight": floats(np.ones((64, 64))) for i in range(6)}
    path = write_gguf("m.gguf", header("gemma4", keys).metadata, tensors)
    machine = ("--ram-gib", 64, "--vram-gib", 0, "--layout", "nvme", "--ctx", 131072)
    context = run_json("plan", path, *machine)["ram"]["context"]
    # One full layer, and five with room for a batch and a window for each of up to four slots.
    assert (64 + 15) * MIB <= context <= (64 + 45) * MIB


def test_sequences_share_the_tokens_which_are_padded():
    assert context_bytes(header("llama"), 1000, 4) == [1024 * CELL] * 4


def test_each_sequence_has_a_window_but_all_of_them_no_more_than_the_context():
    model = header("gpt-oss", {WINDOW: 256})
    assert context_bytes(model, 8192) == [768 * CELL, 8192 * CELL] * 2
    assert context_bytes(model, 8192, 4) == [1536 * CELL, 8192 * CELL] * 2
    assert context_bytes(model, 1024, 4) == [1024 * CELL] * 4


def test_latent_attention_keeps_no_values():
    assert context_bytes(header("deepseek2", LATENT), 256) == [256 * 80 * 2] * 4


def test_blocks_that_read_anothers_cache_have_none():
    model = header("gemma4", {WINDOW: 8, PATTERN: [1, 0, 1, 0], "attention.shared_kv_layers": 2})
    assert context_bytes(model, 256) == [256 * CELL, 256 * CELL, 0, 0]


def test_a_state_replaces_a_cache_or_stands_beside_it():
    jamba = header("jamba", MAMBA | {KV_HEADS: [0, 2, 0, 0]})
    assert context_bytes(jamba, 256, 3) == [3 * STATE, 256 * CELL, 3 * STATE, 3 * STATE]
    assert context_bytes(header("falcon-h1", MAMBA), 256, 3) == [3 * STATE + 256 * CELL] * 4


def test_encoders_and_mtp_blocks_keep_nothing():
    assert context_bytes(header("bert"), 256) == [0] * 4
    assert context_bytes(header("glm4moe", {"nextn_predict_layers": 1}), 256)[2:] == [256 * CELL, 0]


def test_a_checkpoint_holds_windows_and_states_and_no_full_cache():
    assert checkpoint_bytes(header("gpt-oss", {WINDOW: 100})) == 2 * 100 * CELL
    assert checkpoint_bytes(header("falcon-h1", MAMBA)) == 4 * STATE
    assert checkpoint_bytes(header("phi3", {WINDOW: 100})) == 0  # llama.cpp ignores its window


@pytest.mark.parametrize(
    ("known", "keys"),
    [
        ("gemma4", {WINDOW: 8, PATTERN: [1, 0, 1, 0], "attention.shared_kv_layers": 2}),
        ("glm-dsa", LATENT | {"attention.indexer.key_length": 32}),
        ("qwen35", MAMBA),
    ],
)
def test_an_unknown_architecture_is_given_more_room_than_a_known_one(known, keys):
    sizes = [np.array(context_bytes(header(name, keys), 4096)) for name in (known, "novel")]
    assert (sizes[1] >= sizes[0]).all()
    assert sizes[1].sum() > sizes[0].sum()


SIZES = st.integers(-2, 5)
KEYS = st.sampled_from([
    *USUAL, *MAMBA, *LATENT, WINDOW, PATTERN, "full_attention_interval", "nextn_predict_layers",
    "attention.compress_ratios", "attention.indexer.key_length", "kda.head_dim", "num_loops",
])  # fmt: skip


@given(
    st.sampled_from(sorted(ARCHITECTURES)),
    st.dictionaries(KEYS, SIZES | st.lists(SIZES, max_size=5)),
)
def test_senseless_keys_give_sizes_or_a_named_error(architecture, keys):
    model = header(architecture, keys)
    try:
        sizes = [*context_bytes(model, 4096, 4), checkpoint_bytes(model)]
    except ModelError as error:
        assert "m.gguf" in str(error)
    else:
        assert min(sizes) >= 0
