"""Do SentencePiece's merges for a vocabulary in which all scores are equal.

llama.cpp's converter writes such scores for a model that has no tokenizer.model. llama.cpp then
always merges the leftmost pair first, which the `tokenizers` library's ranked merges cannot
express.
"""

from collections.abc import Callable

import numpy as np

from ggufkit.kernels import Array, kernel
from ggufkit.text.vocabulary import TokenizerSpec


def leftmost_merger(spec: TokenizerSpec) -> Callable[[Array], Array]:
    """Return a function that merges the ids of a text's characters into tokens, in place."""
    ids, specials, size = spec.ids, set(spec.specials), len(spec.vocabulary)
    merges = sorted(
        (ids[left] * size + ids[right], ids[left + right])
        for left, right in spec.mergeable_pairs
        if left not in specials and right not in specials
    )
    pairs, results = np.array(merges, np.int64).reshape(-1, 2).T.copy()
    return lambda characters: characters[: _merge(characters, size, pairs, results)]


@kernel
def _merge(ids: Array, size: int, pairs: Array, results: Array) -> int:
    """Merge adjacent ids from left to right, in place, and return how many remain.

    `pairs` has `left * size + right` for each mergeable pair, sorted, and `results` the merged ids.
    The front of `ids` serves as a stack of tokens of which no two neighbours can merge.
    """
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
