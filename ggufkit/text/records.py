"""Read the records of JSON files, Parquet files and llama-server's log, one at a time."""

import itertools
import json
import logging
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from ggufkit.errors import InputError
from ggufkit.job import Job
from ggufkit.text.documents import USUAL_FIELDS, Record, holds_text, join_chunks
from ggufkit.text.losses import Losses
from ggufkit.text.memory import MAX_RECORD, require_record_memory, require_room_to_parse
from ggufkit.text.messages import parse_if_json

_BLOCK = 1 << 18  # characters
_PARQUET_ROWS = 64
_SEPARATORS = re.compile(r"[\s,]*")
_decode = json.JSONDecoder(strict=False).raw_decode
log = logging.getLogger(__name__)


def looks_like_records(head: str, field: str | None) -> bool:
    """Return whether a text that starts with `head` is made of JSON objects that hold text."""
    if not (opening := re.match(r"\s*\[?\s*(?=\{)", head)):
        return False
    try:
        return holds_text(_decode(head, opening.end())[0], field)
    except (ValueError, RecursionError):  # the first record is longer than the head
        names = (field, field.partition(".")[0]) if field else (*USUAL_FIELDS, "instruction")
        return any(re.search(rf'"{re.escape(name)}"\s*:', head) for name in names)


def json_records(stream: IO[str], name: str, job: Job, arrays: bool = False) -> Iterator[Record]:
    """Yield JSON values that follow one another, each on one line or more.

    With `arrays`, the items of an array at the top level are records, and are counted by number.
    """
    text, at, line, number, in_array = "", 0, 1, 1, False
    while True:
        start = match.end() if (match := _SEPARATORS.match(text, at)) else at
        line += text.count("\n", at, start)
        place = f"{name}, record {number}" if arrays else f"{name}, line {line}"
        if arrays and text.startswith("]" if in_array else "[", start):
            in_array, at = not in_array, start + 1
            continue
        try:
            value, at = _decode(text, start)
        except (ValueError, RecursionError) as error:
            text, at = text[start:], 0
            if _needs_more_text(error) and (more := _read_more(stream, text, place, job)):
                text, more = text + more, ""
                continue
            if not text and not in_array:
                return
            cause = getattr(error, "msg", "it is nested too deeply, or a number is too long")
            cause = cause.removesuffix(" starting at") if text else "the array is not closed"
            raise InputError(f"{place}: not valid JSON ({cause})", "Correct or remove it") from None
        line, number = line + text.count("\n", start, at), number + 1
        if at > len(text) // 2:  # free the text of a long record before it is rendered
            text, at = text[at:], 0
        yield place, value
        del value  # before the next is parsed


def _needs_more_text(error: Exception) -> bool:
    """Return whether parsing may have failed only because the text ended inside the record."""
    if not isinstance(error, json.JSONDecodeError):
        return False
    return error.msg.startswith("Unterminated") or error.pos + len("-Infinity") >= len(error.doc)


def _read_more(stream: IO[str], text: str, place: str, job: Job) -> str:
    """Read on after the start of a record. A long one grows by half, so that retries stay few."""
    room = max(MAX_RECORD - len(text), 1)  # one character more shows that it is too long
    more = stream.read(min(max(len(text) // 2, _BLOCK), room))
    require_room_to_parse([text, more], place, job)
    return more


def parquet_records(path: Path, field: str | None) -> Iterator[Record]:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        cause = f"{path} is a Parquet file, which needs the `parquet` extra"
        raise InputError(cause, "Run: pip install pyarrow") from None

    def is_wanted(column: Any) -> bool:
        """Leave out columns of images and sound, which are large."""
        kind = str(column.type)
        is_text = "binary" not in kind and ("string" in kind or "json" in kind)
        return is_text or column.name in names

    names = (field, field.partition(".")[0]) if field else USUAL_FIELDS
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
    """Make one record of each streamed reply that was logged with a chunk on each line."""

    def stream_id(record: Record) -> tuple[object] | None:
        value = record[1]
        is_chunk = isinstance(value, dict) and value.get("object") == "chat.completion.chunk"
        return (value.get("id"),) if is_chunk else None

    def chunks(run: Iterable[Record], start: str) -> Iterator[object]:
        size = 0
        for _, chunk in run:
            require_record_memory(size := size + len(repr(chunk)), start, job)
            yield chunk

    for stream, group in itertools.groupby(records, stream_id):
        run = iter(group)
        if stream is None:
            yield from run
        else:
            start, first = next(run)
            yield start, join_chunks(itertools.chain([first], chunks(run, start)))


# `llama-server --verbose` prints requests and replies like this, or as JSON with --log-jsonl:
#
#     0.01.108.737 D srv    operator(): converted request: {"messages": ...}
#     0.01.124.599 D Parsed message: {"role": "assistant", ...}
#
# Some builds print `request:` and `response:` too, after a reply but before a stream.

_COLOUR = re.compile(r"\x1b\[[\d;]*m")
# A first line has the time, maybe after a journal's own, or is one that a server starts with.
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


def server_records(
    stream: IO[str], name: str, job: Job, losses: Losses, is_json: bool
) -> Iterator[Record]:
    """Yield a record with a "request" and a "response" for each exchange in llama-server's log."""
    empty = {"request": None, "response": None}
    start, exchange = "", dict[str, object]()
    for place, entry in (json_records if is_json else _plain_log_entries)(stream, name, job):
        entry = str(entry.get("msg", "") if isinstance(entry, dict) else entry)
        match = _REQUEST_OR_REPLY.search(entry, 0, 200)
        body = match and parse_if_json(_COLOUR.sub("", entry[match.end() :]))
        if not match or (isinstance(body, str) and body[0] == "{"):
            losses.unread.add("entries cut off" if match else "the server's own lines", len(entry))
            continue
        kind = match["kind"] or "parsed"
        side = "request" if kind.endswith("request") else "response"
        # A side that is there already belongs to the exchange before. `response` repeats `parsed`.
        if exchange and (kind == "converted request" or (kind != "response" and side in exchange)):
            yield start, empty | exchange
            exchange = {}
        start = start if exchange else place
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
    """Yield each entry's text. A request is printed as it was sent, which may be on many lines."""
    start, pieces, number = "", list[str](), 0
    length, next_check = 0, _BLOCK
    while piece := stream.readline(_BLOCK):
        if not pieces or pieces[-1].endswith("\n"):  # the piece starts a line
            number += 1
            if pieces and piece[0] not in ' \t"{}[]':
                yield start, _join_entry(pieces, start, job)
                pieces, length, next_check = [], 0, _BLOCK
            start = start if pieces else f"{name}, line {number}"
        pieces.append(piece)
        length += len(piece)
        if length > next_check:  # refuse a long entry before all of it has been read
            pieces, next_check = [_join_entry(pieces, start, job)], length * 3 // 2
    if pieces:
        yield start, _join_entry(pieces, start, job)


def _join_entry(pieces: list[str], place: str, job: Job) -> str:
    require_room_to_parse(pieces, place, job)
    return "".join(pieces)
