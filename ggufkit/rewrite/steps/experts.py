"""Expert counts."""

from ggufkit.container.model import Sketch
from ggufkit.container.roles import EXPERTS_PREFIX
from ggufkit.errors import InputError
from ggufkit.experts.embedded import embedded_usage, usage_keys
from ggufkit.experts.shape import experts_of, require_experts
from ggufkit.experts.usage import from_imatrix
from ggufkit.ngram.geometry import has_table
from ggufkit.profiling.expert_counts import profile_usage, required_usage, warn_if_small
from ggufkit.quant.imatrix import Imatrix
from ggufkit.rewrite.draft import Draft


def take_usage(draft: Draft, imatrix: Imatrix | None) -> None:
    """As `find_usage`, but here a profile or an imatrix may have been given for its other part."""
    options, model, experts = draft.options, draft.model, experts_of(draft.model)
    usage = profile_usage(options.profile, model) if options.profile else None
    if options.profile and not usage and not has_table(model):
        raise InputError(
            f"{options.profile} was made for another model: it counts only n-grams, and "
            f"{model.path} has no table. Make a profile for this model with `ggufkit profile`"
        )
    if imatrix and not usage:
        if options.type or options.tensor_type or options.target:
            usage = from_imatrix(imatrix, experts) if experts else None
        else:
            usage = required_usage(imatrix, require_experts(model))
    draft.usage = warn_if_small(usage, experts) if usage and experts else embedded_usage(model)


def embed_usage(draft: Draft) -> None:
    """The fill order goes by bytes, so it is made after all types have been chosen."""
    if draft.usage and (
        experts := experts_of(Sketch(draft.model.path, draft.model.metadata, draft.tensors))
    ):
        keys = usage_keys(experts, draft.usage)
        if not draft.usage.hit_rates:
            draft.remove_keys(f"{EXPERTS_PREFIX}.held_out")
        draft.metadata |= keys
