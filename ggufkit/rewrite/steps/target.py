"""`--target`: converting just what one engine cannot load."""

import logging
import math
from collections.abc import Iterable
from dataclasses import replace

from ggufkit.container.header import TensorShape
from ggufkit.container.tensors import TABLE, parts_of
from ggufkit.errors import UsageError
from ggufkit.llamacpp.loader import review
from ggufkit.llamacpp.targets import Target, unknown_names
from ggufkit.quant.formats import in_vain
from ggufkit.quant.policy import type_for_target
from ggufkit.rewrite.draft import Draft
from ggufkit.rewrite.output.streams import OutTensor
from ggufkit.rewrite.request import Request
from ggufkit.rewrite.steps.types import labelled_by_content, with_types
from ggufkit.table.paged import is_paged

log = logging.getLogger(__name__)


def convert(draft: Draft, request: Request) -> Draft:
    """Such a tensor starts again from the source's, so that it is never encoded twice."""
    if not (target := request.target):
        return draft
    _require_loadable(draft, target)
    tensors, wanted, redone = [], [], set()
    for name, planned in draft.tensors.items():
        whole = draft.source.tensors.get(name)
        parts = [] if not whole else [whole] if target.fused else parts_of(draft, whole)
        if not whole or (len(parts) == 1 and target.accepts(planned.type)):
            tensors.append(planned)
            continue
        kind = type_for_target(planned, target)
        if target.accepts(whole.type) and in_vain(whole.type, kind):
            kind = whole.type
        tensors += map(OutTensor.copy_of, parts)
        wanted += [(part, kind) for part in parts if kind != part.type]
        redone.add(name)
    if redone or not request.budget:  # which has chosen among the target's types
        log.info("%d tensors need converting for %s", len(redone), target.name)
    changes = tuple(change for change in draft.changes if change.tensor not in redone)
    draft = replace(draft, tensors={tensor.name: tensor for tensor in tensors}, changes=changes)
    draft = with_types(draft, wanted, request.materials.importance)
    if 2 * _weights(part for part, _ in wanted) > _weights(tensors):  # the label no longer holds
        draft = labelled_by_content(draft)
    _require_sound(draft, target)
    return draft


def _weights(tensors: Iterable[TensorShape]) -> int:
    return sum(math.prod(tensor.shape) for tensor in tensors if tensor.name != TABLE)


def _require_sound(draft: Draft, target: Target) -> None:
    """No type can mend what `validate` would find in the header."""
    if errors := review(draft).errors:
        more = f" (and for {len(errors) - 1} more, which `validate` lists)" * (len(errors) > 1)
        raise UsageError(
            f"{target.name} would refuse the output for this{more}: {errors[0].message}"
        )


def _require_loadable(draft: Draft, target: Target) -> None:
    for _, words in unknown_names(target, draft):
        raise UsageError(words)
    if is_paged(draft) and not target.paged:
        raise UsageError(
            f"{target.name} cannot load a paged table", "Start from the standard model"
        )
    if any(change.tensor == TABLE for change in draft.changes):
        if not target.accepts(kind := draft.tensors[TABLE].type):
            raise UsageError(
                f"{target.name} cannot load {kind.name}", "Choose another --table-type"
            )
