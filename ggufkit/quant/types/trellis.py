"""TRELLIS2 and TRELLIS3: trellis-coded quantization of table rows, at 2 or 3 bits a value.

    | scale: 13 bits, first state: 3 | path: a bit a value | choice: 1 or 2 more such bit planes |

    subset = path[i - 2] + 2 * (path[i] ^ path[i - 1] ^ path[i - 3])
    value  = scale * LEVELS[subset + 4 * choice]

With b bits a value there are 2^(b + 1) levels, divided into four subsets. Ungerboeck's 8-state code
limits which subsets may follow each other, and the Viterbi algorithm finds the path of least error.
The encoder works on 16 rows at once, one in each SIMD lane.

The first state stands for the three path bits before the row. Storing it, instead of fixing it at
0, gains as much as a 32-state code would. Its bits are taken from the scale, which needs only an
F32's exponent and 5 bits of its fraction.
"""

from typing import NamedTuple

import numpy as np

from ggufkit.container.types import TensorType
from ggufkit.kernels import Array, kernel
from ggufkit.quant import simd as v
from ggufkit.quant.formats import TRELLIS_BITS, TRELLIS_HEAD_BYTES
from ggufkit.quant.simd import LANES, Lanes, inlined
from ggufkit.units import round_up

# The positive levels, by bits a value, trained on Gaussian rows by Lloyd's algorithm. The negative
# levels mirror them.
_POSITIVE = {2: (13, 41, 73, 127), 3: (6, 16, 27, 39, 53, 69, 92, 127)}
_RMS = {2: 68.0, 3: 51.5}  # a row is scaled to this RMS to match the levels
_LEVELS = {
    bits: np.array([*(-n for n in up[::-1]), *up], np.int8) for bits, up in _POSITIVE.items()
}
_SUBSETS, _STATE_BITS = 4, 3
_WORD = 32  # bits of a plane that are written at a time
_FRACTION, _DROPPED = 23, 18  # an F32's fraction bits, and those that a scale drops
_MAX_SCALE = 2.0**121  # keeps scale * 127 finite
_MAX_FLOAT = float(np.finfo(np.float32).max)


class _Tables(NamedTuple):
    rms: float
    costs: Array  # two rows: -2q and q^2 for each level q
    levels: Array
    midpoints: Array  # the midpoint between each level and the next of its subset


def encode(kind: TensorType, values: Array, out: Array) -> None:
    """Encode whole rows of a trellis type, whose block is one row, into the bytes of `out`."""
    bits, width = TRELLIS_BITS[kind.name], kind.block
    levels = _LEVELS[bits].astype(np.float32)
    midpoints = np.resize(np.rint((levels[:-_SUBSETS] + levels[_SUBSETS:]) / 2), LANES)
    costs = np.stack([-2 * levels, levels * levels])
    tables = _Tables(_RMS[bits], costs, np.resize(_LEVELS[bits], LANES), midpoints.astype(np.int8))
    # The kernel reads 16 columns at a time, so it may read past the end of a row. The last rows are
    # therefore encoded from a padded copy.
    whole = max(len(values) - LANES, 0) // (LANES * width) * LANES
    _encode(values, whole, width, bits, tables, out)
    rest = values[whole * width :]
    rows = round_up(len(rest) // width, LANES)
    padded, last = np.zeros(rows * width + LANES, np.float32), np.empty(rows * kind.size, np.uint8)
    padded[: len(rest)] = rest
    _encode(padded, rows, width, bits, tables, last)
    out[whole * kind.size :] = last[: len(out) - whole * kind.size]


def decode(kind: TensorType, data: Array, out: Array) -> None:
    bits, width = TRELLIS_BITS[kind.name], kind.block
    levels = np.resize(_LEVELS[bits], LANES)
    # The kernel reads and writes 16 values at a time, so the last rows use padded buffers.
    whole = max(len(out) - LANES, 0) // width
    _decode(data, whole, width, bits, levels, out)
    rest = np.append(data[whole * kind.size :], np.uint8(0))
    last = np.empty(len(out) - whole * width + LANES, np.float32)
    _decode(rest, len(out) // width - whole, width, bits, levels, last)
    out[whole * width :] = last[:-LANES]


@inlined
def _load_rows(tile: Array, values: Array, start: int, width: int) -> tuple[Lanes, Lanes]:
    """Transpose 16 rows into `tile`. Each is divided by a power of two near its largest magnitude,
    so that squaring cannot overflow. Return that power, and the RMS of the scaled row. NaN and Inf
    are made finite."""
    for column in range(0, width, LANES):
        v.transpose(tile, column * LANES, values, start + column, width)
    peak, squares = v.floats(0.0), v.floats(0.0)
    for i in range(0, width * LANES, LANES):
        peak = v.maximum(v.absolute(v.load(tile, i)), peak)
    exponent = v.clamp(v.reinterpret(peak) >> _FRACTION, 1, 253)  # keeps `inverse` normal
    inverse = v.reinterpret((254 - exponent) << _FRACTION)
    for i in range(0, width * LANES, LANES):
        x = v.clamp(v.load(tile, i), -_MAX_FLOAT, _MAX_FLOAT) * inverse
        v.store(tile, i, x)
        squares += x * x
    return v.reinterpret(exponent << _FRACTION), v.square_root(squares / width)


@inlined
def _cost(x: Lanes, costs: Array, level: int) -> Lanes:
    """Return the squared distance from x to a level, minus the x^2 that is common to all levels."""
    return x * costs[0, level] + costs[1, level]


@inlined
def _cheaper(first: Lanes, second: Lanes, decisions: Lanes, state: int) -> tuple[Lanes, Lanes]:
    """Return the cost of the cheaper of the two transitions into `state`, and `decisions` with bit
    `state` set if that is the second one."""
    wins = second < first
    return v.select(wins, second, first), v.select(wins, decisions | (1 << state), decisions)


@inlined
def _viterbi(tile: Array, gain: Lanes, width: int, costs: Array, decisions: Array) -> Lanes:
    """Run Viterbi's forward pass, and return the best final state. A state is the last three path
    bits, with the newest lowest. For the traceback, bit s of `decisions[i]` records the oldest bit
    of the best predecessor of state s at value i."""
    # c0-c7 are the costs of the states, in registers. d0-d3 are the costs of the subsets for x.
    c0 = c1 = c2 = c3 = c4 = c5 = c6 = c7 = v.floats(0.0)
    for i in range(0, width * LANES, LANES):
        x = v.load(tile, i) * gain
        d0, d1 = _cost(x, costs, 0), _cost(x, costs, 1)
        d2, d3 = _cost(x, costs, 2), _cost(x, costs, 3)
        for k in range(_SUBSETS, costs.shape[1], _SUBSETS):
            d0, d1 = v.minimum(_cost(x, costs, k), d0), v.minimum(_cost(x, costs, k + 1), d1)
            d2, d3 = v.minimum(_cost(x, costs, k + 2), d2), v.minimum(_cost(x, costs, k + 3), d3)
        n0, taken = _cheaper(c0 + d0, c4 + d2, v.ints(0), 0)
        n1, taken = _cheaper(c0 + d2, c4 + d0, taken, 1)
        n2, taken = _cheaper(c1 + d2, c5 + d0, taken, 2)
        n3, taken = _cheaper(c1 + d0, c5 + d2, taken, 3)
        n4, taken = _cheaper(c2 + d1, c6 + d3, taken, 4)
        n5, taken = _cheaper(c2 + d3, c6 + d1, taken, 5)
        n6, taken = _cheaper(c3 + d3, c7 + d1, taken, 6)
        n7, taken = _cheaper(c3 + d1, c7 + d3, taken, 7)
        c0, c1, c2, c3, c4, c5, c6, c7 = n0, n1, n2, n3, n4, n5, n6, n7
        v.store(decisions, i, taken)
    min_error, best, state = c0, v.ints(0), 0
    for cost in (c1, c2, c3, c4, c5, c6, c7):
        state += 1
        min_error, best = v.minimum(cost, min_error), v.select(cost < min_error, state, best)
    return best


@inlined
def _put_bits(out: Array, at: int, positions: Lanes, word: Lanes, count: int) -> None:
    """Write the low `count` bits of each lane's word, rounded up to bytes, and at most 32."""
    if count > _WORD - 8:
        v.put_u32(out, at, positions, word)
    else:
        for byte in range((count + 7) // 8):
            v.put_u8(out, at + byte, positions, word >> (8 * byte))


@kernel
def _encode(values: Array, rows: int, width: int, bits: int, tables: _Tables, out: Array) -> None:
    plane = (width + 7) // 8
    size, (rms, costs, levels, midpoints) = TRELLIS_HEAD_BYTES + bits * plane, tables
    tile = np.empty((width + LANES) * LANES, np.float32)
    decisions, positions = np.empty(width * LANES, np.int32), v.lane_numbers() * size
    for row in range(0, rows, LANES):
        power, row_rms = _load_rows(tile, values, row * width, width)
        gain = v.select(row_rms > 0.0, rms / row_rms, 0.0)
        state, xq, qq = _viterbi(tile, gain, width, costs, decisions), v.floats(0.0), v.floats(0.0)
        for first in range((width - 1) // _WORD * _WORD, -1, -_WORD):  # the traceback
            path = low = high = v.ints(0)
            for i in range(min(first + _WORD, width) - 1, first - 1, -1):
                window = state | (((v.load(decisions, i * LANES) >> state) & 1) << _STATE_BITS)
                parity = (window ^ (window >> 1) ^ (window >> 3)) & 1
                code = ((window >> 2) & 1) | (parity << 1)
                x = v.load(tile, i * LANES)
                for _ in range((1 << (bits - 1)) - 1):  # Step up to the subset's nearest level.
                    code = v.select(x * gain > v.look_up(midpoints, code), code + _SUBSETS, code)
                q = v.floats(v.look_up(levels, code))
                xq, qq, state = xq + x * q, qq + q * q, window >> 1
                path = (path << 1) | (window & 1)
                low = (low << 1) | ((code >> 2) & 1)
                high = (high << 1) | (code >> 3)
            at = row * size + TRELLIS_HEAD_BYTES + first // 8
            _put_bits(out, at, positions, path, width - first)
            _put_bits(out, at + plane, positions, low, width - first)
            if bits == 3:
                _put_bits(out, at + 2 * plane, positions, high, width - first)
        scale = v.clamp(xq / qq * power, 0.0, _MAX_SCALE)  # by least squares
        rounded = (v.reinterpret(scale) + (1 << (_DROPPED - 1))) >> _DROPPED
        oldest_first = (state >> 2) | (state & 2) | ((state & 1) << 2)
        v.put_u16(out, row * size, positions, (rounded << _STATE_BITS) | oldest_first)


@kernel
def _decode(data: Array, rows: int, width: int, bits: int, levels: Array, out: Array) -> None:
    plane, lane = (width + 7) // 8, v.lane_numbers()
    for row in range(rows):
        start = row * (TRELLIS_HEAD_BYTES + bits * plane)
        head = v.u16_at(data, start)
        scale = v.reinterpret(v.ints((head >> _STATE_BITS) << _DROPPED))
        before = head & 7  # the three path bits before value i
        for i in range(0, width, LANES):
            at = start + TRELLIS_HEAD_BYTES + i // 8
            path = before | (v.u16_at(data, at) << _STATE_BITS)  # bit j is path[i + j - 3]
            parity = ((path ^ (path >> 2) ^ (path >> 3)) >> lane) & 1
            code = (((path >> 1) >> lane) & 1) | (parity << 1)
            for k in range(1, bits):
                code |= ((v.u16_at(data, at + k * plane) >> lane) & 1) << (k + 1)
            v.store(out, row * width + i, scale * v.look_up(levels, code))
            before = path >> LANES
