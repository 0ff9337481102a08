"""`--table-from`: taking the rows from another file, once they are seen to be this model's.

llama.cpp multiplies gathered rows by the model's scale tensor, if it has one, whatever their type.
Published BF16 and Q8_0 tables have that scale folded in, and FP8 tables do not.
"""

from dataclasses import replace

import numpy as np

from ggufkit.container.files import plain_opener
from ggufkit.container.metadata import Kind, Value
from ggufkit.container.model import Model
from ggufkit.container.tensors import TABLE, TABLE_SCALE
from ggufkit.container.types import F32
from ggufkit.errors import InputError
from ggufkit.quant import codec
from ggufkit.rewrite.draft import Draft
from ggufkit.rewrite.output.streams import OutTensor, literal
from ggufkit.table.geometry import Geometry, hash_keys
from ggufkit.table.paged import is_paged
from ggufkit.table.reader import PagedTable, Table, TensorRows, scale_of

_SAMPLED_RUNS, _RUN = 8, 64


def donated_rows(
    draft: Draft, donor: Model, geometry: Geometry, own: Table
) -> tuple[TensorRows, float]:
    """The donor's table, and the scale that it needs."""
    path = donor.path
    if TABLE not in donor.tensors or is_paged(donor):
        raise InputError(f"{path} holds no stock {TABLE}", "Give --table-from a table-only file")
    table = TensorRows(donor.tensors[TABLE])
    foreign = f"the table in {path} belongs to another model"
    remedy = f"Use the one published with {draft.path}"
    if (table.width, table.rows) != (own.width, own.rows):
        shapes = f"{table.rows:,} rows of {table.width}, not {own.rows:,} of {own.width}"
        raise InputError(f"{foreign}: it has {shapes}", remedy)
    if any(
        donor.metadata.get(key, value).decode() != value.decode()
        for key, value in hash_keys(draft).items()
    ):
        raise InputError(f"{foreign}: its hash keys differ", remedy)

    old_scale, scale = scale_of(draft.source), scale_of(donor)
    if scale == 1 and table.row_type.name == "F8_E4M3":
        scale = old_scale
    if cause := _unlike(own, old_scale, table, scale, geometry):
        raise InputError(f"{foreign}: {cause}", remedy)
    return table, scale


def with_scale(draft: Draft, scale: float) -> Draft:
    if scale == scale_of(draft.source):
        return draft
    draft = replace(draft, tensors={n: t for n, t in draft.tensors.items() if n != TABLE_SCALE})
    data = Value.of(Kind.F32, scale).raw
    tensor = OutTensor(TABLE_SCALE, (1,), F32, len(data), literal(data))
    return draft if scale == 1 else draft.with_tensors([tensor])


def _unlike(
    old: Table, old_scale: float, new: Table, scale: float, geometry: Geometry
) -> str | None:
    """Two quants of one table agree closely. llama.cpp would check nothing."""
    starts = np.linspace(0, geometry.rows_in_use - _RUN, _SAMPLED_RUNS).astype(np.int64)
    rows = np.maximum(starts[:, None] + np.arange(_RUN), 0).ravel()
    if isinstance(old, PagedTable):
        rows = rows[old.index.positions(rows, old.paging.tail_start) < old.paging.stored_rows]
    with plain_opener() as opener:
        a, b = (
            codec.decode(table.row_type, table.gather(opener, rows)).astype(np.float64) * factor
            for table, factor in ((old, old_scale), (new, scale))
        )
    if not (size_a := np.linalg.norm(a)) > 0:
        return None
    if not a @ b > 0.7 * size_a * (size_b := np.linalg.norm(b)):
        return "its rows do not resemble the model's own"
    if not 0.7 < size_b / size_a < 1.4:
        return f"its rows are {size_b / size_a:.3g} times the model's own, so an FP8 scale is amiss"
    return None
