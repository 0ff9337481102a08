"""The planner: what goes on the GPUs, in RAM and on storage, and the command that runs it so.

Experts and table pages share the RAM that the memory budget leaves. Every division between the two
is timed and the quickest is taken, so more RAM never makes the forecast worse. Experts are
never reordered in a file: that gains nothing, and would break LoRAs and importance matrices.
"""

import contextlib
import json
import logging
import shlex
from dataclasses import asdict, astuple, dataclass, replace
from typing import Any

import numpy as np

from ggufkit.container.header import TensorShape
from ggufkit.container.metadata import Value, text
from ggufkit.container.model import Model, Structure
from ggufkit.container.tensors import PLAN_KEY
from ggufkit.errors import InputError, UsageError
from ggufkit.experts.usage import Pairs, embedded_usage
from ggufkit.llamacpp import flags, server
from ggufkit.llamacpp.kinds import use_of
from ggufkit.llamacpp.programs import Installation
from ggufkit.plan.forecast import Floats, Forecast, Traffic, read_uncertainty
from ggufkit.plan.machine import PLAN_VERSION, SERVER_SHARE, Machine, embedded_machine
from ggufkit.plan.memory import (
    ROW_LOOKUPS,
    Demand,
    Offload,
    TableDemand,
    TooLittleRamError,
    memory_budget,
    model_demand,
    offload,
)
from ggufkit.presets import CUSTOM, Layout
from ggufkit.units import GIB, as_argument, format_size

TIERS = ("gpu", "ram", "storage")
WORTHWHILE = 1.05  # the least gain in speed that is recommended
_PREFILL = 512  # tokens in a step, whose cold table pages must all find room
log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Placement:
    """Where each byte of a model lies on a machine, and the speed that is forecast for that."""

    machine: Machine
    pinned: bool  # `ggufkit pin` holds the hot experts.
    streamed: bool  # The bridge's cache holds them, in ram["experts"] bytes.
    offload: Offload
    hot_experts: Pairs  # those in RAM
    bytes: dict[str, dict[str, int]]  # by group and tier; each byte of the model counts once
    ram: dict[str, int]  # what the installed RAM is spent on, in whole pages
    server: server.ServerLimits
    forecast: Forecast
    mode: tuple[str, ...]  # llama-server's flags for this kind of model

    def is_cold(self, group: str) -> bool:
        """Tell whether any of the "experts" or the "table" is left on storage."""
        return bool(self.bytes.get(group, {}).get("storage"))

    def gain_over(self, other: "Placement") -> float:
        return self.forecast.tokens_per_second / other.forecast.tokens_per_second

    def to_json(self) -> dict[str, Any]:
        return {
            "machine": self.machine.to_json(),
            "pinned": self.pinned,
            "streamed": self.streamed,
            "gpu_layers": self.offload.layers,
            "cpu_expert_layers": self.offload.cpu_expert_layers,
            "hot_experts": len(self.hot_experts),
            "bytes": self.bytes,
            "ram": self.ram,
            "server": asdict(self.server),
            "forecast": self.forecast.to_json(),
        }


def best_placement(demand: Demand, machine: Machine) -> Placement:
    """Place a model with its experts streamed if they do not fit, and else as stock llama.cpp."""
    streamed = place(demand, machine, streamed=True)
    return streamed if streamed.is_cold("experts") else place(demand, machine)


def place(
    demand: Demand, machine: Machine, *, pinned: bool = False, streamed: bool = False
) -> Placement:
    """Place a model on a machine. By default, llama.cpp finds cold experts by page faults."""
    gpu = offload(demand, machine.gpus)
    if not machine.unified:
        return _divide_ram(demand, machine, gpu, pinned, streamed)
    # What a GPU holds of the RAM is never given up, so it takes experts only if they all fit.
    dense_only = offload(demand, machine.gpus, with_experts=False)
    placement = _divide_ram(demand, machine, dense_only, pinned, streamed)
    with contextlib.suppress(TooLittleRamError):
        if not placement.is_cold("experts"):
            return _divide_ram(demand, machine, gpu, pinned, streamed)
    return placement


def try_to_place(demand: Demand, machine: Machine) -> Placement | None:
    """Place a model for stock llama.cpp, or return None if the machine has too little RAM."""
    with contextlib.suppress(TooLittleRamError):
        return place(demand, machine)
    return None


def _divide_ram(
    demand: Demand, machine: Machine, gpu: Offload, pinned: bool, streamed: bool
) -> Placement:
    """Time each possible number of hot experts, with the rest of the RAM given to the table."""
    budget = memory_budget(demand, machine, gpu)
    budget.require_fit()
    table, misses = demand.table or TableDemand(), budget.experts
    footprint = misses.footprint if misses else np.zeros(1, np.int64)

    # These arrays have an entry for each of the counts.
    counts, expert_room = _hot_counts(footprint, budget.cold_read_room(streamed), budget.spare)
    taken = footprint[counts] + expert_room
    table_ram, table_room = _table_share(table, budget.spare - taken)
    table_reads = np.interp(table_ram, table.resident, table.reads)
    table_time = _table_seconds(table, table_reads, machine.table_layout or machine.layout)
    if not misses:
        missed = np.zeros(1)
    elif streamed:
        missed = misses.streamed(misses.held[counts])
    elif pinned:
        missed = misses.pinned(misses.held[counts])
    else:
        missed = misses.cached(np.interp(taken, footprint, misses.held))
    all_missed = misses.traffic_if_all_miss(machine.layout, streamed) if misses else Traffic()
    seconds = missed * all_missed.seconds + table_time
    best = len(counts) - 1 - int(np.argmin(seconds[::-1]))  # In a tie, more experts win.

    hot, reads = int(counts[best]), float(table_reads[best])
    ram = budget.needs | {"table": int(table_ram[best]), "experts": int(footprint[hot])}
    ram["cold reads"] = int(expert_room[best] + table_room[best])
    ram["unused"] = machine.ram - sum(ram.values())
    # The server may have its share of the RAM, within half the reserve, and all that is unused.
    for_server = min(machine.ram // SERVER_SHARE, machine.reserved // 2) + ram["unused"]
    cold = int(misses.held[-1] - misses.held[hot]) if misses else 0
    traced = (streamed or pinned) and bool(demand.usage and demand.usage.hit_rates)
    return Placement(
        machine=machine,
        pinned=pinned,
        streamed=streamed,
        offload=gpu,
        hot_experts=misses.order[:hot] if misses else np.empty(0, np.int64),
        bytes=_bytes_by_tier(demand, gpu, cold, ram["table"]),
        ram=ram,
        server=server.server_limits(for_server, demand.extra_slots, demand.checkpoint),
        forecast=Forecast(
            gpu=_memory_traffic(demand, gpu, True, machine.layout.vram_gb_s),
            ram=_memory_traffic(demand, gpu, False, machine.layout.ram_gb_s),
            experts=Traffic(*(float(missed[best]) * each for each in astuple(all_missed))),
            table=Traffic(reads * table.page_size, reads, float(table_time[best])),
            uncertainty=read_uncertainty(traced, bool(demand.usage), table.measured),
        ),
        mode=use_of(demand.model).mode,
    )


def _hot_counts(footprint: np.ndarray, room: int, spare: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the numbers of experts that fit in `spare`, and the room each keeps for cold reads."""
    possible = footprint + room <= min(spare, footprint[-1] - 1)
    possible[0], possible[-1] = True, footprint[-1] <= spare
    counts = np.flatnonzero(possible)
    return counts, np.where(counts < len(footprint) - 1, min(room, spare), 0)


def _table_share(table: TableDemand, left: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Give the table `left` more bytes. Return its resident bytes, and its room for cold reads."""
    step = _PREFILL * table.rows_per_token * table.page_size
    room = np.minimum(left, min(step, (table.size - table.least) // 8))
    pages = (left - room) // table.page_size * table.page_size
    resident = np.where(left >= table.most - table.least, table.most, table.least + pages)
    still_left = left - (resident - table.least)
    return resident, np.minimum(np.minimum(room, table.size - resident), still_left)


def _table_seconds(table: TableDemand, reads: Floats, layout: Layout) -> Floats:
    """Time a token's reads. They are in flight together, but it waits for at least one."""
    rounds = np.maximum(reads / layout.queue_depth, np.minimum(reads, 1))
    transfer = reads * table.page_size / (1e6 * layout.bandwidth_mb_s)
    return np.asarray(rounds * layout.latency_ms / 1e3 + transfer)


def _memory_traffic(demand: Demand, gpu: Offload, on_gpu: bool, gb_s: float) -> Traffic:
    """Return what a token reads from the GPUs' memory, or else from RAM."""
    here = (t for t in demand.dense if (t.name in gpu.tensors) == on_gpu)
    whole = [tensor for tensor in here if tensor.name not in ROW_LOOKUPS]
    if demand.tied_output and (gpu.layers > 0) == on_gpu:
        whole.append(demand.tied_output)
    size, reads = float(sum(tensor.nbytes for tensor in whole)), len(whole)
    if experts := demand.experts:
        for block in experts.routed:
            if (block >= gpu.cpu_expert_layers) == on_gpu:
                for tensor in experts.tensors[block]:
                    size += tensor.nbytes * experts.used[block] / experts.count
                    reads += experts.used[block]
    if demand.table and not on_gpu:
        size += demand.table.rows_per_token * demand.table.row_bytes
        reads += demand.table.rows_per_token
    return Traffic(size, float(reads), size / (1e9 * gb_s))


def _bytes_by_tier(
    demand: Demand, gpu: Offload, cold_experts: int, hot_table: int
) -> dict[str, dict[str, int]]:
    def by_tier(tensors: list[TensorShape], cold: int = 0) -> tuple[int, int, int]:
        on_gpu = sum(tensor.nbytes for tensor in tensors if tensor.name in gpu.tensors)
        return on_gpu, sum(tensor.nbytes for tensor in tensors) - on_gpu - cold, cold

    sizes = {"dense": by_tier(demand.dense)}
    if demand.experts:
        sizes["experts"] = by_tier(demand.routed, cold_experts)
    if demand.table:
        sizes["table"] = 0, hot_table, demand.table.size - hot_table
    if demand.idle:
        sizes["idle"] = 0, 0, sum(tensor.nbytes for tensor in demand.idle)
    return {group: dict(zip(TIERS, each, strict=True)) for group, each in sizes.items()}


def launch_line(
    placement: Placement,
    model: str,
    paged: bool,
    installation: Installation,
    embedded: bool = False,
) -> list[str]:
    """Return the command that runs a model as it was placed, with flags that this build has.

    `embedded` says that the model holds this plan, so that `exec` can size its cache by it.
    """
    model, cold_experts = as_argument(model), placement.is_cold("experts")
    line = [*installation.server, "-m", model]
    if paged or placement.streamed:
        options = _exec_options(placement, embedded)
        line = ["ggufkit", "exec", model, *options, "--", *installation.server]
    settings: flags.Settings = {}
    # llama.cpp fits layers to the GPUs' free memory, which only it knows, and -ngl turns that off.
    # But `pin` must know which experts stay in RAM, and a GPU in RAM would take the cache's room.
    gpu, has_experts = placement.offload, "experts" in placement.bytes
    is_fixed = (has_experts and placement.pinned) or (placement.machine.unified and cold_experts)
    if gpu.layers and (is_fixed or not installation.takes(flags.FIT)):
        settings[flags.GPU_LAYERS] = gpu.layers
        if has_experts and gpu.cpu_expert_layers:
            settings[flags.CPU_EXPERT_LAYERS] = gpu.cpu_expert_layers
    if not placement.streamed:  # `exec` adds these itself.
        settings |= server.mmap_settings(
            experts=placement.pinned or cold_experts,  # `pin` holds them in the files' pages.
            table=placement.is_cold("table"),
            stock_table="table" in placement.bytes and not paged,
        )
        settings |= placement.server.settings
    needed = {
        flag: value
        for flag, value in settings.items()
        if installation.takes(flag) and value != server.DEFAULTS.get(flag)
    }
    context = {flags.CONTEXT: placement.machine.context}
    return [*line, *placement.mode, *flags.as_words(context | needed)]


def _exec_options(placement: Placement, embedded: bool) -> list[str]:
    if not placement.streamed:
        return ["--stream", "off"] if placement.is_cold("experts") else []
    if not (size := placement.ram["experts"]):
        return ["--stream", "hints"]
    return ["--stream", "cache"] if embedded else ["--cache-gib", f"{size / GIB:.4g}"]


def plan_keys(placement: Placement) -> dict[str, Value]:
    """Return the metadata in which `split --ram-gib` stores a placement."""
    plan: dict[str, Any] = {"version": PLAN_VERSION, **placement.to_json()}
    if placement.machine.layout.name == CUSTOM:  # The model may be published.
        plan["machine"]["layout"]["description"] = ""
    return {PLAN_KEY: text(json.dumps(plan))}


def embedded_placement(model: Model) -> Placement | None:
    """Plan again for the machine that a model was split for, so as to trust no stored figure."""
    if not (machine := embedded_machine(model)):
        return None
    demand = model_demand(model, embedded_usage(model), machine.context)
    try:
        return best_placement(demand, machine)
    except TooLittleRamError as error:
        origin = f"the plan embedded in {model.path}"
        # An older plan, with no "server", kept less of each GPU free and sized the context roughly.
        if "server" in json.loads(model.keys.text(PLAN_KEY)):
            raise InputError(f"{origin} does not fit it: {error.cause}", error.remedy) from None
        sizes = format_size(machine.ram), format_size(error.least)
        log.warning("%s is for %s of RAM, and the model now seems to need %s", origin, *sizes)
        return best_placement(demand, replace(machine, ram=error.least))


def obstacle_to_planning(model: Structure) -> str | None:
    """Say why a file, such as a projector or a LoRA, can have no plan. Return None if it can."""
    if (use := use_of(model)).served:
        return None
    return f"{model.path} is {use.noun}, and plans are only for a model that llama-server runs"


def require_plannable(model: Structure, remedy: str = "Name such a model") -> None:
    """Refuse a file that can have no plan, and log where a plan must be read with care."""
    use = use_of(model)
    if cause := obstacle_to_planning(model):
        if use.template:
            remedy += f". It is used so: {shlex.join(use.command(model.path))}"
        raise UsageError(cause, remedy)
    if use.mode:
        log.info(
            f"{model.path} is {use.noun}, which takes whole texts at once. The forecast is for a "
            "single token"
        )
    if use.fork_types:
        log.warning(
            f"{model.path} holds {' and '.join(use.fork_types)}, which stock llama.cpp does not "
            "know. Its launch lines need the fork that wrote it"
        )


def note_assumptions(demand: Demand, placement: Placement) -> None:
    """Log which figures of a forecast were not measured, and how to measure them."""
    if placement.is_cold("experts") and not demand.usage:
        log.info(
            "with no expert profile, their use is taken to be as uneven as is typical. "
            "--imatrix or --profile gives real counts"
        )
    elif placement.is_cold("experts") and demand.usage and not demand.usage.hit_rates:
        log.info(
            "counts alone flatter a fill order, and understate the page cache. "
            "A profile made with --experts or --trace has held-out hit rates"
        )
    if placement.is_cold("table") and demand.table and not demand.table.measured:
        log.info("table reads are those typical of prose. `ggufkit bench` measures your own")
