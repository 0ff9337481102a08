"""Finding the expert counts that a command should go by, and `export`."""

import logging
from pathlib import Path

from ggufkit.container.atomic import check_targets, write_file
from ggufkit.container.model import Model
from ggufkit.container.roles import EXPERTS_PREFIX
from ggufkit.errors import InputError, UsageError
from ggufkit.experts import formats
from ggufkit.experts.embedded import embedded_usage, usage_keys
from ggufkit.experts.shape import Experts, experts_of, require_experts
from ggufkit.experts.usage import Usage, from_imatrix, require_fit, tokens_to_trust
from ggufkit.job import Job
from ggufkit.ngram.geometry import has_table
from ggufkit.ngram.paged import files_of
from ggufkit.ngram.profile import read_profile
from ggufkit.quant.imatrix import Imatrix, read_imatrix
from ggufkit.rewrite.draft import Draft
from ggufkit.store.locate import ModelPath, find_model

log = logging.getLogger(__name__)


def imatrix_usage(path: Path, model: Model) -> Usage:
    experts = require_experts(model)
    return _required_usage(read_imatrix(path, model), experts)


def _required_usage(imatrix: Imatrix, experts: Experts) -> Usage:
    if usage := from_imatrix(imatrix, experts):
        return usage
    raise InputError(
        f"{imatrix.path} has no counts by expert: it is a legacy imatrix, or was converted from "
        "one. Make one with a current llama-imatrix, or use "
        "`ggufkit profile --corpus TEXT --experts`"
    )


def profile_usage(path: Path, model: Model) -> Usage | None:
    usage = read_profile(path).experts
    return usage and require_fit(usage, experts_of(model), path, model.path)


def find_usage(model: Model, profile: ModelPath | None, imatrix: ModelPath | None) -> Usage | None:
    """From the first of these that has counts: the profile, the imatrix, the model itself."""
    usage = profile_usage(Path(profile), model) if profile else None
    if profile and not usage:
        log.warning("%s counts no experts", profile)
    return usage or (imatrix_usage(Path(imatrix), model) if imatrix else embedded_usage(model))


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
            usage = _required_usage(imatrix, require_experts(model))
    draft.usage = warn_if_small(usage, experts) if usage and experts else embedded_usage(model)


def embed_usage(draft: Draft) -> None:
    """The fill order goes by bytes, so it is made after all types have been chosen."""
    if draft.usage and (experts := experts_of(draft.model, draft.tensors.values())):
        keys = usage_keys(experts, draft.usage)
        if not draft.usage.hit_rates:
            draft.remove_keys(f"{EXPERTS_PREFIX}.held_out")
        draft.metadata |= keys


def warn_if_small(usage: Usage, experts: Experts) -> Usage:
    if (tokens := usage.tokens(experts)) < (enough := tokens_to_trust(experts)):
        log.warning(
            "%s tokens are too few to trust: the fill order will fit them, and do little better "
            "than chance on other text. Count %s or more, of mixed text",
            *(f"{tokens:,}", f"{enough:,}"),
        )
    return usage


def export(
    model: ModelPath | Model | None,
    output: ModelPath,
    format: str,
    *,
    profile: ModelPath | None = None,
    imatrix: ModelPath | None = None,
    layers: int | None = None,
    dry_run: bool = False,
    job: Job = Job(),
) -> None:
    """Write the expert fill order as strp, ds4, csv or json."""
    model, path = find_model(model), Path(output)
    inputs = files_of(model) + [Path(each) for each in (profile, imatrix) if each]
    experts = require_experts(model)
    if not (usage := find_usage(model, profile, imatrix)):
        raise UsageError(
            f"{model.path} holds no expert counts. Give --imatrix, or a --profile made with "
            "`ggufkit profile --corpus TEXT --experts`"
        )
    chunks = formats.encode(format.lower(), experts, warn_if_small(usage, experts), layers)
    check_targets([path], inputs, job.force)
    if not dry_run:
        write_file(path, chunks, inputs, job.force)
