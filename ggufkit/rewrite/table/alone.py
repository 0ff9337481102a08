"""`--table-only`: a file for llama.cpp's `--ple`, which takes it only if that is its one tensor."""

import logging
from dataclasses import replace

from ggufkit.container.metadata import Kind, Value
from ggufkit.container.tensors import TABLE
from ggufkit.errors import UsageError
from ggufkit.rewrite.draft import Draft
from ggufkit.rewrite.request import Request
from ggufkit.store.manifest import REQUANTIZED_KEY, requantized
from ggufkit.table.geometry import hash_keys
from ggufkit.table.paged import is_paged
from ggufkit.table.reader import SCALE_KEY, scale_of
from ggufkit.units import as_argument

log = logging.getLogger(__name__)


def table_alone(draft: Draft, request: Request, scale: float) -> Draft:
    """`scale` is what its rows still have to be multiplied by."""
    if scale != scale_of(draft.source):
        raise UsageError(
            f"the table of --table-from has another FP8 scale than {draft.path}, so with --ple "
            "that would give wrong answers",
            "Leave out --table-only, to put the table in the model",
        )
    keys = {"general.architecture": draft.metadata["general.architecture"], **hash_keys(draft)}
    if earlier := requantized(draft).get(TABLE):
        keys[REQUANTIZED_KEY] = Value.array(Kind.STRING, (f"{TABLE}={t}" for t in earlier))
    if scale != 1:
        keys[SCALE_KEY] = Value.of(Kind.F32, scale)
        log.warning(
            "these rows are right only for a model whose FP8 scale tensor is %g. "
            "With --ple on one that lacks it, they would give wrong answers",
            scale,
        )
    model = as_argument(draft.path)
    if is_paged(draft.source):  # The bridge stops a paged model that is given --ple.
        log.warning("this table is for other quants of %s, not for --ple on itself", model)
        model = "MODEL"
    launch = ("llama-server", "-m", model, "--ple", as_argument(request.main))
    return replace(draft, metadata=keys, tensors={TABLE: draft.tensors[TABLE]}, launch=launch)
