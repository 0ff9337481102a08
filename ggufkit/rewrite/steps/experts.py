"""Expert counts: finding those to go by, and embedding them with their fill order."""

from dataclasses import replace

from ggufkit.calibrate.expert_counts import required_usage, warn_if_small
from ggufkit.container.tensors import EXPERTS_PREFIX
from ggufkit.errors import InputError
from ggufkit.experts.shape import experts_of, require_experts
from ggufkit.experts.usage import embedded_usage, from_imatrix, require_fit, usage_keys
from ggufkit.rewrite.draft import Draft
from ggufkit.rewrite.request import Request
from ggufkit.table.geometry import has_table


def find_counts(draft: Draft, request: Request) -> Draft:
    """From the profile, else the imatrix, else the model. Either file may have been given for its
    other part: the n-grams, or the importance of columns."""
    profile, imatrix, usage = request.profile, request.imatrix, None
    experts = experts_of(draft) if profile or imatrix else None
    if profile and profile.experts:
        usage = require_fit(profile.experts, experts, profile.origin, draft.path)
    elif profile and profile.counts_ngrams and not has_table(draft):
        raise InputError(
            f"{profile.origin} was made for another model: it counts only n-grams, and "
            f"{draft.path} has no table",
            "Make a profile for this model with `ggufkit profile`",
        )
    elif imatrix and request.encodes:
        usage = from_imatrix(imatrix, experts) if experts else None
    elif imatrix:
        usage = required_usage(imatrix, require_experts(draft))
    usage = warn_if_small(usage, experts) if usage and experts else embedded_usage(draft)
    return replace(draft, usage=usage)


def embed_counts(draft: Draft, request: Request) -> Draft:
    if not (usage := draft.usage) or not (experts := experts_of(draft)):
        return draft
    if not usage.hit_rates:
        draft = draft.without_keys(f"{EXPERTS_PREFIX}.held_out")
    return draft.with_keys(usage_keys(experts, usage))
