"""From what a user named to what a report is about: one model, or the rungs of a ladder."""

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path

from ggufkit.container.model import Model, first_shard, open_model
from ggufkit.errors import UsageError
from ggufkit.store.locate import ModelPath, find_model, is_accessory, models_in
from ggufkit.table.paged import files_of

Named = ModelPath | Model | Sequence[ModelPath | Model] | None
_SIZES = ("block_count", "embedding_length", "expert_count")  # which all rungs have in common


def subjects(named: Named) -> list[Model]:
    """From the smallest to the largest."""
    items = named if isinstance(named, Sequence) and not isinstance(named, str) else [named]
    found = (model for item in items or [None] for model in _models(item))
    models = list({first_shard(model.path).resolve(): model for model in found}.values())
    for other in models[1:]:
        if _kinship(other) != _kinship(models[0]):
            raise UsageError(
                f"{models[0].path} and {other.path} are different models, and a ladder is several "
                "quants of one",
                "Name one model, or its quants",
            )
    return sorted(models, key=size_on_disk)


def size_on_disk(model: Model) -> int:
    return sum(map(os.path.getsize, files_of(model)))


def _models(item: ModelPath | Model | None) -> list[Model]:
    """A folder stands for the model that other commands would pick, or else for all of them."""
    if isinstance(item, Model) or not Path(item or ".").is_dir():
        return [find_model(item)]
    with contextlib.suppress(UsageError):
        return [find_model(item)]
    paths = models_in(folder := Path(item or "."))
    models = map(open_model, [path for path in paths if path.parent == folder] or paths)
    return [model for model in models if not is_accessory(model)] or [find_model(item)]


def _kinship(model: Model) -> tuple[object, ...]:
    return model.architecture, *(model.parameters.integer(key, 0) for key in _SIZES)
