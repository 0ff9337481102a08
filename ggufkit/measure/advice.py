"""`plan`: the bottleneck of a model on a machine, and the remedies in order. It writes nothing."""

import logging
import math
import shlex
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from ggufkit.bridge.build import obstacle
from ggufkit.bridge.installed import Engine, installed_engine
from ggufkit.bridge.launch import require_preloadable
from ggufkit.container.model import Model
from ggufkit.container.roles import TABLE
from ggufkit.container.uses import use_of
from ggufkit.errors import BridgeError, ModelError, UsageError
from ggufkit.measure import detection
from ggufkit.ngram.curve import table_of
from ggufkit.ngram.geometry import rows_per_token
from ggufkit.ngram.paged import files_of, headers_of
from ggufkit.ngram.profile import read_profile
from ggufkit.placement.assumptions import note_assumptions
from ggufkit.placement.case import Case
from ggufkit.placement.demand import model_demand, paged_table
from ggufkit.placement.machine import Cards, Details, Machine
from ggufkit.placement.placement import Placement
from ggufkit.placement.planner import TooLittleRamError, place
from ggufkit.placement.ranking import Candidate, likely_loss, ranked
from ggufkit.placement.remedies import Remedy, remedies
from ggufkit.placement.smaller import quant_that_runs
from ggufkit.placement.suitability import obstacle_to_planning, require_plannable
from ggufkit.profiling.expert_counts import find_usage
from ggufkit.store.browse import Entry, Target, browse
from ggufkit.store.layouts import load_layout
from ggufkit.store.locate import ModelPath
from ggufkit.units import as_argument, format_size

_ALIKE = 1.1  # the most by which the weights of one model's quants differ in number
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Advice:
    model: str  # for one on a server, its path after the download
    placement: Placement  # of the model as it is, in stock llama.cpp
    launch: list[str]
    remedies: list[Remedy]
    streaming: Placement | None = None  # through `exec`, where the experts do not fit
    download: list[str] = field(default_factory=list)  # a command, if one is needed
    ranking: list[Candidate] = field(default_factory=list)  # of several; the rest is the first's

    def to_json(self) -> dict[str, Any]:
        return {
            "version": 1,
            "model": self.model,
            **self.placement.to_json(),
            "streaming": self.streaming and self.streaming.to_json(),
            "launch": self.launch,
            "remedies": list(map(asdict, self.remedies)),
            "download": self.download,
            "ranking": [each.to_json() for each in self.ranking],
        }


def advise(
    model: Target = None,
    *,
    ram_gib: float | None = None,
    vram_gib: Cards | None = None,
    unified: bool = False,
    ram_gb_s: float | None = None,
    vram_gb_s: float | None = None,
    reserve_gib: float | None = None,
    ctx: int | None = None,
    layout: ModelPath | None = None,
    profile: ModelPath | None = None,
    imatrix: ModelPath | None = None,
) -> Advice:
    """What is not given of the machine is read from this one.

    `model` may be an address or an unfinished download, too. Several, as in a repository, a folder
    or a list, are ranked, and the advice is for the best.
    """
    entries = browse(model)
    first = next((each.found for each in entries if isinstance(each.found, Model)), None)
    first = first or entries[0].model
    if len(entries) == 1:
        require_plannable(first)
    details = Details(vram_gib, reserve_gib, ctx, unified, ram_gb_s, vram_gb_s)
    setting = _Setting(*detection.this_machine(first, ram_gib, details, layout), profile, imatrix)
    if len(entries) == 1:
        return _advise(setting.case(first))
    models = {each.name: each.found for each in entries if isinstance(each.found, Model)}
    _note_strangers(list(models.values()))
    ranking = ranked([_candidate(each, setting) for each in entries])
    if not ranking[0].placement:
        nearest = next((each for each in ranking if each.size), ranking[0])
        raise UsageError(
            f"none of the {len(ranking)} models runs. {nearest.name}: {nearest.problem}"
        )
    require_plannable(best := models[ranking[0].name])
    return replace(_advise(setting.case(best)), ranking=ranking)


@dataclass(frozen=True)
class _Setting:
    """All of a case but the model."""

    machine: Machine
    layout_flag: str
    profile: ModelPath | None
    imatrix: ModelPath | None
    engine: Engine = field(default_factory=installed_engine)

    def case(self, model: Model) -> Case:
        profile, imatrix = self.profile, self.imatrix
        demand = model_demand(model, find_usage(model, profile, imatrix), self.machine.context)
        given = (("--profile", profile), ("--imatrix", imatrix))
        flags = tuple(word for flag, path in given if path for word in (flag, as_argument(path)))
        runs = not _against_the_bridge(self.engine)
        case = Case(model, demand, self.machine, self.layout_flag, flags, *table_of(model), runs)
        if profile and (measured := read_profile(Path(profile)).measured):
            case = replace(case, sensitivities=measured.require_fit(model, profile).sensitivities)
        return replace(case, engine=self.engine)


def _against_the_bridge(engine: Engine) -> str | None:
    try:
        require_preloadable(engine.server)
    except BridgeError as error:
        return str(error)
    return obstacle()


def _advise(case: Case) -> Advice:
    model = case.model
    try:
        now = place(case.demand, case.machine, pinned=False)
    except TooLittleRamError as error:
        raise TooLittleRamError(f"{model.path}: {error}{_way_out(case)}") from None
    note_assumptions(case.demand, now)
    if not case.bridge_runs and (case.paging or now.is_cold("experts")):
        loss = "this paged model will not run" if case.paging else "the experts cannot be streamed"
        log.warning("%s here: %s", loss, _against_the_bridge(case.engine))
    found = remedies(case, now, load_layout("nvme"))
    download = model.shelf.download(files_of(model))
    return Advice(str(model.path), now, case.launch(now), found, case.streamed, download)


def _candidate(entry: Entry, setting: _Setting) -> Candidate:
    """What is wrong with one model must not hide the others."""
    candidate = Candidate(entry.name)
    try:
        case = setting.case(model := entry.model)
        size = sum(header.file_size for header in headers_of(model))
        loss = likely_loss(model, case.paging.cold_type if case.paging else None)
        candidate = replace(candidate, size=size, loss=loss)
        if problem := _against_running(case):
            return replace(candidate, problem=problem)
        plan = case.streamed or place(case.demand, case.machine, pinned=False)
    except (ModelError, TooLittleRamError) as error:
        return replace(candidate, problem=str(error))
    return replace(candidate, placement=plan)


def _against_running(case: Case) -> str | None:
    if types := use_of(case.model).fork_types:
        return f"stock llama.cpp cannot load its {' and '.join(types)}"
    if case.paging and not case.bridge_runs:
        return f"it is paged, and {_against_the_bridge(case.engine)}"
    return obstacle_to_planning(case.model)


def _note_strangers(models: list[Model]) -> None:
    counts = [
        sum(math.prod(t.shape) for t in model.tensors.values() if t.name != TABLE)
        for model in models
    ]
    if max(counts) > _ALIKE * min(counts) or len({model.architecture for model in models}) > 1:
        log.warning("these are not all quants of one model, so their losses do not compare")


def _way_out(case: Case) -> str:
    if case.paging and case.curve:
        movable = paged_table(case.paging, rows_per_token(case.model), case.curve)
        try:
            place(replace(case.demand, table=movable), case.machine, pinned=False)
        except TooLittleRamError:
            pass
        else:
            return f". A smaller hot file would fit: {shlex.join(case.split())}"
    if quant := quant_that_runs(case):
        return (
            f". With {quant.loss_in_words}, a quant with {format_size(quant.size)} of weights "
            f"would run: {shlex.join(quant.command)}"
        )
    return ""
