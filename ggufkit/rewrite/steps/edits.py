"""`--set` and `--unset`."""

import logging
from dataclasses import replace

from ggufkit.errors import UsageError
from ggufkit.rewrite.draft import Draft
from ggufkit.rewrite.request import Request
from ggufkit.rewrite.spelling import meant_key
from ggufkit.store.loader.review import review
from ggufkit.store.provenance import steering_keys

_ARCHITECTURE = "general.architecture"
log = logging.getLogger(__name__)


def apply(draft: Draft, request: Request) -> Draft:
    renamed = draft.with_keys({k: v for k, v in request.edits.items() if k == _ARCHITECTURE})
    for key in request.edits:
        if meant := meant_key(key, renamed):
            log.warning("--set adds the unknown key %s. Did you mean %s?", key, meant)
    edited = insist(draft, request)
    if request.removals:
        _require_unneeded(request.removals, draft.with_keys(request.edits), edited)
    steered = steering_keys(draft, edited, (*request.edits, *request.removals))
    for how, keys in (("with a new", request.edits), ("without", request.removals)):
        if named := [key for key in steered if key in keys]:
            log.info("the model may compute other logits %s %s", how, " and ".join(named))
    return replace(edited, steered=tuple(steered))


def insist(draft: Draft, request: Request) -> Draft:
    """The user's word stands, even for a key that another step has set or left out."""
    kept = {key: value for key, value in draft.metadata.items() if key not in request.removals}
    return replace(draft, metadata=kept).with_keys(request.edits)


def _require_unneeded(removals: tuple[str, ...], before: Draft, after: Draft) -> None:
    """A faulty file's review ends early, so mending it may bring other faults to light. There,
    only one that names a removed key is laid to `--unset`."""
    sound = not review(before).errors
    for error in review(after).errors:
        named = [key for key in removals if key in error.message]
        if named or sound:
            cause = error.message.rpartition(". ")[0] or error.message
            why = "" if named and error.id == "key.missing" else f" ({cause})"
            raise UsageError(
                f"{before.path} would not load without {' and '.join(named or removals)}{why}. "
                "Keep the key, or give it another value with --set"
            )
