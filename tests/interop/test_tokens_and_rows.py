import ctypes
import re
import subprocess
import sysconfig
from pathlib import Path

import pytest

from ggufkit.container.model import open_model
from ggufkit.container.roles import TABLE
from ggufkit.container.types import TYPES
from ggufkit.container.values import text
from ggufkit.ngram.geometry import read_geometry
from ggufkit.ngram.hashing import Hasher, rows_of
from ggufkit.text.splitting import SPLITTINGS
from ggufkit.text.tokenizer import Tokenizer
from oracles import llama_cpp, models
from tests.helpers import CALIBRATION, FIXTURE, HELD_OUT, parts_of, write_gguf

VOCABULARIES = ["qwen2", "qwen35", "llama-bpe", "gpt-2", "refact", "starcoder", "deepseek-llm",
                "deepseek-coder"]  # fmt: skip


def cases_of(name):
    path = llama_cpp.vocabulary(name)
    texts = Path(f"{path}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    return list(zip(texts, Path(f"{path}.out").read_text().splitlines(), strict=True))


@pytest.fixture(scope="module")
def megabyte():
    """Novels, Python's own source, and llama.cpp's awkward cases."""
    code = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))[:40]
    parts = [*(case for case, _ in cases_of("qwen35")), "<|endoftext|><|im_start|>"]
    whole = "\n".join(parts + [path.read_text() for path in (CALIBRATION, HELD_OUT, *code)])
    assert len(whole) > 1 << 20
    return whole[: 1 << 20]


@pytest.mark.parametrize("name", VOCABULARIES)
def test_token_ids_equal_llama_cpps_own_cases(name):
    tokenizer = Tokenizer(open_model(llama_cpp.vocabulary(name)))
    for case, ids in cases_of(name):
        assert tokenizer.encode(case).tolist() == list(map(int, ids.split())), case


@pytest.mark.parametrize("name", [*VOCABULARIES, "smollm2", "granite", "fixture"])
def test_token_ids_equal_llama_cpps_on_a_megabyte(name, megabyte):
    finder = models.gguf if name in models.HUB_NAMES else llama_cpp.vocabulary
    path = FIXTURE if name == "fixture" else finder(name)
    assert Tokenizer(open_model(path)).encode(megabyte).tolist() == llama_cpp.tokenize(
        path, megabyte
    )


@pytest.mark.parametrize("family", sorted(set(SPLITTINGS) - {*VOCABULARIES, "smollm"}))
def test_families_with_no_vocabulary_at_hand_split_as_in_llama_cpp(family, megabyte):
    metadata, _ = parts_of(llama_cpp.vocabulary("llama-bpe"))
    path = write_gguf("vocabulary.gguf", metadata | {"tokenizer.ggml.pre": text(family)}, {})
    sample = megabyte[:40_000] + megabyte[-40_000:]
    assert Tokenizer(open_model(path)).encode(sample).tolist() == llama_cpp.tokenize(path, sample)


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
