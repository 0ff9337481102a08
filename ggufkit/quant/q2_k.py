"""Q2_K: 256 values in 84 bytes: sixteen sub-blocks of 16, each with a 4-bit scale and offset.

| s, and above it m: u8 x 16 | q: 2 bits x 256 | d: f16 | dmin: f16 |

value = d * s * q - dmin * m. In each half of the block, values j, j + 32, j + 64 and j + 96 share
a byte.
"""

import numpy as np

from ggufkit.kernels import Array, kernel
from ggufkit.quant import affine, tiles
from ggufkit.quant import simd as v
from ggufkit.quant.halves import to_half
from ggufkit.quant.simd import LANES, Lanes, step

BYTES, TOP, SIZE = 84, 3, 16
_CODES, _D = 16, 80  # where they start
_TRIALS = affine.trials_of(TOP, (3.2, 3.8), (-0.25, 0, 0.25))
_WEIGHTED_TRIALS = affine.trials_of(TOP, np.linspace(2.6, 4.6, 6), (-0.35, 0, 0.35))


@kernel
def encode(values: Array, importance: Array, weighted: bool, out: Array) -> None:
    tile, weights, columns = tiles.new_tile(), tiles.new_tile(), tiles.new_tile()
    inverses, offsets = np.empty(LANES, np.float32), np.empty(LANES, np.float32)
    trials = _WEIGHTED_TRIALS if weighted else _TRIALS
    for start in range(0, len(values), 256):
        base = start // 256 * BYTES
        tiles.load_tile(tile, values, start, SIZE)
        tiles.load_weights(columns, importance, start, SIZE)
        tiles.favour_large(weights, columns, tile, SIZE)
        d, dmin, s, m = affine.fit_nested(tile, weights, SIZE, TOP, 15.0, trials)
        v.store(inverses, 0, tiles.ratio(v.floats(1.0), d * s))
        v.store(offsets, 0, dmin * m)
        v.store(out, base, v.ints(s + 16.0 * m))
        v.put_u32(out, base + _D, v.ints(0), to_half(d) | to_half(dmin) << 16)
        for run in range(4):  # of 16 bytes
            packed = v.floats(0.0)
            for quarter in range(4):
                sub = run // 2 * 8 + 2 * quarter + run % 2
                x = v.load(values, start + sub * SIZE)
                packed += affine.code(x, offsets[sub], inverses[sub], TOP) * (1 << 2 * quarter)
            v.store(out, base + _CODES + run * LANES, v.ints(packed))


@step
def two_bit_codes(blocks: Array, at: int, sub: int) -> Lanes:
    """Of one sub-block. Q3_K lays out its low bits the same way."""
    return v.load(blocks, at + sub // 8 * 32 + sub % 2 * LANES) >> (sub & 6) & 3


@kernel
def decode(blocks: Array, out: Array) -> None:
    for block in range(len(blocks) // BYTES):
        base = block * BYTES
        d, dmin = tiles.half_at(blocks, base + _D), tiles.half_at(blocks, base + _D + 2)
        for sub in range(16):
            both, q = v.u8_at(blocks, base + sub), two_bit_codes(blocks, base + _CODES, sub)
            v.store(out, block * 256 + sub * SIZE, d * (both & 15) * q - dmin * (both >> 4))
