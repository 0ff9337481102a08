"""What `inspect` and `plan` are pointed at: models of which only the headers need be at hand."""

import contextlib
import functools
import logging
import os
import re
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from ggufkit.container.diagnose import is_address, masked
from ggufkit.container.model import Model, PartialDownloads, downloads_in, final_name, open_model
from ggufkit.errors import GgufkitError, InputError, ModelError, UsageError
from ggufkit.store.locate import ModelPath, distinct_models, is_accessory, model_in
from ggufkit.units import as_argument, several

if TYPE_CHECKING:
    from ggufkit.store.servers import Remote

Target = ModelPath | Model | Sequence[ModelPath | Model] | None
_NAMES = "[!.]*.gguf"
_FIRST_PIECE = re.compile(r".*\.gguf\.part0*1of\d+")
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Entry:
    name: str  # that would pick it alone
    found: Model | Exception
    origin: str = ""  # the folder or repository in which it was found, unless it was named itself
    is_published: bool = False  # A repository's listing has said which of its files exist.

    @property
    def model(self) -> Model:
        if isinstance(self.found, Exception):
            raise self.found
        return self.found


def browse(target: Target) -> list[Entry]:
    """The models at paths and addresses. Among several, projectors and the like are left out."""
    given = [target] if target is None or isinstance(target, Model) else several(target) or [None]
    addresses = [each for each in given if is_address(each)]
    paths = [
        final_name(Path(each or "."))
        for each in given
        if not (isinstance(each, Model) or each in addresses)
    ]
    entries = [Entry(str(each.path), each) for each in given if isinstance(each, Model)]
    entries += [entry for path in distinct_models(paths) for entry in _at_path(path)]
    entries += [entry for address in addresses for entry in _at_address(str(address))]
    return [
        each
        for each in entries
        if isinstance(each.found, Exception) or not is_accessory(each.found)
    ] or entries


def browse_one(target: Target) -> Model:
    first, *others = entries = browse(target)
    if others:
        names = ", ".join(entry.name for entry in entries)
        raise UsageError(
            f"here are several models: {names}",
            "Name one of them, or rank them with `ggufkit plan`",
        )
    return first.model


def no_ranking(cause: object, at_hand: Sequence[str]) -> InputError:
    """A model that could not be read may be the best. `at_hand` names those that can be read."""
    message = f"there is no ranking with a file missing, and {cause}"
    if at_hand:
        message += f". To go on with what is at hand, run: {plan_command(at_hand)}"
    return InputError(message)


def plan_command(names: Sequence[ModelPath]) -> str:
    return shlex.join(["ggufkit", "plan", *map(as_argument, names)])


def _entry(name: str, opener: Callable[[Path], Model], path: Path) -> Entry:
    try:
        return Entry(name, opener(path))
    except (GgufkitError, OSError) as error:
        return Entry(name, error)


def _open_unfinished(path: Path) -> Model:
    return open_model(path, PartialDownloads())


def _at_path(path: Path) -> list[Entry]:
    if not path.is_dir():
        return [_entry(str(path), _open_unfinished, path)]
    opener = functools.cache(_open_unfinished)
    # Large quants usually have a folder each.
    paths = distinct_models(downloads_in(path, _NAMES) + downloads_in(path, f"[!.]*/{_NAMES}"))
    with contextlib.suppress(GgufkitError, OSError):
        model = model_in(path, opener)
        if others := [each for each in paths if each.parent != path or not each.exists()]:
            command = plan_command([model.path, *others])
            log.info("for subfolders and unfinished downloads too, run: %s", command)
        return [Entry(str(model.path), model)]
    for folder in {*path.glob("[!.]*/")} - {path / "lost+found"}:
        os.listdir(folder)  # A glob passes over a folder that cannot be read, and this does not.
    entries = [replace(_entry(str(each), opener, each), origin=str(path)) for each in paths]
    if all(isinstance(each.found, Model) and is_accessory(each.found) for each in entries):
        model_in(path, opener)  # which says that there is none
    return entries


def _at_address(address: str) -> list[Entry]:
    from ggufkit.store.servers import Repository, location_at

    shelf, origin = location_at(address), masked(address)
    if not (files := shelf.listed()):
        raise shelf.missing(shelf.named)
    if files != [shelf.named] and not (files := list(filter(_is_model_file, files))):
        raise UsageError(f"{origin} holds no GGUF file", "Name a repository of quants")
    paths = distinct_models(files)
    try:
        shelf.fetch([file for file in files if not shelf.cached(file)])
    except InputError as error:
        if len(paths) == 1:
            raise
        raise no_ranking(error, [shelf.address(p) for p in paths if shelf.cached(p)]) from None
    opener = functools.partial(_open_remote, shelf=shelf)
    entries = (_entry(shelf.address(path), opener, path) for path in paths)
    is_published = isinstance(shelf, Repository)
    return [replace(each, origin=origin, is_published=is_published) for each in entries]


def _is_model_file(path: Path) -> bool:
    """A quant that was cut up for upload counts, so that a ranking says why it is left out."""
    return path.suffix == ".gguf" or bool(_FIRST_PIECE.fullmatch(path.name))


def _open_remote(path: Path, shelf: "Remote") -> Model:
    """A model that the cache has whole is taken from there, and needs no download."""
    if copy := shelf.cached(path):
        with contextlib.suppress(ModelError):
            model = open_model(copy)
            if all((copy.parent / name).exists() for name in _table_files(model)):
                return model
    return open_model(path, shelf)


def _table_files(model: Model) -> list[str]:
    names = (key for key in model.metadata if key.endswith((".hot_file", ".cold_file")))
    return list(map(model.keys.text, names))
