"""Ranking the quants of a model for one machine.

The best is the one that loses least, among those that are quick enough. That speed does not depend
on the RAM, so more RAM never gets a quant that loses more.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ggufkit.container.header import TensorShape
from ggufkit.container.model import Outline
from ggufkit.container.roles import TABLE
from ggufkit.container.types import TYPES
from ggufkit.ngram.format import Paging
from ggufkit.placement.placement import TIERS, Placement
from ggufkit.quant import prior
from ggufkit.quant.budget import TOO_LOSSY

_BRISK = 30.0  # tokens per second that are quick enough, whatever others reach
_UNNOTICED = 0.002  # a difference in KL divergence below which speed decides


@dataclass(frozen=True)
class Candidate:
    name: str
    size: int = 0  # of all its files
    loss: float = 0.0  # a rough guess at its KL divergence, from its types alone
    placement: Placement | None = None  # streamed, where that helps
    problem: str = ""  # why it has no placement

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
            "problem": self.problem or None,
        }


def ranked(candidates: Sequence[Candidate]) -> list[Candidate]:
    """Those that are quick enough by their loss, then the others by their speed."""
    plans = {each: each.placement for each in candidates if each.placement}
    decent = [each for each in plans if each.loss < TOO_LOSSY] or list(plans)
    speed = {each: plan.forecast.tokens_per_second for each, plan in plans.items()}
    utmost = max((plans[each].forecast.without_storage for each in decent), default=0.0)
    quick = [each for each in decent if speed[each] >= min(utmost / 2, _BRISK)]
    as_good = min((each.loss for each in quick), default=0.0) + _UNNOTICED
    quick.sort(key=lambda each: (max(each.loss, as_good), -speed[each]))
    slow = sorted(
        (e for e in plans if e not in quick), key=lambda e: (e not in decent, -speed[e], e.loss)
    )
    return quick + slow + sorted((e for e in candidates if e not in plans), key=lambda e: e.size)


def likely_loss(model: Outline, paging: Paging | None = None) -> float:
    """Against the unquantized model. A paged table's type is not that of its stub, and a dropped
    row is all error."""
    weights = prior.sensitivities(model)

    def error(tensor: TensorShape) -> float:
        kind = paging.cold_type if paging and tensor.name == TABLE else tensor.type
        if kind.name in prior.TYPICAL_ERRORS:
            return prior.TYPICAL_ERRORS[kind.name]
        bits = kind.bits if kind.known else 8 * tensor.nbytes / max(math.prod(tensor.shape), 1)
        listed = (name for name in prior.TYPICAL_ERRORS if name in TYPES)
        return prior.TYPICAL_ERRORS[min(listed, key=lambda name: abs(TYPES[name].bits - bits))]

    dropped = 1 - paging.profiled_rows / paging.rows if paging and paging.dropped else 0.0
    lost = weights.get(TABLE, 0.0) * dropped
    return lost + sum(weights[name] * error(tensor) for name, tensor in model.tensors.items())
