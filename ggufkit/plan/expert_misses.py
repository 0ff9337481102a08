"""How many bytes of experts a token has to fetch, with some of them in RAM.

A trace's held-out hit rates are used where a profile has them. Counts alone flatter a fill order,
and cannot show that neighbouring tokens pick alike, which is what LRU lives on.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from ggufkit.experts.shape import Experts
from ggufkit.experts.usage import HitRates, Pairs, Usage, fill_order, rates_of, sizes_of
from ggufkit.units import PAGE_SIZE, round_up

Floats = NDArray[np.float64]
_LRU_WINS_FROM = 0.25  # the resident share from which it does as well, where no trace says more
# Resident shares and their hit rates, as reported for large models on text that was not profiled.
_TYPICAL_HITS = (0, 0.1, 0.25, 0.5, 1), (0, 0.27, 0.57, 0.82, 1)
_WINDOWS_DRAGGED = 2.0  # of read-ahead, with each slab: llama.cpp advises the kernel to double it


@dataclass(frozen=True, eq=False)
class ExpertMisses:
    """For the experts that stay off the GPU. Index k of a sum is for the first k of `order`."""

    order: Pairs
    rates: Floats  # picks per token
    sizes: NDArray[np.int64]
    held: NDArray[np.int64]  # the sum of their bytes
    footprint: NDArray[np.int64]  # the sum of the whole pages that they touch
    reads: float  # slabs that a token uses
    largest_layer: int
    hit_rates: HitRates | None
    counted: bool  # whether `rates` come from counts

    @cached_property
    def wanted(self) -> float:
        """Bytes that a token uses."""
        return float((self.rates * self.sizes).sum())

    def pinned(self, held: NDArray[np.int64] | Floats) -> Floats:
        """The share of wanted bytes that is missed, with `held` bytes of the order pinned."""
        if rates := self.hit_rates:
            return np.asarray(1 - np.interp(held / self.held[-1], rates.shares, rates.fill_order))
        served = np.cumsum(np.append(0, self.rates * self.sizes))
        return np.asarray(1 - np.interp(held, self.held, served / served[-1]))

    def streamed(self, held: NDArray[np.int64] | Floats) -> Floats:
        """The same, with the bridge's cache of `held` bytes in steady state. Its decayed counts
        follow both what is usual and what is recent."""
        if self.hit_rates:
            return np.asarray(np.minimum(self.pinned(held), self.cached(held)))
        if self.counted:
            return self.pinned(held)
        return np.asarray(1 - np.interp(held / self.held[-1], *_TYPICAL_HITS))

    def dragged(self, readahead: int) -> float:
        """The bytes that page faults read for each one that is wanted."""
        slab = self.wanted / self.reads
        return min(1 + _WINDOWS_DRAGGED * readahead / slab, float(self.held[-1] / self.wanted))

    def cached(self, held: NDArray[np.int64] | Floats) -> Floats:
        """The same, with `held` bytes of page cache in steady state."""
        share = held / self.held[-1]
        if rates := self.hit_rates:
            return np.asarray(1 - np.interp(share, rates.shares, rates.lru))
        # Che's approximation: the cache holds what the last T tokens used. One that is too small
        # for a single token hits nothing, since tokens go through the layers in a cycle.
        uses, alike = np.unique(self.rates, return_inverse=True)
        sizes = np.bincount(alike, self.sizes)
        unused = (1 - uses) ** np.geomspace(1, 1e6, 40)[:, None]
        capacities = np.minimum((1 - unused) @ sizes, self.held[-1] - 1)
        misses = unused @ (uses * sizes) / self.wanted
        missed = np.interp(held, [*capacities, self.held[-1]], [*misses, 0], left=1)
        at_best = np.minimum(missed, self.streamed(held))
        return np.asarray(np.where(share < _LRU_WINS_FROM, missed, at_best))


def misses_of(experts: Experts, usage: Usage | None, cpu_layers: int) -> ExpertMisses | None:
    """None if no experts lie in the first `cpu_layers` blocks."""
    order = fill_order(experts, usage)
    order = order[order < min(cpu_layers, experts.layers) * experts.count]
    if not len(order):
        return None
    slabs = [experts.slabs(block) for block in range(experts.blocks)]
    # A slab starts anywhere in a page, so it may touch one more than it fills.
    pages = np.array([sum(round_up(s, PAGE_SIZE) + PAGE_SIZE for s in each) for each in slabs])
    blocks, rates = order // experts.count, rates_of(experts, usage)[order]
    sizes = sizes_of(experts)[order]
    return ExpertMisses(
        order=order,
        rates=rates,
        sizes=sizes,
        held=np.cumsum(np.append(0, sizes)),
        footprint=np.cumsum(np.append(0, pages[blocks])),
        reads=float((rates * np.array(list(map(len, slabs)))[blocks]).sum()),
        largest_layer=int(sizes.max()) * experts.count,
        hit_rates=usage.hit_rates if usage else None,
        counted=usage is not None,
    )
