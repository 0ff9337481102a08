"""Packing rows into pages, unpacking them, and the checksums of pages.

Rows are arrays of [row, byte], and pages are arrays of [page, byte].
"""

import numpy as np

from ggufkit.container.header import Header
from ggufkit.container.tensors import TABLE
from ggufkit.container.types import F32, TensorType
from ggufkit.errors import ModelError
from ggufkit.kernels import Array, kernel
from ggufkit.quant import codec
from ggufkit.quant.codec import (
    SAFE_SQUARES,
    SLICE,
    Loss,
    encode_measured,
    require_finite,
    require_in_range,
    surely_in_range,
)
from ggufkit.table.format import CHECKSUMS_TENSOR, PREFIX, Paging, TablePart
from ggufkit.units import ceil_div, round_up

_PRIME = np.uint64(2**32 - 5)


def pack(rows: Array, per_page: int, page_size: int) -> Array:
    """Copy rows into pages, `per_page` to each, and fill what is left with zeros."""
    whole, left = divmod(len(rows), per_page)
    used = per_page * rows.shape[1]
    pages = np.empty((ceil_div(len(rows), per_page), page_size), np.uint8)
    pages[:whole, :used] = rows[: len(rows) - left].reshape(whole, used)
    pages[:whole, used:] = 0
    if left:
        pages[whole] = 0
        pages[whole, : left * rows.shape[1]] = rows[-left:].ravel()
    return pages


def encode(
    rows: Array, row_type: TensorType, part: TablePart, paging: Paging, measure: bool
) -> tuple[Array, Loss]:
    """Convert rows to the type of `part` and pack them. Return the pages and the encoding error.

    A page's rows are encoded end to end, so rows that are no whole number of blocks waste only the
    end of the page's last block. Without `measure`, the error may be returned as zero.
    """
    per_page = round_up(part.rows_per_page * paging.width, part.type.block)  # values
    if not row_type.fits(per_page):  # as when trellis rows go into blocks of 256
        rows, row_type = codec.decode(row_type, rows).view(np.uint8).reshape(len(rows), -1), F32
    # Zero bytes are zero values in every type, and padding is cheaper before decoding.
    padded = pack(rows, part.rows_per_page, row_type.nbytes([per_page]))
    blocks = np.empty((len(padded), part.type.nbytes([per_page])), np.uint8)
    step, total = round_up(ceil_div(SLICE, per_page), 2), Loss()  # Pairs of pages fill SIMD tiles.
    for start in range(0, len(padded), step):
        values = codec.decode(row_type, padded[start : start + step])
        out = blocks[start : start + step].ravel()
        if not measure and surely_in_range(values):
            codec.encode(part.type, values, out=out)
        elif (loss := encode_measured(part.type, values, out)) is None:
            require_finite(codec.decode(row_type, rows).reshape(len(rows), -1))
        else:
            if loss.signal > SAFE_SQUARES:
                require_in_range(part.type, values, TABLE)
            total += loss
    return pack(blocks, 1, paging.page_size), total


def clear_unused(pages: Array, part: TablePart, paging: Paging, first: int) -> None:
    """Zero the positions that hold no row, in encoded pages that start at position `first`.

    An encoder has its own bytes for zeros, which a later copy of the rows would not reproduce.
    """
    if not part.type.fits(paging.width):
        return
    per_page, size = part.rows_per_page, part.type.nbytes([paging.width])
    rows = pages[:, : per_page * size].reshape(-1, per_page, size)
    end = first + len(pages) * per_page
    for start, stop in ((paging.profiled_rows, paging.tail_start), (part.stop, end)):
        rows[np.divmod(np.arange(max(start, first), min(stop, end)) - first, per_page)] = 0


def unpack(pages: Array, part: TablePart, paging: Paging, row_type: TensorType) -> Array:
    """Return the rows at all positions of some pages, in the pages' own type or else in F32."""
    used = part.rows_per_page * paging.width
    data = pages[:, : part.type.nbytes([round_up(used, part.type.block)])]
    if row_type != part.type:
        data = codec.decode(part.type, data).reshape(len(pages), -1)[:, :used].view(np.uint8)
    return np.ascontiguousarray(data).reshape(-1, row_type.nbytes([paging.width]))


def page_checksums(pages: Array) -> Array:
    """For each page, sum word[i] * (2i + 1) over its 32-bit words, modulo a prime.

    A runtime needs only additions for that, and no special instruction. The checksums are listed
    in the hot file and not in their pages. So they take no room from the rows, and an intact page
    fails if it comes from another place or another table.
    """
    return _weighted_sums(np.ascontiguousarray(pages).view("<u4"))


def list_checksum(checksums: Array) -> int:
    """Return the checksum of the list itself, by which damage to it is not blamed on a page."""
    return int(_weighted_sums(checksums.reshape(1, -1))[0])


def read_checksums(hot: Header) -> Array | None:
    """Read the checksums of the hot pages and then the cold ones. Version 1 has none."""
    if not (found := [tensor for tensor in hot.tensors if tensor.name == CHECKSUMS_TENSOR]):
        return None
    checksums = np.fromfile(hot.path, "<u4", found[0].width, offset=found[0].offset)
    if list_checksum(checksums) != hot.keys.integer(f"{PREFIX}.list_checksum"):
        cause = f"{hot.path} has a damaged list of page checksums"
        raise ModelError("paged.index", cause, "Download it again")
    return checksums


@kernel
def _weighted_sums(words: Array) -> Array:
    sums = np.empty(len(words), np.uint32)
    for page in range(len(words)):
        total, own = np.uint64(0), words[page]
        for i in range(len(own)):
            total += np.uint64(own[i]) * np.uint64(2 * i + 1)
        sums[page] = total % _PRIME
    return sums
