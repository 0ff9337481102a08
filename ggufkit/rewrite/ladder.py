"""A ladder: one model in several types, under the names that publishers give them."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ggufkit.container.model import Model, stem_of
from ggufkit.errors import UsageError
from ggufkit.given import several
from ggufkit.job import Job
from ggufkit.quant.request import MODEL_TYPES, TypeRequest
from ggufkit.rewrite.options import Options
from ggufkit.rewrite.output.plan import Plan
from ggufkit.rewrite.repack import plan_output
from ggufkit.store.locate import ModelPath, find_model, output_path

_TYPE_IN_NAME = re.compile(rf"[-._]({'|'.join(MODEL_TYPES)}|FP16|FP32|FP8)$", re.IGNORECASE)


def plan_ladder(
    model: ModelPath | Model | None,
    types: Sequence[str],
    folder: ModelPath | None = None,
    options: Options | None = None,
    job: Job = Job(),
) -> list[Plan]:
    """A plan for each of `types`, for `write_ladder`. From `Name-F16.gguf`, Q4_K_M goes to
    `Name-Q4_K_M.gguf` in `folder`, which is made if it is not there."""
    model, options = find_model(model), options or Options()
    if options.type or not several(types):
        raise UsageError("a ladder takes its types as a list, and none among its options")
    rungs = {TypeRequest(name, mixes=options.mix).label: name for name in several(types)}
    if "" in rungs:
        raise UsageError("one of the types is empty. Name it, or leave it out")
    home = output_path(None, model.path, "quantize").parent if folder is None else Path(folder)
    if home.is_file() or (home.suffix == ".gguf" and not home.is_dir()):
        raise UsageError(f"{home} names a file, and several types need a folder. Give -o one")
    stem = _TYPE_IN_NAME.sub("", stem_of(model.path))
    return [
        plan_output(
            model, home / f"{stem}-{label}.gguf", replace(options, type=name), job, "quantize", True
        )
        for label, name in rungs.items()
    ]
