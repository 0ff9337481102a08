"""Convert chat messages and tool definitions from clients' formats to a chat template's input.

The formats read are OpenAI's Chat Completions and Responses, Anthropic's Messages, ShareGPT, and
ChatGPT's export. The result is a subset of Chat Completions:

    message: role, content, and optionally reasoning_content, name, tool_call_id, tool_calls
    content: a string, or a list of {"type": "text", "text": ...}
    call:    {"type": "function", "function": {"name": ..., "arguments": a string}, "id": ...}
"""

import contextlib
import json
from dataclasses import dataclass, field
from typing import Any

from ggufkit.errors import InputError
from ggufkit.text.omissions import Omissions, prose_length

Json = dict[str, Any]

_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    **dict.fromkeys(("gpt", "model", "function_call"), "assistant"),
    **dict.fromkeys(("function", "observation", "function_response"), "tool"),
    "human": "user",
}
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_KNOWN_KEYS = {
    *("role", "from", "content", "value", "refusal", "name", "images", "audio"),
    *("tool_call_id", "tool_calls", "function_call", "reasoning_details", *_REASONING_KEYS),
}
_MALFORMED_REMEDY = "Correct or remove the record"


class MalformedRecord(InputError):
    """A record cannot be read. The code that catches this adds the record's file and line."""


def nesting_error(location: str) -> InputError:
    return InputError(f"{location}: it is nested too deeply", "Correct or remove it")


@dataclass(frozen=True)
class Conversation:
    messages: list[Json]
    tools: list[Json] = field(default_factory=list)
    variables: Json = field(default_factory=dict)  # for the template, such as enable_thinking


def text_of(content: str | list[Json]) -> str:
    return content if isinstance(content, str) else "\n".join(part["text"] for part in content)


def parse_if_json(value: Any) -> Any:
    """Parse a string that holds a JSON object or array. Return any other value unchanged."""
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(value, strict=False)
    return value


def tool_call(name: object, arguments: object, identifier: object) -> Json:
    if not isinstance(name, str):
        raise MalformedRecord('a tool call has no "name"', _MALFORMED_REMEDY)
    if not isinstance(arguments, str):
        arguments = _to_json({} if arguments is None else arguments)
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return {**call, "id": str(identifier)} if identifier else call


def convert_tools(tools: object, omitted: Omissions) -> list[Json]:
    """Convert a request's function definitions, and count any other tools as omitted."""
    converted = []
    for tool in _as_list(parse_if_json(tools)):
        function = (tool.get("function") or tool) if isinstance(tool, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            omitted.unread.add("tools that are not functions", len(_to_json(tool)))
            continue
        schema = function.get("parameters") or function.get("input_schema")
        definition = {
            "name": function["name"],
            "description": str(function.get("description") or ""),
            "parameters": parse_if_json(schema) or {},
        }
        if function.get("defer_loading", tool.get("defer_loading")):
            definition["defer_loading"] = True
        converted.append({"type": "function", "function": definition})
    return converted


def convert_messages(items: list[Any], omitted: Omissions) -> list[Json]:
    """Convert a request's messages, or its Responses API items, to a chat template's messages."""
    messages: list[Json] = []
    for number, item in enumerate(items, 1):
        if isinstance(item, dict) and isinstance(item.get("role") or item.get("from"), str):
            _add_message(messages, item, omitted)
        elif isinstance(item, dict) and isinstance(item.get("type"), str):
            _add_responses_item(messages, item, omitted)
        else:
            cause = 'the model\'s chat template needs a "role" in each message'
            raise MalformedRecord(f"{cause}, and message {number} has none", _MALFORMED_REMEDY)
    return messages


def _add_message(messages: list[Json], item: Json, omitted: Omissions) -> None:
    """Append a converted message. Its `tool_result` parts become tool messages before it."""
    logged_role = item.get("role") or item["from"]
    role = logged_role.strip().lower()
    content = item.get("value") if item.get("content") is None else item["content"]
    calls = _as_list(parse_if_json(item.get("tool_calls"))) + _as_list(item.get("function_call"))
    if role == "function_call":  # ShareGPT stores the call as the message's content.
        call = parse_if_json(content)
        if isinstance(call, dict) and "name" in call:
            calls, content = [call], None
    parts = _ContentReader(omitted, _reasoning_of(item, omitted), list(map(_convert_call, calls)))
    message: Json = {"role": _ROLES.get(role, logged_role)}
    # A tool's result may be 0 or false, which is not empty.
    message["content"] = parts.read(content if content or content == 0 else item.get("refusal"))
    if reasoning := "\n".join(parts.reasoning):
        message["reasoning_content"] = reasoning
    message |= {key: str(item[key]) for key in ("name", "tool_call_id") if item.get(key)}
    if parts.calls:
        message["tool_calls"] = parts.calls

    omitted.not_text.add("image", len(_as_list(item.get("images"))))
    omitted.not_text.add("audio", len(_as_list(item.get("audio"))))
    unread = [item[key] for key in item.keys() - _KNOWN_KEYS] + [content and item.get("refusal")]
    omitted.unread.add("other fields of messages", prose_length(unread))

    messages += parts.results
    if item.get("type") == "message" and message["role"] == "assistant":
        _extend_turn(messages, message)
    elif not parts.results or message["content"] or message.keys() - {"role", "content"}:
        messages.append(message)  # A message that only carried tool results is dropped.


def _reasoning_of(item: Json, omitted: Omissions) -> list[str]:
    """Return a message's distinct reasoning texts. Gateways repeat them under several keys."""
    found = [item[key] for key in _REASONING_KEYS if item.get(key)] or item.get("reasoning_details")
    texts = (_ContentReader(omitted).read_text(each) for each in _as_list(found))
    return list(dict.fromkeys(filter(None, texts)))


def _convert_call(call: object) -> Json:
    outer = call if isinstance(call, dict) else {}
    inner = outer.get("function") or outer.get("custom") or outer
    inner = inner if isinstance(inner, dict) else {}
    arguments = next((inner[key] for key in ("arguments", "input", "args") if key in inner), None)
    return tool_call(inner.get("name"), arguments, outer.get("call_id") or outer.get("id"))


def _add_responses_item(messages: list[Json], item: Json, omitted: Omissions) -> None:
    """Append a Responses API item. That API splits one assistant turn into several items."""
    parts, turn = _ContentReader(omitted), {"role": "assistant", "content": ""}
    if item["type"] in ("function_call", "custom_tool_call"):
        _extend_turn(messages, {**turn, "tool_calls": [_convert_call(item)]})
    elif item["type"] in ("function_call_output", "custom_tool_call_output"):
        messages.append(parts.read_result(item.get("output"), item.get("call_id")))
    elif item["type"] == "reasoning":
        if item.get("content"):
            omitted.unread.add("summaries of reasoning", prose_length(item.get("summary")))
        if reasoning := parts.read_text(item.get("content") or item.get("summary")):
            _extend_turn(messages, {**turn, "reasoning_content": reasoning})
        else:
            omitted.not_text.add("hidden reasoning")
    else:
        omitted.add_part(item["type"], item)


def _extend_turn(messages: list[Json], more: Json) -> None:
    """Merge `more` into the last message if it continues that assistant turn, or else append it.

    A turn is reasoning, then content, then tool calls. So after content or a call, only further
    calls continue it.
    """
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


@dataclass
class _ContentReader:
    """Extracts the text of a message's content, and collects its reasoning and tool parts."""

    omitted: Omissions
    reasoning: list[str] = field(default_factory=list)
    calls: list[Json] = field(default_factory=list)
    results: list[Json] = field(default_factory=list)

    def read(self, content: object) -> str | list[Json]:
        if content is None or isinstance(content, str):
            return content or ""
        if content == 0 or not all(map(_is_part, _as_list(content))):
            return _to_json(content)  # A tool's result may be any JSON value.
        texts = map(self._read_part, _as_list(content))
        return [{"type": "text", "text": text} for text in texts if text is not None] or ""

    def read_text(self, content: object) -> str:
        return text_of(self.read(content))

    def read_result(self, content: object, call_id: object) -> Json:
        message = {"role": "tool", "content": self.read(content)}
        return {**message, "tool_call_id": str(call_id)} if call_id else message

    def _read_part(self, part: str | Json) -> str | None:
        """Return a content part's text, or collect or count a part of another type."""
        if isinstance(part, str):
            return part
        kind = part.get("type")
        if kind in ("thinking", "reasoning"):
            self.reasoning.append(self.read_text(part.get(kind) or part.get("text")))
        elif kind == "tool_use":
            self.calls.append(_convert_call(part))
        elif kind == "tool_result":
            self.results.append(self.read_result(part.get("content"), part.get("tool_use_id")))
        elif isinstance(text := part.get("refusal" if kind == "refusal" else "text"), str):
            return text
        else:
            self.omitted.add_part(str(kind), part)
        return None


def _is_part(part: object) -> bool:
    return isinstance(part, str) or (isinstance(part, dict) and ("type" in part or "text" in part))


def _as_list(value: Any) -> list[Any]:
    if isinstance(value, list):
        return value
    return [value] if value else []


def _to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=str)


# In ChatGPT's export, a conversation's `mapping` is a tree, which branches where a question was
# edited or an answer regenerated. `current_node` is the leaf of the branch that was displayed.


def is_chatgpt_export(record: Json) -> bool:
    nodes = record.get("mapping")
    if not isinstance(nodes, dict) or not all(isinstance(node, dict) for node in nodes.values()):
        return False
    return "current_node" in record or any("message" in node for node in nodes.values())


def take_chatgpt_messages(record: Json, omitted: Omissions) -> list[Json]:
    """Remove the tree from an exported conversation, and return its current branch's messages."""
    nodes = record.pop("mapping")
    try:
        key, branch = record.get("current_node"), []
        if key not in nodes:
            key = _newest_leaf(nodes)
        while node := nodes.pop(key, None):
            branch.append(node.get("message"))
            key = node.get("parent")
        others = [(node.get("message") or {}).get("content") for node in nodes.values()]
        omitted.unread.add("branches that were abandoned", prose_length(others))
        items, calls = [], 0
        for message in filter(None, reversed(branch)):
            if item := _chatgpt_item(message, omitted):
                calls += item["type"] == "function_call"
                if calls and item["type"].startswith("function_call"):
                    item["call_id"] = f"call{calls:05}"
                items.append(item)
    except (AttributeError, KeyError, TypeError):
        cause = 'its "mapping" is not that of a ChatGPT export'
        raise MalformedRecord(cause, _MALFORMED_REMEDY) from None
    return convert_messages(items, omitted)


def _newest_leaf(nodes: dict[str, Json]) -> str | None:
    def time(key: str) -> Any:
        return (nodes[key].get("message") or {}).get("create_time") or 0

    parents = {node.get("parent") for node in nodes.values()}
    return max((key for key in reversed(nodes) if key not in parents), key=time, default=None)


def _chatgpt_item(message: Json, omitted: Omissions) -> Json | None:
    """Convert a ChatGPT export's message to a Responses API item, or to None if it is empty."""
    role, content = message["author"]["role"], message.get("content") or {}
    text = _take_chatgpt_text(content, omitted)
    omitted.unread.add("ChatGPT's own notes", prose_length(content))
    attachments = (message.get("metadata") or {}).get("attachments") or ()
    # An attached image is also a content part, and has been counted as that.
    omitted.not_text.add("file", sum("image" not in str(f.get("mime_type")) for f in attachments))
    if role == "tool":
        return {"type": "function_call_output", "output": text}
    if not text:
        return None
    if content.get("content_type") == "thoughts":
        return {"type": "reasoning", "content": text}
    if role == "assistant" and (recipient := message.get("recipient") or "all") != "all":
        return {"type": "function_call", "name": recipient, "arguments": text}
    if content.get("content_type") in ("user_editable_context", "model_editable_context"):
        role = "system"  # custom instructions
    return {"type": "message", "role": role, "content": text}


def _take_chatgpt_text(content: Json, omitted: Omissions) -> str:
    keys = ("text", "result", "user_profile", "user_instructions", "model_set_context")
    texts = [content.pop(key, None) for key in keys]
    texts += (thought.pop("content", None) for thought in content.get("thoughts") or ())
    for part in filter(None, content.pop("parts", None) or ()):
        if isinstance(part, str):
            texts.append(part)
        elif "text" in part:  # speech, transcribed
            texts.append(part["text"])
        else:
            omitted.add_part(str(part.get("content_type")), part)
    return "\n".join(filter(None, texts))
