"""Find the texts and conversations in the records of a data set or a log.

A record holds a text, a request to a model, a reply, or a request with its reply. docs/corpora.md
lists the forms. Whatever is read is removed from the record, so that the rest can be reported.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from ggufkit.errors import InputError
from ggufkit.job import Job
from ggufkit.text.losses import Losses, prose_length
from ggufkit.text.memory import rendering_memory, require_record_memory
from ggufkit.text.messages import (
    Conversation,
    Json,
    MalformedRecord,
    convert_messages,
    convert_tools,
    is_chatgpt_export,
    parse_if_json,
    take_chatgpt_messages,
)
from ggufkit.units import MIB

Record = tuple[str, Any]  # its place, such as "log.jsonl, line 3", and its JSON value

_TEXT_FIELDS = ("text", "content")
_CHAT_FIELDS = ("messages", "conversations", "conversation")
USUAL_FIELDS = _TEXT_FIELDS + _CHAT_FIELDS
# A log may wrap a request or a reply in up to `_MAX_DEPTH` of these keys.
_REQUEST_KEYS = ("request", "request_body", "body", "kwargs", "input", "inputs", "payload")
_REPLY_KEYS = ("response", "response_body", "body", "output", "outputs", "completion", "message")
_MAX_DEPTH = 3
# The fields of instruction sets: Alpaca's, Dolly's, OpenOrca's, GSM8K's and those made like them.
_TASK_FIELDS = ("instruction", "question", "prompt", "input")
_ANSWER_FIELDS = ("output", "response", "answer")
_NOT_APPENDED = ("role", "id", "type", "name", "finish_reason")  # a stream's chunks repeat these
_MAX_HELD = 32 * MIB  # a larger request is not kept in memory for a reply that may follow


class Prompt(str):
    """Text that was sent to a model as it stands, so that its control tokens are parsed."""


@dataclass
class _Exchange:
    """What one record holds. A plain text counts as a request."""

    request: str | Conversation | None = None
    reply: str | list[Any] | None = None  # a completion's text, or messages

    def awaits_reply(self) -> bool:
        if self.reply is not None or not isinstance(self.request, Conversation):
            return False
        return bool(self.request.messages) and self.request.messages[-1]["role"] != "assistant"

    def document(self, losses: Losses) -> str | Conversation:
        """Join the request and the reply. The result is a conversation if either has messages."""
        request, reply = self.request, self.reply
        if not isinstance(request, Conversation):
            if not isinstance(reply, list):
                text = (request or "") + (reply or "")
                return Prompt(text) if isinstance(request, Prompt) else text
            losses.lone_replies += request is None
            request = Conversation([{"role": "user", "content": request or ""}])
        if reply:
            turn = [{"role": "assistant", "content": reply}] if isinstance(reply, str) else reply
            request.messages.extend(convert_messages(turn, losses))
        return request


def read_documents(
    records: Iterable[Record], field: str | None, losses: Losses, job: Job
) -> Iterator[tuple[str, str | Conversation]]:
    """Yield each text or conversation, with the place where it starts.

    A request without a reply is held back, since the next record may be its reply.
    """
    held: _Exchange | None = None
    place = start = ""
    try:
        for place, record in records:
            require_record_memory(size := rendering_memory(record), place, job)
            exchange = _take_exchange(record, field, losses)
            if held and exchange.request is None and exchange.reply is not None:
                exchange.request = held.request
            else:
                if held:
                    yield start, held.document(losses)
                start = place
            held = exchange if exchange.awaits_reply() and size <= _MAX_HELD else None
            if not held:
                yield start, exchange.document(losses)
            del record, exchange  # before the next is parsed
        if held:
            yield start, held.document(losses)
    except MalformedRecord as error:
        raise InputError(f"{place}: {error.cause}", error.remedy) from None
    except RecursionError:
        raise InputError(f"{place}: it is nested too deeply", "Correct or remove it") from None


def holds_text(record: Json, field: str | None) -> bool:
    """Return whether a JSON object is a record of a known form. This may take the object apart."""
    if record.keys() & ([field] if field else USUAL_FIELDS):
        return True
    try:
        exchange = _take_exchange(record, field, Losses())
    except MalformedRecord:
        return False
    return bool(field) or exchange != _Exchange()


def _take_exchange(record: object, field: str | None, losses: Losses) -> _Exchange:
    if isinstance(record, str):
        return _Exchange(record)
    if isinstance(record, list) and not field and all(isinstance(each, dict) for each in record):
        record = {"messages": record}
    keys = []
    if isinstance(record, dict):
        keys = list(record)[:8]
        exchange = _take_field(record, field, losses) if field else _take_any(record, losses)
        if exchange:
            for key, value in record.items():
                losses.unread.add(f'the field "{key[:40]}"', prose_length(value))
            return exchange
    cause = f"the record has no text under {field or ' or '.join(USUAL_FIELDS)}"
    cause += f"; it has {', '.join(keys)}" if keys else ""
    raise MalformedRecord(cause, "Name the text's field with --field, with dots if it is nested")


def _take_field(holder: Any, path: str, losses: Losses) -> _Exchange | None:
    """Read the value at a dotted path. A key that has the dots in its name is preferred."""
    step, _, rest = (path, "", "") if path in holder else path.partition(".")
    key: Any = int(step) if isinstance(holder, list) and step.isdecimal() else step
    try:
        value = holder[key]
    except (KeyError, IndexError, TypeError):
        return None
    if value is None:
        return _Exchange()
    if rest:
        holder[key] = value = parse_if_json(value)
        return _take_field(value, rest, losses) if isinstance(value, dict | list) else None
    if isinstance(value, dict):
        return _take_any(value, losses, wrapped=True)
    if not isinstance(value, str | list):
        return None
    holder[key] = None
    if isinstance(value, str):
        messages = parse_if_json(value) if value.startswith("[") else None
        if not _are_messages(messages):
            return _Exchange(value)
        value = messages
    return _Exchange(_take_conversation(value, holder if isinstance(holder, dict) else {}, losses))


def _take_any(record: Json, losses: Losses, wrapped: bool = False) -> _Exchange | None:
    """Read a record of any known form, or return None if it has none of them.

    A data set may use the keys of requests and replies for other things. So an object needs clearer
    signs to pass for one, unless it is `wrapped` in a key such as "request" or named by --field.
    """
    if is_chatgpt_export(record):
        return _Exchange(Conversation(take_chatgpt_messages(record, losses)))
    if "tokens_predicted" in record and isinstance(record.get("prompt"), str):  # llama-server's
        return _Exchange(Prompt(record.pop("prompt")), str(record.pop("content", "")))
    if _is_structured_message(record):
        message = _take_all(record)
        if message["role"] == "assistant":
            return _Exchange(reply=[message])
        return _Exchange(Conversation(convert_messages([message], losses)))
    for field in _TEXT_FIELDS:
        if isinstance(record.get(field), str | list):
            return _take_field(record, field, losses)
    return _take_instruction(record, losses, wrapped) or _take_logged(record, losses, wrapped)


def _is_structured_message(record: Json) -> bool:
    """Return whether a record is one message with parts, calls or reasoning. Others are text."""
    if not isinstance(record.get("role"), str) or record.keys() & {"text", *_CHAT_FIELDS}:
        return False
    extras = ("tool_calls", "function_call", "reasoning_content", "reasoning")
    return isinstance(record.get("content"), list) or any(map(record.get, extras))


def _take_instruction(record: Json, losses: Losses, wrapped: bool) -> _Exchange | None:
    """Read a record of an instruction set: a task, what it is to work on, and its answer."""
    strings = {key for key, value in record.items() if isinstance(value, str)}
    if "instruction" not in strings:  # then a logged request or reply comes first
        if wrapped or _find(record, _REQUEST_KEYS, _is_request):
            return None
        if _find(record, _REPLY_KEYS, _is_reply):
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
    return _Exchange(_take_conversation(items, record, losses))


def _take_logged(record: Json, losses: Losses, wrapped: bool) -> _Exchange | None:
    """Read a record that is, or wraps, a request to an API, its reply, or both."""

    def failed() -> bool:
        return bool(_find(record, _REPLY_KEYS, lambda value, _: bool(value.get("error"))))

    exchange = _Exchange()
    if request := _find(record, _REQUEST_KEYS, _is_request, wrapped):
        exchange.request = _take_request(request, losses)
    if reply := _find(record, _REPLY_KEYS, _is_reply, wrapped):
        exchange.reply = _take_reply(reply)
    elif request is not None and isinstance(record.get("response"), str) and not failed():
        exchange.reply = record.pop("response")
    if exchange != _Exchange():
        return exchange
    if failed() or {"request", "response"} <= record.keys():
        losses.not_text.add("request that failed or has no text")
        return exchange
    is_null = any(field in record and record[field] is None for field in USUAL_FIELDS)
    return exchange if is_null else None


def _find(
    value: Json,
    keys: tuple[str, ...],
    test: Callable[[Json, bool], bool],
    wrapped: bool = False,
    depth: int = 0,
) -> Json | None:
    """Return the object that passes `test`: this one, or one that it wraps under any of `keys`."""
    if test(value, wrapped):
        return value
    for key in keys:
        if key in value and depth < _MAX_DEPTH:
            inner = _join_if_stream(parse_if_json(value[key]))
            if isinstance(inner, dict) and (found := _find(inner, keys, test, True, depth + 1)):
                value[key] = inner
                return found
    return None


def _take_all(holder: Json) -> Json:
    taken = dict(holder)
    holder.clear()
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


def _take_request(request: Json, losses: Losses) -> str | Conversation | None:
    for field in _CHAT_FIELDS:
        if isinstance(request.get(field), str | list):
            if exchange := _take_field(request, field, losses):
                return exchange.request
    if isinstance(request.get("prompt"), str):
        return Prompt(request.pop("prompt"))
    given = request.pop("input")
    items = [{"role": "user", "content": given}] if isinstance(given, str) else given
    return _take_conversation(items, request, losses)


def _take_conversation(items: Any, request: Json, losses: Losses) -> Conversation:
    """Make a conversation of `items`, with the request's system prompt, tools and variables."""
    for key in ("system", "instructions"):
        if isinstance(request.get(key), str | list) and (system := request.pop(key)):
            items = [{"role": "system", "content": system}, *items]
    tools = convert_tools(request.pop("tools", None) or request.pop("functions", None), losses)
    variables = {}
    if isinstance(given := parse_if_json(request.pop("chat_template_kwargs", None)), dict):
        variables = {name: value for name, value in given.items() if value is not None}
    effort = request.get("reasoning_effort")
    if not effort and isinstance(request.get("reasoning"), dict):
        effort = request["reasoning"].get("effort")
    if effort == "none":
        variables["enable_thinking"] = False
    elif effort:
        variables["reasoning_effort"] = effort
    return Conversation(convert_messages(items, losses), tools, variables)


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
    """Remove and return a reply's text or messages. Choices after the first stay behind."""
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
    """Join server-sent events, or a list of their chunks, into one reply. Return all else as is."""
    chunks = value
    if isinstance(value, str) and value.lstrip().startswith("data:"):
        events = (line[5:].strip() for line in value.lstrip().split("\n") if line[:5] == "data:")
        chunks = [parse_if_json(event) for event in events if event != "[DONE]"]
    if isinstance(chunks, list) and any(map(_choices_of, chunks)):
        return join_chunks(chunks)
    return value


def join_chunks(chunks: Iterable[object]) -> Json:
    """Join the chunks of a streamed reply of Chat Completions into the whole reply."""
    reply: Json = {"object": "chat.completion", "other events": []}
    for chunk in chunks:
        if choices := _choices_of(chunk):
            _merge_delta(reply, {"choices": choices})
        else:
            reply["other events"].append(chunk)
    return reply


def _choices_of(chunk: object) -> list[Json]:
    choices = chunk.get("choices") if isinstance(chunk, dict) else None
    if not isinstance(choices, list):
        return []
    return [{"index": 0, **choice} for choice in choices if isinstance(choice, dict)]


def _merge_delta(whole: Json, delta: Json) -> None:
    """Append the delta's strings to those in `whole`, matching the items of lists by `index`."""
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
