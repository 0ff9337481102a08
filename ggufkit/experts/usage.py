"""How often each expert was picked, as profiles and a model's metadata keep it."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggufkit.container.fused import same_input
from ggufkit.errors import InputError
from ggufkit.experts.shape import MAX_PAIRS, Experts
from ggufkit.quant.imatrix import Imatrix

SHARES = (0.0, 0.02, 0.05, 0.1, 0.15, 0.2, 0.25, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1.0)
MAX_COUNT = 1 << 48
_LEAST_TOKENS, _LEAST_PICKS = 2048, 50  # to trust a sample: in all, and for the average expert


@dataclass(frozen=True)
class HitRates:
    """The share of wanted bytes that was resident, on tokens that the order was not made from,
    with each of `shares` of the experts' bytes in memory. Chance is that share itself."""

    tokens: int
    shares: tuple[float, ...]
    fill_order: tuple[float, ...]
    lru: tuple[float, ...]

    def __post_init__(self) -> None:
        curves = np.array([self.shares, self.fill_order, self.lru], float)
        rising = curves.shape[1] > 1 and (np.diff(curves) >= 0).all()
        if not (rising and curves[:, 0].min() >= 0 and (curves[:, -1] == 1).all()):
            raise ValueError("its hit rates do not rise from 0 to 1")
        if not 0 < self.tokens <= MAX_COUNT:
            raise ValueError("its hit rates rest on no tokens")


@dataclass(frozen=True, eq=False)
class Usage:
    binding: str
    counts: NDArray[np.int64]  # [layer, expert]; a layer that was not observed is all zeros
    hit_rates: HitRates | None = None  # only a trace gives them

    def __post_init__(self) -> None:
        counts = self.counts
        if counts.ndim != 2 or not 0 < counts.size <= MAX_PAIRS or not counts.any():
            raise ValueError("its expert counts are empty")
        if counts.min() < 0 or counts.sum(axis=1, dtype=float).max() > MAX_COUNT:
            raise ValueError("an expert count is out of range")

    def tokens(self, experts: Experts) -> int:
        return max(int(self.counts[block].sum()) // experts.used[block] for block in experts.routed)

    def to_json(self) -> dict[str, Any]:
        rates = self.hit_rates and asdict(self.hit_rates)
        return {"binding": self.binding, "counts": self.counts.tolist(), "hit_rates": rates}

    @classmethod
    def from_json(cls, facts: dict[str, Any]) -> "Usage":
        rates = None
        if stored := facts["hit_rates"]:
            curves = (tuple(map(float, stored[name])) for name in ("shares", "fill_order", "lru"))
            rates = HitRates(int(stored["tokens"]), *curves)
        return cls(str(facts["binding"]), np.array(facts["counts"], np.int64), rates)


def tokens_to_trust(experts: Experts) -> int:
    fewest = min(experts.used[block] for block in experts.routed)
    return max(_LEAST_TOKENS, _LEAST_PICKS * experts.count // fewest)


def require_fit(usage: Usage, experts: Experts | None, origin: object, model: Path) -> Usage:
    shape = experts and (experts.binding, (experts.layers, experts.count))
    if (usage.binding, usage.counts.shape) != shape:
        raise InputError(
            f"{origin} was made for another model: its experts or tokenizer differ from those of "
            f"{model}. Make a profile for this model with `ggufkit profile`"
        )
    return usage


def from_imatrix(imatrix: Imatrix, experts: Experts) -> Usage | None:
    """None for a legacy file, or one converted from it, whose counts are single or all alike."""
    counts = np.zeros((experts.layers, experts.count), np.int64)
    for block in experts.routed:
        names = (name for tensor in experts.tensors[block] for name in same_input(tensor.name))
        own = map(imatrix.counts.get, names)
        row = next((row for row in own if row is not None and len(row) == experts.count), None)
        if row is not None:
            if not ((row >= 0) & (row <= MAX_COUNT // experts.count)).all():
                raise InputError(f"{imatrix.path} holds impossible counts. Get or make it again")
            counts[block] = np.rint(row)
    return Usage(experts.binding, counts) if np.ptp(counts, axis=1).any() else None


def added(parts: Sequence[Usage]) -> Usage:
    """Counts add up. Hit rates are averaged, weighted by the tokens that each was taken on."""
    rates, traced = None, [part.hit_rates for part in parts if part.hit_rates]
    if traced:
        weights = [each.tokens for each in traced]

        def mean(name: str) -> tuple[float, ...]:
            curves = [np.interp(SHARES, each.shares, getattr(each, name)) for each in traced]
            return rounded(np.average(curves, axis=0, weights=weights))

        rates = HitRates(min(sum(weights), MAX_COUNT), SHARES, mean("fill_order"), mean("lru"))
    try:
        return Usage(parts[0].binding, np.sum([part.counts for part in parts], axis=0), rates)
    except ValueError:
        raise InputError("together these count over 2^48 picks of experts. Merge fewer") from None


def rounded(curve: Sequence[float] | NDArray[np.float64]) -> tuple[float, ...]:
    """Never falling, and to four places, which an f32 key keeps."""
    return tuple(np.maximum.accumulate(np.round(curve, 4)).tolist())
