"""From a trace to counts, and to what a fill order and LRU would have found resident.

The end of the trace is held out: half of it, or 4 million picks if that is less. The order is made
from what comes before, and LRU is warmed up on it.
"""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from ggufkit.errors import InputError
from ggufkit.experts.shape import Experts
from ggufkit.experts.usage import SHARES, HitRates, Pairs, Usage, fill_order, rounded, sizes_of
from ggufkit.kernels import Array, kernel

_KEPT = 1 << 23  # picks from the end of a trace


def from_trace(batches: Iterable[Pairs], experts: Experts, origin: object) -> Usage:
    def counted(pairs: Pairs) -> NDArray[np.int64]:
        shape = experts.layers, experts.count
        return np.bincount(pairs, minlength=shape[0] * shape[1]).reshape(shape)

    kept: list[Pairs] = []
    counts = counted(np.empty(0, np.int64))
    for batch in batches:
        counts += counted(batch)
        kept.append(batch)
        while sum(map(len, kept[1:])) >= _KEPT:
            del kept[0]
    if not counts.any():
        raise InputError(f"{origin} holds no picks of experts", "Record a longer trace")
    tail = np.concatenate(kept)[-_KEPT:]
    earlier, held_out = np.split(tail, [(len(tail) + 1) // 2])
    tokens = len(held_out) and Usage(experts.binding, counted(held_out)).tokens(experts)
    if not tokens:
        return Usage(experts.binding, counts)

    sizes = sizes_of(experts)
    order = fill_order(experts, Usage(experts.binding, counts - counted(held_out)))
    # A runtime traces only the layers that it does not hold on the GPU.
    order = order[np.isin(order // experts.count, np.flatnonzero(counts.any(axis=1)))]
    capacities, wanted = np.array(SHARES) * sizes[order].sum(), sizes[held_out].sum()
    static = [missed_by_order(order, sizes, held_out, each) for each in capacities]
    lru = [missed_by_lru(tail, sizes, each, len(earlier)) for each in capacities[:-1]]
    hits = (rounded(1 - np.array(missed) / wanted) for missed in (static, [*lru, 0]))
    return Usage(experts.binding, counts, HitRates(tokens, SHARES, *hits))


def missed_by_order(order: Pairs, sizes: Array, trace: Pairs, capacity: float) -> int:
    """The bytes that `trace` reads from storage if the start of `order` is pinned."""
    cold = sizes.copy()
    cold[order[np.cumsum(sizes[order]) <= capacity]] = 0
    return int(cold[trace].sum())


@kernel
def missed_by_lru(trace: Pairs, sizes: Array, capacity: float, warm_up: int) -> int:
    """As above, for a cache that starts empty, and leaving out the first `warm_up` picks.

    The trace itself is the queue: the entry to evict is the oldest that is its pair's last use.
    """
    last_use = np.full(len(sizes), -1, np.int64)
    oldest = held = missed = 0
    for now, pair in enumerate(trace):
        if last_use[pair] < oldest:
            held += sizes[pair]
            missed += sizes[pair] * (now >= warm_up)
        last_use[pair] = now
        while held > capacity:
            if last_use[trace[oldest]] == oldest:
                held -= sizes[trace[oldest]]
            oldest += 1
    return missed
