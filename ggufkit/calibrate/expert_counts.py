"""Finding the expert counts that a command should go by."""

import logging
from pathlib import Path

from ggufkit.container.model import Model, Structure
from ggufkit.errors import InputError, UsageError
from ggufkit.experts.shape import Experts, experts_of, require_experts
from ggufkit.experts.usage import Usage, embedded_usage, from_imatrix, require_fit, tokens_to_trust
from ggufkit.quant.imatrix import Imatrix, read_imatrix
from ggufkit.store.locate import ModelPath
from ggufkit.table.profile import read_profile

log = logging.getLogger(__name__)


def imatrix_usage(path: Path, model: Model) -> Usage:
    experts = require_experts(model)
    return required_usage(read_imatrix(path, model), experts)


def required_usage(imatrix: Imatrix, experts: Experts) -> Usage:
    if usage := from_imatrix(imatrix, experts):
        return usage
    raise InputError(
        f"{imatrix.path} has no counts by expert: it is a legacy imatrix, or was converted from "
        "one",
        "Make one with a current llama-imatrix, or use `ggufkit profile --corpus TEXT --experts`",
    )


def profile_usage(path: Path, model: Structure) -> Usage | None:
    usage = read_profile(path).experts
    return usage and require_fit(usage, experts_of(model), path, model.path)


def find_usage(model: Model, profile: ModelPath | None, imatrix: ModelPath | None) -> Usage | None:
    """From the first of these that has counts: the profile, the imatrix, the model itself."""
    usage = profile_usage(Path(profile), model) if profile else None
    if usage and imatrix:
        raise UsageError(
            "--imatrix has no effect where --profile counts the experts",
            "Leave one out, or add them up with `ggufkit profile --merge`",
        )
    if profile and not usage:
        log.warning("%s counts no experts", profile)
    return usage or (imatrix_usage(Path(imatrix), model) if imatrix else embedded_usage(model))


def usage_for_plan(
    model: Model, profile: ModelPath | None, imatrix: ModelPath | None
) -> Usage | None:
    """Without experts, an imatrix still says which smaller quants can be made."""
    if imatrix and not experts_of(model):
        read_imatrix(Path(imatrix), model)
        imatrix = None
    return find_usage(model, profile, imatrix)


def warn_if_small(usage: Usage, experts: Experts) -> Usage:
    if (tokens := usage.tokens(experts)) < (enough := tokens_to_trust(experts)):
        log.warning(
            "%s tokens are too few to trust: the fill order will fit them, and do little better "
            "than chance on other text. Count %s or more, of mixed text",
            *(f"{tokens:,}", f"{enough:,}"),
        )
    return usage
