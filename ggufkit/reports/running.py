"""The cards on running a model: its speed on a machine, its launch line and the remedies."""

import contextlib
import logging
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import Any

from ggufkit.container.model import Model
from ggufkit.errors import GgufkitError
from ggufkit.plan import placement as wording
from ggufkit.plan.advice import Advice, advise
from ggufkit.plan.machine import Machine
from ggufkit.plan.placement import Placement
from ggufkit.plan.planner import TooLittleRamError, embedded_machine
from ggufkit.plan.remedies import Remedy
from ggufkit.reports.cards import Card, Instruction
from ggufkit.store.presets import load_layout
from ggufkit.units import GIB

_OF_A_DRIVE = ("latency_ms", "queue_depth", "bandwidth_mb_s")
log = logging.getLogger(__name__)


def split_for(model: Model) -> dict[str, Any]:
    """The machine that the model was split for, as the options of `advise`."""
    if not (machine := embedded_machine(model)):
        return {}
    return {
        "ram_gib": machine.ram / GIB,
        "vram_gib": [size / GIB for size in machine.gpus] or 0,
        "reserve_gib": None if machine.reserve is None else machine.reserve / GIB,
        "ctx": machine.context,
        "unified": machine.unified,
        "layout": _layout_flag(model, machine),
        **{name: getattr(machine.layout, name) for name in machine.stated},
    }


def _layout_flag(model: Model, machine: Machine) -> str | None:
    """A command can only name a drive, and one of the user's own may be nowhere to be found."""
    layout = machine.layout
    with contextlib.suppress(GgufkitError, OSError):
        preset = load_layout(layout.name)
        if all(getattr(preset, name) == getattr(layout, name) for name in _OF_A_DRIVE):
            return layout.name
    log.info(
        "%s was split for a drive that is no preset, so the report is for the one that it lies "
        "on. Name another with --layout",
        model.path,
    )
    return None


def advice_for(model: Model, options: Mapping[str, Any]) -> Advice | Instruction:
    """A step says why the model cannot run there, and what would."""
    try:
        return advise(model, **options)
    except TooLittleRamError as error:
        words, program, rest = str(error).partition(": ggufkit ")
        return (
            Instruction(f"{words}:", [f"ggufkit {rest}"]) if program else Instruction(f"{words}.")
        )


def machine_in_words(machine: Machine) -> str:
    return wording.machine_in_words(asdict(machine))


def speed(placement: Placement) -> str:
    """In tokens per second."""
    return wording.range_in_words(placement.forecast.to_json())


def how_to_run(advice: Advice | Instruction) -> Iterator[Card]:
    if isinstance(advice, Instruction):
        yield Card("It does not fit", "", steps=[advice])
        return
    now = advice.placement
    caption = f"With {machine_in_words(now.machine)}, an estimated {speed(now)} tokens per second"
    caption += f", or {speed(advice.streaming)} streamed." if advice.streaming else "."
    plans = (each.to_json() for each in (now, advice.streaming) if each)
    caption += f" {wording.assumptions_in_words(*plans)}"
    if (bottleneck := now.forecast.bottleneck) != "neither":
        caption += f" The bottleneck is reading the {bottleneck} from storage."
    worthwhile = any(remedy.id != "nothing" for remedy in advice.remedies)
    caption += " No change would gain as much as 5%." * (not worthwhile)
    yield Card("Run it", caption, steps=[launch_step(advice)])
    if worthwhile:
        steps = list(map(remedy_step, advice.remedies))
        yield Card("Remedies", "Each by itself, with its estimated gain.", steps=steps)


def launch_step(advice: Advice) -> Instruction:
    return Instruction("As it is:", [shlex.join(advice.launch)])


def remedy_step(remedy: Remedy) -> Instruction:
    words = remedy.summary + (":" if remedy.commands else ".")
    tags = f"{remedy.gain:.2f}x", "lossy" if remedy.lossy else "exact"
    return Instruction(
        words, list(map(shlex.join, remedy.commands)), tags * (remedy.id != "nothing")
    )
