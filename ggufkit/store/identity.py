"""Tell whether several GGUF files are quants of one checkpoint, from their headers and names."""

import glob
import itertools
import logging
import math
import os
import re
from collections.abc import Sequence
from pathlib import Path

from ggufkit import shell
from ggufkit.container.metadata import value_or
from ggufkit.container.model import stem_of
from ggufkit.container.tensors import TABLE
from ggufkit.errors import UsageError
from ggufkit.store.browse import FoundModel
from ggufkit.units import as_argument

_NAMING_KEYS = ("general.name", "general.basename", "general.finetune", "general.version")
_WHOLE_WORD = r"(?i)(?<![a-z0-9])(?:{})(?![a-z0-9])"
_QUANT_TYPES = r"[it]?q\d(?:[-_ ](?:\d|nl|x*[kslm]))*|b?fp?(?:8|16|32)|(?:mx|nv)fp4(?:_moe)?"
_QUANT_NAME = re.compile(_WHOLE_WORD.format(_QUANT_TYPES))  # such as Q4_K_M, IQ2_XXS or BF16
# Publishers add these to the names of some quants of a model, and not to others.
_PUBLISHER_TAG = re.compile(_WHOLE_WORD.format("gguf|hf|ud|i1|imat(?:rix)?|pure"))
log = logging.getLogger(__name__)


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


def require_one_checkpoint(entries: Sequence[FoundModel], command: str) -> None:
    """Raise if a folder or repository holds several checkpoints, whose losses are not comparable.

    This only warns if the user listed the models individually, or if the evidence is uncertain.
    The error's remedy has the ggufkit `command` for each checkpoint.
    """
    identities, warning = list(map(_Identity, entries)), ""
    for one, other in itertools.combinations(identities, 2):
        what, is_certain = one.difference(other)
        message = f"{one.entry.name} and {other.entry.name} differ in {what}"
        if is_certain and (origin := one.entry.origin) and origin == other.entry.origin:
            groups = _group_by_checkpoint([i for i in identities if i.entry.origin == origin])
            lines = (["ggufkit", command, *_arguments_for(group, entries)] for group in groups)
            commands = "  or  ".join(map(shell.join, lines))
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


def _arguments_for(group: Sequence[FoundModel], entries: Sequence[FoundModel]) -> list[str]:
    """Return the arguments that name a group of models. On the hub, that is a glob if one fits."""
    names = [entry.name for entry in group]
    start = os.path.commonprefix(names)  # noqa: RUF071 (A pattern may end within a name.)
    if (
        len(group) > 1
        and all(each.is_published and "/" not in each.name.removeprefix(start) for each in group)
        and sum(each.name.startswith(start) for each in entries) == len(group)
    ):
        names = [f"{glob.escape(start)}*"]
    return list(map(as_argument, names))
