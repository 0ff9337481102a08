"""A ladder: one model in several types, under the names that publishers give them."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ggufkit.container.model import Model, stem_of
from ggufkit.errors import UsageError
from ggufkit.job import Job
from ggufkit.plan.machine import Details
from ggufkit.quant.policy import MODEL_TYPES, TypeRequest
from ggufkit.rewrite.materials import Materials
from ggufkit.rewrite.options import LEAST, Options
from ggufkit.rewrite.output.plan import Plan
from ggufkit.rewrite.output.writer import check_output
from ggufkit.rewrite.repack import plan_output
from ggufkit.store.locate import ModelPath, find_model, output_path
from ggufkit.units import several

_TYPE_IN_NAME = re.compile(rf"[-._]({'|'.join(MODEL_TYPES)}|FP16|FP32|FP8)$", re.IGNORECASE)


def plan_ladder(
    model: ModelPath | Model | None,
    types: Sequence[str] = (),
    folder: ModelPath | None = None,
    options: Options | None = None,
    job: Job = Job(),
    *,
    size: Sequence[int | str] = (),
    bpw: Sequence[float] = (),
    ram_gib: Sequence[float] = (),
) -> list[Plan]:
    """A plan for each of `types` and each budget, for `write_ladder`. From `Name-F16.gguf`, Q4_K_M
    goes to `Name-Q4_K_M.gguf` in `folder`, which is made if it is not there."""
    model, options = find_model(model), options or Options()
    rams = sorted(map(float, several(ram_gib)))
    # An option that suits only some rungs goes to those.
    no_machine: dict[str, Any] = Details()._asdict() if rams else {}
    untyped = replace(options, pure=False, mix=None) if several(types) else options
    rungs = _typed(replace(options, **no_machine), types)
    rungs |= _sized(replace(untyped, **no_machine), size, bpw)
    rungs |= {f"{n:g}GiB-RAM": replace(untyped, ram_gib=n, fit=True) for n in rams}
    if (
        options.type
        or options.size is not None
        or options.bpw is not None
        or options.fit
        or not rungs
    ):
        raise UsageError("a ladder takes its types or sizes as a list, and none among its options")
    if "" in rungs:
        raise UsageError("one of the types is empty", "Name it, or leave it out")
    home = output_path(None, model.path, "quantize").parent if folder is None else Path(folder)
    if home.is_file() or (home.suffix == ".gguf" and not home.is_dir()):
        raise UsageError(f"{home} names a file, and several types need a folder", "Give -o one")
    stem = _TYPE_IN_NAME.sub("", stem_of(model.path))
    mains = {home / f"{stem}-{label}.gguf": own for label, own in rungs.items()}
    materials = Materials(model, options, next(iter(mains)), job, list(mains.values()))
    for main in mains:  # before the first rung takes its time
        check_output(main, [], job, new_folder=True)
    return [plan_output(materials, main, own, "quantize", True) for main, own in mains.items()]


def _typed(options: Options, types: Sequence[str]) -> dict[str, Options]:
    labels = {TypeRequest(name, mixes=options.mix).label: name for name in several(types)}
    return {label: replace(options, type=name) for label, name in labels.items()}


def _sized(
    options: Options, sizes: Sequence[int | str], bpws: Sequence[float]
) -> dict[str, Options]:
    """The smallest of each kind goes first, as it is the one that may be refused."""
    by_size = {"".join(str(size).split()): replace(options, size=size) for size in several(sizes)}
    rungs = dict(
        sorted(by_size.items(), key=lambda pair: 0 if pair[0] == LEAST else int(pair[1].size or 0))
    )
    rungs |= {f"{n:g}bpw": replace(options, bpw=n) for n in sorted(map(float, several(bpws)))}
    return rungs
