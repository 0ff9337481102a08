"""`plan`: the bottleneck of a model on a machine, and the remedies in order. It writes nothing."""

import logging
import os
import shlex
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from ggufkit.bridge.library import obstacle
from ggufkit.calibrate.expert_counts import usage_for_plan
from ggufkit.container.diagnose import PlaceholderError
from ggufkit.container.model import Model
from ggufkit.errors import BridgeError, GgufkitError, ModelError, UsageError
from ggufkit.llamacpp.programs import Installation, find_installation, require_preloadable
from ggufkit.llamacpp.targets import use_of
from ggufkit.plan import machine as detection
from ggufkit.plan.case import Case
from ggufkit.plan.demand import model_demand, obstacle_to_planning, paged_table, require_plannable
from ggufkit.plan.machine import Cards, Details, Machine
from ggufkit.plan.placement import Placement, note_assumptions
from ggufkit.plan.planner import TooLittleRamError, place
from ggufkit.plan.ranking import Candidate, likely_loss, ranked, require_one_checkpoint
from ggufkit.plan.remedies import Remedy, remedies
from ggufkit.plan.smaller import quant_that_runs
from ggufkit.store.browse import Entry, Target, browse, no_ranking
from ggufkit.store.locate import ModelPath
from ggufkit.store.presets import load_layout
from ggufkit.table.geometry import rows_per_token
from ggufkit.table.paged import files_of, headers_of, table_of
from ggufkit.table.profile import read_profile
from ggufkit.units import as_argument, format_size

# What models are planned in: a machine, its llama.cpp, and any expert counts.


@dataclass(frozen=True)
class Setting:
    """All of a case but the model."""

    machine: Machine
    layout_flag: str
    profile: ModelPath | None
    imatrix: ModelPath | None
    engine: Installation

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


def against_the_bridge(engine: Installation) -> str | None:
    try:
        require_preloadable(engine.server)
    except BridgeError as error:
        return str(error)
    return obstacle()


def against_the_architecture(case: Case) -> str | None:
    if case.engine.lacks(name := case.model.architecture):
        return f"{case.engine.path} lacks the architecture {name}. Install a newer llama.cpp"
    return None


# Planning each of several models, to rank them.


# Outside a repository, these mean that a download is unfinished.
_INCOMPLETE = ("shard.missing", "paged.missing", "file.truncated")


def rankable(entries: list[Entry]) -> list[Entry]:
    """Reads all the headers of each model, and refuses a set that has no true ranking.

    A model that was read and is damaged stays, as one that does not run. One that could not be
    read may be the best, so it stops the ranking.
    """
    entries = list(map(_with_table_files, entries))
    sound = [each for each in entries if isinstance(each.found, Model)]
    if unread := next(filter(_is_unread, entries), None):
        cause: object = unread.found
        if isinstance(cause, OSError):
            cause = f"{cause.filename or unread.name} cannot be read: {cause.strerror}"
        raise no_ranking(cause, [each.name for each in sound])
    require_one_checkpoint([each for each in sound if not obstacle_to_planning(each.model)])
    return entries


def _with_table_files(entry: Entry) -> Entry:
    try:
        headers_of(entry.model)
    except (GgufkitError, OSError) as error:
        return replace(entry, found=error)
    return entry


def _is_unread(entry: Entry) -> bool:
    if not isinstance(error := entry.found, ModelError):
        return isinstance(error, Exception)
    is_incomplete = isinstance(error, PlaceholderError) or error.rule in _INCOMPLETE
    return is_incomplete and not entry.is_published


def rank(entries: list[Entry], setting: Setting) -> list[Candidate]:
    """Ranks what `rankable` returned. The first of the result runs."""
    ranking = ranked([_candidate(each, setting) for each in entries])
    if not ranking[0].placement:
        nearest = next((each for each in ranking if each.size), ranking[0])
        cause = f"none of the {len(ranking)} models runs"
        raise UsageError(f"{cause}. {nearest.name}: {nearest.problem}")
    return ranking


def _candidate(entry: Entry, setting: Setting) -> Candidate:
    """What is wrong with one model must not hide the others."""
    candidate = Candidate(entry.name)
    try:
        case = setting.case(model := entry.model)
        loss = likely_loss(model, case.paging)
        candidate = replace(candidate, size=size_of_files(model), loss=loss)
        if problem := _against_running(case):
            return replace(candidate, problem=problem)
        plan = case.streamed or place(case.demand, case.machine, pinned=False)
    except (GgufkitError, OSError) as error:
        return replace(candidate, problem=str(error))
    return replace(candidate, placement=plan)


def size_of_files(model: Model) -> int:
    """Counts every shard and table file, which is what a download takes."""
    return sum(header.file_size for header in headers_of(model))


def _against_running(case: Case) -> str | None:
    if types := use_of(case.model).fork_types:
        return f"stock llama.cpp cannot load its {' and '.join(types)}"
    if case.paging and not case.bridge_runs:
        return f"it is paged, and {against_the_bridge(case.engine)}"
    return obstacle_to_planning(case.model) or against_the_architecture(case)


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
    size: int = 0  # of all the model's files

    def to_json(self) -> dict[str, Any]:
        return {
            "version": 1,
            "model": self.model,
            "size": self.size,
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
    or a list, are ranked, and the advice is for the best. There is no ranking if one of them cannot
    be read, or if a folder or repository holds different checkpoints.
    """
    if len(entries := browse(model)) > 1:
        entries = rankable(entries)
    first = next((each.found for each in entries if isinstance(each.found, Model)), None)
    first = first or entries[0].model
    if len(entries) == 1:
        require_plannable(first)
    details = Details(vram_gib, reserve_gib, ctx, unified, ram_gb_s, vram_gb_s)
    engine = find_installation()
    machine, layout_flag = detection.this_machine(first, ram_gib, details, layout, engine)
    setting = Setting(machine, layout_flag, profile, imatrix, engine)
    if len(entries) == 1:
        return _advise(setting.case(first))
    ranking = rank(entries, setting)
    require_plannable(best := next(e.model for e in entries if e.name == ranking[0].name))
    return replace(_advise(setting.case(best)), ranking=ranking)


def _advise(case: Case) -> Advice:
    model = case.model
    try:
        now = place(case.demand, case.machine, pinned=False)
    except TooLittleRamError as error:
        raise TooLittleRamError(f"{model.path}: {error}{_way_out(case)}") from None
    note_assumptions(case.demand, now)
    if not case.bridge_runs and (case.paging or now.is_cold("experts")):
        loss = "this paged model will not run" if case.paging else "the experts cannot be streamed"
        log.warning("%s here: %s", loss, against_the_bridge(case.engine))
    if problem := against_the_architecture(case):
        log.warning("%s will not run here: %s", model.path, problem)
    found = remedies(case, now, load_layout("nvme"))
    download = model.shelf.download(files_of(model))
    launch, size = case.launch(now), size_of_files(model)
    return Advice(str(model.path), now, launch, found, case.streamed, download, size=size)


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
            f". With {quant.loss_in_words}, a quant of {format_size(quant.size)} would run: "
            f"{shlex.join(quant.command)}"
        )
    return ""
