import io
from pathlib import Path

import numpy as np
import pytest

from ggufkit.container.metadata import Kind, Value, text
from ggufkit.container.model import PlannedModel
from ggufkit.text import corpus
from ggufkit.text.tokenizer import Tokenizer

SPECIALS = {"<unk>": 2, "<s>": 3, "</s>": 1, "<|end|>": 3, "<a b>": 4}  # and their types
BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
PIECES = ["bc", "ab", "▁a", "▁▁", "▁abc", "▁", "a", "b", "c"]  # best first


def tokenizer_of(pieces=PIECES, ranked=True, name="toy", **flags):
    tokens = [*SPECIALS, *BYTES, *pieces]
    types = [*SPECIALS.values(), *[6] * 256, *[1] * len(pieces)]
    keys = {
        "model": text("llama"),
        "tokens": Value.array(Kind.STRING, tokens),
        "token_type": Value.array(Kind.I32, types),
        "scores": Value.array(Kind.F32, (-i * ranked for i in range(len(tokens)))),
        **{key: Value.of(Kind.BOOL, flag) for key, flag in flags.items()},
    }
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    return Tokenizer(PlannedModel(Path("toy.gguf"), metadata | {"general.name": text(name)}, {}))


def spelt(words, **options):
    tokenizer = tokenizer_of(**options)
    return "|".join(tokenizer.vocabulary[token] for token in tokenizer.encode(words))


def test_the_pair_with_the_best_score_merges_first():
    assert spelt("abc cab") == "▁abc|▁|c|ab"
    assert spelt("cabc") == "▁|c|a|bc"


def test_with_equal_scores_the_leftmost_pair_merges_first():
    assert spelt("cabc abc", ranked=False) == "▁|c|ab|c|▁abc"


def test_a_token_may_span_two_words():
    assert spelt("c c", pieces=["c▁", *PIECES]) == "▁|c▁|c"


def test_a_character_that_is_no_token_becomes_its_bytes_and_decodes_again():
    assert spelt("aé\n") == "▁a|<0xC3>|<0xA9>|<0x0A>"
    tokenizer = tokenizer_of()
    ids = tokenizer.encode("a  é<|end|>")
    assert tokenizer.decode(ids) == " a  é<|end|>"
    assert tokenizer.decode(ids[:3]).endswith("\ufffd")


def test_a_space_goes_before_the_text_and_after_each_special_token_unless_the_file_says_not():
    assert spelt("a<a b>a</s> c<s>") == "▁a|<a b>|▁a|</s>|▁▁|c|<s>"
    assert spelt("a<a b>a", add_space_prefix=False) == "a|<a b>|a"
    assert spelt("") == ""


def test_phi_3s_markers_swallow_the_white_space_after_them():
    words = "<|end|> \n a<s>\nc<|end|>\xa0"
    assert spelt(words, name="Phi 3") != spelt(words, name="Phi-3-mini")
    assert spelt(words, name="Phi-3-mini") == "<|end|>|▁a|<s>|▁|<0x0A>|c|<|end|>|▁|<0xC2>|<0xA0>"


def test_a_prompt_opens_with_bos_unless_the_file_says_not():
    assert (tokenizer_of().prefix, tokenizer_of().special("eos")) == ([1], "</s>")
    assert tokenizer_of(add_bos_token=False).prefix == []


@pytest.mark.parametrize(
    "options",
    [{}, {"name": "phi3"}, {"ranked": False}, {"add_space_prefix": False},
     {"pieces": ["c▁", *PIECES]}],
    ids=str,
)  # fmt: skip
@pytest.mark.parametrize("plain", [False, True])
def test_a_text_read_in_pieces_gives_the_ids_of_the_whole(options, plain):
    parts = [*"aabbcc  \né", *SPECIALS]
    words = "".join(["a" if plain else "<|end|>", *np.random.default_rng(0).choice(parts, 5000)])
    Path("a.txt").write_text(words)
    tokenizer = tokenizer_of(**options)
    whole = tokenizer.encode_all([words], plain)[0].tolist()
    pieces = list(tokenizer.read_pieces(io.StringIO(words), 61))
    assert np.concatenate(tokenizer.encode_all(pieces, plain)).tolist() == whole
    read = np.concatenate([*corpus.read_tokens(corpus.Corpus((Path("a.txt"),)), tokenizer)])
    assert read.tolist() == [corpus.BREAK, 1, *whole]
