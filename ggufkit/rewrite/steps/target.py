"""The step of `repack --target`: converting just what one engine cannot load."""

import logging

from ggufkit.container.fused import parts_of
from ggufkit.container.header import Tensor
from ggufkit.container.roles import TABLE
from ggufkit.container.types import TensorType
from ggufkit.errors import UsageError
from ggufkit.quant.imatrix import Imatrix
from ggufkit.quant.names import ENCODABLE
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
        kind = out.type if target.accepts(out.type) else _substitute(source, out.type, target)
        draft.lossy.pop(name, None)
        fixed += 1
        for part in filter(None, parts):
            draft.tensors[part.name] = OutTensor.copy_of(part)
            if kind != part.type:
                change_type(draft, part, kind, imatrix)
    log.info("%d tensors need converting for %s", fixed, target.name)


def _substitute(source: Tensor, rejected: TensorType, target: Target) -> TensorType:
    """The smallest type with more bits, so that converting adds less error than there was."""
    usable = [kind for kind in ENCODABLE if target.accepts(kind) and kind.fits(source.width)]
    if not source.type.known or not usable:
        raise UsageError(
            f"{source.name} is {rejected.name}, and ggufkit cannot turn it into anything that "
            f"{target.name} loads. Start from an F16 release"
        )
    return next((kind for kind in usable if kind.bits > rejected.bits), usable[-1])
