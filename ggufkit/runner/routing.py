# OLD: ChunkSample and CONTEXT are in calibrate.sample, and route is in calibrate.profile.

from collections.abc import Iterable, Iterator

import numpy as np

from ggufkit.experts.shape import Experts
from ggufkit.experts.usage import Pairs
from ggufkit.job import Job, progress
from ggufkit.kernels import Array
from ggufkit.runner.model import Runner
from ggufkit.text.corpus import BREAK, as_prompts
from ggufkit.text.tokenizer import Tokens

CONTEXT = 512  # as in llama-imatrix


class ChunkSample:
    """At most `limit` tokens, in evenly spaced chunks of a stream whose length is not known."""

    def __init__(self, limit: int) -> None:
        self._size = min(CONTEXT, limit)
        self._most, self._stride, self._seen = limit // self._size, 1, 0
        self._kept: list[Tokens] = []
        self._rest = np.empty(0, np.int32)

    def tap(self, batches: Iterable[Tokens]) -> Iterator[Tokens]:
        """Pass the stream on, so that one reading of it also serves to count n-grams."""
        for batch in batches:
            self.add(batch)
            yield batch

    def add(self, batch: Tokens) -> None:
        tokens = np.concatenate([self._rest, batch[batch != BREAK]])
        whole, self._rest = np.split(tokens, [len(tokens) // self._size * self._size])
        for chunk in whole.reshape(-1, self._size):
            if self._seen % self._stride == 0:
                self._kept.append(chunk.copy())
            self._seen += 1
            if len(self._kept) > 2 * self._most:
                self._kept, self._stride = self._kept[::2], 2 * self._stride

    def chunks(self, prefix: list[int]) -> Array:
        """[sequence, token]. A text shorter than one chunk makes one short sequence."""
        kept = np.array(self._kept or [self._rest])
        count = min(len(kept), self._most)
        chunks = as_prompts(kept[np.arange(count) * len(kept) // count], prefix)
        # Each half then spans the whole corpus, and the second can be held out.
        return np.concatenate([chunks[::2], chunks[1::2]])


def route(runner: Runner, experts: Experts, chunks: Array, job: Job) -> Iterator[Pairs]:
    """A trace, in the order of generating: token by token, and within a token layer by layer."""
    sequences = max(runner.tokens_at_once(job) // chunks.shape[1], 1)
    picks: list[Array] = []
    with progress("routing", chunks.size * len(experts.routed), " token-layers") as advance:

        def note(layer: int, picked: Array) -> None:
            picks.append(layer * experts.count + picked)
            advance(len(picked))

        for start in range(0, len(chunks), sequences):
            picks.clear()
            runner.require_finite(runner.hidden(chunks[start : start + sequences], on_routing=note))
            runner.require_all_used()
            yield np.concatenate(picks, axis=1).ravel()
