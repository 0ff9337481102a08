"""With `--engine`, the user's llama.cpp loads and measures the models."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from ggufkit.check import greedy
from ggufkit.container.metadata import text
from ggufkit.runner.model import RUNNABLE
from oracles import llama_cpp, models
from tests.check.test_validate_kinds import adapter, reranker
from tests.check.test_verify_greedy import share_before_a_difference
from tests.defects import planted, scaled
from tests.helpers import (
    HELD_OUT,
    cluster,
    dense_parts,
    floats,
    parts_of,
    quantized,
    run,
    run_json,
    with_changes,
    write_gguf,
)
from tests.interop.programs import server

TEXT = "--text", HELD_OUT, "--tokens", 512, "--ctx", 256
GREEDY = "--greedy", "--tokens", 512, "--ctx", 256, "--threads", 1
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


def test_the_runners_greedy_agreement_is_that_of_llama_servers_answers(monkeypatch):
    """The server gets the rounded weights as floats, so that it does not round activations too."""
    monkeypatch.setattr(greedy, "QUESTIONS", greedy.QUESTIONS[::4])
    source = models.gguf("smollm2")
    output = quantized(source, "Q5_0").path
    decoded = quantized(output, "F16", output="decoded.gguf").path
    answers = []
    for path in (source, decoded):
        options = "-m", path, "-t", 1, "-ctk", "f32", "-ctv", "f32"
        with server(llama_cpp.tool("server"), *options) as served:
            chats = ([{"role": "user", "content": each}] for each in greedy.QUESTIONS)
            prompts = [served.post("apply-template", messages=each)["prompt"] for each in chats]
            reply = served.post("completion", prompt=prompts, n_predict=32, return_tokens=True)
            answers.append([each["tokens"] for each in reply])
    shares = list(map(share_before_a_difference, *answers))
    ours = last_check("verify", source, output, "--greedy", "--skip", "data", "--tokens", 64)
    assert 0.2 < np.mean(shares) < 0.9
    # One answer may turn on a near tie.
    assert ours["measures"]["greedy_prefix"] == pytest.approx(np.mean(shares), abs=1 / len(shares))
    assert abs(ours["measures"]["greedy_exact"] * len(shares) - shares.count(1)) <= 1


@pytest.mark.parametrize("is_chat", [True, False], ids=["chat", "text"])
def test_the_engine_compares_greedy_answers(is_chat, any_engine, monkeypatch):
    monkeypatch.delitem(RUNNABLE, "llama")
    monkeypatch.setenv("LLAMA_ARG_API_PREFIX", "/for-another-server")
    template = {"tokenizer.chat_template": text("chatml") if is_chat else None}
    # The older server refuses to return an answer that is not UTF-8, so only ASCII gets a chance.
    tokens = (parts := dense_parts())[0]["tokenizer.ggml.tokens"].decode()
    rows = np.random.default_rng(1).normal(0, 0.1, (len(tokens), 32))
    head = floats(rows * [[each.replace("Ġ", "").isascii()] for each in tokens])
    source = with_changes(parts, template, {"output.weight": head}, "source.gguf")
    run("merge", source, "-o", "exact.gguf")
    outputs = "exact.gguf", quantized(source, "Q4_0").path
    report = run_json("verify", source, *outputs, *GREEDY, *any_engine)
    exact, lossy = (each["checks"][-1]["measures"] for each in report["models"])
    assert (exact["greedy_exact"], exact["greedy_chat"]) == (1, is_chat)
    assert lossy["greedy_exact"] < lossy["greedy_prefix"] < 1
    assert (lossy["judge"], lossy["greedy_prompts"]) == ("llama-perplexity", 32)


def test_the_engine_compares_the_answers_of_a_paged_model_and_of_a_table(
    model, engine, monkeypatch
):
    monkeypatch.delitem(RUNNABLE, "qwen4exp")
    monkeypatch.setattr(greedy, "QUESTIONS", greedy.QUESTIONS[:8])
    run("repack", model, "--table-only", "--table-type", "int4", "-o", "table.gguf")
    report = run_json("verify", model, cluster(model), "table.gguf", *GREEDY, *engine)
    paged, table = (each["checks"][-1]["measures"]["greedy_prefix"] for each in report["models"])
    assert paged == 1 and 0 < table < 1


def test_cosine_similarity_tells_sound_quants_of_an_embedder_from_broken_ones(engine):
    source = models.embedder()
    sound = [quantized(source, kind, output=f"{kind}.gguf").path for kind in ("Q8_0", "Q4_0")]
    parts, name = parts_of(source), "blk.3.ffn_up.weight"
    harmed = with_changes(parts, {}, {name: planted(parts[1][name], scaled(-1))}, "harmed.gguf")
    broken = harmed, quantized(harmed, "Q4_0").path
    quick = "--skip", "data", "--tokens", 256, "--threads", 1, *engine
    report = run_json("verify", source, *sound, *broken, *quick, code=1)
    fine, coarse, unlike, lossy = (each["checks"][-1] for each in report["models"])
    assert fine["status"] == coarse["status"] == "passed"
    assert fine["measures"]["worst_cosine"] > coarse["measures"]["mean_cosine"]
    assert unlike["findings"][0]["id"] == "behaviour.differs"
    assert lossy["findings"][0]["id"] == "behaviour.cosine"
    assert lossy["measures"]["min_cosine"] == coarse["measures"]["min_cosine"]
    card = run("verify", source, sound[1], *quick, "--min-cosine", 0.999, "--markdown", code=1)
    assert f"| {coarse['measures']['mean_cosine']:.5f} |" in card.stdout
    assert "KL" not in card.stdout and "[behaviour.cosine]" in card.stderr


def test_the_cosine_is_that_of_llama_servers_own_embeddings(any_engine):
    source, passages = (
        models.embedder(),
        ["A ferry crossed the bay.", "def add(a, b): return a + b"],
    )
    outputs, vectors = [quantized(source, "Q4_0").path, shutil.copy(source, "copy.gguf")], []
    for path in (source, outputs[0]):
        options = "-m", path, "-t", 1, "--embedding", "--no-repack"
        with server(any_engine[1] / "llama-server", *options) as served:
            replies = (served.post("v1/embeddings", input=each) for each in passages)
            vectors.append([each["data"][0]["embedding"] for each in replies])
    cosines = np.multiply(*vectors).sum(axis=1)
    Path("a.txt").write_text("\n\n".join(passages))
    options = "--skip", "data", "--text", "a.txt", "--threads", 1, *any_engine
    report = run_json("verify", source, *outputs, *options)
    ours, exact = (each["checks"][-1]["measures"] for each in report["models"])
    expected = pytest.approx([cosines.mean(), cosines.min()], abs=1e-4)
    assert [ours["mean_cosine"], ours["worst_cosine"]] == expected
    assert exact["worst_cosine"] == pytest.approx(1)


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
