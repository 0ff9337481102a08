"""Factoring and inverting positive definite matrices in float32, by blocks.

NumPy's own routines work in double precision, which takes five times as long. A Hessian that has
been damped does not need that.
"""

import numpy as np

from ggufkit.quant.codec import Floats

_BLOCK = 64  # columns


def cholesky(a: Floats) -> Floats:
    """Overwrite `a` with the lower triangular L for which `a = L @ L.T`, and return it."""
    for start in range(0, len(a), _BLOCK):
        end = start + _BLOCK
        a[start:, start:end] -= a[start:, :start] @ a[start:end, :start].T
        a[start:end, start:end] = corner = np.linalg.cholesky(a[start:end, start:end])
        a[end:, start:end] = a[end:, start:end] @ np.linalg.inv(corner).T
        a[start:end, end:] = 0
    return a


def inverse_of(a: Floats) -> Floats:
    """Return the inverse of a matrix, which is overwritten."""
    _invert_triangle(root := cholesky(a))
    return root.T @ root


def _invert_triangle(lower: Floats) -> None:
    if len(lower) <= _BLOCK:
        lower[:] = np.linalg.inv(lower)
        return
    half = len(lower) // 2
    _invert_triangle(first := lower[:half, :half])
    _invert_triangle(second := lower[half:, half:])
    lower[half:, :half] = -second @ lower[half:, :half] @ first
