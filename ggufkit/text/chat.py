"""Render conversations with a model's chat template, under limits on time and memory.

A template is an untrusted program that came with a download, so it runs in a subprocess (see
`ggufkit.confinement`). The code that the subprocess runs is in `rendering.py`.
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
from ggufkit.text.memory import record_memory_limit, rendering_memory
from ggufkit.text.messages import Conversation, nesting_error, tool_call
from ggufkit.text.omissions import Omissions
from ggufkit.text.rendering import Rendered, Renderer
from ggufkit.text.tokenizer import ESCAPE, Tokenizer
from ggufkit.units import MIB

DAY = datetime.date(2025, 1, 1)  # fixed, so that results do not depend on today's date
RESERVE_SECONDS = 3.0  # spare CPU time that all chats share

# A chat's limits grow with its size, as `rendering_memory` estimates it.
_SECONDS_PER_MESSAGE, _SECONDS_PER_MIB = 0.02, 0.2
_BASE_MEMORY, _BASE_OUTPUT = 32 * MIB, MIB // 4
# Compiling gets these bytes and seconds per character of the template, for up to 256 Ki characters.
_COMPILING_BYTES, _COMPILING_SECONDS, _LONGEST_SOURCE = 1024, 5e-5, 1 << 18
_KEY = "tokenizer.chat_template"
_REPLACE_REMEDY = "Replace it with `ggufkit repack --set {}=@FILE`"
# For a model with no template, as in llama.cpp.
_CHATML = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"


class ChatTemplate:
    """Renders conversations with a model's chat template. `close` ends its subprocess."""

    def __init__(
        self, tokenizer: Tokenizer, job: Job = Job(), day: datetime.date | None = None
    ) -> None:
        self._path = tokenizer.model.path
        source = tokenizer.model.keys.text(_KEY, "")
        for_tools = tokenizer.model.keys.text(f"{_KEY}.tool_use", "")
        if source in ("", "chatml"):
            source = for_tools or _CHATML
        bos, eos = tokenizer.special("bos"), tokenizer.special("eos")
        controls = tokenizer.control_pattern
        renderer = Renderer(source, day or DAY, for_tools, bos, eos, controls, ESCAPE)
        self._renderer = _ConfinedRenderer(renderer, job)
        self.close = self._renderer.close

    def apply(self, chat: Conversation, location: str, omitted: Omissions) -> bytearray:
        """Return the chat's prompt as UTF-8, which is empty if the template rejects the chat.

        Text that the template drops is counted in `omitted`. `location` names the chat in messages.
        The chat's messages are cleared, to free memory for the prompt.
        """
        try:
            rendered = self._renderer.render(chat)
        except OverLimit as error:
            raise InputError(
                f"the chat template in {self._path} was stopped on {location}: {error}",
                f'{_REPLACE_REMEDY.format(_KEY)}, or give conversations as plain "text" records',
            ) from None
        except RecursionError:
            raise nesting_error(location) from None
        if rendered.unreadable:
            raise InputError(
                f"the chat template in {self._path} cannot be read: {rendered.failure}",
                'Give conversations as plain "text" records instead',
            )
        omitted.by_template.update(rendered.missing)
        if rendered.failure:
            failures = omitted.rejected if rendered.text is None else omitted.simplified
            failures.add(location, rendered.failure)
        return rendered.text or bytearray()


class _ConfinedRenderer:
    """A `Renderer` in a subprocess, with limits that grow with the template's and chat's size."""

    def __init__(self, renderer: Renderer, job: Job) -> None:
        length = min(len(renderer.source) + len(renderer.source_for_tools), _LONGEST_SOURCE)
        self._base_memory = _BASE_MEMORY + _COMPILING_BYTES * length
        self._max_memory = record_memory_limit(job)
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
    """Yield a finding for each chat template that exceeds a time, memory or output limit.

    Each is tried on three short chats. A template that exceeds a limit only on other text passes
    here, but is still stopped when it is used.
    """
    for key, value in model.metadata.items():
        if (key == _KEY or key.startswith(f"{_KEY}.")) and value.kind is Kind.STRING:
            if cause := _exceeded_limit(value.decode(), job):
                message = f"{model.path}: {key} was stopped on a short chat: {cause}"
                yield Finding("template.limits", f"{message}. {_REPLACE_REMEDY.format(key)}")


@functools.lru_cache(16)  # the models of a release share their template
def _exceeded_limit(source: str, job: Job) -> str | None:
    """Try a template on three short chats, and return why it was stopped, or None."""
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
