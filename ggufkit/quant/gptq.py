"""Rounding with error feedback, by the rule of GPTQ (Frantar and others, 2022).

Write the inputs' covariance as `L.T @ D @ L`, with L lower triangular and ones on its diagonal. A
row of errors e then costs `sum(D * (L @ e) ** 2)`. So column i is best rounded towards its own
value plus `L[i, :i] @ e[:i]`, and what it misses by costs D[i].

The type's own encoder goes first, and fixes each block's d. Each sub-block is then rounded with
several scales near the encoder's, feedback and all, and keeps the one that costs least.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ggufkit.container.types import TensorType
from ggufkit.kernels import Array, kernel
from ggufkit.quant import codec, tiles
from ggufkit.quant import simd as v
from ggufkit.quant.codec import Floats, Importance
from ggufkit.quant.convert import stretch_of
from ggufkit.quant.fields import (
    FIELDS,
    HALVES,
    Factor,
    Fields,
    half_bits,
    read_fields,
    write_fields,
)
from ggufkit.quant.formats import gptq_error_limit
from ggufkit.quant.nearest import (
    QUADS,
    UNEVEN,
    Alphabet,
    alphabet_of,
    nearest_eight,
    nearest_level,
)
from ggufkit.quant.prior import MAX_IMPORTANCE
from ggufkit.quant.simd import LANES, Lanes, step
from ggufkit.quant.tiles import SUB_BLOCK
from ggufkit.units import round_up

_PANEL = 64  # columns that a kernel rounds, between two matrix products
_UNRESOLVED = 128 * tiles.MIN_HALF  # an error that may be owed to the least f16 scale


@dataclass(frozen=True)
class Hessian:
    """For some neighbouring columns, which are whole blocks."""

    diagonal: Floats  # of the covariance
    order: (
        Array  # of the runs of 32 columns. The heaviest go first, while many can make up for them
    )
    lower: Floats  # L, with the columns in that order
    costs: Floats  # D, likewise

    @classmethod
    def of(cls, covariance: Floats) -> "Hessian":
        """`covariance` is positive definite, and not nearly singular."""
        diagonal = covariance.diagonal().copy()
        order = np.argsort(-diagonal.reshape(-1, SUB_BLOCK).sum(axis=1), kind="stable")
        backwards = _items(order, SUB_BLOCK)[::-1]
        factor = _cholesky(covariance[backwards].take(backwards, axis=1))
        roots = factor.diagonal()
        lower = np.ascontiguousarray((factor / roots).T[::-1, ::-1])
        return cls(diagonal, order, lower, np.square(roots[::-1]))

    @property
    def remainder(self) -> float:
        """The share of plain rounding's cost that feedback leaves, if all columns err alike."""
        most = MAX_IMPORTANCE * np.median(self.diagonal)
        return float(self.costs.clip(max=most).sum() / self.diagonal.clip(max=most).sum())


def _items(order: Array, in_a_run: int) -> Array:
    return np.ravel(order[:, None] * in_a_run + np.arange(in_a_run))


def _cholesky(a: Floats) -> Floats:
    """In place. NumPy's own works in double precision, which takes five times as long."""
    for start in range(0, len(a), _PANEL):
        end = start + _PANEL
        a[start:, start:end] -= a[start:, :start] @ a[start:end, :start].T
        a[start:end, start:end] = corner = np.linalg.cholesky(a[start:end, start:end])
        a[end:, start:end] = a[end:, start:end] @ np.linalg.inv(corner).T
        a[start:end, end:] = 0
    return a


class _Numbers(NamedTuple):
    """A `Factor` as it is stored. The arrays are [sub-block, row]."""

    fields: Array
    times: Floats
    table: Floats


def round_rows(kind: TensorType, values: Floats, feedback: Hessian) -> Array:
    """[row, column] to [row, byte]. The diagonal alone serves a type that takes no feedback, and
    the rare row in which feedback has taken some block too far from its source."""
    importance = Importance.of(feedback.diagonal)
    if kind.name not in FIELDS:
        return codec.encode(kind, values, importance).reshape(len(values), -1)
    data = _with_feedback(
        kind, FIELDS[kind.name], values * stretch_of(kind, feedback.diagonal), feedback
    )
    old = values.reshape(len(values), -1, kind.block)
    change = old - codec.decode(kind, data).reshape(old.shape)
    missed, energy = (np.einsum("rbi,rbi->rb", each, each) for each in (change, old))
    if (
        strayed := (
            missed > gptq_error_limit(kind) ** 2 * energy + kind.block * _UNRESOLVED**2
        ).any(axis=1)
    ).any():
        data[strayed] = codec.encode(kind, values[strayed], importance).reshape(-1, data.shape[1])
    return data


def _with_feedback(kind: TensorType, fields: Fields, values: Floats, feedback: Hessian) -> Array:
    rows, width = values.shape
    values = np.pad(values, ((0, round_up(rows, LANES) - rows), (0, 0)))
    columns, costs = _items(feedback.order, SUB_BLOCK), np.empty(width, np.float32)
    costs[columns] = feedback.costs
    data = _transposed(codec.encode(kind, values, Importance.of(costs)).reshape(len(values), -1))

    def placed(bits: Array) -> Array:
        """For a whole row, in the order of rounding."""
        starts = 8 * kind.size * np.arange(width // kind.block)
        every = np.concatenate(starts[:, None, None] + bits)
        return every[_items(feedback.order, len(every) * SUB_BLOCK // width)]

    def stored(factor: Factor) -> _Numbers:
        numbers = read_fields(data, placed(factor.bits))
        times = np.ones(numbers.shape, np.float32)
        if factor.times is not None:
            times = HALVES[read_fields(data, placed(half_bits(factor.times, len(factor.bits))))]
        return _Numbers(numbers, times, factor.table.astype(np.float32, copy=False))

    offset = fields.offset or Factor(fields.scale.bits[:, :0], np.zeros(1))
    scales, offsets, code_bits = stored(fields.scale), stored(offset), placed(fields.codes)
    errors, codes = _transposed(values)[columns], np.empty((len(code_bits), len(values)), np.int32)
    alphabet, nudges = alphabet_of(kind.name), np.array(fields.nudges, np.int32)
    weights = feedback.costs / feedback.costs.mean()
    for start in range(0, width, _PANEL):
        panel = slice(start, start + _PANEL)
        _round_panel(
            errors, start, feedback.lower[panel, :start] @ errors[:start],
            np.ascontiguousarray(feedback.lower[panel, panel].T), weights[panel], scales, offsets,
            nudges, alphabet, codes,
        )  # fmt: skip
    if alphabet.kind == UNEVEN:
        codes = alphabet.numbers.astype(np.int32).take(codes)
    write_fields(data, code_bits, codes)
    write_fields(data, placed(fields.scale.bits), scales.fields)
    write_fields(data, placed(offset.bits), offsets.fields)
    return _transposed(data)[:rows]


@kernel
def _transposed(a: Array) -> Array:
    rows, columns = a.shape
    b = np.empty((columns, rows), a.dtype)
    for top in range(0, rows, LANES):
        for j in range(np.uint64(columns)):
            for i in range(np.uint64(top), np.uint64(min(top + LANES, rows))):
                b[j, i] = a[i, j]
    return b


class _Panel(NamedTuple):
    """Of 16 rows. The first four are [column, lane]."""

    values: Array
    targets: Array  # with the errors of earlier columns
    errors: Array
    codes: Array
    passed: Array  # [from, to]: L transposed
    weights: Array
    eight: Array  # scratch


@step
def _settle(panel: _Panel, i: int, value: Lanes, stop: int) -> Lanes:
    """Give column i this value, pass its error on up to `stop`, and return its cost."""
    error = v.load(panel.values, i * LANES) - value
    miss = v.load(panel.targets, i * LANES) - value
    v.store(panel.errors, i * LANES, error)
    for j in range(np.uint64(i + 1), np.uint64(stop)):
        at = np.int64(j) * LANES
        v.store(
            panel.targets, at, v.load(panel.targets, at) + error * panel.passed[np.uint64(i), j]
        )
    return miss * miss * panel.weights[np.uint64(i)]


@step
def _round_sub_block(
    panel: _Panel, first: int, end: int, stop: int, scale: Lanes, offset: Lanes, alphabet: Alphabet
) -> Lanes:
    inverse, cost = tiles.ratio(v.floats(1.0), scale), v.floats(0.0)
    if alphabet.kind < QUADS:
        for i in range(first, end):
            level, n = nearest_level(
                (v.load(panel.targets, i * LANES) - offset) * inverse, alphabet
            )
            v.store(panel.codes, i * LANES, n)
            cost += _settle(panel, i, level * scale + offset, stop)
        return cost
    for group in range(first, end, 8):
        for i in range(8):
            y = v.load(panel.targets, (group + i) * LANES) * inverse
            v.store(panel.eight, i * LANES, v.clamp(y, -1e4, 1e4))
        code = nearest_eight(panel.eight, panel.weights, group, alphabet)
        v.store(panel.codes, group // 8 * LANES, code)
        for i in range(8):
            cost += _settle(panel, group + i, v.load(panel.eight, i * LANES) * scale, stop)
    return cost


@step
def _nudged(numbers: _Numbers, at: int, nudge: Lanes) -> tuple[Lanes, Lanes]:
    """A field, and what it means. One that wraps round is a poor choice, but a valid one."""
    field = v.load(numbers.fields, at) + nudge & len(numbers.table) - 1
    return field, v.gather(numbers.table, field) * v.load(numbers.times, at)


@kernel
def _round_panel(
    matrix: Array, start: int, owed: Array, passed: Array, weights: Array, scales: _Numbers,
    offsets: _Numbers, nudges: Array, alphabet: Alphabet, codes: Array,
) -> None:  # fmt: skip
    """`matrix` is [column, row], and the panel's values in it are replaced by their errors."""
    (width, rows), count = matrix.shape, len(weights)
    size, per_code = width // len(scales.fields), width // len(codes)
    values, targets, errors, saved, eight = np.empty((5, _PANEL * LANES), np.float32)
    found = np.empty(_PANEL * LANES, np.int32)
    panel = _Panel(values, targets, errors, found, passed, weights, eight)
    for row in range(0, rows, LANES):
        for i in range(count):
            x = v.load(matrix, (start + i) * rows + row)
            v.store(values, i * LANES, x)
            v.store(targets, i * LANES, x + v.load(owed, i * rows + row))
        for first in range(0, count, size):
            end, at = first + size, (start + first) // size * rows + row
            for i in range(first * LANES, end * LANES, LANES):
                v.store(saved, i, v.load(targets, i))
            least, best_s, best_m = v.floats(np.inf), v.ints(0), v.ints(0)
            for trial in range(len(nudges) + 1):  # the last repeats the best, for good
                last, s, m = trial == len(nudges), best_s, best_m
                if not last:
                    s, m = v.ints(nudges[trial, 0]), v.ints(nudges[trial, 1])
                s_field, scale = _nudged(scales, at, s)
                m_field, offset = _nudged(offsets, at, m)
                for i in range(first * LANES, end * LANES, LANES):
                    v.store(targets, i, v.load(saved, i))
                stop = count if last else end
                cost = _round_sub_block(panel, first, end, stop, scale, offset, alphabet)
                best_s, best_m = (
                    v.select(cost < least, s, best_s),
                    v.select(cost < least, m, best_m),
                )
                least = v.minimum(cost, least)
                if last:
                    v.store(scales.fields, at, s_field)
                    v.store(offsets.fields, at, m_field)
        for i in range(count):
            v.store(matrix, (start + i) * rows + row, v.load(errors, i * LANES))
        for i in range(count // per_code):
            v.store(codes, (start // per_code + i) * rows + row, v.load(found, i * LANES))
