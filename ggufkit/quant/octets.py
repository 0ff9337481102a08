"""The search that the IQ1 and IQ2 types share.

All store a group of eight values as one word of a codebook, in which each has one of three levels.
Here a word is held as eight 2-bit level numbers. A sub-block's scale is d times an odd multiple.

Rounding a group names a cell, and a table lists the words nearest to that. Each of these candidates
is measured once, by two sums that give its error at any scale. So trying a scale costs little, and
the words are chosen last, for the scale that is really stored.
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

_CELLS = 3**8
_LISTED = 16  # words for each cell
WORD_BITS = 16  # the next bit says that the word's levels are shifted down
# The smallest codebooks take importance to this power. It costs 0.5% of weighted error, and on
# SmolLM2 it lowers the KL divergence by 3 to 5%.
TEMPER = np.float32(0.85)
_MULTIPLES_TRIED = 3
_HEADROOM = 0.95  # the largest sub-block starts this near to the largest multiple
_THREES = (3.0 ** np.arange(8)).astype(np.float32)
_QUARTERS = (0.25 ** np.arange(8)).astype(np.float32)


class Shape(NamedTuple):
    """What a kernel knows of its type when it is compiled. The defaults are for IQ2."""

    size: int  # of a sub-block
    first: float = 1.0  # the lowest level
    gap: float = 35 / 16  # between levels, which for IQ2 are 8, 25 and 43 eighths
    multiples: int = 16  # how many odd ones there are
    # A sub-block's best scale is about this much of its RMS, plus this much of its largest value.
    of_rms: float = 0.16
    of_max: float = 0.07
    shift: float = 0.0  # of all levels, either up or down
    shared_shift: bool = False  # a sub-block has one direction, and not each word
    candidates: int = _LISTED  # a multiple of 8


class Book(NamedTuple):
    listed: Array  # by cell, its nearest words, two to an item
    numbers: Array  # by word, its place in ggml's list


class Work(NamedTuple):
    """Scratch for one tile."""

    tile: Array
    columns: Array  # their importance
    weights: Array
    terms: Array  # for each value of a group, three factors of the sums
    words: Array  # the candidates, by [group, direction of the shift, candidate, lane]
    xq: Array  # for each of those, the weighted sum of value times level
    qq: Array  # and of level squared
    chosen: Array  # by [group, lane]


@functools.cache
def book_of(type_name: str) -> Book:
    grid = grid_of(type_name).reshape(-1, 8)
    levels = np.searchsorted(np.unique(grid), grid).astype(np.int32)
    words = levels @ 4 ** np.arange(8, dtype=np.int32)
    numbers = np.zeros(1 << WORD_BITS, np.uint16)
    numbers[words] = np.arange(len(words))
    return Book(_nearest_words(levels, words).view(np.uint32), numbers)


@kernel
def _nearest_words(levels: Array, words: Array) -> Array:
    """For each cell the nearest words, nearest first. A cell's digits in base 3 are its levels."""
    found = np.empty((_CELLS + LANES) * _LISTED, np.uint16)
    best, digits = np.empty(_LISTED * LANES, np.int32), np.empty(8 * LANES, np.int32)
    for cell in range(0, _CELLS, LANES):
        best[:] = np.iinfo(np.int32).max
        for i in range(8 * LANES):
            digits[i] = (cell + i % LANES) // 3 ** (i // LANES) % 3
        for number in range(len(words)):
            distance = v.ints(0)
            for axis in range(8):
                miss = v.load(digits, axis * LANES) - levels[number, axis]
                distance += miss * miss
            key = distance << WORD_BITS | words[number]
            for rank in range(0, _LISTED * LANES, LANES):
                held = v.load(best, rank)
                v.store(best, rank, v.minimum(key, held))
                key = v.maximum(key, held)
        for lane in range(LANES):
            for rank in range(_LISTED):
                found[(cell + lane) * _LISTED + rank] = best[rank * LANES + lane] & 0xFFFF
    return found


@step
def new_work() -> Work:
    count = 4 * 2 * _LISTED * LANES
    return Work(
        tiles.new_tile(),
        tiles.new_tile(),
        tiles.new_tile(),
        tiles.new_tile(),
        np.empty(count, np.int32),
        np.empty(count, np.float32),
        np.empty(count, np.float32),
        np.empty(4 * LANES, np.int32),
    )


@step
def load(work: Work, values: Array, importance: Array, start: int, shape: Shape) -> None:
    tiles.load_tile(work.tile, values, start, shape.size)
    tiles.load_weights(work.columns, importance, start, shape.size)
    tiles.favour_large(work.weights, work.columns, work.tile, shape.size)


@step
def _place(group: int, direction: int, shape: Shape) -> int:
    return (2 * group + direction) * shape.candidates * LANES


@step
def _estimate_scale(work: Work, shape: Shape) -> Lanes:
    squares, w_sum, largest = v.floats(0.0), v.floats(0.0), v.floats(0.0)
    for i in range(0, shape.size * LANES, LANES):
        x, w = v.load(work.tile, i), v.load(work.weights, i)
        squares, w_sum, largest = squares + w * x * x, w_sum + w, v.maximum(v.absolute(x), largest)
    return shape.of_rms * v.square_root(squares / w_sum) + shape.of_max * largest


@step
def _list_candidates(work: Work, group: int, inverse: Lanes, shape: Shape, book: Book) -> None:
    cell = v.floats(0.0)
    for axis in range(8):
        level = v.load(work.tile, (8 * group + axis) * LANES) * inverse - shape.first / shape.gap
        cell += v.rounded(v.clamp(level, 0.0, 2.0)) * _THREES[axis]
    for eight in range(shape.candidates // 8):
        pairs = v.gather_quads(book.listed, v.ints(cell) * (_LISTED // 8) + eight)
        for pair in range(4):
            at = _place(group, 0, shape) + (8 * eight + 2 * pair) * LANES
            v.store(work.words, at, pairs[pair] & 0xFFFF)
            v.store(work.words, at + LANES, pairs[pair] >> 16)


@step
def _measure_candidates(work: Work, group: int, shape: Shape) -> None:
    w_sum, x_sum = v.floats(0.0), v.floats(0.0)
    for axis in range(8):
        at, quarter = (8 * group + axis) * LANES, _QUARTERS[axis]
        x, w = v.load(work.tile, at), v.load(work.weights, at)
        w_sum, x_sum = w_sum + w, x_sum + w * x
        # A level number is used where it lies in the word, so its place value is taken out here.
        v.store(work.terms, 3 * axis * LANES, w * quarter)
        v.store(work.terms, (3 * axis + 1) * LANES, w * (quarter * quarter))
        v.store(work.terms, (3 * axis + 2) * LANES, w * x * quarter)
    for at in range(_place(group, 0, shape), _place(group, 1, shape), LANES):
        word, c_sum, cc, xc = v.load(work.words, at), v.floats(0.0), v.floats(0.0), v.floats(0.0)
        for axis in range(8):
            c = v.floats(word & 3 << 2 * axis)
            c_sum += c * v.load(work.terms, 3 * axis * LANES)
            cc += c * c * v.load(work.terms, (3 * axis + 1) * LANES)
            xc += c * v.load(work.terms, (3 * axis + 2) * LANES)
        for direction in range(2 if shape.shift else 1):
            first, gap = shape.first + shape.shift * (1 - 2 * direction), shape.gap
            to = at + _place(0, direction, shape)
            v.store(work.words, to, word | direction << WORD_BITS)
            v.store(work.xq, to, first * x_sum + gap * xc)
            v.store(work.qq, to, first * first * w_sum + 2 * first * gap * c_sum + gap * gap * cc)


@step
def _own_choices(group: int, shape: Shape) -> range:
    """Where the candidates lie that a group may choose from by itself."""
    directions = 2 if shape.shift and not shape.shared_shift else 1
    return range(_place(group, 0, shape), _place(group, directions, shape), LANES)


@step
def _error(work: Work, at: int, scale: Lanes) -> Lanes:
    """A candidate's, less a sum that all share, and over twice the scale."""
    return 0.5 * scale * v.load(work.qq, at) - v.load(work.xq, at)


@step
def _least_error(work: Work, scale: Lanes, direction: int, shape: Shape) -> Lanes:
    total = v.floats(0.0)
    for group in range(shape.size // 8):
        least = v.floats(np.inf)
        for at in _own_choices(group, shape):
            least = v.minimum(_error(work, at + _place(0, direction, shape), scale), least)
        total += least
    return scale * total


@step
def _choose(work: Work, scale: Lanes, down: Lanes, shape: Shape) -> tuple[Lanes, Lanes]:
    """Take the best candidates, and return their sums. `down` is a shared shift's direction."""
    xq, qq = v.floats(0.0), v.floats(0.0)
    for group in range(shape.size // 8):
        least, best = v.floats(np.inf), v.ints(_place(group, 0, shape))
        for at in _own_choices(group, shape):
            error = _error(work, at, scale)
            if shape.shared_shift:
                error = v.select(down > 0, _error(work, at + _place(0, 1, shape), scale), error)
            best, least = v.select(error < least, at, best), v.minimum(error, least)
        best += v.lane_numbers() + down * _place(0, 1, shape)
        v.store(work.chosen, group * LANES, v.gather(work.words, best))
        own = v.gather(work.qq, best)
        xq, qq = xq + 0.5 * scale * own - least, qq + own
    return xq, qq


@step
def _best_multiple(work: Work, scale: Lanes, d: Lanes, shape: Shape) -> tuple[Lanes, Lanes]:
    """Of those near `scale / d`. Returns it, and the direction of a shared shift."""
    nearest_below = v.rounded((tiles.ratio(scale, d) - _MULTIPLES_TRIED) / 2.0)
    first = 2.0 * v.clamp(nearest_below, 0.0, float(shape.multiples - _MULTIPLES_TRIED)) + 1.0
    least, multiple, down = v.floats(np.inf), first, v.ints(0)
    for trial in range(_MULTIPLES_TRIED):
        odd = first + 2.0 * trial
        for direction in range(2 if shape.shared_shift else 1):
            error = _least_error(work, d * odd, direction, shape)
            better = error < least
            multiple, down = v.select(better, odd, multiple), v.select(better, direction, down)
            least = v.minimum(error, least)
    return multiple, down


@step
def search(work: Work, shape: Shape, book: Book) -> tuple[Lanes, Lanes]:
    """Fill `work.chosen` with places in ggml's list, each with its direction. Returns the f16 bits
    of d, and each sub-block's `(multiple - 1) / 2`."""
    scale = _estimate_scale(work, shape)
    inverse = tiles.ratio(v.floats(1 / shape.gap), scale)
    for group in range(shape.size // 8):
        _list_candidates(work, group, inverse, shape, book)
    for group in range(shape.size // 8):
        _measure_candidates(work, group, shape)
    xq, qq = _choose(work, scale, v.ints(0), shape)
    scale = v.maximum(tiles.ratio(xq, qq), 0.0)
    d = tiles.block_max(scale, shape.size) / (_HEADROOM * (2 * shape.multiples - 1))
    multiple, down = _best_multiple(work, scale, d, shape)
    xq, qq = _choose(work, d * multiple, down, shape)
    for i in range(np.uint64(shape.size // 8 * LANES)):
        word = work.chosen[i]
        work.chosen[i] = book.numbers[np.uint16(word)] | word & 1 << WORD_BITS
    d = tiles.fit_d(multiple, xq, qq, shape.size)
    return to_half(d), v.ints(multiple) >> 1


@step
def two_words(grid: Array, first: int, second: int) -> Lanes:
    """The 16 levels of two places in ggml's list."""
    return v.load_quads(grid, 2 * first, 2 * first + 1, 2 * second, 2 * second + 1)


@step
def put_halves(out: Array, at: int, halves: Lanes) -> None:
    """Eight bytes, with 4 bits from each lane."""
    shifted = halves << 4 * (v.lane_numbers() & 1)
    v.put_u8(out, at, v.lane_numbers() >> 1, shifted | v.swap_1(shifted))


@step
def half_byte(blocks: Array, at: int, number: int) -> int:
    return int(v.u8_at(blocks, at + number // 2) >> 4 * (number % 2) & 15)
