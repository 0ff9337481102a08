"""Translate a model's Jinja chat template into the Go template that Ollama wants.

The Jinja template is run on chats whose messages are markers, which shows the text that it puts
around each kind of message. That text is then checked on other chats, and written in Go's syntax.
Only plain chats are covered, not tool calls.
"""

import contextlib
import datetime
import logging
import re
from dataclasses import dataclass

from ggufkit.errors import InputError
from ggufkit.job import Job
from ggufkit.text.chat import ChatTemplate
from ggufkit.text.messages import Conversation
from ggufkit.text.omissions import Omissions
from ggufkit.text.tokenizer import Tokenizer

_MARKER = "Marker7"
_SYSTEM = 'Be "brief".\n\nUse <b> & \\ freely.'
_TURNS = ["When is high tide?", "At\nnoon.", "Où ça ?", "In 'Hull'.", "And {{ low }}?", "6", "Bye"]
_DATE_FORMAT = re.compile(r"""strftime_now\(\s*['"]([^'"]+)""")
_LLAMA_CPP_DATES = ("%b %d %Y", "%d %b %Y")  # of its variables `datetime` and `date_string`
# Ollama gives today's date only as 2025-12-31, so the template spells out the month itself.
_MONTHS = "January February March April May June July August September October November December"
_DATE_FIELDS = {
    "%Y": "(slice currentDate 0 4)",
    "%m": "(slice currentDate 5 7)",
    "%d": "(slice currentDate 8 10)",
    "%B": "$month",
    "%b": "(slice $month 0 3)",
}
_SET_MONTH = (
    "{{- $month := or"
    + "".join(
        f'\n  (and (eq {_DATE_FIELDS["%m"]} "{number:02}") "{month}")'
        for number, month in enumerate(_MONTHS.split(), 1)
    )
    + " }}\n"
)
# Ollama sets reasoning apart from the answer if it finds tags around `.Thinking`.
_THINKING = "{{ if and .Thinking (not .Content) }}<think>{{ .Thinking }}</think>{{ end }}"
# Any role but these two counts as the user's. A last message of the assistant is continued.
_GO_TEMPLATE = """\
{{- if .System }}{{ print BEFORE_SYSTEM .System AFTER_SYSTEM }}
{{- else }}{{ print START }}{{ end }}
{{- $before := "" }}
{{- range $i, $_ := .Messages }}
  {{- if eq .Role "assistant" }}
    {{- if eq (len (slice $.Messages $i)) 1 }}{{ print CLOSED_END }}
    {{- else }}{{ print BEFORE_ANSWER }}{{ end }}THINKING
    {{- .Content }}{{ $before = "assistant" }}
  {{- else if ne .Role "system" }}
    {{- if eq $before "assistant" }}{{ print AFTER_ANSWER }}
    {{- else if $before }}{{ print "\\n\\n" }}{{ end }}
    {{- .Content }}{{ $before = "user" }}
  {{- end }}
{{- end }}
{{- if eq $before "assistant" }}
{{- else if and .IsThinkSet (not .Think) }}{{ print CLOSED_END }}
{{- else }}{{ print END }}{{ end }}"""
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class GoTemplate:
    text: str
    stop: str  # the special token that ends an answer, or "" if the model's EOS must do that


def go_template(tokenizer: Tokenizer, job: Job = Job()) -> GoTemplate:
    """Return the Go template that gives the same prompts, or raise InputError if none is found."""
    today = datetime.date.today()
    template = _translate(tokenizer, today, job)
    if template != _translate(tokenizer, today + datetime.timedelta(days=400), job):
        log.warning("Ollama cannot tell the date as the chat template does, so it stays at today's")
    return template


def _translate(tokenizer: Tokenizer, day: datetime.date, job: Job) -> GoTemplate:
    with contextlib.closing(ChatTemplate(tokenizer, job, day)) as jinja:
        pieces, reasoning = _find_pieces(jinja, tokenizer)
    source = tokenizer.model.keys.text("tokenizer.chat_template", "")
    code = {name: _go_strings(piece, source, day) for name, piece in pieces.items()}
    code["THINKING"] = _THINKING if "think>" in source and "</think>" in source else ""
    text = re.sub(r"\b[A-Z_]{3,}\b", lambda name: code[name[0]], _GO_TEMPLATE)
    after_answer = pieces["AFTER_ANSWER"].lstrip()
    # A token that also ends the reasoning, as gpt-oss's <|end|> does, must not stop the model.
    ends = (t for t in tokenizer.specials if after_answer.startswith(t) and t not in reasoning)
    return GoTemplate(_SET_MONTH * ("$month" in text) + text, max(ends, key=len, default=""))


def _find_pieces(jinja: ChatTemplate, tokenizer: Tokenizer) -> tuple[dict[str, str], str]:
    """Return the texts around messages, by their names in `_GO_TEMPLATE`, and the text between
    an answer's reasoning and its content."""

    def render(system: str, turns: list[str], **variables: bool) -> str:
        messages = [{"role": "system", "content": system}] if system else []
        messages += [
            {"role": ("user", "assistant")[i % 2], "content": t} for i, t in enumerate(turns)
        ]
        if len(turns) % 2 == 0:
            messages[-1]["reasoning_content"] = _MARKER
        variables["add_generation_prompt"] = len(turns) % 2 == 1
        omitted = Omissions()
        text = jinja.apply(Conversation(messages, [], variables), "a short chat", omitted).decode()
        if len(turns) % 2 and (failure := omitted.rejected.first or omitted.simplified.first):
            raise InputError(f"the chat template in {tokenizer.model.path} fails on {failure}")
        return text.removeprefix(tokenizer.special("bos") if tokenizer.prefix else "")

    def around(system: str, turns: int, **variables: bool) -> list[str]:
        pieces = render(system, [_MARKER] * turns, **variables).split(_MARKER)
        if len(pieces) != bool(system) + turns + 1:
            raise unlike_go
        return pieces

    unlike_go = InputError(
        f"the chat template in {tokenizer.model.path} cannot be put in Go's form"
    )
    start, before_answer, after_answer, end = around("", 3)
    before_system, after_system, _ = around(_MARKER, 1)
    closed_end = around("", 1, enable_thinking=False)[-1]
    for system in ("", _SYSTEM):
        for turns in (_TURNS[:1], _TURNS[:3], _TURNS):
            expected = f"{before_system}{system}{after_system}" if system else start
            for question, answer in zip(turns[:-1:2], turns[1::2], strict=True):
                expected += f"{question}{before_answer}{answer}{after_answer}"
            if render(system, turns) != f"{expected}{turns[-1]}{end}":
                raise unlike_go
    pieces = {
        "START": start,
        "BEFORE_SYSTEM": before_system,
        "AFTER_SYSTEM": after_system,
        "BEFORE_ANSWER": before_answer,
        "AFTER_ANSWER": after_answer,
        "END": end,
        "CLOSED_END": closed_end,
    }
    return pieces, render("", _TURNS[:2]).partition(_MARKER)[2].partition(_TURNS[1])[0]


def _go_strings(text: str, source: str, day: datetime.date) -> str:
    """Return arguments for Go's `print` that give this text, with the current date for `day`."""

    def escape(match: re.Match[str]) -> str:
        plain = match[0] if match[0].isprintable() else f"\\U{ord(match[0]):08x}"
        return {"\n": r"\n", '"': r"\"", "\\": r"\\"}.get(match[0], plain)

    quoted = re.sub(r"(?s).", escape, text)
    for form in sorted({*_DATE_FORMAT.findall(source), *_LLAMA_CPP_DATES}, key=len, reverse=True):
        current = form
        for field, code in _DATE_FIELDS.items():
            current = current.replace(field, f'" {code} "')
        quoted = quoted.replace(day.strftime(form), day.strftime(current))
    yesterday = day - datetime.timedelta(days=1)
    return f'"{quoted}"'.replace(yesterday.isoformat(), '" yesterdayDate "')
