"""GPTQ (Frantar et al., 2022): rounding each column to compensate for earlier columns' errors.

The Hessian is the covariance of a matrix's inputs. Write it as `L.T @ D @ L`, with L unit lower
triangular and D diagonal. A row of errors e then costs `sum(D * (L @ e) ** 2)`. So column i is best
rounded towards a target, its own value plus `L[i, :i] @ e[:i]`. Its squared distance from that
target is weighted by D[i].

The type's ordinary encoder runs first, and fixes each block's f16 scale d. Each sub-block is then
rounded by GPTQ with several scales near the encoder's, and keeps the one that costs least. The
type's `BitLayout` says where the blocks store those scales and codes.

GPTQ rounds a column before it knows the later columns' errors. So a sweep of coordinate descent
follows, which rounds each column again given all the others. That takes 1 to 5% off the cost.
"""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ggufkit.container.types import TensorType
from ggufkit.kernels import Array, kernel
from ggufkit.quant import codec, nearest, tiles
from ggufkit.quant import simd as v
from ggufkit.quant.cholesky import cholesky
from ggufkit.quant.codec import Floats, Importance
from ggufkit.quant.formats import GPTQ_TYPES, TYPICAL_ERRORS, gptq_error_limit, row_of
from ggufkit.quant.layout import F16_VALUES, BitLayout, Factor, bits_at
from ggufkit.quant.nearest import Quantizer
from ggufkit.quant.prior import MAX_IMPORTANCE
from ggufkit.quant.simd import LANES, Lanes, inlined
from ggufkit.quant.tiles import SUB_BLOCK
from ggufkit.units import round_up

_PANEL = 64  # columns rounded in one kernel call; a matrix product passes errors between panels
_ERROR_FLOOR = 128 * tiles.MIN_HALF  # always allowed, as f16 scales cannot resolve smaller errors
_SHARE_OF_SHIFT = 0.5  # of a block's error limit. The rest is left for rounding
_MAX_RATIO = 1e4  # clamps value / scale: beyond every level, and small enough to square


@dataclass(frozen=True)
class Hessian:
    """The Hessian of a range of a matrix's columns, factored as `L.T @ D @ L` for GPTQ. The range
    covers whole quantization blocks."""

    diagonal: Floats
    # The order in which runs of 32 columns are rounded. The most important go first, while many
    # columns remain to compensate for their errors.
    order: Array
    lower: Floats  # L, with the columns in that order
    costs: Floats  # the diagonal of D, in that order
    whole: Floats  # the Hessian itself, in that order

    @classmethod
    def of(cls, covariance: Floats) -> "Hessian":
        """Factor a covariance, which must be positive definite and not nearly singular."""
        diagonal = covariance.diagonal().copy()
        order = np.argsort(-diagonal.reshape(-1, SUB_BLOCK).sum(axis=1), kind="stable")
        columns = _expand_runs(order, SUB_BLOCK)
        whole = covariance[columns].take(columns, axis=1)
        factor = cholesky(whole[::-1, ::-1].copy())
        roots = factor.diagonal()
        lower = np.ascontiguousarray((factor / roots).T[::-1, ::-1])
        return cls(diagonal, order, lower, np.square(roots[::-1]), whole)

    def cost(self, errors: Floats) -> float:
        """Return the squared error in a matrix's outputs that these [row, column] errors cause."""
        ordered = errors[:, _expand_runs(self.order, SUB_BLOCK)]
        return float(np.vdot(ordered @ self.whole, ordered))

    @property
    def remainder(self) -> float:
        """The predicted ratio of GPTQ's output error to that of plain rounding, assuming that every
        column has the same rounding error."""
        cap = MAX_IMPORTANCE * np.median(self.diagonal)
        return float(self.costs.clip(max=cap).sum() / self.diagonal.clip(max=cap).sum())


def _expand_runs(order: Array, run_length: int) -> Array:
    """Expand a permutation of runs of `run_length` items into a permutation of the items."""
    return np.ravel(order[:, None] * run_length + np.arange(run_length))


def round_rows(
    kind: TensorType, values: Floats, hessian: Hessian, shift: Floats | None = None
) -> Array:
    """Encode a matrix by GPTQ, from floats in [row, column] to bytes in [row, byte].

    With `shift`, it aims for `values + shift`, as far as that leaves each block near its values.

    Two cases fall back to the ordinary encoder, with the Hessian's diagonal as the imatrix: a type
    that GPTQ does not support, and the rare row in which GPTQ leaves more error in some block than
    `verify` allows. If that encoder leaves too much as well, the row is encoded without an imatrix:
    to fit a block to its one or two dominant columns, it may clip all the others.
    """
    importance = Importance.of(hessian.diagonal)
    target = values if shift is None else values + _limited(shift, values, kind)
    if kind not in GPTQ_TYPES:
        # A shift that is lost in the rounding error would only make the rows harder to verify.
        if shift is not None:
            error = TYPICAL_ERRORS[kind.name] * np.square(values).sum(axis=0) @ hessian.diagonal
            target = values if hessian.cost(target - values) < error else target
        return codec.encode(kind, target, importance).reshape(len(values), -1)
    correction = codec.shrinkage_correction(kind, hessian.diagonal)
    data = round_unchecked(kind, target * correction, hessian)
    rows = np.flatnonzero(_too_far(kind, values, data))
    for weights in (importance, codec.EQUAL_IMPORTANCE):
        if len(rows):
            data[rows] = codec.encode(kind, values[rows], weights).reshape(len(rows), -1)
            rows = rows[_too_far(kind, values[rows], data[rows])]
    return data


def _too_far(kind: TensorType, values: Floats, data: Array) -> Array:
    """Tell for each encoded row whether one of its blocks exceeds GPTQ's error limit."""
    old = values.reshape(len(values), -1, kind.block)
    change = old - codec.decode(kind, data).reshape(old.shape)
    noise, energy = (np.einsum("rbi,rbi->rb", each, each) for each in (change, old))
    allowed = gptq_error_limit(kind) ** 2 * energy + kind.block * _ERROR_FLOOR**2
    return np.asarray((noise > allowed).any(axis=1))


def _limited(shift: Floats, values: Floats, kind: TensorType) -> Floats:
    """Scale down a shift in each block where it would take too much of the error limit."""
    shape = len(values), -1, max(kind.block, SUB_BLOCK)
    size, norm = (np.linalg.norm(each.reshape(shape), axis=2) for each in (shift, values))
    allowed = _SHARE_OF_SHIFT * gptq_error_limit(kind) * norm
    factors = np.divide(allowed, size, out=np.ones_like(size), where=size > allowed)
    return np.reshape(shift.reshape(shape) * factors[..., None], values.shape)


class _Factors(NamedTuple):
    """The scales or offsets of all sub-blocks of a matrix. Each is `table[field] * multiplier`."""

    fields: Array  # [sub-block, row]
    multipliers: Floats  # [sub-block, row]: the block's d or dmin
    table: Floats


class _Matrix(NamedTuple):
    """The state of a matrix while GPTQ rounds it. It is transposed, so that each SIMD lane is a
    row, and its columns are in rounding order."""

    values: Floats  # [column, row]. Once a column is rounded, it holds the rounding errors
    codes: Array  # [code, row]
    scales: _Factors
    offsets: _Factors
    deltas: Array
    quantizer: Quantizer


@functools.cache
def _layout_and_quantizer(kind: TensorType) -> tuple[BitLayout, Quantizer]:
    layout = codec.kernels_of(kind.name).layout
    assert layout, f"{kind.name} has 2 to 6 bits, so its Kernels need a BitLayout"
    return layout, nearest.quantizer_of(layout)


def round_unchecked(kind: TensorType, values: Floats, hessian: Hessian) -> Array:
    """Encode a matrix by GPTQ alone: no shrinkage correction, and no limit on a block's error."""
    layout, quantizer = _layout_and_quantizer(kind)
    rows, width = values.shape
    values = np.pad(values, ((0, round_up(rows, LANES) - rows), (0, 0)))
    columns, costs = _expand_runs(hessian.order, SUB_BLOCK), np.empty(width, np.float32)
    costs[columns] = hessian.costs
    data = _transpose(codec.encode(kind, values, Importance.of(costs)).reshape(len(values), -1))

    def for_whole_row(bits: Array) -> Array:
        """Extend one block's bit positions to all blocks of a row, in rounding order."""
        starts = 8 * kind.size * np.arange(width // kind.block)
        every = np.concatenate(starts[:, None, None] + bits)
        return every[_expand_runs(hessian.order, len(every) * SUB_BLOCK // width)]

    def read(factor: Factor) -> _Factors:
        fields = _read_fields(data, for_whole_row(factor.bits))
        multipliers = np.ones(fields.shape, np.float32)
        if factor.f16_at is not None:
            shared = bits_at(np.full(len(factor.bits), factor.f16_at), 0, 16)
            multipliers = F16_VALUES[_read_fields(data, for_whole_row(shared))]
        return _Factors(fields, multipliers, factor.table.astype(np.float32, copy=False))

    # A type without offsets gets fields of zero bits, which decode to 0.
    offset = layout.offset or Factor(layout.scale.bits[:, :0], np.zeros(1))
    code_bits, deltas = for_whole_row(layout.codes), np.array(layout.deltas, np.int32)
    ordered, codes = _transpose(values)[columns], np.empty((len(code_bits), len(values)), np.int32)
    errors = ordered.copy()
    matrix = _Matrix(errors, codes, read(layout.scale), read(offset), deltas, quantizer)
    weights = hessian.costs / hessian.costs.mean()
    for start in range(0, width, _PANEL):
        panel = slice(start, start + _PANEL)
        carried = hessian.lower[panel, :start] @ errors[:start]
        propagation = np.ascontiguousarray(hessian.lower[panel, panel].T)
        _round_panel(matrix, start, carried, propagation, weights[panel])
    if not row_of(kind).shrinks:  # It would add to the shrinkage of the coarsest types.
        _descend(matrix._replace(deltas=deltas[:0]), ordered, hessian.whole)  # The scales stay.
    if quantizer.kind == nearest.NONUNIFORM:
        codes = quantizer.codes.astype(np.int32).take(codes)
    _write_fields(data, code_bits, codes)
    _write_fields(data, for_whole_row(layout.scale.bits), matrix.scales.fields)
    _write_fields(data, for_whole_row(offset.bits), matrix.offsets.fields)
    return _transpose(data)[:rows]


def _descend(matrix: _Matrix, values: Floats, hessian: Floats) -> None:
    """Round each column of a rounded matrix again, given the errors of all the others.

    This is GPTQ's kernel with other inputs. It starts from the rounded values, and their targets
    are where the cost would be least. What it takes for errors are then the changes that it made.
    """
    errors, curvatures = matrix.values, _curvatures(hessian, len(values) // len(matrix.codes))
    for start in range(0, len(values), _PANEL):
        panel = slice(start, start + _PANEL)
        weights, before = curvatures[panel], errors[panel].copy()
        carried = hessian[panel] @ errors / weights[:, None]
        errors[panel] = values[panel] - before
        _round_panel(
            matrix, start, carried, hessian[panel, panel] / weights, weights / weights.mean()
        )
        errors[panel] += before


def _curvatures(hessian: Floats, per_code: int) -> Floats:
    """Return a weight for each column, such that moving the columns of one code costs no more than
    the weighted sum of their squared moves.

    For a code of one column this is the diagonal. A codeword's columns move at once, and if they
    are correlated, as after a rotation, steps by the diagonal would overshoot and diverge."""
    columns = np.arange(len(hessian)).reshape(-1, per_code)
    groups, roots = hessian[columns[..., None], columns[:, None]], hessian[columns, columns] ** 0.5
    largest = np.linalg.eigvalsh(groups / roots[..., None] / roots[:, None])[:, -1]
    return hessian.diagonal() * largest.repeat(per_code)


@kernel
def _transpose(a: Array) -> Array:
    rows, columns = a.shape
    b = np.empty((columns, rows), a.dtype)
    for top in range(0, rows, LANES):
        # Unsigned indices spare numba its checks for negative ones.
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
                number[row] |= np.int32(((byte[row] >> shift) & 1) << place)
    return numbers


@kernel
def _write_fields(data: Array, bits: Array, numbers: Array) -> None:
    for item in range(len(bits)):
        for place in range(bits.shape[1]):
            byte, shift, number = data[bits[item, place] >> 3], bits[item, place] & 7, numbers[item]
            others, down, up = np.uint8(255 - (1 << shift)), np.int32(place), np.int32(shift)
            for row in range(len(byte)):
                bit = np.int32(np.int32(number[row] >> down) & 1)
                byte[row] = (byte[row] & others) | np.uint8(bit << up)


class _Panel(NamedTuple):
    """The buffers for rounding 64 columns of 16 rows. The first four arrays are [column, lane]."""

    values: Array
    targets: Array  # the values, plus the compensation for earlier columns' errors
    errors: Array
    codes: Array
    propagation: Array  # L transposed: how much of column i's error is added to column j's target
    weights: Array  # D
    eight: Array  # the eight columns of one codebook search


@inlined
def _set_column(panel: _Panel, i: int, value: Lanes, stop: int) -> Lanes:
    """Record that column i was rounded to `value`, and add its error to the targets of the later
    columns before `stop`. Return the weighted squared distance from its own target."""
    error = v.load(panel.values, i * LANES) - value
    residual = v.load(panel.targets, i * LANES) - value
    v.store(panel.errors, i * LANES, error)
    for j in range(np.uint64(i + 1), np.uint64(stop)):
        at, share = np.int64(j) * LANES, panel.propagation[np.uint64(i), j]
        v.store(panel.targets, at, v.load(panel.targets, at) + error * share)
    return residual * residual * panel.weights[np.uint64(i)]


@inlined
def _round_sub_block(
    panel: _Panel, quantizer: Quantizer, columns: range, stop: int, scale: Lanes, offset: Lanes
) -> Lanes:
    """Round a sub-block's columns with one scale and offset, and return the total cost. Errors are
    propagated to the columns before `stop`."""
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
            v.store(panel.eight, i * LANES, v.clamp(y, -_MAX_RATIO, _MAX_RATIO))
        code = nearest.nearest_eight(panel.eight, panel.weights, group, quantizer)
        v.store(panel.codes, group // 8 * LANES, code)
        for i in range(8):
            cost += _set_column(panel, group + i, v.load(panel.eight, i * LANES) * scale, stop)
    return cost


@inlined
def _changed_factor(factors: _Factors, at: int, delta: Lanes) -> tuple[Lanes, Lanes]:
    """Return the scale or offset field at index `at` plus `delta`, and what that decodes to. A
    field that overflows wraps around, which is a poor candidate but a valid one."""
    field = (v.load(factors.fields, at) + delta) & (len(factors.table) - 1)
    return field, v.gather(factors.table, field) * v.load(factors.multipliers, at)


@inlined
def _search_scales(
    matrix: _Matrix, panel: _Panel, first: int, end: int, at: int, saved: Array
) -> None:
    """Choose the scale and offset of the sub-block in columns `first` to `end`, and round it. Each
    candidate is tried on the sub-block alone. A last pass repeats the best one, and propagates its
    errors to the rest of the panel. `at` is the sub-block's index in the matrix's `_Factors`."""
    for i in range(first * LANES, end * LANES, LANES):
        v.store(saved, i, v.load(panel.targets, i))
    min_error, best_s, best_m = v.floats(np.inf), v.ints(0), v.ints(0)
    for trial in range(len(matrix.deltas) + 1):
        last, s, m = trial == len(matrix.deltas), best_s, best_m
        if not last:
            s, m = v.ints(matrix.deltas[trial, 0]), v.ints(matrix.deltas[trial, 1])
        s_field, scale = _changed_factor(matrix.scales, at, s)
        m_field, offset = _changed_factor(matrix.offsets, at, m)
        for i in range(first * LANES, end * LANES, LANES):
            v.store(panel.targets, i, v.load(saved, i))
        stop = len(panel.weights) if last else end
        cost = _round_sub_block(panel, matrix.quantizer, range(first, end), stop, scale, offset)
        better, min_error = cost < min_error, v.minimum(cost, min_error)
        best_s, best_m = v.select(better, s, best_s), v.select(better, m, best_m)
        if last:
            v.store(matrix.scales.fields, at, s_field)
            v.store(matrix.offsets.fields, at, m_field)


@kernel
def _round_panel(
    matrix: _Matrix, start: int, carried: Array, propagation: Array, weights: Array
) -> None:
    """Round `len(weights)` columns of all rows, from column `start` on. `carried[column, row]` is
    the compensation for the errors of earlier panels."""
    (width, rows), count = matrix.values.shape, len(weights)
    size, per_code = width // len(matrix.scales.fields), width // len(matrix.codes)
    buffers = tiles.aligned(5 * _PANEL * LANES, np.float32)
    values, targets, errors, saved, eight = buffers.reshape(5, _PANEL * LANES)
    codes = tiles.aligned(_PANEL * LANES, np.int32)
    panel = _Panel(values, targets, errors, codes, propagation, weights, eight)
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
