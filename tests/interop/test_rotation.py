"""Rotated files in the pinned llama.cpp, and in engines that lack the feature."""

from pathlib import Path

import numpy as np
import pytest

import ggufkit
import oracles
from benchmarks.loader_agreement import complaint_of, refusal_of
from ggufkit.container.metadata import Value, u32
from ggufkit.container.model import open_model
from ggufkit.llamacpp.rotation import ARCHITECTURES, rotation_of
from oracles import llama_cpp, models, ollama
from tests.helpers import CALIBRATION, parts_of, quantized, run, with_changes, write_gguf
from tests.interop.test_ollama import agrees, failure
from tests.interop.test_runner import logits
from tests.interop.test_streaming import assert_identical
from tests.rotation import BAD_KEYS, llama, prefixed, rotated_parts

TOKENS = np.random.default_rng(0).integers(2048, size=48).astype(np.int32)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with ollama.serving(tmp_path_factory.mktemp("ollama")) as running:
        yield running


def tiny(name):
    return models.tiny() / f"{name}.gguf"


def without_guard(path):
    parts = parts_of(path)
    guards = {name: None for name, tensor in parts[1].items() if tensor[0] == "F8_E4M3"}
    assert len(guards) == 1
    return with_changes(parts, {}, guards, "unguarded.gguf")


def error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_rotated_float_model_gives_the_originals_logits_and_its_guard_changes_none(name):
    parts = parts_of(tiny(name))
    # With all experts in use, no rounding can change a router's choice.
    every_expert = {f"{name}.expert_used_count": parts[0].get(f"{name}.expert_count")}
    source = with_changes(parts, every_expert, path="source.gguf")
    f32, f16 = (quantized(source, k, "--rotate", output=f"{k}.gguf").path for k in ("F32", "F16"))
    files = [source, f32, f16, without_guard(f16)]
    original, in_f32, in_f16, unguarded = llama_cpp.logits_of_each(files, TOKENS)
    assert error(in_f32, original) < 1e-4 and error(in_f16, original) < 0.01
    assert np.array_equal(in_f16, unguarded)
    assert ggufkit.verify(source, [f32, f16], tokens=128, context=64).passed
    assert not complaint_of(f16)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_the_runner_and_verify_read_every_kind_of_rotation_as_llama_cpp_does(name):
    theirs = write_gguf("theirs.gguf", *rotated_parts(tiny(name), embeddings=True, grouped=True))
    original, rotated = llama_cpp.logits_of_each([tiny(name), theirs], TOKENS)
    assert error(rotated, original) < 1e-4 and error(logits(theirs, TOKENS), rotated) < 1e-3
    assert ggufkit.verify(tiny(name), theirs, tokens=128, context=64).passed


def test_rotated_embeddings_serve_as_the_output_matrix():
    theirs = write_gguf("theirs.gguf", *rotated_parts(source := llama(), embeddings=True))
    assert rotation_of(open_model(theirs)).tied
    original, rotated = llama_cpp.logits_of_each([source, theirs], TOKENS)
    assert error(rotated, original) < 0.01 and error(logits(theirs, TOKENS), rotated) < 0.01


def test_a_model_with_an_mtp_block_loads_only_if_that_block_is_not_rotated():
    keys, tensors = parts = parts_of(tiny("qwen35"))
    more = {"qwen35.block_count": u32(5), "qwen35.nextn_predict_layers": u32(1)}
    if layers := keys.get(key := "qwen35.attention.recurrent_layers"):
        more[key] = Value.array(layers.item_kind, [*layers.decode(), 0])
    block = {n.replace("blk.3", "blk.4"): t for n, t in tensors.items() if "blk.3" in n}
    own = {"eh_proj": (128, 64), "enorm": (64,), "hnorm": (64,)}
    block |= {f"blk.4.nextn.{name}.weight": shape for name, shape in own.items()}
    source = with_changes(parts, more, block, "mtp.gguf")
    files = [source, quantized(source, "F32", "--rotate").path]
    assert error(*llama_cpp.logits_of_each(files, TOKENS)) < 1e-4
    theirs = write_gguf("theirs.gguf", *rotated_parts(source))
    assert "weight not found" in refusal_of(theirs)
    assert any(
        "MTP block" in each.message for each in ggufkit.validate(theirs).verdicts[0].findings
    )


def test_smollm2_gives_its_own_logits_when_rotated():
    source = models.gguf("smollm2")
    tokens = llama_cpp.tokenize(source, "It is a truth universally acknowledged, that a single man")
    files = [source, quantized(source, "F16", "--rotate").path]
    assert error(*llama_cpp.logits_of_each(files, tokens)) < 0.005


def imatrix_of(model):
    command = llama_cpp.tool("imatrix"), "-m", model, "-f", CALIBRATION, "--chunks", 4
    oracles.run(*command, "-o", "imatrix.gguf")
    return "--imatrix", "imatrix.gguf"


@pytest.mark.parametrize("name", ["qwen3moe", "qwen35moe"])
def test_experts_that_are_rotated_with_an_imatrix_pass_verify(name):
    quantized(tiny(name), "Q4_0", "--rotate", *imatrix_of(tiny(name)))
    run("verify", tiny(name), "out.gguf", "--skip", "behaviour")


def test_both_quantizers_take_a_rotated_source_with_an_imatrix_made_on_it():
    rotated = quantized(source := llama(), "F16", "--rotate", output="rotated.gguf").path
    quantized(rotated, "Q4_0", *(imatrix := imatrix_of(rotated)))
    oracles.run(llama_cpp.tool("quantize"), *imatrix, rotated, "theirs.gguf", "Q4_0")
    for original in (source, rotated):
        run("verify", original, "out.gguf", "theirs.gguf")
    assert "blk.0.attn_q.input_scale" in parts_of("theirs.gguf")[1]


def test_llama_cpp_refuses_the_keys_that_validate_fails():
    parts = rotated_parts(llama())
    assert not refusal_of(with_changes(parts))
    loaded = [
        n for n, keys in BAD_KEYS.items() if not refusal_of(with_changes(parts, prefixed(keys)))
    ]
    assert loaded == []
    other = write_gguf("qwen2.gguf", *rotated_parts(tiny("qwen2")))
    assert refusal_of(other) and complaint_of(other)


def in_build_9222(path):
    dump = llama_cpp.run_probe([path], TOKENS, program=llama_cpp.probe(older=True)).files
    return np.frombuffer(dump["0.logits"], np.float32)


def for_older_engines(name):
    """Return a tiny model with no fused tensors, and a rotated quant of it."""
    run("repack", tiny(name), "--target", "ollama", "-o", "source.gguf", "--force")
    return Path("source.gguf"), quantized("source.gguf", "Q8_0", "--rotate").path


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_build_9222_refuses_a_rotated_file_and_without_the_guard_computes_nonsense(name):
    source, rotated = for_older_engines(name)
    with pytest.raises(RuntimeError, match="invalid ggml type 43"):
        in_build_9222(rotated)
    assert error(in_build_9222(without_guard(rotated)), in_build_9222(source)) > 0.3
    assert not refusal_of(rotated)


def test_build_9222_refuses_rotated_shards():
    run("split", llama(), "--rotate", "--max-size", "600K", "-o", "m.gguf")
    first = min(Path().glob("m-*.gguf"))
    assert not refusal_of(first)
    with pytest.raises(RuntimeError, match="invalid ggml type 43"):
        in_build_9222(first)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_ollama_refuses_a_rotated_file_only_for_its_guard(server, name):
    """Ollama runs some architectures in its llama.cpp, and others in an engine of its own."""
    _, rotated = for_older_engines(name)
    assert not agrees(server, rotated)
    assert not failure(server, without_guard(rotated))


def test_streamed_experts_of_a_rotated_model_give_stocks_logits():
    assert_identical(quantized(tiny("qwen3moe"), "Q8_0", "--rotate").path, TOKENS, "-b", 13)
