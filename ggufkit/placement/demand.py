"""What a model asks of memory, as sizes and rates of use."""

from dataclasses import dataclass

import numpy as np

from ggufkit.container.header import TensorShape
from ggufkit.container.model import Model, Outline
from ggufkit.container.roles import TABLE, block_of
from ggufkit.container.uses import use_of
from ggufkit.experts.shape import Experts, block_counts, experts_of
from ggufkit.experts.usage import Usage
from ggufkit.ngram.curve import ReadCurve, table_of, typical_curve
from ggufkit.ngram.format import Paging
from ggufkit.ngram.geometry import rows_per_token
from ggufkit.placement.context import checkpoint_bytes, context_bytes
from ggufkit.placement.server import SLOTS
from ggufkit.units import PAGE_SIZE

EMBEDDINGS = "token_embd.weight"


@dataclass(frozen=True)
class TableDemand:
    size: int  # with everything resident
    least: int  # a paged table's index, which has to be resident
    most: int  # equal to `least` where the cut between hot and cold cannot move
    page_size: int
    rows_per_token: int
    row_bytes: int
    paged: bool
    resident: tuple[int, ...]  # bytes, rising
    reads: tuple[float, ...]  # per token, with that many resident
    measured: bool

    def reads_at(self, resident: np.ndarray) -> np.ndarray:
        return np.asarray(np.interp(resident, self.resident, self.reads))


def stock_table(tensor: TensorShape, rows_per_token: int, curve: ReadCurve) -> TableDemand:
    size = tensor.nbytes
    row_bytes = size // max(tensor.shape[-1] if tensor.shape else 1, 1)
    points = (0, size), (curve.stock, 0.0)
    return TableDemand(size, 0, size, PAGE_SIZE, rows_per_token, row_bytes, False, *points, False)


def paged_table(
    paging: Paging, rows_per_token: int, curve: ReadCurve, fixed: bool = False
) -> TableDemand:
    """With `fixed`, the hot file stays as `paging` has it."""
    hot, cold = paging.sections
    least, size = paging.hot_size(0), paging.hot_size(paging.stored_rows)
    points = {
        paging.hot_size(min(n, paging.stored_rows)): r
        for n, r in zip(curve.rows, curve.reads, strict=True)
    }
    points[size] = 0.0
    most = size
    if fixed:
        least = most = paging.hot_size(paging.hot_rows)
        size = most + cold.pages * paging.page_size
    return TableDemand(
        size, least, most, paging.page_size, rows_per_token, paging.page_size // hot.rows_per_page,
        True, tuple(points), tuple(points.values()), curve.measured,
    )  # fmt: skip


@dataclass(frozen=True)
class Demand:
    layers: int
    dense: tuple[tuple[TensorShape, ...], ...]  # by block, and then the output's
    embeddings: TensorShape | None  # of which a token reads one row
    tied: bool  # whether they serve as the output matrix too
    idle: tuple[TensorShape, ...]  # MTP blocks, which run only for speculative decoding
    context: tuple[int, ...]  # bytes, by block
    experts: Experts | None
    usage: Usage | None
    table: TableDemand | None
    mode: tuple[str, ...] = ()  # llama-server's flags for this kind of model
    more_slots: int = 0  # bytes that llama-server's slots add to the context
    checkpoint: int = 0  # bytes of one


def demand_of(
    model: Outline,
    usage: Usage | None,
    table: TableDemand | None,
    context: int,
    sequences: int = 1,
) -> Demand:
    by_name = dict(model.tensors)
    (blocks, layers), experts = block_counts(model), experts_of(model)
    routed = {t.name for b in experts.routed for t in experts.tensors[b]} if experts else set()
    embeddings = by_name.pop(EMBEDDINGS, None)
    dense: list[list[TensorShape]] = [[] for _ in range(blocks + 1)]
    idle: list[TensorShape] = []
    for name, tensor in by_name.items():
        if name in routed or (name == TABLE and table and not table.paged):
            continue
        block = blocks if (own := block_of(name)) is None else own
        (idle if layers <= block < blocks else dense[min(block, blocks)]).append(tensor)
    cache = tuple(context_bytes(model, context, sequences))
    more_slots = max(sum(context_bytes(model, context, SLOTS)) - sum(cache), 0)
    return Demand(
        layers, tuple(map(tuple, dense)), embeddings, "output.weight" not in by_name, tuple(idle),
        cache, experts, usage, table, use_of(model).mode, more_slots, checkpoint_bytes(model),
    )  # fmt: skip


def table_demand(
    model: Outline, paging: Paging | None, curve: ReadCurve | None
) -> TableDemand | None:
    """Of a table that stays as it is."""
    if TABLE not in model.tensors or not curve:
        return None
    if paging:
        return paged_table(paging, rows_per_token(model), curve, fixed=True)
    stock = typical_curve(1, rows_per_token(model), False)
    return stock_table(model.tensors[TABLE], rows_per_token(model), stock)


def model_demand(model: Model, usage: Usage | None, context: int, sequences: int = 1) -> Demand:
    return demand_of(model, usage, table_demand(model, *table_of(model)), context, sequences)
