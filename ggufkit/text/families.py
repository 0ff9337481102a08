"""Templates whose messages llama.cpp rearranges. Like it, we know them by words in their source."""

import itertools
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ggufkit.text.messages import Message, text_of

Variables = dict[str, Any]
_CHANNEL_CHECK = re.compile(r'"<\|channel\|>\w+<\|message\|>" in message\.content')


@dataclass(frozen=True)
class Family:
    marks: tuple[str, ...] = ()
    unless: str | None = None
    mended: Callable[[str], str] = str
    prepared: Callable[[Message], Message] = lambda message: message  # before parts are joined
    # This one is given copies, which it may change.
    arranged: Callable[[list[Message], Variables], list[Message]] = lambda messages, _: messages
    has_developer: bool = False


def family_of(source: str) -> Family:
    for family in _FAMILIES:
        if all(mark in source for mark in family.marks):
            if not family.unless or family.unless not in source:
                return family
    return Family()


def _for_inference(source: str) -> str:
    """gpt-oss refuses an answer that spells out its channels. And it closes the last answer with
    <|return|>, which ends a generation and so is never read."""
    return _CHANNEL_CHECK.sub("false", source).replace("<|return|>", "<|end|>")


def _thinking_field(messages: list[Message], _: Variables) -> list[Message]:
    for message in messages:
        if "reasoning_content" in message:
            message["thinking"] = message["reasoning_content"]
    return messages


def _thinking_instead_of_content(messages: list[Message], variables: Variables) -> list[Message]:
    for message in _thinking_field(messages, variables):
        if "thinking" in message and "tool_calls" in message:
            del message["content"]
    return messages


def _thinking_part(messages: list[Message], _: Variables) -> list[Message]:
    for message in messages:
        if message["role"] in ("system", "assistant"):
            if isinstance(message["content"], str):
                message["content"] = [{"type": "text", "text": message["content"]}]
            if thought := message.pop("reasoning_content", None):
                message["content"] = [
                    {"type": "thinking", "thinking": thought},
                    *message["content"],
                ]
    return messages


def _reasoning_in_every_answer(messages: list[Message], _: Variables) -> list[Message]:
    for message in messages:
        if message["role"] == "assistant":
            message.setdefault("reasoning_content", "")
    return messages


def _results_in_order_of_calls(messages: list[Message], _: Variables) -> list[Message]:
    ordered: list[Message] = []
    ranks: dict[object, int] = {}
    for are_results, run in itertools.groupby(messages, lambda each: each["role"] == "tool"):
        group = list(run)
        if are_results:
            group.sort(key=lambda result: ranks.get(result.get("tool_call_id", ""), 0))
        else:
            ranks = {call.get("id"): i for i, call in enumerate(group[-1].get("tool_calls", ()))}
        ordered += group
    return ordered


def _with_languages(messages: list[Message], variables: Variables) -> list[Message]:
    codes = {key: variables.get(key, "en-GB") for key in ("source_lang_code", "target_lang_code")}
    for message in messages:
        if message["role"] == "user":
            message["content"] = [{"type": "text", "text": text_of(message["content"]), **codes}]
    return messages


def _trimmed(message: Message) -> Message:
    trimmed = dict(message)
    for key in message.keys() & {"content", "reasoning_content"}:
        if isinstance(value := message[key], str):
            trimmed[key] = value.strip()
        else:
            trimmed[key] = [{**part, "text": part["text"].strip()} for part in value]
    return trimmed


_FAMILIES = (
    # Ministral 3
    Family(("[SYSTEM_PROMPT]", "[TOOL_CALLS]", "[ARGS]"), "[CALL_ID]", arranged=_thinking_part),
    # Harmony with calls in XML
    Family(("<|channel|>", "<|constrain|>xml"), has_developer=True),
    # gpt-oss and LLM-jp
    Family(
        ("<|channel|>",), mended=_for_inference,
        arranged=_thinking_instead_of_content, has_developer=True,
    ),
    # K2 Horizon
    Family(("<|ifm|im_start|>", "<ifm|tool_calls>"), arranged=_reasoning_in_every_answer),
    # LFM2 and LFM2.5
    Family(("<|tool_list_start|>",), arranged=_thinking_field),
    Family(("List of tools: ",), arranged=_thinking_field),
    # DeepSeek V4
    Family(("DSML",), "function_calls", arranged=_results_in_order_of_calls),
    # TranslateGemma
    Family(("[source_lang_code]", "[target_lang_code]"), arranged=_with_languages),
    # StepFun
    Family(("You have access to the following functions in JSONSchema",), prepared=_trimmed),
)  # fmt: skip
