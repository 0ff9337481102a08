"""Warnings and errors about the chosen tensor types, reported before any tensor is encoded."""

import logging
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from ggufkit.container.header import TensorShape
from ggufkit.container.model import Structure
from ggufkit.errors import UsageError
from ggufkit.llamacpp.kinds import has_unknown_tensor_names, kind_of
from ggufkit.quant.budget import TOO_LOSSY
from ggufkit.quant.formats import quantized_already
from ggufkit.quant.imatrix import Imatrix
from ggufkit.quant.policy import EMBEDDINGS, Choice, TypeRequest, needs_imatrix

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Cautions:
    """Checks the types chosen for a model's tensors, to tell the user where they differ from the
    request, lack an imatrix, or change nothing."""

    model: Structure
    request: TypeRequest
    choices: Sequence[Choice]
    imatrix: Imatrix | None
    calibrated: Collection[str] = ()  # tensors that --calibrate measures, which need no imatrix

    @property
    def _changed(self) -> list[Choice]:
        return [choice for choice in self.choices if choice.changes]

    def log_warnings(self) -> None:
        """Log where the choices differ from the request, and what the imatrix lacks. Raise
        UsageError if a --tensor-type matches no tensor."""
        self._check_rules()
        self._log_notes()
        unknown = has_unknown_tensor_names(self.model) and kind_of(self.model) != "table"
        if unknown and self._changed:
            log.warning(
                "%s is no llama.cpp model, so only their names say which tensors must stay in "
                "float. If its program refuses one, keep that with --tensor-type NAME=keep",
                self.model.path,
            )
        if self.imatrix:
            weighted = (choice.tensor for choice in self._changed if choice.type.quantized)
            warn_of_gaps(self.imatrix, weighted, self.calibrated)

    def missing_imatrix(self) -> UsageError | None:
        """Return the error to raise if a chosen type needs an importance matrix and has none."""
        needy = [c for c in self.choices if needs_imatrix(c, self.request)]
        lacking = [c for c in needy if not has_importance(c.tensor, self.imatrix, self.calibrated)]
        if not lacking:
            return None
        kinds = sorted({choice.type.name for choice in lacking})
        need = f"{' and '.join(kinds)} {'need' if kinds[1:] else 'needs'} an importance matrix"
        if not (self.imatrix or self.calibrated):
            remedy = "Add --imatrix with the model's own, or --calibrate with some text"
            return UsageError(self._with_label(need), remedy)
        names = [choice.tensor.name for choice in lacking]
        origin = self.imatrix.path if self.imatrix else "--calibrate"
        return UsageError(
            self._with_label(f"{need}, and {origin} has nothing for {first_few(names)}"),
            f"Use one that covers the model, or add --tensor-type '{_pattern_for(names)}=Q4_K'",
        )

    def nothing_changes(self) -> UsageError | None:
        """Return the error to raise if no tensor changes type, so that the output would be a
        mislabelled copy. If the model already has the requested types, only log a warning and
        return None."""
        if self._changed:
            return None
        path = self.model.path
        if spared := list(filter(_is_kept_quantized, self.choices)):
            kinds = " and ".join(sorted({choice.tensor.type.name for choice in spared}))
            cause = f"{path} has {kinds} already, and more bits cannot bring back what that lost"
            remedy = "Start from an F16 or BF16 release, or name a smaller type"
        elif self.request.type and not any(map(self._has_base_type, self.choices)):
            cause = f"every tensor of {path} has to keep its type, or was told to"
            remedy = "Use the file as it is"
        else:
            log.warning("%s", self._with_label("no tensor changes its type"))
            return None
        return UsageError(self._with_label(f"nothing would change: {cause}"), remedy)

    def _has_base_type(self, choice: Choice) -> bool:
        shape = choice.tensor.shape
        return bool(shape) and choice.type == self.request.base(shape[0])

    def _log_notes(self) -> None:
        """Log each distinct `Choice.note` once, with the number of tensors that it applies to."""
        for note in dict.fromkeys(choice.note for choice in self.choices if choice.note):
            noted = [choice for choice in self.choices if choice.note == note]
            widths = " or ".join(map(str, sorted({w for c in noted for w in c.tensor.shape[:1]})))
            level = logging.WARNING if _is_kept_quantized(noted[0]) else logging.INFO
            message = f"{len(noted)} tensors {note.format(width=widths)}"
            log.log(level, "%s", self._with_label(message))

    def _check_rules(self) -> None:
        for pattern, _, file in self.request.rules:
            if any(pattern.search(choice.tensor.name) for choice in self.choices):
                continue
            if not file:
                raise UsageError(
                    f"--tensor-type {pattern.pattern!r} matches no tensor; it cannot reach a "
                    "table that is paged or has a --table-type",
                    "`ggufkit inspect --tensors` lists the names",
                )
            log.warning("%r in %s matches no tensor", pattern.pattern, file)

    def _with_label(self, message: str) -> str:
        """Prefix a message with the requested type, since one command may make several mixes."""
        return f"for {self.request.label}, {message}" if self.request.type else message


def has_importance(
    tensor: TensorShape, imatrix: Imatrix | None, calibrated: Collection[str]
) -> bool:
    """Tell whether a tensor is calibrated, or has an imatrix entry that is not all zeros."""
    if tensor.name in calibrated:
        return True
    sums = imatrix.for_tensor(tensor) if imatrix else None
    return sums is not None and bool(sums.any())


def warn_of_gaps(
    imatrix: Imatrix, tensors: Iterable[TensorShape], calibrated: Collection[str]
) -> None:
    """Warn of tensors and experts that have no entry in the imatrix, or only zeros. Embeddings,
    which llama-imatrix normally omits, and `calibrated` tensors are skipped."""
    gaps = []
    for tensor in tensors:
        if tensor.name in EMBEDDINGS or tensor.name in calibrated:
            continue
        if (sums := imatrix.for_tensor(tensor)) is None or not sums.any():
            gaps.append(tensor.name)
        elif unused := int((~sums.any(axis=1)).sum()):
            gaps.append(f"{unused} experts of {tensor.name}")
    if gaps:
        log.warning(
            "%s has zeros or nothing for %s, where all columns will count alike. A tensor with "
            "no entry gets no type that needs one",
            imatrix.path,
            first_few(gaps),
        )


def warn_if_too_lossy(name: str, loss: float, *, measured: bool) -> None:
    """Warn if the KL divergence predicted for an output makes it not worth having."""
    if loss < TOO_LOSSY:
        return
    guess = ". That is a guess from a small model; `ggufkit verify` measures this one"
    log.warning(
        "%s is predicted to lose too much to be worth having, with a KL divergence of %.2g. A "
        "smaller model in more bits, or a larger file with `ggufkit exec`, would do better%s",
        *(name, loss, "" if measured else guess),
    )


def _is_kept_quantized(choice: Choice) -> bool:
    return choice.spared and quantized_already(choice.tensor.type)


def first_few(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if names[3:] else "")


def _pattern_for(names: Sequence[str]) -> str:
    """Return a regular expression that matches exactly these tensor names, to suggest in an error
    message. To keep it short, names that occur in the same set of layers are grouped."""
    blocks: dict[str, list[str]] = defaultdict(list)
    options = []
    for name in names:
        if match := re.fullmatch(r"blk\.(\d+)\.(.*)", name):
            blocks[re.escape(match[2])].append(match[1])
        else:
            options.append(re.escape(name))
    for numbers in dict.fromkeys(map(tuple, blocks.values())):
        rests = (rest for rest, layers in blocks.items() if tuple(layers) == numbers)
        options.append(rf"blk\.({'|'.join(numbers)})\.({'|'.join(rests)})")
    return f"^({'|'.join(options)})$"
