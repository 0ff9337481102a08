"""Bytes of experts missed per token on Granite: the fill order, LRU and chance, and the forecast.

The profile is of 8,192 tokens of the calibration corpus, and the trace is of as many held-out ones.
A cold start is the first 32 tokens of each 512, with only what is pinned in memory.
"""

import numpy as np

import ggufkit
from benchmarks.common import WORK, held_out_texts, remove, verdict
from ggufkit.calibrate.profile import route
from ggufkit.calibrate.sample import ChunkSample
from ggufkit.container.model import open_model
from ggufkit.experts.hit_rates import missed_by_lru, missed_by_order
from ggufkit.experts.shape import experts_of
from ggufkit.experts.usage import Usage, fill_order, sizes_of
from ggufkit.plan.forecast import ExpertMisses
from ggufkit.quant.imatrix import CHUNK_TOKENS
from ggufkit.runner.model import Runner
from ggufkit.text.corpus import Corpus, read_tokens
from ggufkit.text.tokenizer import Tokenizer
from ggufkit.units import MIB
from oracles import corpus, models

TOKENS, COLD_START = 8192, 32


def held_out_trace(model, experts):
    """[sequence, token, pick]"""
    sample, tokenizer = ChunkSample(TOKENS), Tokenizer(model)
    list(sample.tap(read_tokens(Corpus(tuple(held_out_texts().values())), tokenizer)))
    chunks = sample.chunks(tokenizer.prefix)
    pairs = np.concatenate(list(route(Runner(model), experts, chunks, ggufkit.Job())))
    return pairs.reshape(len(chunks), CHUNK_TOKENS, -1)


def steady(trace, sizes, order, capacity):
    """MiB a token for an order that is pinned; or with no order, for LRU after one sequence."""
    tokens = trace[1:, :, 0].size
    if order is None:
        return missed_by_lru(trace.ravel(), sizes, capacity, trace[0].size) / tokens / MIB
    return missed_by_order(order, sizes, trace[1:].ravel(), capacity) / tokens / MIB


def from_cold(trace, sizes, order, capacity):
    starts = trace[:, :COLD_START]
    if order is None:
        missed = sum(missed_by_lru(start.ravel(), sizes, capacity, 0) for start in starts)
    else:
        missed = missed_by_order(order, sizes, starts.ravel(), capacity)
    return missed / starts[:, :, 0].size / MIB


def main():
    WORK.mkdir(parents=True, exist_ok=True)
    model, profile = open_model(models.gguf("granite")), WORK / "granite.profile"
    experts, texts = experts_of(model), [corpus.split(domain)[0] for domain in corpus.DOMAINS]
    remove("granite")
    usage = ggufkit.make_profile(
        model, profile, corpus=texts, experts=True, expert_tokens=TOKENS
    ).experts
    trace, sizes, order = (
        held_out_trace(model, experts),
        sizes_of(experts),
        fill_order(experts, usage),
    )
    orders = {
        "fill order": order,
        "LRU": None,
        "chance": np.random.default_rng(0).permutation(order),
    }
    print(f"a token uses {sizes[trace[0, 0]].sum() / MIB:.0f} MiB of {sizes.sum() / MIB:.0f}")
    for share in (0.1, 0.25, 0.5):
        capacity = share * sizes.sum()
        print(f"{share:.0%} resident")
        for name, each in orders.items():
            cold, warm = (f(trace, sizes, each, capacity) for f in (from_cold, steady))
            print(f"  {name}: {cold:.0f} MiB a token from cold, {warm:.0f} in steady state")
        for source, known in (("trace", usage), ("counts", Usage(usage.binding, usage.counts))):
            misses = ExpertMisses(experts, known, experts.layers)
            for name, forecast in (("fill order", misses.pinned), ("LRU", misses.cached)):
                expected = float(forecast(np.array(capacity))) * misses.bytes_per_token / MIB
                off = 100 * abs(expected / steady(trace, sizes, orders[name], capacity) - 1)
                verdict(
                    f"  forecast from {source}, {name}, {expected:.0f}, off by",
                    off,
                    at_most=20,
                    unit="%",
                )
    remove("granite")


if __name__ == "__main__":
    main()
