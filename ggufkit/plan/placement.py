"""The planner: what goes on the GPUs, in RAM and on storage, and the command line for that.

Experts and pages of the n-gram table share the RAM that the memory budget leaves. The planner
estimates the time per token for every way of dividing it and takes the fastest, so more RAM never
makes the forecast worse. Experts are never reordered in a file: that would gain nothing, and would
break LoRAs and importance matrices.
"""

import contextlib
import json
import logging
from collections.abc import Sequence
from dataclasses import asdict, astuple, dataclass, replace
from typing import Any

import numpy as np

from ggufkit import shell
from ggufkit.container.header import TensorShape
from ggufkit.container.metadata import Value, text
from ggufkit.container.model import Model, Structure
from ggufkit.container.tensors import PLAN_KEY
from ggufkit.errors import InputError, UsageError
from ggufkit.experts.usage import Pairs, embedded_usage
from ggufkit.llamacpp import flags, server
from ggufkit.llamacpp.kinds import intended_use
from ggufkit.llamacpp.programs import Installation
from ggufkit.plan import arithmetic
from ggufkit.plan.forecast import (
    BATCH_TOKENS,
    PROMPT_TOKENS,
    STREAMING_OVERLAP,
    Floats,
    Forecast,
    Traffic,
    overlapped,
    read_uncertainty,
)
from ggufkit.plan.machine import PLAN_VERSION, SERVER_SHARE, Machine, embedded_machine
from ggufkit.plan.memory import (
    Demand,
    Offload,
    TableDemand,
    TooLittleRamError,
    memory_budget,
    model_demand,
    offload,
)
from ggufkit.presets import CUSTOM, DriveLayout
from ggufkit.units import GIB, as_argument, format_size

TIERS = ("gpu", "ram", "storage")
WORTHWHILE = 1.05  # the smallest speedup for which a change is recommended
log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Placement:
    """Where each part of a model is kept (GPU, RAM or storage), and the resulting forecast."""

    machine: Machine
    pinned: bool  # `ggufkit pin` holds the hot experts.
    streamed: bool  # The bridge streams the experts, through a cache of ram["experts"] bytes.
    offload: Offload
    hot_experts: Pairs  # the experts in RAM, each as block * expert count + expert
    bytes: dict[str, dict[str, int]]  # by group ("dense", "experts", "table", "idle") and tier
    ram: dict[str, int]  # bytes of RAM by purpose, in whole pages; they add up to `machine.ram`
    server: server.ServerLimits
    forecast: Forecast
    mode: tuple[str, ...]  # llama-server's flags for this kind of model, such as an embedding model

    def is_cold(self, group: str) -> bool:
        """Tell whether any part of a group, "experts" or "table", is left on storage."""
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
    """Place a model for streaming if its experts do not fit and can be, or else for stock."""
    streamed = place(demand, machine, streamed=machine.has_bridge)
    return streamed if streamed.is_cold("experts") else place(demand, machine)


def place(
    demand: Demand, machine: Machine, *, pinned: bool = False, streamed: bool = False
) -> Placement:
    """Divide a model between a machine's GPUs, RAM and storage, or raise TooLittleRamError.

    Unless the experts are `pinned` or `streamed`, they are left to mmap and the page cache.
    """
    gpu = offload(demand, machine.gpus)
    if not machine.unified:
        return _place_in_ram(demand, machine, gpu, pinned, streamed)
    # Unified memory that the GPU takes cannot be evicted, so it gets experts only if all fit.
    dense_only = offload(demand, machine.gpus, with_experts=False)
    placement = _place_in_ram(demand, machine, dense_only, pinned, streamed)
    with contextlib.suppress(TooLittleRamError):
        if not placement.is_cold("experts"):
            return _place_in_ram(demand, machine, gpu, pinned, streamed)
    return placement


def try_to_place(demand: Demand, machine: Machine) -> Placement | None:
    """Place a model for stock llama.cpp, or return None if the machine has too little RAM."""
    with contextlib.suppress(TooLittleRamError):
        return place(demand, machine)
    return None


def _place_in_ram(
    demand: Demand, machine: Machine, gpu: Offload, pinned: bool, streamed: bool
) -> Placement:
    """Divide the spare RAM between experts and the table, so that a token waits least for reads."""
    budget = memory_budget(demand, machine, gpu)
    budget.require_fit()
    table, misses = demand.table or TableDemand(), budget.experts
    footprint = misses.footprint if misses else np.zeros(1, np.int64)

    # Each array below has one entry for each candidate number of experts in RAM.
    counts, expert_room = _feasible_counts(footprint, budget.cold_read_room(streamed), budget.spare)
    taken = footprint[counts] + expert_room
    table_ram, table_room = _divide_table_ram(table, budget.spare - taken)
    table_reads = np.interp(table_ram, table.resident, table.reads)
    table_drive = machine.table_layout or machine.layout
    table_time = _table_seconds(table, table_reads, table_drive)
    if not misses:
        missed = np.zeros(1)
    elif streamed:
        missed = misses.streamed(misses.held[counts])
    elif pinned:
        missed = misses.pinned(misses.held[counts])
    else:
        missed = misses.cached(np.interp(taken, footprint, misses.held))
    all_missed = misses.traffic_if_all_miss(machine.layout, streamed) if misses else Traffic()
    on_gpu, in_ram = (arithmetic.weights_used(demand, gpu, each) for each in (True, False))
    from_gpu = Traffic(on_gpu.size, on_gpu.reads, arithmetic.token_seconds_on_gpu(machine, on_gpu))
    from_ram = Traffic(in_ram.size, in_ram.reads, arithmetic.token_seconds_in_ram(machine, in_ram))
    overlap, reading_time = STREAMING_OVERLAP if streamed else 0.0, missed * all_missed.seconds
    seconds = overlapped(from_gpu.seconds + from_ram.seconds, reading_time, overlap) + table_time
    best = len(counts) - 1 - int(np.argmin(seconds[::-1]))  # In a tie, more experts win.

    hot, reads = int(counts[best]), float(table_reads[best])
    ram = budget.needs | {"table": int(table_ram[best]), "experts": int(footprint[hot])}
    ram["cold reads"] = int(expert_room[best] + table_room[best])
    ram["unused"] = machine.ram - sum(ram.values())
    # llama-server gets its share of the RAM, capped at half the reserve, plus any unused RAM.
    for_server = min(machine.ram // SERVER_SHARE, machine.reserved // 2) + ram["unused"]
    cold = int(misses.held[-1] - misses.held[hot]) if misses else 0
    traced = (streamed or pinned) and bool(demand.usage and demand.usage.hit_rates)
    in_batch = misses.bytes_for_batch() if misses else 0.0
    prompt = arithmetic.prompt_seconds(demand, machine, on_gpu, in_ram, in_batch)
    if misses and cold:
        # Batches go through the experts in a cycle, so the page cache keeps none for the next. A
        # GPU reads them past the bridge's cache.
        overlaps = streamed and not machine.gpus
        kept = hot if pinned or overlaps else 0
        reading = misses.prompt_reading_seconds(machine.layout, kept, streamed)
        prompt = max(prompt, reading) if overlaps else prompt + reading
    prompt += float(_table_seconds(table, table_reads[best] * PROMPT_TOKENS, table_drive))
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
            gpu=from_gpu,
            ram=from_ram,
            experts=Traffic(*(float(missed[best]) * each for each in astuple(all_missed))),
            table=Traffic(reads * table.page_size, reads, float(table_time[best])),
            uncertainty=read_uncertainty(traced, bool(demand.usage), table.measured),
            prompt_seconds=prompt,
            overlap=overlap,
        ),
        mode=intended_use(demand.model).mode,
    )


def _feasible_counts(footprint: np.ndarray, room: int, spare: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each number of experts that fits in `spare` bytes, and the page cache it sets aside.

    `footprint[k]` is the bytes that k experts take. Unless all the experts are in RAM, `room` bytes
    are set aside for reading the others.
    """
    possible = footprint + room <= min(spare, footprint[-1] - 1)
    possible[0], possible[-1] = True, footprint[-1] <= spare
    counts = np.flatnonzero(possible)
    return counts, np.where(counts < len(footprint) - 1, min(room, spare), 0)


def _divide_table_ram(table: TableDemand, left: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the table's resident bytes, and the page cache set aside for reading its cold pages.

    `left` is the RAM that the table may use in addition to `table.least`.
    """
    batch_bytes = BATCH_TOKENS * table.rows_per_token * table.page_size
    # The page cache gets one batch's pages, but at most an eighth of the table.
    room = np.minimum(left, min(batch_bytes, (table.size - table.least) // 8))
    pages = (left - room) // table.page_size * table.page_size
    resident = np.where(left >= table.most - table.least, table.most, table.least + pages)
    still_left = left - (resident - table.least)
    return resident, np.minimum(np.minimum(room, table.size - resident), still_left)


def _table_seconds(table: TableDemand, reads: Floats, layout: DriveLayout) -> Floats:
    """Return the seconds that a token waits for `reads` table pages.

    The reads overlap up to the drive's queue depth, but waiting for any costs a full latency.
    """
    rounds = np.maximum(reads / layout.queue_depth, np.minimum(reads, 1))
    transfer = reads * table.page_size / (1e6 * layout.bandwidth_mb_s)
    return np.asarray(rounds * layout.latency_ms / 1e3 + transfer)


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
    profile: str | None = None,
) -> list[str]:
    """Return the llama-server command that realizes a placement, under `ggufkit exec` if needed.

    Flags that `installation` does not support are left out. `embedded` means that the plan is
    stored in the model's metadata, so `exec` can read the cache size from there. `profile` is a
    file by which to fill that cache.
    """
    cold_experts, needs_exec = placement.is_cold("experts"), paged or placement.streamed
    line = _server_on(model, installation, needs_exec, _exec_options(placement, embedded, profile))
    settings: flags.Settings = {}
    # -ngl is normally left out, because it disables llama.cpp's --fit, which knows the GPUs' real
    # free memory. It is set in two cases: `pin` must know which experts stay in RAM, and with
    # unified memory --fit would take the RAM that is meant for caching experts.
    gpu, has_experts = placement.offload, "experts" in placement.bytes
    is_fixed = (has_experts and placement.pinned) or (placement.machine.unified and cold_experts)
    if gpu.layers and (is_fixed or not installation.takes(flags.FIT)):
        settings[flags.GPU_LAYERS] = gpu.layers
        if has_experts and gpu.cpu_expert_layers:
            settings[flags.CPU_EXPERT_LAYERS] = gpu.cpu_expert_layers
    if not placement.streamed:  # `exec` adds these itself.
        settings |= server.mmap_settings(
            experts=placement.pinned or cold_experts,  # `pin` locks the mapped files' pages.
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
    return [*line, *placement.mode, *flags.as_arguments(context | needed)]


def gpu_launch_line(
    demand: Demand, context: int, model: str, paged: bool, installation: Installation
) -> list[str]:
    """Return the command that runs a model which lies wholly on the GPUs, whatever the RAM."""
    line = _server_on(model, installation, needs_exec=paged)
    settings: flags.Settings = {flags.CONTEXT: context}
    if not installation.takes(flags.FIT):
        settings[flags.GPU_LAYERS] = len(demand.context) + 1
    if demand.extra_slots:  # There is room for the state of one sequence.
        settings[flags.SLOTS] = 1
    return [*line, *intended_use(demand.model).mode, *flags.as_arguments(settings)]


def _server_on(
    model: str, installation: Installation, needs_exec: bool, exec_options: Sequence[str] = ()
) -> list[str]:
    """Return the start of a command that runs llama-server on a model."""
    if needs_exec:
        return ["ggufkit", "exec", as_argument(model), *exec_options, "--", *installation.server]
    return [*installation.server, "-m", as_argument(model)]


def _exec_options(placement: Placement, embedded: bool, profile: str | None) -> list[str]:
    if not placement.streamed:
        return ["--stream", "off"] if placement.is_cold("experts") else []
    if not (size := placement.ram["experts"]):
        return ["--stream", "hints"]
    options = ["--stream", "cache"] if embedded else ["--cache-gib", f"{size / GIB:.4g}"]
    return [*options, "--profile", profile] if profile else options


def plan_keys(placement: Placement) -> dict[str, Value]:
    """Return the metadata in which `split --ram-gib` stores a placement."""
    plan: dict[str, Any] = {"version": PLAN_VERSION, **placement.to_json()}
    if placement.machine.layout.name == CUSTOM:  # The model may be published.
        plan["machine"]["layout"]["description"] = ""
    return {PLAN_KEY: text(json.dumps(plan))}


def embedded_placement(model: Model) -> Placement | None:
    """Return the placement for the machine that a model was split for, or None if there is none.

    Only the machine is read from the metadata. The rest is recomputed, rather than trusted.
    """
    if not (machine := embedded_machine(model)):
        return None
    demand = model_demand(model, embedded_usage(model), machine.context)
    try:
        return best_placement(demand, machine)
    except TooLittleRamError as error:
        origin = f"the plan embedded in {model.path}"
        # A plan with no "server" field used a smaller GPU reserve and a rougher context size, so it
        # may no longer fit even though nothing is wrong with the model.
        if "server" in json.loads(model.keys.text(PLAN_KEY)):
            raise InputError(f"{origin} does not fit it: {error.cause}", error.remedy) from None
        sizes = format_size(machine.ram), format_size(error.least)
        log.warning("%s is for %s of RAM, and the model now seems to need %s", origin, *sizes)
        return best_placement(demand, replace(machine, ram=error.least))


def obstacle_to_planning(model: Structure) -> str | None:
    """Return why a file, such as a LoRA, gets no memory plan or speed forecast; or else None."""
    if (use := intended_use(model)).served:
        return None
    return f"{model.path} is {use.noun}, and plans are only for a model that llama-server runs"


def require_plannable(model: Structure, remedy: str = "Name such a model") -> None:
    """Raise UsageError for a file that cannot be planned, and log any caveats for one that can."""
    use = intended_use(model)
    if cause := obstacle_to_planning(model):
        if use.template:
            remedy += f". It is used so: {shell.join(use.command(model.path))}"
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


def log_assumptions(demand: Demand, placement: Placement) -> None:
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
