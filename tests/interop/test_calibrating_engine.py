"""`--calibrate` with the user's llama.cpp in place of the runner."""

import json
import os
import shlex
from pathlib import Path

import numpy as np
import pytest

from ggufkit.container.metadata import text
from ggufkit.container.model import open_model
from ggufkit.llamacpp.programs import libraries_in
from ggufkit.runner.engine import Engine
from ggufkit.runner.layer import Step
from ggufkit.table.profile import read_profile
from oracles import llama_cpp, models
from tests.calibrate.test_sequential import error_of, failures
from tests.defects import low_rank, planted
from tests.helpers import (
    CALIBRATION,
    FIXTURE,
    cluster,
    parts_of,
    quantized,
    refusal,
    run,
    with_changes,
    write_gguf,
)
from tests.interop.programs import run_line, use_software_gpu
from tests.interop.test_engine import relabelled
from tests.rotation import llama, rotated_parts

TEXT = "--calibrate", CALIBRATION, "--calibrate-tokens", 1024
ENGINE = "--engine", llama_cpp.SOURCE
# Between them, these have recurrent states, shared KV caches, latent attention and a table.
SOME = "gpt2|falcon|jamba|gemma4|deepseek2|granite|qwen3next|qwen4exp"


def logits_by_stages(path, tokens):
    engine, state = Engine(open_model(path), libraries_in(llama_cpp.BIN), [tokens]), {}
    for stage in range(engine.layers + 1):
        state = engine.forward(stage, Step(engine.weights, tokens), state)
    return engine.logits(state["x"][-1])


@pytest.mark.parametrize("names", [SOME, pytest.param(".*", marks=pytest.mark.slow)])
def test_a_block_at_a_time_gives_llama_cpps_own_logits(names):
    tokens = np.random.default_rng(0).integers(3, 100, (2, 24))
    paths = llama_cpp.saved_models(Path("saved"), names)
    assert len(paths) >= len(SOME.split("|"))
    for path in paths:
        expected = llama_cpp.logits(path, tokens[-1])
        # The engine has llama.cpp's default KV cache, in F16, and the probe has one in F32.
        assert np.abs(logits_by_stages(path, tokens) - expected).max() < 0.01 * expected.std(), path


def test_a_gpu_multiplies_by_the_weights_and_gives_as_good_a_model(monkeypatch):
    """The GPU is Mesa's software Vulkan device. Only a new process finds it."""
    source, folder = llama(), llama_cpp.older_tool("server").parent
    words = shlex.join(map(str, ("quantize", source, "Q4_0", *TEXT, "--engine", folder, "-o")))
    assert "on the CPU" in run_line(f"ggufkit {words} cpu.gguf")
    use_software_gpu(monkeypatch)
    assert "on llvmpipe" in run_line(f"ggufkit {words} gpu.gguf")
    assert Path("cpu.gguf").read_bytes() != Path("gpu.gguf").read_bytes()
    assert error_of(source, "gpu.gguf") == pytest.approx(error_of(source, "cpu.gguf"), rel=0.15)


@pytest.mark.parametrize("name", ["llama", "rotated", "granitemoe", "fixture"])
def test_it_measures_and_rounds_as_the_runner_does(name):
    source = {"fixture": FIXTURE, "granitemoe": models.tiny() / "granitemoe.gguf"}.get(
        name
    ) or llama()
    if name == "rotated":
        source = write_gguf("theirs.gguf", *rotated_parts(source, embeddings=True))
    found, errors = [], []
    for how in ((), ENGINE):
        run("profile", source, *TEXT, *how, "-o", "p", "--force")
        found.append(read_profile(Path("p")).measured.sensitivities)
        output = quantized(source, "Q4_0", *TEXT, *how)
        errors.append(error_of(source, output.path))
    by_runner, by_engine = found
    assert by_engine.keys() == by_runner.keys()
    assert sum(abs(by_engine[n] - by_runner[n]) for n in by_runner) < 0.05 * sum(by_runner.values())
    assert errors[1] == pytest.approx(errors[0], rel=0.15)
    assert failures(source, "out.gguf") == set()


def test_the_bytes_do_not_depend_on_the_threads_and_the_folder_is_not_published():
    source = models.tiny() / "granitemoe.gguf"
    one, three = (
        quantized(source, "Q4_0", *TEXT, *ENGINE, "--threads", n, output=f"{n}.gguf")
        for n in (1, 3)
    )
    assert one.path.read_bytes() == three.path.read_bytes()
    assert json.loads(Path("1.manifest.json").read_text())["options"]["engine"] is True


@pytest.mark.parametrize("build", [llama_cpp.tool, llama_cpp.older_tool], ids=["current", "9222"])
def test_a_model_that_the_runner_lacks_goes_to_the_llama_cpp_on_the_path(build, monkeypatch):
    source = relabelled(llama(), "xverse.gguf")
    words = "quantize", source, "--bpw", 5, *TEXT, "-o", "out.gguf"
    assert "Give --engine DIR" in refusal(*words)
    monkeypatch.setenv("PATH", f"{build('server').parent}:{os.environ['PATH']}")
    result = run(*words)
    assert "runs the model, on the CPU" in result.stderr
    assert "by their products" in run_line(result.stdout.partition("Check it:")[2].splitlines()[0])

    name, parts = "blk.1.ffn_up.weight", parts_of(source)
    changed = with_changes(parts, {}, {name: planted(parts[1][name], low_rank(0.25))}, "c.gguf")
    found = failures(source, quantized(changed, "Q4_0", *TEXT, output="bad.gguf").path)
    # After such damage, what the output matrix's shift repays is lost in the noise.
    assert found - {"output.weight"} == {name}


def test_verify_reaches_the_experts_that_its_text_does_not():
    metadata, tensors = parts_of(FIXTURE)
    router = "blk.1.ffn_gate_inp.weight"
    tensors[router] = (*tensors[router][:2], bytes(len(tensors[router][2])))
    source = write_gguf("m.gguf", metadata, tensors)
    engine = Engine(open_model(source), libraries_in(llama_cpp.BIN), [ids := np.arange(64)[None]])
    experts, state = set(), {}

    def note(name, x, routed):
        experts.update([routed.expert] if name == "blk.1.ffn_down_exps.weight" else [])

    for stage in range(2):
        step = Step(engine.weights, ids, on_input=note, tokens_per_expert=1)
        state = engine.forward(stage, step, state)
    assert experts == set(range(8))


def test_what_the_engine_cannot_run_is_refused_with_the_cause():
    keys, tensors = parts_of(llama())
    keys = {key.replace("llama.", "novel."): value for key, value in keys.items()}
    novel = write_gguf("novel.gguf", keys | {"general.architecture": text("novel")}, tensors)
    assert "unknown model architecture" in refusal("quantize", novel, "Q4_0", *TEXT, *ENGINE)
    cluster(FIXTURE, "paged.gguf")
    assert "only standard models" in refusal("quantize", "paged.gguf", "Q4_0", *TEXT, *ENGINE)
