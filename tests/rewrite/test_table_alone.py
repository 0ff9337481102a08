from pathlib import Path

import numpy as np
import pytest

from ggufkit.container.model import open_model
from ggufkit.container.tensors import TABLE
from ggufkit.runner.weights import Weights
from ggufkit.table.reader import scale_of
from tests.helpers import HELD_OUT, floats, refusal, run, run_json, write_gguf


@pytest.fixture
def table(model):
    run("repack", model, "--table-only", "-o", "t.gguf")
    return Path("t.gguf")


def test_a_table_by_itself_is_a_kind_of_file_with_a_use_of_its_own(table):
    facts = run_json("inspect", table)
    assert facts["file_kind"] == "table" and list(facts["groups"]) == ["table"]
    for said in (run("inspect", table), run("repack", table, "--set", "a=b", "-o", "u.gguf")):
        assert "an n-gram table" in said.stdout and "-m MODEL.gguf --ple " in said.stdout
    assert "an n-gram table" in run("validate", table).stdout
    run("report", table, "-o", "report.html")
    assert "an n-gram table" in Path("report.html").read_text()


@pytest.mark.parametrize(
    "words",
    [
        ("plan",),
        ("split", "--ram-gib", 8),
        ("generate", "-p", "It"),
        ("bench", "--text", HELD_OUT),
        ("repack", "--cluster-ngrams"),
        ("profile", "--corpus", HELD_OUT, "-o", "profile"),
    ],
    ids=lambda words: words[0],
)
def test_what_needs_a_model_says_that_this_is_a_table_and_does_not_call_it_damaged(table, words):
    message = refusal(words[0], table, *words[1:])
    assert "--ple" in message and "lacks the key" not in message


def test_a_table_that_its_model_would_scale_wrongly_is_not_written_by_itself(synthetic):
    model = open_model(synthetic["qwen-fp8"])
    folded = Weights(model).rows(TABLE) * np.float32(scale_of(model))
    write_gguf("folded.gguf", {}, {TABLE: floats(folded)})
    words = ("repack", model.path, "--table-from", "folded.gguf")
    assert "another FP8 scale" in refusal(*words, "--table-only")
    run(*words, "--dry-run")
