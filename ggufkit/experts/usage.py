"""How often each expert is picked, and the fill order that follows from those counts.

The *fill order* ranks all experts of all layers by use per byte, so any prefix of it is the best
set to keep in that much memory. The counts are stored in profiles and in a model's metadata, and
the order can be exported for other runtimes. docs/format.md describes each format.
"""

import json
import struct
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggufkit.container.metadata import Kind, Value, u32, u64
from ggufkit.container.model import MAX_BLOCKS, Structure
from ggufkit.container.tensors import EXPERTS_PREFIX, names_with_same_input
from ggufkit.errors import InputError, UsageError
from ggufkit.experts.shape import MAX_PAIRS, Experts, experts_of
from ggufkit.quant.imatrix import Imatrix
from ggufkit.units import ceil_div

VERSION = 1  # of the `ggufkit.experts.*` metadata
# The cache sizes at which hit rates are simulated, as fractions of all the experts' bytes.
SHARES = (0.0, 0.02, 0.05, 0.1, 0.15, 0.2, 0.25, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1.0)
MAX_COUNT = 1 << 48
_CURVES = ("shares", "fill_order", "lru")
_CSV_TOKENS = 1 << 14  # An exported CSV trace is scaled down to this length.

Pairs = NDArray[np.int64]  # experts, each numbered `block * experts per block + expert`
Choice = tuple[int, NDArray[np.uint16]]  # a block, and the experts it picked as [token, pick]


@dataclass(frozen=True)
class HitRates:
    """Simulated cache hit rates, in bytes, of a pinned fill order and of LRU on held-out tokens.

    Both curves have a point for each of `shares`, the fraction of all expert bytes that fits in
    memory. Caching random experts would give a hit rate equal to that fraction.
    """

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
    """How many times each expert was picked."""

    binding: str  # the `Experts.binding` of the model that was counted
    counts: NDArray[np.int64]  # [layer, expert]; a layer that was not observed is all zeros
    hit_rates: HitRates | None = None  # only a trace gives them

    def __post_init__(self) -> None:
        counts = self.counts
        if counts.ndim != 2 or not 0 < counts.size <= MAX_PAIRS or not counts.any():
            raise ValueError("its expert counts are empty")
        if counts.min() < 0 or counts.sum(axis=1, dtype=float).max() > MAX_COUNT:
            raise ValueError("an expert count is out of range")

    def tokens(self, experts: Experts) -> int:
        """Return the number of tokens counted, based on the block that saw the most."""
        return max(int(self.counts[block].sum()) // experts.used[block] for block in experts.routed)

    def to_json(self) -> dict[str, Any]:
        rates = self.hit_rates and asdict(self.hit_rates)
        return {"binding": self.binding, "counts": self.counts.tolist(), "hit_rates": rates}

    @classmethod
    def from_json(cls, facts: dict[str, Any]) -> "Usage":
        rates = None
        if stored := facts["hit_rates"]:
            curves = (tuple(map(float, stored[name])) for name in _CURVES)
            rates = HitRates(int(stored["tokens"]), *curves)
        return cls(str(facts["binding"]), np.array(facts["counts"], np.int64), rates)


def require_fit(usage: Usage, experts: Experts | None, origin: object, model: Path) -> Usage:
    """Return `usage`, or raise InputError if it was counted on a different model."""
    shape = experts and (experts.binding, (experts.layers, experts.count))
    if (usage.binding, usage.counts.shape) != shape:
        raise InputError(
            f"{origin} was made for another model: its experts or tokenizer differ from those of "
            f"{model}",
            "Make a profile for this model with `ggufkit profile`",
        )
    return usage


def from_imatrix(imatrix: Imatrix, experts: Experts) -> Usage | None:
    """Return the per-expert token counts of an imatrix.

    Return None for a legacy imatrix, or one converted from it, whose counts are all equal.
    """
    counts = np.zeros((experts.layers, experts.count), np.int64)
    for block in experts.routed:
        tensors = experts.tensors[block]
        for name in (name for each in tensors for name in names_with_same_input(each.name)):
            row = imatrix.counts.get(name)
            if row is None or len(row) != experts.count:
                continue
            if not ((row >= 0) & (row <= MAX_COUNT // experts.count)).all():
                raise InputError(f"{imatrix.path} holds impossible counts", "Get or make it again")
            counts[block] = np.rint(row)
            break
    return Usage(experts.binding, counts) if np.ptp(counts, axis=1).any() else None


def sum_usage(parts: Sequence[Usage]) -> Usage:
    """Add up expert counts, and average the hit rates, weighted by their held-out tokens."""
    rates, traced = None, [part.hit_rates for part in parts if part.hit_rates]
    if traced:
        weights = [each.tokens for each in traced]

        def mean(name: str) -> tuple[float, ...]:
            curves = [np.interp(SHARES, each.shares, getattr(each, name)) for each in traced]
            return round_curve(np.average(curves, axis=0, weights=weights))

        rates = HitRates(min(sum(weights), MAX_COUNT), SHARES, mean("fill_order"), mean("lru"))
    try:
        return Usage(parts[0].binding, np.sum([part.counts for part in parts], axis=0), rates)
    except ValueError:
        raise InputError("together these count over 2^48 picks of experts", "Merge fewer") from None


def round_curve(curve: Sequence[float] | NDArray[np.float64]) -> tuple[float, ...]:
    """Round a curve to four decimals, which survive storage as f32, and make it non-decreasing."""
    return tuple(np.maximum.accumulate(np.round(curve, 4)).tolist())


def rates_of(experts: Experts, usage: Usage | None) -> NDArray[np.float64]:
    """Return the probability that a token picks each expert, by pair. Without counts, uniform."""
    rates = np.zeros((experts.blocks, experts.count))
    for block in experts.routed:
        # Add-one smoothing: an expert that the sample missed is rare, not unused.
        counts = 1.0 + (usage.counts[block] if usage else np.zeros(experts.count))
        rates[block] = np.minimum(experts.used[block] * counts / counts.sum(), 1)
    return rates.ravel()


def sizes_of(experts: Experts) -> NDArray[np.int64]:
    """Return each expert's size in bytes, by pair. It is 0 in a block that has no experts."""
    sizes = [sum(experts.slabs(block)) for block in range(experts.blocks)]
    return np.repeat(np.array(sizes, np.int64), experts.count)


def fill_order(experts: Experts, usage: Usage | None) -> Pairs:
    """Rank experts by use per byte. Ties go round-robin over layers, and MTP blocks come last."""
    sizes = sizes_of(experts)
    pairs = np.flatnonzero(sizes)
    worth = rates_of(experts, usage)[pairs] / sizes[pairs]
    return pairs[np.lexsort((pairs, pairs % experts.count, -worth))]


def share_served(experts: Experts, usage: Usage, share: float) -> float:
    """Return the fraction of expert reads, in bytes, that go to the hottest `share` of bytes."""
    order, rates = fill_order(experts, usage), rates_of(experts, usage)
    order = order[rates[order] > 0]
    sizes = sizes_of(experts)[order]
    held, served = (np.cumsum(np.append(0, each)) for each in (sizes, sizes * rates[order]))
    return float(np.interp(share * held[-1], held, served) / served[-1])


def usage_keys(experts: Experts, usage: Usage) -> dict[str, Value]:
    """Return the GGUF metadata that embeds expert counts, their fill order and any hit rates."""
    keys = {
        "version": u32(VERSION),
        "counts": Value.array(Kind.U64, usage.counts.ravel().tolist()),
        "fill_order": Value.array(Kind.U32, fill_order(experts, usage).tolist()),
    }
    if rates := usage.hit_rates:
        keys["held_out.tokens"] = u64(rates.tokens)
        keys |= {f"held_out.{n}": Value.array(Kind.F32, getattr(rates, n)) for n in _CURVES}
    return {f"{EXPERTS_PREFIX}.{name}": value for name, value in keys.items()}


def embedded_usage(model: Structure) -> Usage | None:
    keys = model.keys.under(EXPERTS_PREFIX)
    if "counts" not in keys:
        return None
    origin = f"the expert profile embedded in {model.path}"
    if (version := keys.integer("version")) != VERSION:
        raise InputError(f"{origin} is in version {version}", "Upgrade ggufkit")
    try:
        if not (experts := experts_of(model)):
            raise ValueError("the model has no experts")
        counts = np.array(keys.integers("counts"), np.int64).reshape(experts.layers, experts.count)
        rates, held_out = None, keys.under("held_out")
        if "tokens" in held_out:
            curves = (round_curve(held_out.numbers(name)) for name in _CURVES)
            rates = HitRates(held_out.integer("tokens"), *curves)
        return Usage(experts.binding, counts, rates)
    except (ValueError, OverflowError) as error:
        remedy = "Replace it with `ggufkit repack --profile`"
        raise InputError(f"{origin} is damaged ({error})", remedy) from None


def encode_fill_order(
    name: str, experts: Experts, usage: Usage, layers: int | None = None
) -> Iterator[bytes]:
    """Export the fill order in the format called `name`, for another runtime.

    `layers` is the n_layers field of Strata's STRP format. It defaults, as in Strata, to the
    blocks that are not for multi-token prediction.
    """
    if name == "strp":
        return _as_strp(experts, usage, experts.layers if layers is None else layers)
    writers = {"ds4": _as_ds4, "csv": _as_csv, "json": _as_json}
    if name not in writers:
        raise UsageError(f"{name!r} is not a format", f"The formats are strp, {', '.join(writers)}")
    if layers is not None:
        raise UsageError("--layers sets a field that only STRP has", "Leave it out")
    return (text.encode() for text in writers[name](experts, usage))


def _as_strp(experts: Experts, usage: Usage, layers: int) -> Iterator[bytes]:
    if not experts.layers <= layers <= MAX_BLOCKS or experts.count > 0xFFFF:
        raise UsageError(
            f"STRP cannot hold this model in {layers:,} layers: it has {experts.layers}, or "
            f"{experts.blocks} with its MTP blocks",
            "Give --layers one of these",
        )
    order = fill_order(experts, usage)
    order = order[order < layers * experts.count]
    ranks = np.full(layers * experts.count, -1, "<i4")
    ranks[order] = np.arange(len(order))
    head = struct.pack("<4s5I", b"STRP", 1, layers, experts.count, len(order), len(order))
    pairs = np.stack(np.divmod(order, experts.count), axis=1).astype("<u2")
    return iter((head, pairs.tobytes(), ranks.tobytes()))


def _ranked_rows(experts: Experts, usage: Usage) -> Iterator[tuple[int, int, int, float, int]]:
    """Yield each expert's layer, number, count, picks per token and bytes, in fill order."""
    rates, sizes = rates_of(experts, usage), sizes_of(experts)
    for pair in fill_order(experts, usage).tolist():
        layer, expert = divmod(pair, experts.count)
        if layer < experts.layers:
            yield layer, expert, int(usage.counts[layer, expert]), rates[pair], int(sizes[pair])


def _as_ds4(experts: Experts, usage: Usage) -> Iterator[str]:
    rows = (row for row in _ranked_rows(experts, usage) if row[2])
    yield "# ds4 expert hotlist v1\n# layer expert hits weight\n"
    yield "".join(f"{layer} {expert} {hits} {rate:.6g}\n" for layer, expert, hits, rate, _ in rows)


def _as_csv(experts: Experts, usage: Usage) -> Iterator[str]:
    """Yield a synthetic trace with the same counts, for a runtime that reads only traces."""
    scale = min(_CSV_TOKENS / max(usage.tokens(experts), 1), 1)
    for layer in experts.routed:
        counts = np.ceil(usage.counts[layer] * scale).astype(np.int64)
        ids = np.repeat(np.arange(experts.count), counts).astype(str)
        rows = ceil_div(len(ids), min(experts.used[layer], 512))  # lines stay under 4,096 bytes
        yield "".join(f"{row},{layer},{','.join(ids[row::rows])}\n" for row in range(rows))


def _as_json(experts: Experts, usage: Usage) -> Iterator[str]:
    document = {
        "format": "ggufkit-fill-order",
        "version": 1,
        "layers": experts.layers,
        "experts": experts.count,
        "tokens": usage.tokens(experts),
        "hit_rates": usage.to_json()["hit_rates"],
        "fill_order": [
            {"layer": layer, "expert": expert, "count": count, "size": size}
            for layer, expert, count, _, size in _ranked_rows(experts, usage)
        ],
    }
    yield json.dumps(document) + "\n"
