"""GPTQ (Frantar and others, 2022): rounding each column so as to make up for earlier ones' errors.

The Hessian is the covariance of a matrix's inputs. Write it as `L.T @ D @ L`, with L lower
triangular and ones on its diagonal. A row of errors e then costs `sum(D * (L @ e) ** 2)`. So column
i is best rounded towards its own value plus `L[i, :i] @ e[:i]`, and what it misses by costs D[i].

The type's own encoder goes first, and fixes each block's d. Each sub-block is then rounded by GPTQ
with several scales near the encoder's, and keeps the one that costs least. The type's `BitLayout`
says where in the blocks those scales and codes lie.
"""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ggufkit.container.types import TensorType
from ggufkit.kernels import Array, kernel
from ggufkit.quant import codec, nearest, tiles
from ggufkit.quant import simd as v
from ggufkit.quant.codec import Floats, Importance
from ggufkit.quant.formats import GPTQ_TYPES, gptq_error_limit
from ggufkit.quant.layout import HALVES, BitLayout, Factor, bits_at
from ggufkit.quant.nearest import Quantizer
from ggufkit.quant.prior import MAX_IMPORTANCE
from ggufkit.quant.simd import LANES, Lanes, step
from ggufkit.quant.tiles import SUB_BLOCK
from ggufkit.units import round_up

_PANEL = 64  # columns that a kernel rounds, between two matrix products
_UNRESOLVED = 128 * tiles.MIN_HALF  # an error that may be owed to the least f16 scale
_FAR = 1e4  # times the scale: beyond every level, and small enough to square


@dataclass(frozen=True)
class Hessian:
    """The factored Hessian of some neighbouring columns, which are whole blocks."""

    diagonal: Floats
    # The order in which runs of 32 columns are rounded: the heaviest first, while many can still
    # make up for them.
    order: Array
    lower: Floats  # L, with the columns in that order
    costs: Floats  # D, likewise

    @classmethod
    def of(cls, covariance: Floats) -> "Hessian":
        """Factor a covariance, which must be positive definite and not nearly singular."""
        diagonal = covariance.diagonal().copy()
        order = np.argsort(-diagonal.reshape(-1, SUB_BLOCK).sum(axis=1), kind="stable")
        backwards = _expand_runs(order, SUB_BLOCK)[::-1]
        factor = _cholesky(covariance[backwards].take(backwards, axis=1))
        roots = factor.diagonal()
        lower = np.ascontiguousarray((factor / roots).T[::-1, ::-1])
        return cls(diagonal, order, lower, np.square(roots[::-1]))

    @property
    def remainder(self) -> float:
        """Return the share of plain rounding's cost that GPTQ leaves, if all columns err alike."""
        most = MAX_IMPORTANCE * np.median(self.diagonal)
        return float(self.costs.clip(max=most).sum() / self.diagonal.clip(max=most).sum())


def _expand_runs(order: Array, run_length: int) -> Array:
    """Turn an order of runs into the order of the items in them."""
    return np.ravel(order[:, None] * run_length + np.arange(run_length))


def _cholesky(a: Floats) -> Floats:
    """Factor a matrix in place. NumPy works in double precision, which takes five times as long."""
    for start in range(0, len(a), _PANEL):
        end = start + _PANEL
        a[start:, start:end] -= a[start:, :start] @ a[start:end, :start].T
        a[start:end, start:end] = corner = np.linalg.cholesky(a[start:end, start:end])
        a[end:, start:end] = a[end:, start:end] @ np.linalg.inv(corner).T
        a[start:end, end:] = 0
    return a


def round_rows(kind: TensorType, values: Floats, hessian: Hessian) -> Array:
    """Encode a matrix by GPTQ, from [row, column] to [row, byte].

    The Hessian's diagonal alone serves as an imatrix for a type that GPTQ does not cover, and for
    the rare row in which GPTQ has taken some block further from its source than `verify` allows.
    """
    importance = Importance.of(hessian.diagonal)
    if kind not in GPTQ_TYPES:
        return codec.encode(kind, values, importance).reshape(len(values), -1)
    data = round_unchecked(kind, values * codec.stretch_of(kind, hessian.diagonal), hessian)
    old = values.reshape(len(values), -1, kind.block)
    change = old - codec.decode(kind, data).reshape(old.shape)
    missed, energy = (np.einsum("rbi,rbi->rb", each, each) for each in (change, old))
    allowed = gptq_error_limit(kind) ** 2 * energy + kind.block * _UNRESOLVED**2
    too_far = (missed > allowed).any(axis=1)
    if too_far.any():
        data[too_far] = codec.encode(kind, values[too_far], importance).reshape(-1, data.shape[1])
    return data


class _Factors(NamedTuple):
    """The scales or the offsets of a matrix. The first two are [sub-block, row]: see `Factor`."""

    fields: Array
    times: Floats
    table: Floats


class _Matrix(NamedTuple):
    """A matrix that is being rounded. It is transposed, and its columns are in rounding order."""

    values: Floats  # [column, row]. Those that are rounded already are replaced by their errors
    codes: Array  # [code, row]
    scales: _Factors
    offsets: _Factors
    nudges: Array
    quantizer: Quantizer


@functools.cache
def _layout_and_quantizer(kind: TensorType) -> tuple[BitLayout, Quantizer]:
    layout = codec.kernels_of(kind.name).layout
    assert layout, f"{kind.name} has 2 to 6 bits, so its Kernels need a BitLayout"
    return layout, nearest.quantizer_of(layout)


def round_unchecked(kind: TensorType, values: Floats, hessian: Hessian) -> Array:
    """Encode a matrix by GPTQ, with no limit on the error of single blocks."""
    (layout, quantizer), (rows, width) = _layout_and_quantizer(kind), values.shape
    values = np.pad(values, ((0, round_up(rows, LANES) - rows), (0, 0)))
    columns, costs = _expand_runs(hessian.order, SUB_BLOCK), np.empty(width, np.float32)
    costs[columns] = hessian.costs
    data = _transpose(codec.encode(kind, values, Importance.of(costs)).reshape(len(values), -1))

    def in_a_row(bits: Array) -> Array:
        """Repeat one block's bit positions for a whole row, in the order of rounding."""
        starts = 8 * kind.size * np.arange(width // kind.block)
        every = np.concatenate(starts[:, None, None] + bits)
        return every[_expand_runs(hessian.order, len(every) * SUB_BLOCK // width)]

    def read(factor: Factor) -> _Factors:
        fields = _read_fields(data, in_a_row(factor.bits))
        times = np.ones(fields.shape, np.float32)
        if factor.times is not None:
            shared = bits_at(np.full(len(factor.bits), factor.times), 0, 16)
            times = HALVES[_read_fields(data, in_a_row(shared))]
        return _Factors(fields, times, factor.table.astype(np.float32, copy=False))

    offset = layout.offset or Factor(layout.scale.bits[:, :0], np.zeros(1))
    code_bits, nudges = in_a_row(layout.codes), np.array(layout.nudges, np.int32)
    errors, codes = _transpose(values)[columns], np.empty((len(code_bits), len(values)), np.int32)
    matrix = _Matrix(errors, codes, read(layout.scale), read(offset), nudges, quantizer)
    weights = hessian.costs / hessian.costs.mean()
    for start in range(0, width, _PANEL):
        panel = slice(start, start + _PANEL)
        carried = hessian.lower[panel, :start] @ errors[:start]
        passed = np.ascontiguousarray(hessian.lower[panel, panel].T)
        _round_panel(matrix, start, carried, passed, weights[panel])
    if quantizer.kind == nearest.NONUNIFORM:
        codes = quantizer.codes.astype(np.int32).take(codes)
    _write_fields(data, code_bits, codes)
    _write_fields(data, in_a_row(layout.scale.bits), matrix.scales.fields)
    _write_fields(data, in_a_row(offset.bits), matrix.offsets.fields)
    return _transpose(data)[:rows]


@kernel
def _transpose(a: Array) -> Array:
    rows, columns = a.shape
    b = np.empty((columns, rows), a.dtype)
    for top in range(0, rows, LANES):
        for j in range(np.uint64(columns)):
            for i in range(np.uint64(top), np.uint64(min(top + LANES, rows))):
                b[j, i] = a[i, j]
    return b


@kernel
def _read_fields(data: Array, bits: Array) -> Array:
    """Read fields from `data[byte, row]`, at the positions `bits[field, bit]`, as [field, row]."""
    numbers = np.zeros((len(bits), data.shape[1]), np.int32)
    for item in range(len(bits)):
        for place in range(bits.shape[1]):
            byte, shift, number = data[bits[item, place] >> 3], bits[item, place] & 7, numbers[item]
            for row in range(len(byte)):
                number[row] |= np.int32((byte[row] >> shift & 1) << place)
    return numbers


@kernel
def _write_fields(data: Array, bits: Array, numbers: Array) -> None:
    for item in range(len(bits)):
        for place in range(bits.shape[1]):
            byte, shift, number = data[bits[item, place] >> 3], bits[item, place] & 7, numbers[item]
            others, down, up = np.uint8(255 - (1 << shift)), np.int32(place), np.int32(shift)
            for row in range(len(byte)):
                bit = np.int32(np.int32(number[row] >> down) & 1)
                byte[row] = byte[row] & others | np.uint8(bit << up)


class _Panel(NamedTuple):
    """Scratch memory for 64 columns of 16 rows. The first four arrays are [column, lane]."""

    values: Array
    targets: Array  # the values, plus what they make up for of earlier columns' errors
    errors: Array
    codes: Array
    passed: Array  # [from, to]: the share of an error that is passed on, which is L transposed
    weights: Array  # D
    eight: Array  # the values of one codeword search


@step
def _set_column(panel: _Panel, i: int, value: Lanes, stop: int) -> Lanes:
    """Give column i its rounded value, pass its error on up to `stop`, and return its cost."""
    error = v.load(panel.values, i * LANES) - value
    miss = v.load(panel.targets, i * LANES) - value
    v.store(panel.errors, i * LANES, error)
    for j in range(np.uint64(i + 1), np.uint64(stop)):
        at, share = np.int64(j) * LANES, panel.passed[np.uint64(i), j]
        v.store(panel.targets, at, v.load(panel.targets, at) + error * share)
    return miss * miss * panel.weights[np.uint64(i)]


@step
def _round_sub_block(
    panel: _Panel, quantizer: Quantizer, columns: range, stop: int, scale: Lanes, offset: Lanes
) -> Lanes:
    """Round some columns with one scale and offset, and return the cost."""
    inverse, cost = tiles.reciprocal(scale), v.floats(0.0)
    if quantizer.kind < nearest.CODEWORDS_OF_4:
        for i in columns:
            y = (v.load(panel.targets, i * LANES) - offset) * inverse
            level, n = nearest.nearest_level(y, quantizer)
            v.store(panel.codes, i * LANES, n)
            cost += _set_column(panel, i, level * scale + offset, stop)
        return cost
    for group in range(columns.start, columns.stop, 8):
        for i in range(8):
            y = v.load(panel.targets, (group + i) * LANES) * inverse
            v.store(panel.eight, i * LANES, v.clamp(y, -_FAR, _FAR))
        code = nearest.nearest_eight(panel.eight, panel.weights, group, quantizer)
        v.store(panel.codes, group // 8 * LANES, code)
        for i in range(8):
            cost += _set_column(panel, group + i, v.load(panel.eight, i * LANES) * scale, stop)
    return cost


@step
def _nudge(factors: _Factors, at: int, nudge: Lanes) -> tuple[Lanes, Lanes]:
    """Return a changed field, and its value. One that wraps round is a poor choice, but valid."""
    field = v.load(factors.fields, at) + nudge & len(factors.table) - 1
    return field, v.gather(factors.table, field) * v.load(factors.times, at)


@step
def _search_scales(
    matrix: _Matrix, panel: _Panel, first: int, end: int, at: int, saved: Array
) -> None:
    """Round a sub-block with each nudge of its scale and offset, whose fields lie at `at`. Then
    round it with the best one for good, passing its errors on to the rest of the panel."""
    for i in range(first * LANES, end * LANES, LANES):
        v.store(saved, i, v.load(panel.targets, i))
    least, best_s, best_m = v.floats(np.inf), v.ints(0), v.ints(0)
    for trial in range(len(matrix.nudges) + 1):
        last, s, m = trial == len(matrix.nudges), best_s, best_m
        if not last:
            s, m = v.ints(matrix.nudges[trial, 0]), v.ints(matrix.nudges[trial, 1])
        s_field, scale = _nudge(matrix.scales, at, s)
        m_field, offset = _nudge(matrix.offsets, at, m)
        for i in range(first * LANES, end * LANES, LANES):
            v.store(panel.targets, i, v.load(saved, i))
        stop = len(panel.weights) if last else end
        cost = _round_sub_block(panel, matrix.quantizer, range(first, end), stop, scale, offset)
        better, least = cost < least, v.minimum(cost, least)
        best_s, best_m = v.select(better, s, best_s), v.select(better, m, best_m)
        if last:
            v.store(matrix.scales.fields, at, s_field)
            v.store(matrix.offsets.fields, at, m_field)


@kernel
def _round_panel(
    matrix: _Matrix, start: int, carried: Array, passed: Array, weights: Array
) -> None:
    """Round the columns from `start` on, one for each of `weights`. `carried` is what they must
    make up for of the errors of earlier panels."""
    (width, rows), count = matrix.values.shape, len(weights)
    size, per_code = width // len(matrix.scales.fields), width // len(matrix.codes)
    values, targets, errors, saved, eight = np.empty((5, _PANEL * LANES), np.float32)
    codes = np.empty(_PANEL * LANES, np.int32)
    panel = _Panel(values, targets, errors, codes, passed, weights, eight)
    for row in range(0, rows, LANES):
        for i in range(count):
            x = v.load(matrix.values, (start + i) * rows + row)
            v.store(values, i * LANES, x)
            v.store(targets, i * LANES, x + v.load(carried, i * rows + row))
        for first in range(0, count, size):
            at = (start + first) // size * rows + row
            _search_scales(matrix, panel, first, first + size, at, saved)
        for i in range(count):
            v.store(matrix.values, (start + i) * rows + row, v.load(errors, i * LANES))
        for i in range(count // per_code):
            v.store(matrix.codes, (start // per_code + i) * rows + row, v.load(codes, i * LANES))
