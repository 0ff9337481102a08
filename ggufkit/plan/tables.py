"""What-if planning for a model's n-gram table: another type, paging, or another hot file size.

One option is a trellis-quantized table that is small enough to stay entirely in RAM. It needs no
reads from storage, but if the experts do not fit, every byte of it displaces a byte of them. So it
is compared with the unchanged model, with the experts streamed in both cases.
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
    unpaged_table_demand,
)
from ggufkit.plan.placement import WORTHWHILE, Placement, best_placement
from ggufkit.quant.formats import TYPICAL_ERRORS, trellis_type
from ggufkit.table.format import MIN_HEADS, Paging, lay_out, rows_per_page, stub_for
from ggufkit.table.geometry import Geometry, has_table, read_geometry, rows_per_token
from ggufkit.table.model import ReadCurve, typical_curve
from ggufkit.units import format_size

LEAST_SAVING = 0.5  # bits per value. A smaller saving is not worth requantizing the table.
_STARTER_ROWS = 22_000_000  # roughly the rows that the built-in profile covers in a full-size table


def hot_file_size(
    trunk: Structure, usage: Usage | None, machine: Machine, paging: Paging, curve: ReadCurve
) -> int:
    """Return the bytes of RAM that the planner gives a paged table, which competes with experts."""
    table = paged_table_demand(paging, rows_per_token(trunk), curve)
    return best_placement(demand_of(trunk, usage, table, machine.context), machine).ram["table"]


@dataclass(frozen=True)
class HashedTable:
    """A model's n-gram table, with methods that predict the model's `Demand` after changing it."""

    geometry: Geometry
    rows: int
    type: TensorType  # of the cold rows, if there are two types
    paging: Paging | None
    curve: ReadCurve

    def as_type(self, demand: Demand, machine: Machine, kind: TensorType) -> Demand | None:
        """Return the demand with the table in type `kind`.

        An unpaged table stays unpaged, unless its rows are not whole blocks of that type.
        """
        if self.paging or not kind.fits(self.geometry.width):
            return self.as_paged(demand, machine, kind)
        tensor = TensorSpec(TABLE, (self.geometry.width, self.rows), kind)
        return replace(demand, table=unpaged_table_demand(tensor, self.geometry.rows_per_token))

    def with_any_hot_size(self, demand: Demand) -> Demand | None:
        """Return the demand if the planner may resize the hot file.

        Return None if the table is unpaged, or has two types, which makes resizing lossy.
        """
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
        # The bridge needs enough heads to recover a hash from their row ids, and the stub must be
        # smaller than the table that it replaces.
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
    """How keeping the whole table in RAM, in one type, compares with the unchanged model."""

    type: TensorType
    size: int  # bytes, including the index
    placement: Placement | None = None  # None if it does not fit, even with no experts in RAM
    displaced: int = 0  # bytes of experts that it pushes out of RAM
    gain: float = 0.0  # the estimated ratio of tokens per second
    chosen: bool = False  # whether the planner would keep it all in RAM without being forced to
    needless: bool = False  # whether resizing the present hot file, which is lossless, does as well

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
    """Evaluate keeping the table in RAM in each trellis type that shrinks it, most bits first.

    `now` is the best placement of the unchanged model.
    """
    if table.paging and table.paging.dropped:  # Dropping rows already made it small and lossy.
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
    """Pick the worthwhile type with the most bits, unless a smaller one is 5% faster still."""
    good = [
        each for each in tables if each.chosen and each.gain >= WORTHWHILE and not each.needless
    ]
    most = max((each.gain for each in good), default=0.0)
    return next((each for each in good if each.gain * WORTHWHILE > most), None)


def recommend_resident(table: HashedTable, demand: Demand, now: Placement) -> ResidentTable | None:
    """Return the best way to keep the table in RAM, or None if none gives a worthwhile speedup."""
    forecast = now.forecast
    waiting = (forecast.table.seconds + forecast.experts.seconds) * forecast.tokens_per_second
    # Skip the comparison if even removing all waiting for storage would not be worthwhile.
    could_gain = (1 - waiting) * WORTHWHILE <= 1
    return best_resident(compare_resident(table, demand, now)) if could_gain else None


def compare_present_type(
    table: HashedTable, demand: Demand, now: Placement
) -> ResidentTable | None:
    """Evaluate keeping all of a paged table in RAM in its present type; None if it has two."""
    resized = table.with_any_hot_size(demand)
    return _compare(table.type, resized, now, now) if resized else None


def _compare(kind: TensorType, demand: Demand, now: Placement, exact: Placement) -> ResidentTable:
    """Plan with all of `demand`'s table in RAM, and compare that with the placement `now`.

    `exact` is the best placement that can be had without requantizing the table.
    """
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
