"""The digests on record for a model's files: in its manifest, and in a paged model's trunk."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ggufkit.container.model import Model
from ggufkit.errors import ModelError
from ggufkit.ngram.format import PARTS, PREFIX
from ggufkit.ngram.paged import files_of, is_paged, open_table_files
from ggufkit.store.manifest import Manifest, manifest_path, read_manifest


class Seal(NamedTuple):
    path: Path
    blake3: str
    keeper: str  # the name of the file that gives the digest
    size: int | None = None

    @property
    def complaint(self) -> str:
        return f"{self.path} does not have the digest that {self.keeper} gives"


def seals_of(model: Model, manifest: Manifest | None) -> list[Seal]:
    """Of the files that are there."""
    seals = []
    if is_paged(model):
        for part, path in zip(PARTS, open_table_files(model).paths, strict=True):
            seals.append(Seal(path, model.keys.text(f"{PREFIX}.{part}_blake3"), model.path.name))
    if not manifest:
        seals += (seal for shard in model.shards for seal in _behind_symlink(shard.path))
    own = {path.name: path for path in files_of(model)}
    for entry in manifest.files if manifest else ():
        if (path := own.get(entry.name, model.path.with_name(entry.name))).exists():
            seals.append(Seal(path, entry.blake3, manifest_path(model.path).name, entry.size))
    return list({(seal.path, seal.blake3): seal for seal in seals}.values())


def _behind_symlink(path: Path) -> Iterator[Seal]:
    """A second name, such as latest.gguf, has no manifest, but the file that it leads to may."""
    if path.is_symlink():
        with contextlib.suppress(ModelError, OSError):
            keeper = manifest_path(real := path.resolve())
            for entry in read_manifest(keeper).files:
                if entry.name == real.name:
                    yield Seal(path, entry.blake3, keeper.name, entry.size)
