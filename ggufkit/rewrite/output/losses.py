"""The error that a run measured: noted by tensor as it goes, and summed up for the manifest."""

import logging
import math
import re
from collections.abc import Mapping
from typing import Any

from ggufkit.container.tensors import group_of
from ggufkit.container.types import TYPES
from ggufkit.quant.formats import TRELLIS_BITS
from ggufkit.store.tasks import Run

# Of the values' RMS. No type is that coarse unless values lie outside its range.
_WRECKED, _WRECKED_BELOW_3_BITS = 0.5, 0.9
_BITS = {name: kind.bits for name, kind in TYPES.items()} | TRELLIS_BITS
log = logging.getLogger(__name__)


def measured_errors(planned: Mapping[str, Any], run: Run) -> dict[str, Any]:
    """The plan's `groups` and `tensors`, each with its `error`: RMS change over RMS value."""
    if not planned:
        return {}
    losses = run.state.losses

    def error_of(names: list[str]) -> float | None:
        if not (sums := [losses[name] for name in names if name in losses]):
            return None
        signal, noise = map(sum, zip(*sums, strict=True))
        return float(f"{math.sqrt(noise / signal):.4g}") if signal else 0.0

    tensors = {
        name: {**facts, "error": error_of([name])} for name, facts in planned["tensors"].items()
    }
    groups = {
        group: {**sizes, "error": error_of([name for name in tensors if group_of(name) == group])}
        for group, sizes in planned["groups"].items()
    }
    again = [n for n, t in tensors.items() if _BITS.get(t["from"], math.inf) <= 9]
    if extra := error_of(again):
        log.warning(
            "quantizing data that was quantized already added an RMS error of %.1f%% to what it "
            "had. An F16 or BF16 source gives a better result",
            100 * extra,
        )
    for name, facts in tensors.items():
        _require_not_wrecked(name, facts["to"], facts["error"] or 0.0)
    return {"groups": groups, "tensors": tensors}


def _require_not_wrecked(name: str, types: str, error: float) -> None:
    """Values that are too large were refused as they came. This finds those that are too small."""
    coarse = any(_BITS[n] < 3 for n in re.findall(r"\w+", types) if n in _BITS)
    if error > (_WRECKED_BELOW_3_BITS if coarse else _WRECKED):
        from ggufkit.quant.codec import beyond_range  # brings in numba

        raise beyond_range(name, types, f"would lose {error:.0%} of its RMS, as its values lie")
