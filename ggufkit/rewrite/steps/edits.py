"""`--set` and `--unset`."""

import logging
from dataclasses import replace

from ggufkit.errors import UsageError
from ggufkit.rewrite.draft import Draft
from ggufkit.rewrite.harmful_edits import require_harmless
from ggufkit.rewrite.request import Request
from ggufkit.rewrite.spelling import meant_key
from ggufkit.store.manifest import steering_keys

_ARCHITECTURE = "general.architecture"
log = logging.getLogger(__name__)


def apply(draft: Draft, request: Request) -> Draft:
    _check_spelling(draft, request)
    edited = insist(draft, request)
    if request.edits or request.removals:
        require_harmless(draft, edited, list(request.edits), request.removals)
    steered = steering_keys(draft, edited, (*request.edits, *request.removals))
    for how, keys in (("with a new", request.edits), ("without", request.removals)):
        if named := [key for key in steered if key in keys]:
            log.info("the model may compute other logits %s %s", how, " and ".join(named))
    return replace(edited, steered=tuple(steered))


def insist(draft: Draft, request: Request) -> Draft:
    """The user's word stands, even for a key that another step has set or left out."""
    kept = {key: value for key, value in draft.metadata.items() if key not in request.removals}
    return replace(draft, metadata=kept).with_keys(request.edits)


def _check_spelling(draft: Draft, request: Request) -> None:
    """llama.cpp passes over a misspelt key, and runs as if there had been no edit. A new key that
    is given with a type is taken to be meant."""
    renamed = draft.with_keys({k: v for k, v in request.edits.items() if k == _ARCHITECTURE})
    for key in request.edits:
        if not (meant := meant_key(key, renamed)):
            continue
        question = f"--set adds the unknown key {key}. Did you mean {meant}?"
        typed = any(edit.startswith(f"{key}:") for edit in request.materials.options.set)
        if not typed and meant.startswith(("tokenizer.", f"{renamed.architecture}.")):
            kind = request.edits[key].type_name
            raise UsageError(f"{question} If not, give it a type, as in --set {key}:{kind}=VALUE")
        log.warning("%s", question)
