"""Find the model that a user means by a file or a folder, and choose the name of an output."""

import contextlib
import logging
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from ggufkit.container import diagnose
from ggufkit.container.files import is_bare_name
from ggufkit.container.metadata import value_or
from ggufkit.container.model import Model, first_shard, open_model, stem_of
from ggufkit.container.tensors import TABLE
from ggufkit.errors import ModelError, UsageError
from ggufkit.llamacpp.kinds import kind_of
from ggufkit.store.manifest import COPY, manifest_of

AnyPath = str | os.PathLike[str]
Named = TypeVar("Named", str, Path)
PROJECTOR_PREFIX = "mmproj-"
log = logging.getLogger(__name__)


def find_model(path: AnyPath | Model | None = None) -> Model:
    """Open a GGUF file, any shard of a set, or the one model in a folder (by default, `.`)."""
    if isinstance(path, Model):
        return path
    path = Path(path or ".")
    return model_in(path) if path.is_dir() else open_model(path)


def require_existing(path: AnyPath) -> Path:
    """Return the path, or raise the appropriate error if nothing exists there.

    `verify` and `validate` call this first, so that a mistyped path is a usage error, whereas an
    unreadable file is reported as a finding.
    """
    if not os.path.lexists(path):
        raise diagnose.missing_error(Path(path))
    return Path(path)


def distinct_models(paths: Iterable[Named]) -> list[Named]:
    """Return each model's first mention, so that a shell glob over a shard set counts once."""
    by_set: dict[Path, Named] = {}
    for path in paths:
        by_set.setdefault(first_shard(Path(path)), path)
    return list(by_set.values())


def entries_below(folder: Path) -> Iterator[Path]:
    """Yield the files in a folder and then those in its subfolders, at any depth.

    A hidden folder is yielded itself instead of being entered. Symlinks are followed, except to an
    ancestor or to a folder that was already visited. An unreadable folder raises OSError.
    """
    entered: set[Path] = set()

    def entries_of(here: Path) -> Iterator[Path]:
        entered.add(here.resolve())
        entries = sorted(here.iterdir())
        inner = [entry for entry in entries if entry.is_dir() and not entry.name.startswith(".")]
        yield from (entry for entry in entries if entry not in inner)
        for each in sorted(inner, key=Path.is_symlink):
            real = each.resolve()
            if real not in entered and not here.resolve().is_relative_to(real):
                yield from entries_of(each)

    return entries_of(folder)


def is_gguf_name(path: Path) -> bool:
    return path.suffix.lower() == ".gguf" and not path.name.startswith(".")


def models_in(folder: Path) -> list[Path]:
    """Return a path for each GGUF file or set of shards in a folder and all its subfolders.

    Models come before accessories, such as projectors.
    """

    def holds_accessory(path: Path) -> bool:
        with contextlib.suppress(ModelError, OSError):
            return is_accessory(open_model(path))
        return False

    files = list(filter(is_gguf_name, entries_below(folder)))
    # Skip a shard that --cold-dir stored away from its set, which has a symlink to it.
    linked = {file.resolve() for file in files if file.is_symlink()}
    stray = {f for f in files if not f.is_symlink() and not os.path.lexists(first_shard(f))}
    files = [file for file in files if not (file in stray and file.resolve() in linked)]
    if not (paths := distinct_models(files)):
        raise _no_model_error(folder)
    return sorted(paths, key=holds_accessory)


def _no_model_error(folder: Path) -> UsageError:
    return UsageError(f"there is no model in {folder.resolve()}", "Name a GGUF file or its folder")


def is_accessory(model: Model) -> bool:
    """Tell whether a GGUF file accompanies a model rather than being one.

    Accessories are projectors, imatrix files, adapters, n-gram tables, vocabularies and draft
    models. A file that has blocks but no block 0 is a draft made of a model's last blocks.
    """
    blocks = any(name.startswith("blk.") for name in model.tensors)
    return (
        kind_of(model) in ("adapter", "projector", "imatrix", "draft")
        or set(model.tensors) <= {TABLE}
        or (blocks and not any(name.startswith("blk.0.") for name in model.tensors))
    )


def model_in(
    folder: Path,
    opener: Callable[[Path], Model] = open_model,
    most_precise: bool = False,
    latest: bool = True,
) -> Model:
    """Return a folder's only model, ignoring accessories, or raise UsageError.

    With `latest`, models that a manifest lists as another's source are ignored too. With
    `most_precise`, so are all that are quantized, unless there is no other.
    """
    found = map(opener, distinct_models(sorted(folder.glob("[!.]*.gguf"))))
    if not (models := [model for model in found if not is_accessory(model)]):
        raise _no_model_error(folder)
    ancestors, count = set(), len(models)
    if most_precise:
        models = list(filter(is_unquantized, models)) or models
    for model in models if latest else ():
        with contextlib.suppress(ModelError):
            if manifest := manifest_of(model):
                sources = {str(step.get("source")) for step in manifest.steps}
                ancestors |= sources - {model.path.name}
    left = [model for model in models if model.path.name not in ancestors]
    if len(left) != 1:
        names = ", ".join(model.path.name for model in left or models)
        raise UsageError(f"{folder.resolve()} holds several models: {names}", "Name one of them")
    reason = "the only model" if len(models) == 1 else "the latest of the related models"
    but = ", quants aside" if len(models) < count else ""
    log.info("using %s, %s in the folder%s", left[0].path, reason, but)
    return left[0]


def projector_for(model: Model) -> Model | None:
    """Return the multimodal projector that lies beside a model and belongs to it, if any.

    Another model's projector may load and give nonsense. So unless the model's manifest names one,
    it must have the model's width, and either the model's `general.name`, or a file name such as
    mmproj-NAME.gguf for NAME-Q4_K_M.gguf that the user gave it.
    """
    if model.location.remote or kind_of(model) != "model":
        return None
    with contextlib.suppress(ModelError):
        manifest = manifest_of(model)
        if manifest and is_bare_name(manifest.projector):
            if (named := model.path.with_name(manifest.projector)).is_file():
                return open_model(named)
    name, stem = value_or(model.metadata, "general.name", ""), stem_of(model.path)
    width = value_or(model.metadata, f"{model.architecture}.embedding_length", 0)
    found: list[Model] = []
    doubtful: list[Model] = []
    for path in filter(is_gguf_name, sorted(model.path.parent.glob("*mmproj*"))):
        with contextlib.suppress(ModelError, OSError):
            projector = open_model(path)
            if width not in _output_widths(projector):
                continue
            if name and name == value_or(projector.metadata, "general.name", ""):
                found.append(projector)
            elif not _is_named_by_ggufkit(projector):
                prefix = f"{stem_of(path).removeprefix(PROJECTOR_PREFIX)}-"
                (found if f"{stem}-".startswith(prefix) else doubtful).append(projector)
    if not found and (unused := best_projector(doubtful)):
        message = "%s is left out, as nothing shows that it is the projector of %s"
        remedy = "If it is, rename it to %s"
        new_name = f"{PROJECTOR_PREFIX}{stem}.gguf"
        log.warning(f"{message}. {remedy}", unused.path, model.path.name, new_name)
    return best_projector(found)


def _is_named_by_ggufkit(projector: Model) -> bool:
    """Tell whether ggufkit copied a projector here for a model, whose manifest then names it."""
    manifest = manifest_of(projector)
    return manifest is not None and manifest.command == COPY


def _output_widths(projector: Model) -> list[int]:
    keys = (f"clip.{sense}.projection_dim" for sense in ("vision", "audio"))
    return [value_or(projector.metadata, key, -1) for key in keys]


def best_projector(files: Sequence[Model]) -> Model | None:
    """Return the projector among these files that is nearest to 16 bits, which lose nothing."""
    projectors = (each for each in files if kind_of(each) == "projector" and each.tensors)
    return min(projectors, key=lambda each: abs(bits_per_weight(each) - 16), default=None)


def bits_per_weight(model: Model) -> float:
    """Return the mean size of a weight. An n-gram table is left out."""
    size = sum(tensor.nbytes for name, tensor in model.tensors.items() if name != TABLE)
    return 8 * size / max(weights_outside_table(model), 1)


def is_unquantized(model: Model) -> bool:
    return bits_per_weight(model) >= 15


def weights_outside_table(model: Model) -> int:
    return sum(math.prod(tensor.shape) for name, tensor in model.tensors.items() if name != TABLE)


def output_path(output: AnyPath | None, stem: str, command: str) -> Path:
    """Return the path given with -o, or else STEM-COMMAND.gguf in the current folder."""
    if output is not None:
        if not Path(output).name:
            raise UsageError(f"{output} is a folder", "Give -o the name of a file")
        return Path(output)
    here = Path.cwd()
    if any(each.name.startswith("models--") for each in (here, *here.parents)):
        raise UsageError(
            f"{here} is inside the Hugging Face cache, which other programs prune",
            "Name an output outside it with -o",
        )
    return Path(f"{stem}-{command}.gguf")
