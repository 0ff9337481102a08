"""Packing table rows into fixed-size pages, unpacking them, and computing page checksums.

Both are uint8 arrays: rows as [row, byte], and pages as [page, byte].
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
    """Quantize rows to the type of `part` and pack them. Return the pages and the error.

    A page's rows are encoded as one sequence of values, so a width that is not a multiple of the
    block size wastes only the end of the page's last block. Without `measure`, the error may be
    zero.
    """
    page_values = round_up(part.rows_per_page * paging.width, part.type.block)
    if not row_type.fits(page_values):  # as when trellis rows go into blocks of 256
        rows, row_type = codec.decode(row_type, rows).view(np.uint8).reshape(len(rows), -1), F32
    # Zero bytes are zero values in every type, and padding is cheaper before decoding.
    padded = pack(rows, part.rows_per_page, row_type.nbytes([page_values]))
    blocks = np.empty((len(padded), part.type.nbytes([page_values])), np.uint8)
    step = round_up(ceil_div(SLICE, page_values), 2)  # Pairs of pages fill SIMD tiles.
    total = Loss()
    for start in range(0, len(padded), step):
        values = codec.decode(row_type, padded[start : start + step])
        out = blocks[start : start + step].ravel()
        if not measure and surely_in_range(values):
            codec.encode(part.type, values, out=out)
        elif (loss := encode_measured(part.type, values, out)) is None:
            # There is a NaN or Inf. This raises an error with the number of its row.
            require_finite(codec.decode(row_type, rows).reshape(len(rows), -1))
        else:
            if loss.signal > SAFE_SQUARES:
                require_in_range(part.type, values, TABLE)
            total += loss
    return pack(blocks, 1, paging.page_size), total


def clear_unused(pages: Array, part: TablePart, paging: Paging, first: int) -> None:
    """Zero the bytes of the padding rows, in encoded pages that start at position `first`.

    A quantizer may encode zeros as nonzero bytes. A later lossless rewrite pads with zero bytes,
    and so would not reproduce the file.
    """
    if not part.type.fits(paging.width):
        return
    per_page, size = part.rows_per_page, part.type.nbytes([paging.width])
    rows = pages[:, : per_page * size].reshape(-1, per_page, size)
    end = first + len(pages) * per_page
    for start, stop in ((paging.profiled_rows, paging.tail_start), (part.stop, end)):
        rows[np.divmod(np.arange(max(start, first), min(stop, end)) - first, per_page)] = 0


def unpack(pages: Array, part: TablePart, paging: Paging, row_type: TensorType) -> Array:
    """Return all the rows of some pages as `row_type`, which is the pages' type or F32."""
    used = part.rows_per_page * paging.width
    data = pages[:, : part.type.nbytes([round_up(used, part.type.block)])]
    if row_type != part.type:
        data = codec.decode(part.type, data).reshape(len(pages), -1)[:, :used].view(np.uint8)
    return np.ascontiguousarray(data).reshape(-1, row_type.nbytes([paging.width]))


def page_checksums(pages: Array) -> Array:
    """For each page, sum word[i] * (2i + 1) over its 32-bit words, modulo a prime.

    A runtime can compute that with additions alone, and no special instruction. The checksums are
    stored in the hot file, not in their pages. So they take no room from the rows, and they also
    catch an intact page that comes from the wrong offset or another table.
    """
    return _weighted_sums(np.ascontiguousarray(pages).view("<u4"))


def list_checksum(checksums: Array) -> int:
    """Checksum the list of page checksums, so that damage to the list is not blamed on a page."""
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
        total, page_words = np.uint64(0), words[page]
        for i in range(len(page_words)):
            total += np.uint64(page_words[i]) * np.uint64(2 * i + 1)
        sums[page] = total % _PRIME
    return sums
