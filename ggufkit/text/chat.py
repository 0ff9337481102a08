"""Apply a model's own chat template to conversations, under limits on its time and memory.

A template is a program that came with a download, so it runs in a confined child process.
`rendering.py` is what that process runs.
"""

import contextlib
import datetime
import functools
from collections.abc import Iterator

from ggufkit.confinement import Confined, OutOfMemory, OverLimit
from ggufkit.container.metadata import Kind
from ggufkit.container.model import Structure
from ggufkit.errors import Finding, InputError
from ggufkit.job import Job
from ggufkit.text.losses import Losses
from ggufkit.text.memory import record_memory, rendering_memory
from ggufkit.text.messages import Conversation, tool_call
from ggufkit.text.rendering import Rendered, Renderer
from ggufkit.text.tokenizer import ESCAPE, Tokenizer
from ggufkit.units import MIB

DAY = datetime.date(2025, 1, 1)  # a profile must not depend on the day that it is made
RESERVE_SECONDS = 3.0  # of CPU time, beyond what each chat is given for its size

_SECONDS_PER_MESSAGE, _SECONDS_PER_MIB = 0.02, 0.2
_BASE_MEMORY, _BASE_OUTPUT = 32 * MIB, MIB // 4  # bytes, beyond those for the chat's size
# Compiling takes these for each character of a template, up to the longest that is provided for.
_COMPILING_BYTES, _COMPILING_SECONDS, _LONGEST_SOURCE = 1024, 5e-5, 1 << 18
_KEY = "tokenizer.chat_template"
_REPLACE_IT = "Replace it with `ggufkit repack --set {}=@FILE`"
# llama.cpp falls back to ChatML too.
_CHATML = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"


class ChatTemplate:
    """The chat template of a tokenizer's model. `close` ends the process that runs it."""

    def __init__(self, tokenizer: Tokenizer, job: Job = Job()) -> None:
        self._path = tokenizer.model.path
        source = tokenizer.model.keys.text(_KEY, "")
        for_tools = tokenizer.model.keys.text(f"{_KEY}.tool_use", "")
        if source in ("", "chatml"):
            source = for_tools or _CHATML
        bos, eos = tokenizer.special("bos"), tokenizer.special("eos")
        renderer = Renderer(source, DAY, for_tools, bos, eos, tokenizer.control_pattern, ESCAPE)
        self._renderer = _ConfinedRenderer(renderer, job)
        self.close = self._renderer.close

    def apply(self, chat: Conversation, place: str, losses: Losses) -> bytearray:
        """Return the chat's prompt in UTF-8, or nothing if the template rejects every form of it.

        What is left out is added to `losses`. The chat is emptied, to make room for its prompt.
        """
        try:
            rendered = self._renderer.render(chat)
        except OverLimit as error:
            raise InputError(
                f"the chat template in {self._path} was stopped on {place}: {error}",
                f'{_REPLACE_IT.format(_KEY)}, or give conversations as plain "text" records',
            ) from None
        except RecursionError:
            raise InputError(f"{place}: it is nested too deeply", "Correct or remove it") from None
        if rendered.unreadable:
            raise InputError(
                f"the chat template in {self._path} cannot be read: {rendered.failure}",
                'Give conversations as plain "text" records instead',
            )
        losses.by_template.update(rendered.missing)
        if rendered.failure:
            rejections = losses.rejected if rendered.text is None else losses.simplified
            rejections.add(place, rendered.failure)
        return rendered.text or bytearray()


class _ConfinedRenderer:
    """A `Renderer` in a child process, with limits that grow with the template and the chat."""

    def __init__(self, renderer: Renderer, job: Job) -> None:
        length = min(len(renderer.source) + len(renderer.source_for_tools), _LONGEST_SOURCE)
        self._base_memory = _BASE_MEMORY + _COMPILING_BYTES * length
        self._max_memory = record_memory(job)
        self._process = Confined(renderer, RESERVE_SECONDS + _COMPILING_SECONDS * length)
        self.close = self._process.close

    def render(self, chat: Conversation) -> Rendered:
        size = rendering_memory([chat.messages, chat.tools, chat.variables])
        memory = min(self._base_memory + 2 * size, self._max_memory)
        seconds = _SECONDS_PER_MESSAGE * len(chat.messages) + _SECONDS_PER_MIB * size / MIB
        self._process.start_call(chat, _BASE_OUTPUT + size, memory=memory, seconds=seconds)
        chat.messages.clear()
        try:
            rendered: Rendered = self._process.result()
        except OutOfMemory as error:
            if memory < self._max_memory:
                raise
            raise OverLimit(f"{error}, which is all that --max-memory leaves it") from None
        return rendered


def check_template_limits(model: Structure, job: Job = Job()) -> Iterator[Finding]:
    """Yield a finding for each chat template that runs into a limit on a few short chats.

    A template that does so only on other text is not found here, but is stopped when it runs.
    """
    for key, value in model.metadata.items():
        if (key == _KEY or key.startswith(f"{_KEY}.")) and value.kind is Kind.STRING:
            if cause := _limit_met(value.decode(), job):
                message = f"{model.path}: {key} was stopped on a short chat: {cause}"
                yield Finding("template.limits", f"{message}. {_REPLACE_IT.format(key)}")


@functools.lru_cache(16)  # the models of a release share their template
def _limit_met(source: str, job: Job) -> str | None:
    question = {"role": "user", "content": "When is high tide?"}
    answer = {"role": "assistant", "content": "At noon.", "reasoning_content": "The table says so."}
    call = tool_call("tides", {"port": "Hull"}, "call00001")
    calling = {"role": "assistant", "content": "", "tool_calls": [call]}
    result = {"role": "tool", "content": "12:04", "tool_call_id": call["id"]}
    schema = {"type": "object", "properties": {"port": {"type": "string", "description": "Where"}}}
    function = {"name": "tides", "description": "Times", "parameters": schema}
    tools = [{"type": "function", "function": function}]
    chats = (
        Conversation([question], variables={"add_generation_prompt": True}),
        Conversation([{"role": "system", "content": "Be brief."}, *[question, answer] * 8]),
        Conversation([question, calling, result, answer], tools),
    )
    with contextlib.closing(_ConfinedRenderer(Renderer(source, DAY), job)) as renderer:
        try:
            for chat in chats:
                renderer.render(chat)
        except OverLimit as error:
            return str(error)
    return None
