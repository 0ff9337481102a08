"""The planner: what goes on the GPU, in RAM and on storage, by time saved per byte.

Dense weights, the context and a paged table's index have to be in memory. Experts and table pages
share the rest. Every cut between the two is costed and the quickest is taken, so the plan is the
best that the forecast knows of, and more RAM never makes it worse.
"""

import contextlib
import json
import logging
import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

import msgspec
import numpy as np

from ggufkit.container.header import TensorShape
from ggufkit.container.metadata import Value, text
from ggufkit.container.model import Model
from ggufkit.container.tensors import PLAN_KEY, TABLE
from ggufkit.errors import InputError, UsageError
from ggufkit.experts.usage import embedded_usage
from ggufkit.llamacpp.programs import server_within
from ggufkit.plan.demand import Demand, TableDemand, model_demand, paged_table
from ggufkit.plan.expert_misses import ExpertMisses, Floats, misses_of
from ggufkit.plan.machine import Machine
from ggufkit.plan.placement import (
    TIERS,
    Forecast,
    Offload,
    Placement,
    Traffic,
    offload,
    uncertainty_of,
)
from ggufkit.store.presets import CUSTOM, Layout, layout_from
from ggufkit.table.format import Paging
from ggufkit.table.paged import ReadCurve
from ggufkit.units import GIB, KIB, PAGE_SIZE, format_size, round_up

_PREFILL = 512  # tokens in a step, whose cold table pages must all find room
_NO_TABLE = TableDemand(0, 0, 0, PAGE_SIZE, 0, 0, False, (0,), (0.0,), False)


class TooLittleRamError(UsageError):
    """What has to be in memory does not fit."""

    least = 0  # bytes of RAM that would do


def best_placement(demand: Demand, machine: Machine) -> Placement:
    """With the experts streamed, if they do not fit."""
    streamed = place(demand, machine, pinned=False, streamed=True)
    return streamed if streamed.is_cold("experts") else place(demand, machine, pinned=False)


def needs_in_ram(demand: Demand, gpu: Offload) -> dict[str, int]:
    """What has to be there before any expert."""
    dense = _on("ram", _dense_tensors(demand), gpu)
    return {
        "context": sum(demand.context) - gpu.context,
        "dense": sum(round_up(t.nbytes, PAGE_SIZE) + PAGE_SIZE for t in dense),
        "table": (demand.table or _NO_TABLE).least,
    }


def place(demand: Demand, machine: Machine, pinned: bool, streamed: bool = False) -> Placement:
    """With neither `pinned` nor `streamed`, llama.cpp finds the experts by page faults."""
    gpu = offload(demand, machine.gpus)
    if not machine.unified:
        return _place(demand, machine, gpu, pinned, streamed)
    # What a GPU holds of the RAM is never given up, so it takes experts only if they all fit.
    sparing = _place(demand, machine, offload(demand, machine.gpus, False), pinned, streamed)
    with contextlib.suppress(TooLittleRamError):
        if not sparing.is_cold("experts"):
            return _place(demand, machine, gpu, pinned, streamed)
    return sparing


def _place(
    demand: Demand, machine: Machine, gpu: Offload, pinned: bool, streamed: bool
) -> Placement:
    table = demand.table or _NO_TABLE
    misses = (
        misses_of(demand.experts, demand.usage, gpu.cpu_expert_layers) if demand.experts else None
    )
    ram = {"reserve": machine.reserved, **needs_in_ram(demand, gpu)}
    ram |= {"gpu": gpu.size} if machine.unified else {}
    if (spare := machine.ram - sum(ram.values())) < 0:
        raise _too_little(machine, ram)

    footprint = misses.footprint if misses else np.zeros(1, np.int64)
    # The bridge's cache makes its own room for reads, but a GPU takes prompts past it.
    layer = misses.largest_layer if misses and (gpu.layers or not streamed) else 0
    candidates, expert_room = _candidates(footprint, layer, spare)
    taken = footprint[candidates] + expert_room
    resident, table_room = _table_share(table, spare - taken)
    table_reads = table.reads_at(resident)
    missed = np.zeros(len(candidates))
    if misses and streamed:
        missed = misses.streamed(misses.held[candidates])
    elif misses and pinned:
        missed = misses.pinned(misses.held[candidates])
    elif misses:
        missed = misses.cached(np.interp(taken, footprint, misses.held))
    all_missed = _all_missed(misses, machine.layout, streamed)
    expert_time = missed * all_missed.seconds
    table_time = _table_seconds(table, table_reads, machine.table_layout or machine.layout)
    best = len(candidates) - 1 - int(np.argmin((expert_time + table_time)[::-1]))

    hot = int(candidates[best])
    ram |= {"table": int(resident[best]), "experts": int(footprint[hot])}
    ram["cold reads"] = int(expert_room[best] + table_room[best])
    ram["unused"] = machine.ram - sum(ram.values())
    reads = float(table_reads[best])
    traced = (streamed or pinned) and bool(demand.usage and demand.usage.hit_rates)
    forecast = Forecast(
        *_in_memory(demand, gpu, machine.layout),
        experts=Traffic(*(float(missed[best]) * each for each in vars(all_missed).values())),
        table=Traffic(reads * table.page_size, reads, float(table_time[best])),
        doubt=uncertainty_of(traced, bool(demand.usage), table.measured),
    )
    sizes = _bytes_by_tier(demand, gpu, misses, hot, ram["table"])
    hot_experts = misses.order[:hot] if misses else np.empty(0, np.int64)
    server = server_within(machine.for_server + ram["unused"], demand.more_slots, demand.checkpoint)
    return Placement(
        machine, pinned, gpu, hot_experts, sizes, ram, forecast, streamed, demand.mode, server
    )


def _dense_tensors(demand: Demand) -> list[TensorShape]:
    dense = [tensor for block in demand.dense for tensor in block]
    return dense + ([demand.embeddings] if demand.embeddings else [])


def _on(tier: str, tensors: Iterable[TensorShape], gpu: Offload) -> list[TensorShape]:
    return [tensor for tensor in tensors if (tensor.name in gpu.tensors) == (tier == "gpu")]


def _too_little(machine: Machine, ram: dict[str, int]) -> TooLittleRamError:
    least = machine.least_ram(sum(ram.values()) - ram["reserve"])
    words = {
        "dense": "dense weights",
        "gpu": "what the GPU holds",
        "context": "the context",
        "table": "the table's index or hot file",
        "reserve": "the reserve",
    }
    needs = ", ".join(f"{format_size(ram[key])} for {words[key]}" for key in words if ram.get(key))
    error = TooLittleRamError(
        f"{format_size(machine.ram)} of RAM is too little for what has to be in memory: {needs}. "
        f"The least that works is --ram-gib {math.ceil(100 * least / GIB) / 100:g}"
    )
    error.least = least
    return error


def _candidates(footprint: np.ndarray, room: int, spare: int) -> tuple[np.ndarray, np.ndarray]:
    """How many experts of the fill order could be hot, and the room that each choice leaves for
    cold reads: one layer's worth, which a prompt reads at once."""
    possible = footprint + room <= min(spare, footprint[-1] - 1)
    possible[0], possible[-1] = True, footprint[-1] <= spare
    candidates = np.flatnonzero(possible)
    return candidates, np.where(candidates < len(footprint) - 1, min(room, spare), 0)


def _table_share(table: TableDemand, left: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Of `left` more bytes: the table's resident bytes in all, and the room for its cold reads."""
    room = np.minimum(
        left,
        min(_PREFILL * table.rows_per_token * table.page_size, (table.size - table.least) // 8),
    )
    pages = (left - room) // table.page_size * table.page_size
    resident = np.where(left >= table.most - table.least, table.most, table.least + pages)
    return resident, np.minimum(
        np.minimum(room, table.size - resident), left - (resident - table.least)
    )


def _table_seconds(table: TableDemand, reads: Floats, layout: Layout) -> Floats:
    """One token's reads are in flight together, but it waits for at least one of them."""
    rounds = np.maximum(reads / layout.queue_depth, np.minimum(reads, 1))
    transfer = reads * table.page_size / (1e6 * layout.bandwidth_mb_s)
    return np.asarray(rounds * layout.latency_ms / 1e3 + transfer)


def _all_missed(misses: ExpertMisses | None, layout: Layout, streamed: bool) -> Traffic:
    """The bridge asks for exactly a layer's slabs, all at once. A page fault asks for one window of
    read-ahead at a time, and the windows reach into the neighbours."""
    if not misses:
        return Traffic()
    size, reads, at_once = misses.wanted, misses.reads, layout.queue_depth
    if not streamed:
        window = layout.readahead_kib * KIB
        size *= misses.dragged(window)
        reads, at_once = max(reads, size / max(window, PAGE_SIZE)), 1
    seconds = reads * layout.latency_ms / 1e3 / at_once + size / (1e6 * layout.bandwidth_mb_s)
    return Traffic(size, reads, seconds)


def _in_memory(demand: Demand, gpu: Offload, layout: Layout) -> tuple[Traffic, Traffic]:
    """What a token reads from the GPU's memory, and from RAM, as (bytes, reads) for each tensor."""
    reads: dict[bool, list[tuple[float, int]]] = {True: [], False: []}
    for tensor in (t for block in demand.dense for t in block if t.name != TABLE):
        reads[tensor.name in gpu.tensors].append((tensor.nbytes, 1))
    if demand.embeddings and demand.tied:
        reads[gpu.layers > 0].append((demand.embeddings.nbytes, 1))
    if experts := demand.experts:
        for block, tensor in ((b, t) for b in experts.routed for t in experts.tensors[b]):
            used = experts.used[block]
            reads[tensor.name in gpu.tensors].append((tensor.nbytes * used / experts.count, used))
    if table := demand.table:
        reads[False].append((table.rows_per_token * table.row_bytes, table.rows_per_token))

    def traffic(on_gpu: bool, gb_s: float) -> Traffic:
        size, count = (float(sum(each[i] for each in reads[on_gpu])) for i in (0, 1))
        return Traffic(size, count, size / (1e9 * gb_s))

    return traffic(True, layout.vram_gb_s), traffic(False, layout.ram_gb_s)


def _bytes_by_tier(
    demand: Demand,
    gpu: Offload,
    misses: ExpertMisses | None,
    hot_experts: int,
    hot_table: int,
) -> dict[str, dict[str, int]]:
    def total(tier: str, tensors: Iterable[TensorShape]) -> int:
        return sum(tensor.nbytes for tensor in _on(tier, tensors, gpu))

    dense = _dense_tensors(demand)
    sizes = {"dense": (total("gpu", dense), total("ram", dense), 0)}
    if experts := demand.experts:
        routed = [tensor for block in experts.routed for tensor in experts.tensors[block]]
        cold = int(misses.held[-1] - misses.held[hot_experts]) if misses else 0
        sizes["experts"] = total("gpu", routed), total("ram", routed) - cold, cold
    if demand.table:
        sizes["table"] = 0, hot_table, demand.table.size - hot_table
    if demand.idle:
        sizes["idle"] = 0, 0, sum(tensor.nbytes for tensor in demand.idle)
    return {group: dict(zip(TIERS, each, strict=True)) for group, each in sizes.items()}


# The RAM that a paged table's hot file may have.


@dataclass(frozen=True)
class SharedRam:
    """A machine's RAM, for which the table competes with the experts."""

    machine: Machine
    others: Demand  # of all but the table
    rows_per_token: int


Budget = int | SharedRam


def hot_bytes(budget: Budget, paging: Paging, curve: ReadCurve) -> int:
    if isinstance(budget, int):
        return budget
    demand = replace(budget.others, table=paged_table(paging, budget.rows_per_token, curve))
    return best_placement(demand, budget.machine).ram["table"]


# The plan that `split --ram-gib` keeps in a model's keys.


VERSION = 1
_Size = Annotated[int, msgspec.Meta(ge=0, lt=1 << 52)]
log = logging.getLogger(__name__)


class _Machine(msgspec.Struct):
    ram: _Size
    vram: _Size
    reserve: _Size | None
    context: _Size
    layout: dict[str, Any]
    cards: tuple[_Size, ...] = ()
    unified: bool = False
    stated: tuple[Literal["ram_gb_s", "vram_gb_s"], ...] = ()


def plan_keys(placement: Placement) -> dict[str, Value]:
    """The model may be published, so the description of a user's own layout stays out."""
    plan: dict[str, Any] = {"version": VERSION, **placement.to_json()}
    if placement.machine.layout.name == CUSTOM:
        plan["machine"]["layout"]["description"] = ""
    return {PLAN_KEY: text(json.dumps(plan))}


def embedded_machine(model: Model) -> Machine | None:
    """The machine that the model was split for."""
    if PLAN_KEY not in model.metadata:
        return None
    origin = f"the plan embedded in {model.path}"
    try:
        plan = json.loads(model.keys.text(PLAN_KEY))
        if plan["version"] != VERSION:
            raise InputError(f"{origin} is in version {plan['version']}", "Upgrade ggufkit")
        m = msgspec.convert(plan["machine"], _Machine)
        return Machine(
            m.ram, layout_from(origin, m.layout), m.vram, m.reserve, m.context,
            cards=m.cards, unified=m.unified, stated=m.stated,
        )  # fmt: skip
    except (ValueError, TypeError, KeyError, RecursionError, msgspec.ValidationError):
        raise InputError(f"{origin} is damaged", "Run `ggufkit split --ram-gib` again") from None


def embedded_placement(model: Model) -> Placement | None:
    """Planned afresh for the embedded machine, so that no stored figure has to be trusted."""
    if not (machine := embedded_machine(model)):
        return None
    demand = model_demand(model, embedded_usage(model), machine.context)
    try:
        return best_placement(demand, machine)
    except TooLittleRamError as error:
        origin = f"the plan embedded in {model.path}"
        # One with no server's budget has a smaller reserve on the GPU, and a rougher context.
        if "server" in json.loads(model.keys.text(PLAN_KEY)):
            raise InputError(f"{origin} does not fit it: {error}") from None
        sizes = format_size(machine.ram), format_size(error.least)
        log.warning("%s is for %s of RAM, and the model now seems to need %s", origin, *sizes)
        return best_placement(demand, replace(machine, ram=error.least))
