"""What one record holds: a text, a request to a model, a reply, or both of those.

What is read is taken out of the record, so that whatever remains in it can be counted.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ggufkit.text import chatgpt
from ggufkit.text.losses import Losses, prose_in
from ggufkit.text.messages import Conversation, Malformed, messages_of, parsed, tools_of
from ggufkit.text.replies import Reply, is_reply, take_reply, unstreamed

TEXT_FIELDS = ("text", "content")
CHAT_FIELDS = ("messages", "conversations", "conversation")
_REQUEST_KEYS = ("request", "request_body", "body", "kwargs", "input", "inputs", "payload")
_REPLY_KEYS = ("response", "response_body", "body", "output", "outputs", "completion", "message")
_DEPTH = 3  # of those keys around a request or a reply
# The fields of instruction sets: Alpaca's, Dolly's, OpenOrca's, GSM8K's and those made like them.
_TASKS = ("instruction", "question", "prompt", "input")
_MATERIALS = ("input", "context")
_ANSWERS = ("output", "response", "answer")
Json = dict[str, Any]


class Prompt(str):
    """Text that was sent to a model as it stands, so that its control tokens are meant."""


@dataclass
class Exchange:
    request: str | Conversation | None = None
    reply: Reply | None = None

    @property
    def unanswered(self) -> bool:
        if self.reply is not None or not isinstance(self.request, Conversation):
            return False
        return any(last["role"] != "assistant" for last in self.request.messages[-1:])

    def document(self, losses: Losses) -> str | Conversation:
        request, reply = self.request, self.reply
        if not isinstance(request, Conversation) and not isinstance(reply, list):
            text = (request or "") + (reply or "")
            return Prompt(text) if isinstance(request, Prompt) else text
        if not isinstance(request, Conversation):
            losses.lone_replies += request is None
            request = Conversation([{"role": "user", "content": request or ""}])
        if reply:
            turn = [{"role": "assistant", "content": reply}] if isinstance(reply, str) else reply
            request.messages.extend(messages_of(turn, losses))
        return request


def exchange_of(record: object, field: str | None, losses: Losses) -> Exchange:
    if isinstance(record, str):
        return Exchange(record)
    if isinstance(record, list) and not field and all(isinstance(each, dict) for each in record):
        record = {"messages": record}
    names = list(record)[:8] if isinstance(record, dict) else []
    if isinstance(record, dict):
        if exchange := _at(record, field, losses) if field else _usual(record, losses):
            for key, value in record.items():
                losses.unread.add(f'the field "{key[:40]}"', prose_in(value))
            return exchange
    raise Malformed(
        f"the record has no text under {field or ' or '.join(TEXT_FIELDS + CHAT_FIELDS)}"
        + (f"; it has {', '.join(names)}" if names else "")
        + ". Name the text's field with --field, with dots if it is nested"
    )


def holds_text(record: object, field: str | None) -> bool:
    """It may take the record apart."""
    if not isinstance(record, dict):
        return False
    if record.keys() & ({field} if field else {*TEXT_FIELDS, *CHAT_FIELDS}):
        return True
    try:
        exchange = exchange_of(record, field, Losses())
    except Malformed:
        return False
    return bool(field) or exchange != Exchange()


def _at(holder: Any, path: str, losses: Losses) -> Exchange | None:
    """A name that has a dot in it comes before a path."""
    step, _, rest = (path, "", "") if path in holder else path.partition(".")
    key: Any = int(step) if isinstance(holder, list) and step.isdecimal() else step
    try:
        value = holder[key]
    except (KeyError, IndexError, TypeError):
        return None
    if value is None:
        return Exchange()
    if rest:
        holder[key] = value = parsed(value)
        return _at(value, rest, losses) if isinstance(value, dict | list) else None
    if isinstance(value, dict):
        return _usual(value, losses, wrapped=True)
    if not isinstance(value, str | list):
        return None
    holder[key] = None
    if isinstance(value, str) and not _are_messages(value := _if_messages(value)):
        return Exchange(value)
    return Exchange(_conversation(value, holder if isinstance(holder, dict) else {}, losses))


def _usual(record: Json, losses: Losses, wrapped: bool = False) -> Exchange | None:
    if chatgpt.is_export(record):
        return Exchange(Conversation(messages_of(chatgpt.exported_items(record, losses), losses)))
    if "tokens_predicted" in record and isinstance(record.get("prompt"), str):  # llama-server's
        return Exchange(Prompt(record.pop("prompt")), str(record.pop("content", "")))
    if _is_rich_message(record):
        message = dict(record)
        record.clear()
        if message["role"] == "assistant":
            return Exchange(reply=[message])
        return Exchange(Conversation(messages_of([message], losses)))
    for field in TEXT_FIELDS:
        if isinstance(record.get(field), str | list):
            return _at(record, field, losses)
    if example := _example(record, wrapped, losses):
        return example
    request = _holder(record, _REQUEST_KEYS, _is_request, wrapped)
    exchange = Exchange(None if request is None else _take_request(request, losses))
    if (reply := _holder(record, _REPLY_KEYS, is_reply, wrapped)) is not None:
        exchange.reply = take_reply(reply)
    elif request is not None and isinstance(record.get("response"), str):
        exchange.reply = None if _is_failure(record) else record.pop("response")
    if exchange != Exchange():
        return exchange
    if _is_failure(record) or {"request", "response"} <= record.keys():
        losses.not_text.add("request that failed or has no text")
        return exchange
    empty = any(field in record and record[field] is None for field in TEXT_FIELDS + CHAT_FIELDS)
    return exchange if empty else None


def _example(record: Json, wrapped: bool, losses: Losses) -> Exchange | None:
    """A record of an instruction set, with its task, what it is to work on, and its answer."""
    texts = {key for key, value in record.items() if isinstance(value, str)}
    if "instruction" not in texts and (wrapped or _is_logged(record)):
        return None
    if {"prompt", "completion"} <= texts:
        return Exchange(record.pop("prompt"), record.pop("completion"))
    task, answer = (next(filter(texts.__contains__, keys), None) for keys in (_TASKS, _ANSWERS))
    if not task or not answer:
        return None
    asked = [record.pop(key) for key in dict.fromkeys((task, *_MATERIALS)) if key in texts]
    turns = [*_history(record), ("\n\n".join(filter(None, asked)), record.pop(answer))]
    items = [
        {"role": role, "content": content}
        for turn in turns
        for role, content in zip(("user", "assistant"), turn, strict=True)
    ]
    if "system_prompt" in texts and not record.get("system"):
        record["system"] = record.pop("system_prompt")
    return Exchange(_conversation(items, record, losses))


def _is_logged(record: Json) -> bool:
    """Whether it is or wraps a request or a reply, whatever other fields stand beside that."""
    found = _holder(record, _REQUEST_KEYS, _is_request, False)
    return found is not None or _holder(record, _REPLY_KEYS, is_reply, False) is not None


def _history(record: Json) -> list[Any]:
    """Earlier questions and answers, as LLaMA-Factory lists them."""
    turns = record.get("history")
    if isinstance(turns, list) and all(isinstance(each, list) and len(each) == 2 for each in turns):
        return list(record.pop("history"))
    return []


def _is_rich_message(record: Json) -> bool:
    """A table of messages that are nothing but text is read as text."""
    if not isinstance(record.get("role"), str) or record.keys() & {"text", *CHAT_FIELDS}:
        return False
    more = ("tool_calls", "function_call", "reasoning_content", "reasoning")
    return isinstance(record.get("content"), list) or any(map(record.get, more))


def _is_failure(record: Json) -> bool:
    def has_error(value: Json, _: bool) -> bool:
        return bool(value.get("error"))

    return _holder(record, _REPLY_KEYS, has_error, False) is not None


def _holder(
    value: Json, keys: tuple[str, ...], test: Callable[[Json, bool], bool], wrapped: bool,
    depth: int = _DEPTH,
) -> Json | None:  # fmt: skip
    """The object that passes the test: this one, or one that it wraps under `keys`."""
    if test(value, wrapped):
        return value
    for key in filter(value.__contains__, keys if depth else ()):
        if isinstance(inner := unstreamed(parsed(value[key])), dict):
            if (found := _holder(inner, keys, test, True, depth - 1)) is not None:
                value[key] = inner
                return found
    return None


def _is_request(value: Json, wrapped: bool) -> bool:
    if any(isinstance(value.get(field), str | list) for field in CHAT_FIELDS):
        return True
    sent = wrapped or "model" in value
    given = value.get("input")
    return _are_messages(given) or (sent and isinstance(value.get("prompt", given), str))


def _take_request(request: Json, losses: Losses) -> str | Conversation | None:
    for field in CHAT_FIELDS:
        if isinstance(request.get(field), str | list) and (found := _at(request, field, losses)):
            return found.request
    if isinstance(request.get("prompt"), str):
        return Prompt(request.pop("prompt"))
    given = request.pop("input")
    items = [{"role": "user", "content": given}] if isinstance(given, str) else given
    return _conversation(items, request, losses)


def _if_messages(text: str) -> Any:
    value = parsed(text) if text[:1] == "[" else text
    return value if _are_messages(value) else text


def _are_messages(value: object) -> bool:
    items = value if isinstance(value, list) else []
    return any(
        isinstance(item, dict) and item.keys() & {"role", "from", "call_id"} for item in items
    )


def _conversation(items: Any, request: Json, losses: Losses) -> Conversation:
    """With what stands beside the messages in a request."""
    for key in ("system", "instructions"):
        if isinstance(request.get(key), str | list) and (system := request.pop(key)):
            items = [{"role": "system", "content": system}, *items]
    tools = tools_of(request.pop("tools", None) or request.pop("functions", None), losses)
    given = parsed(request.pop("chat_template_kwargs", None))
    pairs = given.items() if isinstance(given, dict) else ()
    variables = {name: value for name, value in pairs if value is not None}
    reasoning = request.get("reasoning")
    effort = reasoning.get("effort") if isinstance(reasoning, dict) else None
    if effort := request.get("reasoning_effort") or effort:
        variables |= (
            {"enable_thinking": False} if effort == "none" else {"reasoning_effort": effort}
        )
    return Conversation(messages_of(items, losses), tools, variables)
