import json
from pathlib import Path

import pytest

from ggufkit.container.model import open_model
from ggufkit.container.values import text
from ggufkit.text.tokenizer import Tokenizer
from tests.helpers import FIXTURE, HELD_OUT, parts_of, refusal, run, write_gguf


@pytest.fixture(scope="module")
def tokenizer():
    return Tokenizer(open_model(FIXTURE))


def test_decoding_undoes_encoding(tokenizer):
    words = "Naïve 日本語 \t\n\n  x = 1234; don't 🦙"
    assert tokenizer.decode(tokenizer.encode(words)) == words


def test_special_tokens_are_matched_whole(tokenizer):
    assert tokenizer.encode("<|im_start|>a<|endoftext|>").tolist()[::2] == [1, 0]


def with_unknown_tokenizer(toy):
    metadata, tensors = parts_of(toy)
    return write_gguf("odd.gguf", metadata | {"tokenizer.ggml.pre": text("viking")}, tensors)


def test_an_unknown_tokenizer_is_refused_by_name_and_a_file_is_the_way_out(toy, tokenizer):
    odd = with_unknown_tokenizer(toy)
    message = refusal("profile", odd, "--corpus", HELD_OUT, "-o", "a")
    assert "'viking'" in message and "--tokenizer" in message
    Path("tokenizer.json").write_text(json.dumps(tokenizer._from_model()))
    run("profile", odd, "--corpus", HELD_OUT, "-o", "a", "--tokenizer", "tokenizer.json")
    run("profile", toy, "--corpus", HELD_OUT, "-o", "b")
    assert Path("a").read_bytes() == Path("b").read_bytes()


def test_another_models_tokenizer_file_is_refused(toy, tokenizer):
    description = tokenizer._from_model()
    ids = description["model"]["vocab"]
    ids.update({token: 2050 - i for token, i in ids.items() if i > 2})
    Path("tokenizer.json").write_text(json.dumps(description))
    options = ("--corpus", HELD_OUT, "-o", "a", "--tokenizer", "tokenizer.json")
    assert "another model" in refusal("profile", toy, *options)
