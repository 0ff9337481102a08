"""Ranking the quants of a model for one machine, after checking that they are of one checkpoint.

The best quant loses least among those that are quick enough. Quick enough is 30 tokens per second,
or half of what the quickest would reach with unlimited RAM. That does not depend on the RAM, so
more RAM never gets a quant that loses more. Ruined quants are set aside, unless no other runs.
"""

import glob
import itertools
import logging
import math
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ggufkit.container.diagnose import PlaceholderError
from ggufkit.container.header import TensorShape
from ggufkit.container.metadata import value_or
from ggufkit.container.model import Model, Structure, stem_of
from ggufkit.container.tensors import TABLE
from ggufkit.container.types import TYPES
from ggufkit.errors import GgufkitError, ModelError, UsageError
from ggufkit.plan.placement import TIERS, Placement, obstacle_to_planning
from ggufkit.quant import prior
from ggufkit.quant.budget import TOO_LOSSY
from ggufkit.quant.formats import TYPICAL_ERRORS
from ggufkit.store.browse import FoundModel, no_ranking_error, plan_command
from ggufkit.table.format import Paging
from ggufkit.table.model import headers_of

_QUICK_ENOUGH = 30.0  # tokens per second, whatever other quants reach
_UNNOTICED = 0.002  # a difference in KL divergence below which speed decides
# Outside a repository, these findings mean that a download is unfinished.
_INCOMPLETE = ("shard.missing", "paged.missing", "file.truncated")
_NAMING_KEYS = ("general.name", "general.basename", "general.finetune", "general.version")
_WORD = r"(?i)(?<![a-z0-9])(?:{})(?![a-z0-9])"
_QUANT = re.compile(
    _WORD.format(r"[it]?q\d(?:[-_ ](?:\d|nl|x*[kslm]))*|b?fp?(?:8|16|32)|(?:mx|nv)fp4(?:_moe)?")
)
# Publishers add these to the names of some quants of a model, and not to others.
_METHOD = re.compile(_WORD.format("gguf|hf|ud|i1|imat(?:rix)?|pure"))
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Candidate:
    """One row of a ranking."""

    name: str
    size: int = 0  # of all its files
    loss: float = 0.0  # a rough guess at its KL divergence, from its types alone
    placement: Placement | None = None  # streamed, where that helps
    problem: str | None = None  # why it has no placement

    def to_json(self) -> dict[str, Any]:
        plan = self.placement
        groups = plan.bytes.values() if plan else ()
        return {
            "model": self.name,
            "size": self.size,
            "loss": self.loss if self.size else None,
            "bytes": plan and {tier: sum(group[tier] for group in groups) for tier in TIERS},
            "streamed": bool(plan and plan.streamed),
            "forecast": plan and plan.forecast.to_json(),
            "problem": self.problem,
        }


def rank(candidates: Sequence[Candidate]) -> list[Candidate]:
    """Sort the quick enough by their loss, then the slow by their speed, then those that fail."""
    forecasts = {each: each.placement.forecast for each in candidates if each.placement}
    failing = sorted((each for each in candidates if not each.placement), key=lambda c: c.size)
    if not forecasts:
        nearest = next((each for each in failing if each.size), failing[0])
        raise UsageError(
            f"none of the {len(failing)} models runs. {nearest.name}: {nearest.problem}"
        )
    speed = {each: forecast.tokens_per_second for each, forecast in forecasts.items()}
    decent = [each for each in forecasts if each.loss < TOO_LOSSY] or list(forecasts)
    enough = min(max(forecasts[each].without_storage for each in decent) / 2, _QUICK_ENOUGH)
    quick = [each for each in decent if speed[each] >= enough]
    as_good = min((each.loss for each in quick), default=0.0) + _UNNOTICED
    quick.sort(key=lambda each: (max(each.loss, as_good), -speed[each]))
    slow = [each for each in forecasts if each not in quick]
    slow.sort(key=lambda each: (each not in decent, -speed[each], each.loss))
    return quick + slow + failing


def likely_loss(model: Structure, paging: Paging | None = None) -> float:
    """Guess the KL divergence from the unquantized model, going by the tensors' types alone."""
    sensitivities = prior.sensitivities(model)

    def error(tensor: TensorShape) -> float:
        kind = paging.cold_type if paging and tensor.name == TABLE else tensor.type
        if kind.name in TYPICAL_ERRORS:
            return TYPICAL_ERRORS[kind.name]
        bits = kind.bits if kind.known else 8 * tensor.nbytes / max(math.prod(tensor.shape), 1)
        listed = (name for name in TYPICAL_ERRORS if name in TYPES)
        return TYPICAL_ERRORS[min(listed, key=lambda name: abs(TYPES[name].bits - bits))]

    dropped = 1 - paging.profiled_rows / paging.rows if paging and paging.dropped else 0.0
    lost = sensitivities.get(TABLE, 0.0) * dropped  # A dropped row is all error.
    return lost + sum(sensitivities[name] * error(t) for name, t in model.tensors.items())


def check_rankable(entries: Sequence[FoundModel]) -> list[FoundModel]:
    """Read all the headers of each model, and refuse a set that has no true ranking.

    A model that was read and is damaged is returned with its error, as one that does not run. One
    that could not be read may be the best, so it stops the ranking.
    """
    checked = []
    for entry in entries:
        try:
            headers_of(entry.model)
        except (GgufkitError, OSError) as error:
            entry = replace(entry, found=error)
        checked.append(entry)
    sound = [each for each in checked if isinstance(each.found, Model)]
    if unread := next(filter(_is_unread, checked), None):
        cause: object = unread.found
        if isinstance(cause, OSError):
            cause = f"{cause.filename or unread.name} cannot be read: {cause.strerror}"
        raise no_ranking_error(cause, [each.name for each in sound])
    _require_one_checkpoint([each for each in sound if not obstacle_to_planning(each.model)])
    return checked


def _is_unread(entry: FoundModel) -> bool:
    if not isinstance(error := entry.found, ModelError):
        return isinstance(error, Exception)
    is_incomplete = isinstance(error, PlaceholderError) or error.rule in _INCOMPLETE
    return is_incomplete and not entry.is_published


class _Identity:
    """What a model's headers and file name say of the checkpoint that it was made from.

    Shapes tell two checkpoints apart for certain. A fine-tune has its base's shapes, and shows only
    in the names that its keys and its files give it, or in its chat template.
    """

    def __init__(self, entry: FoundModel) -> None:
        model, folder, stem = entry.model, Path(entry.name).parent, stem_of(entry.model.path)
        blocks = value_or(model.metadata, f"{model.architecture}.block_count", 0)
        mtp_blocks = value_or(model.metadata, f"{model.architecture}.nextn_predict_layers", 0)
        self.entry, self.structure = entry, (model.architecture, blocks - mtp_blocks)
        self.sizes = {n: math.prod(t.shape) for n, t in model.tensors.items() if n != TABLE}
        names = {key: value_or(model.metadata, key, "") for key in _NAMING_KEYS}
        self.names = {key: bare for key, name in names.items() if (bare := _without_quant(name))}
        self.template = value_or(model.metadata, "tokenizer.chat_template", "")
        self.title = _without_quant(stem) if _QUANT.search(stem) else ""
        self.folder = folder.parent if _QUANT.search(folder.name) else folder

    def difference(self, other: "_Identity") -> tuple[str, bool]:
        """Return what two models differ in, if anything, and whether that proves two checkpoints.

        A tensor or a key that only one of them has proves nothing, as converters differ in that.
        """
        if self.structure != other.structure:
            return "their architecture or depth", True
        if any(other.sizes.get(name, size) != size for name, size in self.sizes.items()):
            return "the shapes of their tensors", True
        if keys := [key for key, name in self.names.items() if other.names.get(key, name) != name]:
            # A converter takes these keys from a folder's name, which may vary between two runs.
            same_file_name = (self.title, self.folder) == (other.title, other.folder)
            return " and ".join(keys), not (self.title and same_file_name)
        if not self.title or other.title in (self.title, ""):
            return "", False
        if self.template != other.template:
            return "their names and chat templates", True
        return "more of their names than the quant", False


def _without_quant(name: str) -> str:
    return re.sub(r"[\W_]", "", _METHOD.sub("", _QUANT.sub("", name))).casefold()


def _require_one_checkpoint(entries: Sequence[FoundModel]) -> None:
    """Refuse a folder or repository of several checkpoints, since their losses do not compare.

    Only warn where the user has named the models one by one, or where the signs disagree.
    """
    identities, warning = list(map(_Identity, entries)), ""
    for one, other in itertools.combinations(identities, 2):
        what, is_certain = one.difference(other)
        words = f"{one.entry.name} and {other.entry.name} differ in {what}"
        if is_certain and (origin := one.entry.origin) and origin == other.entry.origin:
            groups = _group_by_checkpoint([i for i in identities if i.entry.origin == origin])
            commands = "  or  ".join(_command_for(group, entries) for group in groups)
            raise UsageError(
                f"{origin} holds {len(groups)} different models, which cannot be ranked as quants "
                f"of one: {words}",
                f"Choose the model: {commands}",
            )
        if what and not warning:
            warning = words
    if warning:
        log.warning(
            f"{warning}. If these are not all quants of one model, their losses do not compare"
        )


def _group_by_checkpoint(identities: Sequence[_Identity]) -> list[list[FoundModel]]:
    groups: list[list[_Identity]] = []
    for new in identities:
        for group in groups:
            if not any(is_certain for _, is_certain in map(new.difference, group)):
                group.append(new)
                break
        else:
            groups.append([new])
    return [[each.entry for each in group] for group in groups]


def _command_for(group: Sequence[FoundModel], entries: Sequence[FoundModel]) -> str:
    """Return the command that plans a group. On the hub, a pattern may stand for its names."""
    names = [entry.name for entry in group]
    start = os.path.commonprefix(names)  # noqa: RUF071 (A pattern may end within a name.)
    if (
        len(group) > 1
        and all(each.is_published and "/" not in each.name.removeprefix(start) for each in group)
        and sum(each.name.startswith(start) for each in entries) == len(group)
    ):
        names = [f"{glob.escape(start)}*"]
    return plan_command(names)
