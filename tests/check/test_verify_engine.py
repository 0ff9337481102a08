"""What `verify --engine` refuses before it starts llama.cpp. The interop tests run llama.cpp."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.check.test_validate_kinds import embedder
from tests.helpers import HELD_OUT, dense_parts, refusal, with_changes


@pytest.fixture
def command(install):
    """The runner lacks this architecture, so the measuring falls to llama-perplexity."""
    install("llama-perplexity", "exit 1")
    model = with_changes(dense_parts("xverse"))
    return "verify", model, shutil.copy(model, "copy.gguf"), "--engine", "bin", "--text"


def test_room_for_the_probabilities_is_checked_before_they_are_written(command, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=100_000))
    message = refusal(*command, HELD_OUT)
    assert "the original's probabilities needs" in message and "Set TMPDIR" in message


def test_text_of_an_unknown_encoding_does_not_reach_llama_perplexity(command):
    Path("a.txt").write_bytes(b"\xff" + "Un café. ".encode() * 99)
    message = refusal(*command, "a.txt")
    assert "a.txt: the byte at offset 0" in message and "--encoding" in message


def test_a_server_that_cannot_load_the_original_embedder_is_quoted(install):
    install("llama-server", "echo 'error: unknown pooling'; exit 3")
    model = with_changes(embedder())
    message = refusal("verify", model, shutil.copy(model, "copy.gguf"), "--engine", "bin")
    assert "unknown pooling (exit code 3)" in message


def test_options_that_the_model_or_the_engine_cannot_serve_are_refused(command):
    assert "is for embedding models" in refusal(*command, HELD_OUT, "--min-cosine", 0.9)
    assert "has no llama-server" in refusal(*command, HELD_OUT, "--greedy")
