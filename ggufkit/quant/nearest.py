"""The nearest code to a value, or to eight, when the scale is given. Each lane is one row."""

import functools
from typing import NamedTuple

import numpy as np

from ggufkit.kernels import Array
from ggufkit.quant import codebook, octets
from ggufkit.quant import simd as v
from ggufkit.quant.fields import FIELDS
from ggufkit.quant.grids import grid_of
from ggufkit.quant.simd import LANES, Lanes, step

EVEN, UNEVEN, QUADS, OCTETS = range(4)  # kinds of alphabet: levels, or words of 4 or 8 magnitudes


class Alphabet(NamedTuple):
    """Level n is `first + n * gap`, and the top one has `bonus` more, unless they are UNEVEN."""

    kind: int
    first: float = 0.0
    gap: float = 1.0
    top: float = 0.0  # the greatest n
    bonus: float = 0.0
    levels: Array = np.zeros(0, np.int8)  # rising
    borders: Array = np.zeros(0, np.float32)  # between those
    listed: Array = np.zeros(0, np.uint32)  # by cell, the words near it
    numbers: Array = np.zeros(0, np.uint16)  # by word or by n, the code
    word_bits: int = 0
    even_signs: bool = False  # seven are stored, and the eighth makes their number even


@functools.cache
def alphabet_of(type_name: str) -> Alphabet:
    fields = FIELDS[type_name]
    if (levels := fields.levels) is not None:
        if (np.diff(levels) == 1).all():
            return Alphabet(EVEN, float(levels[0]), top=len(levels) - 1.0)
        order = np.argsort(levels, kind="stable").astype(np.uint16)
        borders = (levels[order][1:] + levels[order][:-1].astype(np.float32)) / 2
        return Alphabet(UNEVEN, levels=levels[order], borders=borders, numbers=order)
    grid = grid_of(type_name)
    first, second, *_, last = magnitudes = np.unique(grid).tolist()
    gap, top = second - first, len(magnitudes) - 1.0
    if type_name.startswith("IQ3"):
        book = codebook.codebook_of(type_name, True)
        kind, words, listed, numbers = QUADS, 2, book.choices, book.numbers
    else:
        kind, words, (listed, numbers) = OCTETS, 1, octets.book_of(type_name)
    word_bits = (len(grid) * words // 8 - 1).bit_length()
    return Alphabet(
        kind, first, gap, top, last - first - top * gap, listed=listed, numbers=numbers,
        word_bits=word_bits, even_signs=fields.codes.shape[1] - words * word_bits == 7,
    )  # fmt: skip


@step
def nearest_level(y: Lanes, alphabet: Alphabet) -> tuple[Lanes, Lanes]:
    """The level, and its number from the lowest."""
    if alphabet.kind == EVEN:
        n = v.rounded(v.clamp(y - alphabet.first, 0.0, alphabet.top))
        return n + alphabet.first, v.ints(n)
    n = v.ints(0)
    for border in range(15):
        n += v.select(y > alphabet.borders[border], 1, 0)
    return v.floats(v.look_up(alphabet.levels, n)), n


@step
def nearest_eight(y: Array, weights: Array, at: int, alphabet: Alphabet) -> Lanes:
    """Replace the eight values in `y` by levels, and return their code. Their errors weigh as
    much as the `weights` from `at` on."""
    signs, odd, least, cheapest = v.ints(0), v.ints(0), v.floats(np.inf), v.ints(0)
    for i in range(8):
        negative = v.reinterpret(v.load(y, i * LANES)) >> 31
        signs, odd = signs | negative << i, odd ^ negative
        cost = v.absolute(v.load(y, i * LANES)) * weights[at + i]
        cheapest, least = v.select(cost < least, 1 << i, cheapest), v.minimum(cost, least)
    if alphabet.even_signs:
        signs ^= v.select(cheapest == 0, 1, cheapest) * odd
    _flip(y, signs)
    if alphabet.kind == OCTETS:
        code = _nearest_word(y, 0, weights, at, alphabet, 8) | signs << alphabet.word_bits
    else:
        code = _nearest_word(y, 0, weights, at, alphabet, 4)
        code |= _nearest_word(y, 4, weights, at + 4, alphabet, 4) << alphabet.word_bits
        code |= signs << 2 * alphabet.word_bits
    _flip(y, signs)
    return code


@step
def _flip(y: Array, signs: Lanes) -> None:
    for i in range(8):
        v.store(y, i * LANES, v.reinterpret(v.reinterpret(v.load(y, i * LANES)) ^ signs >> i << 31))


@step
def _level(word: Lanes, axis: int, alphabet: Alphabet, size: int) -> Lanes:
    n = v.floats(word >> 2 * axis & 3 if size == 8 else word >> 3 * axis & 7)
    level = n * alphabet.gap + alphabet.first
    return v.select(n == alphabet.top, level + alphabet.bonus, level)


@step
def _nearest_word(
    y: Array, first: int, weights: Array, at: int, alphabet: Alphabet, size: int
) -> Lanes:
    """The cells and their lists are those of `octets` and `codebook`."""
    cell = v.ints(0)
    for axis in range(size - 1, -1, -1):
        x = v.load(y, (first + axis) * LANES)
        if size == 8:
            n = v.rounded(v.clamp((x - alphabet.first) * (1 / alphabet.gap), 0.0, 2.0))
            cell = cell * 3 + v.ints(n)
        else:
            cell = cell * 16 + v.ints(v.clamp(x * (1 / alphabet.first), 0.0, 15.0))
    least, best = v.floats(np.inf), v.ints(0)
    for part in range(size // 4):
        pairs = v.gather_quads(alphabet.listed, cell * (size // 4) + part)
        for pair in range(4):
            for word in (pairs[pair] & 0xFFFF, pairs[pair] >> 16):
                error = v.floats(0.0)
                for axis in range(size):
                    miss = v.load(y, (first + axis) * LANES) - _level(word, axis, alphabet, size)
                    error += miss * miss * weights[at + axis]
                best, least = v.select(error < least, word, best), v.minimum(error, least)
    for axis in range(size):
        v.store(y, (first + axis) * LANES, _level(best, axis, alphabet, size))
    return v.gather(alphabet.numbers, best)
