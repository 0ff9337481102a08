"""Choosing how `exec` streams a model's experts: by a cache, by hints, or not at all."""

import logging
from dataclasses import dataclass, field

from ggufkit import hardware, system
from ggufkit.bridge import arguments
from ggufkit.bridge.arguments import Command, Option
from ggufkit.container.model import Model
from ggufkit.container.roles import TABLE
from ggufkit.errors import GgufkitError, ModelError, UsageError
from ggufkit.experts.shape import experts_of, require_experts
from ggufkit.measure.room import Room, room_for
from ggufkit.ngram.paged import is_paged
from ggufkit.placement.embedded import embedded_placement
from ggufkit.placement.machine import DEFAULT_CONTEXT
from ggufkit.placement.placement import Placement
from ggufkit.units import GIB, MIB, format_size

MODES = ("auto", "cache", "hints", "off")
_LEAST_CACHE = 16 * MIB  # below this, the estimate of the room says nothing
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Streaming:
    mode: str  # cache, hints or off
    reason: str = ""
    cache_bytes: int = 0
    settings: dict[Option, object] = field(default_factory=dict)  # that llama.cpp needs for it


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
        raise UsageError(f"--cache-gib sizes a cache, and --stream {mode} has none. Drop one")
    if cache_gib is not None and not 1 <= cache_gib * GIB < 1 << 62:
        raise UsageError(f"--cache-gib {cache_gib:g} is no size. For no cache, use --stream hints")
    if mode == "cache" and cache_gib is None and not model:
        raise UsageError("without MODEL there is nothing to size a cache by. Give --cache-gib")
    if mode in ("auto", "off") and cache_gib is None:
        return
    if model:
        require_experts(model)
    if flag := command.loads_whole():
        raise UsageError(f"{flag} reads every expert at the start, so none can stream. Drop it")
    if mode != "hints" and command.number(arguments.GPU_CACHE):
        raise UsageError("--moe-cache-mib reads experts past the cache. Use --stream hints with it")


def _for_model(model: Model, command: Command, mode: str, size: int | None) -> Streaming:
    if not experts_of(model):
        return Streaming("off")
    if (available := hardware.available_ram()) is None:
        if mode == "auto" and not size:
            return Streaming("off", "this system does not say how much memory is available")
        if mode == "cache" and not size:
            raise UsageError("this system does not say how much memory is free. Give --cache-gib")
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
    if command.number(arguments.GPU_CACHE):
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
            f"{_spending(room)}. Lower -c, close other programs, or use --stream hints"
        )
    return room.for_cache, f"The size is what is left after {_spending(room)}"


def _settings(model: Model | None, room: Room | None) -> dict[Option, object]:
    # Repacking copies weights into private memory, and an older build's warm-up uses every expert.
    settings: dict[Option, object] = {
        arguments.NO_REPACK: "", arguments.NO_WARMUP: "", arguments.LOAD_MODE: "mmap",
    }  # fmt: skip
    if model and TABLE in model.tensors and not is_paged(model):
        settings[arguments.LAZY_MODE] = "on"
    return settings | dict(room.limits if room else {})
