"""With `--engine`, the user's llama.cpp loads and measures the models."""

from pathlib import Path

import pytest

from ggufkit.container.metadata import text
from ggufkit.runner.model import RUNNABLE
from oracles import llama_cpp, models
from tests.check.test_validate_kinds import adapter, reranker
from tests.defects import planted, scaled
from tests.helpers import (
    HELD_OUT,
    cluster,
    dense_parts,
    parts_of,
    quantized,
    run,
    run_json,
    with_changes,
    write_gguf,
)

TEXT = "--text", HELD_OUT, "--tokens", 512, "--ctx", 256
FIGURES = "tokens", "mean_kld", "kld_error", "top1_agreement", "perplexity", "perplexity_ratio"


@pytest.fixture(params=[llama_cpp.tool, llama_cpp.older_tool], ids=["current", "older"])
def any_engine(request):
    return "--engine", request.param("perplexity").parent


@pytest.fixture
def engine():
    return "--engine", llama_cpp.SOURCE


def last_check(*words, code=0):
    return run_json(*words, code=code)["models"][0]["checks"][-1]


def relabelled(path, output):
    """llama.cpp computes `xverse` as it does `llama`, but the runner does not know the name."""
    keys, tensors = parts_of(path)
    keys = {key.replace("llama.", "xverse."): value for key, value in keys.items()}
    head = {"output.weight": tensors["token_embd.weight"]}
    return write_gguf(output, keys | {"general.architecture": text("xverse")}, tensors | head)


def assert_alike(by_engine, by_runner):
    ours, theirs = by_runner["measures"], by_engine["measures"]
    assert (theirs["judge"], ours["judge"]) == ("llama-perplexity", "the reference runner")
    for name in FIGURES:
        share = 0.2 if "kld" in name else 0.04  # llama.cpp rounds the activations too
        assert theirs[name] == pytest.approx(ours[name], rel=share), name


def test_the_engine_measures_an_architecture_that_the_runner_lacks(any_engine):
    known = models.gguf("smollm2"), quantized(models.gguf("smollm2"), "Q4_0").path
    unknown = relabelled(known[0], "old.gguf"), relabelled(known[1], "new.gguf")
    Path("out.manifest.json").unlink()
    quick = *TEXT, "--skip", "data", "--skip", "structure"
    assert "--engine DIR" in last_check("verify", *unknown, *quick, code=1)["summary"]
    by_engine = last_check("verify", *unknown, *quick, *any_engine, "--max-kld", 1)
    assert_alike(by_engine, last_check("verify", *known, *quick))


@pytest.mark.parametrize("form", ["--cluster-ngrams", "--table-only"])
def test_it_measures_a_paged_model_and_a_table_by_itself(model, form, engine, monkeypatch):
    kind = "iq3" if form == "--cluster-ngrams" else "int4"
    run("repack", model, form, "--table-type", kind, "-o", "out.gguf")
    by_runner = last_check("verify", model, "out.gguf", *TEXT)
    monkeypatch.delitem(RUNNABLE, "qwen4exp")
    assert_alike(last_check("verify", model, "out.gguf", *TEXT, *engine), by_runner)


def test_it_passes_an_exact_output_and_fails_a_harmed_one(model, engine, monkeypatch):
    monkeypatch.delitem(RUNNABLE, "qwen4exp")
    assert last_check("verify", model, cluster(model), *engine)["status"] == "passed"
    parts, name = parts_of(model), "blk.0.ffn_down_exps.weight"
    harmed = with_changes(parts, {}, {name: planted(parts[1][name], scaled(-4))}, "harmed.gguf")
    outputs = harmed, quantized(harmed, "Q8_0", output="lossy.gguf").path
    report = run("verify", model, *outputs, "--skip", "data", *engine, code=1).stdout
    assert "[behaviour.differs]" in report and "[behaviour.kld]" in report


def test_validate_has_the_engine_load_a_model_whose_shapes_it_does_not_know(any_engine):
    parts = dense_parts("xverse")
    parts[1]["output.weight"] = parts[1]["token_embd.weight"]
    check = last_check("validate", with_changes(parts), *any_engine)
    assert (check["name"], check["status"]) == ("engine", "passed")
    run("validate", with_changes(parts, tensors={"blk.0.ffn_up.weight": (32, 96)}))
    said = run("validate", "out.gguf", *any_engine, "--write-manifest", code=1).stdout
    assert "[engine.refused]" in said and "blk.0.ffn_up.weight" in said
    assert not Path("out.manifest.json").exists()


def test_validate_runs_a_paged_model_and_a_reranker_and_skips_an_adapter(model, engine):
    assert "through the bridge" in last_check("validate", cluster(model), *engine)["summary"]
    ranks, adapts = with_changes(reranker(), path="r.gguf"), with_changes(adapter(), path="a.gguf")
    assert last_check("validate", ranks, *engine)["status"] == "passed"
    assert last_check("validate", adapts, *engine)["status"] == "skipped"
