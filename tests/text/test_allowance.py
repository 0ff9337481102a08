import json
import tracemalloc
from pathlib import Path

import pytest

from ggufkit.errors import InputError
from ggufkit.job import INTERPRETER_MEMORY, Job
from ggufkit.text import allowance, corpus, records
from ggufkit.text.corpus import Corpus, read_tokens
from ggufkit.units import MIB
from tests.helpers import FIXTURE, refusal
from tests.text.conversations import said
from tests.text.reading import BARE, documents, lines, tokenizer_with

SMALL = Job(max_memory=INTERPRETER_MEMORY + 64 * MIB)
ALLOWED = 40 * MIB
CHATS = {
    "one long message": lambda scale: [said("user", "a word " * 1_100_000 * scale)],
    "wide characters": lambda scale: [said("user", "😀" + "a word " * 270_000 * scale)],
    "many messages": lambda scale: [said("user", f"word {i}") for i in range(28_000 * scale)],
}


def peak_to_read(path):
    """Up to the first tokens, by which time the record has been laid out."""
    tokenizer = tokenizer_with(BARE)
    tokenizer.encode("warm")
    tracemalloc.start()
    try:
        next(read_tokens(Corpus((Path(path),)), tokenizer, SMALL))
        return tracemalloc.get_traced_memory()[1], None
    except InputError as error:
        return tracemalloc.get_traced_memory()[1], str(error)
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("form", CHATS)
@pytest.mark.parametrize("scale", [1, 4])
def test_a_record_is_read_or_refused_within_its_share_of_memory(form, scale, monkeypatch):
    monkeypatch.setattr(corpus, "_BATCH", 1000)
    peak, refused = peak_to_read(lines({"messages": CHATS[form](scale)}))
    assert peak < ALLOWED
    assert refused is None if scale == 1 else "too large to read within --max-memory" in refused


@pytest.mark.parametrize(
    "words",
    [
        ("profile", "-o", "p", "--corpus"),
        ("profile", "-o", "p", "--calibrate"),
        ("repack", "--cluster-ngrams", "--corpus"),
        ("verify", str(FIXTURE), "--text"),
    ],
    ids=lambda words: words[0] + words[-1],
)
def test_every_command_weighs_a_record_against_max_memory(model, words):
    log = lines({"messages": CHATS["wide characters"](8)})
    message = refusal(words[0], model, *words[1:], log, "--max-memory", "400MiB")
    assert "line 1: the record is too large to read within --max-memory" in message


def test_a_record_just_past_the_limit_is_refused_and_one_at_it_is_read(monkeypatch):
    monkeypatch.setattr(records, "MIB", 1000)
    monkeypatch.setattr(allowance, "MAX_RECORD", 5000)
    room = 5000 - len(json.dumps({"text": ""}) + "\n")
    assert len(documents(lines(*[{"text": "a" * room}] * 3))) == 3
    with pytest.raises(InputError, match="line 2: over"):
        documents(lines({"text": "a"}, {"text": "a" * (room + 1)}))


def test_broken_json_early_in_a_long_file_is_not_taken_for_a_long_record(monkeypatch):
    monkeypatch.setattr(records, "MIB", 1000)
    monkeypatch.setattr(allowance, "MAX_RECORD", 5000)
    Path("a.jsonl").write_text('{"text": oops}\n' + '{"text": "a"}\n' * 1000)
    with pytest.raises(InputError, match=r"line 1: not valid JSON \(Expecting value\)"):
        documents("a.jsonl")
