"""The fill order: all experts of all layers, ranked by use per byte.

Any prefix of it is the set to keep in memory with that many bytes.
"""

import numpy as np
from numpy.typing import NDArray

from ggufkit.experts.shape import Experts
from ggufkit.experts.usage import Usage

Pairs = NDArray[np.int64]


def rates_of(experts: Experts, usage: Usage | None) -> NDArray[np.float64]:
    """By pair, the chance that a token picks it. A layer with no counts is used evenly."""
    rates = np.zeros((experts.blocks, experts.count))
    for block in experts.routed:
        # One is added, since an expert that a sample missed is rare, and not unused.
        counts = 1.0 + (usage.counts[block] if usage else np.zeros(experts.count))
        rates[block] = np.minimum(experts.used[block] * counts / counts.sum(), 1)
    return rates.ravel()


def sizes_of(experts: Experts) -> NDArray[np.int64]:
    """By pair, its bytes; 0 in a block that has no experts."""
    sizes = [sum(experts.slabs(block)) for block in range(experts.blocks)]
    return np.repeat(np.array(sizes, np.int64), experts.count)


def fill_order(experts: Experts, usage: Usage | None) -> Pairs:
    """Ties go round the layers, so that each gets its part. MTP blocks come last."""
    sizes = sizes_of(experts)
    pairs = np.flatnonzero(sizes)
    worth = rates_of(experts, usage)[pairs] / sizes[pairs]
    return pairs[np.lexsort((pairs, pairs % experts.count, -worth))]


def share_served(experts: Experts, usage: Usage, share: float) -> float:
    """The skew: how much of the counted traffic the hottest `share` of the bytes served."""
    order, rates = fill_order(experts, usage), rates_of(experts, usage)
    order = order[rates[order] > 0]
    sizes = sizes_of(experts)[order]
    held, served = (np.cumsum(np.append(0, each)) for each in (sizes, sizes * rates[order]))
    return float(np.interp(share * held[-1], held, served) / served[-1])
