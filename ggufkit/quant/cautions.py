"""What a user should know of the chosen types before hours of work begin."""

import contextlib
import logging
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from ggufkit.container.floats import is_foreign
from ggufkit.container.header import TensorShape
from ggufkit.container.model import Outline
from ggufkit.container.roles import TABLE, block_of
from ggufkit.errors import ModelError, UsageError
from ggufkit.quant.formats import PLAIN
from ggufkit.quant.imatrix import Imatrix
from ggufkit.quant.mixes import MIXES
from ggufkit.quant.policy import TOKENS, Choice, choose_types, needs_imatrix
from ggufkit.quant.request import MIX_CHOICES, TypeRequest

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Review:
    model: Outline
    request: TypeRequest
    choices: Sequence[Choice]
    imatrix: Imatrix | None
    open_to_a_mix: Sequence[TensorShape]
    calibrated: Collection[str] = ()  # these need no imatrix

    def tell(self) -> None:
        self._check_rules()
        self._tell_notes()
        changed = [choice for choice in self.choices if choice.changes]
        if self.request.type and not changed:
            self._say(logging.WARNING, "no tensor changes its type")
        elif changed and is_foreign(self.model):
            log.warning(
                "%s is no llama.cpp model, so only their names say which tensors must stay in "
                "float. If its program refuses one, keep that with --tensor-type NAME=keep",
                self.model.path,
            )
        self._tell_of_the_other_meaning()
        self._warn_of_losses_in_vain()
        self._warn_of_gaps(changed)

    def refusal(self) -> str:
        """Why this must not be written, if so. IQ3_XXS alone may go ahead, after a warning."""
        needy = [c for c in self.choices if needs_imatrix(c, self.request)]
        if not (lacking := [c for c in needy if not self._is_covered(c)]):
            return ""
        kinds = sorted({choice.type.name for choice in lacking})
        need = f"{' and '.join(kinds)} {'need' if kinds[1:] else 'needs'} an importance matrix"
        if self.imatrix or self.calibrated:
            names = [choice.tensor.name for choice in lacking]
            origin = self.imatrix.path if self.imatrix else "--calibrate"
            problem = (
                f"{need}, and {origin} has nothing for {_some(names)}. Use one that "
                f"covers the model, or add --tensor-type '{_pattern_for(names)}=Q4_K'"
            )
        else:
            problem = f"{need}. Add --imatrix with the model's own, or --calibrate with some text"
        if self.request.mix or not PLAIN.issuperset(kinds):
            return self._labelled(problem)
        self._say(logging.WARNING, f"the model will lose much, as {problem}")
        return ""

    def _is_covered(self, choice: Choice) -> bool:
        """llama-imatrix measures nothing outside the blocks, so a gap there gets only a warning."""
        if choice.tensor.name in self.calibrated:
            return True
        if not self.imatrix:
            return False
        sums = self.imatrix.for_tensor(choice.tensor)
        return block_of(choice.tensor.name) is None or (sums is not None and bool(sums.any()))

    def _tell_notes(self) -> None:
        for note in dict.fromkeys(choice.note for choice in self.choices if choice.note):
            noted = [choice for choice in self.choices if choice.note == note]
            widths = " or ".join(map(str, sorted({w for c in noted for w in c.tensor.shape[:1]})))
            level = logging.WARNING if noted[0].spared else logging.INFO
            self._say(level, f"{len(noted)} tensors {note.format(width=widths)}")

    def _check_rules(self) -> None:
        for pattern, _, file in self.request.rules:
            if any(pattern.search(choice.tensor.name) for choice in self.choices):
                continue
            if not file:
                raise UsageError(
                    f"--tensor-type {pattern.pattern!r} matches no tensor; the table goes by "
                    "--table-type. `ggufkit inspect --tensors` lists the names"
                )
            log.warning("%r in %s matches no tensor", pattern.pattern, file)

    def _tell_of_the_other_meaning(self) -> None:
        request = self.request
        if request.mix or request.label not in MIXES:
            return
        theirs = replace(request, mixes=MIX_CHOICES[0])
        own = {choice.tensor.name: choice.type for choice in self.choices}
        with contextlib.suppress(ModelError):  # over a key that only a mix needs
            choices = choose_types(
                self.model, self.open_to_a_mix, theirs, bool(self.imatrix or self.calibrated)
            )
            names = [t.name for t, kind, _ in choices if kind != own.get(t.name, t.type)]
            if names:
                table = ", the table too" * (TABLE in names)
                self._say(
                    logging.INFO,
                    f"llama-quantize's {theirs.label} gives {len(names)} tensors other "
                    f"types{table}. For those, add --mix llama.cpp",
                )

    def _warn_of_losses_in_vain(self) -> None:
        vain = [choice for choice in self.choices if choice.in_vain]
        for old, new in dict.fromkeys((c.tensor.type, c.type) for c in vain):
            names = [c.tensor.name for c in vain if (c.tensor.type, c.type) == (old, new)]
            self._say(
                logging.WARNING,
                f"{len(names)} tensors are {old.name} already, so {new.name} adds error and saves "
                f"nothing. To keep them, add --tensor-type '{_pattern_for(names)}=keep' first",
            )

    def _warn_of_gaps(self, changed: Sequence[Choice]) -> None:
        if not self.imatrix:
            return
        gaps = []
        for tensor, kind, _ in changed:
            if tensor.name in (TOKENS, TABLE, *self.calibrated) or not kind.quantized:
                continue
            if (sums := self.imatrix.for_tensor(tensor)) is None or not sums.any():
                gaps.append(tensor.name)
            elif unused := int((~sums.any(axis=1)).sum()):
                gaps.append(f"{unused} experts of {tensor.name}")
        if gaps:
            log.warning(
                "%s has zeros or nothing for %s, where all columns will count alike",
                *(self.imatrix.path, _some(gaps)),
            )

    def _say(self, level: int, message: str) -> None:
        log.log(level, "%s", self._labelled(message))

    def _labelled(self, message: str) -> str:
        """A ladder's rungs must be told apart."""
        return f"for {self.request.label}, {message}" if self.request.type else message


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if names[3:] else "")


def _pattern_for(names: Sequence[str]) -> str:
    """One that matches these and no others. Tensors that lie in the same blocks share a part."""
    blocks: dict[str, list[str]] = defaultdict(list)
    options = []
    for name in names:
        if match := re.fullmatch(r"blk\.(\d+)\.(.*)", name):
            blocks[re.escape(match[2])].append(match[1])
        else:
            options.append(re.escape(name))
    for numbers in dict.fromkeys(map(tuple, blocks.values())):
        rests = (rest for rest, own in blocks.items() if tuple(own) == numbers)
        options.append(rf"blk\.({'|'.join(numbers)})\.({'|'.join(rests)})")
    return f"^({'|'.join(options)})$"
