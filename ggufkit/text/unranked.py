"""Merge tokens for a SentencePiece vocabulary in which all scores are equal.

llama.cpp's converter writes such scores for a model that has no tokenizer.model. The leftmost pair
then always merges first, which the `tokenizers` library's list of merges cannot express.
"""

import numpy as np

from ggufkit.kernels import Array, kernel
from ggufkit.text.vocabulary import TokenizerSpec


class LeftmostMerges:
    def __init__(self, spec: TokenizerSpec) -> None:
        ids, specials, self._size = spec.ids, set(spec.specials), len(spec.vocabulary)
        rows = sorted(
            (ids[left] * self._size + ids[right], ids[left + right])
            for left, right in spec.mergeable_pairs
            if left not in specials and right not in specials
        )
        self._pairs, self._results = np.array(rows, np.int64).reshape(-1, 2).T.copy()

    def __call__(self, ids: Array) -> Array:
        """Merge, in place, the ids of a text's characters."""
        return ids[: _merge(ids, self._size, self._pairs, self._results)]


@kernel
def _merge(ids: Array, size: int, pairs: Array, results: Array) -> int:
    """Keep the front of `ids` as a stack in which no neighbours merge, and return its height."""
    height = 0
    for i in range(len(ids)):
        top = ids[i]
        while height:
            pair = np.int64(ids[height - 1]) * size + top
            at = np.searchsorted(pairs, pair)
            if at == len(pairs) or pairs[at] != pair:
                break
            top, height = results[at], height - 1
        ids[height] = top
        height += 1
    return height
