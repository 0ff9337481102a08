from pathlib import Path

import pytest

from tests.helpers import refusal

LAYOUT = "latency_ms = 1\nqueue_depth = 1\nbandwidth_mb_s = 9"


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("Mine", ("repack", "--set", "general.name=@v.gguf")),
        ("fused = false", ("repack", "--target", "v.gguf")),
        (LAYOUT, ("split", "--ram-gib", 8, "--layout", "v.gguf")),
        (LAYOUT, ("report", "--layout", "v.gguf")),
        ("Some text.", ("repack", "--cluster-ngrams", "--text", "v.gguf")),
    ],
)
def test_every_file_that_an_option_names_is_an_input(toy, content, words):
    Path("v.gguf").write_text(content)
    assert "v.gguf is an input" in refusal(*words, toy, "-o", "v.gguf", "--force")
