"""Finding a paged model's table files, and checking that they belong to its trunk."""

import contextlib
import itertools
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from ggufkit.container.files import is_bare_name
from ggufkit.container.header import Header, Tensor, TensorShape
from ggufkit.container.metadata import Kind, Value
from ggufkit.container.model import Model, Structure
from ggufkit.container.tensors import TABLE
from ggufkit.container.types import TensorType
from ggufkit.errors import ModelError
from ggufkit.store.manifest import Manifest, manifest_path, read_manifest
from ggufkit.table.format import (
    ID_BYTES,
    PARTS,
    PREFIX,
    Paging,
    prefixed,
    read_paging,
    require_version,
)
from ggufkit.table.geometry import has_table, rows_per_token

_CHECKSUM_KEYS = (f"{PREFIX}.index_checksum", f"{PREFIX}.list_checksum")


@dataclass(frozen=True)
class TableFiles:
    id: str
    paging: Paging
    headers: tuple[Header, ...]  # hot, then cold

    @property
    def paths(self) -> list[Path]:
        return [header.path for header in self.headers]

    @property
    def nbytes(self) -> int:
        return sum(header.file_size for header in self.headers)


@dataclass(frozen=True)
class LogicalTensor:
    """A tensor as the model computes with it, wherever its bytes are stored."""

    name: str
    shape: tuple[int, ...]
    type: TensorType
    nbytes: int


def is_paged(model: Structure) -> bool:
    return f"{PREFIX}.id" in model.metadata


def format_of(model: Structure) -> Literal["standard", "paged"]:
    return "paged" if is_paged(model) else "standard"


def paging_of(model: Model) -> Paging | None:
    """Return how the model's table lies in pages, or None for a standard model."""
    return open_table_files(model).paging if is_paged(model) else None


def companion_files(model: Model) -> tuple[Header, ...]:
    """Return the headers of the hot and the cold file. A standard model has neither."""
    return open_table_files(model).headers if is_paged(model) else ()


def companion_bytes(model: Model) -> int:
    return sum(header.file_size for header in companion_files(model))


def headers_of(model: Model) -> list[Header]:
    """Return the header of every file that running the model needs."""
    return [*model.shards, *companion_files(model)]


def files_of(model: Model) -> list[Path]:
    return [header.path for header in headers_of(model)]


def logical_tensors(model: Model) -> dict[str, TensorShape]:
    """Return a model's tensors by name, with a paged table in place of its stub.

    That table has its true shape, the type of its cold pages, and the size of its two files.
    """
    tensors: dict[str, TensorShape] = dict(model.tensors)
    if paging := paging_of(model):
        shape = paging.width, paging.rows
        tensors[TABLE] = LogicalTensor(TABLE, shape, paging.cold_type, companion_bytes(model))
    return tensors


def stored_tensors(model: Model) -> list[TensorShape]:
    """Return a model's tensors with one entry for each type that they are stored in.

    So a paged table appears twice, with the rows, type and size of its hot and of its cold file.
    """
    tensors = without_stub(model)
    if paging := paging_of(model):
        for part, header in zip(paging.parts, companion_files(model), strict=True):
            shape = paging.width, paging.rows_in(part)
            tensors.append(LogicalTensor(TABLE, shape, part.type, header.file_size))
    return tensors


def is_stub(model: Structure, name: str) -> bool:
    """Tell whether a tensor is the placeholder that a paged trunk has for its table."""
    return name == TABLE and is_paged(model)


def is_hashed_table(model: Structure, name: str) -> bool:
    """Tell whether a tensor is the n-gram table or its stub. Gemma's tensor of that name is not."""
    return name == TABLE and has_table(model)


def without_stub(model: Structure) -> list[TensorShape]:
    return [tensor for name, tensor in model.tensors.items() if not is_stub(model, name)]


def without_hashed_table(model: Structure) -> list[TensorShape]:
    return [tensor for name, tensor in model.tensors.items() if not is_hashed_table(model, name)]


def unpaged_table(model: Model) -> Tensor | None:
    """Return the table that llama.cpp itself would map, hashed or Gemma's, if there is one."""
    return None if is_paged(model) else model.tensors.get(TABLE)


def open_table_files(model: Model) -> TableFiles:
    if f"{PREFIX}.part" in model.metadata:
        message = f"{model.path} is a table file. Name the .gguf file that it belongs to"
        raise ModelError("paged.trunk", message)
    require_version(model.keys)
    keys = model.keys.under(PREFIX)
    names = [keys.text(f"{part}_file") for part in PARTS]
    table_id = keys.text("id")
    if not all(map(is_bare_name, names)) or not re.fullmatch("[0-9a-f]" * 2 * ID_BYTES, table_id):
        cause = "its table's id is malformed, or a table file's name is a path"
        raise ModelError("paged.trunk", f"{model.path} is damaged: {cause}", "Download it again")
    paths = [_beside(model, name) for name in names]
    headers = tuple(map(model.location.header, paths))
    paging = read_paging(headers[0].keys)
    for part, header in zip(PARTS, headers, strict=True):
        own = header.keys.under(PREFIX)
        if (own.text("id", ""), own.text("part", "")) != (table_id, part):
            raise ModelError(
                "paged.binding",
                f"{header.path} is not the {part} table file that {model.path} was made with",
                "Download all of the model's files from one release",
            )
        found = [(tensor.name, tensor.shape, tensor.type) for tensor in header.tensors]
        wanted = [(slab.name, slab.shape, slab.type) for slab in paging.slabs(part)]
        agrees = all(header.metadata.get(k) == headers[0].metadata.get(k) for k in _CHECKSUM_KEYS)
        if found != wanted or read_paging(header.keys) != paging or not agrees:
            message = f"{header.path} is damaged: it does not fit its keys. Download it again"
            raise ModelError("paged.header", message)
    return TableFiles(table_id, paging, headers)


def _beside(trunk: Model, name: str) -> Path:
    if path := trunk.location.beside(trunk.path, name):
        return path
    raise ModelError(
        "paged.missing",
        f"{trunk.path} is a paged model, and its table file {name} is not beside it",
        "Put the file there, or a symlink to it",
    )


# The digests on record for a model's files: in its manifest, and in a paged model's trunk.


class RecordedDigest(NamedTuple):
    path: Path
    blake3: str
    listed_in: str  # the name of the file that gives the digest
    size: int | None = None

    @property
    def mismatch_message(self) -> str:
        return f"{self.path} does not have the digest that {self.listed_in} gives"

    @property
    def complaint(self) -> str:  # OLD: mismatch_message
        return self.mismatch_message

    @property
    def keeper(self) -> str:  # OLD: listed_in
        return self.listed_in


def recorded_digests(model: Model, manifest: Manifest | None) -> list[RecordedDigest]:
    """Of the files that are there."""
    seals = []
    if is_paged(model):
        for part, path in zip(PARTS, open_table_files(model).paths, strict=True):
            seals.append(
                RecordedDigest(path, model.keys.text(f"{PREFIX}.{part}_blake3"), model.path.name)
            )
    if not manifest:
        seals += (seal for shard in model.shards for seal in _behind_symlink(shard.path))
    own = {path.name: path for path in files_of(model)}
    for entry in manifest.files if manifest else ():
        if (path := own.get(entry.name, model.path.with_name(entry.name))).exists():
            seals.append(
                RecordedDigest(path, entry.blake3, manifest_path(model.path).name, entry.size)
            )
    return list({(seal.path, seal.blake3): seal for seal in seals}.values())


def _behind_symlink(path: Path) -> Iterator[RecordedDigest]:
    """A second name, such as latest.gguf, has no manifest, but the file that it leads to may."""
    if path.is_symlink():
        with contextlib.suppress(ModelError, OSError):
            keeper = manifest_path(real := path.resolve())
            for entry in read_manifest(keeper).files:
                if entry.name == real.name:
                    yield RecordedDigest(path, entry.blake3, keeper.name, entry.size)


# Reads per token against resident rows. A paged trunk keeps the curve that was measured for it.


# Where nothing was measured, figures for English prose stand in: the stock table's from
# benchmarks/page_reads.py, and the least gain of benchmarks/starter.py.
_DISTINCT_PAGES = 0.8  # for each row that a token uses, in a stock table
_STARTER_GAINS = {0.0: 1.45, 1 / 27: 1.6, 4 / 27: 1.75}  # by the share of rows resident


@dataclass(frozen=True)
class ReadCurve:
    stock: float  # reads per token in stock order, with nothing resident
    rows: tuple[int, ...]  # resident, from none to all
    reads: tuple[float, ...]
    measured: bool = False

    @property
    def keys(self) -> dict[str, Value]:
        return prefixed(
            {
                "curve_stock": Value.of(Kind.F32, self.stock),
                "curve_rows": Value.array(Kind.U64, self.rows),
                "curve_reads": Value.array(Kind.F32, self.reads),
            }
        )


def typical_curve(rows: int, rows_per_token: int, clustered: bool) -> ReadCurve:
    stock = _DISTINCT_PAGES * rows_per_token
    gains = _STARTER_GAINS if clustered else {0.0: 1.0}
    points = {round(share * rows): stock / gain for share, gain in gains.items()} | {rows: 0.0}
    return ReadCurve(stock, tuple(points), tuple(points.values()))


def stored_curve(model: Structure) -> ReadCurve | None:
    keys = model.keys.under(PREFIX)
    if "curve_rows" not in keys:
        return None
    stock = keys.number("curve_stock")
    rows, reads = keys.integers("curve_rows"), keys.numbers("curve_reads")
    points = list(zip(rows, reads, strict=False))
    falling = all(a[0] < b[0] and a[1] >= b[1] >= 0 for a, b in itertools.pairwise(points))
    if not (falling and len(rows) == len(reads) > 1 and 0 < stock + reads[0] < math.inf):
        message = f"{model.path} is damaged: its curve of reads does not fall. Download it again"
        raise ModelError("paged.trunk", message)
    return ReadCurve(stock, tuple(rows), tuple(reads), measured=True)


def table_of(model: Model) -> tuple[Paging | None, ReadCurve | None]:
    """How the model's table lies now, and what it costs to read."""
    if TABLE not in model.tensors:
        return None, None
    if not is_paged(model):
        return None, typical_curve(model.tensors[TABLE].rows, rows_per_token(model), False)
    paging = open_table_files(model).paging
    typical = typical_curve(paging.stored_rows, rows_per_token(model), bool(paging.profiled_rows))
    return paging, stored_curve(model) or typical
