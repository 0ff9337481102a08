"""The forecast of a model's speed, from the bytes that one generated token reads from each place.

This module also estimates how many bytes of experts miss the RAM, and words a forecast for users.
"""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggufkit.experts.shape import Experts
from ggufkit.experts.usage import Usage, fill_order, rates_of, sizes_of
from ggufkit.presets import Layout
from ggufkit.units import KIB, PAGE_SIZE, format_size, round_up

Floats = NDArray[np.float64]
Json = Mapping[str, Any]
_NEGLIGIBLE = 0.1  # of a token's time
_MEMORY_SHARE = 1 / 3  # the least of the bandwidth that a run gets, as it has arithmetic to do too
_LRU_WINS_FROM = 0.25  # the resident share from which LRU matches a fill order, if there's no trace
# Resident shares and their hit rates, as reported for large models on text that was not profiled.
_TYPICAL_HITS = (0, 0.1, 0.25, 0.5, 1), (0, 0.27, 0.57, 0.82, 1)
_WINDOWS_PER_SLAB = 2.0  # of read-ahead, since llama.cpp advises the kernel to double it


@dataclass(frozen=True)
class Traffic:
    """What one generated token reads from one place."""

    bytes: float = 0.0
    reads: float = 0.0
    seconds: float = 0.0


def read_uncertainty(traced: bool, counted: bool, measured_table: bool) -> dict[str, float]:
    """Return the factors by which the reads from storage may be above or below the estimate.

    They cover the runs in docs/benchmarks.md. `traced` is for experts that are held by held-out hit
    rates, and `counted` for those that have only counts.
    """
    experts = 1.5 if traced else 2.5 if counted else 3.0
    return {"experts": experts, "table": 1.5 if measured_table else 2.0}


@dataclass(frozen=True)
class Forecast:
    gpu: Traffic
    ram: Traffic  # includes what storage has delivered to it
    experts: Traffic  # from storage
    table: Traffic  # from storage
    uncertainty: dict[str, float]

    @property
    def tokens_per_second(self) -> float:
        """The speed with the memory's full bandwidth and the estimated reads, to compare plans."""
        return self._speed(1.0, 0)

    @property
    def without_storage(self) -> float:
        """The tokens per second if there were RAM for everything."""
        return 1 / max(self.gpu.seconds + self.ram.seconds, 1e-12)

    @property
    def range(self) -> tuple[float, float]:
        """The tokens per second between which a run is expected."""
        return self._speed(_MEMORY_SHARE, 1), self._speed(1.0, -1)

    @property
    def bottleneck(self) -> str:
        seconds, name = max((self.experts.seconds, "experts"), (self.table.seconds, "table"))
        return name if seconds * self.tokens_per_second > _NEGLIGIBLE else "neither"

    def to_json(self) -> dict[str, Any]:
        return {
            **{part: asdict(getattr(self, part)) for part in ("gpu", "ram", "experts", "table")},
            "doubt": self.uncertainty,
            "memory_share": _MEMORY_SHARE,
            "tokens_per_second": self.tokens_per_second,
            "range": list(self.range),
            "bottleneck": self.bottleneck,
        }

    def _speed(self, memory_share: float, uncertainty_power: int) -> float:
        seconds = (self.gpu.seconds + self.ram.seconds) / memory_share
        seconds += self.experts.seconds * self.uncertainty["experts"] ** uncertainty_power
        seconds += self.table.seconds * self.uncertainty["table"] ** uncertainty_power
        return 1 / max(seconds, 1e-12)


class ExpertMisses:
    """Estimates the share of a token's expert bytes that must come from storage.

    It covers the experts of the first `cpu_layers` blocks, of which there must be some. A trace's
    held-out hit rates are used where a profile has them. Counts alone flatter a fill order, and
    cannot show that neighbouring tokens pick the same experts, which is why LRU works.
    """

    def __init__(self, experts: Experts, usage: Usage | None, cpu_layers: int) -> None:
        order = fill_order(experts, usage)
        self.order = order[order < min(cpu_layers, experts.layers) * experts.count]
        self._usage, self._hit_rates = usage, usage.hit_rates if usage else None
        self._picks = rates_of(experts, usage)[self.order]  # per token
        self._sizes = sizes_of(experts)[self.order]
        self.bytes_per_token = float((self._picks * self._sizes).sum())
        self.largest_layer = int(self._sizes.max()) * experts.count
        slabs = [experts.slabs(block) for block in range(experts.blocks)]
        blocks = self.order // experts.count
        self._reads = float((self._picks * np.array(list(map(len, slabs)))[blocks]).sum())
        # A slab starts anywhere in a page, so it may touch one more page than it fills.
        pages = np.array([sum(round_up(s, PAGE_SIZE) + PAGE_SIZE for s in own) for own in slabs])
        # Index k has the bytes of the first k experts of the order, and of the pages they touch.
        self.held = np.cumsum(np.append(0, self._sizes))
        self.footprint = np.cumsum(np.append(0, pages[blocks]))

    def pinned(self, held: Floats) -> Floats:
        """Return the share that is missed if the first `held` bytes of the order are pinned."""
        if rates := self._hit_rates:
            return np.asarray(1 - np.interp(held / self.held[-1], rates.shares, rates.fill_order))
        served = np.cumsum(np.append(0, self._picks * self._sizes))
        return np.asarray(1 - np.interp(held, self.held, served / served[-1]))

    def streamed(self, held: Floats) -> Floats:
        """Return the share that is missed by the bridge's cache of `held` bytes, once warm."""
        if self._hit_rates:  # Its decayed counts follow both what is usual and what is recent.
            return np.asarray(np.minimum(self.pinned(held), self.cached(held)))
        if self._usage:
            return self.pinned(held)
        return np.asarray(1 - np.interp(held / self.held[-1], *_TYPICAL_HITS))

    def cached(self, held: Floats) -> Floats:
        """Return the share that is missed by `held` bytes of page cache, once warm."""
        share = held / self.held[-1]
        if rates := self._hit_rates:
            return np.asarray(1 - np.interp(share, rates.shares, rates.lru))
        # Che's approximation: the cache holds what the last T tokens used. One that is too small
        # for a single token hits nothing, since tokens go through the layers in a cycle.
        picks, groups = np.unique(self._picks, return_inverse=True)
        sizes = np.bincount(groups, self._sizes)
        unused = (1 - picks) ** np.geomspace(1, 1e6, 40)[:, None]
        capacities = np.minimum((1 - unused) @ sizes, self.held[-1] - 1)
        misses = unused @ (picks * sizes) / self.bytes_per_token
        missed = np.interp(held, [*capacities, self.held[-1]], [*misses, 0], left=1)
        at_best = np.minimum(missed, self.streamed(held))
        return np.asarray(np.where(share < _LRU_WINS_FROM, missed, at_best))

    def traffic_if_all_miss(self, layout: Layout, streamed: bool) -> Traffic:
        """Return what a token reads from storage if none of its experts is in RAM.

        The bridge asks for exactly a layer's slabs, all at once. A page fault asks for one window
        of read-ahead at a time, and the windows reach into the neighbouring slabs.
        """
        size, reads, at_once = self.bytes_per_token, self._reads, layout.queue_depth
        if not streamed:
            window, slab = layout.readahead_kib * KIB, size / reads
            size *= min(1 + _WINDOWS_PER_SLAB * window / slab, float(self.held[-1] / size))
            reads, at_once = max(reads, size / max(window, PAGE_SIZE)), 1
        seconds = reads * layout.latency_ms / 1e3 / at_once + size / (1e6 * layout.bandwidth_mb_s)
        return Traffic(size, reads, seconds)


def describe_machine(machine: Json) -> str:
    """Put `Machine.to_json()` into words."""
    if machine["unified"]:
        gpus = f"a GPU that may have {format_size(machine['vram'])} of it"
    elif machine["cards"]:
        gpus = f"GPUs of {' and '.join(map(format_size, machine['cards']))}"
    else:
        gpus = f"{format_size(machine['vram'])} of VRAM" if machine["vram"] else "no GPU"
    return (
        f"{format_size(machine['ram'])} of RAM, {gpus}, {machine['layout']['name']} "
        f"storage and a context of {machine['context']:,} tokens"
    )


def describe_speed(forecast: Json) -> str:
    """Write the range of `Forecast.to_json()` to two digits, which is more than is known."""
    ends = (float(f"{speed:.2g}") for speed in forecast["range"])
    return " to ".join(f"{end:,.0f}" if end >= 10 else f"{end:g}" for end in ends)


def describe_assumptions(plan: Json, streaming: Json | None = None) -> str:
    """Say what the forecasts of one or two `Placement.to_json()` assume, in a sentence."""
    layout, forecast = plan["machine"]["layout"], plan["forecast"]
    words = (
        f"That assumes enough cores to use {forecast['memory_share']:.0%} to 100% of "
        f"RAM's {layout['ram_gb_s']:g} GB/s (--ram-gb-s)"
    )
    if forecast["gpu"]["bytes"]:
        words += f" and the GPU's {layout['vram_gb_s']:g} (--vram-gb-s)"
    forecasts, errors = [each["forecast"] for each in (plan, streaming) if each], []
    for part in ("experts", "table"):
        if factors := [f"{each['doubt'][part]:g}" for each in forecasts if each[part]["reads"]]:
            errors.append(f"{' and '.join(dict.fromkeys(factors))} times for the {part}")
    if errors:
        words += (
            f", a drive with {layout['bandwidth_mb_s']:,g} MB/s and {layout['latency_ms']:g} ms "
            f"(--layout), and reads from it that are off by up to {', and '.join(errors)}"
        )
    return f"{words}."
