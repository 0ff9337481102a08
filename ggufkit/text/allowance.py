"""The memory that one record may take. A record is parsed and laid out whole."""

import re
import sys
from dataclasses import dataclass

from ggufkit.errors import InputError
from ggufkit.job import INTERPRETER_MEMORY, Job
from ggufkit.units import MIB, format_size

MAX_RECORD = 32 * MIB  # characters

# Bytes, by measurement. A message exists as parsed, in llama.cpp's form, and shaped for the
# template, and the last two again with stand-ins.
_PARSED_OBJECT, _PARSED_VALUE, _OBJECT_COPIES = 200, 72, 6
_LONGEST_COPIES = 3  # as a template trims a message and adds to it
# Python stores a string in as many bytes for each character as its widest one needs.
_WIDE = ((4, re.compile("[\U00010000-\U0010ffff]")), (2, re.compile("[\u0100-\uffff]")))
_WIDE_ESCAPES = ((4, re.compile(r"\\u[dD][89abAB]")), (2, re.compile(r"\\u(?!00)")))
_VALUE_ENDS = re.compile(r'[\d"\]}el],|":')


@dataclass(frozen=True)
class Allowance:
    job: Job

    @property
    def size(self) -> int:
        """Sorting and tokenizing go on beside it, in the other three eighths."""
        return max(self.job.max_memory - INTERPRETER_MEMORY, 64 * MIB) * 5 // 8

    def require(self, size: int, place: str) -> None:
        if size > self.size:
            raise InputError(
                f"{place}: the record is too large to read within --max-memory "
                f"{format_size(self.job.max_memory)}",
                "Raise that, or split the record",
            )

    def gauge(self) -> "Gauge":
        return Gauge(self)


class Gauge:
    """Follows a record's JSON as it is read, and refuses it before parsing would take too much."""

    def __init__(self, allowance: Allowance) -> None:
        self._allowance = allowance
        self.length = self._objects = 0
        self._width = self._parsed_width = 1

    def add(self, text: str, place: str) -> None:
        self.length += len(text)
        if self.length > MAX_RECORD:
            raise InputError(f"{place}: over {MAX_RECORD // MIB} MiB long", "Split or remove it")
        if not text.isascii():
            self._width = max(self._width, _width(text, _WIDE))
        self._parsed_width = max(self._parsed_width, self._width, _width(text, _WIDE_ESCAPES))
        self._objects += _PARSED_OBJECT * text.count("{") + _PARSED_VALUE * text.count("[")
        self._objects += _PARSED_VALUE * len(_VALUE_ENDS.findall(text))
        # The parser fills a buffer with a quarter to spare, and copies it on meeting a wide escape.
        buffers = self._parsed_width + self._width * (self._parsed_width > self._width)
        size = self.length * (4 * self._width + 5 * buffers) // 4 + self._objects
        self._allowance.require(size, place)


def _width(text: str, signs: tuple[tuple[int, re.Pattern[str]], ...]) -> int:
    return next((width for width, sign in signs if sign.search(text)), 1)


def weight_of(record: object) -> int:
    """The bytes that it takes to turn a parsed record into text."""
    total = longest = 0
    pending = [record]
    while pending:
        size = sys.getsizeof(value := pending.pop())
        if isinstance(value, str):
            total, longest = total + 2 * size, max(longest, size)
        elif isinstance(value, dict):
            total += _OBJECT_COPIES * size
            pending += value.values()
        else:
            total += size
            pending += value if isinstance(value, list) else ()
    return total + _LONGEST_COPIES * longest
