import io
import json
from pathlib import Path

import pytest
import tokenizers

from ggufkit.container.metadata import Kind, Value, text
from ggufkit.container.model import open_model
from ggufkit.text.tokenizer import Tokenizer, to_tokenizer_json
from ggufkit.text.vocabulary import PRE_TOKENIZERS
from tests.helpers import FIXTURE, HELD_OUT, parts_of, refusal, run, write_gguf


@pytest.fixture(scope="module")
def tokenizer():
    return Tokenizer(open_model(FIXTURE))


def test_decoding_undoes_encoding(tokenizer):
    words = "Naïve 日本語 \t\n\n  x = 1234; don't 🦙"
    assert tokenizer.decode(tokenizer.encode(words)) == words


def test_special_tokens_are_matched_whole(tokenizer):
    assert tokenizer.encode("<|im_start|>a<|endoftext|>").tolist()[::2] == [1, 0]


def test_a_token_in_plain_text_is_not_taken_for_the_one_that_spells_its_bytes(toy, tokenizer):
    metadata, _ = parts_of(toy)
    words = [" the", " and", " of", " to", " in", " was", " he", " it", " that", " his"]
    tokens = Value.array(Kind.STRING, tokenizer.vocabulary + words)
    odd = write_gguf("odd.gguf", metadata | {"tokenizer.ggml.tokens": tokens}, {})
    sentence = "".join(words)
    assert Tokenizer(open_model(odd)).encode(sentence).tolist() == list(tokenizer.encode(sentence))


def with_unknown_tokenizer(toy):
    metadata, tensors = parts_of(toy)
    return write_gguf("odd.gguf", metadata | {"tokenizer.ggml.pre": text("viking")}, tensors)


def test_an_unknown_tokenizer_is_refused_by_name_and_a_file_is_the_way_out(toy, tokenizer):
    odd = with_unknown_tokenizer(toy)
    message = refusal("profile", odd, "--corpus", HELD_OUT, "-o", "a")
    assert "'viking'" in message and "--tokenizer" in message
    Path("tokenizer.json").write_text(json.dumps(to_tokenizer_json(tokenizer)))
    run("profile", odd, "--corpus", HELD_OUT, "-o", "a", "--tokenizer", "tokenizer.json")
    run("profile", toy, "--corpus", HELD_OUT, "-o", "b")
    assert Path("a").read_bytes() == Path("b").read_bytes()


def test_another_models_tokenizer_file_is_refused(toy, tokenizer):
    description = to_tokenizer_json(tokenizer)
    ids = description["model"]["vocab"]
    ids.update({token: 2050 - i for token, i in ids.items() if i > 2})
    Path("tokenizer.json").write_text(json.dumps(description))
    options = ("--corpus", HELD_OUT, "-o", "a", "--tokenizer", "tokenizer.json")
    assert "another model" in refusal("profile", toy, *options)


def test_a_cut_falls_after_a_word_even_in_chinese(tokenizer):
    assert list(tokenizer.read_pieces(io.StringIO("one two three"), 11)) == ["one two", " three"]
    assert list(tokenizer.read_pieces(io.StringIO("你好。\n世界"), 6)) == ["你好", "。\n世界"]


@pytest.mark.parametrize(
    ("family", "words"),
    [
        ("gpt-4o", ["Camel", "Case's", " ", "123", "4", " a中文", "!\n/"]),
        ("kimi-k2", ["CamelCase's", " ", "123", "4", " a", "中文", "!\n", "/"]),
        ("glm4", ["CamelCase", "'s", " ", "123", "4", " a中文", "!\n", "/"]),
    ],
)
def test_each_family_cuts_words_in_its_own_way(family, words):
    ids = {word: i for i, word in enumerate(["?", *words])}
    (pattern,) = PRE_TOKENIZERS[family].patterns
    split = {"pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
    description = {
        "version": "1.0",
        "pre_tokenizer": {"type": "Split", **split},
        "model": {"type": "WordLevel", "vocab": ids, "unk_token": "?"},
    }
    engine = tokenizers.Tokenizer.from_str(json.dumps(description)).compile()
    assert engine.tokenize("".join(words)) == words
