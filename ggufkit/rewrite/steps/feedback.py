"""`--calibrate`: rounding with feedback, whichever step chose the types."""

import logging

from ggufkit.container.fused import parts_of
from ggufkit.container.values import Kind, Value
from ggufkit.rewrite.draft import Draft
from ggufkit.rewrite.request import Request
from ggufkit.store.provenance import FEEDBACK_KEY

log = logging.getLogger(__name__)


def round_with(draft: Draft, request: Request) -> Draft:
    """Finer types gain nothing from it."""
    if not (study := request.materials.study):
        return draft
    from ggufkit.rewrite.output.rounded import rounded

    tensors, names = [], draft.keys.texts(FEEDBACK_KEY, [])
    for whole in study.matrices.values():
        parts = parts_of(draft.source, whole)
        for source in [whole] if whole.name in draft.tensors else parts:
            kind = draft.tensors[source.name].type
            if kind != source.type and kind.bits < 8:
                tensors.append(rounded(source, kind, study))
                names += [part.name for part in parts_of(draft.source, source)]
    if not tensors:
        log.info(
            "%s has no new type below 8 bits, so nothing is rounded with feedback",
            request.main.name,
        )
        return draft
    return draft.with_tensors(tensors).with_keys({FEEDBACK_KEY: Value.array(Kind.STRING, names)})
