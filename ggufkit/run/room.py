"""How much of the available RAM a llama.cpp command leaves for a model's experts.

The program is asked what it will allocate. If it cannot say, that is estimated from the model's
header, with the planner's memory budget and no help from a GPU.
"""

import contextlib
import logging
from dataclasses import dataclass
from pathlib import Path

from ggufkit import shell
from ggufkit.container.model import Model, open_model
from ggufkit.errors import GgufkitError
from ggufkit.experts.shape import experts_of
from ggufkit.llamacpp import flags, server, survey
from ggufkit.llamacpp.context import context_bytes
from ggufkit.llamacpp.flags import Command, Flag, Settings
from ggufkit.plan.machine import SERVER_SHARE, Machine
from ggufkit.plan.memory import (
    Demand,
    MemoryBudget,
    describe_needs,
    memory_budget,
    model_demand,
    offload,
)
from ggufkit.presets import DriveLayout
from ggufkit.table.model import unpaged_table
from ggufkit.units import MIB

_PROGRAM = 128 * MIB  # llama.cpp's code, its vocabulary and its other small allocations
_GPU_DRIVER = 512 * MIB  # an allowance for the RAM that a GPU's driver takes
_MARGIN = 32  # 1/32 of the available RAM is left to the system.
_DOUBT = 2  # Experts fit by an estimate only if they would with this many times the needs.
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Room:
    """A command's uses of the available RAM, in bytes, and the flags that hold it to them."""

    available: int
    experts: int  # the size of those in RAM that can be streamed
    needs: dict[str, int]  # the other uses, by purpose
    is_certain: bool  # whether llama.cpp itself gave the figures
    fits: bool  # whether the experts surely do. A wrong yes would get the process killed.
    for_prompts: int  # the page cache through which a GPU reads a layer of streamed experts
    if_streamed: Settings
    if_not_streamed: Settings

    @property
    def spare(self) -> int:
        return self.available - sum(self.needs.values())

    @property
    def for_cache(self) -> int:
        return max(self.spare - self.for_prompts, 0)

    def describe_needs(self) -> str:
        return describe_needs(self.needs | {"prompts on the GPU": self.for_prompts})


def streaming_settings(model: Model | None) -> Settings:
    """Return the flags that leave the experts in their files."""
    stock_table = bool(model and unpaged_table(model))
    settings = server.mmap_settings(experts=True, table=True, stock_table=stock_table)
    return settings | {flags.NO_WARMUP: True}  # An older build's warm-up reads every expert.


def model_named_by(command: Command, flag: Flag) -> Model | None:
    """Open the model that a flag names, or return None and let the program report the error."""
    with contextlib.suppress(GgufkitError, OSError):
        if (name := command.value(flag)) and Path(name).is_file():
            return open_model(Path(name))
    return None


def room_for_experts(
    model: Model,
    command: Command,
    devices: survey.DeviceList | None,
    available: int,
    default_context: int,
) -> Room:
    """Budget a command, whose own settings take precedence. `devices` are its program's."""
    context = _context_of(model, command, default_context)
    demand = model_demand(model, None, context, command.slots or 1)
    machine = Machine(available, DriveLayout("unused"), (), 0, context)
    estimate = memory_budget(demand, machine, offload(demand, ()))
    assert estimate.experts
    experts, stored = int(estimate.experts.footprint[-1]), int(estimate.experts.held[-1])

    # Without -c, llama.cpp takes the trained context, or as much of it as its devices hold.
    fixed: Settings = {flags.CONTEXT: context} if command.generates else {}
    share = available // SERVER_SHARE
    roomy = share + max(estimate.spare - experts - share, 0) // _DOUBT
    slots = server.server_limits(roomy, demand.extra_slots, demand.checkpoint, command).slots
    if command.serves and not command.slots and slots != server.SLOTS:
        fixed[flags.SLOTS] = slots
    streamed = streaming_settings(model) | fixed
    if devices and devices.is_unified and not command.places_experts:
        streamed[flags.CPU_EXPERTS] = True  # The GPU's copy would be in the same RAM.

    needs = {"table": estimate.needs["table"], "a margin": _PROGRAM + available // _MARGIN}
    if found := devices and devices.has_bridge and _survey(command, streamed):
        needs |= {"dense": found.weights, "context": found.context, "compute": found.compute}
        needs["a margin"] += _GPU_DRIVER if found.gpu else 0
        # The model takes the whole cache, so a draft's experts must fit in the page cache.
        drafts = min(_expert_bytes_of_draft(command), max(found.experts - stored, 0))
        needs["dense"] += drafts
        experts = (found.experts - drafts) * experts // stored
    else:
        needs |= _estimated_needs(estimate, command, context)
        if command.serves and not command.slots and slots == server.SLOTS:
            needs["context"] += demand.extra_slots

    least, most = Settings(), Settings()
    if command.serves:
        spare = available - sum(needs.values()) - experts
        least, needs["the server's caches"] = _caches(demand, command, slots, share)
        most, _ = _caches(demand, command, slots, max(share, spare // (1 if found else _DOUBT)))
        most = {flag: value for flag, value in most.items() if value != server.DEFAULTS[flag]}
    at_most = sum(needs.values()) + experts
    if not (command.generates or command.number(flags.CONTEXT)):  # Its context cannot be set.
        at_most += sum(context_bytes(model, model.parameters.integer("context_length", context)))
    fits = at_most * (1 if found else _DOUBT) <= available
    if fits and (table := unpaged_table(model)) and at_most + table.nbytes > available:
        most |= server.mmap_settings(experts=False, table=True, stock_table=True)
    return Room(
        available=available,
        experts=experts,
        needs=needs,
        is_certain=bool(found),
        fits=fits,
        for_prompts=estimate.experts.largest_layer if devices and devices.devices else 0,
        if_streamed=streamed | least,
        if_not_streamed=fixed | most,
    )


def _expert_bytes_of_draft(command: Command) -> int:
    """Return the size of the experts of a draft model, such as a separate MTP block."""
    draft = model_named_by(command, flags.DRAFT_MODEL)
    with contextlib.suppress(GgufkitError):
        if draft and (experts := experts_of(draft)):
            return experts.nbytes
    return 0


def _estimated_needs(estimate: MemoryBudget, command: Command, context: int) -> dict[str, int]:
    """Return the needs that follow from headers, and warn of options that may add to them."""
    needs = {name: estimate.needs[name] for name in ("dense", "context")}
    if draft := model_named_by(command, flags.DRAFT_MODEL):
        needs["context"] += sum(context_bytes(draft, context))
    if command.argv and command.generates and (unknown := command.unknown_options()):
        log.warning(
            f"{command.argv[0]} did not say what it will allocate. The estimate in its place takes "
            f"no account of: {shell.join(unknown)}"
        )
    return needs | {"other files": command.other_files_size()}


def _context_of(model: Model, command: Command, default: int) -> int:
    trained = model.parameters.integer("context_length", default)
    if (context := command.number(flags.CONTEXT)) is None:
        # An explicit --parallel divides the context between slots, while default slots share it.
        context = min(default, trained) * (command.slots or 1)
    return context or trained


def _survey(command: Command, settings: Settings) -> survey.Allocation | None:
    argv, variables = command.with_settings(command.missing(settings))
    return survey.allocation_of(Command(argv), variables)


def _caches(demand: Demand, command: Command, slots: int, room: int) -> tuple[Settings, int]:
    """Return the limits on the server's checkpoints and prompt cache, and the bytes they take."""
    with_slots = Command([*command.argv, flags.SLOTS.name, str(slots)] if command.argv else [])
    limits = server.server_limits(room, 0, demand.checkpoint, with_slots)
    settings: Settings = {flags.CHECKPOINTS: limits.checkpoints} if demand.checkpoint else {}
    return settings | {flags.PROMPT_CACHE: limits.prompt_cache_mib}, limits.size
