"""Records out of JSON Lines and Parquet files, one at a time."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from ggufkit.errors import InputError
from ggufkit.units import MIB

TEXT_FIELDS = ("text", "content")
CHAT_FIELDS = ("messages", "conversations", "conversation")
MAX_RECORD = 32 * MIB  # characters
Record = tuple[str, Any]  # where it stands, and its value

_SEPARATORS = re.compile(r"[\s,]*")
_decode = json.JSONDecoder(strict=False).raw_decode


def looks_like_records(head: str, fields: tuple[str, ...]) -> bool:
    """Whether text that starts with `head` holds JSON objects with one of `fields`."""
    if not (opening := re.match(r"\s*\[?\s*(?=\{)", head)):
        return False
    try:
        return any(field in _decode(head, opening.end())[0] for field in fields)
    except (ValueError, RecursionError):  # the first record is longer than the head
        return any(re.search(rf'"{re.escape(field)}"\s*:', head) for field in fields)


def json_records(stream: IO[str], name: str) -> Iterator[Record]:
    """JSON values one after another, each on one line or more."""
    text, line = stream.read(MIB), 1
    at = counted = 0
    while True:
        at = match.end() if (match := _SEPARATORS.match(text, at)) else at
        line, counted = line + text.count("\n", counted, at), at
        try:
            value, at = _decode(text, at)
        except (ValueError, RecursionError) as error:
            text, at, counted = text[at:], 0, 0
            if len(text) > MAX_RECORD:
                cause = f"not valid JSON, or over {MAX_RECORD // MIB} MiB long"
            elif more := stream.read(max(MIB, len(text))):
                text += more
                continue
            elif not text:
                return
            else:
                cause = f"not valid JSON ({getattr(error, 'msg', 'it is nested too deeply')})"
            raise InputError(f"{name}, line {line}: {cause}. Correct or remove it") from None
        yield f"{name}, line {line}", value


def parquet_records(path: Path, fields: tuple[str, ...]) -> Iterator[Record]:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise InputError(
            f"{path} is a Parquet file, which needs the `parquet` extra. Run: pip install pyarrow"
        ) from None
    try:
        file = pyarrow.parquet.ParquetFile(path)
        columns = [name for name in file.schema_arrow.names if name in fields] or None
        batches = file.iter_batches(batch_size=64, columns=columns)
        for number, row in enumerate(row for batch in batches for row in batch.to_pylist()):
            yield f"{path}, row {number + 1}", row
    except pyarrow.ArrowException as error:
        raise InputError(f"{path} is not a whole Parquet file ({error}). Get it again") from None
