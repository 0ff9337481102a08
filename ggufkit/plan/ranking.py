"""Ranking the quants of a model for one machine, after checking that they share a checkpoint.

The best quant has the lowest estimated KL divergence among those that are fast enough. Fast enough
is 30 tokens per second, or half of what the fastest would reach with unlimited RAM if that is less.
This threshold does not depend on the RAM, so more RAM never selects a worse quant. Quants whose
divergence reaches TOO_LOSSY are chosen only if no other runs.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from ggufkit.container.diagnose import PlaceholderError
from ggufkit.container.header import TensorShape
from ggufkit.container.model import Model, Structure
from ggufkit.container.tensors import TABLE
from ggufkit.container.types import TYPES
from ggufkit.errors import GgufkitError, ModelError, UsageError
from ggufkit.plan.placement import TIERS, Placement, obstacle_to_planning
from ggufkit.quant import prior
from ggufkit.quant.budget import TOO_LOSSY
from ggufkit.quant.formats import TYPICAL_ERRORS
from ggufkit.store.browse import FoundModel, no_ranking_error
from ggufkit.store.identity import require_one_checkpoint
from ggufkit.table.format import Paging
from ggufkit.table.model import headers_of

_FAST_ENOUGH = 30.0  # tokens per second, whatever other quants reach
_LOSS_TOLERANCE = 0.002  # Quants this close to the lowest KL divergence are ordered by speed.
# For local files, these findings mean that a download is unfinished.
_INCOMPLETE = ("shard.missing", "paged.missing", "file.truncated")


@dataclass(frozen=True)
class Candidate:
    """One quant in a ranking: its estimated quality, and its placement or why it cannot run."""

    name: str
    size: int = 0  # of all its files
    loss: float = 0.0  # a rough guess at its KL divergence, from its types alone
    placement: Placement | None = None  # streamed, where that helps
    problem: str | None = None  # why it has no placement

    def to_json(self) -> dict[str, Any]:
        plan = self.placement
        groups = plan.bytes.values() if plan else ()
        return {
            "model": self.name,
            "size": self.size,
            "loss": self.loss if self.size else None,
            "bytes": plan and {tier: sum(group[tier] for group in groups) for tier in TIERS},
            "streamed": bool(plan and plan.streamed),
            "forecast": plan and plan.forecast.to_json(),
            "problem": self.problem,
        }


def rank(candidates: Sequence[Candidate]) -> list[Candidate]:
    """Order quants best first: the fast enough by loss, the slow by speed, then the unrunnable."""
    forecasts = {each: each.placement.forecast for each in candidates if each.placement}
    failing = sorted((each for each in candidates if not each.placement), key=lambda c: c.size)
    if not forecasts:
        nearest = next((each for each in failing if each.size), failing[0])
        raise UsageError(
            f"none of the {len(failing)} models runs. {nearest.name}: {nearest.problem}"
        )
    speed = {each: forecast.tokens_per_second for each, forecast in forecasts.items()}
    decent = [each for each in forecasts if each.loss < TOO_LOSSY] or list(forecasts)
    enough = min(max(forecasts[each].without_storage for each in decent) / 2, _FAST_ENOUGH)
    fast = [each for each in decent if speed[each] >= enough]
    tied_loss = min((each.loss for each in fast), default=0.0) + _LOSS_TOLERANCE
    fast.sort(key=lambda each: (max(each.loss, tied_loss), -speed[each]))
    slow = [each for each in forecasts if each not in fast]
    slow.sort(key=lambda each: (each not in decent, -speed[each], each.loss))
    return fast + slow + failing


def estimated_loss(model: Structure, paging: Paging | None = None) -> float:
    """Estimate the KL divergence from the unquantized model, using only the tensors' types."""
    sensitivities = prior.sensitivities(model)

    def error(tensor: TensorShape) -> float:
        kind = paging.cold_type if paging and tensor.name == TABLE else tensor.type
        if kind.name in TYPICAL_ERRORS:
            return TYPICAL_ERRORS[kind.name]
        # Use the error of the listed type that is closest in bits per weight.
        bits = kind.bits if kind.known else 8 * tensor.nbytes / max(math.prod(tensor.shape), 1)
        listed = (name for name in TYPICAL_ERRORS if name in TYPES)
        return TYPICAL_ERRORS[min(listed, key=lambda name: abs(TYPES[name].bits - bits))]

    dropped = 1 - paging.profiled_rows / paging.rows if paging and paging.dropped else 0.0
    # A dropped row reads as zeros, so its error is 1.
    lost = sensitivities.get(TABLE, 0.0) * dropped
    return lost + sum(sensitivities[name] * error(t) for name, t in model.tensors.items())


def check_rankable(entries: Sequence[FoundModel]) -> list[FoundModel]:
    """Read the headers of every model, and raise if a ranking of them would be misleading.

    A damaged model is returned with its error, and ranks as one that does not run. A model that is
    unreadable or partly downloaded might be the best, so it prevents the ranking. So does a mix of
    different checkpoints.
    """
    checked = []
    for entry in entries:
        try:
            headers_of(entry.model)
        except (GgufkitError, OSError) as error:
            entry = replace(entry, found=error)
        checked.append(entry)
    readable = [each for each in checked if isinstance(each.found, Model)]
    if unread := next(filter(_is_unavailable, checked), None):
        cause: object = unread.found
        if isinstance(cause, OSError):
            cause = f"{cause.filename or unread.name} cannot be read: {cause.strerror}"
        raise no_ranking_error(cause, [each.name for each in readable])
    plannable = [each for each in readable if not obstacle_to_planning(each.model)]
    require_one_checkpoint(plannable, "plan")
    return checked


def _is_unavailable(entry: FoundModel) -> bool:
    """Tell whether a model failed to open for a reason other than damage, such as an I/O error."""
    error = entry.found
    if not isinstance(error, ModelError):
        return isinstance(error, Exception)
    is_incomplete = isinstance(error, PlaceholderError) or error.rule in _INCOMPLETE
    return is_incomplete and not entry.is_published
