"""Whether the text behind a profile or a row order may be published.

A profile's hashes and positions give its text back word for word. A row order alone lets anyone
test a guess, and so extend a phrase token by token. No threshold hides a secret that a chat log
repeats in every request, so all text is private unless `--public-corpus` says otherwise.
"""

import logging
from collections.abc import Sequence

from ggufkit.container.model import Model, Outline
from ggufkit.container.values import Kind, Value
from ggufkit.errors import UsageError
from ggufkit.ngram.paged import is_paged, open_table_files
from ggufkit.ngram.profile import Profile
from ggufkit.ngram.recording import Recording

PRIVATE_ORDER_KEY = "ggufkit.private_order"
PRIVATE_MIN_COUNT = 2  # By default, an order leaves out private n-grams that one window used.
log = logging.getLogger(__name__)


def order_keys(public: bool) -> dict[str, Value]:
    """Return the key that marks a row order as made from public or from private text."""
    return {PRIVATE_ORDER_KEY: Value.of(Kind.BOOL, not public)}


def has_private_order(model: Outline) -> bool:
    return model.metadata.get(PRIVATE_ORDER_KEY) not in (None, Value.of(Kind.BOOL, False))


def has_unmarked_order(model: Model) -> bool:
    """Tell whether the table was ordered by a release that did not record the kind of text."""
    if PRIVATE_ORDER_KEY in model.metadata or not is_paged(model):
        return False
    return open_table_files(model).paging.profiled_rows > 0


def sum_is_public(has_text: bool, others: Sequence[Profile | Recording], declared: bool) -> bool:
    """Tell whether the counts of some new text and of `others` may be published together.

    `declared` is `--public-corpus`. It speaks for the new text if there is any, and otherwise for
    profiles that carry no mark. Nothing makes a recording or a private profile public.
    """
    if declared and not has_text:
        if private := [other for other in others if other.public is False]:
            raise UsageError(
                f"{private[0].origin} holds private text, and --public-corpus cannot change that. "
                "Leave it out, or count the text again with `ggufkit profile --public-corpus`"
            )
        return True
    doubtful = [other.origin for other in others if not other.public]
    if declared and doubtful:
        log.warning(
            "--public-corpus speaks for the new text alone. %s is not known to be public, so the "
            "output is private",
            doubtful[0],
        )
    return (declared or not has_text) and not doubtful
