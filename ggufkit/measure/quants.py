"""Planning each of several models, to rank them."""

from dataclasses import replace

from ggufkit.container.diagnose import PlaceholderError
from ggufkit.container.model import Model
from ggufkit.container.uses import use_of
from ggufkit.errors import GgufkitError, ModelError, UsageError
from ggufkit.measure.checkpoints import require_one_checkpoint
from ggufkit.measure.setting import Setting, against_the_architecture, against_the_bridge
from ggufkit.ngram.paged import headers_of
from ggufkit.placement.case import Case
from ggufkit.placement.planner import place
from ggufkit.placement.ranking import Candidate, likely_loss, ranked
from ggufkit.placement.suitability import obstacle_to_planning
from ggufkit.store.browse import Entry, no_ranking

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
