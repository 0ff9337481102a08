"""Estimate the memory that one record takes, and refuse a record that --max-memory cannot hold.

A record is parsed and rendered whole, so there is an estimate before each of those two steps.
"""

import re
import sys

from ggufkit.errors import InputError
from ggufkit.job import INTERPRETER_MEMORY, Job
from ggufkit.units import MIB, format_size

MAX_RECORD = 32 * MIB  # characters of JSON, however much memory there is

_BYTES_PER_VALUE = 72  # once parsed; an object takes three times as many
# Python stores a whole string in as many bytes for each character as its widest one needs.
_WIDE_CHARACTERS = {4: re.compile("[\U00010000-\U0010ffff]"), 2: re.compile("[\u0100-\uffff]")}
_WIDE_ESCAPES = {4: re.compile(r"\\u[dD][89abAB]"), 2: re.compile(r"\\u(?!00)")}


def record_memory(job: Job) -> int:
    """Return the bytes that one record may take. Sorting and tokenizing need the other 3/8."""
    return max(job.max_memory - INTERPRETER_MEMORY, 64 * MIB) * 5 // 8


def require_record_memory(size: float, place: str, job: Job) -> None:
    if size > record_memory(job):
        cause = f"the record is too large to read within --max-memory {format_size(job.max_memory)}"
        raise InputError(f"{place}: {cause}", "Raise that, or split the record")


def require_room_to_parse(texts: list[str], place: str, job: Job) -> None:
    """Refuse the JSON in `texts` if it is too long, or if parsing it may take too much memory."""
    if (length := sum(map(len, texts))) > MAX_RECORD:
        raise InputError(f"{place}: over {MAX_RECORD // MIB} MiB long", "Split or remove it")
    width = _width([text for text in texts if not text.isascii()], _WIDE_CHARACTERS)
    parsed_width = max(width, _width(texts, _WIDE_ESCAPES))
    values = sum(3 * text.count("{") + text.count("[") + text.count(",") for text in texts)
    # The text stays while it is parsed, and the parser builds strings with a quarter to spare.
    size = length * (width + 1.25 * parsed_width) + _BYTES_PER_VALUE * values
    require_record_memory(size, place, job)


def _width(texts: list[str], signs: dict[int, re.Pattern[str]]) -> int:
    return next((width for width, sign in signs.items() if any(map(sign.search, texts))), 1)


def rendering_memory(record: object) -> int:
    """Estimate the bytes that it takes to turn a parsed record into a prompt.

    By measurement there are two copies of each string, and six of each message as it is converted.
    A template makes three more of the longest string, as it trims that and adds to it.
    """
    total = longest = 0
    pending = [record]
    while pending:
        size = sys.getsizeof(value := pending.pop())
        if isinstance(value, str):
            total, longest = total + 2 * size, max(longest, size)
        elif isinstance(value, dict):
            total += 6 * size
            pending += value.values()
        else:
            total += size
            pending += value if isinstance(value, list) else ()
    return total + 3 * longest
