"""Listing a model's tensors and files in the same way, whether or not its n-gram table is paged.

A standard model holds the table as one tensor. A paged model has a placeholder tensor, the *stub*,
and keeps the rows in two *companion* files, hot and cold. This module also reads what a model
records about those files: their digests, and the page reads per token that they cost.

It reads only headers, and does not import numba.
"""

import contextlib
import itertools
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from ggufkit.container.files import is_bare_name
from ggufkit.container.header import Header, Tensor, TensorShape, TensorSpec
from ggufkit.container.metadata import Kind, Value
from ggufkit.container.model import Model, Structure
from ggufkit.container.tensors import TABLE
from ggufkit.container.types import TensorType
from ggufkit.errors import ModelError
from ggufkit.store.manifest import Manifest, manifest_path, read_manifest
from ggufkit.table import format
from ggufkit.table.format import ID_BYTES, PARTS, PREFIX, Paging, damage_error, read_paging
from ggufkit.table.geometry import has_table, rows_per_token

_CHECKSUM_KEYS = (f"{PREFIX}.index_checksum", f"{PREFIX}.list_checksum")
# Defaults for a table whose reads were not measured, both from English prose. The first is the
# pages read per row lookup in the original row order (benchmarks/page_reads.py). The second is the
# smallest factor by which the starter profile's order cuts that (benchmarks/starter.py).
_READS_PER_LOOKUP = 0.8
_STARTER_GAINS = {0.0: 1.45, 1 / 27: 1.6, 4 / 27: 1.75}  # by the fraction of rows in RAM


def is_paged(model: Structure) -> bool:
    return f"{PREFIX}.id" in model.metadata


def format_of(model: Structure) -> Literal["standard", "paged"]:
    return "paged" if is_paged(model) else "standard"


def paging_of(model: Model) -> Paging | None:
    """Return how the model's table is divided into pages, or None for a standard model."""
    return open_table_files(model).paging if is_paged(model) else None


@dataclass(frozen=True)
class LogicalTensor:
    """Presents a paged n-gram table as an ordinary tensor, for code that lists or sums tensors.

    Such a table lies outside the GGUF, in a hot file for RAM and a cold file for storage. This
    stands for the whole table, or for its rows in one of those files."""

    name: str
    shape: tuple[int, ...]
    type: TensorType
    nbytes: int


def logical_tensors(model: Model) -> dict[str, TensorShape]:
    """Return a model's tensors by name, with a paged table's stub replaced by the real table.

    That entry has the table's full shape, the type of its cold pages, and the size of both files.
    """
    tensors: dict[str, TensorShape] = dict(model.tensors)
    if paging := paging_of(model):
        shape = paging.width, paging.rows
        tensors[TABLE] = LogicalTensor(TABLE, shape, paging.cold_type, companion_bytes(model))
    return tensors


def stored_tensors(model: Model) -> list[TensorShape]:
    """List a model's tensors so that their sizes can be summed by type.

    A paged table appears twice, with the rows, type and size of its hot and of its cold file.
    """
    tensors = without_stub(model)
    if paging := paging_of(model):
        for part, header in zip(paging.parts, companion_files(model), strict=True):
            shape = paging.width, paging.rows_in(part)
            tensors.append(LogicalTensor(TABLE, shape, part.type, header.file_size))
    return tensors


def is_stub(model: Structure, name: str) -> bool:
    """Tell whether `name` is the placeholder tensor that a paged model has for its table."""
    return name == TABLE and is_paged(model)


def is_hashed_table(model: Structure, name: str) -> bool:
    """Tell whether `name` is the n-gram table or its stub, and not Gemma's table of that name."""
    return name == TABLE and has_table(model)


def without_stub(model: Structure) -> list[TensorShape]:
    return [tensor for name, tensor in model.tensors.items() if not is_stub(model, name)]


def without_hashed_table(model: Structure) -> list[TensorShape]:
    return [tensor for name, tensor in model.tensors.items() if not is_hashed_table(model, name)]


def unpaged_table(model: Model) -> Tensor | None:
    """Return the table tensor, n-gram or Gemma's, or None if the model is paged or has none."""
    return None if is_paged(model) else model.tensors.get(TABLE)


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


@dataclass(frozen=True)
class TableFiles:
    """A paged model's hot and cold file, checked against its trunk."""

    id: str
    paging: Paging
    headers: tuple[Header, ...]  # hot, then cold

    @property
    def paths(self) -> list[Path]:
        return [header.path for header in self.headers]


def open_table_files(model: Model) -> TableFiles:
    """Find a paged model's hot and cold file, and check that they belong to its trunk."""
    if f"{PREFIX}.part" in model.metadata:
        remedy = "Name the .gguf file that it belongs to"
        raise ModelError("paged.trunk", f"{model.path} is a table file", remedy)
    format.require_version(model.keys)
    keys = model.keys.under(PREFIX)
    names, table_id = [keys.text(f"{part}_file") for part in PARTS], keys.text("id")
    if not all(map(is_bare_name, names)) or not re.fullmatch("[0-9a-f]" * 2 * ID_BYTES, table_id):
        cause = "its table's id is malformed, or a table file's name is a path"
        raise damage_error("paged.trunk", model.path, cause)
    paths = [_find_table_file(model, name) for name in names]
    hot, _ = headers = tuple(map(model.location.header, paths))
    paging = read_paging(hot.keys)
    for part, header in zip(PARTS, headers, strict=True):
        file_keys = header.keys.under(PREFIX)
        if (file_keys.text("id", ""), file_keys.text("part", "")) != (table_id, part):
            raise ModelError(
                "paged.binding",
                f"{header.path} is not the {part} table file that {model.path} was made with",
                "Download all of the model's files from one release",
            )
        if (
            [TensorSpec(t.name, t.shape, t.type) for t in header.tensors] != paging.tensors(part)
            or read_paging(header.keys) != paging
            or any(header.metadata.get(key) != hot.metadata.get(key) for key in _CHECKSUM_KEYS)
        ):
            raise damage_error("paged.header", header.path, "it does not fit its keys")
    return TableFiles(table_id, paging, headers)


def _find_table_file(trunk: Model, name: str) -> Path:
    if path := trunk.location.beside(trunk.path, name):
        return path
    raise ModelError(
        "paged.missing",
        f"{trunk.path} is a paged model, and its table file {name} is not beside it",
        "Put the file there, or a symlink to it",
    )


class RecordedDigest(NamedTuple):
    """The digest that a file should have, according to a manifest or a paged model's trunk."""

    path: Path
    blake3: str
    listed_in: str  # the name of that manifest or trunk
    size: int | None = None

    @property
    def mismatch_message(self) -> str:
        return f"{self.path} does not have the digest that {self.listed_in} gives"


def recorded_digests(model: Model, manifest: Manifest | None) -> list[RecordedDigest]:
    """List the expected digests of a model's existing files, from its trunk and its manifest."""
    found = []
    for part, header in zip(PARTS, companion_files(model), strict=False):
        digest = model.keys.text(f"{PREFIX}.{part}_blake3")
        found.append(RecordedDigest(header.path, digest, model.path.name))
    if manifest:
        paths, listed_in = {path.name: path for path in files_of(model)}, manifest_path(model.path)
        for entry in manifest.files:
            path = paths.get(entry.name, model.path.with_name(entry.name))
            if path.exists():
                found.append(RecordedDigest(path, entry.blake3, listed_in.name, entry.size))
    else:
        for shard in model.shards:
            found += _digests_of_link_target(shard.path)
    return list({(each.path, each.blake3): each for each in found}.values())


def _digests_of_link_target(path: Path) -> Iterator[RecordedDigest]:
    """Yield a symlink's digest from its target's manifest, as a link like latest.gguf has none."""
    if path.is_symlink():
        with contextlib.suppress(ModelError, OSError):
            target = path.resolve()
            listed_in = manifest_path(target)
            for entry in read_manifest(listed_in).files:
                if entry.name == target.name:
                    yield RecordedDigest(path, entry.blake3, listed_in.name, entry.size)


@dataclass(frozen=True)
class ReadCurve:
    """Page reads from storage per token, as a function of how many table rows are kept in RAM."""

    stock: float  # reads per token in the original row order, with no rows in RAM
    rows: tuple[int, ...]  # numbers of rows in RAM, from none to all
    reads: tuple[float, ...]  # reads per token for each of those
    measured: bool = False

    @property
    def keys(self) -> dict[str, Value]:
        keys = {
            "curve_stock": Value.of(Kind.F32, self.stock),
            "curve_rows": Value.array(Kind.U64, self.rows),
            "curve_reads": Value.array(Kind.F32, self.reads),
        }
        return format.prefixed(keys)


def typical_curve(rows: int, rows_per_token: int, clustered: bool) -> ReadCurve:
    """Estimate the read curve of a table for which none was measured."""
    stock = _READS_PER_LOOKUP * rows_per_token
    gains = _STARTER_GAINS if clustered else {0.0: 1.0}
    points = {round(share * rows): stock / gain for share, gain in gains.items()} | {rows: 0.0}
    return ReadCurve(stock, tuple(points), tuple(points.values()))


def stored_curve(model: Structure) -> ReadCurve | None:
    """Return the read curve that was measured when the table was ordered, if the trunk has one."""
    keys = model.keys.under(PREFIX)
    if "curve_rows" not in keys:
        return None
    stock = keys.number("curve_stock")
    rows, reads = keys.integers("curve_rows"), keys.numbers("curve_reads")
    points = itertools.pairwise(zip(rows, reads, strict=False))
    falling = all(x0 < x1 and y0 >= y1 >= 0 for (x0, y0), (x1, y1) in points)
    if not (falling and len(rows) == len(reads) > 1 and 0 < stock + reads[0] < math.inf):
        raise damage_error("paged.trunk", model.path, "its curve of reads does not fall")
    return ReadCurve(stock, tuple(rows), tuple(reads), measured=True)


def paging_and_curve(model: Model) -> tuple[Paging | None, ReadCurve | None]:
    """Return a table's paging, and its read curve: the stored one, or else an estimate.

    The paging is None for a standard model, and both are None for a model with no table.
    """
    if TABLE not in model.tensors:
        return None, None
    if not (paging := paging_of(model)):
        return None, typical_curve(model.tensors[TABLE].rows, rows_per_token(model), False)
    typical = typical_curve(paging.stored_rows, rows_per_token(model), bool(paging.profiled_rows))
    return paging, stored_curve(model) or typical
