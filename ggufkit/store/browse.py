"""Find the models named in the arguments of `inspect` and `plan`.

These commands read only headers. So in addition to complete files they accept unfinished downloads,
folders of several quants, URLs, and hf:// and ollama:// addresses.
"""

import contextlib
import functools
import logging
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from ggufkit import shell
from ggufkit.container.diagnose import is_address, mask_secrets
from ggufkit.container.files import is_bare_name
from ggufkit.container.model import Model, PartialDownloads, downloads_in, final_name, open_model
from ggufkit.errors import GgufkitError, InputError, ModelError, UsageError
from ggufkit.store.locate import AnyPath, distinct_models, is_accessory, model_in
from ggufkit.store.ollama import is_ollama_address, stored_model
from ggufkit.units import as_argument, as_tuple

if TYPE_CHECKING:
    from ggufkit.store.safetensors import Safetensors
    from ggufkit.store.servers import Remote, Repository

ModelSources = AnyPath | Model | Sequence[AnyPath | Model] | None
_GGUF_GLOB = "[!.]*.gguf"
# A quant that was cut into .partNofM pieces is listed too, so a ranking can say why it is left out.
_REMOTE_MODEL_NAME = re.compile(r".+\.gguf|.*\.gguf\.part0*1of\d+", re.DOTALL)
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class FoundModel:
    """A model that was found, or the error that opening it raised."""

    name: str  # a path or URL that identifies just this model
    found: Model | Exception
    origin: str = ""  # the folder or address that was searched; empty for a file named directly
    is_published: bool = False  # whether it is in a Hugging Face repository, whose files are known

    @property
    def model(self) -> Model:
        if isinstance(self.found, Exception):
            raise self.found
        return self.found

    @property
    def is_accessory(self) -> bool:
        return isinstance(self.found, Model) and is_accessory(self.found)


class NotConvertedError(UsageError):
    """A folder or repository holds `model` in safetensors, and no GGUF has been made of it."""

    def __init__(self, model: "Safetensors") -> None:
        command = shell.join(["ggufkit", "quantize", as_argument(model.origin), "Q8_0"])
        cause = f"{model.origin} holds safetensors, and no GGUF file"
        super().__init__(cause, f"This converts and quantizes it: {command}")
        self.model = model


def browse(sources: ModelSources, whole_folders: bool = False) -> list[FoundModel]:
    """Return the models at these paths and addresses, by default in the current folder.

    Projectors and other accessories are left out, unless there is nothing else. Without
    `whole_folders`, a folder with one obvious model (see `model_in`) stands for that one.
    """
    given = [sources] if isinstance(sources, Model) else as_tuple(sources) or ["."]
    models = [each for each in given if isinstance(each, Model)]
    names = [each for each in given if not isinstance(each, Model)]
    names = [stored_model(name).path if is_ollama_address(name) else name for name in names]
    paths = [final_name(Path(name or ".")) for name in names if not is_address(name)]
    found = [FoundModel(str(model.path), model) for model in models]
    for path in distinct_models(paths):
        found += _models_at_path(path, whole_folders)
    found += [each for name in names if is_address(name) for each in _models_at_address(str(name))]
    return [each for each in found if not each.is_accessory] or found


def browse_one(sources: ModelSources) -> Model:
    found = browse(sources)
    if len(found) > 1:
        cause = f"here are several models: {', '.join(each.name for each in found)}"
        raise UsageError(cause, "Name one of them, or rank them with `ggufkit plan`")
    return found[0].model


def no_ranking_error(cause: object, readable: Sequence[str]) -> InputError:
    """Return the error for a ranking that cannot be made because one candidate is unreadable.

    That candidate might be the best. The remedy is a command that ranks only the `readable` models.
    """
    remedy = f"To go on with what is at hand, run: {plan_command(readable)}" if readable else ""
    return InputError(f"there is no ranking with a file missing, and {cause}", remedy)


def plan_command(names: Sequence[AnyPath]) -> str:
    return shell.join(["ggufkit", "plan", *map(as_argument, names)])


def _try_opening(name: str, opener: Callable[[Path], Model], path: Path) -> FoundModel:
    try:
        return FoundModel(name, opener(path))
    except (GgufkitError, OSError) as error:
        return FoundModel(name, error)


def _models_at_path(path: Path, whole_folder: bool) -> list[FoundModel]:
    """Return the model in a file, or the models in a folder and its direct subfolders."""
    opener = functools.cache(lambda file: open_model(file, PartialDownloads()))
    if not path.is_dir():
        return [_try_opening(str(path), opener, path)]
    # Large quants usually have a folder each.
    paths = distinct_models(
        downloads_in(path, _GGUF_GLOB) + downloads_in(path, f"[!.]*/{_GGUF_GLOB}")
    )
    if not paths and any(path.glob("*.safetensors")):
        return _converted_earlier(str(path), path)
    with contextlib.suppress(GgufkitError, OSError):
        model = model_in(path, opener, latest=not whole_folder)
        if others := [each for each in paths if each.parent != path or not each.exists()]:
            command = plan_command([model.path, *others])
            log.info("for subfolders and unfinished downloads too, run: %s", command)
        return [FoundModel(str(model.path), model)]
    for folder in {*path.glob("[!.]*/")} - {path / "lost+found"}:
        os.listdir(folder)  # This raises for an unreadable folder, which a glob silently skips.
    found = [replace(_try_opening(str(each), opener, each), origin=str(path)) for each in paths]
    if all(each.is_accessory for each in found):
        model_in(path, opener)  # This raises the error that the folder has no model.
    return found


def _models_at_address(address: str) -> list[FoundModel]:
    """Return the model at an address, or all the models in the repository or folder there."""
    from ggufkit.store.servers import Repository, location_at

    location, origin = location_at(address), mask_secrets(address)
    if not (files := gguf_files_at(location)):
        assert isinstance(location, Repository)  # Any other location names a file.
        return _converted_earlier(origin, location.named, location)
    return open_remote_models(location, files, origin)


def _converted_earlier(
    origin: str, folder: Path, repository: "Repository | None" = None
) -> list[FoundModel]:
    """Return the GGUF that was made of the safetensors in a folder which has no GGUF, or raise."""
    from ggufkit.store.safetensors import safetensors_in

    if not (model := safetensors_in(origin, folder, repository)):
        raise UsageError(f"{origin} holds no GGUF file", "Name a repository of quants")
    if not (path := model.earlier_conversion()):
        raise NotConvertedError(model)
    return [_try_opening(str(path), open_model, path)]


def gguf_files_at(location: "Remote") -> list[Path]:
    """Return the file that a remote location names, or else the GGUF files under it."""
    if not (files := location.listed()):
        raise location.missing(location.named)
    if files == [location.named]:
        return files
    return [file for file in files if _REMOTE_MODEL_NAME.fullmatch(file.name)]


def open_remote_models(location: "Remote", files: Sequence[Path], origin: str) -> list[FoundModel]:
    """Read the headers of these files, and return one entry for each set of shards."""
    from ggufkit.store.servers import Repository

    paths = distinct_models(files)
    try:
        location.fetch([file for file in files if not location.cached(file)])
    except InputError as error:
        if len(paths) == 1:
            raise
        readable = [location.address(path) for path in paths if location.cached(path)]
        raise no_ranking_error(error, readable) from None
    opener = functools.partial(_open_remote, location=location)
    found = (_try_opening(location.address(path), opener, path) for path in paths)
    is_published = isinstance(location, Repository)
    return [replace(each, origin=origin, is_published=is_published) for each in found]


def _open_remote(path: Path, location: "Remote") -> Model:
    """Open a model on a server, or its copy in the Hugging Face cache if that is complete."""
    if copy := location.cached(path):
        with contextlib.suppress(ModelError):
            model = open_model(copy)
            if all((copy.parent / name).exists() for name in table_file_names(model)):
                return model
    return open_model(path, location)


def table_file_names(model: Model) -> list[str]:
    """Return the names of the files that hold a paged model's table."""
    keys = (key for key in model.metadata if key.endswith((".hot_file", ".cold_file")))
    return list(filter(is_bare_name, map(model.keys.text, keys)))
