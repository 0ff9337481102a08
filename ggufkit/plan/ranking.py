"""Ranking the quants of a model for one machine, after checking that they share a checkpoint.

The best quant has the lowest estimated KL divergence among those that are fast enough. Fast enough
is 30 tokens per second, or half of what the fastest would reach with unlimited RAM if that is less.
This threshold does not depend on the RAM, so more RAM never selects a worse quant. Quants whose
divergence reaches TOO_LOSSY are chosen only if no other runs.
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

_FAST_ENOUGH = 30.0  # tokens per second, whatever other quants reach
_LOSS_TOLERANCE = 0.002  # Quants this close to the lowest KL divergence are ordered by speed.
# For local files, these findings mean that a download is unfinished.
_INCOMPLETE = ("shard.missing", "paged.missing", "file.truncated")
_NAMING_KEYS = ("general.name", "general.basename", "general.finetune", "general.version")
_WHOLE_WORD = r"(?i)(?<![a-z0-9])(?:{})(?![a-z0-9])"
_QUANT_TYPES = r"[it]?q\d(?:[-_ ](?:\d|nl|x*[kslm]))*|b?fp?(?:8|16|32)|(?:mx|nv)fp4(?:_moe)?"
_QUANT_NAME = re.compile(_WHOLE_WORD.format(_QUANT_TYPES))  # such as Q4_K_M, IQ2_XXS or BF16
# Publishers add these to the names of some quants of a model, and not to others.
_PUBLISHER_TAG = re.compile(_WHOLE_WORD.format("gguf|hf|ud|i1|imat(?:rix)?|pure"))
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Candidate:
    """One quant in a ranking: its estimated quality, and its placement or why it cannot run."""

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
    """Order quants best first: the fast enough by loss, the slow by speed, then the unrunnable."""
    forecasts = {each: each.placement.forecast for each in candidates if each.placement}
    failing = sorted((each for each in candidates if not each.placement), key=lambda c: c.size)
    if not forecasts:
        nearest = next((each for each in failing if each.size), failing[0])
        raise UsageError(
            f"none of the {len(failing)} models runs. {nearest.name}: {nearest.problem}"
        )
    speed = {each: forecast.tokens_per_second for each, forecast in forecasts.items()}
    decent = [each for each in forecasts if each.loss < TOO_LOSSY] or list(forecasts)
    enough = min(max(forecasts[each].without_storage for each in decent) / 2, _FAST_ENOUGH)
    fast = [each for each in decent if speed[each] >= enough]
    tied_loss = min((each.loss for each in fast), default=0.0) + _LOSS_TOLERANCE
    fast.sort(key=lambda each: (max(each.loss, tied_loss), -speed[each]))
    slow = [each for each in forecasts if each not in fast]
    slow.sort(key=lambda each: (each not in decent, -speed[each], each.loss))
    return fast + slow + failing


def estimated_loss(model: Structure, paging: Paging | None = None) -> float:
    """Estimate the KL divergence from the unquantized model, using only the tensors' types."""
    sensitivities = prior.sensitivities(model)

    def error(tensor: TensorShape) -> float:
        kind = paging.cold_type if paging and tensor.name == TABLE else tensor.type
        if kind.name in TYPICAL_ERRORS:
            return TYPICAL_ERRORS[kind.name]
        # Use the error of the listed type that is closest in bits per weight.
        bits = kind.bits if kind.known else 8 * tensor.nbytes / max(math.prod(tensor.shape), 1)
        listed = (name for name in TYPICAL_ERRORS if name in TYPES)
        return TYPICAL_ERRORS[min(listed, key=lambda name: abs(TYPES[name].bits - bits))]

    dropped = 1 - paging.profiled_rows / paging.rows if paging and paging.dropped else 0.0
    # A dropped row reads as zeros, so its error is 1.
    lost = sensitivities.get(TABLE, 0.0) * dropped
    return lost + sum(sensitivities[name] * error(t) for name, t in model.tensors.items())


def check_rankable(entries: Sequence[FoundModel]) -> list[FoundModel]:
    """Read the headers of every model, and raise if a ranking of them would be misleading.

    A damaged model is returned with its error, and ranks as one that does not run. A model that is
    unreadable or partly downloaded might be the best, so it prevents the ranking. So does a mix of
    different checkpoints.
    """
    checked = []
    for entry in entries:
        try:
            headers_of(entry.model)
        except (GgufkitError, OSError) as error:
            entry = replace(entry, found=error)
        checked.append(entry)
    readable = [each for each in checked if isinstance(each.found, Model)]
    if unread := next(filter(_is_unavailable, checked), None):
        cause: object = unread.found
        if isinstance(cause, OSError):
            cause = f"{cause.filename or unread.name} cannot be read: {cause.strerror}"
        raise no_ranking_error(cause, [each.name for each in readable])
    _require_one_checkpoint([each for each in readable if not obstacle_to_planning(each.model)])
    return checked


def _is_unavailable(entry: FoundModel) -> bool:
    """Tell whether a model failed to open for a reason other than damage, such as an I/O error."""
    error = entry.found
    if not isinstance(error, ModelError):
        return isinstance(error, Exception)
    is_incomplete = isinstance(error, PlaceholderError) or error.rule in _INCOMPLETE
    return is_incomplete and not entry.is_published


class _Identity:
    """The evidence in a quant's headers and file name for which checkpoint it was made from.

    Different shapes prove different checkpoints. A fine-tune has the shapes of its base model, so
    it can be recognized only by its name, in the metadata or the path, or by its chat template.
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
        self.title = _without_quant(stem) if _QUANT_NAME.search(stem) else ""
        self.folder = folder.parent if _QUANT_NAME.search(folder.name) else folder

    def difference(self, other: "_Identity") -> tuple[str, bool]:
        """Return what two models differ in ("" for nothing), and whether the evidence is certain.

        A tensor or key that only one of them has proves nothing, because converters vary in that.
        """
        if self.structure != other.structure:
            return "their architecture or depth", True
        if any(other.sizes.get(name, size) != size for name, size in self.sizes.items()):
            return "the shapes of their tensors", True
        if keys := [key for key, name in self.names.items() if other.names.get(key, name) != name]:
            # Converters derive these keys from a directory name, which may vary between runs. So
            # matching file names make the evidence uncertain.
            same_file_name = (self.title, self.folder) == (other.title, other.folder)
            return " and ".join(keys), not (self.title and same_file_name)
        if not self.title or other.title in (self.title, ""):
            return "", False
        if self.template != other.template:
            return "their names and chat templates", True
        return "more of their names than the quant", False


def _without_quant(name: str) -> str:
    """Normalize a model's name: lowercase, without quant type, publisher's tags or punctuation."""
    return re.sub(r"[\W_]", "", _PUBLISHER_TAG.sub("", _QUANT_NAME.sub("", name))).casefold()


def _require_one_checkpoint(entries: Sequence[FoundModel]) -> None:
    """Raise if a folder or repository holds several checkpoints, whose losses are not comparable.

    This only warns if the user listed the models individually, or if the evidence is uncertain.
    """
    identities, warning = list(map(_Identity, entries)), ""
    for one, other in itertools.combinations(identities, 2):
        what, is_certain = one.difference(other)
        message = f"{one.entry.name} and {other.entry.name} differ in {what}"
        if is_certain and (origin := one.entry.origin) and origin == other.entry.origin:
            groups = _group_by_checkpoint([i for i in identities if i.entry.origin == origin])
            commands = "  or  ".join(_command_for(group, entries) for group in groups)
            raise UsageError(
                f"{origin} holds {len(groups)} different models, which cannot be ranked as quants "
                f"of one: {message}",
                f"Choose the model: {commands}",
            )
        if what and not warning:
            warning = message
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
    """Return the `ggufkit plan` command for a group of models; on the hub, with a glob."""
    names = [entry.name for entry in group]
    start = os.path.commonprefix(names)  # noqa: RUF071 (A pattern may end within a name.)
    if (
        len(group) > 1
        and all(each.is_published and "/" not in each.name.removeprefix(start) for each in group)
        and sum(each.name.startswith(start) for each in entries) == len(group)
    ):
        names = [f"{glob.escape(start)}*"]
    return plan_command(names)
