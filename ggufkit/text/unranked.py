"""SentencePiece with one score for every token, which is what llama.cpp's converter writes for a
model that has no tokenizer.model. The leftmost pair then always merges first, and no list of
merges can say that."""

import numpy as np

from ggufkit.kernels import Array, kernel
from ggufkit.text.vocabulary import Vocabulary


class LeftmostMerges:
    def __init__(self, vocabulary: Vocabulary) -> None:
        ids, specials, self._size = vocabulary.ids, set(vocabulary.specials), len(vocabulary)
        rows = sorted(
            (ids[left] * self._size + ids[right], ids[left + right])
            for left, right in vocabulary.halves
            if left not in specials and right not in specials
        )
        self._pairs, self._results = np.array(rows, np.int64).reshape(-1, 2).T.copy()

    def __call__(self, ids: Array) -> Array:
        """Merge, in place, the ids of a text's characters."""
        return ids[: _merge(ids, self._size, self._pairs, self._results)]


@kernel
def _merge(ids: Array, size: int, pairs: Array, results: Array) -> int:
    """The front of `ids` is a stack in which no neighbours merge. Returns its final height."""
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
