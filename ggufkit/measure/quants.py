"""Planning each of several models, to rank them."""

import logging
import math
from dataclasses import replace

from ggufkit.container.model import Model
from ggufkit.container.roles import TABLE
from ggufkit.container.uses import use_of
from ggufkit.errors import GgufkitError, UsageError
from ggufkit.measure.setting import Setting, against_the_architecture, against_the_bridge
from ggufkit.ngram.paged import headers_of
from ggufkit.placement.case import Case
from ggufkit.placement.planner import place
from ggufkit.placement.ranking import Candidate, likely_loss, ranked
from ggufkit.placement.suitability import obstacle_to_planning
from ggufkit.store.browse import Entry

_ALIKE = 1.1  # the most by which the weights of one model's quants differ in number
log = logging.getLogger(__name__)


def rank(entries: list[Entry], setting: Setting) -> list[Candidate]:
    """The first of them runs."""
    _note_strangers([each.found for each in entries if isinstance(each.found, Model)])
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
        size = sum(header.file_size for header in headers_of(model))
        loss = likely_loss(model, case.paging)
        candidate = replace(candidate, size=size, loss=loss)
        if problem := _against_running(case):
            return replace(candidate, problem=problem)
        plan = case.streamed or place(case.demand, case.machine, pinned=False)
    except (GgufkitError, OSError) as error:
        return replace(candidate, problem=str(error))
    return replace(candidate, placement=plan)


def _against_running(case: Case) -> str | None:
    if types := use_of(case.model).fork_types:
        return f"stock llama.cpp cannot load its {' and '.join(types)}"
    if case.paging and not case.bridge_runs:
        return f"it is paged, and {against_the_bridge(case.engine)}"
    return obstacle_to_planning(case.model) or against_the_architecture(case)


def _note_strangers(models: list[Model]) -> None:
    counts = [
        sum(math.prod(t.shape) for t in model.tensors.values() if t.name != TABLE)
        for model in models
    ]
    if max(counts) > _ALIKE * min(counts) or len({model.architecture for model in models}) > 1:
        log.warning("these are not all quants of one model, so their losses do not compare")
