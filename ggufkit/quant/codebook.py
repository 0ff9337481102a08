"""The search that IQ3_S and IQ3_XXS share.

Both store signs apart, and four magnitudes at a time as one word of a codebook. A word's levels
are 1, 3, ... 15, and a sub-block's scale is d times an odd multiple from 1 to 31.

ggml searches the codebook for every four values. Here space is cut into cells, and a table gives
the word nearest each cell's centre. A word is held as four 3-bit level numbers.
"""

import functools
from typing import NamedTuple

import numpy as np

from ggufkit.kernels import Array, kernel
from ggufkit.quant import simd as v
from ggufkit.quant import tiles
from ggufkit.quant.grids import grid_of
from ggufkit.quant.halves import to_half
from ggufkit.quant.simd import LANES, Lanes, step
from ggufkit.quant.tiles import SUB_BLOCK, TILE

GROUPS = SUB_BLOCK // 4
_FINE, _COARSE = 32, 16  # cells along each axis, over magnitudes from 0 to 16
_CHOICES = 8  # the nearest words that a coarse cell lists, for importance to choose among
_WORD_BITS = 12
_MULTIPLES_TRIED = 3
# Times the mean importance. The smaller codebook loses more by a word that is merely the nearest.
_SKEWED = {"IQ3_XXS": 8.0, "IQ3_S": 128.0}
# A sub-block's best scale is about this much of its largest magnitude, plus this much of its RMS.
_OF_MAX, _OF_RMS = 0.06, 0.01
_LARGEST_MULTIPLE = 28.0  # for the largest sub-block; it leaves room to go up to 31


class Codebook(NamedTuple):
    nearest: Array  # by fine cell, a word
    choices: Array  # by coarse cell, several words, two to an item
    numbers: Array  # by word, its place in ggml's list
    top_bonus: float  # how far the top level lies above 15
    skewed: float  # the importance from which trials choose their words


@functools.cache
def codebook_of(type_name: str, weighted: bool) -> Codebook:
    grid = grid_of(type_name).reshape(-1, 4)
    levels = grid / grid.min()
    words = (levels // 2).astype(np.int32) @ (8 ** np.arange(4, dtype=np.int32))
    numbers = np.zeros(1 << _WORD_BITS, np.uint16)
    numbers[words] = np.arange(len(words))

    def table(cells: int, count: int) -> Array:
        centres = (np.arange(cells) + 0.5) * 16 / cells
        distances = np.rint(16 * (levels.T[:, :, None] - centres) ** 2).astype(np.int32)
        keys = distances << _WORD_BITS
        keys[0] += words[:, None]
        return _nearest_words(keys, count)

    choices = table(_COARSE, _CHOICES) if weighted else np.zeros(2, np.uint16)
    return Codebook(
        table(_FINE, 1),
        choices.view(np.uint32),
        numbers,
        float(levels.max() - 15),
        _SKEWED[type_name],
    )


@kernel
def _nearest_words(keys: Array, count: int) -> Array:
    """`keys[axis, word, cell]` add up to a distance, with the word in the low bits."""
    _, n_words, cells = keys.shape
    flat, found = keys.ravel(), np.empty(cells**4 * count, np.uint16)
    best = np.empty(count * LANES, np.int32)
    others = np.empty(n_words, np.int32)
    for cell in range(0, cells**4, LANES):
        if cell % cells == 0:
            b, c, d = cell // cells % cells, cell // cells**2 % cells, cell // cells**3
            for word in range(n_words):
                others[word] = keys[1, word, b] + keys[2, word, c] + keys[3, word, d]
        best[:] = np.iinfo(np.int32).max
        for word in range(n_words):
            key = v.load(flat, word * cells + cell % cells) + others[word]
            for rank in range(0, count * LANES, LANES):
                held = v.load(best, rank)
                v.store(best, rank, v.minimum(key, held))
                key = v.maximum(key, held)
        for lane in range(LANES):
            for rank in range(count):
                found[(cell + lane) * count + rank] = best[rank * LANES + lane] & 0xFFF
    return found


@step
def _level(word: Lanes, axis: int, top_bonus: float) -> Lanes:
    level = v.floats(word >> 3 * axis << 1 & 14 | 1)
    return v.select(level > 14.0, level + top_bonus, level) if top_bonus else level


@step
def _find_cells(words: Array, tile: Array, scale: Lanes, cells: int) -> None:
    inverse = tiles.ratio(v.floats(cells / 16), scale)
    for group in range(GROUPS):
        cell = v.ints(0)
        for axis in range(4):
            x = v.load(tile, (4 * group + axis) * LANES)
            cell += v.ints(v.clamp(x * inverse, 0.0, cells - 1.0)) * cells**axis
        v.store(words, group * LANES, cell)


@step
def _look_up(words: Array, tile: Array, scale: Lanes, book: Codebook) -> None:
    _find_cells(words, tile, scale, _FINE)
    for i in range(np.uint64(GROUPS * LANES)):
        words[i] = book.nearest[np.uint32(words[i])]


@step
def _choose(words: Array, tile: Array, weights: Array, scale: Lanes, book: Codebook) -> None:
    """The word of least weighted error, among those near each four values."""
    _find_cells(words, tile, scale, _COARSE)
    for group in range(GROUPS):
        cell = v.load(words, group * LANES) * (_CHOICES // 2)
        least, best = v.floats(np.inf), v.ints(0)
        for pair in range(_CHOICES // 2):
            both = v.gather(book.choices, cell + pair)
            for word in (both & 0xFFFF, both >> 16):
                error = v.floats(0.0)
                for axis in range(4):
                    at = (4 * group + axis) * LANES
                    miss = v.load(tile, at) - scale * _level(word, axis, book.top_bonus)
                    error += v.load(weights, at) * miss * miss
                best, least = v.select(error < least, word, best), v.minimum(error, least)
        v.store(words, group * LANES, best)


@step
def _sums(words: Array, tile: Array, weights: Array, top_bonus: float) -> tuple[Lanes, Lanes]:
    xq, qq = v.floats(0.0), v.floats(0.0)
    for group in range(GROUPS):
        word = v.load(words, group * LANES)
        for axis in range(4):
            at, q = (4 * group + axis) * LANES, _level(word, axis, top_bonus)
            weighted = v.load(weights, at) * q
            xq += weighted * v.load(tile, at)
            qq += weighted * q
    return xq, qq


@step
def _estimate_scale(tile: Array) -> Lanes:
    largest, squares = v.floats(0.0), v.floats(0.0)
    for i in range(0, TILE, LANES):
        x = v.load(tile, i)
        largest, squares = v.maximum(x, largest), squares + x * x
    return _OF_MAX * largest + _OF_RMS * v.square_root(squares / SUB_BLOCK)


@step
def load_weights(
    weights: Array, columns: Array, tile: Array, importance: Array, start: int, weighted: bool
) -> None:
    """The weight of each value in `tile`. `columns` is scratch, kept from tile to tile."""
    tiles.load_weights(columns if weighted else weights, importance, start, SUB_BLOCK)
    if weighted:
        tiles.favour_large(weights, columns, tile, SUB_BLOCK)


@step
def _is_skewed(weights: Array, limit: float) -> bool:
    """Choosing words costs several look-ups, so trials do it only where a few columns dominate."""
    largest = v.floats(0.0)
    for i in range(0, TILE, LANES):
        largest = v.maximum(v.load(weights, i), largest)
    return bool(v.total(v.select(largest > limit, v.floats(1.0), v.floats(0.0))) > 0)


@step
def search(
    words: Array, tile: Array, weights: Array, weighted: bool, book: Codebook
) -> tuple[Lanes, Lanes]:
    """Fill `words` with places in ggml's list. Returns the f16 bits of d, and each
    sub-block's `(multiple - 1) / 2`."""
    # A lone outlier may have no word with a high level, so refit the estimate to what it finds.
    _look_up(words, tile, _estimate_scale(tile), book)
    xq, qq = _sums(words, tile, weights, book.top_bonus)
    scale = tiles.ratio(xq, qq)
    d = v.maximum(v.max_of_8(scale) / _LARGEST_MULTIPLE, tiles.MIN_HALF)
    nearest_below = v.rounded((scale / d - _MULTIPLES_TRIED) / 2.0)
    first = 2.0 * v.clamp(nearest_below, 0.0, 16.0 - _MULTIPLES_TRIED) + 1.0
    least, multiple, best_xq, best_qq = v.floats(np.inf), first, first, first
    skewed = weighted and _is_skewed(weights, book.skewed)
    for trial in range(_MULTIPLES_TRIED):
        odd = first + 2.0 * trial
        if skewed:
            _choose(words, tile, weights, d * odd, book)
        else:
            _look_up(words, tile, d * odd, book)
        xq, qq = _sums(words, tile, weights, book.top_bonus)
        error = d * odd * (d * odd * qq - 2.0 * xq)  # less sum(w x x), which all trials share
        better = error < least
        least, multiple = v.select(better, error, least), v.select(better, odd, multiple)
        best_xq, best_qq = v.select(better, xq, best_xq), v.select(better, qq, best_qq)
    stored = tiles.fit_d(multiple, best_xq, best_qq, SUB_BLOCK)
    if weighted:
        _choose(words, tile, weights, stored * multiple, book)
        xq, qq = _sums(words, tile, weights, book.top_bonus)
        stored = tiles.fit_d(multiple, xq, qq, SUB_BLOCK)
    else:
        _look_up(words, tile, stored * multiple, book)
    for i in range(np.uint64(GROUPS * LANES)):
        words[i] = book.numbers[np.uint32(words[i])]
    return to_half(stored), v.ints(multiple) >> 1
