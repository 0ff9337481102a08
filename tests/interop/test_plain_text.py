"""Text that spells control tokens gets the ids of llama-imatrix, which does not parse them."""

import json
import subprocess
from pathlib import Path

import numpy as np
import pytest

from ggufkit.container.model import open_model
from ggufkit.text.chat import check_template_limits
from ggufkit.text.corpus import Corpus, read_tokens
from ggufkit.text.tokenizer import Tokenizer
from oracles import llama_cpp
from tests.text.reading import tokenizer_with


@pytest.mark.parametrize(
    "name", ["qwen35", "llama-bpe", "llama-spm", "phi-3", "gemma-4", "mpt", "nomic-bert-moe"]
)
def test_plain_text_gets_the_ids_that_llama_cpp_gives_without_parsing(name):
    path = llama_cpp.vocabulary(name)
    tokenizer = Tokenizer(open_model(path))
    parts = [*sorted(tokenizer.controls)[:40], "<think>", *["a word", " ", "  ", "\n", "."] * 9]
    Path("a.txt").write_text("".join(["So", *np.random.default_rng(0).choice(parts, 3000)]))
    command = [llama_cpp.tool("tokenize"), "-m", path, "-f", "a.txt", "--ids", "--no-bos"]
    said = subprocess.check_output([*command, "--no-escape", "--no-parse-special"])
    ours = np.concatenate(list(read_tokens(Corpus((Path("a.txt"),)), tokenizer)))
    np.testing.assert_array_equal(ours[1 + len(tokenizer.prefix) :], json.loads(said))


def test_the_longest_templates_that_llama_cpp_ships_run_into_no_limit():
    paths = (llama_cpp.source() / "models" / "templates").glob("*.jinja")
    longest = sorted((path.read_text() for path in paths), key=len)[-4:]
    assert len(longest[-1]) > 150_000
    for source in longest:
        assert not list(check_template_limits(tokenizer_with(source).model))
