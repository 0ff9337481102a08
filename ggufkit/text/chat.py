"""Conversations, laid out as the model would see them: through its own chat template.

A template is a program that came with a download, so it runs in a confined process.
"""

import contextlib
import datetime
import functools
import io
from collections.abc import Iterator
from typing import IO, Any

from ggufkit.confinement import Confined, Limits, OutOfMemory, OverLimit
from ggufkit.container.metadata import Kind
from ggufkit.container.model import Structure
from ggufkit.errors import Finding, InputError
from ggufkit.job import Job
from ggufkit.text.allowance import Allowance, weight_of
from ggufkit.text.losses import Losses
from ggufkit.text.messages import Conversation, Malformed, call_of, messages_of, tools_of
from ggufkit.text.rendering import Rendered, Renderer
from ggufkit.text.tokenizer import Tokenizer
from ggufkit.units import MIB

DAY = datetime.date(2025, 1, 1)  # a profile must not depend on the day that it is made
RESERVE_SECONDS = 3.0  # of CPU time, beyond what each chat is given for its size

_SECONDS_PER_MESSAGE, _SECONDS_PER_MIB = 0.02, 0.2
_LEAST_MEMORY, _LEAST_TEXT = 32 * MIB, MIB // 4
# Compiling takes these for each character of a template, up to the longest that is provided for.
_COMPILING_BYTES, _COMPILING_SECONDS, _LONGEST_SOURCE = 1024, 5e-5, 1 << 18
_KEY = "tokenizer.chat_template"
# llama.cpp falls back to ChatML too.
_CHATML = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer, job: Job = Job()) -> None:
        self._path = tokenizer.model.path
        self._prefix = tokenizer.special("bos") if tokenizer.prefix else ""
        tool_use = tokenizer.model.keys.text(f"{_KEY}.tool_use", "")
        source = tokenizer.model.keys.text(_KEY, "")
        source = (tool_use or _CHATML) if source in ("", "chatml") else source
        ends = tokenizer.special("bos"), tokenizer.special("eos")
        renderer = Renderer(source, tool_use, *ends, tokenizer.controls, DAY)
        self._renderer = _ConfinedRenderer(renderer, job)
        self.close = self._renderer.close

    def render(self, messages: list[Any], tools: object, place: str) -> str:
        """One conversation's text, to follow the tokenizer's prefix. Losses are warned of."""
        losses = Losses()
        try:
            conversation = Conversation(messages_of(messages, losses), tools_of(tools, losses))
        except Malformed as error:
            raise InputError(f"{place}: {error}") from None
        text = self.laid_out(conversation, place, losses).read()
        if losses.rejected.count:
            raise losses.rejected.refusal()
        losses.report(place)
        return text.removeprefix(self._prefix)

    def laid_out(self, conversation: Conversation, place: str, losses: Losses) -> IO[str]:
        """Empty if the template rejects every form of it. All that is left out joins `losses`.

        The conversation is emptied, since its text needs the room.
        """
        try:
            rendered = self._renderer.rendered(conversation)
        except OverLimit as error:
            raise InputError(
                f"the chat template in {self._path} was stopped on {place}: {error}. "
                f'{_remedy(_KEY)}, or give conversations as plain "text" records'
            ) from None
        except RecursionError:
            raise InputError(f"{place}: it is nested too deeply", "Correct or remove it") from None
        if rendered.unreadable:
            raise InputError(
                f"the chat template in {self._path} cannot be read: {rendered.failure}. "
                'Give conversations as plain "text" records instead'
            )
        losses.by_template.update(rendered.missing)
        if rendered.failure:
            rejections = losses.rejected if rendered.text is None else losses.simplified
            rejections.add(place, rendered.failure)
        return io.TextIOWrapper(io.BytesIO(rendered.text or b""), "utf-8", newline="")


def check_template_limits(model: Structure, job: Job = Job()) -> Iterator[Finding]:
    """A finding for each chat template that runs into a limit on a few short chats."""
    for key, value in model.metadata.items():
        if (key == _KEY or key.startswith(f"{_KEY}.")) and value.kind is Kind.STRING:
            if cause := _limit_met(value.decode(), job):
                message = f"{model.path}: {key} was stopped on a short chat: {cause}"
                yield Finding("template.limits", f"{message}. {_remedy(key)}")


def _remedy(key: str) -> str:
    return f"Replace it with `ggufkit repack --set {key}=@FILE`"


class _ConfinedRenderer:
    """Its limits grow with the template and the chat, but memory stays within a record's share."""

    def __init__(self, renderer: Renderer, job: Job) -> None:
        length = min(len(renderer.source) + len(renderer.source_for_tools), _LONGEST_SOURCE)
        self._least = _LEAST_MEMORY + _COMPILING_BYTES * length
        self._most = Allowance(job).size
        self._process = Confined(renderer, RESERVE_SECONDS + _COMPILING_SECONDS * length)
        self.close = self._process.close

    def rendered(self, conversation: Conversation) -> Rendered:
        messages = conversation.messages
        weight = weight_of([messages, conversation.tools, conversation.variables])
        seconds = _SECONDS_PER_MESSAGE * len(messages) + _SECONDS_PER_MIB * weight / MIB
        memory = min(self._least + 2 * weight, self._most)
        self._process.send((conversation, _LEAST_TEXT + weight), Limits(memory, seconds))
        messages.clear()
        try:
            rendered: Rendered = self._process.result()
        except OutOfMemory as error:
            share = ", which is all that --max-memory leaves it" if memory == self._most else ""
            raise OverLimit(f"{error}{share}") from None
        return rendered


@functools.lru_cache(16)  # the models of a release share their template
def _limit_met(source: str, job: Job) -> str | None:
    renderer = _ConfinedRenderer(Renderer(source, "", "<s>", "</s>", frozenset(), DAY), job)
    with contextlib.closing(renderer):
        try:
            for conversation in _short_chats():
                renderer.rendered(conversation)
        except OverLimit as error:
            return str(error)
    return None


def _short_chats() -> Iterator[Conversation]:
    question = {"role": "user", "content": "When is high tide?"}
    answer = {"role": "assistant", "content": "At noon.", "reasoning_content": "The table says so."}
    call = call_of("tides", {"port": "Hull"}, "call00001")
    used = [
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "12:04", "tool_call_id": call["id"]},
    ]
    schema = {"type": "object", "properties": {"port": {"type": "string", "description": "Where"}}}
    tools = tools_of({"name": "tides", "description": "Times", "parameters": schema}, Losses())
    yield Conversation([question], variables={"add_generation_prompt": True})
    yield Conversation([{"role": "system", "content": "Be brief."}, *[question, answer] * 8])
    yield Conversation([question, *used, answer], tools)
