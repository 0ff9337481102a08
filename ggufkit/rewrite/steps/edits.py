"""`--set`."""

import logging
from dataclasses import replace

from ggufkit.rewrite.draft import Draft
from ggufkit.rewrite.request import Request
from ggufkit.store.provenance import steering_keys

log = logging.getLogger(__name__)


def set_keys(draft: Draft, request: Request) -> Draft:
    edited = draft.with_keys(request.edits)
    if steered := steering_keys(draft, edited, request.edits):
        log.info("the model may compute other logits with a new %s", " and ".join(steered))
    return replace(edited, steered=tuple(steered))


def insist(draft: Draft, request: Request) -> Draft:
    """The user's value stands, even for a key that another step has set or left out."""
    return draft.with_keys(request.edits)
