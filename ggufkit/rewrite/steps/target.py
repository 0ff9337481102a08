"""The step of `repack --target`: converting just what one engine cannot load."""

import logging

from ggufkit.container.fused import parts_of
from ggufkit.container.roles import TABLE
from ggufkit.errors import UsageError
from ggufkit.quant.imatrix import Imatrix
from ggufkit.quant.policy import type_for_target
from ggufkit.rewrite.draft import Draft
from ggufkit.rewrite.output.streams import OutTensor
from ggufkit.rewrite.steps.types import change_type
from ggufkit.store.targets import Target

log = logging.getLogger(__name__)


def plan_target(draft: Draft, target: Target, imatrix: Imatrix | None) -> None:
    model, paged = draft.model, draft.paged
    if model.architecture in target.rejected_architectures:
        raise UsageError(
            f"{target.name} lacks the architecture {model.architecture}. Use a newer engine"
        )
    if paged and not target.paged:
        raise UsageError(f"{target.name} cannot load a paged table. Start from the standard model")
    planned, draft.tensors, fixed = draft.tensors, {}, 0
    for name, out in planned.items():
        source = model.tensors.get(name)
        parts = parts_of(model, source) if source and not target.fused else [source]
        if not source or (len(parts) == 1 and target.accepts(out.type)):
            draft.tensors[name] = out
            continue
        if name == TABLE and name in draft.lossy:
            raise UsageError(
                f"{target.name} cannot load {out.type.name}. Choose another --table-type"
            )
        kind = type_for_target(out, target)
        draft.lossy.pop(name, None)
        fixed += 1
        for part in filter(None, parts):
            draft.tensors[part.name] = OutTensor.copy_of(part)
            if kind != part.type:
                change_type(draft, part, kind, imatrix)
    log.info("%d tensors need converting for %s", fixed, target.name)
