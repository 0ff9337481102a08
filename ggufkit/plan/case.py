"""What a remedy is sought for, and what a search for one yields."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from ggufkit.container.model import Model
from ggufkit.llamacpp.programs import Installation
from ggufkit.plan.demand import Demand, HashedTable, hashed_table
from ggufkit.plan.launch_line import launch_line
from ggufkit.plan.machine import Machine
from ggufkit.plan.placement import Placement
from ggufkit.plan.planner import place
from ggufkit.table.format import Paging
from ggufkit.table.paged import ReadCurve
from ggufkit.units import as_argument


@dataclass(frozen=True)
class Case:
    """A model on a machine, as it is now."""

    model: Model
    demand: Demand
    machine: Machine
    layout_flag: str  # what --layout is given for this machine
    usage_flags: tuple[str, ...] = ()  # where the expert counts came from, if not the model
    paging: Paging | None = None
    curve: ReadCurve | None = None
    bridge_runs: bool = True
    sensitivities: dict[str, float] | None = None  # if a profile has measured ones
    engine: Installation = Installation()
    home: str = "."  # the folder that is likeliest to be on a local drive

    @property
    def path(self) -> str:
        return as_argument(self.model.path)

    @cached_property
    def streamed(self) -> Placement | None:
        """None if the experts fit, or the bridge cannot run here."""
        if not self.bridge_runs:
            return None
        then = place(self.demand, self.machine, pinned=False, streamed=True)
        return then if then.is_cold("experts") else None

    @cached_property
    def table(self) -> HashedTable | None:
        return hashed_table(self.model, self.paging, self.curve)

    @property
    def weighted(self) -> bool:
        """Whether `usage_flags` also give the importance of columns."""
        return "--imatrix" in self.usage_flags or bool(self.sensitivities)

    def launch(self, placement: Placement) -> list[str]:
        return launch_line(placement, self.path, bool(self.paging), self.engine)

    def split(self, *options: str) -> list[str]:
        flags = [*self.machine.flags, "--layout", self.layout_flag, *self.usage_flags]
        return ["ggufkit", "split", self.path, *flags, *options]


class Option(NamedTuple):
    """A remedy whose gain is yet to be judged."""

    id: str
    summary: str
    lossy: bool
    then: Placement
    commands: list[list[str]]
    before: Placement | None = None  # what it is compared with, if not stock llama.cpp
