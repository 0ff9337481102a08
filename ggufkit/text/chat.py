"""Conversations, laid out as the model would see them: through its own chat template."""

import functools
import io
from collections.abc import Iterable
from typing import IO, Any

import jinja2
from blake3 import blake3

from ggufkit.errors import InputError
from ggufkit.text.losses import Losses
from ggufkit.text.messages import Conversation, Malformed, messages_of, tools_of
from ggufkit.text.simplifying import STEPS
from ggufkit.text.standins import StandIns
from ggufkit.text.streams import spooled
from ggufkit.text.template import Template
from ggufkit.text.tokenizer import Tokenizer

_MOST_SHAPES, _SMALL = 4096, 256  # a small conversation has few messages, and few stand-ins
_KEY = "tokenizer.chat_template"
# llama.cpp falls back to ChatML too.
_CHATML = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._shapes: dict[tuple[Template, int, bytes], bytes] = {}
        # Every document gets the tokenizer's prefix anyway.
        self._prefix = tokenizer.special("bos") if tokenizer.prefix else ""
        self._tool_use = tokenizer.model.keys.text(f"{_KEY}.tool_use", "")
        source = tokenizer.model.keys.text(_KEY, "")
        try:
            self._usual = self._compiled(
                (self._tool_use or _CHATML) if source in ("", "chatml") else source
            )
        except (jinja2.TemplateError, SyntaxError, RecursionError) as error:
            raise InputError(
                f"the chat template in {tokenizer.model.path} cannot be read: {error}. "
                'Give conversations as plain "text" records instead'
            ) from None

    def render(self, messages: list[Any], tools: object, place: str) -> str:
        """One conversation's text. What is left out of it is warned of at once."""
        losses = Losses()
        try:
            conversation = Conversation(messages_of(messages, losses), tools_of(tools, losses))
        except Malformed as error:
            raise InputError(f"{place}: {error}") from None
        text = self.laid_out(conversation, place, losses).read()
        if losses.rejected.count:
            raise losses.rejected.refusal()
        losses.report(place)
        return text

    def laid_out(self, conversation: Conversation, place: str, losses: Losses) -> IO[str]:
        """Empty if the template rejects every form of it. All that is left out joins `losses`."""
        template = self._for_tools if conversation.tools else self._usual
        stand_ins = StandIns(conversation, template.tags)
        twin, failure = stand_ins.conversation, None
        for step in (None, *STEPS):
            if step:
                conversation, twin = step(conversation), step(twin)
            try:
                missing = stand_ins.missing(self._shown(stand_ins, twin, template))
                text = spooled(self._without_prefix(template.text(conversation)))
            except MemoryError:
                raise
            except Exception as error:  # a template is a program, and can fail in any way
                failure = failure or str(error) or repr(error)
                continue
            losses.by_template.update(missing)
            if failure:
                losses.simplified.add(place, failure)
            return text
        losses.by_template.update(stand_ins.missing(stand_ins.found_in(())))
        losses.rejected.add(place, str(failure))
        return io.StringIO()

    def _shown(self, stand_ins: StandIns, twin: Conversation, template: Template) -> bytes:
        """Most conversations of a corpus have one of a few shapes, and so the same twin."""
        if max(stand_ins.count, len(twin.messages)) > _SMALL:
            return stand_ins.found_in(template.text(twin))
        shape = template, stand_ins.count, blake3(ascii(twin).encode()).digest()
        if shape not in self._shapes:
            if len(self._shapes) == _MOST_SHAPES:
                self._shapes.clear()
            self._shapes[shape] = stand_ins.found_in(template.text(twin))
        return self._shapes[shape]

    def _without_prefix(self, pieces: Iterable[str]) -> Iterable[str]:
        rest = filter(None, pieces)
        yield next(rest, "").removeprefix(self._prefix)
        yield from rest

    @functools.cached_property
    def _for_tools(self) -> Template:
        """llama.cpp too goes on without a broken one."""
        try:
            return self._compiled(self._tool_use) if self._tool_use else self._usual
        except (jinja2.TemplateError, SyntaxError, RecursionError):
            return self._usual

    def _compiled(self, source: str) -> Template:
        return Template(source, self._tokenizer.special("bos"), self._tokenizer.special("eos"))
