"""Chats are laid out as llama-server lays them out, by every template that llama.cpp ships."""

import datetime
import json
import urllib.error
from pathlib import Path

import pytest

from ggufkit.errors import InputError
from ggufkit.text import chat
from oracles import llama_cpp
from tests.helpers import FIXTURE
from tests.interop.programs import server
from tests.text.conversations import QUESTION, REQUESTS
from tests.text.logs import EXPORT, LOGS
from tests.text.reading import BARE, documents, lines

# Words that the requests hold in one place each, by the kind under which their loss is reported.
WORDS = {
    "reasoning": ("I need the tables", "The ebb starts"),
    "tool calls": ("Æsa",),
    "tool results": ("12:04", "Berths 4 and 5"),
    "system messages": ("You are a pilot",),
}


def templates(*, speech):
    """Those for speech take no chat, and llama-server does not start with one."""
    paths = sorted((llama_cpp.source() / "models" / "templates").glob("*.jinja"))
    return [path for path in paths if path.stem.endswith("-tts") == speech]


def laid_out_by_llama_cpp(template, zone):
    options = ("--no-warmup", "--no-prefill-assistant", "--chat-template-file", template)
    prompts = {}
    with server("env", zone, llama_cpp.tool("server"), "-m", FIXTURE, *options) as running:
        for name, request in REQUESTS.items():
            try:
                reply = running.post("apply-template", add_generation_prompt=False, **request)
                prompts[name] = reply["prompt"]
            except urllib.error.HTTPError:  # the template rejects it
                pass
    return prompts


def test_every_chat_template_gives_what_llama_server_gives(monkeypatch, caplog):
    now = datetime.datetime.now(datetime.UTC)
    monkeypatch.setattr(chat, "DAY", now.date())
    noon = f"TZ=NOON{now.hour - 12:+d}"  # so that the server's date cannot change meanwhile
    others = [record for log in (*LOGS.values(), [EXPORT]) for record in log]
    log, compared = lines(*REQUESTS.values(), *others), 0
    assert len(templates(speech=False)) == 78
    for template in templates(speech=False):
        caplog.clear()
        texts = documents(log, template.read_text())
        assert len(texts) == len(REQUESTS) + len(LOGS) + 1, (template.name, caplog.text)
        ours, theirs = (
            dict(zip(REQUESTS, texts, strict=False)),
            laid_out_by_llama_cpp(template, noon),
        )
        assert {name: ours[name] for name in theirs} == theirs, template.name
        compared += len(theirs)
    assert compared == 78 * len(REQUESTS) - 11


def test_a_loss_is_reported_just_where_the_words_are_missing(caplog):
    log = lines(REQUESTS["agent"])
    for template in templates(speech=False):
        caplog.clear()
        (text,) = documents(log, template.read_text())
        for kind, phrases in WORDS.items():
            spelt = [(phrase, json.dumps(phrase)[1:-1]) for phrase in phrases]
            missing = any(plain not in text and escaped not in text for plain, escaped in spelt)
            assert (f"{kind}: " in caplog.text) == missing, (template.name, kind)


def test_a_template_for_speech_is_refused():
    log = lines({"messages": [QUESTION]})
    assert len(templates(speech=True)) == 4
    for template in templates(speech=True):
        with pytest.raises(InputError, match="rejects every conversation"):
            documents(log, template.read_text())


@pytest.mark.parametrize("form", [(), ("--log-jsonl",)])
def test_what_llama_server_logs_is_read(form, caplog):
    options = ("--verbose", "--log-prompts-dir", "prompts", *form)
    with server(llama_cpp.tool("server"), "-m", FIXTURE, *options) as running:
        replies = [
            running.post(path, messages=[QUESTION], max_tokens=4)
            for path in ("v1/messages", "v1/chat/completions")
        ]
    answer = replies[1]["choices"][0]["message"]["content"]
    asked = f"user: {QUESTION['content']};assistant: {answer};"
    assert documents("server.log", BARE) == [asked, f"user: ;assistant: {answer};"]
    assert "--log-prompts-dir" in caplog.text
    assert documents("prompts") == [path.read_text() for path in sorted(Path("prompts").iterdir())]
    pairs = ({"request": {"messages": [QUESTION]}, "response": reply} for reply in replies)
    assert documents(lines(*pairs), BARE) == [asked] * 2
