"""Loading expert usage counts from a profile, a recording, an imatrix or the model's metadata."""

import logging
from pathlib import Path

from ggufkit.container.model import Model
from ggufkit.errors import InputError, UsageError
from ggufkit.experts.hit_rates import recorded_usage
from ggufkit.experts.shape import Experts, experts_of, require_experts
from ggufkit.experts.usage import Usage, embedded_usage, from_imatrix, require_fit
from ggufkit.quant.imatrix import Imatrix, read_imatrix
from ggufkit.store.locate import AnyPath
from ggufkit.table.profile import read_profile
from ggufkit.table.recording import read_recording

_MIN_TOKENS, _MIN_PICKS_PER_EXPERT = 2048, 50  # for a reliable ranking of experts
log = logging.getLogger(__name__)


def find_usage(model: Model, profile: AnyPath | None, imatrix: AnyPath | None) -> Usage | None:
    """Return the expert counts from the profile, or else the imatrix, or else the model."""
    if profile and (usage := usage_in(Path(profile), model)):
        if imatrix:
            raise UsageError(
                "--imatrix has no effect where --profile counts the experts",
                "Leave one out, or add them up with `ggufkit profile --merge`",
            )
        return usage
    if profile:
        log.warning("%s counts no experts", profile)
    return imatrix_usage(Path(imatrix), model) if imatrix else embedded_usage(model)


def usage_in(path: Path, model: Model) -> Usage | None:
    """Return the expert counts in a profile or a recording of `model`, if it has any."""
    if recording := read_recording(path):
        return recording.model and recorded_usage(
            recording.model, recording.choices(), model, str(path)
        )
    usage = read_profile(path).experts
    return usage and require_fit(usage, experts_of(model), path, model.path)


def usage_for_plan(model: Model, profile: AnyPath | None, imatrix: AnyPath | None) -> Usage | None:
    """Like `find_usage`, but also accept an imatrix for a dense model.

    `plan` uses such an imatrix only to decide which smaller quants can be made.
    """
    if imatrix and not experts_of(model):
        read_imatrix(Path(imatrix), model)
        imatrix = None
    return find_usage(model, profile, imatrix)


def imatrix_usage(path: Path, model: Model) -> Usage:
    experts = require_experts(model)
    return required_usage(read_imatrix(path, model), experts)


def required_usage(imatrix: Imatrix, experts: Experts) -> Usage:
    """Return an imatrix's per-expert counts, or raise InputError if it has none."""
    if usage := from_imatrix(imatrix, experts):
        return usage
    raise InputError(
        f"{imatrix.path} has no counts by expert: it is a legacy imatrix, or was converted from "
        "one",
        "Make one with a current llama-imatrix, or use `ggufkit profile --corpus TEXT --experts`",
    )


def warn_if_small(usage: Usage, experts: Experts) -> Usage:
    """Return `usage`, after warning if it counts too few tokens to rank the experts reliably."""
    fewest_used = min(experts.used[block] for block in experts.routed)
    enough = max(_MIN_TOKENS, _MIN_PICKS_PER_EXPERT * experts.count // fewest_used)
    if (tokens := usage.tokens(experts)) < enough:
        log.warning(
            f"{tokens:,} tokens are too few to trust: the fill order will fit them, and do little "
            f"better than chance on other text. Count {enough:,} or more, of mixed text"
        )
    return usage
