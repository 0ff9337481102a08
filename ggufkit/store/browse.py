"""Find the models that `inspect` and `plan` are pointed at, of which they need only the headers.

So besides whole files they take unfinished downloads, folders of several quants, and addresses.
"""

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

from ggufkit.container.diagnose import is_address, mask_secrets
from ggufkit.container.model import Model, PartialDownloads, downloads_in, final_name, open_model
from ggufkit.errors import GgufkitError, InputError, ModelError, UsageError
from ggufkit.store.locate import ModelPath, distinct_models, is_accessory, model_in
from ggufkit.units import as_argument, as_tuple

if TYPE_CHECKING:
    from ggufkit.store.servers import Remote

ModelSources = ModelPath | Model | Sequence[ModelPath | Model] | None
_NAMES = "[!.]*.gguf"
_FIRST_PIECE = re.compile(r".*\.gguf\.part0*1of\d+")
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class FoundModel:
    """A model that was found, or the error that opening it raised."""

    name: str  # a path or an address that names this model alone
    found: Model | Exception
    origin: str = ""  # the folder or repository in which it was found, unless it was named itself
    is_published: bool = False  # whether a repository's listing has said which of its files exist

    @property
    def model(self) -> Model:
        if isinstance(self.found, Exception):
            raise self.found
        return self.found

    @property
    def is_accessory(self) -> bool:
        return isinstance(self.found, Model) and is_accessory(self.found)


def browse(sources: ModelSources) -> list[FoundModel]:
    """Return the models at these paths and addresses, by default in the current folder.

    Projectors and other accessories are left out, unless there is nothing else.
    """
    given = [sources] if isinstance(sources, Model) else as_tuple(sources) or ["."]
    models = [each for each in given if isinstance(each, Model)]
    names = [each for each in given if not isinstance(each, Model)]
    paths = [final_name(Path(name or ".")) for name in names if not is_address(name)]
    found = [FoundModel(str(model.path), model) for model in models]
    found += [each for path in distinct_models(paths) for each in _at_path(path)]
    found += [each for name in names if is_address(name) for each in _at_address(str(name))]
    return [each for each in found if not each.is_accessory] or found


def browse_one(sources: ModelSources) -> Model:
    found = browse(sources)
    if len(found) > 1:
        cause = f"here are several models: {', '.join(each.name for each in found)}"
        raise UsageError(cause, "Name one of them, or rank them with `ggufkit plan`")
    return found[0].model


def no_ranking_error(cause: object, at_hand: Sequence[str]) -> InputError:
    """Return the error that refuses a ranking, since a model that was not read may be the best.

    `at_hand` names the models that can be read.
    """
    remedy = f"To go on with what is at hand, run: {plan_command(at_hand)}" if at_hand else ""
    return InputError(f"there is no ranking with a file missing, and {cause}", remedy)


def plan_command(names: Sequence[ModelPath]) -> str:
    return shlex.join(["ggufkit", "plan", *map(as_argument, names)])


def _try_opening(name: str, opener: Callable[[Path], Model], path: Path) -> FoundModel:
    try:
        return FoundModel(name, opener(path))
    except (GgufkitError, OSError) as error:
        return FoundModel(name, error)


def _at_path(path: Path) -> list[FoundModel]:
    """Return the model at a path, or a folder's one model, or else all in it and a level below."""
    opener = functools.cache(lambda file: open_model(file, PartialDownloads()))
    if not path.is_dir():
        return [_try_opening(str(path), opener, path)]
    # Large quants usually have a folder each.
    paths = distinct_models(downloads_in(path, _NAMES) + downloads_in(path, f"[!.]*/{_NAMES}"))
    with contextlib.suppress(GgufkitError, OSError):
        model = model_in(path, opener)
        if others := [each for each in paths if each.parent != path or not each.exists()]:
            command = plan_command([model.path, *others])
            log.info("for subfolders and unfinished downloads too, run: %s", command)
        return [FoundModel(str(model.path), model)]
    for folder in {*path.glob("[!.]*/")} - {path / "lost+found"}:
        os.listdir(folder)  # This raises for an unreadable folder, which a glob passes over.
    found = [replace(_try_opening(str(each), opener, each), origin=str(path)) for each in paths]
    if all(each.is_accessory for each in found):
        model_in(path, opener)  # This raises the error that the folder has no model.
    return found


def _at_address(address: str) -> list[FoundModel]:
    """Return the model at an address, or all the models in the repository or folder there."""
    from ggufkit.store.servers import Repository, location_at

    location, origin = location_at(address), mask_secrets(address)
    if not (files := location.listed()):
        raise location.missing(location.named)
    if files != [location.named] and not (files := list(filter(_is_model_file, files))):
        raise UsageError(f"{origin} holds no GGUF file", "Name a repository of quants")
    paths = distinct_models(files)
    try:
        location.fetch([file for file in files if not location.cached(file)])
    except InputError as error:
        if len(paths) == 1:
            raise
        at_hand = [location.address(path) for path in paths if location.cached(path)]
        raise no_ranking_error(error, at_hand) from None
    opener = functools.partial(_open_remote, location=location)
    found = (_try_opening(location.address(path), opener, path) for path in paths)
    is_published = isinstance(location, Repository)
    return [replace(each, origin=origin, is_published=is_published) for each in found]


def _is_model_file(path: Path) -> bool:
    """Count a quant that was cut up for upload too, so that a ranking says why it is left out."""
    return path.suffix == ".gguf" or bool(_FIRST_PIECE.fullmatch(path.name))


def _open_remote(path: Path, location: "Remote") -> Model:
    """Open a model on a server, or its copy in the hub's cache if that has all of its files."""
    if copy := location.cached(path):
        with contextlib.suppress(ModelError):
            model = open_model(copy)
            tables = (key for key in model.metadata if key.endswith((".hot_file", ".cold_file")))
            if all((copy.parent / model.keys.text(key)).exists() for key in tables):
                return model
    return open_model(path, location)
