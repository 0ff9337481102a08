"""The plan that `split --ram-gib` keeps in a model's keys."""

import json
import logging
from dataclasses import replace
from typing import Annotated, Any, Literal

import msgspec

from ggufkit.container.model import Model
from ggufkit.container.roles import PLAN_KEY
from ggufkit.container.values import Value, text
from ggufkit.errors import InputError
from ggufkit.experts.embedded import embedded_usage
from ggufkit.placement.demand import model_demand
from ggufkit.placement.machine import Machine
from ggufkit.placement.placement import Placement
from ggufkit.placement.planner import TooLittleRamError, best_placement
from ggufkit.store.layouts import CUSTOM, layout_from
from ggufkit.units import format_size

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
            raise InputError(f"{origin} is in version {plan['version']}. Upgrade ggufkit")
        m = msgspec.convert(plan["machine"], _Machine)
        return Machine(
            m.ram, layout_from(origin, m.layout), m.vram, m.reserve, m.context,
            cards=m.cards, unified=m.unified, stated=m.stated,
        )  # fmt: skip
    except (ValueError, TypeError, KeyError, RecursionError, msgspec.ValidationError):
        raise InputError(f"{origin} is damaged. Run `ggufkit split --ram-gib` again") from None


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
