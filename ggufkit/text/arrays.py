"""The records of a JSON array, one at a time."""

import io
import re
from collections.abc import Iterator
from typing import IO

from ggufkit.errors import InputError
from ggufkit.text.allowance import Allowance
from ggufkit.text.records import Record

_TAIL = 64  # characters, of which the last may be the start of an escape or of a last comma
_UNFINISHED = re.compile(r"(\\.{0,11}|,[\s\]]*)\Z")
_LAST_COMMA = re.compile(r",\s*\]\s*\Z")
# An escaped backslash or a whole pair; or else half of a pair.
_ESCAPES = re.compile(r"\\(?:(\\|u[dD][89abAB]..\\u[dD][c-fC-F]..)|u[dD][89a-fA-F]..)")


def array_records(stream: IO[str], name: str, allowance: Allowance) -> Iterator[Record]:
    import json_stream
    from json_stream.base import StreamingJSONList

    source = _Vetted(stream, name, allowance)
    try:
        for value in json_stream.load_many(source):
            for item in value if isinstance(value, StreamingJSONList) else [value]:
                yield source.place, json_stream.to_standard_types(item)
                source.start_record()
    except (ValueError, RecursionError, OSError) as error:
        if source.failure:
            raise source.failure from None
        message = f"{source.place}: not valid JSON ({error}). Correct or remove it"
        raise InputError(message) from None


class _Vetted(io.TextIOBase):
    """json_stream takes a record of any length, and turns any failure of a read into a bare
    OSError. It refuses half of a surrogate pair, as scraping leaves, and a comma after the last
    record, as scripts do."""

    def __init__(self, stream: IO[str], name: str, allowance: Allowance) -> None:
        self._stream, self._name, self._allowance, self._number = stream, name, allowance, 0
        self.failure: BaseException | None = None
        self.start_record()

    def start_record(self) -> None:
        self._number += 1
        self.place, self._gauge = f"{self._name}, record {self._number}", self._allowance.gauge()

    def read(self, size: int | None = -1) -> str:
        parts = [more := self._take(size or 0)]
        tail = more[-_TAIL:]
        while more and _UNFINISHED.search(tail):
            parts.append(more := self._take(_TAIL))
            tail = (tail + more)[-_TAIL:]
        text = _ESCAPES.sub(lambda match: match[0] if match[1] else "?", "".join(parts))
        return text if more else _LAST_COMMA.sub("]", text)

    def _take(self, size: int) -> str:
        try:
            self._gauge.add(text := self._stream.read(size), self.place)
        except BaseException as error:
            self.failure = error
            raise
        return text
