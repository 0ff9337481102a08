"""How much error a type can explain, block by block.

Blocks share a scale, so the error of a sound block is a small part of that block's own RMS, about
2^-bits of it. A wrecked block's error is as large as the block. The limits lie between the two.

An importance matrix may set a block's scale to suit one column, and then its error is as large as a
wrecked one's. Such a block is sound if it still points the same way, and has a plausible length.

Calibration moves error along a row on purpose, into the blocks where it costs least. So in weights
that may be calibrated, a block has about twice the limit, which is still short of a wreck. GPTQ
leaves a few sound blocks even beyond that, and `products` tells those from wrecks.
"""

from collections.abc import Collection
from dataclasses import astuple, dataclass, replace

import numpy as np

from ggufkit.container.types import TensorType
from ggufkit.kernels import Array, kernel
from ggufkit.quant import simd as v
from ggufkit.quant.formats import furthest, is_trellis
from ggufkit.quant.simd import LANES
from ggufkit.units import round_up

_FLOAT_LIMITS = {"F16": 1e-3, "BF16": 8e-3, "F8_E4M3": 0.13}
_PER_LEVEL, _WRECKED = 14.0, 0.95
_SHORTEST, _LONGEST = 1 / 32, 4.0  # of a rescaled block; llama-quantize reaches 1/7 and 2.5
_LEAST_HALF = 2.0**-24
_LOADED_ONE_IN = 16  # of a block's values
_SLIGHT = 0.5  # of the error that a row's median block may have


@dataclass(frozen=True)
class Bound:
    block: int  # values judged together
    relative: float  # RMS error over RMS value
    absolute: float  # allowed on top: what an f16 scale cannot resolve
    sine: float = 0.0  # of the angle that a rescaled block may turn through; 0 allows no rescaling


def bound_of(kind: TensorType, also: Collection[TensorType] = (), weighted: bool = False) -> Bound:
    """`also` are types whose error may be in the difference too. `weighted` is by an imatrix."""

    def relative(each: TensorType) -> float:
        return _PER_LEVEL * 2**-each.bits if each.quantized else _FLOAT_LIMITS.get(each.name, 1e-7)

    halved = max((each.block for each in (kind, *also) if not is_trellis(each)), default=1)
    steps = 4096 if halved >= 256 else 128 if halved > 1 else 1  # the largest level, in f16 scales
    block = round_up(max(each.block for each in (kind, *also)), max(kind.block, 32))
    block = kind.block if is_trellis(kind) else block
    total = sum(map(relative, (kind, *also)))
    rescaled = weighted and any(each.quantized and each.bits < 8 for each in (kind, *also))
    sine = min(2 * total, 0.95 if block >= 256 else 0.8) * rescaled  # which noise exceeds
    return Bound(block, min(total, _WRECKED), steps * _LEAST_HALF, sine)


@dataclass(frozen=True)
class Difference:
    signal: float = 0.0  # sums of squares
    noise: float = 0.0
    worst: float = 0.0  # the largest block error, as a share of its limit
    at: int = 0  # the first value of that block

    @property
    def explained(self) -> bool:
        return self.worst <= 1


def difference(old: Array, new: Array, bound: Bound) -> Difference:
    """Both are flat floats. NaN that was not there before is never explained."""
    if short := -len(old) % bound.block:
        old, new = (np.pad(each, (0, short)) for each in (old, new))
    return Difference(*_scan(old, new, bound.block, bound.relative, bound.absolute, bound.sine))


def calibrated_shares(old: Array, new: Array, kind: TensorType) -> Array:
    """Each block's error, as a share of the limit for calibrated weights. Both are [row, column].

    A wreck spoils all of a block's values, while calibration may load a few with much error. So a
    block is over the limit only if it is so both whole and without its worst values. Either view
    alone would fail sound blocks: beside one huge weight, the others are soundly rounded to zero.
    A small block may also take an error as large as itself from its neighbours, so what is slight
    beside the row's other blocks does not count."""
    relative = min(1.05 * furthest(kind), _WRECKED)
    bound = astuple(replace(bound_of(kind, weighted=True), relative=relative))
    if (whole := _shares(old.ravel(), new.ravel(), *bound)).max() <= 1:
        return whole
    old, new = (each.reshape(len(each), -1, kind.block) for each in (old, new))
    typical = np.median(np.square(old).sum(axis=2, keepdims=True), axis=1, keepdims=True)
    missed = np.square(new - old)
    counted = missed <= np.sort(missed, axis=2)[..., -1 - kind.block // _LOADED_ONE_IN, None]
    counted &= (missed * counted).sum(axis=2, keepdims=True) > (_SLIGHT * relative) ** 2 * typical
    rest = _shares((old * counted).ravel(), (new * counted).ravel(), *bound)
    return np.asarray(np.minimum(whole, rest))


@kernel
def _squared_sine(old: float, new: float, missed: float, block: int) -> float:
    """From sums of squares. Infinite for a block that is reversed, or of an implausible length."""
    product, shortest = (old + new - missed) / 2, _SHORTEST if block == 32 else 1 / _LONGEST
    if product <= 0 or not old * shortest**2 <= new <= old * _LONGEST**2:
        return np.inf
    return 1 - product / old * product / new


@kernel
def _scan(
    old: Array, new: Array, block: int, relative: float, absolute: float, sine: float
) -> tuple[float, float, float, int]:
    signal = noise = worst = 0.0
    at, floor = 0, block * absolute**2
    for start in range(0, len(old), block):
        xx, ee = v.floats(0.0), v.floats(0.0)
        for i in range(start, start + block, LANES):
            x = v.load(old, i)
            error = x - v.load(new, i)
            xx, ee = xx + x * x, ee + error * error
        energy, missed = v.total(xx), v.total(ee)
        signal, noise = signal + energy, noise + missed
        limit = relative**2 * energy + floor
        if not missed <= worst * limit and np.isfinite(energy):
            excess = missed / limit if np.isfinite(missed) else np.inf
            if sine and np.isfinite(missed):
                length = np.square(new[start : start + block]).sum()
                excess = min(excess, _squared_sine(energy, length, missed, block) / sine**2)
            if excess > worst:
                worst, at = excess, start
    return signal, noise, np.sqrt(worst), at


@kernel
def _shares(
    old: Array, new: Array, block: int, relative: float, absolute: float, sine: float
) -> Array:
    """Each block's error, as a share of its limit."""
    shares = np.empty(len(old) // block)
    for i in range(len(shares)):
        part = slice(i * block, (i + 1) * block)
        shares[i] = _scan(old[part], new[part], block, relative, absolute, sine)[2]
    return shares
