"""Running a model's chat templates. `chat.py` has this done in a confined process, so this module
and those that it imports stay clear of NumPy and the tokenizer."""

import datetime
import functools
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import jinja2
from blake3 import blake3

from ggufkit.confinement import OverLimit
from ggufkit.text.escaping import escaped, pattern_of
from ggufkit.text.messages import Conversation
from ggufkit.text.simplifying import STEPS
from ggufkit.text.standins import StandIns
from ggufkit.text.template import Template
from ggufkit.units import format_size

_MOST_SHAPES, _SMALL = 4096, 256  # a small conversation has few messages, and few stand-ins
_PIECE = 1 << 16
_UNREADABLE = (jinja2.TemplateError, SyntaxError, RecursionError, ValueError)
# A string that a template looks for in a message, as in content.split("</think>").
_SOUGHT = re.compile(
    r"""(?:split|startswith|endswith|replace)\(\s*['"]([^'"]+)"""
    r"""|['"]([^'"]+)['"]\s+(?:not\s+)?in\b"""
)


@dataclass
class Rendered:
    text: bytearray | None = None  # UTF-8; None if the template rejects every form of the chat
    missing: Counter[str] = field(default_factory=Counter)  # characters left out, by kind
    failure: str | None = None  # why the chat was not taken as it was logged
    unreadable: bool = False  # the failure is that the template does not compile


@dataclass
class Renderer:
    source: str
    source_for_tools: str
    bos: str
    eos: str
    controls: frozenset[str]  # the model's control tokens, which a message can spell but not hold
    day: datetime.date
    _shapes: dict[tuple[Template, int, bytes], bytes] = field(default_factory=dict)

    def __call__(self, request: tuple[Conversation, int]) -> Rendered:
        """The request is a conversation, and the most bytes that its text may have."""
        conversation, most = request
        try:
            template = self._for_tools if conversation.tools else self._usual
        except _UNREADABLE as error:
            return Rendered(failure=str(error), unreadable=True)
        self._escape([conversation.messages, conversation.tools, conversation.variables])
        stand_ins = StandIns(conversation, template.tags)
        twin, failure = stand_ins.conversation, None
        for step in (None, *STEPS):
            if step:
                conversation, twin = step(conversation), step(twin)
            try:
                missing = stand_ins.missing(self._shown(stand_ins, twin, template))
                return Rendered(_joined(template.text(conversation), most), missing, failure)
            except (MemoryError, OverLimit):
                raise
            except Exception as error:  # a template is a program, and can fail in any way
                failure = failure or (str(error) or repr(error))[:1000]
        return Rendered(None, stand_ins.missing(stand_ins.found_in(())), failure)

    def _escape(self, holder: Any) -> None:
        """Escape, in place, the control tokens that the strings of a list or a dict spell."""
        for key, value in holder.items() if isinstance(holder, dict) else enumerate(holder):
            if isinstance(value, str):
                holder[key] = escaped(value, self._spellings)
            elif isinstance(value, dict | list):
                self._escape(value)

    @functools.cached_property
    def _spellings(self) -> re.Pattern[str]:
        """Tokens that the template parses out of messages are meant as tokens."""
        found = _SOUGHT.findall(self._usual.source + self._for_tools.source)
        sought = " ".join(map("".join, found))
        return pattern_of(token for token in self.controls if token not in sought)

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

    @functools.cached_property
    def _usual(self) -> Template:
        return Template(self.source, self.bos, self.eos, self.day)

    @functools.cached_property
    def _for_tools(self) -> Template:
        """llama.cpp too goes on without a broken one."""
        if not self.source_for_tools:
            return self._usual
        try:
            return Template(self.source_for_tools, self.bos, self.eos, self.day)
        except _UNREADABLE:
            return self._usual


def _joined(pieces: Iterable[str], most: int) -> bytearray:
    """As UTF-8, since a string may take four bytes for each character."""
    text = bytearray()
    for piece in pieces:
        for start in range(0, len(piece), _PIECE):
            text += piece[start : start + _PIECE].encode(errors="replace")
            if len(text) > most:
                raise OverLimit(f"it prints over {format_size(most)}")
    return text
