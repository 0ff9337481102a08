"""The digests on record for a model's files: in its manifest, and in a paged model's trunk."""

from pathlib import Path
from typing import NamedTuple

from ggufkit.container.model import Model
from ggufkit.ngram.format import PARTS, PREFIX
from ggufkit.ngram.paged import files_of, is_paged, open_table_files
from ggufkit.store.manifest import Manifest, manifest_path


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
    own = {path.name: path for path in files_of(model)}
    for entry in manifest.files if manifest else ():
        if (path := own.get(entry.name, model.path.with_name(entry.name))).exists():
            seals.append(Seal(path, entry.blake3, manifest_path(model.path).name, entry.size))
    return list({(seal.path, seal.blake3): seal for seal in seals}.values())
