"""Tensors in another type, as content for the writer."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from blake3 import blake3

from ggufkit.container.files import Buffer
from ggufkit.container.header import Tensor
from ggufkit.container.tensors import TABLE, place_in
from ggufkit.container.types import TensorType
from ggufkit.job import ordered_map
from ggufkit.kernels import Array
from ggufkit.quant import codec
from ggufkit.quant.codec import EVEN, SAFE_SQUARES, Importance, require_in_range
from ggufkit.quant.convert import Loss, NotFiniteError, convert_rows
from ggufkit.rewrite.output.streams import OutTensor
from ggufkit.store.tasks import Run, not_finite, note_loss
from ggufkit.table.reader import PagedTable, Table, TensorRows
from ggufkit.units import MIB

_CHUNK_VALUES = 1 << 21
MEMORY_PER_THREAD = 24 * MIB


@dataclass(frozen=True, eq=False)
class Rows:
    """The rows of a tensor or of a paged table, in row order, as `type`."""

    source: Table
    type: TensorType
    importance: Array | None = None  # [expert, column]

    @property
    def step(self) -> int:
        """The rows in a chunk."""
        return max(_CHUNK_VALUES // self.source.width, 1)

    @property
    def name(self) -> str:
        return self.source.tensor.name if isinstance(self.source, TensorRows) else TABLE

    def chunks(self, run: Run, skip: int) -> Iterator[Buffer]:
        source = self.source
        held = source.paging.index_bytes if isinstance(source, PagedTable) else 0
        memory = run.job.spare_memory(held, "the table's index")
        start, step = skip // self.type.nbytes([source.width]), self.step
        chunks = source.scan(run.source, start, step, memory // 2)
        if self.type == source.row_type:
            yield from chunks
            return
        numbered = zip(range(start, source.rows, step), chunks, strict=True)
        threads = max(min(run.job.threads, memory // 2 // MEMORY_PER_THREAD), 1)
        for converted, loss in ordered_map(self.convert, numbered, threads):
            note_loss(run, self.name, loss.signal, loss.noise)
            yield converted

    def convert(self, work: tuple[int, Array]) -> tuple[Array, Loss]:
        """Each expert has an importance of its own, so a chunk is cut where experts end."""
        (first, rows), source = work, self.source
        per_expert = source.rows // (1 if self.importance is None else len(self.importance))
        out, total = np.empty((len(rows), self.type.nbytes([source.width])), np.uint8), Loss()
        ends = range(-first % per_expert or per_expert, len(rows), per_expert)
        for part, place in zip(np.split(rows, ends), np.split(out, ends), strict=True):
            weights = (
                EVEN
                if self.importance is None
                else Importance.of(self.importance[first // per_expert])
            )
            try:
                _, loss = convert_rows(source.row_type, part, self.type, weights, place)
            except NotFiniteError as error:
                row = first + error.row
                where = (
                    place_in(source.tensor, row)
                    if isinstance(source, TensorRows)
                    else f"table row {row:,}"
                )
                raise not_finite(where, source.paths[-1]) from None
            if loss.signal > SAFE_SQUARES:
                require_in_range(self.type, codec.decode(source.row_type, part), self.name)
            first, total = first + len(part), total + loss
        return out, total


def converted(tensor: Tensor, kind: TensorType, importance: Array | None = None) -> OutTensor:
    content = Rows(TensorRows(tensor), kind, importance)
    signature = "" if importance is None else blake3(importance.tobytes()).hexdigest()
    return OutTensor(tensor.name, tensor.shape, kind, kind.nbytes(tensor.shape), content, signature)
