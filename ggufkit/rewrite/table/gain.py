"""What a row order gains, in reads per token on text that it was not made from."""

from typing import Any, NamedTuple

from ggufkit.rewrite.table.decision import Decision
from ggufkit.table import reads
from ggufkit.table.geometry import Geometry
from ggufkit.table.hashing import Hashes
from ggufkit.table.paged import ReadCurve
from ggufkit.table.reader import PagedTable, Table


class Text(NamedTuple):
    origin: str
    windows: list[Hashes]


class Trial(NamedTuple):
    """An order, and a text that it was not made from."""

    order: reads.Order
    text: Text

    def sample(self, geometry: Geometry, table: Table) -> reads.ReadSample:
        return reads.sample_of(*self.text, geometry, table.rows * table.row_bytes)


def curve_of(trial: Trial, geometry: Geometry, old: Table, decision: Decision) -> ReadCurve:
    paging = decision.paging(trial.order.profiled_rows, 0)
    row_bytes = paging.page_size // paging.sections[1].rows_per_page
    return trial.sample(geometry, old).curve(trial.order, paging, reads.stock_pages(row_bytes))


def gain_of(
    trial: Trial, geometry: Geometry, old: Table, decision: Decision, hot_bytes: int
) -> dict[str, Any]:
    """The manifest's `reads`."""
    sample, index = trial.sample(geometry, old), trial.order
    paging = decision.paging(index.profiled_rows, hot_bytes)
    if isinstance(old, PagedTable):
        before, before_cold = (reads.paged_pages(old.index, old.paging, n) for n in (None, 0))
        stock = reads.stock_pages(paging.page_size // paging.sections[1].rows_per_page)
    else:
        stock = before = before_cold = reads.stock_pages(old.row_bytes, old.tensor.offset)
    return {
        "text": sample.origin,
        "tokens": sample.tokens,
        "window": len(sample.windows[0]),
        "stock": sample.reads_per_token(stock),
        "before": sample.reads_per_token(before),
        "before_none_resident": sample.reads_per_token(before_cold),
        "after": sample.reads_per_token(reads.paged_pages(index, paging)),
        "after_none_resident": sample.reads_per_token(reads.paged_pages(index, paging, 0)),
    }
