"""Render a conversation with a chat template, and count the text that the template drops.

This runs in the memory-limited subprocess that `chat.py` starts, so it must not import NumPy or the
tokenizer.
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
_CACHE_ENTRIES = 4096
_LARGEST_CACHED = 256  # A chat with more messages or placeholders is not cached.
_ENCODED_AT_ONCE = 1 << 16  # characters
_SYSTEM_ROLES = ("system", "developer")
_CATEGORY_OF_ROLE = dict.fromkeys(_SYSTEM_ROLES, "system messages") | {"tool": "tool results"}
_NEVER_MATCHES = re.compile("(?!)")
_TAG = re.compile(r"<[^<>\s'\"]{1,40}>|\[/?[A-Z_]{2,40}\]")  # such as </think> or [INST]
_PLACEHOLDER = re.compile(r"zq(\d+)qz", re.IGNORECASE)
# A string literal that a template searches messages for, as in content.split("</think>").
_SEARCHED_STRING = re.compile(
    r"""(?:split|startswith|endswith|replace)\(\s*['"]([^'"]+)"""
    r"""|['"]([^'"]+)['"]\s+(?:not\s+)?in\b"""
)


@dataclass
class Rendered:
    """The result of rendering one chat, which the subprocess sends back to its parent."""

    text: bytearray | None = None  # UTF-8; None if the template rejects every form of the chat
    missing: Counter[str] = field(default_factory=Counter)  # characters dropped, by category
    failure: str | None = None  # the template's error on the chat in its original form
    unreadable: bool = False  # whether the failure is that the template does not compile


@dataclass
class Renderer:
    """A callable that renders chats with a model's default and tool-use chat templates.

    The templates are compiled on the first call, so that its time and memory limits cover that too.
    """

    source: str
    day: datetime.date  # what the template gets as today's date
    source_for_tools: str = ""
    bos: str = "<s>"
    eos: str = "</s>"
    controls: re.Pattern[str] = _NEVER_MATCHES  # finds the model's control tokens
    escape: str = ""  # Inserted into a control token, this makes it tokenize as plain text.
    _cache: dict[tuple[Template, int, bytes], bytes] = field(default_factory=dict)

    def __call__(self, chat: Conversation, max_bytes: int) -> Rendered:
        """Render the chat. If the template raises an error, retry with ever simpler forms of it."""
        try:
            template = self._tool_template if chat.tools else self._default_template
        except _COMPILE_ERRORS as error:
            return Rendered(failure=str(error), unreadable=True)
        self._escape_controls([chat.messages, chat.tools, chat.variables])
        texts = _Placeholders(_tags_of(template))
        masked, failure = texts.mask(chat), None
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
        """Render the masked chat, and return for each placeholder whether it was printed.

        Most chats of a corpus are identical once their texts are masked, so the result is cached.
        """
        if max(len(texts.sizes), len(masked.messages)) > _LARGEST_CACHED:
            return texts.found_in(_generate(template, masked))
        key = template, len(texts.sizes), blake3(ascii(masked).encode()).digest()
        if key not in self._cache:
            if len(self._cache) == _CACHE_ENTRIES:
                self._cache.clear()
            self._cache[key] = texts.found_in(_generate(template, masked))
        return self._cache[key]

    def _escape_controls(self, parent: Any) -> None:
        """Escape, in place, the control tokens in all strings of a nested list or dict."""
        for key, value in parent.items() if isinstance(parent, dict) else enumerate(parent):
            if isinstance(value, str):
                parent[key] = self.controls.sub(self._escape_token, value)
            elif isinstance(value, dict | list):
                self._escape_controls(value)

    def _escape_token(self, match: re.Match[str]) -> str:
        """Escape a control token, unless the template searches messages for it, as for </think>."""
        token = match[0]
        return token if token in self._searched else token[0] + self.escape + token[1:]

    @functools.cached_property
    def _searched(self) -> str:
        """All the string literals that the templates search messages for, joined by spaces."""
        found = _SEARCHED_STRING.findall(self._default_template.source + self._tool_template.source)
        return " ".join(map("".join, found))

    @functools.cached_property
    def _default_template(self) -> Template:
        return Template(self.source, self.bos, self.eos, self.day)

    @functools.cached_property
    def _tool_template(self) -> Template:
        if self.source_for_tools:
            with contextlib.suppress(*_COMPILE_ERRORS):  # llama.cpp ignores a broken one too
                return Template(self.source_for_tools, self.bos, self.eos, self.day)
        return self._default_template


@functools.cache
def _tags_of(template: Template) -> re.Pattern[str]:
    """Return a pattern for the tags in a template's source, at which it may split a message."""
    tags = sorted(set(_TAG.findall(template.source)))
    return re.compile(f"({'|'.join(map(re.escape, tags))})") if tags else _NEVER_MATCHES


def _generate(template: Template, chat: Conversation) -> Iterable[str]:
    return template.generate(chat.messages, chat.tools, chat.variables)


def _encode(pieces: Iterable[str], max_bytes: int) -> bytearray:
    """Join a template's output as UTF-8, since a `str` may take four bytes per character."""
    text = bytearray()
    for piece in pieces:
        for start in range(0, len(piece), _ENCODED_AT_ONCE):
            text += piece[start : start + _ENCODED_AT_ONCE].encode(errors="replace")
            if len(text) > max_bytes:
                raise OverLimit(f"it prints over {format_size(max_bytes)}")
    return text


class _Placeholders:
    """Masks a chat's texts with numbered placeholders, to find the texts that a template drops.

    Searching the prompt for each real text would be unreliable: templates trim and escape text, and
    a short message may occur in the prompt by chance. So the template is also run on the masked
    chat, and its output is searched for the placeholders. Trimmed white space therefore does not
    count as dropped, and a tool call is either kept or dropped as a whole.
    """

    def __init__(self, tags: re.Pattern[str]) -> None:
        self._tags = tags
        self._categories: list[str] = []
        self.sizes: list[int] = []  # the number of characters that each placeholder replaces

    def mask(self, chat: Conversation) -> Conversation:
        """Return a copy of the chat with a new placeholder for each text."""
        messages = list(map(self._mask_message, chat.messages))
        return Conversation(messages, list(map(self._mask_tool, chat.tools)), chat.variables)

    def found_in(self, output: Iterable[str]) -> bytes:
        """Return a flag for each placeholder that says whether it occurs in the output."""
        found = bytearray(len(self.sizes))
        for piece in output:
            for match in _PLACEHOLDER.finditer(piece):
                if (number := int(match[1])) < len(found):
                    found[number] = True
        return bytes(found)

    def missing(self, found: bytes) -> Counter[str]:
        """Count, by category, the characters of the texts whose placeholders were not found."""
        missing: Counter[str] = Counter()
        for category, size, present in zip(self._categories, self.sizes, found, strict=True):
            if not present:
                missing[category] += size
        return missing

    def _new(self, category: str, size: int) -> str:
        self._categories.append(category)
        self.sizes.append(size)
        return f"zq{len(self.sizes) - 1}qz"

    def _mask_text(self, category: str, text: str) -> str:
        """Mask each stretch of text between the template's tags, unless it is only white space."""
        parts = self._tags.split(text)
        parts[::2] = (self._new(category, len(s)) if s.strip() else s for s in parts[::2])
        return "".join(parts)

    def _mask_message(self, message: Json) -> Json:
        category, content = _CATEGORY_OF_ROLE.get(message["role"], "messages"), message["content"]
        if isinstance(content, str):
            content = self._mask_text(category, content)
        else:
            content = [{**p, "text": self._mask_text(category, p["text"])} for p in content]
        copy = {**message, "content": content}
        if "reasoning_content" in message:
            copy["reasoning_content"] = self._mask_text("reasoning", message["reasoning_content"])
        if "tool_calls" in message:
            copy["tool_calls"] = list(map(self._mask_call, message["tool_calls"]))
        return copy

    def _mask_call(self, call: Json) -> Json:
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        placeholder = json.dumps({"key": self._new("tool calls", len(name) + len(arguments))})
        return {**call, "function": {"name": name, "arguments": placeholder}}

    def _mask_tool(self, tool: Json) -> Json:
        """Mask each description in a tool definition.

        The placeholder of the function's description also accounts for the rest of the definition,
        such as names and types.
        """
        function, first = tool["function"], len(self.sizes)
        parameters = self._mask_schema(function["parameters"])
        size = len(json.dumps(function, ensure_ascii=False, default=str)) - sum(self.sizes[first:])
        masked = {"description": self._new("tool definitions", size), "parameters": parameters}
        return {**tool, "function": function | masked}

    def _mask_schema(self, value: Any, key: object = None) -> Any:
        if isinstance(value, dict):
            return {name: self._mask_schema(item, name) for name, item in value.items()}
        if isinstance(value, list):
            return list(map(self._mask_schema, value))
        is_description = key == "description" and isinstance(value, str) and value
        return self._new("tool definitions", len(value)) if is_description else value


# A chat that was logged from another model may break this template's rules, such as that roles must
# alternate. The steps below simplify a chat until it is accepted. They depend on its structure and
# never on its text, so a masked chat is changed in the same way as the real one.


def _join_parts(chat: Conversation) -> Conversation:
    """Make each message's content one string, and drop the request's template variables."""
    messages = [{**message, "content": text_of(message["content"])} for message in chat.messages]
    return Conversation(messages, chat.tools)


def _split_parallel_calls(chat: Conversation) -> Conversation:
    """Put each tool call in its own turn, just before its result, with an id in Mistral's form."""
    messages: list[Json] = []
    waiting: list[tuple[object, Json]] = []  # the original id and turn of each unanswered call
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
    """Move system messages to the front, start with the user, and merge a role's adjacent turns."""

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
    """Drop tool calls, and turn their results into user messages so that the text is kept."""
    messages = [
        {**each, "role": "user" if each["role"] == "tool" else each["role"], "tool_calls": ()}
        for each in chat.messages
    ]
    return _alternate_turns(Conversation(messages))


# Each step applies to the result of the previous one. The first three keep all the text.
_SIMPLIFICATIONS = (_join_parts, _split_parallel_calls, _alternate_turns, _drop_tools, _drop_calls)
