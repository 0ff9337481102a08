"""Records out of JSON Lines and Parquet files, one at a time."""

import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from ggufkit.errors import InputError
from ggufkit.text.allowance import Allowance, Gauge
from ggufkit.text.exchanges import CHAT_FIELDS, TEXT_FIELDS, holds_text
from ggufkit.units import MIB

Record = tuple[str, Any]  # where it stands, and its value

_SEPARATORS = re.compile(r"[\s,]*")
_NEXT_RECORD = re.compile(r"\}[ ,]*\{")
_LONGEST_WORD = len("-Infinity")  # an error nearer to the end of the text may be only that end
_USUAL_FIELDS = (*TEXT_FIELDS, *CHAT_FIELDS, "instruction")
_BLOCK, _ROWS = 1 << 16, 64
_decode = json.JSONDecoder(strict=False).raw_decode


def looks_like_records(head: str, field: str | None) -> bool:
    """Whether text that starts with `head` holds JSON objects that have text."""
    if not (opening := re.match(r"\s*\[?\s*(?=\{)", head)):
        return False
    try:
        return holds_text(_decode(head, opening.end())[0], field)
    except (ValueError, RecursionError):  # the first record is longer than the head
        names = (field, field.partition(".")[0]) if field else _USUAL_FIELDS
        return any(re.search(rf'"{re.escape(name)}"\s*:', head) for name in names)


def json_records(stream: IO[str], name: str, allowance: Allowance) -> Iterator[Record]:
    """JSON values one after another, each on one line or more."""
    text, line = stream.read(MIB), 1
    at = counted = 0
    gauge: Gauge | None = None  # of a record that runs past the text at hand
    while True:
        at = match.end() if (match := _SEPARATORS.match(text, at)) else at
        line, counted = line + text.count("\n", counted, at), at
        place = f"{name}, line {line}"
        try:
            value, at = _decode(text, at)
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", "it is nested too deeply, or a number is too long")
            near_end = getattr(error, "pos", -_LONGEST_WORD) + _LONGEST_WORD >= len(text)
            cut = near_end or cause.startswith("Unterminated")
        else:
            if gauge:  # free its text
                line += text.count("\n", counted, at)
                text, at, counted, gauge = text[at:], 0, 0, None
            yield place, value
            del value
            continue
        text, at, counted = text[at:], 0, 0
        if not text:
            if text := stream.read(MIB):
                continue
            return
        if not gauge:
            (gauge := allowance.gauge()).add(text, place)
        if not cut or len(text) == len(text := _extended(text, stream, gauge, place)):
            cause = cause.removesuffix(" starting at")
            raise InputError(f"{place}: not valid JSON ({cause})", "Correct or remove it")


def _extended(text: str, stream: IO[str], gauge: Gauge, place: str) -> str:
    """To the end of a line. A record of many lines grows by a quarter, so it is seldom retried."""
    blocks = [text]
    for _ in range(len(text) // 4 // _BLOCK + 1 if "\n" in text else 0):
        blocks.append(stream.read(_BLOCK))
        gauge.add(blocks[-1], place)
    for piece in _rest_of_line(stream, gauge, place):
        blocks.append(piece)
        if len(blocks) * _BLOCK > max(len(text), MIB) and _NEXT_RECORD.search(piece):
            break  # records may follow each other on one line
    return "".join(blocks)


def _rest_of_line(stream: IO[str], gauge: Gauge, place: str) -> Iterator[str]:
    while piece := stream.readline(_BLOCK):
        gauge.add(piece, place)
        yield piece
        if piece[-1] == "\n":
            return


def lines_of(stream: IO[str], name: str, allowance: Allowance) -> Iterator[tuple[str, str]]:
    for number in itertools.count(1):
        place = f"{name}, line {number}"
        if not (line := "".join(_rest_of_line(stream, allowance.gauge(), place))):
            return
        yield place, line


def parquet_records(path: Path, field: str | None) -> Iterator[Record]:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise InputError(
            f"{path} is a Parquet file, which needs the `parquet` extra", "Run: pip install pyarrow"
        ) from None
    names = (field, field.partition(".")[0]) if field else TEXT_FIELDS + CHAT_FIELDS
    try:
        file = pyarrow.parquet.ParquetFile(path)
        columns = [
            column.name
            for column in file.schema_arrow
            if column.name in names or _is_textual(str(column.type))
        ]
        batches = file.iter_batches(batch_size=_ROWS, columns=columns or None)
        for number, row in enumerate(row for batch in batches for row in batch.to_pylist()):
            yield f"{path}, row {number + 1}", row
    except UnicodeDecodeError:
        raise InputError(
            f"{path} holds text that is not UTF-8, as Parquet demands", "Write the file again"
        ) from None
    except pyarrow.ArrowException as error:
        raise InputError(f"{path} is not a whole Parquet file ({error})", "Get it again") from None


def _is_textual(kind: str) -> bool:
    """Images and sound are large, and stay on the disk."""
    return ("string" in kind or "json" in kind) and "binary" not in kind
