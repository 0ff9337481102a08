"""Q6_K: 256 values in 210 bytes: sixteen sub-blocks of 16, each with an 8-bit scale.

| low 4 bits of q x 256 | high 2 bits of q x 256 | s: i8 x 16 | d: f16 |    value = d * s * (q - 32)

In each half of the block, values j and j + 64 share a byte of low bits, and values j, j + 32,
j + 64 and j + 96 a byte of high bits.
"""

import numpy as np

from ggufkit.kernels import Array, kernel
from ggufkit.quant import simd as v
from ggufkit.quant import tiles
from ggufkit.quant.halves import to_half
from ggufkit.quant.simd import LANES

BYTES, REACH, SUB_BLOCK = 210, 32.0, 16
_HIGH_BITS, _SCALES, _D = 128, 192, 208  # where they start
_TRIALS = np.linspace(-29.7, -32.5, 11, dtype=np.float32)
_WEIGHTED_TRIALS = np.linspace(-29.3, -32.7, 21, dtype=np.float32)


@kernel
def encode(values: Array, importance: Array, weighted: bool, out: Array) -> None:
    tile, weights, inverses = tiles.new_tile(), tiles.new_tile(), np.empty(LANES, np.float32)
    trials = _WEIGHTED_TRIALS if weighted else _TRIALS
    for start in range(0, len(values), 256):
        base = start // 256 * BYTES
        tiles.load_tile(tile, values, start, SUB_BLOCK)
        tiles.load_weights(weights, importance, start, SUB_BLOCK)
        scale = tiles.fit_even_levels(tile, weights, SUB_BLOCK, REACH, trials)
        d = tiles.half_at_least(tiles.block_extreme(scale, SUB_BLOCK) / -128.0)
        s = v.rounded(v.clamp(tiles.ratio(scale, d), -128.0, 127.0))
        v.store(inverses, 0, tiles.ratio(v.floats(1.0), d * s))
        v.store(out, base + _SCALES, v.ints(s))
        v.put_u16(out, base + _D, v.ints(0), to_half(d))
        for half in range(2):
            for j in (0, LANES):
                high, low = v.ints(0), v.ints(0)
                for quarter in range(4):
                    at = 128 * half + 32 * quarter + j
                    x = v.load(values, start + at) * inverses[at // SUB_BLOCK]
                    q = v.ints(v.rounded(v.clamp(x, -REACH, REACH - 1))) + 32
                    high |= q >> 4 << 2 * quarter
                    low |= (q & 15) << 8 * (quarter % 2) + 4 * (quarter // 2)
                v.store(out, base + 64 * half + j, low)
                v.store(out, base + 64 * half + 32 + j, low >> 8)
                v.store(out, base + _HIGH_BITS + 32 * half + j, high)


@kernel
def decode(blocks: Array, out: Array) -> None:
    signed = blocks.view(np.int8)
    for block in range(len(blocks) // BYTES):
        base = block * BYTES
        d = tiles.half_at(blocks, base + _D)
        for sub in range(16):
            half, quarter, j = sub // 8, sub // 2 % 4, sub % 2 * LANES
            low = v.load(blocks, base + 64 * half + 32 * (quarter % 2) + j) >> 4 * (quarter // 2)
            high = v.load(blocks, base + _HIGH_BITS + 32 * half + j) >> 2 * quarter
            q = low & 15 | (high & 3) << 4
            v.store(out, block * 256 + sub * SUB_BLOCK, d * signed[base + _SCALES + sub] * (q - 32))
