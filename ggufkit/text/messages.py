"""Messages and tools as clients write them, in the one form that llama.cpp gives a template.

    message: role, content, and maybe reasoning_content, name, tool_call_id, tool_calls
    content: a string, or a list of {"type": "text", "text": ...}
    call:    {"type": "function", "function": {"name": ..., "arguments": a string}, "id": ...}

The forms read are OpenAI's Chat Completions and Responses, Anthropic's Messages, and ShareGPT.
"""

import json
from dataclasses import dataclass, field
from typing import Any

from ggufkit.text.losses import Losses, prose_in

Message = dict[str, Any]

_ROLES = {
    "human": "user", "gpt": "assistant", "model": "assistant", "function": "tool",
    "observation": "tool", "function_response": "tool", "function_call": "assistant",
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
}  # fmt: skip
_REASONING = ("reasoning_content", "reasoning", "thinking")
_READ = {
    "role", "from", "content", "value", "refusal", "name", "tool_call_id", "tool_calls",
    "function_call", "reasoning_details", "images", "audio", *_REASONING,
}  # fmt: skip
_CALL_ITEMS = ("function_call", "custom_tool_call")
_RESULT_ITEMS = ("function_call_output", "custom_tool_call_output")


class Malformed(Exception):
    """What is wrong with a record, and the way out. The reader adds where it stands."""


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    tools: list[dict[str, Any]] = field(default_factory=list)
    variables: dict[str, Any] = field(default_factory=dict)  # for the template


def text_of(content: str | list[dict[str, str]]) -> str:
    return content if isinstance(content, str) else "\n".join(part["text"] for part in content)


def call_of(name: object, arguments: object, identifier: object = None) -> dict[str, Any]:
    if not isinstance(name, str):
        raise Malformed('a tool call has no "name". Correct or remove the record')
    if not isinstance(arguments, str):
        arguments = _compact({} if arguments is None else arguments)
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return {**call, "id": str(identifier)} if identifier else call


def parsed(value: Any) -> Any:
    """Logs and tables often hold a JSON object or list as a string."""
    if isinstance(value, str) and value.lstrip()[:1] in ("{", "["):
        try:
            return json.loads(value, strict=False)
        except (ValueError, RecursionError):
            pass
    return value


def tools_of(tools: object, losses: Losses) -> list[dict[str, Any]]:
    found = []
    for tool in _listed(parsed(tools)):
        function = (tool.get("function") or tool) if isinstance(tool, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            losses.unread.add("tools that are not functions", len(_compact(tool)))
            continue
        described = {
            "name": function["name"],
            "description": str(function.get("description") or ""),
            "parameters": parsed(function.get("parameters") or function.get("input_schema")) or {},
        }
        if function.get("defer_loading", tool.get("defer_loading")):
            described["defer_loading"] = True
        found.append({"type": "function", "function": described})
    return found


def messages_of(items: list[Any], losses: Losses) -> list[Message]:
    messages: list[Message] = []
    for number, item in enumerate(items, 1):
        if isinstance(item, dict) and isinstance(item.get("role") or item.get("from"), str):
            *results, message = _message(item, losses)
            messages += results
            if item.get("type") == "message" and message["role"] == "assistant":
                _continue_turn(messages, message)
            elif not results or message["content"] or len(message) > 2:
                messages.append(message)
        elif isinstance(item, dict) and isinstance(item.get("type"), str):
            _add_item(messages, item, losses)
        else:
            raise Malformed(
                f'the model\'s chat template needs a "role" in each message, and message {number} '
                "has none. Correct or remove the record"
            )
    return messages


def _message(item: dict[str, Any], losses: Losses) -> list[Message]:
    """The tool results that it carries, and then the message itself."""
    written, content = item.get("role") or item["from"], item.get("content")
    role = written.strip().lower()
    content = item.get("value") if content is None else content
    calls = [*_listed(parsed(item.get("tool_calls"))), *_listed(item.get("function_call"))]
    if role == "function_call" and isinstance(call := parsed(content), dict) and "name" in call:
        calls, content = [call], None
    parts = _Parts(losses)
    parts.calls += map(_call, calls)
    parts.thoughts += _reasoning(item, losses)
    message = {
        "role": _ROLES.get(role, written),
        "content": parts.read(content or item.get("refusal")),
    }
    if content == 0:  # a tool's answer, though Python holds it false
        message["content"] = _compact(content)
    if reasoning := "\n".join(parts.thoughts):
        message["reasoning_content"] = reasoning
    message |= {key: str(item[key]) for key in ("name", "tool_call_id") if item.get(key)}
    if parts.calls:
        message["tool_calls"] = parts.calls
    for key, kind in (("images", "image"), ("audio", "audio")):
        losses.not_text.add(kind, len(_listed(item.get(key))))
    others = [item[key] for key in item.keys() - _READ] + [content and item.get("refusal")]
    losses.unread.add("other fields of messages", prose_in(others))
    return [*parts.results, message]


def _reasoning(item: dict[str, Any], losses: Losses) -> list[str]:
    """Gateways repeat it under several names."""
    found = [item[key] for key in _REASONING if item.get(key)] or item.get("reasoning_details")
    thoughts = _Parts(losses)
    return list(dict.fromkeys(filter(None, map(thoughts.flat, _listed(found)))))


def _call(call: object) -> dict[str, Any]:
    outer = call if isinstance(call, dict) else {}
    inner = outer.get("function") or outer.get("custom") or outer
    inner = inner if isinstance(inner, dict) else {}
    arguments = next((inner[key] for key in ("arguments", "input", "args") if key in inner), None)
    return call_of(inner.get("name"), arguments, outer.get("call_id") or outer.get("id"))


def _add_item(messages: list[Message], item: dict[str, Any], losses: Losses) -> None:
    """The Responses API spreads one turn over several items."""
    parts, turn = _Parts(losses), {"role": "assistant", "content": ""}
    if item["type"] in _CALL_ITEMS:
        _continue_turn(messages, {**turn, "tool_calls": [_call(item)]})
    elif item["type"] in _RESULT_ITEMS:
        messages.append(parts.result(item.get("output"), item.get("call_id")))
    elif item["type"] == "reasoning":
        if item.get("content"):
            losses.unread.add("summaries of reasoning", prose_in(item.get("summary")))
        if reasoning := parts.flat(item.get("content") or item.get("summary")):
            _continue_turn(messages, {**turn, "reasoning_content": reasoning})
        else:
            losses.not_text.add("hidden reasoning")
    else:
        losses.add_part(item["type"], item)


def _continue_turn(messages: list[Message], more: Message) -> None:
    """A turn is reasoning, then content, then calls. What is out of that order starts another."""
    last = messages[-1] if messages else {}
    answered = last.get("content") or last.get("tool_calls")
    if last.get("role") != "assistant" or (answered and "tool_calls" not in more):
        messages.append(more)
        return
    for key, value in more.items():
        if key != "role" and value:
            earlier = last.get(key)
            gap = "\n" if isinstance(value, str) else []
            last[key] = earlier + gap + value if earlier else value


class _Parts:
    """Sorts typed parts into text, reasoning, calls and results, and counts the rest."""

    def __init__(self, losses: Losses) -> None:
        self._losses = losses
        self.thoughts: list[str] = []
        self.calls: list[dict[str, Any]] = []
        self.results: list[Message] = []

    def read(self, content: object) -> str | list[dict[str, str]]:
        if content is None or isinstance(content, str):
            return content or ""
        parts = _listed(content)
        if not all(map(_is_part, parts)):  # data, as a tool may answer
            return _compact(content)
        texts = (self._text(part) for part in parts)
        return [{"type": "text", "text": text} for text in texts if text is not None] or ""

    def flat(self, content: object) -> str:
        return text_of(self.read(content))

    def result(self, content: object, call: object) -> Message:
        message = {"role": "tool", "content": self.read(content)}
        return {**message, "tool_call_id": str(call)} if call else message

    def _text(self, part: str | dict[str, Any]) -> str | None:
        if isinstance(part, str):
            return part
        kind = part.get("type")
        if kind in ("thinking", "reasoning"):
            self.thoughts.append(self.flat(part.get(kind) or part.get("text")))
        elif kind == "tool_use":
            self.calls.append(_call(part))
        elif kind == "tool_result":
            self.results.append(self.result(part.get("content"), part.get("tool_use_id")))
        elif isinstance(text := part.get("refusal" if kind == "refusal" else "text"), str):
            return text
        else:
            self._losses.add_part(str(kind), part)
        return None


def _is_part(part: object) -> bool:
    keys = ("type", "text")
    return isinstance(part, str) or (isinstance(part, dict) and any(key in part for key in keys))


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value] if value else []


def _compact(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=str)
