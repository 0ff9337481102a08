"""The n-gram hash, exactly as llama.cpp computes it.

hash = token[p] * multiplier[0] ^ token[p-1] * multiplier[1] ^ ...     (mod 2^64)
row  = hash % head_size + head_offset
"""

from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from ggufkit.table.geometry import Geometry
from ggufkit.text.corpus import BREAK
from ggufkit.text.tokenizer import Tokens

Hashes = NDArray[np.uint64]  # [token, band]


class Hasher:
    """Computes the n-gram hashes of a token stream in batches, keeping context between calls."""

    def __init__(self, geometry: Geometry) -> None:
        self._geometry = geometry
        self._history = np.full(geometry.ngram_size - 1, BREAK, np.int32)
        self._map = None
        self._filler = geometry.filler_token
        if geometry.token_map:
            # The appended entry maps BREAK (index -1) and out-of-range tokens to BREAK.
            self._map = np.array([*geometry.token_map.decode(), BREAK], np.int64)
            self._filler = int(self._map[geometry.filler_token])

    def __call__(self, tokens: Tokens) -> Hashes:
        """Return hashes as [token, band]. BREAK tokens separate documents and are left out."""
        g, context = self._geometry, len(self._history)
        stream = np.concatenate([self._history, tokens])
        self._history = stream[len(tokens) :]
        # A stop is a token that ends the context. In an n-gram that reaches back to one, the stop
        # and all older tokens are `blocked`: they hash as the filler token.
        if self._map is None:
            values = stream.astype(np.int64)
            stops = (values == BREAK) | (values == g.filler_token)
            blocked = np.zeros(len(tokens), bool)  # Qwen's EOS does not cut its own context.
        else:
            values = self._map[np.minimum(stream, len(self._map) - 1)]
            stops = values == BREAK
            blocked = stops[context:]
        multipliers = np.array(g.multipliers, np.uint64).reshape(g.modules, g.ngram_size)
        hashes = np.empty((g.modules, context, len(tokens)), np.uint64)
        rolling = np.zeros((g.modules, len(tokens)), np.uint64)
        for age in range(g.ngram_size):
            span = slice(context - age, len(stream) - age)
            if age:
                blocked = blocked | stops[span]
            token = np.where(blocked, self._filler, values[span]).view(np.uint64)
            rolling ^= token * multipliers[:, age, None]
            if age:
                hashes[:, age - 1] = rolling
        return hashes.reshape(g.bands, -1).compress(tokens != BREAK, axis=1).T


def rows_of(geometry: Geometry, hashes: Hashes) -> NDArray[np.int64]:
    """Return the row that each head reads for each token, as [token, head]."""
    sizes = np.array(geometry.head_sizes, np.uint64)
    residues = np.repeat(hashes, geometry.heads, axis=1) % sizes
    return residues.astype(np.int64) + np.array(geometry.head_offsets, np.int64)


def in_batches(parts: Iterable[Hashes], size: int) -> Iterator[Hashes]:
    """Regroup a stream of hashes into batches of `size` tokens. Only the last may be shorter."""
    held: list[Hashes] = []
    count = 0
    for part in parts:
        held.append(part)
        count += len(part)
        if count >= size:
            joined, whole = np.concatenate(held), count // size * size
            yield from np.split(joined[:whole], whole // size)
            held, count = [joined[whole:]], count - whole
    if count:
        yield np.concatenate(held)
