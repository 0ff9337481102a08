"""What would make a model faster on a machine. Each remedy is costed by planning again with it."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from ggufkit.placement.case import Case, Option
from ggufkit.placement.placement import WORTHWHILE, Placement
from ggufkit.placement.planner import TooLittleRamError, place
from ggufkit.placement.smaller import FOR_SPEED, smaller_quants
from ggufkit.placement.table_remedies import TABLE_REMEDIES
from ggufkit.store.layouts import Layout


@dataclass(frozen=True)
class Remedy:
    id: str
    summary: str
    gain: float  # an estimate: the ratio of tokens per second
    lossy: bool
    commands: list[list[str]]


def remedies(case: Case, now: Placement, local: Layout) -> list[Remedy]:
    """The worthwhile ones, by their gain. But streaming comes first, since it is exact and writes
    nothing, and so does leaving alone a model that waits for nothing. What only trades quality for
    speed comes last."""
    found = []
    holding = _streaming if case.bridge_runs else _pinning
    for options in (holding, smaller_quants, *TABLE_REMEDIES):
        with contextlib.suppress(TooLittleRamError):
            for name, summary, lossy, then, commands, before in options(case, now, local):
                gain = then.gain_over(before or now)
                if gain >= WORTHWHILE:
                    found.append(Remedy(name, summary, gain, lossy, commands))
    if not found:
        return [Remedy("nothing", "Nothing: no change would gain as much as 5%", 1.0, False, [])]
    if all(each.id == FOR_SPEED for each in found):
        summary = "Nothing: it fits, and only a loss of quality would gain as much as 5%"
        found.append(Remedy("nothing", summary, 1.0, False, []))
    return sorted(found, key=lambda r: (r.id != "stream", r.id == FOR_SPEED, -round(r.gain, 2)))


def _streaming(case: Case, now: Placement, local: Layout) -> Iterator[Option]:
    if then := case.streamed:
        summary = "Stream the experts. It is exact, and writes nothing"
        yield Option("stream", summary, False, then, [case.launch(then)])


def _pinning(case: Case, now: Placement, local: Layout) -> Iterator[Option]:
    then = place(case.demand, case.machine, pinned=True)
    pin = ["ggufkit", "pin", case.path, *case.machine.flags, "--layout", case.layout_flag]
    run = case.launch(then)
    yield Option("pin", "Pin the hottest experts", False, then, [[*pin, *case.usage_flags], run])
