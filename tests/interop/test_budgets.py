"""Budgets and calibrations against llama.cpp: its decoders, imatrix, quantizer and chats."""

import re
from pathlib import Path

import numpy as np
import pytest

import oracles
from ggufkit.container.model import open_model
from ggufkit.quant.imatrix import read_imatrix
from ggufkit.runner.model import Runner
from oracles import llama_cpp, models, samples
from tests.helpers import CALIBRATION, FIXTURE, HELD_OUT, put, run, types_of, without_template
from tests.interop import answers


@pytest.mark.parametrize("bpw", [4, 4.5, 6])
def test_llama_cpp_computes_what_the_runner_does_for_a_calibrated_model(bpw, tokens):
    text = ("--calibrate", CALIBRATION, "--calibrate-tokens", 512)
    run("quantize", FIXTURE, "--bpw", bpw, *text, "-o", "o.gguf")
    runner = Runner(open_model(Path("o.gguf")))
    own, theirs = (
        runner.logits(runner.hidden(tokens[None, :64])[0]),
        llama_cpp.logits(Path("o.gguf"), tokens[:64]),
    )
    assert np.std(own - theirs) < 0.05 * np.std(own)
    run("verify", FIXTURE, "o.gguf")


def test_the_exported_imatrix_is_llama_imatrixs_and_llama_quantize_takes_it_with_our_types():
    put("text", CALIBRATION.read_text()[:5000])
    oracles.run(
        llama_cpp.tool("imatrix"), "-m", FIXTURE, "-f", "text", "-c", 512, "-o", "theirs.gguf"
    )
    run("profile", without_template(FIXTURE), "--calibrate", "text", "-o", "p")
    run("export", FIXTURE, "--profile", "p", "--format", "imatrix", "-o", "ours.gguf")
    model = open_model(FIXTURE)
    ours, theirs = (read_imatrix(Path(f"{who}.gguf"), model) for who in ("ours", "theirs"))
    both = ours.sums.keys() & theirs.sums.keys()
    assert len(both) > 35
    for name in both:  # Only proportions count, as the two scale one input at different places.
        own, expected = (each.sums[name].ravel() / each.sums[name].sum() for each in (ours, theirs))
        assert np.abs(own - expected).sum() < 0.02, name
        assert ours.counts[name].sum() == theirs.counts[name].sum(), name

    run(
        "quantize",
        FIXTURE,
        "--bpw",
        3.8,
        "--profile",
        "p",
        "--write-types",
        "types",
        "-o",
        "o.gguf",
    )
    options = ("--imatrix", "ours.gguf", "--tensor-type-file", "types")
    oracles.run(llama_cpp.tool("quantize"), *options, FIXTURE, "again.gguf", "Q8_0")
    assert types_of("again.gguf") == types_of("o.gguf")
    assert any(kind.startswith("IQ2") for kind in types_of("o.gguf").values())


@pytest.mark.parametrize("budget", [("--bpw", 4.5), ("--size", "least")], ids=lambda b: b[0])
def test_build_9222_runs_smollm2_at_any_budget(budget):
    said = run("quantize", models.gguf("smollm2"), *budget, "-o", "o.gguf").stdout
    assert "nothing newer than llama.cpp b9222" in said
    oracles.run(
        llama_cpp.older_tool("completion"), "-m", "o.gguf", "-p", "A", "-n", 1, "-no-cnv", "-c", 256
    )


@pytest.mark.slow
def test_with_no_measurement_gpt2s_tied_embeddings_get_the_bits_that_they_need():
    perplexity = (llama_cpp.tool("perplexity"), "-c", 512, "--kl-divergence-base", "base")
    oracles.run(*perplexity, "-m", models.gpt2(), "-f", HELD_OUT, "--chunks", 4)
    run("quantize", models.gpt2(), "--bpw", 7, "-o", "o.gguf")
    said = oracles.run(*perplexity, "-m", "o.gguf", "--kl-divergence")
    assert float(re.search(r"Mean +KLD: +(\S+)", said)[1]) < 0.1  # with them as Q5_K it is 0.4


@pytest.mark.slow
def test_a_calibrated_smollm2_ends_its_turns_and_answers_more_like_the_original_than_the_peer():
    source = models.gguf("smollm2")
    options = ("--imatrix", models.imatrix("smollm2"))
    oracles.run(llama_cpp.tool("quantize"), *options, source, "peer.gguf", "IQ4_XS")
    text = ("--calibrate", samples.calibration(), "--calibrate-tokens", 4096)
    result = run(
        "quantize", source, "--size", Path("peer.gguf").stat().st_size, *text, "-o", "o.gguf"
    )
    assert "no chat" not in result.stderr
    run("verify", source, "o.gguf")
    original = answers.answers_of(source)
    ended, _, _ = answers.compare(original, answers.answers_of("o.gguf"))
    assert ended >= 0.9 * answers.compare(original, original)[0] > 0.7 * len(original)
    peer, own = answers.divergences(source, original, ["peer.gguf", "o.gguf"])
    assert own < 0.6 * peer  # the same size without calibration gives 0.8
