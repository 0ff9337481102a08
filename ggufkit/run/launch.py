"""The `exec` command: choosing how to stream a model's experts, and building the command line.

In mode "cache" the bridge reads experts into a cache of its own, with direct I/O. In mode "hints"
it prefetches them into the kernel's page cache. The choice is for the RAM that is available now,
of which room.py says how much is left for experts. Where there is no model file to go by, mode
"auto" leaves the choice to the bridge, as each model is loaded. process.py runs the command.
"""

import contextlib
import logging
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from blake3 import blake3

from ggufkit import hardware, shell, system
from ggufkit.bridge import library
from ggufkit.container.atomic import write_file
from ggufkit.container.header import encode_header
from ggufkit.container.metadata import Value, text, u32
from ggufkit.container.model import Model
from ggufkit.errors import BridgeError, GgufkitError, InputError, ModelError, UsageError
from ggufkit.experts.shape import experts_of, require_experts
from ggufkit.experts.usage import usage_keys
from ggufkit.llamacpp import flags
from ggufkit.llamacpp.flags import Command, Settings
from ggufkit.llamacpp.programs import Installation, installation_of
from ggufkit.llamacpp.survey import DeviceList, list_devices
from ggufkit.plan.machine import DEFAULT_CONTEXT
from ggufkit.plan.placement import Placement, embedded_placement
from ggufkit.run.room import Room, model_named_by, room_for_experts, streaming_settings
from ggufkit.store.locate import AnyPath, find_model
from ggufkit.table.model import files_of, is_paged, unpaged_table
from ggufkit.units import GIB, MIB, as_argument, format_size

_MODES = ("auto", "cache", "hints", "off")
_MIN_CACHE = 16 * MIB  # A smaller estimate of the free RAM is within its own error.
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Launch:
    """A command line and environment that run a model, and the streaming mode that they use."""

    command: list[str]
    variables: dict[str, str]  # to add to its environment; none if it needs no bridge
    stream: str  # cache, hints or off; or auto, if the bridge decides as it loads each model
    cache_bytes: int
    set_aside: dict[str, int] = field(default_factory=dict, compare=False)  # RAM, by purpose


@dataclass(frozen=True)
class _Streaming:
    """The decision on how experts are read, with its reason for the log."""

    mode: str  # cache, hints, off or auto
    reason: str = ""
    cache_bytes: int = 0
    room: Room | None = None  # what the decision rests on, if the model's needs are known


def plan_launch(
    model: AnyPath | Model | None,
    command: str | Sequence[str] = (),
    *,
    stream: str = "auto",
    cache_gib: float | None = None,
    stats: bool = False,
    record: AnyPath | None = None,
    profile: AnyPath | None = None,
) -> Launch:
    """Return the command line and environment variables that run a model here, with the bridge.

    With `model=None`, the command names its own models. With no command, the settings for llama.cpp
    are returned as environment variables instead of flags. `profile` is a profile or a recording,
    by which the cache is filled. The command may be started briefly, to learn what it allocates.
    """
    program = Command(shell.split(command) if isinstance(command, str) else [*map(str, command)])
    needs_bridge = True  # A model that the command names itself may be paged.
    if model is None:
        opened = model_named_by(program, flags.MODEL)
    else:
        opened = find_model(model)
        files_of(opened)  # This raises if a table file is missing.
        if program.argv and not (named := program.models()):
            program = program.with_model(as_argument(opened.path))
            needs_bridge = is_paged(opened) or bool(record and experts_of(opened))
        elif program.argv and opened.path.resolve() not in (Path(n).resolve() for n in named):
            log.warning("the command names %s, so it is not given %s", named[-1], opened.path)
    _check_request(opened, program, stream, cache_gib)
    order = _fill_order_keys(opened, Path(profile), stream) if profile else None
    build, devices, obstacle = _examine(
        program, with_devices=stream != "off" and _has_experts(opened)
    )
    if obstacle and (needs_bridge or cache_gib or stream not in ("auto", "off")):
        raise obstacle
    choice = _choose_streaming(opened, program, devices, stream, cache_gib)
    if obstacle and opened and choice.room and choice.mode != "off":
        _warn_of_no_bridge(opened, choice.room, obstacle)
        choice = _Streaming("off", room=choice.room)

    variables: dict[str, str] = {}
    if needs_bridge or choice.mode != "off":
        variables = library.bridge_environment(
            stats=stats, record=record, stream=choice.mode, cache_bytes=choice.cache_bytes
        )
    if record and not variables:
        cause = "--record has no effect on a model with no experts and no paged table"
        raise UsageError(cause, "Leave it out")
    if stats and choice.mode == "off" and model and opened and not is_paged(opened):
        log.warning("--stats needs streamed experts or a paged table, and here is neither")
    if order and choice.mode == "cache":
        variables["GGUFKIT_FILL_ORDER"] = str(_save_fill_order(order))
    elif order:
        log.warning("--profile fills a cache of experts, and here is none")

    settings = streaming_settings(opened) if choice.mode in ("cache", "hints") else {}
    if room := choice.room:
        settings = room.if_not_streamed if choice.mode == "off" else room.if_streamed
    settings = {
        flag: value
        for flag, value in program.missing(settings).items()
        if build.takes(flag) or flag.recent
    }
    _log_choice(choice, settings)
    argv, more = program.with_settings(settings)
    needs = room.needs | {"experts": room.experts} if room else {}
    return Launch(argv, variables | more, choice.mode, choice.cache_bytes, needs)


def _has_experts(model: Model | None) -> bool:
    with contextlib.suppress(ModelError):
        return bool(model and experts_of(model))
    return False


def _examine(
    command: Command, with_devices: bool
) -> tuple[Installation, DeviceList | None, BridgeError | None]:
    """Return a command's build, its devices, and why it cannot take the bridge, if so.

    Starting a GPU's driver is slow, so a program is asked only what is needed.
    """
    is_known = bool(command.argv and command.generates)
    devices = list_devices(command.launcher) if is_known and with_devices else None
    build = Installation(tuple(command.launcher) or Installation.server)
    if is_known and not (devices and devices.has_bridge):
        build = installation_of(command.launcher) or build
    try:
        if command.argv:
            build.require_bridge()  # first, since installing a compiler would not help
        library.bridge_environment()
    except BridgeError as error:
        return build, devices, error
    return build, devices, None


def _fill_order_keys(model: Model | None, profile: Path, stream: str) -> dict[str, Value]:
    """Return the keys of a GGUF file that gives the bridge a profile's fill order."""
    from ggufkit.calibrate.expert_counts import usage_in  # This imports numba.

    if not model:
        raise UsageError("--profile is of one model", "Name it as MODEL")
    if stream in ("hints", "off"):
        raise UsageError(f"--profile fills a cache, and --stream {stream} has none", "Drop one")
    experts = require_experts(model)
    if not (usage := usage_in(profile, model)):
        remedy = "Make one with `exec --record`, or with `profile --experts`"
        raise InputError(f"{profile} counts no experts", remedy)
    shape = {"block_count": u32(experts.blocks), "expert_count": u32(experts.count)}
    keys = {f"{model.architecture}.{name}": value for name, value in shape.items()}
    return {"general.architecture": text(model.architecture), **keys, **usage_keys(experts, usage)}


def _save_fill_order(keys: dict[str, Value]) -> Path:
    """Write the keys into ggufkit's cache, under a name that follows from their content."""
    data = encode_header(keys, [])
    path = system.cache_folder() / "fill-orders" / f"{blake3(data).hexdigest(8)}.gguf"
    if not path.exists():
        write_file(path, [data], (), force=True, private=True)
    return path


def _warn_of_no_bridge(model: Model, room: Room, error: BridgeError) -> None:
    if room.experts <= room.spare:
        return
    log.warning("the experts do not fit in RAM, and cannot be streamed: %s", error)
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
        "auto": "stream if their model does not fit",
    }
    if choice.reason:
        log.info("the experts %s: %s", ways[choice.mode], choice.reason)
    if settings:
        log.info("llama.cpp gets %s", shell.join(flags.as_arguments(settings)))


def _choose_streaming(
    model: Model | None,
    command: Command,
    devices: DeviceList | None,
    mode: str,
    cache_gib: float | None,
) -> _Streaming:
    """Decide how experts are read. There is no model for llama-server's router, or with -hf."""
    size = int((cache_gib or 0) * GIB)
    mode = "cache" if size else mode
    if mode == "off":
        return _Streaming("off")
    if not model and mode == "auto":
        return _without_a_model(command)
    if not model:
        return _Streaming(mode, "as asked", size)
    try:
        if not experts_of(model):
            return _Streaming("off")
        return _fit_to_memory(model, command, devices, mode, size)
    except ModelError as error:  # llama.cpp may accept metadata that ggufkit does not understand.
        if mode != "auto":
            raise
        return _Streaming("off", f"their needs are unknown: {error}")


def _without_a_model(command: Command) -> _Streaming:
    """Resolve mode "auto" for a command that finds its own models."""
    if not command.generates:  # Another program may fork, and the cache cannot follow that.
        return _Streaming("off")
    if flag := command.whole_load_flag():
        return _Streaming("off", f"{flag} forbids it")
    if obstacle := _obstacle_in(command):
        return _Streaming("hints", obstacle)
    return _Streaming("auto", "the bridge decides as llama.cpp loads it")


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
    if mode != "hints" and (obstacle := _obstacle_in(command)):
        raise UsageError(obstacle, "Use --stream hints with it")


def _fit_to_memory(
    model: Model, command: Command, devices: DeviceList | None, mode: str, asked: int
) -> _Streaming:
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
    whole = command.whole_load_flag()  # With it, a survey would read every weight.
    room = room_for_experts(model, command, None if whole else devices, available or 0, context)
    experts, free, reason = format_size(room.experts), format_size(room.available), "as asked"
    if mode == "auto":
        if room.fits:
            reason = f"they fit: {experts} of them are for RAM, and {free} is available"
            return _Streaming("off", reason, room=room)
        if not room.experts:
            log.warning(f"{free} is available, and llama.cpp needs {room.describe_needs()}")
            return _Streaming("off", "they are all on a GPU. --cpu-moe would change that", 0, room)
        verb = "do not" if room.is_certain else "may not"
        reason = f"{experts} of them {verb} fit in the {free} available"
        if whole:
            return _Streaming("off", f"{whole} forbids it, although {reason}", room=room)
        if obstacle := _obstacle_in(command) or _obstacle_to_cache(model, room):
            mode, reason = "hints", f"{reason}, and {obstacle}"
    if mode == "hints":
        return _Streaming("hints", reason, room=room)
    size, origin = _cache_size(room, plan, asked)
    return _Streaming("cache", f"{reason}. The size is {origin}", size, room)


def _cache_size(room: Room, plan: Placement | None, asked: int) -> tuple[int, str]:
    """Return the cache's size in bytes, and a phrase for the log on where that size came from."""
    left, needs = format_size(room.for_cache), room.describe_needs()
    if asked:
        if room.available and min(asked, room.experts) > room.for_cache:
            log.warning(f"there seems to be room for only {left}. The cache will take what is free")
        return asked, "that of --cache-gib"
    if plan and plan.is_cold("experts") and 0 < plan.ram["experts"] <= room.for_cache:
        ram = format_size(plan.machine.ram)
        return plan.ram["experts"], f"the plan's for {ram}; there is room for {left}"
    if not room.for_cache:
        free = format_size(room.available)
        cause = f"of the {free} available, nothing is left for a cache after {needs}"
        raise UsageError(cause, "Lower -c, close other programs, or use --stream hints")
    if 0 < room.experts <= room.for_cache:
        return room.experts, f"enough for all of them, beside {needs}"
    return room.for_cache, f"what is left after {needs}"


def _obstacle_in(command: Command) -> str | None:
    """Return why a command's flags rule out the bridge's cache; or None if they do not."""
    bypassed = command.number(flags.GPU_CACHE)
    return "--moe-cache-mib reads experts past the cache" if bypassed else None


def _obstacle_to_cache(model: Model, room: Room) -> str | None:
    """Return why this machine cannot cache a model's experts; or None if it can."""
    if room.for_cache < min(_MIN_CACHE, room.experts):
        return f"nothing is left for a cache after {room.describe_needs()}"
    for shard in model.shards:
        if shard.tensors and not system.supports_direct_io(shard.path):
            return f"the file system of {shard.path} makes no direct reads"
    return None
