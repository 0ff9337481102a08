"""A server's reply in a log, whole or as the chunks of a stream."""

from typing import Any

from ggufkit.text.messages import parsed

Reply = str | list[Any]  # a completion's text, or messages


def is_reply(value: dict[str, Any], wrapped: bool) -> bool:
    """A data set may use the same words for other things, so a bare record must be a plain case."""
    choices, output = value.get("choices"), value.get("output")
    if isinstance(choices, list) and choices and isinstance(choices[0], dict):
        return bool(choices[0].keys() & {"message", "delta", *["text"] * _named(value, wrapped)})
    if isinstance(output, list) and _named(value, wrapped):
        return all(isinstance(item, dict) and "type" in item for item in output)
    completed = isinstance(value.get("content"), str) and (wrapped or "tokens_predicted" in value)
    return completed or (wrapped and value.get("role") == "assistant")


def _named(value: dict[str, Any], wrapped: bool) -> bool:
    return wrapped or "object" in value


def take_reply(holder: dict[str, Any]) -> Reply:
    """Further choices stay behind."""
    holder.pop("__verbose", None)  # llama-server's copy of the prompt and the reply
    if choices := holder.get("choices"):
        first = choices[0]
        message = first.pop("message", None) or first.pop("delta", None)
        if isinstance(message, dict):
            return [{**message, "role": message.get("role") or "assistant"}]
        return str(first.pop("text", None) or "")
    if isinstance(holder.get("output"), list):
        holder.pop("output_text", None)  # the clients' copy
        return list(holder.pop("output"))
    if "role" not in holder:
        return str(holder.pop("content"))
    message = dict(holder)
    holder.clear()
    return [message]


def is_chunk(value: object) -> bool:
    return isinstance(value, dict) and value.get("object") == "chat.completion.chunk"


def unstreamed(value: object) -> object:
    """Server-sent events, or a list of their chunks, as the whole reply. Others stay."""
    chunks = value
    if isinstance(value, str) and value.lstrip().startswith("data:"):
        events = (line[5:].strip() for line in value.lstrip().split("\n") if line[:5] == "data:")
        chunks = [parsed(event) for event in events if event != "[DONE]"]
    if not isinstance(chunks, list) or not any(map(_choices_of, chunks)):
        return value
    stream = Stream()
    for chunk in chunks:
        stream.add(chunk)
    return stream.whole()


class Stream:
    """Strings are appended, and the items of lists are matched by their `index`."""

    _STATED_ONCE = ("role", "id", "type", "name", "finish_reason")

    def __init__(self) -> None:
        self._whole: dict[str, Any] = {}
        self._others: list[object] = []

    def add(self, chunk: Any) -> None:
        if choices := _choices_of(chunk):
            self._merge(self._whole, {"choices": choices})
        else:
            self._others.append(chunk)

    def whole(self) -> dict[str, Any]:
        return {"object": "chat.completion", **self._whole, "other events": self._others}

    def _merge(self, whole: dict[str, Any], more: dict[str, Any]) -> None:
        for key, value in more.items():
            earlier = whole.get(key)
            if not earlier or key == "logprobs":
                whole[key] = value if earlier is None else value or earlier
            elif type(value) is not type(earlier) or key in self._STATED_ONCE:
                continue
            elif isinstance(value, str):
                whole[key] += value
            elif isinstance(value, dict):
                self._merge(earlier, value)
            elif isinstance(value, list):
                for item in value:
                    same = (each for each in earlier if _index(each) == _index(item))
                    if _index(item) is not None and (match := next(same, None)):
                        self._merge(match, item)
                    else:
                        earlier.append(item)


def _index(item: object) -> object:
    return item.get("index") if isinstance(item, dict) else None


def _choices_of(chunk: object) -> list[Any]:
    choices = chunk.get("choices") if isinstance(chunk, dict) else None
    if not isinstance(choices, list):
        return []
    return [{"index": 0, **choice} for choice in choices if isinstance(choice, dict)]
