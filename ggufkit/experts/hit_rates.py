"""Counting the expert picks in a routing trace, and simulating two caching policies on it.

One policy pins a prefix of the fill order (experts ranked by use per byte), and the other is LRU.
Hit rates are measured on the held-out end of the trace: half of it, or at most 4 million picks. The
earlier picks determine the fill order and warm up the LRU cache.
"""

import itertools
from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from ggufkit.container.model import Model
from ggufkit.errors import InputError
from ggufkit.experts.shape import Experts, RecordedModel, require_experts
from ggufkit.experts.traces import recorded_trace
from ggufkit.experts.usage import (
    SHARES,
    Choice,
    HitRates,
    Pairs,
    Usage,
    fill_order,
    round_curve,
    sizes_of,
)
from ggufkit.kernels import Array, kernel

_SIMULATED_PICKS = 1 << 23  # from the end of a trace; the second half of them is held out
_NAME_BYTES = 32  # A recording truncates the architecture's name to this.


def from_trace(batches: Iterable[Pairs], experts: Experts, origin: object) -> Usage:
    """Count the picks in a trace, and simulate hit rates if it is long enough to hold some out."""

    def count_picks(pairs: Pairs) -> NDArray[np.int64]:
        shape = experts.layers, experts.count
        return np.bincount(pairs, minlength=shape[0] * shape[1]).reshape(shape)

    kept: list[Pairs] = []
    counts = count_picks(np.empty(0, np.int64))
    for batch in batches:
        counts += count_picks(batch)
        kept.append(batch)
        while sum(map(len, kept[1:])) >= _SIMULATED_PICKS:
            del kept[0]
    if not counts.any():
        raise InputError(f"{origin} holds no picks of experts", "Record a longer trace")
    tail = np.concatenate(kept)[-_SIMULATED_PICKS:]
    earlier, held_out = np.split(tail, [(len(tail) + 1) // 2])
    held_out_counts = count_picks(held_out)
    tokens = Usage(experts.binding, held_out_counts).tokens(experts) if len(held_out) else 0
    if not tokens:
        return Usage(experts.binding, counts)

    sizes = sizes_of(experts)
    order = fill_order(experts, Usage(experts.binding, counts - held_out_counts))
    # Leave out layers with no picks: a runtime does not trace those that it keeps on the GPU.
    order = order[np.isin(order // experts.count, np.flatnonzero(counts.any(axis=1)))]
    capacities, wanted = np.array(SHARES) * sizes[order].sum(), sizes[held_out].sum()
    static = [missed_by_order(order, sizes, held_out, each) for each in capacities]
    lru = [missed_by_lru(tail, sizes, each, len(earlier)) for each in capacities[:-1]]
    hits = (round_curve(1 - np.array(missed) / wanted) for missed in (static, [*lru, 0]))
    return Usage(experts.binding, counts, HitRates(tokens, SHARES, *hits))


def recorded_usage(
    recorded: RecordedModel, choices: Iterator[Choice], model: Model, origin: str
) -> Usage | None:
    """Count a recording's expert picks, if any, after checking that it was made with `model`."""
    if not (first := next(choices, None)):
        return None
    experts = require_experts(model)
    name = model.architecture.encode(errors="replace")[:_NAME_BYTES]
    vocabulary = len(model.keys.texts("tokenizer.ggml.tokens", []))
    if recorded != (name, experts.blocks, experts.count, vocabulary):
        raise InputError(
            f"{origin} was recorded with another model: its experts or tokenizer differ from "
            f"those of {model.path}",
            "Record this one with `ggufkit exec --record`",
        )
    trace = recorded_trace(itertools.chain([first], choices), experts, origin)
    return from_trace(trace, experts, origin)


def missed_by_order(order: Pairs, sizes: Array, trace: Pairs, capacity: float) -> int:
    """Return the bytes that `trace` misses if the first `capacity` bytes of `order` are pinned."""
    cold = sizes.copy()
    cold[order[np.cumsum(sizes[order]) <= capacity]] = 0
    return int(cold[trace].sum())


@kernel
def missed_by_lru(trace: Pairs, sizes: Array, capacity: float, warm_up: int) -> int:
    """Return the bytes that `trace` misses in an LRU cache, not counting `warm_up` first picks.

    The trace doubles as the LRU queue: an expert is cached if it was last used at or after index
    `oldest`, and advancing `oldest` past that use evicts it.
    """
    last_use = np.full(len(sizes), -1, np.int64)
    oldest = cached_bytes = missed = 0
    for now, pair in enumerate(trace):
        if last_use[pair] < oldest:
            cached_bytes += sizes[pair]
            missed += sizes[pair] * (now >= warm_up)
        last_use[pair] = now
        while cached_bytes > capacity:
            if last_use[trace[oldest]] == oldest:
                cached_bytes -= sizes[trace[oldest]]
            oldest += 1
    return missed
