"""Split JSON files, Parquet files and llama-server's log into records, one at a time.

A record is one JSON value or Parquet row, paired with its location for error messages.
"""

import itertools
import json
import logging
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from ggufkit.decoding import peek_text
from ggufkit.errors import InputError
from ggufkit.job import Job
from ggufkit.text.documents import DEFAULT_FIELDS, Record, is_known_record, join_chunks
from ggufkit.text.memory import MAX_RECORD, require_record_memory, require_room_to_parse
from ggufkit.text.messages import parse_if_json
from ggufkit.text.omissions import Omissions

_READ_CHARACTERS = 1 << 18
_PARQUET_ROWS = 64  # per read. They are in memory before their size can be checked.
_SEPARATORS = re.compile(r"[\s,]*")
_parse_json_at = json.JSONDecoder(strict=False).raw_decode
log = logging.getLogger(__name__)


def looks_like_records(head: str, field: str | None) -> bool:
    """Return whether a file that starts with `head` is JSON whose first record has a known form."""
    if not (opening := re.match(r"\s*\[?\s*(?=\{)", head)):
        return False
    try:
        return is_known_record(_parse_json_at(head, opening.end())[0], field)
    except (ValueError, RecursionError):  # the first record is longer than the head
        names = (field, field.partition(".")[0]) if field else (*DEFAULT_FIELDS, "instruction")
        return any(re.search(rf'"{re.escape(name)}"\s*:', head) for name in names)


def json_records(stream: IO[str], name: str, job: Job, arrays: bool = False) -> Iterator[Record]:
    """Yield the consecutive JSON values in a stream. A value may span several lines.

    With `arrays`, each item of a top-level array is a record, and its location gives its number
    instead of its line.
    """
    text, at = "", 0  # the buffer, and the offset up to which it has been parsed
    line, number, in_array = 1, 1, False
    while True:
        start = match.end() if (match := _SEPARATORS.match(text, at)) else at
        line += text.count("\n", at, start)
        location = f"{name}, record {number}" if arrays else f"{name}, line {line}"
        if arrays and text.startswith("]" if in_array else "[", start):
            in_array, at = not in_array, start + 1
            continue
        try:
            value, at = _parse_json_at(text, start)
        except (ValueError, RecursionError) as error:
            text, at = text[start:], 0
            if _may_be_incomplete(error) and (more := _read_more(stream, text, location, job)):
                text, more = text + more, ""
                continue
            if not text and not in_array:
                return
            cause = getattr(error, "msg", "it is nested too deeply, or a number is too long")
            cause = cause.removesuffix(" starting at") if text else "the array is not closed"
            message = f"{location}: not valid JSON ({cause})"
            raise InputError(message, "Correct or remove it") from None
        line, number = line + text.count("\n", start, at), number + 1
        if at > len(text) // 2:  # free the text of a long record before it is rendered
            text, at = text[at:], 0
        yield location, value
        del value  # Free it before the next record is parsed.


def _may_be_incomplete(error: Exception) -> bool:
    """Return whether a JSON error may only mean that the buffer ends inside the record."""
    if not isinstance(error, json.JSONDecodeError):
        return False
    # A cut-off literal is reported at its start, and "-Infinity" is the longest.
    return error.msg.startswith("Unterminated") or error.pos + len("-Infinity") >= len(error.doc)


def _read_more(stream: IO[str], text: str, location: str, job: Job) -> str:
    """Read more of the record that `text` starts. It grows by half, so that parses stay few."""
    room = max(MAX_RECORD - len(text), 1)  # one character more shows that it is too long
    more = stream.read(min(max(len(text) // 2, _READ_CHARACTERS), room))
    require_room_to_parse([text, more], location, job)
    return more


def parquet_records(path: Path, field: str | None) -> Iterator[Record]:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        cause = f"{path} is a Parquet file, which needs the `parquet` extra"
        raise InputError(cause, "Run: pip install pyarrow") from None

    def is_wanted(column: Any) -> bool:
        """Skip binary columns, since images and audio are large, unless one is named."""
        type_name = str(column.type)
        is_text = "binary" not in type_name and ("string" in type_name or "json" in type_name)
        return is_text or column.name in names

    names = (field, field.partition(".")[0]) if field else DEFAULT_FIELDS
    try:
        file = pyarrow.parquet.ParquetFile(path)
        columns = [column.name for column in file.schema_arrow if is_wanted(column)]
        batches = file.iter_batches(batch_size=_PARQUET_ROWS, columns=columns or None)
        for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
            yield f"{path}, row {number}", row
    except UnicodeDecodeError:
        cause = f"{path} holds text that is not UTF-8, as Parquet demands"
        raise InputError(cause, "Write the file again") from None
    except pyarrow.ArrowException as error:
        raise InputError(f"{path} is not a whole Parquet file ({error})", "Get it again") from None


def join_streamed_replies(records: Iterable[Record], job: Job) -> Iterator[Record]:
    """Merge consecutive records that are chunks of one streamed reply, and pass on all others."""

    def stream_id(record: Record) -> tuple[object] | None:
        """Return None unless the record is a chunk. The id is in a tuple, as it may be None."""
        value = record[1]
        is_chunk = isinstance(value, dict) and value.get("object") == "chat.completion.chunk"
        return (value.get("id"),) if is_chunk else None

    def within_memory(chunks: Iterable[Record], location: str) -> Iterator[object]:
        size = 0
        for _, chunk in chunks:
            size += len(repr(chunk))
            require_record_memory(size, location, job)
            yield chunk

    for stream, group in itertools.groupby(records, stream_id):
        rest = iter(group)
        if stream is None:
            yield from rest
        else:
            location, first = next(rest)
            yield location, join_chunks(itertools.chain([first], within_memory(rest, location)))


# `llama-server --verbose` prints requests and replies like this, or as JSON with --log-jsonl:
#
#     0.01.108.737 D srv    operator(): converted request: {"messages": ...}
#     0.01.124.599 D Parsed message: {"role": "assistant", ...}
#
# Current builds log only the requests that they convert: those to /v1/responses and /v1/messages.
# Some builds, such as b9222, also print `request:` and `response:` for every exchange. They do so
# after a whole reply has been logged, but before a streamed one.

_COLOUR = re.compile(r"\x1b\[[\d;]*m")
# The log's first line is JSON, or has llama.cpp's timestamp (perhaps after journald's prefix), or
# is one of the server's start-up messages.
_FIRST_LINE = re.compile(
    r'\s*(\{"type": ?"log",|[^\n{"]{0,80}\d\.\d\d\.\d{3}\.\d{3} [IWED] '
    r"|([IWED] )?(srv  |cmn  |(build|build_info|load_backend|ggml_\w+|common_\w+): ))"
)
_REQUEST_OR_REPLY = re.compile(
    r"(?:(?:srv +\S+ )(?P<kind>converted request|request|response)|Parsed message): +(?=\{|data:)"
)


def is_server_log(head: str) -> bool:
    head = _COLOUR.sub("", head)
    return bool(_FIRST_LINE.match(head) and re.search(r"\bsrv  +[\w()]+: ", head))


def server_records(stream: IO[str], name: str, job: Job, omitted: Omissions) -> Iterator[Record]:
    """Yield a record with a "request" and a "response" for each exchange in llama-server's log.

    The log does not say which reply answers which request, so they are paired in order.
    """
    is_json = peek_text(stream).lstrip().startswith("{")
    empty = {"request": None, "response": None}
    start, exchange = "", dict[str, object]()
    for location, entry in (json_records if is_json else _plain_log_entries)(stream, name, job):
        entry = str(entry.get("msg", "") if isinstance(entry, dict) else entry)
        match = _REQUEST_OR_REPLY.search(entry, 0, 200)
        body = match and parse_if_json(_COLOUR.sub("", entry[match.end() :]))
        if not match or (isinstance(body, str) and body[0] == "{"):  # The JSON did not parse.
            omitted.unread.add("entries cut off" if match else "the server's own lines", len(entry))
            continue
        kind = match["kind"] or "parsed"
        side = "request" if kind.endswith("request") else "response"
        # A second request or reply starts a new exchange, but `response` only repeats `parsed`.
        if exchange and (kind == "converted request" or (kind != "response" and side in exchange)):
            yield start, empty | exchange
            exchange = {}
        start = start if exchange else location
        exchange[side] = body
        if kind == "response":
            yield start, empty | exchange
            exchange = {}
    if exchange:
        yield start, empty | exchange
    if not start:
        log.warning(
            f"{name} is llama-server's log, and has no request or reply. "
            "Start the server with --verbose, or with --log-prompts-dir"
        )


def _plain_log_entries(stream: IO[str], name: str, job: Job) -> Iterator[Record]:
    """Yield the entries of a log that is not JSON. A pretty-printed request spans several lines."""
    start, pieces, number = "", list[str](), 0
    length, next_check = 0, _READ_CHARACTERS
    while piece := stream.readline(_READ_CHARACTERS):
        if not pieces or pieces[-1].endswith("\n"):  # the piece starts a line
            number += 1
            if pieces and piece[0] not in ' \t"{}[]':  # The line does not continue a JSON value.
                yield start, _join_entry(pieces, start, job)
                pieces, length, next_check = [], 0, _READ_CHARACTERS
            start = start if pieces else f"{name}, line {number}"
        pieces.append(piece)
        length += len(piece)
        if length > next_check:  # refuse a long entry before all of it has been read
            pieces, next_check = [_join_entry(pieces, start, job)], length * 3 // 2
    if pieces:
        yield start, _join_entry(pieces, start, job)


def _join_entry(pieces: list[str], location: str, job: Job) -> str:
    require_room_to_parse(pieces, location, job)
    return "".join(pieces)
