"""Finding a paged model's table files, and checking that they belong to its trunk."""

import re
from dataclasses import dataclass
from pathlib import Path

from ggufkit.container.files import is_bare_name
from ggufkit.container.header import Header
from ggufkit.container.model import Model, Outline
from ggufkit.errors import ModelError
from ggufkit.ngram.format import ID_BYTES, PARTS, PREFIX, Paging, read_paging, require_version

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


def is_paged(model: Outline) -> bool:
    return f"{PREFIX}.id" in model.metadata


def headers_of(model: Model) -> list[Header]:
    """Of every file that running the model needs."""
    return [*model.shards, *(open_table_files(model).headers if is_paged(model) else ())]


def files_of(model: Model) -> list[Path]:
    return [header.path for header in headers_of(model)]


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
        raise ModelError("paged.trunk", f"{model.path} is damaged: {cause}. Download it again")
    paths = [_beside(model, name) for name in names]
    headers = tuple(map(model.shelf.header, paths))
    paging = read_paging(headers[0].keys)
    for part, header in zip(PARTS, headers, strict=True):
        own = header.keys.under(PREFIX)
        if (own.text("id", ""), own.text("part", "")) != (table_id, part):
            raise ModelError(
                "paged.binding",
                f"{header.path} is not the {part} table file that {model.path} was made with. "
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
    if path := trunk.shelf.beside(trunk.path, name):
        return path
    raise ModelError(
        "paged.missing",
        f"{trunk.path} is a paged model, and its table file {name} is not beside it. "
        "Put the file there, or a symlink to it",
    )
