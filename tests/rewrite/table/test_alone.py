from pathlib import Path

import pytest

from tests.helpers import HELD_OUT, refusal, run, run_json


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
