"""Ranking the quants of a model for one machine.

The best is the one that loses least, among those that are quick enough. That speed does not depend
on the RAM, so more RAM never gets a quant that loses more.
"""

import glob
import itertools
import logging
import math
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ggufkit.container.header import TensorShape
from ggufkit.container.model import Structure, lenient, stem_of
from ggufkit.container.tensors import TABLE
from ggufkit.container.types import TYPES
from ggufkit.errors import UsageError
from ggufkit.plan.placement import TIERS, Placement
from ggufkit.quant import prior
from ggufkit.quant.budget import TOO_LOSSY
from ggufkit.store.browse import Entry, plan_command
from ggufkit.table.format import Paging

_BRISK = 30.0  # tokens per second that are quick enough, whatever others reach
_UNNOTICED = 0.002  # a difference in KL divergence below which speed decides


@dataclass(frozen=True)
class Candidate:
    name: str
    size: int = 0  # of all its files
    loss: float = 0.0  # a rough guess at its KL divergence, from its types alone
    placement: Placement | None = None  # streamed, where that helps
    problem: str = ""  # why it has no placement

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
            "problem": self.problem or None,
        }


def ranked(candidates: Sequence[Candidate]) -> list[Candidate]:
    """Those that are quick enough by their loss, then the others by their speed."""
    plans = {each: each.placement for each in candidates if each.placement}
    decent = [each for each in plans if each.loss < TOO_LOSSY] or list(plans)
    speed = {each: plan.forecast.tokens_per_second for each, plan in plans.items()}
    utmost = max((plans[each].forecast.without_storage for each in decent), default=0.0)
    quick = [each for each in decent if speed[each] >= min(utmost / 2, _BRISK)]
    as_good = min((each.loss for each in quick), default=0.0) + _UNNOTICED
    quick.sort(key=lambda each: (max(each.loss, as_good), -speed[each]))
    slow = sorted(
        (e for e in plans if e not in quick), key=lambda e: (e not in decent, -speed[e], e.loss)
    )
    return quick + slow + sorted((e for e in candidates if e not in plans), key=lambda e: e.size)


def likely_loss(model: Structure, paging: Paging | None = None) -> float:
    """Against the unquantized model. A paged table's type is not that of its stub, and a dropped
    row is all error."""
    weights = prior.sensitivities(model)

    def error(tensor: TensorShape) -> float:
        kind = paging.cold_type if paging and tensor.name == TABLE else tensor.type
        if kind.name in prior.TYPICAL_ERRORS:
            return prior.TYPICAL_ERRORS[kind.name]
        bits = kind.bits if kind.known else 8 * tensor.nbytes / max(math.prod(tensor.shape), 1)
        listed = (name for name in prior.TYPICAL_ERRORS if name in TYPES)
        return prior.TYPICAL_ERRORS[min(listed, key=lambda name: abs(TYPES[name].bits - bits))]

    dropped = 1 - paging.profiled_rows / paging.rows if paging and paging.dropped else 0.0
    lost = weights.get(TABLE, 0.0) * dropped
    return lost + sum(weights[name] * error(tensor) for name, tensor in model.tensors.items())


# Telling the quants of one checkpoint from those of another, by headers and file names.
#
# A likely loss is measured from a model's own original, so only quants of one checkpoint can be
# ranked by it. Shapes tell two checkpoints apart for certain. A fine-tune has its base's shapes,
# and
# shows only in the names that its keys and its files give it, or in its chat template.


_NAMING_KEYS = ("general.name", "general.basename", "general.finetune", "general.version")
_WORD = r"(?i)(?<![a-z0-9])(?:{})(?![a-z0-9])"
_QUANT = re.compile(
    _WORD.format(r"[it]?q\d(?:[-_ ](?:\d|nl|x*[kslm]))*|b?fp?(?:8|16|32)|(?:mx|nv)fp4(?:_moe)?")
)
# Publishers add these to the names of some quants of a model, and not to others.
_METHOD = re.compile(_WORD.format("gguf|hf|ud|i1|imat(?:rix)?|pure"))
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Traits:
    entry: Entry
    structure: tuple[str, int]  # the architecture, and its blocks apart from those for MTP
    sizes: dict[str, int]  # the number of weights in each tensor
    names: dict[str, str]  # by key, with no quant in them
    template: str
    title: str  # what is left of a file name that has a quant in it
    folder: Path  # or the one above it, if it is named after a quant


class _Difference(NamedTuple):
    what: str
    certain: bool


def require_one_checkpoint(entries: Sequence[Entry]) -> None:
    """Refuses a folder or repository that holds several checkpoints.

    It only warns where the user has named the models one by one, or where the signs disagree.
    """
    traits = list(map(_traits, entries))
    doubt = None
    for one, other in itertools.combinations(traits, 2):
        if not (difference := _difference(one, other)):
            continue
        words = f"{one.entry.name} and {other.entry.name} differ in {difference.what}"
        if difference.certain and (origin := one.entry.origin) and origin == other.entry.origin:
            groups = _grouped([each for each in traits if each.entry.origin == origin])
            commands = "  or  ".join(_command_for(group, entries) for group in groups)
            raise UsageError(
                f"{origin} holds {len(groups)} different models, which cannot be ranked as quants "
                f"of one: {words}",
                f"Choose the model: {commands}",
            )
        doubt = doubt or words
    if doubt:
        log.warning(
            "%s. If these are not all quants of one model, their losses do not compare", doubt
        )


def _traits(entry: Entry) -> _Traits:
    model, path = entry.model, Path(entry.name)
    blocks, extra = (
        lenient(model.metadata, f"{model.architecture}.{key}", 0)
        for key in ("block_count", "nextn_predict_layers")
    )
    names = {key: _without_quant(lenient(model.metadata, key, "")) for key in _NAMING_KEYS}
    stem = stem_of(model.path)
    return _Traits(
        entry,
        structure=(model.architecture, blocks - extra),
        sizes={name: math.prod(t.shape) for name, t in model.tensors.items() if name != TABLE},
        names={key: name for key, name in names.items() if name},
        template=lenient(model.metadata, "tokenizer.chat_template", ""),
        title=_without_quant(stem) if _QUANT.search(stem) else "",
        folder=path.parent.parent if _QUANT.search(path.parent.name) else path.parent,
    )


def _without_quant(name: str) -> str:
    return re.sub(r"[\W_]", "", _METHOD.sub("", _QUANT.sub("", name))).casefold()


def _difference(one: _Traits, other: _Traits) -> _Difference | None:
    """A tensor or a key that only one of them has proves nothing, as converters differ in that."""
    if one.structure != other.structure:
        return _Difference("their architecture or depth", certain=True)
    if any(other.sizes.get(name, size) != size for name, size in one.sizes.items()):
        return _Difference("the shapes of their tensors", certain=True)
    if keys := [key for key, name in one.names.items() if other.names.get(key, name) != name]:
        # A converter takes these keys from a folder's name, which may vary between two runs.
        published_as_one = one.title and (one.title, one.folder) == (other.title, other.folder)
        return _Difference(" and ".join(keys), certain=not published_as_one)
    if one.title and other.title and one.title != other.title:
        if one.template != other.template:
            return _Difference("their names and chat templates", certain=True)
        return _Difference("more of their names than the quant", certain=False)
    return None


def _grouped(traits: Sequence[_Traits]) -> list[list[Entry]]:
    def may_join(new: _Traits, group: list[_Traits]) -> bool:
        return not any((found := _difference(new, old)) and found.certain for old in group)

    groups: list[list[_Traits]] = []
    for each in traits:
        if group := next((group for group in groups if may_join(each, group)), None):
            group.append(each)
        else:
            groups.append([each])
    return [[each.entry for each in group] for group in groups]


def _command_for(group: Sequence[Entry], entries: Sequence[Entry]) -> str:
    """On the hub, a pattern stands for the group where it matches no other model."""
    names = [entry.name for entry in group]
    start = os.path.commonprefix(names)  # noqa: RUF071 (A pattern may end within a name.)
    if (
        len(group) > 1
        and all(each.is_published and "/" not in each.name.removeprefix(start) for each in group)
        and sum(each.name.startswith(start) for each in entries) == len(group)
    ):
        names = [f"{glob.escape(start)}*"]
    return plan_command(names)
