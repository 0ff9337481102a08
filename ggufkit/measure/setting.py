"""What models are planned in: a machine, its llama.cpp, and any expert counts."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

from ggufkit.bridge.build import obstacle
from ggufkit.bridge.installed import Engine
from ggufkit.bridge.launch import require_preloadable
from ggufkit.container.model import Model
from ggufkit.errors import BridgeError
from ggufkit.ngram.curve import table_of
from ggufkit.ngram.profile import read_profile
from ggufkit.placement.case import Case
from ggufkit.placement.demand import model_demand
from ggufkit.placement.machine import Machine
from ggufkit.profiling.expert_counts import usage_for_plan
from ggufkit.store.locate import ModelPath
from ggufkit.units import as_argument


@dataclass(frozen=True)
class Setting:
    """All of a case but the model."""

    machine: Machine
    layout_flag: str
    profile: ModelPath | None
    imatrix: ModelPath | None
    engine: Engine

    def case(self, model: Model) -> Case:
        profile, imatrix = self.profile, self.imatrix
        demand = model_demand(model, usage_for_plan(model, profile, imatrix), self.machine.context)
        given = (("--profile", profile), ("--imatrix", imatrix))
        flags = tuple(word for flag, path in given if path for word in (flag, as_argument(path)))
        runs = not against_the_bridge(self.engine)
        case = Case(model, demand, self.machine, self.layout_flag, flags, *table_of(model), runs)
        if profile and (measured := read_profile(Path(profile)).measured):
            case = replace(case, sensitivities=measured.require_fit(model, profile).sensitivities)
        return replace(case, engine=self.engine, home=os.path.expanduser("~"))


def against_the_bridge(engine: Engine) -> str | None:
    try:
        require_preloadable(engine.server)
    except BridgeError as error:
        return str(error)
    return obstacle()


def against_the_architecture(case: Case) -> str | None:
    if case.engine.lacks(name := case.model.architecture):
        return f"{case.engine.path} lacks the architecture {name}. Install a newer llama.cpp"
    return None
