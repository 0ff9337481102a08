"""Getting a command's source, and naming the files that are made from it."""

import filecmp
import itertools
import math
import os
import re
from collections.abc import Sequence
from pathlib import Path

from ggufkit.container.model import Model
from ggufkit.errors import InputError
from ggufkit.job import Job
from ggufkit.llamacpp.targets import load_target
from ggufkit.plan.machine import GPU_RESERVE
from ggufkit.quant.policy import MODEL_TYPES
from ggufkit.rewrite.options import Options, check_options
from ggufkit.store.locate import PROJECTOR_PREFIX, AnyPath
from ggufkit.store.manifest import manifest_path
from ggufkit.store.sources import Needs, Source, fetch_source, is_source_address, needs_fetching
from ggufkit.text.corpus import STDIN

_TYPE_IN_NAME = re.compile(rf"[-._]({'|'.join(MODEL_TYPES)}|FP16|FP32|FP8)$", re.IGNORECASE)


def fetch_for(
    model: AnyPath | Model | None, outputs: Sequence[Options], job: Job, command: str
) -> Source:
    """Open the source. As that may take hours, first refuse options that no model could take."""
    room = math.inf  # the bytes that the smallest output may take
    for options in outputs:
        check_options(options, command)
        if (host := options.host(None)) and options.fit:
            vram = sum(max(size - GPU_RESERVE, 0) for size in host.gpus)
            room = min(room, vram + (0 if options.fits_gpu else host.ram))
    quantizes = any(o.type or o.types_from or o.has_budget or o.rotate for o in outputs)
    target, donor = outputs[0].target, outputs[0].types_from
    drops_mtp = bool(target and not load_target(target).loads_mtp)
    needs = Needs(quantizes or command == "quantize", room, drops_mtp)
    if needs_fetching(model, needs):
        local_donor = [donor] if donor and not is_source_address(donor) else []
        for path in (*outputs[0].input_files(), *map(Path, local_donor)):
            if path != STDIN and not path.exists():
                raise InputError(f"{path} does not exist", "Check the name")
    return fetch_source(model, job, needs)


def bare_name(source: Source) -> str:
    """Return the source's name without its type, as `Name` for Name-F16.gguf."""
    return _TYPE_IN_NAME.sub("", source.stem)


def projector_path(projector: Model, folder: Path, name: str) -> Path:
    """Return the path in `folder` that has a copy of the projector, or else one that is free.

    Other models may use the projectors that are there, so none is ever replaced.
    """

    def is_copy(path: Path) -> bool:
        return path.is_file() and (
            path.samefile(projector.path) or filecmp.cmp(path, projector.path, shallow=False)
        )

    if is_copy(folder / projector.path.name):
        return folder / projector.path.name
    suffixes = itertools.chain([""], (f"-{number}" for number in itertools.count(2)))
    paths = (folder / f"{PROJECTOR_PREFIX}{name}{suffix}.gguf" for suffix in suffixes)
    return next(
        p for p in paths if is_copy(p) or not (os.path.lexists(p) or manifest_path(p).exists())
    )
