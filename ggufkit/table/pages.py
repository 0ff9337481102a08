"""Rows into pages and back."""

import numpy as np

from ggufkit.container.header import Header
from ggufkit.container.tensors import TABLE
from ggufkit.container.types import F32, TensorType
from ggufkit.errors import ModelError
from ggufkit.kernels import Array, copy_row, kernel
from ggufkit.quant import codec
from ggufkit.quant.codec import SAFE_SQUARES, require_in_range
from ggufkit.quant.convert import SLICE, Loss, encode_measured, require_finite, surely_in_range
from ggufkit.table.format import CHECKSUMS_TENSOR, PREFIX, Paging, TablePart
from ggufkit.units import ceil_div, round_up


def pack(rows: Array, per_page: int, page_size: int) -> Array:
    """[row, byte] to [page, byte]. What rows do not fill is zero."""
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
    rows: Array, row_type: TensorType, section: TablePart, paging: Paging, measure: bool = True
) -> tuple[Array, Loss]:
    """As `pack`, from rows of another type. A page's rows are encoded end to end, so rows that
    are no whole number of blocks waste only the end of the page's last block."""
    per_page = round_up(section.rows_per_page * paging.width, section.type.block)
    if not row_type.fits(per_page):  # as when trellis rows go into blocks of 256
        rows, row_type = codec.decode(row_type, rows).view(np.uint8).reshape(len(rows), -1), F32
    # Zero bytes are zero values in every type, and padding is cheaper before decoding.
    padded = pack(rows, section.rows_per_page, row_type.nbytes([per_page]))
    blocks = np.empty((len(padded), section.type.nbytes([per_page])), np.uint8)
    step, total = round_up(ceil_div(SLICE, per_page), 2), Loss()  # pairs of pages fill whole tiles
    for start in range(0, len(padded), step):
        values = codec.decode(row_type, padded[start : start + step])
        out = blocks[start : start + step].ravel()
        if not measure and surely_in_range(values):
            codec.encode(section.type, values, out=out)
        elif (loss := encode_measured(section.type, values, out)) is None:
            require_finite(codec.decode(row_type, rows).reshape(len(rows), -1))
        else:
            if loss.signal > SAFE_SQUARES:
                require_in_range(section.type, values, TABLE)
            total += loss
    return pack(blocks, 1, paging.page_size), total


def clear_unused(pages: Array, section: TablePart, paging: Paging, first: int) -> None:
    """Zeros the places that belong to no row, in encoded pages that start at position `first`.
    An encoder has its own bytes for zeros, which copying the rows alone would not bring back."""
    if not section.type.fits(paging.width):
        return
    per_page, size = section.rows_per_page, section.type.nbytes([paging.width])
    places, end = (
        pages[:, : per_page * size].reshape(-1, per_page, size),
        first + len(pages) * per_page,
    )
    for start, stop in ((paging.profiled_rows, paging.tail_start), (section.stop, end)):
        places[np.divmod(np.arange(max(start, first), min(stop, end)) - first, per_page)] = 0


def unpack(pages: Array, section: TablePart, paging: Paging, row_type: TensorType) -> Array:
    """[page, byte] to [row, byte], with every page taken as full. `row_type` is the section's
    own, or F32."""
    used = section.rows_per_page * paging.width
    data = pages[:, : section.type.nbytes([round_up(used, section.type.block)])]
    if row_type != section.type:
        data = codec.decode(section.type, data).reshape(len(pages), -1)[:, :used].view(np.uint8)
    return np.ascontiguousarray(data).reshape(-1, row_type.nbytes([paging.width]))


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


# The checksum of a page: the sum of word[i] * (2i + 1) over its 32-bit words, modulo a prime.
#
# It takes a runtime only additions, and no special instruction. The checksums lie in the hot file
# and
# not in their pages, so a page holds as many rows as without them, and one that comes from another
# place or another table fails, however sound it is by itself.


_PRIME = np.uint64(2**32 - 5)


def of_pages(pages: Array) -> Array:
    """From [page, byte]."""
    return _sums(np.ascontiguousarray(pages).view("<u4"))


def of_list(checksums: Array) -> int:
    """The list has a checksum too, so that damage to it is not blamed on a page."""
    return int(_sums(checksums.reshape(1, -1))[0])


def read_checksums(hot: Header) -> Array | None:
    """Of the hot pages and then the cold ones. None in version 1."""
    if not (found := [tensor for tensor in hot.tensors if tensor.name == CHECKSUMS_TENSOR]):
        return None
    checksums = np.fromfile(hot.path, "<u4", found[0].width, offset=found[0].offset)
    if of_list(checksums) != hot.keys.integer(f"{PREFIX}.list_checksum"):
        message = f"{hot.path} has a damaged list of page checksums. Download it again"
        raise ModelError("paged.index", message)
    return checksums


@kernel
def _sums(words: Array) -> Array:
    sums = np.empty(len(words), np.uint32)
    for page in range(len(words)):
        total, own = np.uint64(0), words[page]
        for i in range(len(own)):
            total += np.uint64(own[i]) * np.uint64(2 * i + 1)
        sums[page] = total % _PRIME
    return sums
