"""The plan that `split --ram-gib` keeps in a model's keys."""

import json

from ggufkit.container.model import Model
from ggufkit.container.roles import PLAN_KEY
from ggufkit.container.values import Value, text
from ggufkit.errors import InputError
from ggufkit.experts.embedded import embedded_usage
from ggufkit.placement.demand import (
    model_demand,
)
from ggufkit.placement.machine import Machine
from ggufkit.placement.placement import Placement
from ggufkit.placement.planner import TooLittleRamError, best_placement
from ggufkit.store.layouts import layout_from

VERSION = 1


def plan_keys(placement: Placement) -> dict[str, Value]:
    return {PLAN_KEY: text(json.dumps({"version": VERSION, **placement.to_json()}))}


def embedded_machine(model: Model) -> Machine | None:
    """The machine that the model was split for."""
    if PLAN_KEY not in model.metadata:
        return None
    origin = f"the plan embedded in {model.path}"
    try:
        plan = json.loads(model.keys.text(PLAN_KEY))
        if plan["version"] != VERSION:
            raise InputError(f"{origin} is in version {plan['version']}. Upgrade ggufkit")
        facts = plan["machine"]
        ram, vram, context = (int(facts[name]) for name in ("ram", "vram", "context"))
        reserve = None if facts["reserve"] is None else int(facts["reserve"])
        if not all(0 <= size < 1 << 52 for size in (ram, vram, context, reserve or 0)):
            raise ValueError
        return Machine(ram, layout_from(origin, facts["layout"]), vram, reserve, context)
    except (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError):
        raise InputError(f"{origin} is damaged. Run `ggufkit split --ram-gib` again") from None


def embedded_placement(model: Model) -> Placement | None:
    """Planned afresh for the embedded machine, so that no stored figure has to be trusted."""
    if not (machine := embedded_machine(model)):
        return None
    try:
        return best_placement(model_demand(model, embedded_usage(model), machine.context), machine)
    except TooLittleRamError as error:
        raise InputError(f"the plan embedded in {model.path} does not fit it: {error}") from None
