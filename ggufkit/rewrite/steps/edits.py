"""`--set`. It comes first, so that every other step goes by the edited keys."""

from ggufkit.rewrite.draft import Draft
from ggufkit.rewrite.request import Request


def set_keys(draft: Draft, request: Request) -> Draft:
    return draft.with_keys(request.edits)
