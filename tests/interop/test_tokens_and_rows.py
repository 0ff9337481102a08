import ctypes
import io
import itertools
import re
import subprocess
import sysconfig
from pathlib import Path

import numpy as np
import pytest

from ggufkit.container.metadata import Kind, Value, text
from ggufkit.container.model import open_model
from ggufkit.container.tensors import TABLE
from ggufkit.container.types import TYPES
from ggufkit.table.geometry import read_geometry
from ggufkit.table.hashing import Hasher, rows_of
from ggufkit.text.tokenizer import PIECE, Tokenizer
from ggufkit.text.vocabulary import PRE_TOKENIZERS
from oracles import llama_cpp, models
from tests.helpers import CALIBRATION, FIXTURE, HELD_OUT, parts_of, write_gguf

# All of llama.cpp's vocabularies but BERT's WordPiece.
WITH_CASES = ["command-r", "deepseek-coder", "deepseek-llm", "falcon", "gemma-4", "gpt-2",
              "llama-bpe", "llama-spm", "mpt", "phi-3", "qwen2", "qwen35", "refact",
              "starcoder"]  # fmt: skip
VOCABULARIES = [*WITH_CASES, "aquila", "baichuan", "gpt-neox", "nomic-bert-moe"]
# What the patterns and the handling of special tokens tell apart.
AWKWARD = [
    *"aAbZ019 \n\t\r/'.,!?$+<=>^~|`_-#\\\"()", "  ", "    ", " " * 19, "\n\n", "\r\n", "'s", "'LL",
    "'re", "the", " The", "HTTPServer", "camelCase", "12345", "====", "....", "é", "É", "e\u0301",
    "ß", "Привет", "中文", "\U00020000", "。", "\uff0c", "かな", "한국어", "हिन्दी", "ไทย",
    "مرحبا", "\u0663", "²", "€", "🦙", "\u200d", "\xa0", "\u3000", "\u2581", "<s>", "</s>", "<unk>",
    "<|end|>", "<|user|>", "<|endoftext|>", "<|im_end|>", "<mask>", "<0x0A>",
]  # fmt: skip


def cases_of(name):
    path = llama_cpp.vocabulary(name)
    between = "\n__ggml_vocab_test__\n"
    texts = Path(f"{path}.inp").read_bytes().decode().removesuffix(between).split(between)
    return list(zip(texts, Path(f"{path}.out").read_text().splitlines(), strict=True))


@pytest.fixture(scope="module")
def varied():
    """llama.cpp's cases, a jumble of awkward parts, prose and code."""
    jumble = "".join(np.random.default_rng(0).choice(AWKWARD, 12_000))
    prose, code = HELD_OUT.read_text()[:10_000], Path(re.__file__).read_text()
    return "\n".join([*(case for case, _ in cases_of("qwen35")), jumble, prose, code])


@pytest.fixture(scope="module")
def megabyte(varied):
    """With more novels, and Python's own source."""
    code = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))[:40]
    whole = "\n".join([varied, *(path.read_text() for path in (CALIBRATION, HELD_OUT, *code))])
    assert len(whole) > 1 << 20
    return whole[: 1 << 20]


def assert_same_ids(path, words, tokenizer=None, piece=500):
    """Whole, and read in pieces as a corpus is. `piece` characters must always hold a seam."""
    tokenizer, theirs = tokenizer or Tokenizer(open_model(path)), llama_cpp.tokenize(path, words)
    np.testing.assert_array_equal(tokenizer.encode(words), theirs)
    pieces = list(tokenizer.read_pieces(io.StringIO(words, newline=""), piece))
    np.testing.assert_array_equal(np.concatenate(tokenizer.encode_all(pieces)), theirs)


def test_no_vocabulary_of_llama_cpps_is_left_out():
    folder = llama_cpp.vocabulary("qwen2").parent
    for ending, names in ((".gguf", VOCABULARIES), (".gguf.inp", WITH_CASES)):
        expected = {f"ggml-vocab-{name}{ending}" for name in (*names, "bert-bge")}
        assert {path.name for path in folder.glob(f"*{ending}")} == expected


@pytest.mark.parametrize("name", VOCABULARIES)
def test_token_ids_equal_llama_cpps_on_its_own_cases_and_on_varied_text(name, varied):
    path = llama_cpp.vocabulary(name)
    tokenizer = Tokenizer(open_model(path))
    for case, ids in cases_of(name) if name in WITH_CASES else ():
        assert tokenizer.encode(case).tolist() == list(map(int, ids.split())), case
    if name == "nomic-bert-moe":  # a known limit of the Unigram tokenizer
        varied = varied.replace("\u200d", "")
    assert_same_ids(path, varied, tokenizer)


@pytest.mark.parametrize("name", ["qwen35", "llama-spm", "smollm2", "granite", "fixture"])
def test_token_ids_equal_llama_cpps_on_a_megabyte(name, megabyte):
    finder = models.gguf if name in models.HUB_NAMES else llama_cpp.vocabulary
    assert_same_ids(FIXTURE if name == "fixture" else finder(name), megabyte, piece=PIECE)


@pytest.mark.parametrize("like", ["gemma3", "a model with no tokenizer.model"])
def test_other_forms_of_sentencepiece_give_llama_cpps_ids(like, varied):
    metadata, _ = parts_of(llama_cpp.vocabulary("llama-spm"))
    tokens = metadata["tokenizer.ggml.tokens"].decode()
    keys = {"scores": Value.array(Kind.F32, [-1000] * len(tokens))}
    if like == "gemma3":  # its runs of white space are user-defined, and a token spans two words
        runs = [*(" " * n for n in range(2, 9)), *("\n" * n for n in range(1, 5))]
        tokens[1000 : 1001 + len(runs)] = [*runs, ",\u2581"]
        types = metadata["tokenizer.ggml.token_type"].decode()
        types[1000 : 1000 + len(runs)] = [4] * len(runs)
        keys = {
            "tokens": Value.array(Kind.STRING, tokens),
            "token_type": Value.array(Kind.I32, types),
            "add_space_prefix": Value.of(Kind.BOOL, False),
        }
    metadata |= {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    assert_same_ids(write_gguf("vocabulary.gguf", metadata, {}), varied)


@pytest.fixture(scope="module")
def telltale(varied):
    """A vocabulary that merges any two bytes of the text, so that a cut in another place shows.
    It also has whole words that no merge leads to."""
    shown = [*range(33, 127), *range(161, 173), *range(174, 256)]
    hidden = [byte for byte in range(256) if byte not in shown]
    letters = {b: chr(b) for b in shown} | {b: chr(256 + i) for i, b in enumerate(hidden)}
    pairs = sorted(set(itertools.pairwise(letters[byte] for byte in varied.encode())))
    np.random.default_rng(0).shuffle(pairs)
    tokens = [*letters.values(), *map("".join, pairs), "\u0120the", "\u0120and"]
    return parts_of(llama_cpp.vocabulary("gpt-2"))[0] | {
        "tokenizer.ggml.tokens": Value.array(Kind.STRING, tokens),
        "tokenizer.ggml.token_type": Value.array(Kind.I32, [1] * len(tokens)),
        "tokenizer.ggml.merges": Value.array(Kind.STRING, map(" ".join, pairs)),
    }


@pytest.mark.parametrize("family", sorted(PRE_TOKENIZERS))
def test_each_pre_tokenizer_cuts_where_llama_cpps_does(family, telltale, varied):
    path = write_gguf("vocabulary.gguf", telltale | {"tokenizer.ggml.pre": text(family)}, {})
    assert_same_ids(path, varied)


@pytest.mark.parametrize("name", ["fixture", "qwen", "deepseek"])
@pytest.mark.parametrize("start", [0, 1], ids=["from EOS", "from a word"])
def test_row_ids_equal_llama_cpps(synthetic, tokens, name, start):
    geometry, ids = read_geometry(open_model(synthetic[name])), tokens[start:64]
    ours = rows_of(geometry, Hasher(geometry)(ids))
    assert ours.ravel().tolist() == llama_cpp.row_ids(synthetic[name], ids).tolist()


def test_the_type_table_is_ggmls():
    ggml = ctypes.CDLL(str(llama_cpp.BIN / "libggml-base.so"))
    ggml.ggml_type_name.restype = ctypes.c_char_p
    count = re.search(
        r"GGML_TYPE_COUNT\s*= (\d+)", (llama_cpp.SOURCE / "ggml/include/ggml.h").read_text()
    )
    theirs = [
        (i, ggml.ggml_type_name(i).decode().upper(), ggml.ggml_blck_size(i), ggml.ggml_type_size(i))
        for i in range(int(count[1]))
        if ggml.ggml_blck_size(i)
    ]
    assert [(t.id, t.name, t.block, t.size) for t in TYPES.values()] == theirs


def perplexity(model):
    command = [
        llama_cpp.tool("perplexity"),
        "-m",
        model,
        "-f",
        HELD_OUT,
        "-c",
        "256",
        "--chunks",
        "16",
    ]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    return float(re.search(r"PPL = ([\d.]+)", done.stdout + done.stderr)[1])


def test_the_fixture_was_trained_and_needs_its_table():
    metadata, tensors = parts_of(FIXTURE)
    kind, shape, data = tensors[TABLE]
    zeroed = write_gguf("zeroed.gguf", metadata, tensors | {TABLE: (kind, shape, bytes(len(data)))})
    trained = perplexity(FIXTURE)
    assert trained < 45 and perplexity(zeroed) > 1.5 * trained
