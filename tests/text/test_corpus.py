import errno
import gzip
import json
import os
import sys
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest

from ggufkit.compression import zstd
from ggufkit.container.model import open_model
from ggufkit.text.corpus import BREAK, Corpus, read_tokens
from ggufkit.text.tokenizer import Tokenizer
from tests.helpers import CALIBRATION, FIXTURE, native, put, refusal, run

TOKENIZER = Tokenizer(open_model(FIXTURE))
PROSE = "Où est le café?\nIt is over there.\n\nThank you, señor.\n"
DOCUMENTS = ["First café.\nSecond line.", "Another document."]
LINES = "".join(json.dumps({"id": 1, "text": text}) + "\n" for text in DOCUMENTS)


def tokens_of(*paths, field=None):
    return np.concatenate(
        list(read_tokens(Corpus(tuple(map(Path, paths)), field), TOKENIZER))
    ).tolist()


def expected(*documents):
    return [token for text in documents for token in (BREAK, *TOKENIZER.encode(text))]


def saved(name, data):
    Path(name).write_bytes(data.encode() if isinstance(data, str) else data)
    return name


TEXT_FORMS = {
    "plain": PROSE.encode(),
    "bom": PROSE.encode("utf-8-sig"),
    "crlf": PROSE.replace("\n", "\r\n").encode(),
    "utf-16": PROSE.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 without a bom": PROSE.encode("utf-16-le"),
    "utf-16 big-endian": PROSE.encode("utf-16-be"),
    "utf-32": PROSE.encode("utf-32"),
    "latin-1": PROSE.encode("latin-1"),
    "gzip": gzip.compress(PROSE.encode()),
    "zstd in two frames": b"".join(zstd.compress(p.encode()) for p in (PROSE[:9], PROSE[9:])),
}
RECORD_FORMS = {
    "a.jsonl": LINES,
    "no-suffix": LINES,
    "blank lines.jsonl": "\n" + LINES.replace("}\n", "}\r\n\r\n"),
    "bom.jsonl": LINES.encode("utf-8-sig"),
    "utf16.jsonl": LINES.encode("utf-16"),
    "a.jsonl.zst": zstd.compress(LINES.encode()),
    "array.json": json.dumps([{"text": text} for text in DOCUMENTS], indent=2),
    "array.jsonl": json.dumps([{"content": text} for text in DOCUMENTS]),
    "as Python saves it.json": json.dumps(
        [{"text": text, "score": float("nan"), "id": 1 << 80} for text in DOCUMENTS]
    ),
    "last comma.json": "[\n" + LINES.replace("}\n", "},\n") + "]\n",
    "lines after an array.json": "[" + LINES.replace("}\n", "}]\n", 1),
    "raw line ends.json": json.dumps(DOCUMENTS).replace("\\n", "\n"),
    "utf16.json.gz": gzip.compress(json.dumps(DOCUMENTS, ensure_ascii=False).encode("utf-16")),
    "indented.json": "".join(json.dumps({"text": text}, indent=1) for text in DOCUMENTS),
    "strings.json": json.dumps(DOCUMENTS),
    "empty records.jsonl": '{"text": ""}\n{"text": null}\n' + LINES,
}


@pytest.mark.parametrize("form", TEXT_FORMS)
def test_text_reads_alike_however_it_was_saved(form):
    assert tokens_of(saved("mes écrits.txt", TEXT_FORMS[form])) == expected(PROSE)


@pytest.mark.parametrize("name", RECORD_FORMS)
def test_records_read_alike_however_they_were_saved(name):
    assert tokens_of(saved(name, RECORD_FORMS[name])) == expected(*DOCUMENTS)


def test_parquet_is_read_by_field():
    pyarrow.parquet.write_table(pyarrow.table({"n": [1, 2], "body": DOCUMENTS}), "a.parquet")
    assert tokens_of("a.parquet", field="body") == expected(*DOCUMENTS)


def test_parquet_without_its_extra_says_what_to_install(toy, monkeypatch):
    pyarrow.parquet.write_table(pyarrow.table({"text": DOCUMENTS}), "a.parquet")
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    assert "pip install pyarrow" in refusal("profile", toy, "--corpus", "a.parquet", "-o", "p")


def test_an_array_reads_as_its_lines_do_with_halves_of_surrogate_pairs_and_long_escapes():
    texts = ["a\udc00 b\ud83d", "\\ud83d 😀", "今😀" * 3000, "x" * 7990 + "😀\ud83d"]
    lines = "".join(json.dumps({"text": text}) + "\n" for text in texts)
    assert tokens_of(saved("a.json", json.dumps(texts))) == tokens_of(saved("a.jsonl", lines))


def test_a_long_text_is_cut_only_where_tokens_end():
    assert tokens_of(CALIBRATION) == expected(CALIBRATION.read_text())


@pytest.mark.parametrize(
    "record",
    [
        {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes"}]},
        {"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Yes"}]},
        {"messages": [{"role": "user", "content": [{"type": "text", "text": "Hi"}]},
                      {"role": "assistant", "content": "Yes"}]},
    ],
)  # fmt: skip
def test_chats_are_laid_out_by_the_models_template(record):
    laid_out = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\nYes<|im_end|>\n"
    assert tokens_of(saved("chat.jsonl", json.dumps(record))) == expected(laid_out)


def test_token_ids_come_from_npy_with_a_document_in_each_row():
    np.save("one.npy", np.array([5, 6, 7], np.uint16))
    np.save("two.npy", np.array([[1, 2], [3, 4]], ">i8"))
    assert tokens_of("one.npy", "two.npy") == [BREAK, 5, 6, 7, BREAK, 1, 2, BREAK, 3, 4]


def test_a_folder_is_read_in_name_order_without_binary_or_hidden_files(caplog):
    Path("texts/.git").mkdir(parents=True)
    files = {
        "b.txt": "two",
        "a.txt": "one",
        "c.json": '{"a": 1}',
        ".git/x": "no",
        "p.png": b"\0\1\2",
    }
    for name, data in files.items():
        saved(f"texts/{name}", data)
    assert tokens_of("texts") == expected("one", "two", '{"a": 1}')
    assert native("skipped texts/p.png") in caplog.text
    assert native("skipped hidden files and folders: texts/.git") in caplog.text


def test_linked_subfolders_are_read_once_and_loops_and_dead_links_are_named(caplog):
    for name, text in {"top/texts/a.txt": "one", "far/b.txt": "two", "top/c.txt": "no"}.items():
        put(name, text)
    links = {"linked": "../../far", "twice": "../../far", "self": ".", "up": "..", "dead": "gone"}
    for name, target in links.items():
        Path("top/texts", name).symlink_to(target)
    Path("far/back").symlink_to("../top/texts")
    os.mkfifo("top/texts/pipe")
    assert tokens_of("top/texts") == expected("one", "two")
    assert caplog.messages == [
        "skipped links that lead nowhere: top/texts/dead",
        "skipped pipes, sockets and devices: top/texts/pipe",
        "skipped further ways into a folder: top/texts/self, top/texts/twice, top/texts/up "
        "and 1 more",
    ]


def test_a_subfolder_that_cannot_be_listed_stops_the_command(toy, monkeypatch):
    put("texts/locked/a.txt", "one")
    listdir = os.listdir

    def guarded(path):
        if Path(path).name == "locked":  # root could list it whatever its mode
            raise PermissionError(errno.EACCES, "Permission denied", str(path))
        return listdir(path)

    monkeypatch.setattr(os, "listdir", guarded)
    assert native("texts/locked") in refusal("profile", toy, "--corpus", "texts", "-o", "p")


@pytest.mark.parametrize("pack", [bytes, gzip.compress, zstd.compress])
def test_a_late_legacy_text_reads_right_from_a_pipe_and_from_packed_files(toy, pack):
    text = "plain " * 60_000 + "Le café est déjà prêt, à côté de la fenêtre. " * 9
    run("profile", toy, "--corpus", "-", "-o", "a", stdin=pack(text.encode("cp1252")))
    run("profile", toy, "--corpus", saved("a.txt", pack(text.encode())), "-o", "b")
    assert Path("a").read_bytes() == Path("b").read_bytes()


@pytest.mark.parametrize(
    "words",
    [
        ("profile", "-o", "p", "--corpus"),
        ("profile", "-o", "p", "--calibrate"),
        ("verify", str(FIXTURE), "--text"),
    ],
    ids=lambda words: words[0] + words[-1],
)
def test_every_command_refuses_a_stray_byte_by_its_offset(model, words):
    saved("a.txt", b"An \xff" + PROSE.encode() * 99)
    message = refusal(words[0], model, *words[1:], "a.txt")
    assert "a.txt: the byte at offset 3 " in message and "--encoding" in message


def test_a_named_encoding_serves_the_files_that_need_it_and_an_unknown_one_is_refused(toy):
    put("mixed/a.txt", PROSE), put("clean/a.txt", PROSE), put("clean/b.txt", "I said да")
    saved("mixed/b.txt", "I said да".encode("cp1251"))
    assert native("mixed/b.txt") in refusal("profile", toy, "--corpus", "mixed", "-o", "a")
    run("profile", toy, "--corpus", "mixed", "-o", "a", "--encoding", "Windows-1251")
    run("profile", toy, "--corpus", "clean", "-o", "b")
    assert Path("a").read_bytes() == Path("b").read_bytes()
    for name in ("klingon", "base64", ""):
        words = ("profile", toy, "--corpus", "clean", "-o", "c", "--encoding", name)
        assert "is no text encoding" in refusal(*words)


def test_replacement_characters_that_a_file_already_holds_are_counted(caplog):
    assert tokens_of(saved("a.txt", "caf\ufffd")) == expected("caf\ufffd")
    assert "a.txt holds U+FFFD, 1 in all" in caplog.text


@pytest.mark.parametrize(
    "text",
    [
        "plain " * 12_000 + PROSE,
        "今天天气很好。" * 4000,
        "it was a plain start, with a stray control\x12\n" * 2000 + PROSE,
        "BMW makes cars.",
        "a log \x1b[31min\x1b[0m colour\n" * 9,
        "# coding: latin-1\n" + PROSE,
        "one\0NUL",
    ],
    ids=[
        "after a plain start",
        "cut inside a character",
        "controls",
        "like a bitmap",
        "escapes",
        "misdeclared",
        "a NUL",
    ],
)
def test_utf_8_is_read_as_that_whatever_its_start_suggests(text, caplog):
    assert TOKENIZER.decode(tokens_of(saved("a.txt", text))[1:]) == text and not caplog.text


def test_a_letter_that_is_a_control_in_the_other_byte_order_is_text():
    assert tokens_of(saved("a.txt", f"Ābele. {PROSE}".encode("utf-16-be"))) == expected(
        f"Ābele. {PROSE}"
    )


def test_an_array_of_16_bit_numbers_is_no_text(toy):
    saved("ids.bin", (np.arange(3000) % 90 + 1).astype("<u2").tobytes())
    assert "binary file" in refusal("profile", toy, "--corpus", "ids.bin", "-o", "p")


def test_standard_input_gives_the_profile_of_the_file(toy):
    run("profile", toy, "--corpus", "-", "-o", "a", stdin=gzip.compress(LINES.encode()))
    run("profile", toy, "--corpus", saved("a.jsonl", LINES), "-o", "b")
    assert Path("a").read_bytes() == Path("b").read_bytes()


def npy(array):
    np.save("ids.npy", array)
    return Path("ids.npy").read_bytes()


@pytest.mark.parametrize(
    ("name", "data", "words"),
    [
        ("empty.txt", lambda: "", "holds no text"),
        ("blank.txt", lambda: " \n\n", "holds no text"),
        ("a.pdf", lambda: "%PDF-1.7 ...", "binary file"),
        ("a.jsonl", lambda: LINES + '{"text": "cut', "line 3: not valid JSON"),
        ("a.jsonl", lambda: '{"body": "x"}', "it has body. Name the text's field with --field"),
        (
            "a.jsonl",
            lambda: '{"messages": [{"content": "x"}]}',
            "line 1: the model's chat template",
        ),
        ("a.json", lambda: '["a", "b"', "record 3: not valid JSON"),
        ("a.json", lambda: "[" * 100_000, "record 1: not valid JSON"),
        ("a.json.gz", lambda: gzip.compress(json.dumps(["a"] * 50_000).encode())[:-9], "cut off"),
        ("a.gz", lambda: gzip.compress(PROSE.encode())[:-9], "cut off"),
        ("a.zst", lambda: zstd.compress(PROSE.encode())[:-9], "cut off"),
        ("a.npy", lambda: npy(np.array([1, 99999])), "token id 99999"),
        ("a.npy", lambda: npy(np.array([1.5])), "integers"),
        ("a.npy", lambda: npy(np.arange(99))[:-8], "cut off"),
    ],
)
def test_an_unusable_corpus_is_refused_with_its_cause(toy, name, data, words):
    assert words in refusal("repack", toy, "--cluster-ngrams", "--corpus", saved(name, data()))
