"""What a publisher's glob or folder holds, and the place of each in a copy of the release."""

import logging
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ggufkit.container.atomic import identity
from ggufkit.container.files import File
from ggufkit.container.header import MAGIC
from ggufkit.container.kinds import kind_of
from ggufkit.container.model import Model, first_shard, open_model
from ggufkit.container.tensors import is_table_only
from ggufkit.errors import UsageError
from ggufkit.llamacpp.loader import LANGUAGE_MODELS
from ggufkit.store.locate import entries_below, is_gguf_name
from ggufkit.store.manifest import role_of

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Member:
    """One file, or one set of shards."""

    model: Model
    place: Path  # of its main file, below the folder that holds them all

    @property
    def is_language_model(self) -> bool:
        """Or else it serves one, as a projector or an importance matrix does."""
        return kind_of(self.model) in LANGUAGE_MODELS and not is_table_only(self.model)


def members_of(paths: Sequence[Path], output: Path) -> list[Member]:
    """A folder stands for the GGUF files in it and in the folders below it, but for `output`."""
    files = [file for path in paths for file in _gguf_files(path, output)]
    sets = {identity(first_shard(file)): file for file in reversed(files)}
    if not (models := [open_model(file) for file in reversed(sets.values())]):
        raise UsageError(
            f"there is no model in {', '.join(map(str, paths))}", "Name GGUF files or their folder"
        )
    named = [Path(os.path.abspath(path)) for path in paths]
    alone = len(paths) == 1 and paths[0].is_dir()
    top = os.path.commonpath(named if alone else [path.parent for path in named])
    return [Member(model, Path(os.path.relpath(model.path, top))) for model in models]


def _gguf_files(path: Path, output: Path) -> Iterator[Path]:
    if path.is_dir():
        yield from _below(path, output)
    elif path.suffix == ".gguf" or not path.is_file():
        yield path  # opening it will say what is wrong
    elif role_of(path) != "shard":
        pass  # table files, undo files and manifests go with their model
    elif _starts_as_gguf(path):
        yield path
    else:
        log.info("leaving out %s, which is no GGUF file", path)


def _below(folder: Path, output: Path) -> Iterator[Path]:
    for file in filter(is_gguf_name, entries_below(folder)):
        between = (each for each in file.parents if folder in each.parents)
        if output.resolve() not in map(Path.resolve, between):
            yield file


def _starts_as_gguf(path: Path) -> bool:
    with File(path) as file:
        return file.size >= len(MAGIC) and file.read(0, len(MAGIC)) == MAGIC
