"""Extract the texts and conversations from the JSON records of a data set or an API log.

A record holds a text, a request to a model, a reply, or a request with its reply; docs/corpora.md
lists the forms. The `_take_*` functions remove what they read from the record, so that the fields
that are left can be reported as unread.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from ggufkit.errors import InputError
from ggufkit.job import Job
from ggufkit.text.memory import rendering_memory, require_record_memory
from ggufkit.text.messages import (
    Conversation,
    Json,
    MalformedRecord,
    convert_messages,
    convert_tools,
    is_chatgpt_export,
    nesting_error,
    parse_if_json,
    take_chatgpt_messages,
)
from ggufkit.text.omissions import Omissions, prose_length
from ggufkit.units import MIB

Record = tuple[str, Any]  # its location, such as "log.jsonl, line 3", and its JSON value

_TEXT_FIELDS = ("text", "content")
_CHAT_FIELDS = ("messages", "conversations", "conversation")
DEFAULT_FIELDS = _TEXT_FIELDS + _CHAT_FIELDS
# A log may wrap a request or a reply in up to `_MAX_DEPTH` of these keys.
_REQUEST_KEYS = ("request", "request_body", "body", "kwargs", "input", "inputs", "payload")
_REPLY_KEYS = ("response", "response_body", "body", "output", "outputs", "completion", "message")
_MAX_DEPTH = 3
# The fields of instruction-tuning data sets such as Alpaca, Dolly, OpenOrca and GSM8K.
_TASK_FIELDS = ("instruction", "question", "prompt", "input")
_ANSWER_FIELDS = ("output", "response", "answer")
# Every chunk of a streamed reply repeats these keys' values.
_NOT_APPENDED = ("role", "id", "type", "name", "finish_reason")
_MAX_PENDING_BYTES = 32 * MIB  # A larger request is not kept to wait for its reply.


class Prompt(str):
    """A raw completion prompt. Unlike in plain text, the control tokens in it are parsed."""


@dataclass
class _Exchange:
    """The request and the reply found in one record. Plain text is stored as a request."""

    request: str | Conversation | None = None
    reply: str | list[Any] | None = None  # a completion's text, or messages

    def awaits_reply(self) -> bool:
        if self.reply is not None or not isinstance(self.request, Conversation):
            return False
        return bool(self.request.messages) and self.request.messages[-1]["role"] != "assistant"

    def document(self, omitted: Omissions) -> str | Conversation:
        """Join the request and reply, as a conversation if either has messages, else as text."""
        request, reply = self.request, self.reply
        if not isinstance(request, Conversation):
            if not isinstance(reply, list):
                text = (request or "") + (reply or "")
                return Prompt(text) if isinstance(request, Prompt) else text
            omitted.lone_replies += request is None
            request = Conversation([{"role": "user", "content": request or ""}])
        if reply:
            turn = [{"role": "assistant", "content": reply}] if isinstance(reply, str) else reply
            request.messages.extend(convert_messages(turn, omitted))
        return request


def read_documents(
    records: Iterable[Record], field: str | None, omitted: Omissions, job: Job
) -> Iterator[tuple[str, str | Conversation]]:
    """Yield the location and the text or conversation of each document in `records`.

    `field` is the value of --field, or None to detect each record's form. A request with no reply
    is joined with the next record if that is a reply with no request.
    """
    pending: _Exchange | None = None
    location = start = ""
    try:
        for location, record in records:
            size = rendering_memory(record)
            require_record_memory(size, location, job)
            exchange = _take_exchange(record, field, omitted)
            if pending and exchange.request is None and exchange.reply is not None:
                exchange.request = pending.request
            else:
                if pending:
                    yield start, pending.document(omitted)
                start = location
            pending = exchange if exchange.awaits_reply() and size <= _MAX_PENDING_BYTES else None
            if not pending:
                yield start, exchange.document(omitted)
            del record, exchange  # Free them before the next record is parsed.
        if pending:
            yield start, pending.document(omitted)
    except MalformedRecord as error:
        raise InputError(f"{location}: {error.cause}", error.remedy) from None
    except RecursionError:
        raise nesting_error(location) from None


def is_known_record(record: Json, field: str | None) -> bool:
    """Return whether `read_documents` can read a JSON object. This may remove fields from it."""
    if record.keys() & ([field] if field else DEFAULT_FIELDS):
        return True
    try:
        exchange = _take_exchange(record, field, Omissions())
    except MalformedRecord:
        return False
    return bool(field) or exchange != _Exchange()


def _take_exchange(record: object, field: str | None, omitted: Omissions) -> _Exchange:
    """Read one record, and count its unread fields. Raise MalformedRecord if it has no text."""
    if isinstance(record, str):
        return _Exchange(record)
    if isinstance(record, list) and not field and all(isinstance(each, dict) for each in record):
        record = {"messages": record}
    keys = []
    if isinstance(record, dict):
        keys = list(record)[:8]
        exchange = _take_field(record, field, omitted) if field else _take_any_form(record, omitted)
        if exchange:
            for key, value in record.items():
                omitted.unread.add(f'the field "{key[:40]}"', prose_length(value))
            return exchange
    cause = f"the record has no text under {field or ' or '.join(DEFAULT_FIELDS)}"
    cause += f"; it has {', '.join(keys)}" if keys else ""
    raise MalformedRecord(cause, "Name the text's field with --field, with dots if it is nested")


def _take_field(parent: Any, path: str, omitted: Omissions) -> _Exchange | None:
    """Read the value at a path such as `turns.0.text`, or return None if there is no such text.

    A key that is the whole path, dots included, takes precedence over nested keys.
    """
    step, _, rest = (path, "", "") if path in parent else path.partition(".")
    key: Any = int(step) if isinstance(parent, list) and step.isdecimal() else step
    try:
        value = parent[key]
    except (KeyError, IndexError, TypeError):
        return None
    if value is None:
        return _Exchange()
    if rest:
        parent[key] = value = parse_if_json(value)
        return _take_field(value, rest, omitted) if isinstance(value, dict | list) else None
    if isinstance(value, dict):
        return _take_any_form(value, omitted, wrapped=True)
    if not isinstance(value, str | list):
        return None
    parent[key] = None
    if isinstance(value, str):
        messages = parse_if_json(value) if value.startswith("[") else None
        if not _are_messages(messages):
            return _Exchange(value)
        value = messages
    return _Exchange(_take_conversation(value, parent if isinstance(parent, dict) else {}, omitted))


def _take_any_form(record: Json, omitted: Omissions, wrapped: bool = False) -> _Exchange | None:
    """Read a record in any of the supported forms, or return None if it matches none.

    A data set may use keys such as "prompt" or "output" for other things, so an object needs
    further evidence, such as a "model" key, to count as an API request or reply. That is waived if
    it is `wrapped`: found under a key such as "request", or named by --field.
    """
    if is_chatgpt_export(record):
        return _Exchange(Conversation(take_chatgpt_messages(record, omitted)))
    if "tokens_predicted" in record and isinstance(record.get("prompt"), str):
        # This is a reply from llama-server's /completion, which repeats the prompt.
        return _Exchange(Prompt(record.pop("prompt")), str(record.pop("content", "")))
    if _is_structured_message(record):
        message = _take_all(record)
        if message["role"] == "assistant":
            return _Exchange(reply=[message])
        return _Exchange(Conversation(convert_messages([message], omitted)))
    for field in _TEXT_FIELDS:
        if isinstance(record.get(field), str | list):
            return _take_field(record, field, omitted)
    return _take_instruction(record, omitted, wrapped) or _take_api_call(record, omitted, wrapped)


def _is_structured_message(record: Json) -> bool:
    """Return whether a record is a single message with content parts, tool calls or reasoning.

    A message with only a role and a string is read as plain text instead.
    """
    if not isinstance(record.get("role"), str) or record.keys() & {"text", *_CHAT_FIELDS}:
        return False
    extras = ("tool_calls", "function_call", "reasoning_content", "reasoning")
    return isinstance(record.get("content"), list) or any(map(record.get, extras))


def _take_instruction(record: Json, omitted: Omissions, wrapped: bool) -> _Exchange | None:
    """Read an instruction-tuning record (task, optional input, answer), or return None."""
    strings = {key for key, value in record.items() if isinstance(value, str)}
    if "instruction" not in strings:  # The other field names may belong to an API log instead.
        if wrapped or _find_nested(record, _REQUEST_KEYS, _is_request):
            return None
        if _find_nested(record, _REPLY_KEYS, _is_reply):
            return None
    if {"prompt", "completion"} <= strings:
        return _Exchange(record.pop("prompt"), record.pop("completion"))
    task = next((key for key in _TASK_FIELDS if key in strings), None)
    answer = next((key for key in _ANSWER_FIELDS if key in strings), None)
    if not task or not answer:
        return None
    asked = [record.pop(key) for key in dict.fromkeys((task, "input", "context")) if key in strings]
    turns = [("\n\n".join(filter(None, asked)), record.pop(answer))]
    history = record.get("history")  # earlier questions and answers, as LLaMA-Factory lists them
    if isinstance(history, list) and all(isinstance(t, list) and len(t) == 2 for t in history):
        turns = record.pop("history") + turns
    items = []
    for question, reply in turns:
        items += [{"role": "user", "content": question}, {"role": "assistant", "content": reply}]
    if "system_prompt" in strings and not record.get("system"):
        record["system"] = record.pop("system_prompt")
    return _Exchange(_take_conversation(items, record, omitted))


def _take_api_call(record: Json, omitted: Omissions, wrapped: bool) -> _Exchange | None:
    """Read a logged API request, its reply, or both. Return None if the record has neither."""

    def failed() -> bool:
        return bool(_find_nested(record, _REPLY_KEYS, lambda value, _: bool(value.get("error"))))

    exchange = _Exchange()
    if request := _find_nested(record, _REQUEST_KEYS, _is_request, wrapped):
        exchange.request = _take_request(request, omitted)
    if reply := _find_nested(record, _REPLY_KEYS, _is_reply, wrapped):
        exchange.reply = _take_reply(reply)
    elif request is not None and isinstance(record.get("response"), str) and not failed():
        exchange.reply = record.pop("response")
    if exchange != _Exchange():
        return exchange
    if failed() or {"request", "response"} <= record.keys():
        omitted.not_text.add("request that failed or has no text")
        return exchange
    is_null = any(field in record and record[field] is None for field in DEFAULT_FIELDS)
    return exchange if is_null else None


def _find_nested(
    value: Json,
    keys: tuple[str, ...],
    test: Callable[[Json, bool], bool],  # takes an object, and whether it is wrapped
    wrapped: bool = False,
    depth: int = 0,
) -> Json | None:
    """Return `value` if it passes `test`, or else the first object that does under any of `keys`.

    This may change `value`: an object that was stored as a JSON string, or as the chunks of a
    streamed API reply, is replaced by its parsed form.
    """
    if test(value, wrapped):
        return value
    for key in keys:
        if key in value and depth < _MAX_DEPTH:
            inner = _join_if_stream(parse_if_json(value[key]))
            found = isinstance(inner, dict) and _find_nested(inner, keys, test, True, depth + 1)
            if found:
                value[key] = inner
                return found
    return None


def _take_all(parent: Json) -> Json:
    """Return a copy of an object and clear the original, to mark all its fields as read."""
    taken = dict(parent)
    parent.clear()
    return taken


# Requests


def _is_request(value: Json, wrapped: bool) -> bool:
    if any(isinstance(value.get(field), str | list) for field in _CHAT_FIELDS):
        return True
    has_prompt = isinstance(value.get("prompt", value.get("input")), str)
    return _are_messages(value.get("input")) or (has_prompt and (wrapped or "model" in value))


def _are_messages(value: object) -> bool:
    return isinstance(value, list) and any(
        isinstance(item, dict) and item.keys() & {"role", "from", "call_id"} for item in value
    )


def _take_request(request: Json, omitted: Omissions) -> str | Conversation | None:
    for field in _CHAT_FIELDS:
        if isinstance(request.get(field), str | list):
            if exchange := _take_field(request, field, omitted):
                return exchange.request
    if isinstance(request.get("prompt"), str):
        return Prompt(request.pop("prompt"))
    given = request.pop("input")
    items = [{"role": "user", "content": given}] if isinstance(given, str) else given
    return _take_conversation(items, request, omitted)


def _take_conversation(items: Any, request: Json, omitted: Omissions) -> Conversation:
    """Build a conversation from messages and their request's system prompt, tools and options."""
    for key in ("system", "instructions"):
        if isinstance(request.get(key), str | list) and (system := request.pop(key)):
            items = [{"role": "system", "content": system}, *items]
    tools = convert_tools(request.pop("tools", None) or request.pop("functions", None), omitted)
    variables = {}
    given = parse_if_json(request.pop("chat_template_kwargs", None))
    if isinstance(given, dict):
        variables = {name: value for name, value in given.items() if value is not None}
    effort = request.get("reasoning_effort")
    if not effort and isinstance(request.get("reasoning"), dict):
        effort = request["reasoning"].get("effort")
    if effort == "none":
        variables["enable_thinking"] = False
    elif effort:
        variables["reasoning_effort"] = effort
    return Conversation(convert_messages(items, omitted), tools, variables)


# Replies


def _is_reply(value: Json, wrapped: bool) -> bool:
    from_api = wrapped or "object" in value
    choices, output = value.get("choices"), value.get("output")
    if isinstance(choices, list) and choices and isinstance(first := choices[0], dict):
        return "message" in first or "delta" in first or (from_api and "text" in first)
    if isinstance(output, list) and from_api:
        return all(isinstance(item, dict) and "type" in item for item in output)
    if isinstance(value.get("content"), str) and (wrapped or "tokens_predicted" in value):
        return True
    return wrapped and value.get("role") == "assistant"


def _take_reply(reply: Json) -> str | list[Any]:
    """Remove and return a reply's text or messages. Only the first of its `choices` is read."""
    reply.pop("__verbose", None)  # llama-server's copy of the prompt and the reply
    if choices := reply.get("choices"):
        message = choices[0].pop("message", None) or choices[0].pop("delta", None)
        if isinstance(message, dict):
            return [{**message, "role": message.get("role") or "assistant"}]
        return str(choices[0].pop("text", None) or "")
    if isinstance(reply.get("output"), list):
        reply.pop("output_text", None)  # a client library's copy
        return list(reply.pop("output"))
    return [_take_all(reply)] if "role" in reply else str(reply.pop("content"))


def _join_if_stream(value: object) -> object:
    """Join server-sent events or a list of chunks into one reply. Return other values unchanged."""
    chunks = value
    if isinstance(value, str) and value.lstrip().startswith("data:"):
        events = (line[5:].strip() for line in value.lstrip().split("\n") if line[:5] == "data:")
        chunks = [parse_if_json(event) for event in events if event != "[DONE]"]
    if isinstance(chunks, list) and any(map(_choices_of, chunks)):
        return join_chunks(chunks)
    return value


def join_chunks(chunks: Iterable[object]) -> Json:
    """Join the chunks of a streamed Chat Completions reply into the complete reply."""
    reply: Json = {"object": "chat.completion", "other events": []}
    for chunk in chunks:
        if choices := _choices_of(chunk):
            _merge_delta(reply, {"choices": choices})
        else:
            reply["other events"].append(chunk)  # kept only to be reported as unread
    return reply


def _choices_of(chunk: object) -> list[Json]:
    choices = chunk.get("choices") if isinstance(chunk, dict) else None
    if not isinstance(choices, list):
        return []
    return [{"index": 0, **choice} for choice in choices if isinstance(choice, dict)]


def _merge_delta(whole: Json, delta: Json) -> None:
    """Merge a streamed delta into `whole`: append strings, and match list items by "index"."""
    for key, value in delta.items():
        earlier = whole.get(key)
        if not earlier or key == "logprobs":
            whole[key] = value if earlier is None else value or earlier
        elif type(value) is not type(earlier) or key in _NOT_APPENDED:
            continue
        elif isinstance(value, str):
            whole[key] += value
        elif isinstance(value, dict):
            _merge_delta(earlier, value)
        elif isinstance(value, list):
            for item in value:
                same = (each for each in earlier if _index(each) == _index(item))
                if _index(item) is not None and (match := next(same, None)):
                    _merge_delta(match, item)
                else:
                    earlier.append(item)


def _index(item: object) -> object:
    return item.get("index") if isinstance(item, dict) else None
