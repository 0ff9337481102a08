"""How much memory a llama.cpp command leaves for experts, out of what is available now."""

import contextlib
import logging
import os
import shlex
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ggufkit import hardware, system
from ggufkit.bridge import library
from ggufkit.container.model import Model, open_model
from ggufkit.container.tensors import TABLE
from ggufkit.errors import BridgeError, GgufkitError, ModelError, UsageError
from ggufkit.experts.shape import experts_of, require_experts
from ggufkit.llamacpp import flags
from ggufkit.llamacpp import flags as arguments
from ggufkit.llamacpp.flags import Command, Flag
from ggufkit.llamacpp.programs import (
    CHECKPOINTS,
    LEAST_CHECKPOINTS,
    PROMPT_CACHE_MIB,
    SLOTS,
    require_preloadable,
)
from ggufkit.plan.demand import Demand, model_demand
from ggufkit.plan.expert_misses import misses_of
from ggufkit.plan.machine import DEFAULT_CONTEXT
from ggufkit.plan.placement import Placement, offload
from ggufkit.plan.planner import embedded_placement, needs_in_ram
from ggufkit.store.locate import ModelPath, find_model
from ggufkit.table.paged import files_of, is_paged
from ggufkit.units import GIB, MIB, as_argument, format_size

_BUFFERS = 128 * MIB  # llama.cpp's code and compute buffers
# The system, the prompt cache and the checkpoints each get this part of the available memory.
_ONE_IN = 32


@dataclass(frozen=True)
class Room:
    """Sizes are in bytes."""

    available: int
    experts: int  # those that stay off the GPU
    needs: dict[str, int]  # in words, what comes before any expert
    while_streaming: dict[str, int]  # and what does so too, where they do not all fit
    limits: dict[Flag, int]  # that hold the command to these figures

    @property
    def fits(self) -> bool:
        return self.experts <= max(self.available - sum(self.needs.values()), 0)

    @property
    def for_cache(self) -> int:
        left = self.available - sum(self.needs.values()) - sum(self.while_streaming.values())
        return min(max(left, 0), self.experts)


def room_for(model: Model, command: Command, available: int, usual_context: int) -> Room:
    """`usual_context` is for a command that names none."""
    trained = model.parameters.integer("context_length", usual_context)
    given, parts = command.number(flags.CONTEXT), max(command.number(flags.SLOTS) or 0, 0)
    # Slots that the user asks for divide the context, and the default ones share it.
    context = min(usual_context, trained) * max(parts, 1) if given is None else given or trained
    slots = parts or (SLOTS if command.serves else 1)
    demand = model_demand(model, None, context, slots)
    gpu = offload(demand, [] if command.value(flags.DEVICES) == "none" else hardware.cards())
    if command.number(flags.GPU_LAYERS) == 0:
        fixed, cpu_layers = needs_in_ram(demand, offload(demand, [])), demand.layers
    else:
        fixed, cpu_layers = needs_in_ram(demand, gpu), _cpu_layers(demand, command)
    misses = demand.experts and misses_of(
        demand.experts, None, max(cpu_layers, gpu.cpu_expert_layers)
    )
    companions = (command.value(option) for option in flags.COMPANIONS)
    needs = {
        "dense weights": fixed["dense"],
        "the context": fixed["context"],
        "the table": fixed["table"],
        "other files": sum(os.path.getsize(p) for p in companions if p and os.path.isfile(p)),
        "buffers and a margin": _BUFFERS + available // _ONE_IN,
    }
    limits = {flags.CONTEXT: context} if command.generates else {}
    more = {"prompts on the GPU": misses.largest_layer} if misses and gpu.layers else {}
    if command.serves:
        more["the server's caches"], own = _server_caches(demand, command, available, slots)
        limits |= own
    return Room(available, int(misses.footprint[-1]) if misses else 0, needs, more, limits)


def _cpu_layers(demand: Demand, command: Command) -> int:
    """The blocks whose experts the command itself keeps on the CPU."""
    if command.value(flags.CPU_EXPERTS):
        return demand.layers
    return command.number(flags.CPU_EXPERT_LAYERS) or 0


def _server_caches(
    demand: Demand, command: Command, available: int, slots: int
) -> tuple[int, dict[Flag, int]]:
    """The most that they take. Left to itself, llama-server would give them 8 GiB and more."""
    share = available // _ONE_IN
    if (prompts := command.number(flags.PROMPT_CACHE)) is None:
        prompts = min(share // MIB, PROMPT_CACHE_MIB)
    limits = {flags.PROMPT_CACHE: prompts}
    size = (prompts if prompts >= 0 else PROMPT_CACHE_MIB) * MIB
    if each := slots * demand.checkpoint:
        if (count := command.number(flags.CHECKPOINTS)) is None:
            count = min(max(share // each, LEAST_CHECKPOINTS), CHECKPOINTS)
        limits[flags.CHECKPOINTS] = count
        size += count * each
    return size, limits


# Choosing how `exec` streams a model's experts: by a cache, by hints, or not at all.


MODES = ("auto", "cache", "hints", "off")
_LEAST_CACHE = 16 * MIB  # below this, the estimate of the room says nothing
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Streaming:
    mode: str  # cache, hints or off
    reason: str = ""
    cache_bytes: int = 0
    settings: dict[Flag, object] = field(default_factory=dict)  # that llama.cpp needs for it


def choose_streaming(
    model: Model | None, command: Command, mode: str, cache_gib: float | None
) -> Streaming:
    """Without a model, as for a router, it does what it is told and no more."""
    _check_request(model, command, mode, cache_gib)
    size = None if cache_gib is None else int(cache_gib * GIB)
    if mode == "off":
        return Streaming("off")
    if mode == "auto" and not size and not model:
        reason = "without a model file there is nothing to go by. --cache-gib would stream them"
        return Streaming("off", reason if command.words and command.generates else "")
    if not model:
        return Streaming("cache" if size else "hints", "as asked", size or 0, _settings(None, None))
    try:
        return _for_model(model, command, mode, size)
    except ModelError as error:  # llama.cpp may well make sense of keys that we do not
        if mode != "auto" or size:
            raise
        return Streaming("off", f"their needs are unknown: {error}")


def _check_request(
    model: Model | None, command: Command, mode: str, cache_gib: float | None
) -> None:
    if mode not in MODES:
        raise UsageError(f"--stream is {mode}, and must be one of {', '.join(MODES)}")
    if cache_gib is not None and mode in ("hints", "off"):
        raise UsageError(f"--cache-gib sizes a cache, and --stream {mode} has none", "Drop one")
    if cache_gib is not None and not 1 <= cache_gib * GIB < 1 << 62:
        raise UsageError(
            f"--cache-gib {cache_gib:g} is no size", "For no cache, use --stream hints"
        )
    if mode == "cache" and cache_gib is None and not model:
        raise UsageError("without MODEL there is nothing to size a cache by", "Give --cache-gib")
    if mode in ("auto", "off") and cache_gib is None:
        return
    if model:
        require_experts(model)
    if flag := command.loads_whole():
        raise UsageError(f"{flag} reads every expert at the start, so none can stream", "Drop it")
    if mode != "hints" and command.number(flags.GPU_CACHE):
        raise UsageError(
            "--moe-cache-mib reads experts past the cache", "Use --stream hints with it"
        )


def _for_model(model: Model, command: Command, mode: str, size: int | None) -> Streaming:
    if not experts_of(model):
        return Streaming("off")
    if (available := hardware.available_ram()) is None:
        if mode == "auto" and not size:
            return Streaming("off", "this system does not say how much memory is available")
        if mode == "cache" and not size:
            raise UsageError("this system does not say how much memory is free", "Give --cache-gib")
    plan = _plan_of(model)
    context = plan.machine.context if plan else DEFAULT_CONTEXT
    room = room_for(model, command, available or 0, context)
    experts, free = format_size(room.experts), format_size(room.available)
    reason = "as asked"
    if mode == "auto" and not size:
        if room.fits:
            return Streaming("off", f"they fit: {experts} of them, and {free} is available")
        reason = f"{experts} of them do not fit in the {free} available"
        if flag := command.loads_whole():
            return Streaming("off", f"{flag} forbids it, although {reason}")
        if obstacle := _against_cache(model, command, room):
            mode, reason = "hints", f"{reason}, and {obstacle}"
    if mode == "hints":
        return Streaming("hints", reason, settings=_settings(model, room))
    size, origin = _cache_size(room, plan, size)
    return Streaming("cache", f"{reason}. {origin}", size, _settings(model, room))


def _plan_of(model: Model) -> Placement | None:
    try:
        return embedded_placement(model)
    except GgufkitError as error:
        log.warning("%s. It is passed over", error)
        return None


def _against_cache(model: Model, command: Command, room: Room) -> str | None:
    if command.number(flags.GPU_CACHE):
        return "--moe-cache-mib reads them past any cache of ours"
    if room.for_cache < min(_LEAST_CACHE, room.experts):
        return f"nothing is left for a cache after {_spending(room)}"
    for shard in model.shards:
        if shard.tensors and not system.reads_directly(shard.path):
            return f"the file system of {shard.path} makes no direct reads"
    return None


def _spending(room: Room) -> str:
    parts = (room.needs | room.while_streaming).items()
    return ", ".join(f"{format_size(size)} for {what}" for what, size in parts if size)


def _cache_size(room: Room, plan: Placement | None, asked: int | None) -> tuple[int, str]:
    left = format_size(room.for_cache)
    if asked:
        if room.available and min(asked, room.experts) > room.for_cache:
            log.warning(
                "there seems to be room for only %s. The cache will take what is free", left
            )
        return asked, "The size is that of --cache-gib"
    if plan and plan.is_cold("experts") and 0 < plan.ram["experts"] <= room.for_cache:
        ram = format_size(plan.machine.ram)
        return plan.ram["experts"], f"The size is the plan's for {ram}; there is room for {left}"
    if not room.for_cache:
        raise UsageError(
            f"of the {format_size(room.available)} available, nothing is left for a cache after "
            f"{_spending(room)}",
            "Lower -c, close other programs, or use --stream hints",
        )
    return room.for_cache, f"The size is what is left after {_spending(room)}"


def _settings(model: Model | None, room: Room | None) -> dict[Flag, object]:
    # Repacking copies weights into private memory, and an older build's warm-up uses every expert.
    settings: dict[Flag, object] = {
        flags.NO_REPACK: "", flags.NO_WARMUP: "", flags.LOAD_MODE: "mmap",
    }  # fmt: skip
    if model and TABLE in model.tensors and not is_paged(model):
        settings[flags.LAZY_MODE] = "on"
    return settings | dict(room.limits if room else {})


# `exec`: the command and the variables that run a model on this machine. It starts nothing.


@dataclass(frozen=True)
class Launch:
    command: list[str]
    variables: dict[str, str]  # to add to its environment; none if it needs no bridge
    stream: str  # cache, hints or off
    cache_bytes: int


def plan_launch(
    model: ModelPath | Model | None,
    command: str | Sequence[str] = (),
    *,
    stream: str = "auto",
    cache_gib: float | None = None,
    stats: bool = False,
    record: ModelPath | None = None,
) -> Launch:
    """`model=None` leaves the choice of models to the command. With no command, all that llama.cpp
    needs is in the variables."""
    command = shlex.split(command) if isinstance(command, str) else list(map(str, command))
    words, needed = command, True
    if model is None:
        opened = _named_in(Command(words))
    else:
        files_of(opened := find_model(model))  # a missing table file is better reported from here
        words = _with_model(Command(words), opened) if words else []
        needed = is_paged(opened) or words == command  # which may name a paged model
    needed = needed or bool(record and opened and experts_of(opened))
    program = Command(words)
    choice = choose_streaming(opened, program, stream, cache_gib)

    variables: dict[str, str] = {}
    try:
        if needed or choice.mode != "off":
            require_preloadable(words)  # first, as no compiler would help with that
            variables = library.bridge_environment(
                stats=stats, record=record, stream=choice.mode,
                cache_bytes=choice.cache_bytes,
            )  # fmt: skip
    except BridgeError as error:
        if needed or stream != "auto" or cache_gib:
            raise
        log.warning("the experts do not fit, and cannot be streamed: %s", error)
        choice, variables = Streaming("off"), {}
        if opened and (unlazy := _read_whole_for_being_apart(opened)):
            log.warning(
                "llama.cpp will read %s at every start, as the table's shard alone is read "
                "lazily. `ggufkit merge` avoids that",
                format_size(unlazy),
            )
    if record and not variables:
        raise UsageError(
            "--record has no effect on a model with no experts and no paged table", "Leave it out"
        )
    if stats and choice.mode == "off" and model and opened and not is_paged(opened):
        log.warning("--stats needs streamed experts or a paged table, and here is neither")

    settings = program.lacking(choice.settings)
    _explain(choice, arguments.as_flags(settings))
    words, more = program.adding(settings)
    return Launch(words, variables | more, choice.mode, choice.cache_bytes)


def _with_model(command: Command, model: Model) -> list[str]:
    if not (named := command.models()):
        return command.with_model(as_argument(model.path))
    if not any(Path(name).resolve() == model.path.resolve() for name in named):
        log.warning("the command names %s, so it is not given %s", named[-1], model.path)
    return list(command.words)


def _named_in(command: Command) -> Model | None:
    """Whatever is wrong with it is for the program or the bridge to say: -m need not even name a
    model."""
    with contextlib.suppress(GgufkitError, OSError):
        if (name := command.value(arguments.MODEL)) and Path(name).is_file():
            return open_model(Path(name))
    return None


def _read_whole_for_being_apart(model: Model) -> int:
    """On Linux, llama.cpp pre-faults each file that holds no lazy table. The bridge prevents it."""
    if sys.platform != "linux" or is_paged(model) or not (table := model.tensors.get(TABLE)):
        return 0
    return sum(tensor.nbytes for tensor in model.tensors.values() if tensor.path != table.path)


def _explain(choice: Streaming, flags: list[str]) -> None:
    ways = {
        "cache": f"stream through a cache of {format_size(choice.cache_bytes)}",
        "hints": "stream by hints to the page cache",
        "off": "are not streamed",
    }
    if choice.reason:
        log.info("the experts %s: %s", ways[choice.mode], choice.reason)
    if flags:
        log.info("for that, llama.cpp gets %s", shlex.join(flags))
