"""The `exec` command: choosing how to stream a model's experts, and building the command line.

In mode "cache" the bridge reads experts into a cache of its own, with direct I/O. In mode "hints"
it prefetches them into the kernel's page cache. The choice uses the planner's memory budget, for
the RAM that is available now. The command is not run here.
"""

import contextlib
import logging
import shlex
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from ggufkit import hardware, system
from ggufkit.bridge import library
from ggufkit.container.model import Model, open_model
from ggufkit.errors import BridgeError, GgufkitError, ModelError, UsageError
from ggufkit.experts.shape import experts_of, require_experts
from ggufkit.llamacpp import flags
from ggufkit.llamacpp.flags import Command, Settings
from ggufkit.llamacpp.programs import Installation, installation_of, require_preloadable
from ggufkit.llamacpp.server import mmap_settings, server_limits
from ggufkit.plan.machine import DEFAULT_CONTEXT, SERVER_SHARE, Machine, find_gpus
from ggufkit.plan.memory import memory_budget, model_demand, offload
from ggufkit.plan.placement import Placement, embedded_placement
from ggufkit.presets import DriveLayout
from ggufkit.store.locate import AnyPath, find_model
from ggufkit.table.model import files_of, is_paged, unpaged_table
from ggufkit.units import GIB, MIB, as_argument, format_size

_MODES = ("auto", "cache", "hints", "off")
_BUFFERS = 128 * MIB  # llama.cpp's code and compute buffers
_MARGIN = 32  # 1/32 of the available RAM is left to the system.
_MIN_CACHE = 16 * MIB  # A smaller estimate of the free RAM is within its own error.
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Launch:
    """A command line and environment that run a model, and the streaming mode that they use."""

    command: list[str]
    variables: dict[str, str]  # to add to its environment; none if it needs no bridge
    stream: str  # cache, hints or off
    cache_bytes: int


@dataclass(frozen=True)
class _Streaming:
    """The decision on how experts are read, with its reason for the log."""

    mode: str  # cache, hints or off
    reason: str = ""
    cache_bytes: int = 0
    limits: Settings = field(default_factory=dict)  # flags that keep llama.cpp within the budget


@dataclass(frozen=True)
class _ExpertRam:
    """How much of the available RAM a llama.cpp command leaves for experts. Sizes are in bytes."""

    available: int
    experts: int  # the size of the experts that are not on a GPU
    fits: bool  # whether they all fit, with the command unchanged
    for_cache: int  # what is left for the bridge's cache, if the experts are streamed
    needs: str  # the other uses of the RAM, formatted for a message
    limits: Settings  # flags that limit llama.cpp to those uses


def plan_launch(
    model: AnyPath | Model | None,
    command: str | Sequence[str] = (),
    *,
    stream: str = "auto",
    cache_gib: float | None = None,
    stats: bool = False,
    record: AnyPath | None = None,
) -> Launch:
    """Return the command line and environment variables that run a model here, with the bridge.

    With `model=None`, the command names its own models. With no command, the settings for llama.cpp
    are returned as environment variables instead of flags.
    """
    program = Command(shlex.split(command) if isinstance(command, str) else [*map(str, command)])
    needs_bridge = True  # A model that the command names itself may be paged.
    if model is None:
        opened = _model_in(program)
    else:
        opened = find_model(model)
        files_of(opened)  # This raises if a table file is missing.
        if program.argv and not (named := program.models()):
            program = program.with_model(as_argument(opened.path))
            needs_bridge = is_paged(opened) or bool(record and experts_of(opened))
        elif program.argv and opened.path.resolve() not in (Path(n).resolve() for n in named):
            log.warning("the command names %s, so it is not given %s", named[-1], opened.path)
    choice = _choose_streaming(opened, program, stream, cache_gib)

    variables: dict[str, str] = {}
    try:
        if needs_bridge or choice.mode != "off":
            require_preloadable(program.argv)  # first, since installing a compiler would not help
            variables = library.bridge_environment(
                stats=stats, record=record, stream=choice.mode, cache_bytes=choice.cache_bytes
            )
    except BridgeError as error:
        if needs_bridge or stream != "auto" or cache_gib or not opened:
            raise
        _warn_of_no_bridge(opened, error)
        choice = _Streaming("off")
    if record and not variables:
        cause = "--record has no effect on a model with no experts and no paged table"
        raise UsageError(cause, "Leave it out")
    if stats and choice.mode == "off" and model and opened and not is_paged(opened):
        log.warning("--stats needs streamed experts or a paged table, and here is neither")

    settings: Settings = {}
    if choice.mode != "off":
        stock_table = bool(opened and unpaged_table(opened))
        settings = mmap_settings(experts=True, table=True, stock_table=stock_table)
        settings[flags.NO_WARMUP] = True  # An older build's warm-up reads every expert.
        settings = program.missing(settings | choice.limits)
    _log_choice(choice, settings)
    argv, more_variables = program.with_settings(settings)
    return Launch(argv, variables | more_variables, choice.mode, choice.cache_bytes)


def _model_in(command: Command) -> Model | None:
    """Open the model that a command names, or return None and let the program report the error."""
    with contextlib.suppress(GgufkitError, OSError):
        if (name := command.value(flags.MODEL)) and Path(name).is_file():
            return open_model(Path(name))
    return None


def _warn_of_no_bridge(model: Model, error: BridgeError) -> None:
    log.warning("the experts do not fit, and cannot be streamed: %s", error)
    # On Linux, llama.cpp maps every shard with MAP_POPULATE, except the one that holds the table.
    # The bridge would have prevented that.
    if sys.platform == "linux" and (table := unpaged_table(model)):
        if size := sum(t.nbytes for t in model.tensors.values() if t.path != table.path):
            log.warning(
                f"llama.cpp will read {format_size(size)} at every start, as the table's shard "
                "alone is read lazily. `ggufkit merge` avoids that"
            )


def _log_choice(choice: _Streaming, settings: Settings) -> None:
    ways = {
        "cache": f"stream through a cache of {format_size(choice.cache_bytes)}",
        "hints": "stream by hints to the page cache",
        "off": "are not streamed",
    }
    if choice.reason:
        log.info("the experts %s: %s", ways[choice.mode], choice.reason)
    if settings:
        log.info("for that, llama.cpp gets %s", shlex.join(flags.as_arguments(settings)))


def _choose_streaming(
    model: Model | None, command: Command, mode: str, cache_gib: float | None
) -> _Streaming:
    """Decide how experts are read. With no model (llama-server's router), "auto" means off."""
    _check_request(model, command, mode, cache_gib)
    size = int((cache_gib or 0) * GIB)
    mode = "cache" if size else mode
    if mode == "off":
        return _Streaming("off")
    if not model and mode == "auto":
        reason = "without a model file there is nothing to go by. --cache-gib would stream them"
        return _Streaming("off", reason if command.argv and command.generates else "")
    if not model:
        return _Streaming(mode, "as asked", size)
    try:
        if not experts_of(model):
            return _Streaming("off")
        return _fit_to_memory(model, command, mode, size)
    except ModelError as error:  # llama.cpp may accept metadata that ggufkit does not understand.
        if mode != "auto":
            raise
        return _Streaming("off", f"their needs are unknown: {error}")


def _check_request(
    model: Model | None, command: Command, mode: str, cache_gib: float | None
) -> None:
    """Raise UsageError if --stream and --cache-gib conflict with each other, the model or flags."""
    if mode not in _MODES:
        raise UsageError(f"--stream is {mode}, and must be one of {', '.join(_MODES)}")
    if cache_gib is None:
        if mode in ("auto", "off"):
            return
        if mode == "cache" and not model:
            raise UsageError(
                "without MODEL there is nothing to size a cache by", "Give --cache-gib"
            )
    elif mode in ("hints", "off"):
        raise UsageError(f"--cache-gib sizes a cache, and --stream {mode} has none", "Drop one")
    elif not 1 <= cache_gib * GIB < 1 << 62:
        cause = f"--cache-gib {cache_gib:g} is no size"
        raise UsageError(cause, "For no cache, use --stream hints")
    if model:
        require_experts(model)
    if flag := command.whole_load_flag():
        raise UsageError(f"{flag} reads every expert at the start, so none can stream", "Drop it")
    if mode != "hints" and command.number(flags.GPU_CACHE):
        cause = "--moe-cache-mib reads experts past the cache"
        raise UsageError(cause, "Use --stream hints with it")


def _fit_to_memory(model: Model, command: Command, mode: str, asked: int) -> _Streaming:
    """Resolve mode "auto" from the available RAM, and size the cache unless `asked` is nonzero."""
    if (available := hardware.available_ram()) is None:
        if mode == "auto":
            return _Streaming("off", "this system does not say how much memory is available")
        if mode == "cache" and not asked:
            raise UsageError("this system does not say how much memory is free", "Give --cache-gib")
    try:
        plan = embedded_placement(model)
    except GgufkitError as error:
        log.warning("%s. It is passed over", error)
        plan = None
    context = plan.machine.context if plan else DEFAULT_CONTEXT
    machine = _current_machine(model, command, available or 0, context)
    room = _ram_for_experts(model, command, machine)
    experts, free, reason = format_size(room.experts), format_size(room.available), "as asked"
    if mode == "auto":
        if room.fits:
            return _Streaming("off", f"they fit: {experts} of them, and {free} is available")
        reason = f"{experts} of them do not fit in the {free} available"
        if flag := command.whole_load_flag():
            return _Streaming("off", f"{flag} forbids it, although {reason}")
        if obstacle := _obstacle_to_cache(model, command, room):
            mode, reason = "hints", f"{reason}, and {obstacle}"
    if mode == "hints":
        return _Streaming("hints", reason, 0, room.limits)
    size, origin = _cache_size(room, plan, asked)
    return _Streaming("cache", f"{reason}. The size is {origin}", size, room.limits)


def _cache_size(room: _ExpertRam, plan: Placement | None, asked: int) -> tuple[int, str]:
    """Return the cache's size in bytes, and a phrase for the log on where that size came from."""
    left = format_size(room.for_cache)
    if asked:
        if room.available and min(asked, room.experts) > room.for_cache:
            log.warning(f"there seems to be room for only {left}. The cache will take what is free")
        return asked, "that of --cache-gib"
    if plan and plan.is_cold("experts") and 0 < plan.ram["experts"] <= room.for_cache:
        ram = format_size(plan.machine.ram)
        return plan.ram["experts"], f"the plan's for {ram}; there is room for {left}"
    if not room.for_cache:
        free = format_size(room.available)
        cause = f"of the {free} available, nothing is left for a cache after {room.needs}"
        raise UsageError(cause, "Lower -c, close other programs, or use --stream hints")
    return room.for_cache, f"what is left after {room.needs}"


def _obstacle_to_cache(model: Model, command: Command, room: _ExpertRam) -> str | None:
    """Return why the bridge's cache cannot be used, so that hints must do; or None if it can."""
    if command.number(flags.GPU_CACHE):
        return "--moe-cache-mib reads them past any cache of ours"
    if room.for_cache < min(_MIN_CACHE, room.experts):
        return f"nothing is left for a cache after {room.needs}"
    for shard in model.shards:
        if shard.tensors and not system.supports_direct_io(shard.path):
            return f"the file system of {shard.path} makes no direct reads"
    return None


def _current_machine(model: Model, command: Command, available: int, default_ctx: int) -> Machine:
    """Build a `Machine` from the RAM that is available now, and the command's GPUs and context."""
    trained = model.parameters.integer("context_length", default_ctx)
    if (context := command.number(flags.CONTEXT)) is None:
        # An explicit --parallel divides the context between slots, while default slots share it.
        context = min(default_ctx, trained) * (command.slots or 1)
    # Available RAM already excludes the system's use, so the reserve is smaller than usual.
    reserve = _BUFFERS + available // _MARGIN
    return Machine(available, DriveLayout("unused"), _gpus_of(command), reserve, context or trained)


def _gpus_of(command: Command) -> tuple[int, ...]:
    """Return the memory in bytes of each discrete GPU that the command would use.

    Integrated GPUs are left out, because offloading to them frees no RAM.
    """
    if command.value(flags.DEVICES) == "none":
        return ()
    gpus, unified = find_gpus(Installation())
    # The program may have been built without GPU support. Asking it is slow, so that comes second.
    if gpus and (installation := installation_of(command)):
        gpus, unified = find_gpus(installation)
    return () if unified else tuple(gpus)


def _ram_for_experts(model: Model, command: Command, machine: Machine) -> _ExpertRam:
    """Apply the planner's memory budget to a command, whose own flags take precedence."""
    demand = model_demand(model, None, machine.context, command.slots or 1)
    gpu = offload(demand, () if command.number(flags.GPU_LAYERS) == 0 else machine.gpus)
    on_cpu = command.number(flags.CPU_EXPERT_LAYERS) or 0
    if command.value(flags.CPU_EXPERTS):
        on_cpu = len(demand.context)
    gpu = replace(gpu, cpu_expert_layers=max(gpu.cpu_expert_layers, on_cpu))
    budget = memory_budget(demand, machine, gpu)
    needs = budget.needs | {"other files": command.other_files_size()}
    needs["buffers and a margin"] = needs.pop("reserve")  # `exec` has no --reserve-gib.
    default_slots = demand.extra_slots if command.serves and not command.slots else 0
    experts = int(budget.experts.footprint[-1]) if budget.experts else 0
    fits = experts <= max(machine.ram - sum(needs.values()) - default_slots, 0)

    # The kernel cannot reclaim the bridge's cache, so every other use of RAM must be bounded.
    needs["prompts on the GPU"] = budget.cold_read_room(streamed=True)
    # Without -c, llama.cpp would size the context with no regard for the cache.
    limits: Settings = {flags.CONTEXT: machine.context} if command.generates else {}
    if command.serves:
        share = machine.ram // SERVER_SHARE
        server = server_limits(share, demand.extra_slots, demand.checkpoint, command)
        needs["the server's slots and caches"] = server.size
        limits |= server.settings
        if not demand.checkpoint:
            del limits[flags.CHECKPOINTS]
    budget = replace(budget, needs=needs)
    for_cache = min(max(budget.spare, 0), experts)
    return _ExpertRam(machine.ram, experts, fits, for_cache, budget.describe_needs(), limits)
