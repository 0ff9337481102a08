"""Finding the text that a template leaves out.

A template trims, escapes and repeats text, and a short message may occur anywhere, so a search of
its output proves nothing. It is run again with a numbered stand-in for each text instead.
"""

import json
import re
from collections import Counter
from collections.abc import Iterable
from typing import Any

from ggufkit.text.messages import Conversation, Message

_STAND_IN = re.compile(r"zq(\d+)qz", re.IGNORECASE)
_INK = re.compile(r"\S")
_KINDS = {"tool": "tool results", "system": "system messages", "developer": "system messages"}


class StandIns:
    """`tags` finds what a template may cut a message at, such as </think>. Those stay in place."""

    def __init__(self, original: Conversation, tags: re.Pattern[str]) -> None:
        self._tags = tags
        self._kinds: list[str] = []
        self._sizes: list[int] = []
        messages = list(map(self._message, original.messages))
        tools = list(map(self._tool, original.tools))
        self.conversation = Conversation(messages, tools, original.variables)

    @property
    def count(self) -> int:
        return len(self._sizes)

    def found_in(self, output: Iterable[str]) -> bytes:
        """A flag for each."""
        found = bytearray(self.count)
        for piece in output:
            for match in _STAND_IN.finditer(piece):
                if (number := int(match[1])) < len(found):
                    found[number] = True
        return bytes(found)

    def missing(self, found: bytes) -> Counter[str]:
        """Characters, by kind."""
        missing: Counter[str] = Counter()
        for kind, size, present in zip(self._kinds, self._sizes, found, strict=True):
            if not present:
                missing[kind] += size
        return missing

    def _new(self, kind: str, size: int) -> str:
        self._kinds.append(kind)
        self._sizes.append(size)
        return f"zq{len(self._sizes) - 1}qz"

    def _text(self, kind: str, text: str) -> str:
        pieces, start = [], 0
        cuts = [tag.span() for tag in self._tags.finditer(text)]
        for end, after in (*cuts, (len(text), len(text))):
            inked = _INK.search(text, start, end)
            pieces += [self._new(kind, end - start) if inked else text[start:end], text[end:after]]
            start = after
        return "".join(pieces)

    def _message(self, message: Message) -> Message:
        kind, content = _KINDS.get(message["role"], "messages"), message["content"]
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

    def _call(self, call: dict[str, Any]) -> dict[str, Any]:
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        stand_in = json.dumps({"key": self._new("tool calls", len(name) + len(arguments))})
        return {**call, "function": {"name": name, "arguments": stand_in}}

    def _tool(self, tool: dict[str, Any]) -> dict[str, Any]:
        """Its own description stands for all of it but the descriptions of its parameters."""
        function, first = tool["function"], len(self._sizes)
        parameters = self._schema(function["parameters"])
        size = len(json.dumps(function, ensure_ascii=False, default=str)) - sum(self._sizes[first:])
        own = {"description": self._new("tool definitions", size), "parameters": parameters}
        return {**tool, "function": {**function, **own}}

    def _schema(self, value: Any, key: object = None) -> Any:
        if isinstance(value, dict):
            return {name: self._schema(item, name) for name, item in value.items()}
        if isinstance(value, list):
            return list(map(self._schema, value))
        described = key == "description" and isinstance(value, str) and value
        return self._new("tool definitions", len(value)) if described else value
