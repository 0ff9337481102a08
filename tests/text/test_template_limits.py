import subprocess
import sys

import pytest

from ggufkit.container.metadata import text
from ggufkit.errors import InputError
from ggufkit.job import INTERPRETER_MEMORY, Job
from ggufkit.text import chat
from ggufkit.units import MIB
from tests.helpers import FIXTURE, parts_of, run, write_gguf
from tests.text.conversations import said
from tests.text.reading import BARE, FULL, documents, lines, tokenizer_with

LOOPS = "{% for a in range(99999) %}{% for b in range(99999) %}%s{% endfor %}{% endfor %}"
DOUBLING = (
    "{% set n = namespace(s='a') %}{% for i in range(99) %}{% set n.s = n.s + n.s %}{% endfor %}"
)
RUNAWAYS = {
    "a product": ("{{ 'a' * 1200000000 }}", "memory"),
    "a product that is not printed": ("{% set a = [0] * 1200000000 %}", "memory"),
    "doubling": (DOUBLING, "memory"),
    "center": ("{{ 'a' | center(1200000000) }}", "memory"),
    "join": ("{{ range(99999) | join('a' * 99999) }}", "memory"),
    "loops": (LOOPS.replace("%s", ""), "time"),
    "one long operation": ("{{ 9 ** 99999999 > 0 }}", "time"),
    "much text": ("{{ 'a' * 3000000 }}", "prints over"),
    "recursion": ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "without bound"),
    "a long range": ("{% for a in range(9999999999) %}{% endfor %}", "without bound"),
}
ASKED = {"messages": [said("user", "When?")]}


@pytest.fixture(autouse=True)
def short_reserve(monkeypatch):
    """Windows counts the time that passes, and not the processor's."""
    monkeypatch.setattr(chat, "RESERVE_SECONDS", 3 if sys.platform == "win32" else 0.3)


def findings(template, **named):
    return list(chat.check_template_limits(tokenizer_with(template, **named).model))


@pytest.mark.parametrize(  # Wine does not enforce a limit on memory.
    "name",
    [
        pytest.param(n, marks=[pytest.mark.posix] * (c == "memory"))
        for n, (_, c) in RUNAWAYS.items()
    ],
)
def test_a_runaway_template_is_stopped_with_its_cause(name):
    source, cause = RUNAWAYS[name]
    with pytest.raises(InputError, match=f"stopped on log.jsonl, line 1: .*{cause}.*--set"):
        documents(lines(ASKED), source + BARE)


@pytest.mark.posix
def test_a_template_that_runs_away_on_one_chat_only_is_held_to_max_memory():
    source = "{% if 'word' in messages[0].content %}{{ 'a' * 1200000000 }}{% endif %}" + BARE
    log = lines(ASKED, {"messages": [said("user", "word " * 1_500_000)]})
    with pytest.raises(InputError, match=r"line 2: it needs over 40\.0 MiB .* --max-memory"):
        documents(log, source, job=Job(max_memory=INTERPRETER_MEMORY + 64 * MIB))


def test_a_template_that_is_slow_on_every_chat_uses_up_its_reserve():
    slow = "{% if messages[0].content == 'When?' %}{% set a = 9 ** (500000 + messages | length) %}"
    with pytest.raises(InputError, match="does not finish in time"):
        documents(lines(*[ASKED] * 2000), slow + "{% endif %}" + BARE)


@pytest.mark.posix
def test_the_gate_names_each_template_that_runs_away_on_a_short_chat():
    with_tools = "{% if tools and messages | length == 4 %}{{ 'a' * 1200000000 }}{% endif %}"
    (finding,) = findings(FULL, tool_use=with_tools, broken="{% for")
    assert (finding.id, finding.severity) == ("template.limits", "error")
    assert "tokenizer.chat_template.tool_use" in finding.message and "memory" in finding.message


def test_validate_fails_a_model_whose_template_runs_away():
    metadata, tensors = parts_of(FIXTURE)
    metadata["tokenizer.chat_template"] = text(RUNAWAYS["a product"][0])
    assert (
        "template.limits" in run("validate", write_gguf("m.gguf", metadata, tensors), code=1).stdout
    )


def test_no_process_outlives_the_reading(monkeypatch):
    started, start = [], subprocess.Popen

    def noted(*words, **options):
        started.append(start(*words, **options))
        return started[-1]

    monkeypatch.setattr(subprocess, "Popen", noted)
    assert len(documents(lines(ASKED, ASKED))) == 2
    (process,) = started
    assert process.returncode is not None and process.stdin.closed and process.stdout.closed
