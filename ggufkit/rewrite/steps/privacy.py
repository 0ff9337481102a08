"""`--public-corpus` with no text of its own: it speaks for the text that an older model holds."""

from dataclasses import replace

from ggufkit.errors import UsageError, unused
from ggufkit.rewrite.draft import Draft
from ggufkit.rewrite.request import Request
from ggufkit.table.profile import (
    embedded_profile,
    has_private_order,
    has_unmarked_order,
    keys_for,
    order_keys,
)


def declare_public(draft: Draft, request: Request) -> Draft:
    """Mark a row order and an embedded profile as public, if they carry no mark yet."""
    if not request.declares_source_public:
        return draft
    if has_private_order(draft):
        raise UsageError(
            f"{draft.path} was ordered by private text, and --public-corpus cannot change that. "
            "Order it again, with --cluster-ngrams --corpus TEXT --public-corpus"
        )
    keys = order_keys(public=True) if has_unmarked_order(draft.source) else {}
    if (profile := embedded_profile(draft)) and profile.public is None:
        keys |= keys_for(replace(profile, public=True))
    if not keys:
        raise unused("--public-corpus", "--corpus, --profile or --calibrate")
    return draft.with_keys(keys)
