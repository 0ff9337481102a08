"""What the gates print, and when."""

import html
import re
import shutil
from pathlib import Path

import pytest

import ggufkit
from ggufkit.check import validate, verify
from tests.helpers import FIXTURE, HELD_OUT, flip, quantized, refusal, run, run_json


@pytest.fixture(scope="module")
def quants(tmp_path_factory):
    folder = tmp_path_factory.mktemp("quants")
    for kind in ("Q8_0", "Q4_0"):
        quantized(FIXTURE, kind, output=folder / f"{kind}.gguf")
    return folder


@pytest.fixture
def outputs(quants):
    shutil.copytree(quants, ".", dirs_exist_ok=True)
    return [Path("Q8_0.gguf"), Path("Q4_0.gguf")]


@pytest.mark.parametrize("gate", [verify, validate], ids=["verify", "validate"])
def test_a_verdict_is_printed_before_the_next_model_is_opened(model, outputs, gate, monkeypatch):
    def find_model(path):
        if path == outputs[1]:
            raise KeyboardInterrupt
        return ggufkit.find_model(path)

    monkeypatch.setattr(gate, "find_model", find_model)
    words = ("verify", model, "--tokens", 16) if gate is verify else ("validate",)
    assert run(*words, *outputs, code=130).stdout.startswith("Q8_0.gguf: passed")


def test_only_a_release_that_passed_is_to_be_uploaded(model, outputs):
    assert "Upload all of these:\n    Q8_0.gguf" in run("validate", outputs[0]).stdout
    assert "Upload" not in run("verify", model, outputs[0], "--skip", "behaviour").stdout
    flip(outputs[0], outputs[0].stat().st_size - 100)
    assert "Upload" not in run("validate", outputs[0], code=1).stdout


def test_the_model_card_has_the_measures_and_names_no_folder(model, outputs):
    words = "verify", model.absolute(), *outputs, "--text", HELD_OUT, "--tokens", 128, "--ctx", 64
    result = run(*words, "--markdown", "--table-only")
    heads, _, *rows, _, note = result.stdout.splitlines()
    assert heads.count("|") == 7 and "Q4_0.gguf: passed" in result.stderr
    for row, path, verdict in zip(rows, outputs, run_json(*words)["models"], strict=True):
        m = verdict["checks"][2]["measures"]
        weights = sum(t.rows * t.width for t in ggufkit.find_model(path).tensors.values())
        size = path.stat().st_size
        expected = size / 2**20, 8 * size / weights, m["mean_kld"], m["kld_error"]
        expected += 100 * m["top1_agreement"], m["perplexity_ratio"]
        figures = list(map(float, re.findall(r"\d+\.\d+", row)))
        assert row.startswith(f"| `{path}` |")
        assert figures == pytest.approx(expected, rel=0.005, abs=1e-4)
    assert "`model.gguf`" in note and "62 scored tokens of a private text" in note
    assert "/" not in result.stdout


def test_the_model_card_marks_what_failed_or_was_not_measured(model, outputs):
    outputs[1].write_bytes(b"no model")
    card = run("verify", model, *outputs, "--markdown", "--skip", "behaviour", code=1).stdout
    assert "| `Q4_0.gguf` (**failed**) | - | - | - | - | - |" in card
    assert "Behaviour was not measured" in card
    assert "Give one" in refusal("verify", model, *outputs, "--markdown", "--json")


def test_an_engine_without_llama_cpps_programs_is_refused_at_once(model, outputs):
    assert "has no llama-completion" in refusal("validate", model, "--engine", ".")
    assert "has no llama-perplexity" in refusal("verify", model, *outputs, "--engine", "absent")


@pytest.mark.posix
def test_a_card_names_public_text_and_takes_no_file_name_for_markup(model):
    name = "a`<img src=x onerror=y>`|*b*.gguf"
    run("merge", model, "-o", name)
    public = ("--text", HELD_OUT, "--public-corpus", "--tokens", 64)
    card = run("verify", model, name, *public, "--markdown", "--table-only").stdout
    cell = card.splitlines()[2].split("|")[1].strip()
    assert html.unescape(cell) == name and not set(cell) & set("`<>*")
    assert "tokens of `held-out.txt`" in card
