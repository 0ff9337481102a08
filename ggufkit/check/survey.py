"""What a piece of a quantized tensor has in common with its source. `soundness` judges it.

Each block is taken relative to its own size, so that a few huge values cannot speak for the rest.
"""

import enum
from dataclasses import dataclass

import numpy as np

from ggufkit.kernels import Array, kernel
from ggufkit.quant import simd as v
from ggufkit.quant.simd import LANES

# Of its rounding: a value so small may have lost its sign already, in a Q8_0 copy on the way.
_NEAR_ZERO = 0.1
_RUN = 16  # the fewest values that share a scale, in any type


class Keeps(enum.IntEnum):
    """What rounding to a type keeps of two neighbouring values, whatever scale it picks."""

    NOTHING = 0
    ORDER = 1  # each goes to its nearest level, so the smaller cannot end up the larger
    SIGNS = 2  # a codebook holds the sizes, and every value has a bit for its sign
    ONE_SIGN = 3  # eight values have seven such bits, so that one of the eight may be wrong


@dataclass(frozen=True)
class Survey:
    blocks: int  # those that an f16 scale can resolve; the others count for nothing
    error: float  # squared error over squared value, as a mean of the blocks
    slope: float  # of the output on the source, likewise
    crossed: int  # pairs of neighbours, or groups of eight, that did not keep what they should
    columns: Array  # [3, column]: sums of source^2, source x output and output^2


def survey(old: Array, new: Array, block: int, floor: float, keeps: Keeps) -> Survey:
    """Both are [row, column]. A block whose RMS is under `floor` is left out."""
    columns = np.zeros((3, old.shape[1]), np.float32)
    blocks, errors, slopes, crossed = _scan(
        old.reshape(-1), new.reshape(-1), block, block * floor**2, int(keeps), *columns
    )
    count = max(blocks, 1)
    return Survey(blocks, errors / count, slopes / count, crossed, columns)


def errors_by_run(old: Array, new: Array, block: int, floor: float) -> Array:
    """What each run of 16 columns adds to the errors of the blocks that `survey` counts."""
    sizes = np.square(old, dtype=float).reshape(len(old), -1, block).sum(axis=2, keepdims=True)
    missed = np.square(new - old, dtype=float).reshape(*sizes.shape[:2], -1, _RUN).sum(axis=3)
    shares = np.divide(missed, sizes, out=np.zeros_like(missed), where=sizes > block * floor**2)
    return np.asarray(shares.sum(axis=0).ravel())


@v.step
def _crossings(x: v.Lanes, y: v.Lanes, keeps: int) -> v.Lanes:
    """2 for each pair, or each group of eight, that breaks the rule, spread over its lanes."""
    one, none = v.floats(1.0), v.floats(0.0)
    if keeps == 1:
        return v.select((x - v.swap_1(x)) * (y - v.swap_1(y)) < 0.0, one, none)
    flipped = v.select((x + _NEAR_ZERO * y) * y < 0.0, one, none)
    if keeps == 2:
        return v.maximum(flipped, v.swap_1(flipped))
    return v.select(v.sum_of_8(flipped) > 1.5, v.floats(0.25), none)


@kernel
def _scan(
    old: Array, new: Array, block: int, least: float, keeps: int, xx: Array, xy: Array, yy: Array
) -> tuple[int, float, float, int]:
    blocks, errors, slopes, crossed = 0, 0.0, 0.0, v.floats(0.0)
    for row in range(0, len(old), len(xx)):
        for start in range(0, len(xx), block):
            energy, missed, along = v.floats(0.0), v.floats(0.0), v.floats(0.0)
            wrong = v.floats(0.0)
            for i in range(start, start + block, LANES):
                x, y = v.load(old, row + i), v.load(new, row + i)
                energy, missed, along = energy + x * x, missed + (x - y) * (x - y), along + x * y
                wrong = wrong + _crossings(x, y, keeps)
                v.store(xx, i, v.load(xx, i) + x * x)
                v.store(xy, i, v.load(xy, i) + x * y)
                v.store(yy, i, v.load(yy, i) + y * y)
            size = v.total(energy)
            if least < size < np.inf:
                blocks, errors = blocks + 1, errors + v.total(missed) / size
                slopes, crossed = slopes + v.total(along) / size, crossed + wrong
    return blocks, errors, slopes, int(v.total(crossed)) // 2 if keeps else 0
