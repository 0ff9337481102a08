"""Q3_K: 256 values in 110 bytes: sixteen sub-blocks of 16, each with a 6-bit scale.

| bit 2 of q x 256 | low 2 bits of q x 256 | low 4 bits of s x 16 | high 2 bits of s x 16 | d: f16 |

value = d * (s - 32) * (q - 4). Values j, j + 32, ... share a byte of high bits, and the low bits
lie as in Q2_K. Scales k and k + 8 share a byte of low bits, and k, k + 4, ... one of high bits.
"""

import numpy as np

from ggufkit.kernels import Array, kernel
from ggufkit.quant import simd as v
from ggufkit.quant import tiles
from ggufkit.quant.halves import to_half
from ggufkit.quant.q2_k import two_bit_codes
from ggufkit.quant.simd import LANES, Lanes, step

BYTES, REACH, SIZE = 110, 4.0, 16
_LOW_BITS, _SCALES, _HIGH_SCALES, _D = 32, 96, 104, 108  # where they start
_TRIALS = np.array([-4.0], np.float32)
_WEIGHTED_TRIALS = np.linspace(-3.2, -4.8, 7, dtype=np.float32)


@step
def _put_scales(out: Array, base: int, s: Lanes) -> None:
    sub = v.lane_numbers()
    low, high = (s & 15) << 4 * (sub >> 3), s >> 4 << 2 * (sub >> 2)
    low, high = low | v.swap_8(low), high | v.swap_8(high)
    v.put_u8(out, base + _SCALES, sub & 7, low)
    v.put_u8(out, base + _HIGH_SCALES, sub & 3, high | v.swap_4(high))


@kernel
def encode(values: Array, importance: Array, weighted: bool, out: Array) -> None:
    tile, weights, inverses = tiles.new_tile(), tiles.new_tile(), np.empty(LANES, np.float32)
    trials = _WEIGHTED_TRIALS if weighted else _TRIALS
    for start in range(0, len(values), 256):
        base = start // 256 * BYTES
        tiles.load_tile(tile, values, start, SIZE)
        tiles.load_weights(weights, importance, start, SIZE)
        scale = tiles.fit_even_levels(tile, weights, SIZE, REACH, trials)
        d = tiles.half_at_least(tiles.block_extreme(scale, SIZE) / -32.0)
        s = v.rounded(v.clamp(tiles.ratio(scale, d), -32.0, 31.0))
        v.store(inverses, 0, tiles.ratio(v.floats(1.0), d * s))
        _put_scales(out, base, v.ints(s) + 32)
        v.put_u16(out, base + _D, v.ints(0), to_half(d))
        for side in range(2):  # of each 32 values
            high = v.ints(0)
            for half in range(2):
                low = v.ints(0)
                for quarter in range(4):
                    sub = 8 * half + 2 * quarter + side
                    x = v.load(values, start + sub * SIZE) * inverses[sub]
                    q = v.ints(v.rounded(v.clamp(x, -REACH, REACH - 1))) + 4
                    low |= (q & 3) << 2 * quarter
                    high |= q >> 2 << sub // 2
                v.store(out, base + _LOW_BITS + 32 * half + side * LANES, low)
            v.store(out, base + side * LANES, high)


@kernel
def decode(blocks: Array, out: Array) -> None:
    for block in range(len(blocks) // BYTES):
        base = block * BYTES
        d = tiles.half_at(blocks, base + _D)
        for sub in range(16):
            s = v.u8_at(blocks, base + _SCALES + sub % 8) >> sub // 8 * 4 & 15
            s |= (v.u8_at(blocks, base + _HIGH_SCALES + sub % 4) >> sub // 4 * 2 & 3) << 4
            high = v.load(blocks, base + sub % 2 * LANES) >> sub // 2 & 1
            q = two_bit_codes(blocks, base + _LOW_BITS, sub) | high << 2
            v.store(out, block * 256 + sub * SIZE, d * (s - 32) * (q - 4))
