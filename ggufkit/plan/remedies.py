"""What would make a model faster on a machine. Each remedy is costed by planning again with it."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace

from ggufkit.container.model import stem_of
from ggufkit.container.types import TYPES
from ggufkit.plan import resident
from ggufkit.plan.case import Case, Option
from ggufkit.plan.placement import WORTHWHILE, Placement
from ggufkit.plan.planner import TooLittleRamError, place
from ggufkit.plan.smaller import FOR_SPEED, smaller_quants
from ggufkit.quant import prior
from ggufkit.quant.formats import encodable
from ggufkit.store.presets import Layout
from ggufkit.units import format_size

# The remedies that change a hashed table, or where it lies.


def _recut(case: Case, now: Placement, local: Layout) -> Iterator[Option]:
    if case.table and (demand := case.table.recut(case.demand)):
        then = place(demand, case.machine, pinned=False)
        summary = f"Cut the table's hot file at {format_size(then.ram['table'])}"
        yield Option("split", summary, False, then, [case.split()])


def _clustering(case: Case, now: Placement, local: Layout) -> Iterator[Option]:
    table, paging = case.table, case.paging
    if not table or (paging and paging.profiled_rows):
        return
    if demand := table.in_pages(case.demand, case.machine, table.type, cluster=True):
        then = place(demand, case.machine, pinned=False)
        lossy = bool(paging and not table.type.fits(paging.width))  # rows that share blocks
        summary = "Cluster the table. A --corpus of text like your own gains more"
        yield Option("cluster", summary, lossy, then, [case.split("--cluster-ngrams")])


def _smaller_table(case: Case, now: Placement, local: Layout) -> Iterator[Option]:
    if not (table := case.table) or not now.is_cold("table"):
        return
    name = "int4" if table.type.bits > 6 else "iq3"
    if (smaller := encodable(name, table.geometry.width)).bits >= table.type.bits:
        return
    if table.paging or not smaller.fits(table.geometry.width):
        demand = table.in_pages(case.demand, case.machine, smaller)
    else:
        demand = table.as_stock(case.demand, smaller)
    if demand:
        then = place(demand, case.machine, pinned=False)
        summary = f"A smaller table: {_table_size(then)} as {smaller.name}"
        yield Option("table-type", summary, True, then, [case.split("--table-type", name)])


def _standard_table(case: Case, now: Placement, local: Layout) -> Iterator[Option]:
    table, kind = case.table, TYPES["Q2_0"]
    if not table or table.paging or not kind.fits(table.geometry.width):
        return
    if table.type.bits >= kind.bits + resident.LEAST_SAVING and now.is_cold("table"):
        then = place(table.as_stock(case.demand, kind), case.machine, pinned=False)
        summary = (
            f"A small table that needs no bridge: {_table_size(then)} as {kind.name}, with a "
            f"relative error of about {prior.TYPICAL_ERRORS[kind.name] ** 0.5:.2f}"
        )
        yield Option("standard-table", summary, True, then, [case.split("--table-type", kind.name)])


def _resident_table(case: Case, now: Placement, local: Layout) -> Iterator[Option]:
    if not case.table or not case.bridge_runs:
        return
    before = case.streamed or now
    if (best := resident.recommended(case.table, case.demand, before)) and best.held:
        summary = f"Keep the whole table in RAM: {best.in_words}"
        summary += ". The gain is on top of streaming's" * before.streamed
        yield Option("resident-table", summary, True, best.held, [case.split(*best.option)], before)


def _table_size(placement: Placement) -> str:
    return format_size(sum(placement.bytes["table"].values()))


def _local_table(case: Case, now: Placement, local: Layout) -> Iterator[Option]:
    if not case.table or not (case.paging or case.engine.takes("--ple")):
        return
    then = place(case.demand, replace(case.machine, table_layout=local), pinned=False)
    output = f"{case.home}/{stem_of(case.model.path)}"
    if case.paging:
        summary = "Keep the table's cold file on a local NVMe drive, behind a symlink"
        commands = [replace(case, layout_flag=local.name).split("--cold-dir", case.home)]
    else:
        summary = "Keep a copy of the table on a local NVMe drive"
        commands = [
            ["ggufkit", "repack", case.path, "--table-only", "-o", f"{output}-table.gguf"],
            [*case.launch(then), "--ple", f"{output}-table.gguf"],
        ]
    yield Option(
        "local-table",
        f"{summary}. If your home is on none, change the folder",
        False,
        then,
        commands,
    )


# Of those that gain alike, the one that loses less comes first.
TABLE_REMEDIES = (
    _recut, _clustering, _local_table, _smaller_table, _resident_table, _standard_table,
)  # fmt: skip


@dataclass(frozen=True)
class Remedy:
    id: str
    summary: str
    gain: float  # an estimate: the ratio of tokens per second
    lossy: bool
    commands: list[list[str]]


def remedies(case: Case, now: Placement, local: Layout) -> list[Remedy]:
    """The worthwhile ones, by their gain. But streaming comes first, since it is exact and writes
    nothing, and so does leaving alone a model that waits for nothing. What only trades quality for
    speed comes last."""
    found = []
    holding = _streaming if case.bridge_runs else _pinning
    for options in (holding, smaller_quants, *TABLE_REMEDIES):
        with contextlib.suppress(TooLittleRamError):
            for name, summary, lossy, then, commands, before in options(case, now, local):
                gain = then.gain_over(before or now)
                if gain >= WORTHWHILE:
                    found.append(Remedy(name, summary, gain, lossy, commands))
    if not found:
        return [Remedy("nothing", "Nothing: no change would gain as much as 5%", 1.0, False, [])]
    if all(each.id == FOR_SPEED for each in found):
        summary = "Nothing: it fits, and only a loss of quality would gain as much as 5%"
        found.append(Remedy("nothing", summary, 1.0, False, []))
    return sorted(found, key=lambda r: (r.id != "stream", r.id == FOR_SPEED, -round(r.gain, 2)))


def _streaming(case: Case, now: Placement, local: Layout) -> Iterator[Option]:
    if then := case.streamed:
        summary = "Stream the experts. It is exact, and writes nothing"
        yield Option("stream", summary, False, then, [case.launch(then)])


def _pinning(case: Case, now: Placement, local: Layout) -> Iterator[Option]:
    then = place(case.demand, case.machine, pinned=True)
    pin = ["ggufkit", "pin", case.path, *case.machine.flags, "--layout", case.layout_flag]
    run = case.launch(then)
    yield Option("pin", "Pin the hottest experts", False, then, [[*pin, *case.usage_flags], run])
