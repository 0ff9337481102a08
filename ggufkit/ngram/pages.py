"""Rows into pages and back."""

import numpy as np

from ggufkit.container.types import TensorType
from ggufkit.kernels import Array, copy_row, kernel
from ggufkit.ngram.format import Paging, Section
from ggufkit.units import ceil_div


def pack(rows: Array, section: Section, paging: Paging) -> Array:
    """[row, byte] to [page, byte]. What rows do not fill is zero."""
    whole, left = divmod(len(rows), section.rows_per_page)
    used = section.rows_per_page * rows.shape[1]
    pages = np.empty((ceil_div(len(rows), section.rows_per_page), paging.page_size), np.uint8)
    pages[:whole, :used] = rows[: len(rows) - left].reshape(whole, used)
    pages[:whole, used:] = 0
    if left:
        pages[whole] = 0
        pages[whole, : left * rows.shape[1]] = rows[-left:].ravel()
    return pages


def unpack(pages: Array, section: Section, paging: Paging, row_type: TensorType) -> Array:
    """[page, byte] to [row, byte], with every page taken as full."""
    row_bytes = row_type.nbytes([paging.width])
    used = np.ascontiguousarray(pages[:, : section.rows_per_page * row_bytes])
    return used.reshape(-1, row_bytes)


@kernel
def move_rows(target: Array, to: Array, source: Array, start: Array) -> None:
    """`target[to] = source[start]`, without the copy in between."""
    for i in range(len(to)):
        copy_row(target, to[i], source, start[i])


@kernel
def scatter_rows(target: Array, to: Array, source: Array) -> None:
    """`target[to] = source`, several times faster than NumPy for short rows."""
    for i in range(len(to)):
        copy_row(target, to[i], source, i)
