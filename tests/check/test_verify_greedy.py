"""The agreement of greedy answers in the runner. The interop tests compare it with llama.cpp's."""

import shutil

import numpy as np
import pytest

import ggufkit
from ggufkit.check import greedy
from ggufkit.container.metadata import text, u32
from ggufkit.runner.model import Runner
from ggufkit.text.tokenizer import Tokenizer
from tests.helpers import dense_parts, parts_of, quantized, refusal, run, run_json, with_changes

QUICK = "--tokens", 64, "--skip", "data"
QUESTIONS = ["Why?", "Who was Captain Wentworth, and why did he leave?", "It was", "What is it?"]


@pytest.fixture(autouse=True)
def few_questions(monkeypatch):
    monkeypatch.setattr(greedy, "QUESTIONS", QUESTIONS)


def measures(*words):
    return run_json("verify", *words, *QUICK)["models"][0]["checks"][-1]["measures"]


def answer(path, question):
    """Generate token by token, for one prompt, up to and with the end of the text."""
    model = ggufkit.find_model(path)
    prompt = f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"
    runner, step = Runner(model, 1 << 26), Tokenizer(model).encode(prompt).tolist()
    memory, start, tokens = {}, 0, []
    while len(tokens) < 32 and model.keys.integer("tokenizer.ggml.eos_token_id") not in tokens:
        hidden = runner.hidden(np.array([step]), start=start, memory=memory)
        start, step = start + len(step), [int(runner.logits(hidden[0, -1]).argmax())]
        tokens += step
    return tokens


def share_before_a_difference(old, new):
    return sum(old[:n] == new[:n] for n in range(1, len(old) + 1)) / len(old)


@pytest.mark.parametrize("case", ["whole answers", "an early end", "one prompt at a time"])
def test_the_figures_are_those_of_generating_with_each_model(model, case, monkeypatch):
    if case == "an early end":
        ending = {"tokenizer.ggml.eos_token_id": u32(answer(model, QUESTIONS[0])[3])}
        model = with_changes(parts_of(model), ending, path="ends.gguf")
    if case == "one prompt at a time":
        monkeypatch.setattr(Runner, "memory_per_token", 400 << 20)
        monkeypatch.setattr(greedy, "state_size", lambda model, tokens: 1 << 31)
    output = quantized(model, "Q4_0", "--table-type", "keep").path
    pairs = [(answer(model, each), answer(output, each)) for each in QUESTIONS]
    shares = [share_before_a_difference(*pair) for pair in pairs]
    found = measures(model, output, "--greedy")
    assert (min(shares) == 1) == (case == "an early end")  # That comes before any difference.
    assert found["greedy_prefix"] == pytest.approx(np.mean(shares))
    assert found["greedy_exact"] == shares.count(1) / len(QUESTIONS)


def test_a_model_with_no_chat_template_continues_the_text_and_a_copy_agrees_wholly():
    source = with_changes(dense_parts(), {"tokenizer.chat_template": None}, path="source.gguf")
    found = measures(source, shutil.copy(source, "copy.gguf"), "--greedy")
    assert (found["greedy_chat"], found["greedy_exact"], found["greedy_prompts"]) == (False, 1, 4)


def test_it_is_measured_only_when_asked_for_or_for_a_whole_card():
    source = with_changes(dense_parts(), path="source.gguf")
    words = "verify", source, shutil.copy(source, "copy.gguf"), *QUICK
    table = "--markdown", "--table-only"
    for options in (
        (),
        table,
        ("--markdown", "--no-greedy"),
        ("--markdown", "--skip", "behaviour"),
    ):
        assert "greedy" not in run(*words, *options).output.lower()
    for options in (("--markdown",), (*table, "--greedy")):
        assert "| 100% / 100% |" in run(*words, *options).stdout
    assert "no effect" in refusal(*words, "--greedy", "--skip", "behaviour")


def test_a_template_that_refuses_the_questions_fails_no_output():
    template = {"tokenizer.chat_template": text("{{ raise_exception('no') }}")}
    source = with_changes(dense_parts(), template, path="source.gguf")
    result = run("verify", source, shutil.copy(source, "copy.gguf"), "--markdown", *QUICK)
    assert "greedy answers were not compared" in result.stderr and "Greedy" not in result.stdout
