"""Translate a model's Jinja chat template into the Go template that Ollama wants.

The Jinja template is run on chats whose messages are markers, which shows the text that it puts
around each kind of message. That text is then checked on other chats, and written in Go's syntax.
Tool calls are not covered.
"""

import calendar
import contextlib
import datetime
import logging
import re
from typing import NamedTuple

from ggufkit.errors import InputError
from ggufkit.job import Job
from ggufkit.text.chat import ChatTemplate
from ggufkit.text.messages import Conversation
from ggufkit.text.omissions import Omissions
from ggufkit.text.tokenizer import Tokenizer

_MARKER = "Marker7"
_SYSTEM = 'Be "brief".\n\nUse <b> & \\ freely.'
_TURNS = ["When is high tide?", "At\nnoon.", "Où ça ?", "In 'Hull'.", "And {{ low }}?", "6", "Bye"]

# Each name in braces stands for a field of `_Pieces`. Any role but the system's and the assistant's
# counts as the user's, and a chat that ends with the assistant's message continues that.
_GO_TEMPLATE = """\
{{- if .System }}{before_system}{{ .System }}{after_system}
{{- else }}{start}{{ end }}
{{- $before := "" }}
{{- range $i, $_ := .Messages }}
  {{- if eq .Role "assistant" }}{answer}
    {{- .Content }}{{ $before = "assistant" }}
  {{- else if ne .Role "system" }}
    {{- if eq $before "assistant" }}{after_answer}
    {{- else if $before }}{{ "\\n\\n" }}{{ end }}
    {{- .Content }}{{ $before = "user" }}
  {{- end }}
{{- end }}
{{- if eq $before "assistant" }}
{{- else if and .IsThinkSet (not .Think) }}{end_without_thinking}
{{- else }}{end}{{ end }}"""
# Ollama sets reasoning apart from the answer if it finds tags around `.Thinking`.
_ANSWER_WITH_THINKING = """
    {{- if and .Thinking (eq (len (slice $.Messages $i)) 1) }}{before_thinking}
      {{- if .Thinking }}<think>{{ .Thinking }}</think>{{ end }}
    {{- else }}{before_answer}{{ end }}"""

_DATE_FORMAT = re.compile(r"""strftime_now\(\s*['"]((?:%[YmdBb][ ,./-]*)+)['"]""")
_LLAMA_CPP_DATES = ("%b %d %Y", "%d %b %Y")  # the formats of `datetime` and `date_string`
_DATE_FIELDS = {  # Ollama gives today's date only in the form 2025-12-31.
    "%Y": "(slice currentDate 0 4)",
    "%m": "(slice currentDate 5 7)",
    "%d": "(slice currentDate 8 10)",
    "%B": "$month",
    "%b": "(slice $month 0 3)",
}
_MONTHS = "".join(
    f'\n  (and (eq {_DATE_FIELDS["%m"]} "{number:02}") "{calendar.month_name[number]}")'
    for number in range(1, 13)
)
log = logging.getLogger(__name__)


class _Pieces(NamedTuple):
    """The text that a chat template puts around the messages."""

    start: str  # up to the first question, with the default system prompt if there is one
    before_system: str
    after_system: str  # up to the first question
    before_answer: str
    after_answer: str  # up to the next question
    end: str  # from the last question to where the model starts to write
    end_without_thinking: str
    before_thinking: str

    def prompt(self, system: str, turns: list[str]) -> str:
        """Return what `_GO_TEMPLATE` prints for a chat that starts and ends with a question."""
        text = f"{self.before_system}{system}{self.after_system}" if system else self.start
        for question, answer in zip(turns[:-1:2], turns[1::2], strict=True):
            text += f"{question}{self.before_answer}{answer}{self.after_answer}"
        return f"{text}{turns[-1]}{self.end}"


class _Jinja(ChatTemplate):
    """A model's chat template, run on chats in which the user and the assistant take turns."""

    def __init__(self, tokenizer: Tokenizer, job: Job, day: datetime.date) -> None:
        super().__init__(tokenizer, job, day)
        self._added_bos = tokenizer.special("bos") if tokenizer.prefix else ""  # Ollama adds it.
        self.name = f"the chat template in {tokenizer.model.path}"

    def prompt(self, system: str, turns: list[str], **variables: bool) -> str:
        """Render a chat. If it ends with an answer, that gets a marker as its reasoning."""
        messages = [{"role": "system", "content": system}] if system else []
        for number, text in enumerate(turns):
            messages.append({"role": "assistant" if number % 2 else "user", "content": text})
        asks = variables["add_generation_prompt"] = messages[-1]["role"] == "user"
        if not asks:
            messages[-1]["reasoning_content"] = _MARKER
        omitted = Omissions()
        text = self.apply(Conversation(messages, [], variables), "a short chat", omitted).decode()
        if asks and (failure := omitted.rejected.first or omitted.simplified.first):
            raise InputError(f"{self.name} fails on {failure}")
        return text.removeprefix(self._added_bos)

    def pieces(self) -> _Pieces:
        start, before_answer, after_answer, end = self._around("", 3)
        before_system, after_system, _ = self._around(_MARKER, 1)
        _, closed = self._around("", 1, enable_thinking=False)
        unopened = re.sub(r"<think>\s*\Z", "", end)
        return _Pieces(
            start, before_system, after_system, before_answer, after_answer, end, closed, unopened
        )

    def _around(self, system: str, turns: int, **variables: bool) -> list[str]:
        pieces = self.prompt(system, [_MARKER] * turns, **variables).split(_MARKER)
        if len(pieces) != bool(system) + turns + 1:
            raise InputError(f"{self.name} does not print each message once, as it is given")
        return pieces


def go_template(tokenizer: Tokenizer, job: Job = Job()) -> tuple[str, str]:
    """Return the Go template that gives the same prompts, or raise InputError if none is found.

    Also return the special token that ends an answer, or "" if only the model's EOS may do that.
    """
    today = datetime.date.today()
    later = today + datetime.timedelta(days=400)  # It differs from today in every field.
    with contextlib.closing(_Jinja(tokenizer, job, today)) as jinja:
        pieces = jinja.pieces()
        _check(pieces, jinja)
        after_reasoning = jinja.prompt("", _TURNS[:2]).partition(_MARKER)[2].partition(_TURNS[1])[0]
    with contextlib.closing(_Jinja(tokenizer, job, later)) as jinja:
        later_pieces = jinja.pieces()
    source = tokenizer.model.keys.text("tokenizer.chat_template", "")
    strings = [_with_current_date(_quoted(piece), source, today) for piece in pieces]
    if strings != [_with_current_date(_quoted(piece), source, later) for piece in later_pieces]:
        log.warning("Ollama cannot print the date as %s does, so it stays at today's", jinja.name)
        strings = list(map(_quoted, pieces))
    code = dict(zip(pieces._fields, strings, strict=True))
    answer = _ANSWER_WITH_THINKING if "</think>" in source else "{before_answer}"
    text = _GO_TEMPLATE.replace("{answer}", answer)
    text = re.sub(r"\{(\w+)\}", lambda field: "{{ print " + code[field[1]] + " }}", text)
    if "$month" in text:
        text = "{{- $month := or" + _MONTHS + " }}\n" + text
    ends = filter(pieces.after_answer.lstrip().startswith, tokenizer.specials)
    stop = max(ends, key=len, default="")
    return text, "" if stop in after_reasoning else stop  # gpt-oss's <|end|> also ends reasoning.


def _check(pieces: _Pieces, jinja: _Jinja) -> None:
    """Raise InputError unless the pieces give the template's prompts for other chats."""
    chats = [("", _TURNS[:1]), (_SYSTEM, _TURNS[:1]), ("", _TURNS[:3]), ("", _TURNS)]
    if any(pieces.prompt(*chat) != jinja.prompt(*chat) for chat in chats):
        raise InputError(f"{jinja.name} does not put the same text around every turn")
    if pieces.prompt(_SYSTEM, _TURNS) != jinja.prompt(_SYSTEM, _TURNS):
        message = "in a chat of several turns with a system prompt, Ollama will differ from %s"
        log.warning(f"{message}: it keeps the system prompt in the first turn", jinja.name)


def _quoted(text: str) -> str:
    """Return a Go string. Ollama drops unprintable characters from a Modelfile, so none is left."""
    text = text.replace("\\", r"\\").replace('"', r"\"").replace("\n", r"\n")
    escaped = "".join(each if each.isprintable() else f"\\U{ord(each):08x}" for each in text)
    return f'"{escaped}"'


def _with_current_date(string: str, source: str, day: datetime.date) -> str:
    """Split a Go string into arguments for `print`, which give the current date for `day`."""
    for form in [*sorted(_DATE_FORMAT.findall(source), key=len, reverse=True), *_LLAMA_CPP_DATES]:
        current = re.sub("%.", lambda field: f'" {_DATE_FIELDS[field[0]]} "', form)
        string = string.replace(day.strftime(form), current)
    yesterday = day - datetime.timedelta(days=1)
    return string.replace(yesterday.isoformat(), '" yesterdayDate "')
