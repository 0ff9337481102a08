"""Reading routing traces, as a stream of pairs (see shape.py) in the order that they were used.

A trace comes from a recording of `exec`, or from another runtime in one of these formats:

llama.cpp:  "MCT1" | u32 layers | u32 used | u32 groups | the groups
            records of  i32 layer | i32 used | i32 n | i32 id[n]
Strata:     records of  i32 layer | i32 k | i32 id[k] | f32 weight[k]
CSV:        lines of    pos,layer,id,id,...

A runtime that is killed leaves its last record unfinished, and that record is passed over.
"""

import csv
import io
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
_NO_EXPERT = 0xFFFF  # in a recording
_Record = tuple[int, tuple[int, ...]]  # a layer, and experts of it

_MAX_LINE = 1 << 16
_MOST_TITLE_LINES = 8
_DELIMITERS = "\t;|, "  # in this order: a comma may be inside a number, and a space anywhere
_POSITION = re.compile(r"pos|tok|step")
_LAYER = re.compile(r"layer|block|blk|il$")
_EXPERT = re.compile(r"(ids?|e|top|k|pick)[\W\d_]*$|.*expert(?!.*(weight|score|prob|count))")
_WHOLE = re.compile(r"([-+]?\d+)(?:[.,]0{1,2})?")
_EXPONENT = re.compile(r"[-+]?\d(\.\d+)?[eE]\+?\d{1,2}")
_NUMERIC = re.compile(rf"[-+]?\d[\d.,'\s]*|{_EXPONENT.pattern}")
_COMMENT = re.compile(r"#+(\s|$)")  # but not #N/A
_ABSENT = ("", "nan", "na", "n/a", "null", "none")  # as rows of unequal length are filled
log = logging.getLogger(__name__)


def recorded_trace(choices: Iterable[Choice], experts: Experts, origin: str) -> Iterator[Pairs]:
    """Yield the pairs of a recording in batches, ordered token by token as in generation.

    A prompt is evaluated block by block, and in that order a cache would seem far too good.
    """
    batch, size, blocks = [np.empty(0, np.int64)], 0, list(experts.tensors)
    for step in _steps(choices):
        picks = np.concatenate([each for _, each in step], axis=1)
        block = np.repeat([block for block, _ in step], [each.shape[1] for _, each in step])
        made = picks != _NO_EXPERT
        if (picks[made] >= experts.count).any() or not np.isin(block, blocks).all():
            raise InputError(f"{origin} is damaged", "Copy or record it again")
        batch.append((block * experts.count + picks)[made & (block < experts.layers)])
        if (size := size + len(batch[-1])) >= _BATCH:
            yield np.concatenate(batch)
            batch, size = batch[:1], 0
    yield np.concatenate(batch)


def _steps(choices: Iterable[Choice]) -> Iterator[list[Choice]]:
    """Group choices into forward passes, in which blocks rise and see the same number of tokens.

    The last block may see fewer tokens of a prompt, and then forms a group of its own.
    """
    step: list[Choice] = []
    for block, picks in choices:
        if step and (block <= step[-1][0] or len(picks) != len(step[-1][1])):
            yield step
            step = []
        step.append((block, picks))
    yield step


def read_trace(path: Path, experts: Experts, encoding: str | None = None) -> Iterator[Pairs]:
    """Yield the pairs of a trace file in batches, without those of MTP blocks.

    The format is told from the content, and gzip and zstd are unpacked.
    """
    if not path.is_file():
        raise InputError(f"{path} is not a file", "Name a routing trace: MCT1, Strata or CSV")
    with (
        open(path, "rb") as file,
        progress("reading a trace", path.stat().st_size) as advance,
        decompress(file, path, advance) as stream,
    ):
        try:
            yield from _pairs(_records(stream, experts, path, encoding), experts)
        except struct.error as error:
            raise InputError(f"{path} is damaged or cut off ({error})", "Get it again") from None
        except ValueError as error:
            raise InputError(
                f"{path} is not a routing trace of this model: {error}",
                "Record one with this model, in MCT1, Strata or CSV form",
            ) from None


def _pairs(records: Iterable[_Record], experts: Experts) -> Iterator[Pairs]:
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


def _records(
    stream: io.BufferedReader, experts: Experts, path: Path, encoding: str | None
) -> Iterator[_Record]:
    if stream.peek().startswith(b"MCT1"):
        return _mct1_records(stream, experts)
    if is_text(stream.peek(), encoding):
        return csv_records(open_text(stream, path, encoding), path)
    return _strata_records(stream)


def _integers(file: IO[bytes], count: int) -> tuple[int, ...] | None:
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
        _integers(file, layers)
        (tensors,) = struct.unpack("<40xI", file.read(44))  # after two shares and three sizes
        _integers(file, 2 * tensors)
    while (head := _integers(file, 3)) and (ids := _integers(file, head[2])) is not None:
        yield head[0], ids


def _strata_records(file: IO[bytes]) -> Iterator[_Record]:
    while (head := _integers(file, 2)) and (both := _integers(file, 2 * head[1])) is not None:
        yield head[0], both[: head[1]]


@dataclass(frozen=True)
class _Columns:
    """Which columns of a CSV trace hold what."""

    delimiter: str
    position: int = 0
    layer: int = 1
    others: frozenset[int] = frozenset()  # that hold no ids

    def parse(self, line: str) -> _Record:
        cells = _cells(line, self.delimiter)
        too_short = len(cells) <= max(self.position, self.layer)
        if too_short or not _NUMERIC.fullmatch(cells[self.position]):
            raise ValueError(line)
        skipped = self.others | {self.position, self.layer}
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
    """Yield the layer and the experts of each row, however a script or a spreadsheet saved them.

    The file may have `# ` comments, and a header with a title above it. Any other line raises
    ValueError, unless it is the last one and was cut off.
    """
    columns: _Columns | None = None
    header, titles, unfinished = "", list[ValueError](), None
    for number, line in enumerate(iter(lambda: text.readline(_MAX_LINE), ""), 1):
        if unfinished:
            raise unfinished
        if len(line) == _MAX_LINE:
            raise ValueError(f"line {number:,} is over {_MAX_LINE:,} characters long")
        row = line.strip("\ufeff\n ")
        if not row.strip(f'"{_DELIMITERS}') or row == header:  # files that were joined repeat it
            continue
        if not columns:
            delimiter = next((each for each in _DELIMITERS if each in row.strip()), ",")
            if columns := _parse_header(row, delimiter, name):
                header = row
                continue
            if _COMMENT.match(row) or row.startswith("sep="):
                continue
            is_title = not _NUMERIC.fullmatch(_cells(row, delimiter)[0])
            if is_title and len(titles) < _MOST_TITLE_LINES:
                titles.append(_row_error(number, row))
                continue
            columns = _Columns(delimiter)
            if titles:  # a header that is not understood may name the columns in another order
                raise titles[0]
        if _COMMENT.match(row):
            continue
        try:
            yield columns.parse(row)
        except ValueError:
            unfinished = _row_error(number, row)
            if line.endswith("\n") or number == 1:
                raise unfinished from None
    if titles and not columns:
        raise titles[0]


def _row_error(number: int, row: str) -> ValueError:
    return ValueError(f"line {number:,} is not pos,layer,id,id,... in whole numbers ({row[:40]!r})")


def _parse_header(row: str, delimiter: str, name: object) -> _Columns | None:
    """Read a header, or return None if the row does not name a position and a layer.

    The columns may come in any order. If some are named as experts (id1, e0, expert_2), the rest
    are left out with a warning.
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
    first = max(position, layer)
    named = [i for i in rest if _EXPERT.match(names[i])]
    # Where ids follow, an `id` in front numbers the rows.
    ids = [i for i in named if i > first or names[i] != "id" or first == len(names) - 1]
    others = [i for i in rest if i not in ids and (i < first or (ids and names[i].strip(".")))]
    if unread := [names[i] for i in others if names[i]]:
        log.warning("%s: these columns are not read as experts: %s", name, ", ".join(unread))
    return _Columns(delimiter, position, layer, frozenset(others))


def _cells(row: str, delimiter: str) -> list[str]:
    try:
        cells = next(csv.reader([row], delimiter=delimiter, skipinitialspace=True), [""])
    except csv.Error as error:
        raise ValueError(str(error)) from None
    if len(cells) == 1:  # a spreadsheet took the whole row for one cell
        cells = cells[0].split(delimiter)
    return [cell.strip() for cell in cells]


def _parse_integer(cell: str) -> int:
    """Parse an integer, also as 3.0 (from a column with gaps) or 3.0e+00 (from numpy.savetxt)."""
    if _EXPONENT.fullmatch(cell) and float(cell).is_integer():
        return int(float(cell))
    if not (match := _WHOLE.fullmatch(cell)):
        raise ValueError(cell)
    return int(match[1])
