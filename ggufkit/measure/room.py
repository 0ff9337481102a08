"""How much memory a llama.cpp command leaves for experts, out of what is available now."""

import os
from dataclasses import dataclass

from ggufkit import graphics
from ggufkit.bridge import arguments
from ggufkit.bridge.arguments import Command, Option
from ggufkit.container.model import Model
from ggufkit.placement.demand import Demand, model_demand
from ggufkit.placement.expert_misses import misses_of
from ggufkit.placement.gpu import offload
from ggufkit.placement.planner import needs_in_ram
from ggufkit.placement.server import CHECKPOINTS, LEAST_CHECKPOINTS, PROMPT_CACHE_MIB, SLOTS
from ggufkit.units import MIB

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
    limits: dict[Option, int]  # that hold the command to these figures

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
    given, parts = command.number(arguments.CONTEXT), max(command.number(arguments.SLOTS) or 0, 0)
    # Slots that the user asks for divide the context, and the default ones share it.
    context = min(usual_context, trained) * max(parts, 1) if given is None else given or trained
    slots = parts or (SLOTS if command.serves else 1)
    demand = model_demand(model, None, context, slots)
    gpu = offload(demand, [] if command.value(arguments.DEVICES) == "none" else graphics.cards())
    if command.number(arguments.GPU_LAYERS) == 0:
        fixed, cpu_layers = needs_in_ram(demand, offload(demand, [])), demand.layers
    else:
        fixed, cpu_layers = needs_in_ram(demand, gpu), _cpu_layers(demand, command)
    misses = demand.experts and misses_of(
        demand.experts, None, max(cpu_layers, gpu.cpu_expert_layers)
    )
    companions = (command.value(option) for option in arguments.COMPANIONS)
    needs = {
        "dense weights": fixed["dense"],
        "the context": fixed["context"],
        "the table": fixed["table"],
        "other files": sum(os.path.getsize(p) for p in companions if p and os.path.isfile(p)),
        "buffers and a margin": _BUFFERS + available // _ONE_IN,
    }
    limits = {arguments.CONTEXT: context} if command.generates else {}
    more = {"prompts on the GPU": misses.largest_layer} if misses and gpu.layers else {}
    if command.serves:
        more["the server's caches"], own = _server_caches(demand, command, available, slots)
        limits |= own
    return Room(available, int(misses.footprint[-1]) if misses else 0, needs, more, limits)


def _cpu_layers(demand: Demand, command: Command) -> int:
    """The blocks whose experts the command itself keeps on the CPU."""
    if command.value(arguments.CPU_EXPERTS):
        return demand.layers
    return command.number(arguments.CPU_EXPERT_LAYERS) or 0


def _server_caches(
    demand: Demand, command: Command, available: int, slots: int
) -> tuple[int, dict[Option, int]]:
    """The most that they take. Left to itself, llama-server would give them 8 GiB and more."""
    share = available // _ONE_IN
    if (prompts := command.number(arguments.PROMPT_CACHE)) is None:
        prompts = min(share // MIB, PROMPT_CACHE_MIB)
    limits = {arguments.PROMPT_CACHE: prompts}
    size = (prompts if prompts >= 0 else PROMPT_CACHE_MIB) * MIB
    if each := slots * demand.checkpoint:
        if (count := command.number(arguments.CHECKPOINTS)) is None:
            count = min(max(share // each, LEAST_CHECKPOINTS), CHECKPOINTS)
        limits[arguments.CHECKPOINTS] = count
        size += count * each
    return size, limits
