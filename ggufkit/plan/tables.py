"""What a model would ask of memory with its n-gram table in another form, and what that gains.

One such form is a trellis table that stays whole in RAM. It needs no reads on any storage, but
where the experts do not fit, each byte of it is a byte less of them. So it is compared with the
model as it is, with the experts streamed on both sides.
"""

from dataclasses import dataclass, replace

from ggufkit.container.header import TensorSpec
from ggufkit.container.model import PlannedModel, Structure
from ggufkit.container.tensors import TABLE
from ggufkit.container.types import F32, TensorType
from ggufkit.experts.usage import Usage
from ggufkit.plan.machine import Machine
from ggufkit.plan.memory import (
    Demand,
    TooLittleRamError,
    demand_of,
    paged_table_demand,
    stock_table_demand,
)
from ggufkit.plan.placement import WORTHWHILE, Placement, best_placement
from ggufkit.quant.formats import TYPICAL_ERRORS, trellis_type
from ggufkit.table.format import MIN_HEADS, Paging, lay_out, rows_per_page, stub_for
from ggufkit.table.geometry import Geometry, has_table, read_geometry, rows_per_token
from ggufkit.table.model import ReadCurve, typical_curve
from ggufkit.units import format_size

LEAST_SAVING = 0.5  # bits for each value. Less is not worth rounding the rows again.
_STARTER_ROWS = 22_000_000  # about what the starter profile places in a full-size table


def hot_file_size(
    trunk: Structure, usage: Usage | None, machine: Machine, paging: Paging, curve: ReadCurve
) -> int:
    """Return the RAM that the planner gives a paged table, in competition with the experts."""
    table = paged_table_demand(paging, rows_per_token(trunk), curve)
    return best_placement(demand_of(trunk, usage, table, machine.context), machine).ram["table"]


@dataclass(frozen=True)
class HashedTable:
    """A model's n-gram table. Each method turns the model's demand into that for another form."""

    geometry: Geometry
    rows: int
    type: TensorType  # of the cold rows, if there are two types
    paging: Paging | None
    curve: ReadCurve

    def as_type(self, demand: Demand, machine: Machine, kind: TensorType) -> Demand | None:
        """Return the demand with a table of another type, which is paged only if it has to be."""
        if self.paging or not kind.fits(self.geometry.width):
            return self.as_paged(demand, machine, kind)
        tensor = TensorSpec(TABLE, (self.geometry.width, self.rows), kind)
        return replace(demand, table=stock_table_demand(tensor, self.geometry.rows_per_token))

    def with_any_hot_size(self, demand: Demand) -> Demand | None:
        """Return the demand if the hot file could be resized, or None if that would be lossy."""
        if not self.paging or self.paging.hot_type != self.paging.cold_type:
            return None
        table = paged_table_demand(self.paging, self.geometry.rows_per_token, self.curve)
        return replace(demand, table=table)

    def as_paged(
        self, demand: Demand, machine: Machine, kind: TensorType, cluster: bool = False
    ) -> Demand | None:
        """Return the demand after `split` has paged the table in `kind`, or None if it cannot."""
        old, geometry, model = self.paging, self.geometry, demand.model
        page_size = old.page_size if old and not cluster else machine.layout.page_size
        if not self._can_be_paged() or not rows_per_page(kind, geometry.width, page_size):
            return None
        profiled, curve = old.profiled_rows if old else 0, self.curve
        if cluster:
            profiled = min(_STARTER_ROWS, self.rows)
            curve = typical_curve(self.rows, geometry.rows_per_token, clustered=True)
        paging = lay_out(
            width=geometry.width,
            page_size=page_size,
            hot_type=kind,
            cold_type=kind,
            rows=self.rows,
            profiled_rows=profiled,
            hot_budget=0,
            drop=bool(old and old.dropped),
        )
        stub = TensorSpec(TABLE, stub_for(geometry).shape, F32)
        trunk = PlannedModel(model.path, model.metadata, {**model.tensors, TABLE: stub})
        table = paged_table_demand(paging, geometry.rows_per_token, curve)
        return replace(demand, model=trunk, table=table)

    def _can_be_paged(self) -> bool:
        # The bridge must be able to recover a hash, and the stub must be smaller than the table.
        if self.geometry.heads < MIN_HEADS:
            return False
        stub, size = stub_for(self.geometry), self.rows * self.geometry.width * self.type.bits / 8
        return stub.shape[1] < self.geometry.rows_in_use and stub.nbytes < size


def hashed_table(
    model: Structure, paging: Paging | None, curve: ReadCurve | None
) -> HashedTable | None:
    """Return the model's n-gram table, if it has one that ggufkit can read."""
    if not curve or TABLE not in model.tensors or not has_table(model):
        return None
    tensor, geometry = model.tensors[TABLE], read_geometry(model)
    if paging:
        return HashedTable(geometry, paging.rows, paging.cold_type, paging, curve)
    rows, kind = tensor.shape[-1], tensor.type
    curve = typical_curve(rows, geometry.rows_per_token, clustered=False)
    return HashedTable(geometry, rows, kind, None, curve) if kind.known else None


@dataclass(frozen=True)
class ResidentTable:
    """How a table of one type that is held whole in RAM compares with the model as it is."""

    type: TensorType
    size: int  # with its index
    placement: Placement | None = None  # None if it does not fit, even with no expert beside it
    displaced: int = 0  # bytes of experts
    gain: float = 0.0  # the estimated ratio of tokens per second
    chosen: bool = False  # whether the planner, left to itself, holds all of such a table
    needless: bool = False  # whether the present rows do as well, with their hot file resized

    @property
    def error(self) -> float:
        """The relative RMS error of this type, on Gaussian rows."""
        return round(float(TYPICAL_ERRORS[self.type.name] ** 0.5), 2)

    @property
    def option(self) -> tuple[str, str]:
        return "--table-type", self.type.name.lower()

    @property
    def description(self) -> str:
        experts = f"{format_size(self.displaced)} of" if self.displaced else "no"
        return (
            f"{format_size(self.size)} as {self.type.name}, with a relative error of about "
            f"{self.error}. It displaces {experts} experts"
        )


def compare_resident(table: HashedTable, demand: Demand, now: Placement) -> list[ResidentTable]:
    """Compare each trellis type that shrinks the table, the finer first, with the best placement
    of the model as it is."""
    if table.paging and table.paging.dropped:  # It is small already, and has lost enough.
        return []
    resized = table.with_any_hot_size(demand)
    exact = best_placement(resized, now.machine) if resized else now
    kinds = (trellis_type(name, table.geometry.width) for name in ("TRELLIS3", "TRELLIS2"))
    return [
        _compare(kind, then, now, exact)
        for kind in kinds
        if kind.bits <= table.type.bits - LEAST_SAVING
        and (then := table.as_paged(demand, now.machine, kind))
    ]


def best_resident(tables: list[ResidentTable]) -> ResidentTable | None:
    """Choose the finest type that is worthwhile, unless a coarser one is worthwhile over it."""
    good = [
        each for each in tables if each.chosen and each.gain >= WORTHWHILE and not each.needless
    ]
    most = max((each.gain for each in good), default=0.0)
    return next((each for each in good if each.gain * WORTHWHILE > most), None)


def recommend_resident(table: HashedTable, demand: Demand, now: Placement) -> ResidentTable | None:
    """Return the best resident table, if storage takes enough of a token's time for a gain."""
    forecast = now.forecast
    waiting = (forecast.table.seconds + forecast.experts.seconds) * forecast.tokens_per_second
    could_gain = (1 - waiting) * WORTHWHILE <= 1
    return best_resident(compare_resident(table, demand, now)) if could_gain else None


def compare_present_type(
    table: HashedTable, demand: Demand, now: Placement
) -> ResidentTable | None:
    """Compare holding all of a paged table in the type that it has. With two types, give None."""
    resized = table.with_any_hot_size(demand)
    return _compare(table.type, resized, now, now) if resized else None


def _compare(kind: TensorType, demand: Demand, now: Placement, exact: Placement) -> ResidentTable:
    """Plan with all of `demand`'s table in RAM. `exact` is the best that loses no quality."""
    assert demand.table
    size, machine = demand.table.size, now.machine
    try:
        held = best_placement(replace(demand, table=replace(demand.table, least=size)), machine)
    except TooLittleRamError:
        return ResidentTable(kind, size)
    before, after = (each.bytes.get("experts", {}).get("ram", 0) for each in (now, held))
    chosen = not best_placement(demand, machine).is_cold("table")
    needless = held.gain_over(exact) < WORTHWHILE
    displaced = max(before - after, 0)
    return ResidentTable(kind, size, held, displaced, held.gain_over(now), chosen, needless)
