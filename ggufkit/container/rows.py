"""Read the rows of a tensor from its GGUF file, as arrays of raw (still quantized) bytes."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from ggufkit.container.files import CHUNK, File, Opener
from ggufkit.container.header import Tensor
from ggufkit.errors import UsageError

RowBytes = NDArray[np.uint8]  # [row, byte]


class TensorRows:
    """Reads a GGUF tensor's raw rows, with the same interface as `table.reader.PagedTable`."""

    def __init__(self, tensor: Tensor) -> None:
        if not tensor.type.known:
            raise UsageError(
                f"{tensor.name} in {tensor.path} has a fork's {tensor.type.name}, which ggufkit "
                "can copy but not read",
                "Use a release made for upstream llama.cpp",
            )
        self.tensor, self.name, self.paths = tensor, tensor.name, [tensor.path]
        self.width, self.rows, self.row_type = tensor.width, tensor.rows, tensor.type
        self.row_bytes = tensor.row_bytes
        self.stored_types = tensor.type, tensor.type  # A paged table has a hot and a cold type.

    def scan(self, opener: Opener, start: int, step: int, memory: int) -> Iterator[RowBytes]:
        """Yield the rows from `start` on, `step` rows at a time. `memory` is ignored here."""
        file = opener(self.tensor.path)
        for first in range(start, self.rows, step):
            offset = self.tensor.offset + first * self.row_bytes
            yield read_array(file, offset, min(step, self.rows - first), self.row_bytes)

    def gather(self, opener: Opener, rows: NDArray[np.int64]) -> RowBytes:
        """Return the rows at these indices, in the order given. The reads go in file order."""
        file, found = opener(self.tensor.path), np.empty((len(rows), self.row_bytes), np.uint8)
        for i in np.argsort(rows):
            file.read_into(found[i], self.tensor.offset + int(rows[i]) * self.row_bytes)
        return found


def read_array(file: File, offset: int, rows: int, row_bytes: int) -> RowBytes:
    """Read consecutive rows, in chunks that are still in the CPU cache when `file` hashes them."""
    data = np.empty(rows * row_bytes, np.uint8)
    for start in range(0, len(data), CHUNK):
        file.read_into(data[start : start + CHUNK], offset + start)
    return data.reshape(rows, row_bytes)
