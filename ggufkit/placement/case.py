"""What a remedy is sought for, and what a search for one yields."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from ggufkit.bridge.installed import Engine
from ggufkit.container.model import Model
from ggufkit.ngram.curve import ReadCurve
from ggufkit.ngram.format import Paging
from ggufkit.placement.demand import Demand
from ggufkit.placement.launch_line import launch_line
from ggufkit.placement.machine import Machine
from ggufkit.placement.placement import Placement
from ggufkit.placement.planner import place
from ggufkit.placement.tables import HashedTable, hashed_table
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
    engine: Engine = Engine()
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
