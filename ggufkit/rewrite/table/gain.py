"""What a row order gains, in reads per token on text that it was not made from."""

from typing import Any, NamedTuple

from ggufkit.ngram import reads
from ggufkit.ngram.curve import ReadCurve
from ggufkit.ngram.format import Paging
from ggufkit.ngram.geometry import Geometry
from ggufkit.ngram.hashing import Hashes
from ggufkit.ngram.index import Index
from ggufkit.ngram.table import PagedTable, Table


class Text(NamedTuple):
    origin: str
    windows: list[Hashes]

    def sample(self, geometry: Geometry, table: Table) -> reads.Sample:
        return reads.sample_of(self.origin, self.windows, geometry, table.rows * table.row_bytes)


def curve_of(sample: reads.Sample, index: Index, paging: Paging) -> ReadCurve:
    row_bytes = paging.page_size // paging.sections[1].rows_per_page
    return sample.curve(index, paging, reads.stock_pages(row_bytes))


def gain_of(sample: reads.Sample, old: Table, index: Index, paging: Paging) -> dict[str, Any]:
    """The manifest's `reads`."""
    if isinstance(old, PagedTable):
        before, before_cold = (reads.paged_pages(old.index, old.paging, n) for n in (None, 0))
    else:
        before = before_cold = reads.stock_pages(old.row_bytes, old.tensor.offset)
    return {
        "text": sample.origin,
        "tokens": sample.tokens,
        "window": len(sample.windows[0]),
        "before": sample.reads_per_token(before),
        "before_none_resident": sample.reads_per_token(before_cold),
        "after": sample.reads_per_token(reads.paged_pages(index, paging)),
        "after_none_resident": sample.reads_per_token(reads.paged_pages(index, paging, 0)),
    }
