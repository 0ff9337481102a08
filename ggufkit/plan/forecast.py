"""Forecasting tokens per second from the bytes that a token reads from VRAM, RAM and storage.

This module also estimates the miss rate of experts in RAM, and formats forecasts for the user.
"""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggufkit.experts.shape import Experts
from ggufkit.experts.usage import Usage, fill_order, rates_of, sizes_of
from ggufkit.presets import DriveLayout
from ggufkit.units import KIB, PAGE_SIZE, format_size, round_up

Floats = NDArray[np.float64]
Json = Mapping[str, Any]
PROMPT_TOKENS, BATCH_TOKENS = 8000, 512  # of the prompt that is forecast, and of each of its steps
_MIN_BOTTLENECK_SHARE = 0.1  # of a token's time
# The least and the usual share that a run gets of what the memory and the cores could do at best.
_MIN_BANDWIDTH_SHARE, _USUAL_BANDWIDTH_SHARE = 1 / 3, 2 / 3
# Without a trace, LRU is assumed to do as well as the fill order once this share of experts is in
# RAM.
_LRU_MATCHES_FROM = 0.25
# Shares of the experts in RAM, and the hit rates reported for them on large models and held-out
# text.
_TYPICAL_HITS = (0, 0.1, 0.25, 0.5, 1), (0, 0.27, 0.57, 0.82, 1)
# The bridge's cache reads while llama.cpp computes. That hides this share of the shorter of the
# two, since some tokens miss far more experts than others, and not every miss is foreseen.
STREAMING_OVERLAP = 0.5
_WINDOWS_PER_SLAB = 2.0  # read-ahead windows per slab; llama.cpp's fadvise doubles the window


@dataclass(frozen=True)
class Traffic:
    """The cost of what one generated token reads from one source, such as RAM or storage."""

    bytes: float = 0.0
    reads: float = 0.0
    seconds: float = 0.0


def read_uncertainty(traced: bool, counted: bool, measured_table: bool) -> dict[str, float]:
    """Return the factors by which expert and table reads may be above or below their estimates.

    The factors cover the runs in docs/benchmarks.md. `traced` means that the experts' miss rate
    comes from a trace's held-out hit rates, and `counted` that only usage counts are known.
    """
    experts = 1.5 if traced else 2.5 if counted else 3.0
    return {"experts": experts, "table": 1.5 if measured_table else 2.0}


def overlapped(arithmetic: float, reading: float | Floats, overlap: float) -> Floats:
    """Return a token's time, from those of its arithmetic and of its reads of experts."""
    return np.asarray(arithmetic + reading - overlap * np.minimum(arithmetic, reading))


@dataclass(frozen=True)
class Forecast:
    """A model's predicted decoding speed, with one token's traffic from each source."""

    gpu: Traffic
    ram: Traffic  # includes the bytes that first had to be read from storage
    experts: Traffic  # from storage
    table: Traffic  # from storage
    uncertainty: dict[str, float]  # see `read_uncertainty`
    prompt_seconds: float  # expected, for PROMPT_TOKENS tokens
    overlap: float  # the share of the shorter of arithmetic and expert reads that takes no time

    @property
    def expected(self) -> float:
        """The likeliest tokens per second of a real run."""
        return self._speed(_USUAL_BANDWIDTH_SHARE, uncertainty_power=0)

    @property
    def tokens_per_second(self) -> float:
        """The speed at full memory bandwidth and the estimated reads. It is for comparing plans."""
        return self._speed(bandwidth_share=1.0, uncertainty_power=0)

    @property
    def without_storage(self) -> float:
        """The tokens per second if there were RAM for everything."""
        return 1 / max(self.gpu.seconds + self.ram.seconds, 1e-12)

    @property
    def range(self) -> tuple[float, float]:
        """The lowest and highest tokens per second that a real run is expected to reach."""
        return self._speed(_MIN_BANDWIDTH_SHARE, 1), self._speed(1.0, -1)

    @property
    def bottleneck(self) -> str:
        seconds, name = max((self.experts.seconds, "experts"), (self.table.seconds, "table"))
        return name if seconds * self.tokens_per_second > _MIN_BOTTLENECK_SHARE else "neither"

    def to_json(self) -> dict[str, Any]:
        return {
            **{part: asdict(getattr(self, part)) for part in ("gpu", "ram", "experts", "table")},
            "doubt": self.uncertainty,
            "overlap": self.overlap,
            "memory_share": _MIN_BANDWIDTH_SHARE,
            "tokens_per_second": self.tokens_per_second,
            "expected": self.expected,
            "prompt_seconds": self.prompt_seconds,
            "range": list(self.range),
            "bottleneck": self.bottleneck,
        }

    def _speed(self, bandwidth_share: float, uncertainty_power: int) -> float:
        """Return tokens per second. A power of 1 assumes the most reads, and -1 the fewest."""
        arithmetic = (self.gpu.seconds + self.ram.seconds) / bandwidth_share
        reading = self.experts.seconds * self.uncertainty["experts"] ** uncertainty_power
        seconds = float(overlapped(arithmetic, reading, self.overlap))
        seconds += self.table.seconds * self.uncertainty["table"] ** uncertainty_power
        return 1 / max(seconds, 1e-12)


class ExpertMisses:
    """Estimates the share of a token's expert bytes that must be read from storage.

    It covers the experts of the first `cpu_layers` blocks, and at least one of those must have
    experts. Hit rates measured on a held-out trace are used if the profile has them. Usage counts
    alone overestimate the fill order's hit rate, and underestimate LRU's, because they cannot show
    that consecutive tokens pick the same experts.
    """

    def __init__(self, experts: Experts, usage: Usage | None, cpu_layers: int) -> None:
        order = fill_order(experts, usage)
        self.order = order[order < min(cpu_layers, experts.layers) * experts.count]
        self._usage, self._hit_rates = usage, usage.hit_rates if usage else None
        self._picks = rates_of(experts, usage)[self.order]  # how often a token picks each expert
        self._sizes = sizes_of(experts)[self.order]
        self.bytes_per_token = float((self._picks * self._sizes).sum())
        self.largest_layer = int(self._sizes.max()) * experts.count
        slabs = [experts.slabs(block) for block in range(experts.blocks)]
        blocks = self.order // experts.count
        self._reads = float((self._picks * np.array(list(map(len, slabs)))[blocks]).sum())
        # A slab starts anywhere in a page, so it may touch one more page than it fills.
        pages = np.array([sum(round_up(s, PAGE_SIZE) + PAGE_SIZE for s in each) for each in slabs])
        # At index k: the bytes of the first k experts in the order, and of the pages they touch.
        self.held = np.cumsum(np.append(0, self._sizes))
        self.footprint = np.cumsum(np.append(0, pages[blocks]))

    def pinned(self, held: Floats) -> Floats:
        """Return the miss rate if the first `held` bytes of the fill order are pinned in RAM."""
        if rates := self._hit_rates:
            return np.asarray(1 - np.interp(held / self.held[-1], rates.shares, rates.fill_order))
        served = np.cumsum(np.append(0, self._picks * self._sizes))
        return np.asarray(1 - np.interp(held, self.held, served / served[-1]))

    def streamed(self, held: Floats) -> Floats:
        """Return the miss rate of the bridge's expert cache of `held` bytes, once it is warm."""
        if self._hit_rates:  # The cache's decayed counts capture both frequency and recency.
            return np.asarray(np.minimum(self.pinned(held), self.cached(held)))
        if self._usage:
            return self.pinned(held)
        return np.asarray(1 - np.interp(held / self.held[-1], *_TYPICAL_HITS))

    def cached(self, held: Floats) -> Floats:
        """Return the miss rate of `held` bytes of page cache (LRU), once it is warm."""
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
        return np.asarray(np.where(share < _LRU_MATCHES_FROM, missed, at_best))

    def bytes_for_batch(self, first: int = 0) -> float:
        """Return the bytes that a batch uses of the experts from place `first` in the order on."""
        return float(((1 - (1 - self._picks[first:]) ** BATCH_TOKENS) * self._sizes[first:]).sum())

    def prompt_reading_seconds(self, layout: DriveLayout, kept: int, streamed: bool) -> float:
        """Return the time of a prompt's reads, if the first `kept` experts stay in RAM."""
        seconds_a_byte = 1 / (1e6 * layout.bandwidth_mb_s)
        if not streamed:  # Page faults read one window at a time.
            seconds_a_byte += layout.latency_ms / 1e3 / max(layout.readahead_kib * KIB, PAGE_SIZE)
        return PROMPT_TOKENS / BATCH_TOKENS * self.bytes_for_batch(kept) * seconds_a_byte

    def traffic_if_all_miss(self, layout: DriveLayout, streamed: bool) -> Traffic:
        """Return what a token reads from storage if none of its experts is in RAM.

        When streaming, the bridge reads exactly the slabs that a layer needs, concurrently.
        Otherwise page faults read one read-ahead window at a time, and each window also covers
        parts of neighbouring slabs.
        """
        size, reads, in_flight = self.bytes_per_token, self._reads, layout.queue_depth
        if not streamed:
            window, slab = layout.readahead_kib * KIB, size / reads
            size *= min(1 + _WINDOWS_PER_SLAB * window / slab, float(self.held[-1] / size))
            reads, in_flight = max(reads, size / max(window, PAGE_SIZE)), 1
        seconds = reads * layout.latency_ms / 1e3 / in_flight + size / (1e6 * layout.bandwidth_mb_s)
        return Traffic(size, reads, seconds)


def describe_machine(machine: Json) -> str:
    """Format `Machine.to_json()` as a phrase, such as "32 GiB of RAM, no GPU, ..."."""
    if machine["unified"]:
        gpus = f"a GPU that may have {format_size(machine['vram'])} of it"
    elif machine["cards"]:
        gpus = f"GPUs of {' and '.join(map(format_size, machine['cards']))}"
    else:
        gpus = f"{format_size(machine['vram'])} of VRAM" if machine["vram"] else "no GPU"
    return (
        f"{format_size(machine['ram'])} of RAM, {machine['cores']} cores, {gpus}, "
        f"{machine['layout']['name']} storage and a context of {machine['context']:,} tokens"
    )


def describe_speed(forecast: Json) -> str:
    """Format the range of `Forecast.to_json()` as "LOW to HIGH", to two significant digits."""
    return " to ".join(map(rounded, forecast["range"]))


def rounded(number: float) -> str:
    """Format an estimate to two significant digits."""
    number = float(f"{number:.2g}")
    return f"{number:,.0f}" if number >= 10 else f"{number:g}"


def describe_duration(seconds: float) -> str:
    units = (("hours", 3600), ("minutes", 60), ("seconds", 1))
    unit, size = next((each for each in units if seconds >= 2 * each[1]), units[-1])
    return f"{rounded(seconds / size)} {unit}"


def describe_assumptions(plan: Json, streaming: Json | None = None) -> str:
    """Return a sentence on the bandwidths and read errors that the forecasts assume.

    `plan` and `streaming` are results of `Placement.to_json()`.
    """
    layout, forecast = plan["machine"]["layout"], plan["forecast"]
    sentence = (
        f"That assumes {forecast['memory_share']:.0%} to 100% of what the cores (--cores) can do "
        f"with RAM's {layout['ram_gb_s']:g} GB/s (--ram-gb-s)"
    )
    if forecast["gpu"]["bytes"]:
        sentence += f" and the GPU's {layout['vram_gb_s']:g} (--vram-gb-s)"
    forecasts, errors = [each["forecast"] for each in (plan, streaming) if each], []
    for part in ("experts", "table"):
        if factors := [f"{each['doubt'][part]:g}" for each in forecasts if each[part]["reads"]]:
            errors.append(f"{' and '.join(dict.fromkeys(factors))} times for the {part}")
    if errors:
        sentence += (
            f", a drive with {layout['bandwidth_mb_s']:,g} MB/s and {layout['latency_ms']:g} ms "
            f"(--layout), and reads from it that are off by up to {', and '.join(errors)}"
        )
    return f"{sentence}."
