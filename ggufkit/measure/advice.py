"""`plan`: the bottleneck of a model on a machine, and the remedies in order. It writes nothing."""

import logging
import shlex
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from ggufkit.bridge.installed import installed_engine
from ggufkit.container.model import Model
from ggufkit.measure import detection
from ggufkit.measure.quants import rank, rankable, size_of_files
from ggufkit.measure.setting import Setting, against_the_architecture, against_the_bridge
from ggufkit.ngram.geometry import rows_per_token
from ggufkit.ngram.paged import files_of
from ggufkit.placement.assumptions import note_assumptions
from ggufkit.placement.case import Case
from ggufkit.placement.demand import paged_table
from ggufkit.placement.machine import Cards, Details
from ggufkit.placement.placement import Placement
from ggufkit.placement.planner import TooLittleRamError, place
from ggufkit.placement.ranking import Candidate
from ggufkit.placement.remedies import Remedy, remedies
from ggufkit.placement.smaller import quant_that_runs
from ggufkit.placement.suitability import require_plannable
from ggufkit.store.browse import Target, browse
from ggufkit.store.layouts import load_layout
from ggufkit.store.locate import ModelPath
from ggufkit.units import format_size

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
    engine = installed_engine()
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
