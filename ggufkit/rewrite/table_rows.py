"""A table's rows in stock form, as the content of a tensor."""

from collections.abc import Iterator
from dataclasses import dataclass

from ggufkit.container.files import Buffer
from ggufkit.ngram.table import PagedTable, Table
from ggufkit.rewrite.plan import Run
from ggufkit.units import MIB

_CHUNK = 16 * MIB


@dataclass(frozen=True)
class TableRows:
    table: Table

    def chunks(self, run: Run, skip: int) -> Iterator[Buffer]:
        table = self.table
        held = table.paging.index_bytes if isinstance(table, PagedTable) else 0
        memory = run.job.spare_memory(held, "the table's index")
        step = max(min(memory // 16, _CHUNK) // table.row_bytes, 1)
        return table.scan(run.source, skip // table.row_bytes, step, memory * 3 // 4)
