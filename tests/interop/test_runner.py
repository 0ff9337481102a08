import itertools
from pathlib import Path

import gguf
import numpy as np
import pytest

import oracles
from ggufkit.container.metadata import Kind, Value, u32
from ggufkit.container.model import open_model
from ggufkit.container.tensors import unfused_tensors
from ggufkit.runner.architectures import gemma3
from ggufkit.runner.feed_forward import geglu
from ggufkit.runner.model import RUNNABLE, Runner
from oracles import exact_gelu, llama_cpp, models, random_models
from oracles.random_models import RECIPES, deepseek2, deepseek41
from tests.helpers import (
    CALIBRATION,
    FIXTURE,
    FIXTURES,
    floats,
    parts_of,
    run,
    tensor_bytes,
    without_template,
    write_gguf,
)

CONVERTED = [name for name in RUNNABLE if name not in RECIPES]
TOKENS = np.random.default_rng(0).integers(random_models.VOCABULARY, size=300)


def logits(path, tokens):
    runner = Runner(open_model(Path(path)))
    result = runner.logits(runner.hidden(tokens[None]))[0]
    runner.require_all_used()
    return result


def golden(name):
    data = np.load(models.tiny() / f"{name}.npz")
    return models.tiny() / f"{name}.gguf", data["tokens"].astype(np.int32), data["logits"]


@pytest.mark.parametrize("name", CONVERTED)
def test_logits_are_those_of_transformers_and_llama_cpp(name):
    path, tokens, expected = golden(name)
    assert open_model(path).architecture == name and expected.std() > 0.1
    ours = logits(path, tokens)
    assert np.abs(ours - expected).max() < 1e-3
    assert np.abs(ours - llama_cpp.logits(path, tokens)).max() < 1e-3


@pytest.mark.parametrize("name", RECIPES)
def test_logits_are_llama_cpps_far_past_the_window(name):
    path = random_models.write(RECIPES[name](), Path("m.gguf"))
    launcher = exact_gelu.launcher() if name.startswith("gemma3") else ()
    expected = llama_cpp.logits(path, TOKENS, "-t", 1, launcher=launcher)
    assert expected.std() > 0.5 and len(TOKENS) > 10 * random_models.WINDOW
    assert np.abs(logits(path, TOKENS) - expected).max() < 1e-3


def test_stock_llama_cpps_gelu_is_ours_rounded_to_f16(monkeypatch):
    def tabled(gate, up):
        rounded = gate.astype(np.float16).astype(np.float32)
        return geglu(rounded, 1).astype(np.float16) * up

    path = random_models.write(random_models.gemma3(layers=1), Path("m.gguf"))
    monkeypatch.setattr(gemma3, "geglu", tabled)
    gaps = np.abs(logits(path, TOKENS) - llama_cpp.logits(path, TOKENS, "-t", 1))
    assert gaps.max() < 1e-3 and np.median(gaps) < 1e-5


def test_the_cache_has_a_tiny_model_of_every_architecture():
    for name in RUNNABLE:
        assert open_model(models.tiny() / f"{name}.gguf").architecture == name


@pytest.mark.parametrize("recipe", [deepseek2(), deepseek41(), deepseek41(stacked=True)])
def test_llama_cpp_takes_a_calibration_of_matrices_with_a_slab_for_each_head(recipe):
    source = without_template(random_models.write(recipe, Path("m.gguf")))
    briefly = ("--calibrate", CALIBRATION, "--calibrate-tokens", 128)
    run("profile", source, *briefly, "-o", "p")
    run("export", source, "--profile", "p", "--format", "imatrix", "-o", "i.gguf")
    oracles.run(llama_cpp.tool("quantize"), "--imatrix", "i.gguf", source, "theirs.gguf", "Q5_0", 1)
    run("quantize", source, "Q5_0", *briefly, "-o", "ours.gguf")
    expected, theirs, ours = llama_cpp.logits_of_each(
        [source, Path("theirs.gguf"), Path("ours.gguf")], TOKENS, "-t", 1
    )
    assert (ours - expected).std() < 1.25 * (theirs - expected).std() < 0.5 * expected.std()


def test_mxfp4_experts_give_llama_cpps_logits_for_the_same_values():
    """llama.cpp rounds what a quantized matrix multiplies to 8 bits, so it is given floats."""
    metadata, tensors = parts_of(models.tiny() / "gpt-oss.gguf")
    packed, plain, kind = dict(tensors), dict(tensors), gguf.GGMLQuantizationType.MXFP4
    for name, (_, shape, data) in tensors.items():
        if name.endswith("_exps.weight"):
            blocks = gguf.quantize(np.frombuffer(data, np.float32).reshape(shape[::-1]), kind)
            packed[name] = "MXFP4", shape, blocks.tobytes()
            plain[name] = floats(gguf.dequantize(blocks, kind))
    expected = llama_cpp.logits(write_gguf("plain.gguf", metadata, plain), TOKENS, "-t", 1)
    ours = logits(write_gguf("packed.gguf", metadata, packed), TOKENS)
    assert packed != plain and np.abs(ours - expected).max() < 1e-3


@pytest.mark.parametrize("name", CONVERTED)
def test_running_in_steps_gives_the_same_logits(name):
    path, tokens, expected = golden(name)
    runner, memory = Runner(open_model(path)), {}
    cuts = [0, 1, 2, 150, 151, 170]
    for start, stop in itertools.pairwise(cuts):
        hidden = runner.hidden(tokens[None, start:stop], start=start, memory=memory)
        assert np.abs(runner.logits(hidden)[0] - expected[start:stop]).max() < 1e-3


def test_the_indexer_really_drops_tokens():
    path, tokens, expected = golden("qwen4exp")
    metadata, tensors = parts_of(path)
    dense = write_gguf("m.gguf", metadata | {"qwen4exp.attention.indexer.top_k": u32(512)}, tensors)
    gaps = np.abs(logits(dense, tokens) - expected).max(axis=1)
    assert gaps[:128].max() < 1e-3 < gaps[200:].min()


def test_separate_and_fused_forms_and_an_mtp_block_give_the_same_logits():
    path, tokens, expected = golden("qwen4exp")
    metadata, fused = parts_of(path)
    tensors = {
        n: (t.type.name, t.shape, tensor_bytes(t))
        for n, t in unfused_tensors(open_model(path)).items()
    }
    assert len(tensors) > len(fused)
    for layer in range(3):  # and the reverse: gate and up as one
        gate, up = (tensors.pop(f"blk.{layer}.ffn_{name}_exps.weight") for name in ("gate", "up"))
        both = [np.frombuffer(each[2], np.float32).reshape(each[1][::-1]) for each in (gate, up)]
        tensors[f"blk.{layer}.ffn_gate_up_exps.weight"] = floats(np.concatenate(both, axis=1))
    other = write_gguf("other.gguf", metadata, tensors)
    assert np.abs(llama_cpp.logits(other, tokens) - expected).max() < 1e-3
    assert np.abs(logits(other, tokens) - expected).max() < 1e-3

    mtp = {"qwen4exp.block_count": u32(4), "qwen4exp.nextn_predict_layers": Value.of(Kind.U32, 1)}
    extra = {"blk.3.nextn.enorm.weight": floats(np.ones(512))}
    assert (
        np.abs(
            logits(write_gguf("mtp.gguf", metadata | mtp, fused | extra), tokens) - expected
        ).max()
        < 1e-3
    )


def test_the_golden_logits_are_llama_cpps():
    from fixtures.make_golden import golden_logits

    saved = np.load(FIXTURES / "golden-logits.npz")
    assert np.abs(golden_logits(FIXTURE, saved["tokens"]) - saved["logits"]).max() < 1e-4
