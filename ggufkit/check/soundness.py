"""Whether a piece of a tensor is an honest rounding of its source.

A piece is one expert, or up to a million values of a matrix or of the table. Five tests each give
a share of their limit, and over 1 is a fault. docs/gates.md explains them.

The limits follow from the types and the source. That an importance matrix or a calibration had a
part must show in the values themselves, as a file's keys can say anything.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ggufkit.check.bounds import Bound, Difference, bound_of, calibrated_shares, difference
from ggufkit.check.survey import Keeps, Survey, errors_by_run, survey
from ggufkit.container.types import TensorType
from ggufkit.kernels import Array
from ggufkit.quant import codec
from ggufkit.quant.formats import TRELLIS_BITS, has_encoder
from ggufkit.quant.prior import TYPICAL_ERRORS

CODEBOOKS = {
    **dict.fromkeys(("IQ3_S", "IQ2_S"), Keeps.SIGNS),
    **dict.fromkeys(("IQ3_XXS", "IQ2_XS", "IQ2_XXS"), Keeps.ONE_SIGN),
    **dict.fromkeys(("IQ1_S", "IQ1_M", *TRELLIS_BITS), Keeps.NOTHING),
}
BLOCK_RULE = "data.error"
_LEAST_BLOCKS, _LEAST_ROWS = 16, 16  # that statistics need
_SAMPLED_VALUES = 1 << 13
# Times the squared error of our own plain encoding. An importance matrix trades some of it.
_PLAIN, _WEIGHTED = 2.0, 5.0
_FAVOURED = 0.7  # of the squared error that a column has in the plain encoding
_ERROR_AT_NO_BITS = 3.0  # squared and relative. Each bit takes off three quarters
_MOVED_BY_CALIBRATION = ("data.order", "data.noise")
_SLOPE_OFF_BY, _SHORTER_BY_NOISE, _STANDARD_ERRORS = 0.06, 0.5, 5.0
_CROSSED_SHARE, _CROSSED_ANYWAY = 5e-4, 4
_LOST_SHARE = 0.02
_SACRIFICED_SHARE = 0.25
_STRAY_SHARE = 0.01  # of a piece's blocks


@dataclass(frozen=True)
class Reading:
    id: str
    share: float  # of the limit
    words: str  # what is wrong if it is over, to follow the name of the place


@dataclass(frozen=True)
class Examined:
    """What the tests gave for a piece."""

    difference: Difference
    readings: list[Reading]
    # Failed tests that calibrated weights fail too. Only real inputs can clear the piece of them.
    doubts: tuple[Reading, ...] = ()
    # Where the blocks start that are as far off as wrecks. Real inputs must clear each of them.
    strays: tuple[int, ...] = ()

    @property
    def sound(self) -> bool:
        return self.difference.explained and all(each.share <= 1 for each in self.readings)


@dataclass(frozen=True)
class Judged:
    """A piece: where it is, where its worst block is, and what the tests gave."""

    place: str
    block_place: str
    examined: Examined
    rows: range = range(0)  # of a matrix

    def message(self, reading: Reading) -> str:
        return f"{self.block_place if reading.id == BLOCK_RULE else self.place} {reading.words}"


def usual_error(kind: TensorType) -> float:
    """The squared error that rounding to this type leaves, over the squared values."""
    return TYPICAL_ERRORS.get(kind.name, min(_ERROR_AT_NO_BITS * 4**-kind.bits, 1.0))


def plainly_rounded(kind: TensorType, values: Array) -> Array:
    return codec.decode(kind, codec.encode(kind, values)).reshape(values.shape)


def examine_matrix(kind: TensorType, old: Array, new: Array) -> Examined:
    """Tries a piece as plain rounding, then as an importance matrix's, then as a calibration's."""
    plain = Rounding(kind).examine(old, new)
    if plain.sound or not (kind.quantized and np.isfinite(plain.difference.noise)):
        return plain
    weighted = Rounding(kind, weighted=True).examine(old, new)
    if not has_encoder(kind):  # so there is no plain encoding to tell the three apart by
        return weighted
    if weighted.sound and _favours_a_column(kind, old, new):
        return weighted
    failed = (each for each in (*plain.readings, *weighted.readings) if each.share > 1)
    doubts = {each.id: each for each in failed if each.id in _MOVED_BY_CALIBRATION}
    others = [each for each in weighted.readings if each.id not in _MOVED_BY_CALIBRATION]
    shares = calibrated_shares(old, new, kind)
    strays = _strays(shares, new) if doubts else []
    shares[strays] = 0
    worst = replace(plain.difference, worst=float(shares.max()))
    if not Examined(worst, others).sound:  # no inputs could clear it
        at = int(shares.argmax()) * kind.block
        return Examined(replace(worst, at=at), [*others, *doubts.values()])
    if not plain.difference.explained:
        doubts[BLOCK_RULE] = block_reading(plain.difference)
    return Examined(worst, others, tuple(doubts.values()), tuple(kind.block * i for i in strays))


def _strays(shares: Array, new: Array) -> list[int]:
    """The blocks beyond their limit that a calibration could have left: few, and none emptied."""
    found = np.flatnonzero((shares > 1) & new.reshape(len(shares), -1).any(axis=1))
    return list(map(int, found)) if len(found) <= _STRAY_SHARE * len(shares) else []


def block_reading(found: Difference) -> Reading:
    excess = f"{found.worst:.1f} times the error that its type can explain"
    what = "NaN or Inf" if np.isinf(found.worst) else excess
    return Reading(BLOCK_RULE, found.worst, f"has a block with {what}")


def _favours_a_column(kind: TensorType, old: Array, new: Array) -> bool:
    """An importance matrix gives up some columns for the sake of others. Damage helps none."""
    seen, plain = (np.square(each - old).sum(axis=0) for each in (new, plainly_rounded(kind, old)))
    return bool((seen < _FAVOURED * plain).any())


@dataclass(frozen=True)
class Rounding:
    """A way in which values may have been made. `also` are types whose error may be in them too."""

    type: TensorType
    also: frozenset[TensorType] = frozenset()
    weighted: bool = False  # by an importance matrix

    @cached_property
    def bound(self) -> Bound:
        return bound_of(self.type, self.also, self.weighted)

    @cached_property
    def _inherited(self) -> float:
        return sum(map(usual_error, self.also))

    @cached_property
    def keeps(self) -> Keeps:
        own = CODEBOOKS.get(self.type.name, Keeps.ORDER)
        others = [each for each in self.also if each.quantized and each.name != "Q8_0"]
        in_order = own == Keeps.ORDER and not any(each.name in CODEBOOKS for each in others)
        return own if in_order or not others else Keeps.NOTHING

    def examine(self, old: Array, new: Array) -> Examined:
        """Both are [row, column]. A float type's blocks are held so closely that they suffice."""
        found = difference(old.reshape(-1), new.reshape(-1), self.bound)
        if not (self.type.quantized and np.isfinite(found.noise)):
            return Examined(found, [])
        seen = self._survey(old, new)
        enough = seen.blocks >= _LEAST_BLOCKS
        return Examined(found, list(self._readings(old, new, seen)) if enough else [])

    @property
    def _floor(self) -> float:
        """Values near what a scale resolves are rounded worse than their type suggests."""
        return 4 * self.bound.absolute

    def _survey(self, old: Array, new: Array) -> Survey:
        return survey(old, new, self.type.block, self._floor, self.keeps)

    def _without_sacrifices(self, old: Array, new: Array, seen: Survey) -> Survey:
        """A scale that serves one very important column shrinks or clips its neighbours, by as much
        at 6 bits as at 3. That keeps to the same columns in every row, so the others are judged."""
        runs = np.sort(errors_by_run(old, new, self.type.block, self._floor))
        rest = runs[: len(runs) - int(_SACRIFICED_SHARE * len(runs))]
        return replace(seen, error=seen.error * float(rest.mean() / runs.mean()))

    def _sound(self, old: Array) -> Survey:
        """Of our own plain encoding."""
        return self._survey(old, plainly_rounded(self.type, old))

    def _readings(self, old: Array, new: Array, seen: Survey) -> Iterator[Reading]:
        yield self._slope(seen)
        if self.keeps:
            yield _order(seen, seen.blocks * self.type.block // 2)
        if not has_encoder(self.type):
            return
        blocks = old.reshape(-1, self.type.block)
        step = old.size // _SAMPLED_VALUES | 1  # odd, to meet every column
        noise = self._noise(seen, self._sound(np.ascontiguousarray(blocks[::step])))
        lost = _lost_columns(seen) & (len(old) >= _LEAST_ROWS)
        if self.weighted:
            lost &= _unrelated_columns(seen, len(old))
        if noise.share > 1 or _columns(seen, lost).share > 1:  # a sample only raises suspicion
            sound = self._sound(old)
            if noise.share > 1 and self.weighted:
                seen = self._without_sacrifices(old, new, seen)
            noise, lost = self._noise(seen, sound), lost & _kept_columns(sound)
        yield from (noise, _columns(seen, lost))

    def _noise(self, seen: Survey, sound: Survey) -> Reading:
        # What happens to fit the type exactly may still be rounded as usual by another encoder.
        due = max(sound.error, usual_error(self.type)) + self._inherited
        allowed = _WEIGHTED if self.weighted else _PLAIN
        return Reading(
            "data.noise",
            seen.error / (allowed * due),
            f"has an RMS error of {seen.error**0.5:.1%}, where a sound {self.type.name} encoding "
            f"of the original has {due**0.5:.1%}",
        )

    def _slope(self, seen: Survey) -> Reading:
        """An output is too long if its slope on the source is over 1. Rounding alone lowers that
        slope, so an output is too short if the source's slope on it is over 1."""
        noise = usual_error(self.type) + self._inherited
        allowed = _SLOPE_OFF_BY + _STANDARD_ERRORS * (noise / seen.blocks / self.type.block) ** 0.5
        energy = seen.error + 2 * seen.slope - 1  # of the output, over the source's
        too_long = (seen.slope - 1) / allowed
        too_short = (seen.slope / max(energy, 1e-9) - 1) / (allowed + _SHORTER_BY_NOISE * noise)
        return Reading(
            "data.slope",
            max(too_long, too_short, 0.0),
            f"is {seen.slope:.2f} times the original, which rounding does not explain",
        )


def _order(seen: Survey, pairs: int) -> Reading:
    return Reading(
        "data.order",
        seen.crossed / (_CROSSED_SHARE * pairs + _CROSSED_ANYWAY),
        f"is no rounding of the original: {seen.crossed / pairs:.2%} of neighbouring values "
        "changed order or sign",
    )


def _lost_columns(seen: Survey) -> Array:
    """Those that neither follow the source nor have its size. Not every type can store a zero."""
    source, along, output = seen.columns
    return np.asarray((along < 0.2 * source) & (output < 0.3 * source))


def _unrelated_columns(seen: Survey, rows: int) -> Array:
    """Those that agree with the source no more than by chance. A block's scale may serve one
    important column and shrink all the others, but these then still point the source's way."""
    source, along, output = seen.columns
    return np.asarray(along <= 3 * np.sqrt(source / rows) * np.sqrt(output))


def _kept_columns(seen: Survey) -> Array:
    return np.asarray(seen.columns[1] > 0.7 * seen.columns[0])


def _columns(seen: Survey, lost: Array) -> Reading:
    source = seen.columns[0]
    return Reading(
        "data.columns",
        float(source[lost].sum() / source.sum()) / _LOST_SHARE,
        f"has lost {lost.sum():,} of its {len(lost):,} columns, from column {lost.argmax():,} on",
    )
