"""What a user should know of the chosen types before hours of work begin."""

import logging
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from ggufkit.container.header import TensorShape
from ggufkit.container.kinds import kind_of
from ggufkit.container.model import Structure
from ggufkit.container.tensors import TABLE
from ggufkit.errors import UsageError
from ggufkit.llamacpp.floats import has_foreign_names
from ggufkit.quant.budget import TOO_LOSSY
from ggufkit.quant.imatrix import Imatrix
from ggufkit.quant.policy import OUTPUT, TOKENS, Choice, TypeRequest, needs_imatrix

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Cautions:
    model: Structure
    request: TypeRequest
    choices: Sequence[Choice]
    imatrix: Imatrix | None
    calibrated: Collection[str] = ()  # these need no imatrix

    @property
    def _changed(self) -> list[Choice]:
        return [choice for choice in self.choices if choice.changes]

    def tell(self) -> None:
        self._check_rules()
        self._tell_notes()
        if self._changed and has_foreign_names(self.model) and kind_of(self.model) != "table":
            log.warning(
                "%s is no llama.cpp model, so only their names say which tensors must stay in "
                "float. If its program refuses one, keep that with --tensor-type NAME=keep",
                self.model.path,
            )
        if self.imatrix:
            weighted = (choice.tensor for choice in self._changed if choice.type.quantized)
            warn_of_gaps(self.imatrix, weighted, self.calibrated)

    def lack_of_imatrix(self) -> str:
        """Returns a refusal if a type needs an importance matrix and has none."""
        needy = [c for c in self.choices if needs_imatrix(c, self.request)]
        lacking = [c for c in needy if not covered(c.tensor, self.imatrix, self.calibrated)]
        if not lacking:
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
        return self._labelled(problem)

    def lack_of_change(self) -> str:
        """Returns a refusal if the output would be a copy under the name of types that it lacks.
        A model that has those types already may be copied."""
        if self._changed:
            return ""
        path = self.model.path
        if spared := list(filter(_is_quantized_already, self.choices)):
            kinds = " and ".join(sorted({choice.tensor.type.name for choice in spared}))
            return self._labelled(
                f"nothing would change: {path} has {kinds} already, and more bits cannot bring "
                "back what that lost. Start from an F16 or BF16 release, or name a smaller type"
            )
        present = (
            c.type == self.request.base(c.tensor.shape[0]) for c in self.choices if c.tensor.shape
        )
        if self.request.type and not any(present):
            return self._labelled(
                f"nothing would change: every tensor of {path} has to keep its type, or was told "
                "to. Use the file as it is"
            )
        self._say(logging.WARNING, "no tensor changes its type")
        return ""

    def _tell_notes(self) -> None:
        for note in dict.fromkeys(choice.note for choice in self.choices if choice.note):
            noted = [choice for choice in self.choices if choice.note == note]
            widths = " or ".join(map(str, sorted({w for c in noted for w in c.tensor.shape[:1]})))
            level = logging.WARNING if _is_quantized_already(noted[0]) else logging.INFO
            self._say(level, f"{len(noted)} tensors {note.format(width=widths)}")

    def _check_rules(self) -> None:
        for pattern, _, file in self.request.rules:
            if any(pattern.search(choice.tensor.name) for choice in self.choices):
                continue
            if not file:
                raise UsageError(
                    f"--tensor-type {pattern.pattern!r} matches no tensor; it cannot reach a "
                    "table that is paged or has a --table-type. `ggufkit inspect --tensors` "
                    "lists the names"
                )
            log.warning("%r in %s matches no tensor", pattern.pattern, file)

    def _say(self, level: int, message: str) -> None:
        log.log(level, "%s", self._labelled(message))

    def _labelled(self, message: str) -> str:
        """A ladder's rungs must be told apart."""
        return f"for {self.request.label}, {message}" if self.request.type else message


def covered(tensor: TensorShape, imatrix: Imatrix | None, calibrated: Collection[str]) -> bool:
    """Whether the importance of a tensor's columns is known."""
    if tensor.name in calibrated:
        return True
    sums = imatrix.for_tensor(tensor) if imatrix else None
    return sums is not None and bool(sums.any())


def warn_of_gaps(
    imatrix: Imatrix, tensors: Iterable[TensorShape], calibrated: Collection[str]
) -> None:
    """Names those of `tensors` that an imatrix usually covers, and this one does not."""
    gaps = []
    for tensor in tensors:
        if tensor.name in (TOKENS, OUTPUT, TABLE) or tensor.name in calibrated:
            continue
        if (sums := imatrix.for_tensor(tensor)) is None or not sums.any():
            gaps.append(tensor.name)
        elif unused := int((~sums.any(axis=1)).sum()):
            gaps.append(f"{unused} experts of {tensor.name}")
    if gaps:
        log.warning(
            "%s has zeros or nothing for %s, where all columns will count alike. A tensor with "
            "no entry gets no type that needs one",
            *(imatrix.path, _some(gaps)),
        )


def warn_if_too_lossy(name: str, loss: float, *, measured: bool) -> None:
    if loss < TOO_LOSSY:
        return
    guess = ". That is a guess from a small model; `ggufkit verify` measures this one"
    log.warning(
        "%s is predicted to lose too much to be worth having, with a KL divergence of %.2g. A "
        "smaller model in more bits, or a larger file with `ggufkit exec`, would do better%s",
        *(name, loss, "" if measured else guess),
    )


def _is_quantized_already(choice: Choice) -> bool:
    return choice.spared and choice.tensor.type.bits < 16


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
