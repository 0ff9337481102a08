"""Turn a conversation into a prompt, and count the text that the chat template leaves out.

This is what the confined process of `chat.py` runs, so it must not import NumPy or the tokenizer.
"""

import contextlib
import datetime
import functools
import itertools
import json
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import jinja2
from blake3 import blake3

from ggufkit.confinement import OverLimit
from ggufkit.llamacpp.chat import Template
from ggufkit.text.messages import Conversation, Json, text_of
from ggufkit.units import format_size

_COMPILE_ERRORS = (jinja2.TemplateError, SyntaxError, RecursionError, ValueError)
_CACHE_ENTRIES, _LARGEST_CACHED = 4096, 256  # the second counts a chat's messages, and its texts
_SLICE = 1 << 16
_SYSTEM_ROLES = ("system", "developer")
_LOSS_KINDS = {"tool": "tool results", "system": "system messages", "developer": "system messages"}
_NOTHING = re.compile("(?!)")
_TAG = re.compile(r"<[^<>\s'\"]{1,40}>|\[/?[A-Z_]{2,40}\]")  # such as </think> or [INST]
_PLACEHOLDER = re.compile(r"zq(\d+)qz", re.IGNORECASE)
# A string that a template looks for in a message, as in content.split("</think>").
_SEARCHED = re.compile(
    r"""(?:split|startswith|endswith|replace)\(\s*['"]([^'"]+)"""
    r"""|['"]([^'"]+)['"]\s+(?:not\s+)?in\b"""
)


@dataclass
class Rendered:
    text: bytearray | None = None  # UTF-8; None if the template rejects every form of the chat
    missing: Counter[str] = field(default_factory=Counter)  # characters left out, by kind
    failure: str | None = None  # why the chat was not accepted as it was logged
    unreadable: bool = False  # whether the failure is that the template does not compile


@dataclass
class Renderer:
    """A model's chat templates. They are compiled on the first call, under that call's limits."""

    source: str
    day: datetime.date  # the date that a template is told
    source_for_tools: str = ""
    bos: str = "<s>"
    eos: str = "</s>"
    controls: re.Pattern[str] = _NOTHING  # finds the model's control tokens
    escape: str = ""  # put inside a control token, it makes the tokenizer read that as plain text
    _cache: dict[tuple[Template, int, bytes], bytes] = field(default_factory=dict)

    def __call__(self, chat: Conversation, max_bytes: int) -> Rendered:
        """Render the chat, or else the first simpler form of it that the template accepts."""
        try:
            template = self._tool_template if chat.tools else self._usual_template
        except _COMPILE_ERRORS as error:
            return Rendered(failure=str(error), unreadable=True)
        self._escape_controls([chat.messages, chat.tools, chat.variables])
        texts = _Placeholders(_tags_of(template))
        masked, failure = texts.substitute(chat), None
        for simplify in (None, *_SIMPLIFICATIONS):
            if simplify:
                chat, masked = simplify(chat), simplify(masked)
            try:
                missing = texts.missing(self._printed(template, masked, texts))
                return Rendered(_encode(_generate(template, chat), max_bytes), missing, failure)
            except (MemoryError, OverLimit):
                raise
            except Exception as error:  # a template is a program, and can fail in any way
                failure = failure or (str(error) or repr(error))[:1000]
        return Rendered(None, texts.missing(texts.found_in(())), failure)

    def _printed(self, template: Template, masked: Conversation, texts: "_Placeholders") -> bytes:
        """Return a flag for each placeholder that says whether the template prints it.

        With their texts replaced, most chats of a corpus are alike, so the answer is cached.
        """
        if max(len(texts.sizes), len(masked.messages)) > _LARGEST_CACHED:
            return texts.found_in(_generate(template, masked))
        key = template, len(texts.sizes), blake3(ascii(masked).encode()).digest()
        if key not in self._cache:
            if len(self._cache) == _CACHE_ENTRIES:
                self._cache.clear()
            self._cache[key] = texts.found_in(_generate(template, masked))
        return self._cache[key]

    def _escape_controls(self, holder: Any) -> None:
        """Escape, in place, the control tokens that the strings in a list or a dict spell."""
        for key, value in holder.items() if isinstance(holder, dict) else enumerate(holder):
            if isinstance(value, str):
                holder[key] = self.controls.sub(self._escape_token, value)
            elif isinstance(value, dict | list):
                self._escape_controls(value)

    def _escape_token(self, match: re.Match[str]) -> str:
        """Escape a token, unless the template looks for it in messages and so means it as one."""
        token = match[0]
        return token if token in self._searched else token[0] + self.escape + token[1:]

    @functools.cached_property
    def _searched(self) -> str:
        found = _SEARCHED.findall(self._usual_template.source + self._tool_template.source)
        return " ".join(map("".join, found))

    @functools.cached_property
    def _usual_template(self) -> Template:
        return Template(self.source, self.bos, self.eos, self.day)

    @functools.cached_property
    def _tool_template(self) -> Template:
        if self.source_for_tools:
            with contextlib.suppress(*_COMPILE_ERRORS):  # llama.cpp ignores a broken one too
                return Template(self.source_for_tools, self.bos, self.eos, self.day)
        return self._usual_template


@functools.cache
def _tags_of(template: Template) -> re.Pattern[str]:
    """Return a pattern for the tags that the template mentions, at which it may cut a message."""
    tags = sorted(set(_TAG.findall(template.source)))
    return re.compile(f"({'|'.join(map(re.escape, tags))})") if tags else _NOTHING


def _generate(template: Template, chat: Conversation) -> Iterable[str]:
    return template.generate(chat.messages, chat.tools, chat.variables)


def _encode(pieces: Iterable[str], max_bytes: int) -> bytearray:
    """Join a template's output as UTF-8, since a string may take four bytes for each character."""
    text = bytearray()
    for piece in pieces:
        for start in range(0, len(piece), _SLICE):
            text += piece[start : start + _SLICE].encode(errors="replace")
            if len(text) > max_bytes:
                raise OverLimit(f"it prints over {format_size(max_bytes)}")
    return text


class _Placeholders:
    """Numbered placeholders for the texts of one chat, to find those that a template leaves out.

    A template trims, escapes and repeats text, and a short message may occur anywhere, so searching
    the prompt for a text proves nothing. The template is run on the placeholders instead.
    So trimmed white space is no loss, and a tool call counts as kept or dropped whole.
    """

    def __init__(self, tags: re.Pattern[str]) -> None:
        self._tags = tags
        self._kinds: list[str] = []
        self.sizes: list[int] = []  # the characters that each placeholder stands for

    def substitute(self, chat: Conversation) -> Conversation:
        """Return a copy of the chat with a new placeholder for each text."""
        messages = list(map(self._message, chat.messages))
        return Conversation(messages, list(map(self._tool, chat.tools)), chat.variables)

    def found_in(self, output: Iterable[str]) -> bytes:
        """Return a flag for each placeholder that says whether it occurs in the output."""
        found = bytearray(len(self.sizes))
        for piece in output:
            for match in _PLACEHOLDER.finditer(piece):
                if (number := int(match[1])) < len(found):
                    found[number] = True
        return bytes(found)

    def missing(self, found: bytes) -> Counter[str]:
        """Count, by kind, the characters of the texts whose placeholders were not found."""
        missing: Counter[str] = Counter()
        for kind, size, present in zip(self._kinds, self.sizes, found, strict=True):
            if not present:
                missing[kind] += size
        return missing

    def _new(self, kind: str, size: int) -> str:
        self._kinds.append(kind)
        self.sizes.append(size)
        return f"zq{len(self.sizes) - 1}qz"

    def _text(self, kind: str, text: str) -> str:
        """Replace what lies between the tags in a text, unless it is only white space."""
        parts = self._tags.split(text)
        parts[::2] = (self._new(kind, len(part)) if part.strip() else part for part in parts[::2])
        return "".join(parts)

    def _message(self, message: Json) -> Json:
        kind, content = _LOSS_KINDS.get(message["role"], "messages"), message["content"]
        if isinstance(content, str):
            content = self._text(kind, content)
        else:
            content = [{**part, "text": self._text(kind, part["text"])} for part in content]
        copy = {**message, "content": content}
        if "reasoning_content" in message:
            copy["reasoning_content"] = self._text("reasoning", message["reasoning_content"])
        if "tool_calls" in message:
            copy["tool_calls"] = list(map(self._call, message["tool_calls"]))
        return copy

    def _call(self, call: Json) -> Json:
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        placeholder = json.dumps({"key": self._new("tool calls", len(name) + len(arguments))})
        return {**call, "function": {"name": name, "arguments": placeholder}}

    def _tool(self, tool: Json) -> Json:
        """Replace each description in a tool. The tool's own stands for all the rest of it."""
        function, first = tool["function"], len(self.sizes)
        parameters = self._schema(function["parameters"])
        size = len(json.dumps(function, ensure_ascii=False, default=str)) - sum(self.sizes[first:])
        own = {"description": self._new("tool definitions", size), "parameters": parameters}
        return {**tool, "function": {**function, **own}}

    def _schema(self, value: Any, key: object = None) -> Any:
        if isinstance(value, dict):
            return {name: self._schema(item, name) for name, item in value.items()}
        if isinstance(value, list):
            return list(map(self._schema, value))
        is_description = key == "description" and isinstance(value, str) and value
        return self._new("tool definitions", len(value)) if is_description else value


# A log may come from a model with other rules, and then the template rejects it. These steps make a
# chat ever simpler. They go by its structure and never by its text, so they treat placeholders and
# real texts alike.


def _join_parts(chat: Conversation) -> Conversation:
    """Make each message's content one string, and drop the request's template variables."""
    messages = [{**message, "content": text_of(message["content"])} for message in chat.messages]
    return Conversation(messages, chat.tools)


def _split_parallel_calls(chat: Conversation) -> Conversation:
    """Give each tool call a turn of its own before its result, and an id that Mistral accepts."""
    messages: list[Json] = []
    waiting: list[tuple[object, Json]] = []  # a call's logged id, and its turn
    for message in chat.messages:
        if message["role"] == "tool" and waiting:
            ids = [logged for logged, _ in waiting]
            wanted = message.get("tool_call_id")
            _, turn = waiting.pop(ids.index(wanted) if wanted in ids else 0)
            (call,) = turn["tool_calls"]
            link = {"tool_call_id": call["id"], "name": call["function"]["name"]}
            messages += [turn, {**message, **link}]
            continue
        messages += (turn for _, turn in waiting)
        waiting = []
        for i, call in enumerate(message.get("tool_calls", ())):
            turn = {"role": message["role"], "content": ""} if i else message
            renamed = {**call, "id": f"c{len(messages) + i:08}"}  # nine letters and digits
            waiting.append((call.get("id"), {**turn, "tool_calls": [renamed]}))
        if not waiting:
            messages.append(message)
    return Conversation(messages + [turn for _, turn in waiting], chat.tools)


def _alternate_turns(chat: Conversation) -> Conversation:
    """Start with one system message and then the user, and let nobody speak twice in a row."""

    def speaker(message: Json) -> Any:
        return message["role"] if message["role"] in ("assistant", "tool") else "user"

    turns = (message for message in chat.messages if message["role"] not in _SYSTEM_ROLES)
    messages: list[Json] = []
    for role, run in itertools.groupby(turns, speaker):
        group = list(run)
        messages += group if role == "tool" else [_merge(role, group)]
    if not messages or messages[0]["role"] != "user":
        messages.insert(0, {"role": "user", "content": ""})
    if system := [message for message in chat.messages if message["role"] in _SYSTEM_ROLES]:
        messages.insert(0, _merge("system", system))
    return Conversation(messages, chat.tools)


def _merge(role: str, messages: list[Json]) -> Json:
    merged: Json = {"role": role, "content": ""}
    for key in ("content", "reasoning_content"):
        if text := "\n\n".join(message[key] for message in messages if message.get(key)):
            merged[key] = text
    calls = [call for message in messages for call in message.get("tool_calls", ())]
    return {**merged, "tool_calls": calls} if calls else merged


def _drop_tools(chat: Conversation) -> Conversation:
    return Conversation(chat.messages)


def _drop_calls(chat: Conversation) -> Conversation:
    """Drop tool calls. Their results are still text that the model reads, so the user says them."""
    messages = [
        {**each, "role": "user" if each["role"] == "tool" else each["role"], "tool_calls": ()}
        for each in chat.messages
    ]
    return _alternate_turns(Conversation(messages))


# Each works on the result of the one before. The first three keep all the text.
_SIMPLIFICATIONS = (_join_parts, _split_parallel_calls, _alternate_turns, _drop_tools, _drop_calls)
