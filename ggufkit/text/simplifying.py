"""Ever simpler forms of a conversation, for a template that rejects it as it was logged.

Logs come from other models, with other rules. The first steps keep all the text.
"""

import itertools
from dataclasses import replace
from typing import Any

from ggufkit.text.messages import Conversation, Message, text_of

_SYSTEM_ROLES = ("system", "developer")


def _strings_and_defaults(conversation: Conversation) -> Conversation:
    messages = [{**each, "content": text_of(each["content"])} for each in conversation.messages]
    return Conversation(messages, conversation.tools)


def _one_call_a_turn(conversation: Conversation) -> Conversation:
    """Each is followed by its result, and has an id of nine letters and digits as Mistral wants."""
    messages: list[Message] = []
    waiting: list[tuple[object, Message]] = []  # a call's logged id, and its turn
    for message in conversation.messages:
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
            renamed = {**call, "id": f"c{len(messages) + i:08}"}
            waiting.append((call.get("id"), {**turn, "tool_calls": [renamed]}))
        if not waiting:
            messages.append(message)
    return replace(conversation, messages=messages + [turn for _, turn in waiting])


def _turns_that_alternate(conversation: Conversation) -> Conversation:
    """One system message, then the user, and nobody twice in a row."""
    system = [each for each in conversation.messages if each["role"] in _SYSTEM_ROLES]
    turns = (each for each in conversation.messages if each["role"] not in _SYSTEM_ROLES)
    messages: list[Message] = []
    for role, run in itertools.groupby(turns, _side):
        group = list(run)
        messages += group if role == "tool" else [_merged(role, group)]
    if not messages or messages[0]["role"] != "user":
        messages.insert(0, {"role": "user", "content": ""})
    return replace(conversation, messages=[_merged("system", system)] * bool(system) + messages)


def _side(message: Message) -> Any:
    return message["role"] if message["role"] in ("assistant", "tool") else "user"


def _merged(role: str, run: list[Message]) -> Message:
    merged: Message = {"role": role, "content": ""}
    for key in ("content", "reasoning_content"):
        if text := "\n\n".join(each[key] for each in run if each.get(key)):
            merged[key] = text
    calls = [call for each in run for call in each.get("tool_calls", ())]
    return {**merged, "tool_calls": calls} if calls else merged


def _no_definitions(conversation: Conversation) -> Conversation:
    return Conversation(conversation.messages)


def _no_calls(conversation: Conversation) -> Conversation:
    """A result is still text that the model reads, so the user brings it."""
    messages = [
        {**each, "role": "user" if each["role"] == "tool" else each["role"], "tool_calls": ()}
        for each in conversation.messages
    ]
    return _turns_that_alternate(Conversation(messages))


# Each works on the result of the one before. They go by structure alone, never by the text.
STEPS = (_strings_and_defaults, _one_call_a_turn, _turns_that_alternate, _no_definitions, _no_calls)
