"""The codebooks of the IQ1, IQ2 and IQ3 types, which the gguf package carries."""

import functools

import numpy as np

from ggufkit.kernels import Array


@functools.cache
def grid_of(type_name: str) -> Array:
    """ggml's list of words, flat, as the floats that a decoder multiplies."""
    from gguf import quants

    described = getattr(quants, type_name)
    described.init_grid()
    return np.ascontiguousarray(described.grid, np.float32).ravel()
