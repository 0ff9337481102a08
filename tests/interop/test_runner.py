import itertools
from pathlib import Path

import numpy as np
import pytest

from ggufkit.container.fused import unfused
from ggufkit.container.model import open_model
from ggufkit.container.values import Kind, Value, u32
from ggufkit.runner.model import ARCHITECTURES, Runner
from oracles import llama_cpp, models
from tests.helpers import FIXTURE, FIXTURES, floats, parts_of, tensor_bytes, write_gguf


def logits(path, tokens):
    runner = Runner(open_model(Path(path)))
    result = runner.logits(runner.hidden(tokens[None]))[0]
    assert not runner.unused()
    return result


def golden(name):
    data = np.load(models.tiny() / f"{name}.npz")
    return models.tiny() / f"{name}.gguf", data["tokens"].astype(np.int32), data["logits"]


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_logits_are_those_of_transformers_and_llama_cpp(name):
    path, tokens, expected = golden(name)
    assert open_model(path).architecture == name and expected.std() > 0.1
    ours = logits(path, tokens)
    assert np.abs(ours - expected).max() < 1e-3
    assert np.abs(ours - llama_cpp.logits(path, tokens)).max() < 1e-3


@pytest.mark.parametrize("name", ARCHITECTURES)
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
        n: (t.type.name, t.shape, tensor_bytes(t)) for n, t in unfused(open_model(path)).items()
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
