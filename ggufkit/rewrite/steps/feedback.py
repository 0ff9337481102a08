"""`--calibrate`: rounding with feedback, whichever step chose the types."""

import logging

from ggufkit.container.metadata import Kind, Value
from ggufkit.container.tensors import parts_of
from ggufkit.errors import UsageError
from ggufkit.rewrite.draft import Draft
from ggufkit.rewrite.request import Request
from ggufkit.store.manifest import FEEDBACK_KEY

log = logging.getLogger(__name__)


def round_with(draft: Draft, request: Request) -> Draft:
    """In a ladder, a rung that has no use for it may stand beside others that do."""
    if (then := with_feedback(draft, request)) is draft and request.materials.study:
        reason = f"{request.main.name} gets no new type below 8 bits"
        if request.materials.options.type:
            raise UsageError(f"--calibrate has no effect, as {reason}", "Leave it out")
        log.info("%s, so nothing in it is rounded with feedback", reason)
    return then


def with_feedback(draft: Draft, request: Request) -> Draft:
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
        return draft
    return draft.with_tensors(tensors).with_keys({FEEDBACK_KEY: Value.array(Kind.STRING, names)})
