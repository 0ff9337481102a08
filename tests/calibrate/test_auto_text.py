"""`--calibrate auto`: the text that ships with ggufkit, alone and beside the user's own."""

import functools
import json
import logging
from pathlib import Path

import numpy as np
import pytest

from ggufkit.calibrate import sample as sampling
from ggufkit.calibrate.profile import make_profile
from ggufkit.calibrate.sample import AUTO_SHARES, ChunkSample, sample_of
from ggufkit.errors import InputError, UsageError
from ggufkit.job import Job
from ggufkit.text.corpus import AUTO_TEXT, Corpus, calibration_paths, read_auto_text, read_tokens
from ggufkit.text.tokenizer import Tokenizer
from tests.helpers import put
from tests.text.reading import lines
from tests.text.test_control_tokens import CHAT, TEMPLATE, TURN, model_with

MINE = 7 + ord("\x01")  # the token of a character that the shipped text lacks
STRICT = (
    "{% if tools %}{{ raise_exception('no tools') }}{% endif %}{% for m in messages %}"
    "{% if m.role not in ('user', 'assistant') %}{{ raise_exception('no such role') }}{% endif %}"
    "<|turn|>{{ m.content }}{% endfor %}"
)


def windows(*given, limit=None, model=None, **options):
    corpus = Corpus(calibration_paths(given), **options)
    return sample_of(model or model_with(), corpus, limit, Job()).windows


@pytest.fixture
def cached(monkeypatch):
    """Read each kind of text once for all the tests, which then must use the default model."""
    monkeypatch.setattr(sampling, "read_auto_text", lambda kind, *_: tokens_of(kind))


@functools.cache
def tokens_of(kind):
    return read_auto_text(kind, Tokenizer(model_with()))


def test_only_the_string_auto_names_the_shipped_text():
    assert calibration_paths("auto") == (AUTO_TEXT,)
    assert calibration_paths(["./auto", Path("auto"), "auto"]) == (*[Path("auto")] * 2, AUTO_TEXT)


def test_every_shipped_record_is_of_a_kind_that_is_sampled_and_none_is_repeated():
    records = AUTO_TEXT.read_bytes().splitlines()
    assert {json.loads(record)["kind"] for record in records} == set(AUTO_SHARES)
    assert len(set(records)) == len(records) and sum(AUTO_SHARES.values()) == 100


@pytest.mark.parametrize("limit", [64, 700, 4096, 65536])
def test_each_kind_gets_its_share_however_many_tokens_it_has(limit, monkeypatch):
    marks = {kind: 20 + number for number, kind in enumerate(AUTO_SHARES)}

    def marked(kind, *_):
        return np.full(1000 * marks[kind] * (5 if kind == "Chinese" else 1), marks[kind], np.int32)

    monkeypatch.setattr(sampling, "read_auto_text", marked)
    taken = windows("auto", limit=limit)
    assert taken.size == (limit // 512 * 512 or limit)
    for kind, share in AUTO_SHARES.items():  # BOS takes the place of one token in each window.
        assert abs((taken == marks[kind]).sum() - taken.size * share / 100) < 2 + len(taken)


def test_more_tokens_than_the_text_has_give_all_of_it_and_say_so(cached, caplog):
    caplog.set_level(logging.INFO)
    size = sum(len(tokens_of(kind)) for kind in AUTO_SHARES)
    assert windows("auto", limit=10**6).size == size // 512 * 512
    assert "all of them are used" in caplog.text


@pytest.mark.parametrize(
    ("size", "limit", "expected"),
    [(400, 8192, 400), (2048, 8192, 2048), (10**6, 8192, 4096), (10**4, 64, 32), (99, 10**6, 99)],
)
def test_the_users_text_gets_half_of_the_sample_or_all_that_it_has(size, limit, expected, cached):
    np.save("mine.npy", np.full(size, MINE))
    taken = windows("auto", "mine.npy", limit=limit)
    assert expected * 0.96 <= (taken == MINE).sum() <= expected
    assert taken.size == limit or limit == 10**6
    assert (taken == windows("mine.npy", "auto", "auto", limit=limit)).all()


def test_field_and_encoding_apply_to_the_users_files_alone():
    Path("mine.jsonl").write_text(json.dumps({"log": "\x01" * 600}) + "\n", "utf-16-le")
    taken = windows("auto", "mine.jsonl", limit=2048, field="log", encoding="utf-16-le")
    assert 500 < (taken == MINE).sum() <= 512 and (taken == TURN).any()


def test_an_empty_file_beside_auto_is_refused(cached):
    put("empty.txt", "")
    with pytest.raises(InputError, match=r"^empty\.txt holds no text"):
        windows("auto", "empty.txt")


@pytest.mark.parametrize("template", [None, STRICT], ids=["base model", "no tools or system"])
def test_auto_gives_no_warning_whatever_the_template_takes(template, caplog):
    model = model_with(template or "")
    if not template:
        del model.metadata["tokenizer.chat_template"]
    taken = windows("auto", model=model)
    assert taken.shape == (64, 512) and (taken == TURN).any() == bool(template)
    assert not caplog.text


@pytest.mark.parametrize("template", ["{% if %}", "{{ raise_exception('speech only') }}"])
def test_a_template_that_takes_no_chat_is_warned_of_and_the_rest_is_used(template, caplog):
    put("mine.txt", "\x01" * 5000)
    for given in ("auto", "mine.txt"):
        caplog.clear()
        assert windows(given, limit=4096, model=model_with(template)).size == 4096
        (warning,) = caplog.messages
        assert "toy.gguf is a chat model" in warning and AUTO_TEXT.name not in warning


@pytest.mark.parametrize(("size", "limit"), [(10**5, 4096), (4096, 16384), (512, 512), (300, 512)])
def test_a_sample_with_no_chat_is_lent_some_within_the_limit(size, limit, cached):
    np.save("mine.npy", np.full(size, MINE))
    taken = windows("mine.npy", limit=limit)
    assert taken.size <= limit and (taken == TURN).any()
    assert (taken == MINE).sum() > 0.74 * min(size, limit)


def test_a_sample_that_has_chats_holds_the_users_text_alone():
    path, plain = Path(lines(*[CHAT] * 40)), ChunkSample(3000)
    tokenizer = Tokenizer(model_with(TEMPLATE))
    for batch in read_tokens(Corpus((path,)), tokenizer):
        plain.add(batch)
    found, expected = windows(path, limit=3000), plain.chunks(tokenizer.prefix)
    for window, chunk in zip(found, expected, strict=True):  # Each is rotated to start with a chat.
        assert window.tobytes() in 2 * chunk.tobytes() and len(window) == len(chunk)


def test_a_profile_of_auto_alone_is_public_and_the_users_text_makes_it_private(small):
    put("mine.txt", "the old bell rings at dawn " * 20)
    assert make_profile(small, "a.profile", calibrate="auto", calibrate_tokens=64).public
    both = make_profile(small, "b.profile", calibrate=["auto", "mine.txt"], calibrate_tokens=64)
    assert not both.public


@pytest.mark.parametrize("option", [{"field": "text"}, {"encoding": "gbk"}])
def test_options_for_the_users_files_are_refused_with_auto_alone(option, small):
    with pytest.raises(UsageError, match="--calibrate FILE"):
        make_profile(small, "a.profile", calibrate="auto", **option)
