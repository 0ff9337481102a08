"""Reading routing traces: the experts that a model picked, in the order that it used them.

Each pick is returned as a *pair* number, `block * experts per block + expert`. A trace comes from
`exec --record`, or from another runtime in one of these formats:

    llama.cpp:  "MCT1" | u32 layers | u32 used | u32 groups | the groups
                records of  i32 layer | i32 used | i32 n | i32 id[n]
    Strata:     records of  i32 layer | i32 k | i32 id[k] | f32 weight[k]
    CSV:        lines of    pos,layer,id,id,...

A truncated last record, as left by a killed runtime, is ignored.
"""

import csv
import logging
import re
import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np

from ggufkit.compression import decompress
from ggufkit.container.model import MAX_BLOCKS
from ggufkit.decoding import is_text, open_text
from ggufkit.errors import InputError
from ggufkit.experts.shape import Experts
from ggufkit.experts.usage import Choice, Pairs
from ggufkit.job import progress

_MAX_IDS = 1 << 20  # in one record
_BATCH = 1 << 18  # pairs
_NO_EXPERT = 0xFFFF  # an unused pick in a recording
_Record = tuple[int, tuple[int, ...]]  # a layer, and the experts picked in it

_MAX_LINE = 1 << 16
_MAX_TITLE_LINES = 8
_DELIMITERS = "\t;|, "  # by priority: a comma may be inside a number, and a space anywhere
# Column names in a CSV header.
_POSITION = re.compile(r"pos|tok|step")
_LAYER = re.compile(r"layer|block|blk|il$")
_EXPERT = re.compile(r"(ids?|e|top|k|pick)[\W\d_]*$|.*expert(?!.*(weight|score|prob|count))")
# Cells of a CSV row.
_INTEGER = re.compile(r"([-+]?\d+)(?:[.,]0{1,2})?")  # 3, 3.0 or 3,00
_EXPONENT = re.compile(r"[-+]?\d(\.\d+)?[eE]\+?\d{1,2}")  # 3.0e+00
_NUMERIC = re.compile(rf"[-+]?\d[\d.,'\s]*|{_EXPONENT.pattern}")  # with any digit separators
_COMMENT = re.compile(r"#+(\s|$)")  # but not #N/A
_ABSENT = ("", "nan", "na", "n/a", "null", "none")  # the padding of rows of unequal length
log = logging.getLogger(__name__)


def recorded_trace(choices: Iterable[Choice], experts: Experts, origin: str) -> Iterator[Pairs]:
    """Yield a recording's picks in batches, reordered token by token as during generation.

    llama.cpp evaluates a prompt block by block. Simulating a cache in that order would greatly
    overstate its hit rate.
    """
    batch, size, blocks = [np.empty(0, np.int64)], 0, list(experts.tensors)
    for step in _forward_passes(choices):
        picks = np.concatenate([each for _, each in step], axis=1)
        block = np.repeat([block for block, _ in step], [each.shape[1] for _, each in step])
        valid = picks != _NO_EXPERT
        if (picks[valid] >= experts.count).any() or not np.isin(block, blocks).all():
            raise InputError(f"{origin} is damaged", "Copy or record it again")
        batch.append((block * experts.count + picks)[valid & (block < experts.layers)])
        if (size := size + len(batch[-1])) >= _BATCH:
            yield np.concatenate(batch)
            batch, size = batch[:1], 0
    yield np.concatenate(batch)


def _forward_passes(choices: Iterable[Choice]) -> Iterator[list[Choice]]:
    """Group a recording's chunks into runs of ascending blocks with the same number of tokens.

    The last block may see fewer of a prompt's tokens, and then forms a separate group.
    """
    step: list[Choice] = []
    for block, picks in choices:
        if step and (block <= step[-1][0] or len(picks) != len(step[-1][1])):
            yield step
            step = []
        step.append((block, picks))
    yield step


def read_trace(path: Path, experts: Experts, encoding: str | None = None) -> Iterator[Pairs]:
    """Yield the picks of a trace file in batches, except those of multi-token prediction blocks.

    The format is detected from the content, which may be compressed with gzip or zstd.
    """
    if not path.is_file():
        raise InputError(f"{path} is not a file", "Name a routing trace: MCT1, Strata or CSV")
    with (
        open(path, "rb") as file,
        progress("reading a trace", path.stat().st_size) as advance,
        decompress(file, path, advance) as stream,
    ):
        try:
            if stream.peek().startswith(b"MCT1"):
                records = _mct1_records(stream, experts)
            elif is_text(stream.peek(), encoding):
                records = csv_records(open_text(stream, path, encoding), path)
            else:
                records = _strata_records(stream)
            yield from _pairs(records, experts)
        except struct.error as error:
            raise InputError(f"{path} is damaged or cut off ({error})", "Get it again") from None
        except ValueError as error:
            raise InputError(
                f"{path} is not a routing trace of this model: {error}",
                "Record one with this model, in MCT1, Strata or CSV form",
            ) from None


def _pairs(records: Iterable[_Record], experts: Experts) -> Iterator[Pairs]:
    """Validate records against the model, and yield their picks as batches of pair numbers."""
    pairs: list[int] = []
    routed = set(experts.routed)
    for layer, ids in records:
        if not 0 <= layer < experts.blocks or (layer < experts.layers) != (layer in routed):
            raise ValueError(f"it routes in block {layer}, which has no experts")
        if stray := [each for each in ids if not 0 <= each < experts.count]:
            raise ValueError(f"it picks expert {stray[0]}, and there are {experts.count}")
        if layer in routed:
            pairs += [layer * experts.count + each for each in ids]
        if len(pairs) >= _BATCH:
            yield np.array(pairs, np.int64)
            pairs = []
    yield np.array(pairs, np.int64)


def _read_int32s(file: IO[bytes], count: int) -> tuple[int, ...] | None:
    """Read `count` 32-bit integers, or return None if the file ends first."""
    if not 0 <= count <= _MAX_IDS:
        raise ValueError(f"a record claims {count:,} numbers")
    data = file.read(4 * count)
    return struct.unpack(f"<{count}i", data) if len(data) == 4 * count else None


def _mct1_records(file: IO[bytes], experts: Experts) -> Iterator[_Record]:
    *_, groups = struct.unpack("<4sIII", file.read(16))
    if groups > MAX_BLOCKS:
        raise ValueError(f"it claims {groups:,} groups of layers")
    for _ in range(groups):
        _, count, layers = struct.unpack("<III", file.read(12))
        if count != experts.count:
            raise ValueError(f"it has {count} experts in a layer, not {experts.count}")
        _read_int32s(file, layers)
        (tensors,) = struct.unpack("<40xI", file.read(44))  # skips 2 ratios and 3 sizes
        _read_int32s(file, 2 * tensors)
    while (head := _read_int32s(file, 3)) and (ids := _read_int32s(file, head[2])) is not None:
        yield head[0], ids


def _strata_records(file: IO[bytes]) -> Iterator[_Record]:
    while (head := _read_int32s(file, 2)) and (both := _read_int32s(file, 2 * head[1])) is not None:
        yield head[0], both[: head[1]]


@dataclass(frozen=True)
class _Columns:
    """The column layout of a CSV trace, by which its rows are parsed."""

    delimiter: str
    position: int = 0
    layer: int = 1
    ignored: frozenset[int] = frozenset()  # All remaining columns hold expert ids.

    def parse(self, line: str) -> _Record:
        cells = _cells(line, self.delimiter)
        too_short = len(cells) <= max(self.position, self.layer)
        if too_short or not _NUMERIC.fullmatch(cells[self.position]):
            raise ValueError(line)
        skipped = self.ignored | {self.position, self.layer}
        ids = [cell for i, cell in enumerate(cells) if i not in skipped]
        try:
            return int(cells[self.layer]), tuple(map(int, ids))
        except ValueError:
            pass
        # The ids may be floats, or a list in one cell.
        inner = r"[\s,\[\]]" if self.delimiter == "," else r",?\s|[\[\]]"
        words = (word for cell in ids for word in re.split(inner, cell))
        present = (word for word in words if word.lower() not in _ABSENT)
        return _parse_integer(cells[self.layer]), tuple(map(_parse_integer, present))


def csv_records(text: IO[str], name: object) -> Iterator[_Record]:
    """Yield (layer, expert ids) for each row of a CSV trace, in any common dialect.

    The file may have `# ` comments, and a header with title lines above it. Any other line that
    does not parse raises ValueError, unless it is a truncated last line.
    """
    columns: _Columns | None = None
    header = ""
    # These errors are deferred. A title line is an error only if no header follows it, and a bad
    # row without a newline only if it is not the last.
    title_errors: list[ValueError] = []
    row_error = None
    for number, line in enumerate(iter(lambda: text.readline(_MAX_LINE), ""), 1):
        if row_error:
            raise row_error
        if len(line) == _MAX_LINE:
            raise ValueError(f"line {number:,} is over {_MAX_LINE:,} characters long")
        row = line.strip("\ufeff\n ")
        if not row.strip(f'"{_DELIMITERS}') or row == header:  # Concatenated files repeat it.
            continue
        if not columns:
            delimiter = next((each for each in _DELIMITERS if each in row.strip()), ",")
            if columns := _parse_header(row, delimiter, name):
                header = row
                continue
            if _COMMENT.match(row) or row.startswith("sep="):
                continue
            is_title = not _NUMERIC.fullmatch(_cells(row, delimiter)[0])
            if is_title and len(title_errors) < _MAX_TITLE_LINES:
                title_errors.append(_row_error(number, row))
                continue
            columns = _Columns(delimiter)
            if title_errors:  # It may be an unrecognized header, with columns in another order.
                raise title_errors[0]
        if _COMMENT.match(row):
            continue
        try:
            yield columns.parse(row)
        except ValueError:
            row_error = _row_error(number, row)
            if line.endswith("\n") or number == 1:
                raise row_error from None
    if title_errors and not columns:
        raise title_errors[0]


def _row_error(number: int, row: str) -> ValueError:
    return ValueError(f"line {number:,} is not pos,layer,id,id,... in whole numbers ({row[:40]!r})")


def _parse_header(row: str, delimiter: str, name: object) -> _Columns | None:
    """Parse a CSV header, or return None if the row does not name a position and a layer column.

    The columns may come in any order. If some are named like experts (id1, e0, expert_2), any
    others are ignored with a warning.
    """
    names = [cell.lower().lstrip("# ") for cell in _cells(row.lstrip("# "), delimiter)]
    position, layer = (
        next((i for i, each in enumerate(names) if pattern.match(each)), None)
        for pattern in (_POSITION, _LAYER)
    )
    if names[0] == "pos" and layer is None:
        layer = 1
    if position is None or layer is None:
        return None
    rest = [i for i in range(len(names)) if i not in (position, layer)]
    ids_after = max(position, layer)
    ids = [i for i in rest if _EXPERT.match(names[i])]
    if ids_after < len(names) - 1:  # With more columns to come, a leading `id` is a row number.
        ids = [i for i in ids if i > ids_after or names[i] != "id"]
    # Later columns hold ids too if none is named like an expert, or if their name is "" or "...".
    ignored = [i for i in rest if i not in ids and (i < ids_after or (ids and names[i].strip(".")))]
    if unread := [names[i] for i in ignored if names[i]]:
        log.warning("%s: these columns are not read as experts: %s", name, ", ".join(unread))
    return _Columns(delimiter, position, layer, frozenset(ignored))


def _cells(row: str, delimiter: str) -> list[str]:
    try:
        cells = next(csv.reader([row], delimiter=delimiter, skipinitialspace=True), [""])
    except csv.Error as error:
        raise ValueError(str(error)) from None
    if len(cells) == 1:  # A spreadsheet may have quoted the whole row as one cell.
        cells = cells[0].split(delimiter)
    return [cell.strip() for cell in cells]


def _parse_integer(cell: str) -> int:
    """Parse an integer, also as 3.0 (from a column with gaps) or 3.0e+00 (from numpy.savetxt)."""
    if _EXPONENT.fullmatch(cell) and float(cell).is_integer():
        return int(float(cell))
    if not (match := _INTEGER.fullmatch(cell)):
        raise ValueError(cell)
    return int(match[1])
