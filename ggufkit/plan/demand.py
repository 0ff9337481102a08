"""What a model asks of memory, as sizes and rates of use."""

import logging
import shlex
from dataclasses import dataclass, replace

import numpy as np

from ggufkit.container.header import TensorShape
from ggufkit.container.model import Model, PlannedModel, Structure, block_counts
from ggufkit.container.tensors import TABLE, block_of
from ggufkit.container.types import F32, TensorType
from ggufkit.errors import UsageError
from ggufkit.experts.shape import Experts, experts_of
from ggufkit.experts.usage import Usage
from ggufkit.llamacpp.context import checkpoint_bytes, context_bytes
from ggufkit.llamacpp.programs import SLOTS
from ggufkit.llamacpp.targets import use_of
from ggufkit.plan.machine import Machine
from ggufkit.table.format import MIN_HEADS, Paging, Slab, lay_out, rows_per_page, stub_for
from ggufkit.table.geometry import Geometry, has_table, read_geometry, rows_per_token
from ggufkit.table.paged import ReadCurve, table_of, typical_curve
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
    model: Structure,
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
    model: Structure, paging: Paging | None, curve: ReadCurve | None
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


# Which files a plan can be made for: those that llama-server runs as its model.


log = logging.getLogger(__name__)


def obstacle_to_planning(model: Structure) -> str | None:
    if (use := use_of(model)).served:
        return None
    return f"{model.path} is {use.noun}, and plans are only for a model that llama-server runs"


def require_plannable(model: Structure, way_out: str = "") -> None:
    """Refuse what has no plan, and say where a plan must be read with care."""
    use = use_of(model)
    if cause := obstacle_to_planning(model):
        line = f". It is used so: {shlex.join(use.command(model.path))}" * bool(use.template)
        raise UsageError(f"{cause}. {way_out or 'Name such a model'}{line}")
    if use.mode:
        log.info(
            "%s is %s, which takes whole texts at once. The forecast is for a single token",
            *(model.path, use.noun),
        )
    if use.fork_types:
        log.warning(
            "%s holds %s, which stock llama.cpp does not know. Its launch lines need the fork "
            "that wrote it",
            *(model.path, " and ".join(use.fork_types)),
        )


# A model's hashed table, and what the model would ask of memory with that table in other forms.


_STARTER_ROWS = 22_000_000  # about what the starter profile places in a full-size table


@dataclass(frozen=True)
class HashedTable:
    """Each method that gives a demand takes the model's present one."""

    model: Structure
    geometry: Geometry
    rows: int
    type: TensorType  # of the cold rows, if there are two
    paging: Paging | None
    curve: ReadCurve

    def as_stock(self, demand: Demand, kind: TensorType) -> Demand:
        """For a table that is not paged."""
        tensor = Slab(TABLE, (self.geometry.width, self.rows), kind)
        return replace(demand, table=stock_table(tensor, self.geometry.rows_per_token, self.curve))

    def recut(self, demand: Demand) -> Demand | None:
        """With a hot file of any size. None where moving the cut would not be exact."""
        if not self.paging or self.paging.hot_type != self.paging.cold_type:
            return None
        table = paged_table(self.paging, self.geometry.rows_per_token, self.curve)
        return replace(demand, table=table)

    def in_pages(
        self, demand: Demand, machine: Machine, kind: TensorType, cluster: bool = False
    ) -> Demand | None:
        """As `split` would page it. None if it cannot be paged."""
        old, geometry = self.paging, self.geometry
        page_size = old.page_size if old and not cluster else machine.layout.page_size
        if not self._can_be_paged() or not rows_per_page(kind, geometry.width, page_size):
            return None
        profiled, curve = old.profiled_rows if old else 0, self.curve
        if cluster:
            profiled = min(_STARTER_ROWS, self.rows)
            curve = typical_curve(self.rows, geometry.rows_per_token, clustered=True)
        paging = lay_out(
            width=geometry.width, page_size=page_size, hot_type=kind, cold_type=kind,
            rows=self.rows, profiled_rows=profiled, hot_budget=0, drop=bool(old and old.dropped),
        )  # fmt: skip
        model, stub = self.model, Slab(TABLE, stub_for(geometry).shape, F32)
        trunk = PlannedModel(model.path, model.metadata, {**model.tensors, TABLE: stub})
        table = paged_table(paging, geometry.rows_per_token, curve)
        return demand_of(trunk, demand.usage, table, machine.context)

    def _can_be_paged(self) -> bool:
        """The bridge must be able to recover a hash, and the stub be smaller than the table."""
        if self.geometry.heads < MIN_HEADS:
            return False
        stub, size = stub_for(self.geometry), self.rows * self.geometry.width * self.type.bits / 8
        return stub.shape[1] < self.geometry.rows_in_use and stub.nbytes < size


def hashed_table(
    model: Structure, paging: Paging | None, curve: ReadCurve | None
) -> HashedTable | None:
    """None unless there is one that ggufkit can read."""
    if not curve or TABLE not in model.tensors or not has_table(model):
        return None
    tensor, geometry = model.tensors[TABLE], read_geometry(model)
    if paging:
        return HashedTable(model, geometry, paging.rows, paging.cold_type, paging, curve)
    rows = tensor.shape[-1]
    stock = typical_curve(rows, geometry.rows_per_token, clustered=False)
    return (
        HashedTable(model, geometry, rows, tensor.type, None, stock) if tensor.type.known else None
    )
