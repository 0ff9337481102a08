"""`--set`."""

import logging
from dataclasses import replace

from ggufkit.rewrite.draft import Draft
from ggufkit.rewrite.request import Request
from ggufkit.rewrite.spelling import meant_key
from ggufkit.store.provenance import steering_keys

_ARCHITECTURE = "general.architecture"
log = logging.getLogger(__name__)


def set_keys(draft: Draft, request: Request) -> Draft:
    renamed = draft.with_keys({k: v for k, v in request.edits.items() if k == _ARCHITECTURE})
    for key in request.edits:
        if meant := meant_key(key, renamed):
            log.warning("--set adds the unknown key %s. Did you mean %s?", key, meant)
    edited = draft.with_keys(request.edits)
    if steered := steering_keys(draft, edited, request.edits):
        log.info("the model may compute other logits with a new %s", " and ".join(steered))
    return replace(edited, steered=tuple(steered))


def insist(draft: Draft, request: Request) -> Draft:
    """The user's value stands, even for a key that another step has set or left out."""
    return draft.with_keys(request.edits)
