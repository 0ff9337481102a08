"""Estimate the memory that one corpus record needs, and refuse it if --max-memory is too low.

A record, such as one line of JSON Lines, cannot be streamed: it is parsed whole, and then rendered
whole by the chat template. There is an estimate before each of those two steps.
"""

import re
import sys

from ggufkit.errors import InputError
from ggufkit.job import INTERPRETER_MEMORY, Job
from ggufkit.units import MIB, format_size

MAX_RECORD = 32 * MIB  # characters of JSON, however much memory there is

_BYTES_PER_VALUE = 72  # once parsed; an object takes three times as many
# CPython stores a string with 1, 2 or 4 bytes per character, as its widest character requires.
# These find the characters, and the JSON escapes, that require 4 or 2.
_WIDE_CHARACTERS = {4: re.compile("[\U00010000-\U0010ffff]"), 2: re.compile("[\u0100-\uffff]")}
_WIDE_ESCAPES = {4: re.compile(r"\\u[dD][89abAB]"), 2: re.compile(r"\\u(?!00)")}


def record_memory_limit(job: Job) -> int:
    """Return the bytes that one record may use: 5/8, as sorting and tokenizing need the rest."""
    return max(job.max_memory - INTERPRETER_MEMORY, 64 * MIB) * 5 // 8


def require_record_memory(size: float, location: str, job: Job) -> None:
    if size > record_memory_limit(job):
        cause = f"the record is too large to read within --max-memory {format_size(job.max_memory)}"
        raise InputError(f"{location}: {cause}", "Raise that, or split the record")


def require_room_to_parse(texts: list[str], location: str, job: Job) -> None:
    """Raise InputError if the JSON that `texts` join to is too long, or too large to parse."""
    if (length := sum(map(len, texts))) > MAX_RECORD:
        raise InputError(f"{location}: over {MAX_RECORD // MIB} MiB long", "Split or remove it")
    width = _bytes_per_character([text for text in texts if not text.isascii()], _WIDE_CHARACTERS)
    parsed_width = max(width, _bytes_per_character(texts, _WIDE_ESCAPES))
    values = sum(3 * text.count("{") + text.count("[") + text.count(",") for text in texts)
    # The JSON stays in memory while it is parsed, and the parser over-allocates strings by 25%.
    size = length * (width + 1.25 * parsed_width) + _BYTES_PER_VALUE * values
    require_record_memory(size, location, job)


def _bytes_per_character(texts: list[str], patterns: dict[int, re.Pattern[str]]) -> int:
    return next((size for size, wide in patterns.items() if any(map(wide.search, texts))), 1)


def rendering_memory(record: object) -> int:
    """Estimate the bytes needed to render a parsed record with a chat template.

    The factors were measured: each string is copied twice, and each message six times as it is
    converted. A template makes three more copies of the longest string as it trims and
    concatenates.
    """
    total = longest = 0
    pending = [record]
    while pending:
        value = pending.pop()
        size = sys.getsizeof(value)
        if isinstance(value, str):
            total, longest = total + 2 * size, max(longest, size)
        elif isinstance(value, dict):
            total += 6 * size
            pending += value.values()
        else:
            total += size
            pending += value if isinstance(value, list) else ()
    return total + 3 * longest
