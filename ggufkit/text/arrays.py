"""The records of a JSON array, one at a time."""

import io
import re
from collections.abc import Iterator
from typing import IO

from ggufkit.errors import InputError
from ggufkit.text.records import MAX_RECORD, Record
from ggufkit.units import MIB

_TAIL = 64  # characters, of which the last may be the start of an escape or of a last comma
_UNFINISHED = re.compile(r"(\\.{0,11}|,[\s\]]*)\Z")
_LAST_COMMA = re.compile(r",\s*\]\s*\Z")
# An escaped backslash or a whole pair; or else half of a pair.
_ESCAPES = re.compile(r"\\(?:(\\|u[dD][89abAB]..\\u[dD][c-fC-F]..)|u[dD][89a-fA-F]..)")


def array_records(stream: IO[str], name: str) -> Iterator[Record]:
    import json_stream
    from json_stream.base import StreamingJSONList

    source, number = _Vetted(stream), 1
    try:
        for value in json_stream.load_many(source):
            for item in value if isinstance(value, StreamingJSONList) else [value]:
                yield f"{name}, record {number}", json_stream.to_standard_types(item)
                source.unclaimed, number = 0, number + 1
    except (ValueError, RecursionError, OSError) as error:
        if source.failure:
            raise source.failure from None
        cause = (
            f"over {MAX_RECORD // MIB} MiB long" if source.too_long else f"not valid JSON ({error})"
        )
        raise InputError(f"{name}, record {number}: {cause}. Correct or remove it") from None


class _Vetted(io.TextIOBase):
    """json_stream takes a record of any length, and turns any failure of a read into a bare
    OSError. It refuses half of a surrogate pair, as scraping leaves, and a comma after the last
    record, as scripts do."""

    def __init__(self, stream: IO[str]) -> None:
        self._stream, self.unclaimed = stream, 0
        self.failure: BaseException | None = None

    @property
    def too_long(self) -> bool:
        return self.unclaimed > MAX_RECORD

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
            text = "" if self.too_long else self._stream.read(size)
        except BaseException as error:
            self.failure = error
            raise
        self.unclaimed += len(text)
        return text
