"""The `exec` command: choosing how to stream a model's experts, and the command that does it.

The choice goes by the planner's memory budget, for the RAM that is available now. Nothing is
started here.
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
from ggufkit.presets import Layout
from ggufkit.store.locate import ModelPath, find_model
from ggufkit.table.model import files_of, is_paged, unpaged_table
from ggufkit.units import GIB, MIB, as_argument, format_size

_MODES = ("auto", "cache", "hints", "off")
_BUFFERS = 128 * MIB  # llama.cpp's code and compute buffers
_MARGIN = 32  # One part in this many of the available RAM is left to the system.
_LEAST_CACHE = 16 * MIB  # Below this, the estimate of the room says nothing.
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Launch:
    command: list[str]
    variables: dict[str, str]  # to add to its environment; none if it needs no bridge
    stream: str  # cache, hints or off
    cache_bytes: int


@dataclass(frozen=True)
class _Streaming:
    mode: str  # cache, hints or off
    reason: str = ""
    cache_bytes: int = 0
    limits: Settings = field(default_factory=dict)  # that hold llama.cpp to the memory budget


@dataclass(frozen=True)
class _Room:
    """What a command leaves for experts of the RAM that is available. Sizes are in bytes."""

    available: int
    experts: int  # those that stay off the GPU
    fits: bool  # whether they all fit, with the command as it is
    for_cache: int
    needs: str  # what comes before the cache, in words
    limits: Settings  # that hold llama.cpp to those needs


def plan_launch(
    model: ModelPath | Model | None,
    command: str | Sequence[str] = (),
    *,
    stream: str = "auto",
    cache_gib: float | None = None,
    stats: bool = False,
    record: ModelPath | None = None,
) -> Launch:
    """Return the command and the variables that run a model on this machine, with the bridge.

    `model=None` leaves the choice of models to the command. With no command, all that llama.cpp
    needs is in the variables.
    """
    program = Command(shlex.split(command) if isinstance(command, str) else [*map(str, command)])
    needs_bridge = True  # unless the model is known, since the command may name a paged one
    if model is None:
        opened = _model_in(program)
    else:
        files_of(opened := find_model(model))  # A missing table file is better reported from here.
        if program.words and not (named := program.models()):
            program = program.with_model(as_argument(opened.path))
            needs_bridge = is_paged(opened) or bool(record and experts_of(opened))
        elif program.words and opened.path.resolve() not in (Path(n).resolve() for n in named):
            log.warning("the command names %s, so it is not given %s", named[-1], opened.path)
    choice = _choose_streaming(opened, program, stream, cache_gib)

    variables: dict[str, str] = {}
    try:
        if needs_bridge or choice.mode != "off":
            require_preloadable(program.words)  # This is first, as no compiler would help with it.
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
    _explain(choice, settings)
    words, more_variables = program.with_settings(settings)
    return Launch(words, variables | more_variables, choice.mode, choice.cache_bytes)


def _model_in(command: Command) -> Model | None:
    """Open the model that a command names, if that works. Any fault is the program's to report."""
    with contextlib.suppress(GgufkitError, OSError):
        if (name := command.value(flags.MODEL)) and Path(name).is_file():
            return open_model(Path(name))
    return None


def _warn_of_no_bridge(model: Model, error: BridgeError) -> None:
    log.warning("the experts do not fit, and cannot be streamed: %s", error)
    # On Linux, llama.cpp pre-faults each file that holds no lazy table. The bridge prevents that.
    if sys.platform == "linux" and (table := unpaged_table(model)):
        if size := sum(t.nbytes for t in model.tensors.values() if t.path != table.path):
            log.warning(
                f"llama.cpp will read {format_size(size)} at every start, as the table's shard "
                "alone is read lazily. `ggufkit merge` avoids that"
            )


def _explain(choice: _Streaming, settings: Settings) -> None:
    ways = {
        "cache": f"stream through a cache of {format_size(choice.cache_bytes)}",
        "hints": "stream by hints to the page cache",
        "off": "are not streamed",
    }
    if choice.reason:
        log.info("the experts %s: %s", ways[choice.mode], choice.reason)
    if settings:
        log.info("for that, llama.cpp gets %s", shlex.join(flags.as_words(settings)))


def _choose_streaming(
    model: Model | None, command: Command, mode: str, cache_gib: float | None
) -> _Streaming:
    """Decide how the experts are read. Without a model, as for a router, only do what is asked."""
    _check_request(model, command, mode, cache_gib)
    size = int((cache_gib or 0) * GIB)
    mode = "cache" if size else mode
    if mode == "off":
        return _Streaming("off")
    if not model and mode == "auto":
        reason = "without a model file there is nothing to go by. --cache-gib would stream them"
        return _Streaming("off", reason if command.words and command.generates else "")
    if not model:
        return _Streaming(mode, "as asked", size)
    try:
        return (
            _fit_to_memory(model, command, mode, size) if experts_of(model) else _Streaming("off")
        )
    except ModelError as error:  # llama.cpp may well make sense of keys that ggufkit does not.
        if mode != "auto":
            raise
        return _Streaming("off", f"their needs are unknown: {error}")


def _check_request(
    model: Model | None, command: Command, mode: str, cache_gib: float | None
) -> None:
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
    """Choose the mode if it is "auto", and the cache's size unless that was `asked` for."""
    if (available := hardware.available_ram()) is None:
        if mode == "auto":
            return _Streaming("off", "this system does not say how much memory is available")
        if mode == "cache" and not asked:
            raise UsageError("this system does not say how much memory is free", "Give --cache-gib")
    plan = _embedded_plan(model)
    context = plan.machine.context if plan else DEFAULT_CONTEXT
    room = _room_for(model, command, _machine_now(model, command, available or 0, context))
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


def _cache_size(room: _Room, plan: Placement | None, asked: int) -> tuple[int, str]:
    """Return the cache's bytes, and words for where that figure comes from."""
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


def _embedded_plan(model: Model) -> Placement | None:
    try:
        return embedded_placement(model)
    except GgufkitError as error:
        log.warning("%s. It is passed over", error)
        return None


def _obstacle_to_cache(model: Model, command: Command, room: _Room) -> str | None:
    if command.number(flags.GPU_CACHE):
        return "--moe-cache-mib reads them past any cache of ours"
    if room.for_cache < min(_LEAST_CACHE, room.experts):
        return f"nothing is left for a cache after {room.needs}"
    for shard in model.shards:
        if shard.tensors and not system.reads_directly(shard.path):
            return f"the file system of {shard.path} makes no direct reads"
    return None


def _machine_now(model: Model, command: Command, available: int, usual_context: int) -> Machine:
    """Describe the RAM that is available, and the GPUs and the context that the command uses."""
    trained = model.parameters.integer("context_length", usual_context)
    if (context := command.number(flags.CONTEXT)) is None:
        # Slots that the user asks for divide the context, and the default ones share it.
        context = min(usual_context, trained) * (command.slots or 1)
    # The system is running already, so the reserve is smaller than that of installed RAM.
    reserve = _BUFFERS + available // _MARGIN
    return Machine(available, Layout("unused"), _gpus_of(command), reserve, context or trained)


def _gpus_of(command: Command) -> tuple[int, ...]:
    """Return the sizes of the cards that the command would fill. A GPU in RAM frees none of it."""
    if command.value(flags.DEVICES) == "none":
        return ()
    gpus, unified = find_gpus(Installation())
    # The program may be built without support for them. It is asked only now, as that is slow.
    if gpus and (own := installation_of(command)):
        gpus, unified = find_gpus(own)
    return () if unified else tuple(gpus)


def _room_for(model: Model, command: Command, machine: Machine) -> _Room:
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

    # A cache is private memory, so while experts stream, all else has to be held to a size.
    needs["prompts on the GPU"] = budget.cold_read_room(streamed=True)
    # Left to itself, llama.cpp would size the context without regard to the cache.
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
    return _Room(machine.ram, experts, fits, for_cache, budget.describe_needs(), limits)
