import math
import re
from pathlib import Path

import numpy as np
import pytest

import oracles
from ggufkit.check.rounding import check_matrix
from ggufkit.container.metadata import u32
from ggufkit.container.model import open_model
from ggufkit.container.types import INTEGER_TYPES, TYPES
from ggufkit.llamacpp.targets import load_target
from ggufkit.llamacpp.tensors import needs_float
from ggufkit.quant import codec
from ggufkit.quant.imatrix import read_imatrix
from oracles import ggml, llama_cpp, models
from tests.helpers import HELD_OUT, floats, parts_of, run, run_json, write_gguf

REAL = pytest.mark.parametrize("name", ["smollm2", "granite"])
USUAL = ["Q8_0", "Q6_K", "Q5_K_M", "Q4_K_M", "Q4_0", "IQ4_XS", "Q3_K_M"]
OTHERS = ["Q5_1", "Q5_0", "Q4_1", "IQ4_NL", "Q3_K_S", "IQ3_M", "IQ3_S", "Q2_K"]
NEED_IMATRIX = ["IQ3_XXS", "IQ2_M", "IQ2_XS", "IQ2_XXS"]


def their_quant(source, kind, imatrix=None):
    path = Path(f"{kind}-imatrix.gguf" if imatrix else f"{kind}.gguf")
    given = ("--imatrix", imatrix) if imatrix else ()
    oracles.run(llama_cpp.tool("quantize"), *given, source, path, kind)
    return path


@pytest.mark.parametrize("name", ["smollm2", pytest.param("granite", marks=pytest.mark.slow)])
def test_perplexity_and_divergence_are_llama_perplexitys(name):
    source = models.gguf(name)
    copy = their_quant(source, "Q4_0")
    command = (
        llama_cpp.tool("perplexity"),
        "-f",
        HELD_OUT,
        "-c",
        256,
        "--chunks",
        4,
        "--kl-divergence-base",
        "base",
    )
    perplexity = float(re.search(r"PPL = ([\d.]+)", oracles.run(*command, "-m", source))[1])
    kld = float(
        re.search(r"Mean +KLD: +([\d.]+)", oracles.run(*command, "-m", copy, "--kl-divergence"))[1]
    )
    report = run_json("verify", source, copy, "--text", HELD_OUT, "--ctx", 256, "--tokens", 1024)
    ours = report["models"][0]["checks"][2]["measures"]
    assert ours["original_perplexity"] == pytest.approx(perplexity, rel=0.005)
    assert ours["mean_kld"] == pytest.approx(kld, rel=0.1)


def thinned(name):
    """The first rows of every matrix and expert, which llama-quantize gets through in seconds."""
    model, tensors = open_model(models.gguf(name)), {}
    for tensor in model.tensors.values():
        data, shape = (
            np.memmap(tensor.path, np.uint8, "r", tensor.offset, tensor.nbytes),
            tensor.shape,
        )
        if not needs_float(tensor, model):
            rows = 2 if shape[2:] else 32
            data = data.reshape(math.prod(shape[2:]), shape[1], -1)[:, :rows]
            shape = (shape[0], rows, *shape[2:])
        tensors[tensor.name] = tensor.type.name, shape, data.tobytes()
    return write_gguf("thin.gguf", model.metadata, tensors)


@REAL
def test_llama_quantizes_outputs_down_to_iq2_pass_structure_and_data(name):
    source, imatrix = thinned(name), models.imatrix(name)
    outputs = [their_quant(source, kind) for kind in USUAL + OTHERS]
    outputs += [their_quant(source, kind, imatrix) for kind in USUAL + OTHERS + NEED_IMATRIX]
    run("verify", source, *outputs, "--skip", "behaviour")


def expert_of_granite(block, expert, kind):
    """Its down matrix, and that as ggml rounds it with the imatrix."""
    model = open_model(models.gguf("granite"))
    tensor = model.tensors[f"blk.{block}.ffn_down_exps.weight"]
    slab = tensor.nbytes // 32
    data = np.fromfile(tensor.path, np.uint8, slab, offset=tensor.offset + expert * slab)
    old = codec.decode(tensor.type, data).reshape(-1, tensor.width)
    importance = read_imatrix(models.imatrix("granite"), model).for_tensor(tensor)[expert]
    return old, ggml.decode(kind, ggml.encode(kind, old, importance)).reshape(old.shape)


@pytest.mark.parametrize("name", ["Q5_0", "Q6_K", "IQ3_S", "IQ2_XXS"])
def test_an_expert_whose_imatrix_serves_four_columns_is_sound(name):
    old, new = expert_of_granite(5, 4, TYPES[name])
    result = check_matrix(TYPES[name], old, new)
    assert result.passed and not result.unresolved


def test_granites_most_lopsided_expert_is_explained_at_iq2():
    old, new = expert_of_granite(23, 21, kind := TYPES["IQ2_XXS"])
    result = check_matrix(kind, old, new)
    assert result.passed and not result.unresolved
    assert check_matrix(kind, old, np.roll(new, 256)).errors.worst > 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "kinds"),
    [("smollm2", ["Q8_0", "Q4_K_M", "Q3_K_M"]), ("granite", ["Q3_K_M"])],
)
def test_llama_quantizes_usual_mixes_pass_with_default_flags(name, kinds):
    """benchmarks/false_alarms.py runs every mix of both models."""
    source = models.gguf(name)
    outputs = [their_quant(source, kind) for kind in kinds]
    run("verify", source, *outputs)
    run("validate", *outputs, "--target", "llama.cpp", "--fail-on", "warning")


BUILDS = {"llama.cpp": llama_cpp.tool, "llama.cpp-b9222": llama_cpp.older_tool}


def runs(engine, model):
    try:
        oracles.run(
            BUILDS[engine]("completion"), "-m", model, "-p", "It", "-n", 2, "-c", 256, "-no-cnv"
        )
    except RuntimeError:
        return False
    return True


def tiny(name):
    return models.tiny() / f"{name}.gguf"


def holding(kind, architecture):
    """A tiny model whose feed-forward blocks are wide enough to end in any type."""
    metadata, tensors = parts_of(tiny(architecture))
    for name in tensors:
        if re.search("ffn_(gate|up).weight", name):
            tensors[name] = floats(np.zeros((256, 64)))
        elif "ffn_down.weight" in name:
            tensors[name] = kind.name, (256, 64), bytes(kind.nbytes([256, 64]))
    wider = {f"{architecture}.feed_forward_length": u32(256)}
    return write_gguf("m.gguf", metadata | wider, tensors)


@pytest.mark.parametrize("engine", BUILDS)
def test_a_target_accepts_just_the_types_that_its_build_runs(engine):
    target = load_target(engine)
    working = {kind.name for kind in TYPES.values() if runs(engine, holding(kind, "llama"))}
    weights = {kind.name for kind in TYPES.values() if kind not in INTEGER_TYPES}
    assert working == {name for name in weights if target.accepts(TYPES[name])}


@pytest.mark.parametrize("engine", BUILDS)
def test_a_target_accepts_just_the_architectures_that_its_build_runs(engine, synthetic):
    for model in (synthetic["qwen"], synthetic["deepseek"], tiny("qwen3next"), tiny("qwen35moe")):
        run("validate", model, "--target", engine, code=0 if runs(engine, model) else 1)


def test_repack_makes_a_model_that_the_older_build_runs():
    engine, new = "llama.cpp-b9222", holding(TYPES["Q2_0"], "qwen35")
    assert runs("llama.cpp", new) and not runs(engine, new)
    run("repack", new, "--target", engine, "-o", "old.gguf")
    assert runs(engine, "old.gguf")
