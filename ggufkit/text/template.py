"""One chat template, given its messages in the shape that llama.cpp would give them."""

import datetime
import re
from collections.abc import Iterator
from typing import Any

from ggufkit.confinement import OverLimit
from ggufkit.text import dialect, families
from ggufkit.text.messages import Conversation, Message, call_of, parsed, text_of

_PROBE = "Probe7"
_TAG = re.compile(r"<[^<>\s'\"]{1,40}>|\[/?[A-Z_]{2,40}\]")


class Template:
    """What a template can take is found by running it on small conversations."""

    def __init__(self, source: str, bos: str, eos: str, day: datetime.date) -> None:
        self._family = families.family_of(source)
        self.source = self._family.mended(source)
        self._program = dialect.compiled(self.source, day, bos_token=bos, eos_token=eos)
        self.tags = re.compile(
            "|".join(map(re.escape, sorted(set(_TAG.findall(source))))) or "(?!)"
        )
        self._thinks = True
        question = {"role": "user", "content": "Question"}
        parts = self._tried([{"role": "user", "content": [{"type": "text", "text": _PROBE}]}])
        self._takes_parts = _PROBE in parts and not re.search(f"text.: .{_PROBE}", parts)
        self._takes_strings = _PROBE in self._tried([{"role": "user", "content": _PROBE}])
        system = [{"role": "system", "content": _PROBE}, question]
        self._takes_system = _PROBE in self._tried(list(map(self._with_content_shaped, system)))
        self._takes_objects = self._prints_object_arguments(question)
        self._thinks = self._makes_room_for_reasoning(self._with_content_shaped(question))

    def text(self, conversation: Conversation) -> Iterator[str]:
        """In pieces. A template is a program, and can fail in any way."""
        messages = [self._shaped(message) for message in conversation.messages]
        if not self._takes_system and len(messages) > 1 and messages[0]["role"] == "system":
            both = "\n".join(text_of(message["content"]) for message in messages[:2])
            messages[:2] = [self._with_content_shaped({**messages[1], "content": both})]
        return self._run(messages, conversation.tools, conversation.variables)

    def _run(
        self, messages: list[Message], tools: list[Any], variables: dict[str, Any]
    ) -> Iterator[str]:
        given = {
            **_defaults(variables, self._thinks),
            **variables,
            **({"tools": tools} if tools else {}),
        }
        given["messages"] = self._family.arranged(messages, given)
        return self._program.generate(given)

    def _shaped(self, message: Message) -> Message:
        shaped = self._with_content_shaped(self._family.prepared(message))
        if shaped["role"] == "developer" and not self._family.has_developer:
            shaped["role"] = "system"
        if self._takes_objects and "tool_calls" in shaped:
            shaped["tool_calls"] = list(map(_with_object, shaped["tool_calls"]))
        return shaped

    def _with_content_shaped(self, message: Message) -> Message:
        content = message["content"]
        if not self._takes_parts:
            content = text_of(content)
        elif not self._takes_strings and isinstance(content, str):
            content = [{"type": "text", "text": content}]
        return {**message, "content": content}

    def _prints_object_arguments(self, question: Message) -> bool:
        """Python's spelling of the object shows that a string was expected."""
        call = _with_object(call_of("probe", {"key": _PROBE}, "probe0001"))
        schema = {"type": "object", "properties": {"key": {"type": "string", "description": "Key"}}}
        function = {"name": "probe", "description": "A tool", "parameters": schema}
        exchange = [
            question,
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "content": "Result", "tool_call_id": call["id"]},
            {"role": "assistant", "content": "Answer"},
            question,
        ]
        messages = list(map(self._with_content_shaped, exchange))
        text = self._tried(messages, {"type": "function", "function": function})
        return _PROBE in text and str(call["function"]["arguments"]) not in text

    def _makes_room_for_reasoning(self, question: Message) -> bool:
        """It prints an answer's reasoning, or opens an answer in another way when it may think."""
        answer = {"role": "assistant", "content": "Answer", "reasoning_content": _PROBE}
        on, off = (
            self._tried([dict(question)], add_generation_prompt=True, enable_thinking=thinks)
            for thinks in (True, False)
        )
        differs = on.rpartition("Question")[2] != off.rpartition("Question")[2]
        return differs or _PROBE in self._tried([dict(question), self._with_content_shaped(answer)])

    def _tried(self, messages: list[Message], *tools: Any, **variables: Any) -> str:
        try:
            return "".join(self._run(messages, list(tools), variables))
        except MemoryError:
            raise
        except (OverflowError, RecursionError) as error:  # so small a chat cannot be the cause
            raise OverLimit(f"it goes on without bound ({error})") from None
        except Exception:
            return ""


def _defaults(variables: dict[str, Any], thinks: bool) -> dict[str, Any]:
    """llama-server's: a model thinks if it can, and earlier reasoning stays if it can."""
    keep = variables.get("preserve_reasoning", True)
    effort = variables.get("reasoning_effort")
    return {
        "enable_thinking": thinks,
        **dict.fromkeys(("preserve_reasoning", "preserve_thinking"), keep),
        **dict.fromkeys(("clear_thinking", "truncate_history_thinking", "drop_thinking"), not keep),
        **({"reasoning_strength": effort} if effort else {}),
    }


def _with_object(call: dict[str, Any]) -> dict[str, Any]:
    """Arguments that are no JSON object, such as code or a call that was cut off, get a name."""
    text = call["function"]["arguments"]
    arguments = parsed(text) if text.strip() else {}
    if not isinstance(arguments, dict):
        arguments = {"input": arguments}
    return {**call, "function": {**call["function"], "arguments": arguments}}
