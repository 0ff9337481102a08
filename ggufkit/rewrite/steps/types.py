"""The step of `repack` that chooses a type for each tensor but the table."""

import logging
import re
from collections import Counter

from ggufkit.container.header import Tensor
from ggufkit.container.roles import TABLE, needs_float
from ggufkit.container.types import INTEGER_TYPES, TensorType
from ggufkit.container.values import text, u32
from ggufkit.errors import UsageError
from ggufkit.ngram.geometry import has_table
from ggufkit.quant.imatrix import Imatrix
from ggufkit.quant.names import EMBEDDINGS, encodable, file_type_of, type_for
from ggufkit.rewrite.draft import Draft
from ggufkit.rewrite.output.conversion import converted
from ggufkit.store.provenance import IMATRIX_KEY

_QUANTIZATION_VERSION = 2
log = logging.getLogger(__name__)


def plan_types(draft: Draft, imatrix: Imatrix | None) -> None:
    options, model = draft.options, draft.model
    rules = list(map(_parse_rule, options.tensor_type))
    tensors = [t for t in model.tensors.values() if not (t.name == TABLE and has_table(model))]
    for pattern, _ in rules:
        if not any(pattern.search(tensor.name) for tensor in tensors):
            raise UsageError(
                f"--tensor-type {pattern.pattern!r} matches no tensor; the table goes by "
                "--table-type. `ggufkit inspect --tensors` lists the names"
            )
    notes: Counter[str] = Counter()
    changed = []
    for tensor in tensors:
        named = next((name for pattern, name in rules if pattern.search(tensor.name)), None)
        if not (name := named or options.type):
            continue
        if not tensor.type.known:
            notes[f"copied, as they have a fork's {tensor.type.name}"] += 1
        elif needs_float(tensor) or tensor.type in INTEGER_TYPES:
            notes["left alone, as llama.cpp needs them in float"] += bool(named)
        elif (kind := _choose(tensor, name, bool(named) or options.pure, notes)) != tensor.type:
            change_type(draft, tensor, kind, imatrix)
            changed.append(tensor)
    for note, count in (+notes).items():
        log.info("%d tensors %s", count, note)
    if imatrix:
        _warn_of_gaps(imatrix, [t for t in changed if t.name != EMBEDDINGS[0]])
    if options.type and changed:
        draft.metadata["general.quantization_version"] = u32(_QUANTIZATION_VERSION)
        draft.metadata["general.file_type"] = u32(file_type_of(encodable(options.type)))


def change_type(draft: Draft, tensor: Tensor, kind: TensorType, imatrix: Imatrix | None) -> None:
    draft.tensors[tensor.name] = converted(
        tensor, kind, imatrix.for_tensor(tensor) if imatrix else None
    )
    draft.lossy[tensor.name] = {"from": tensor.type.name, "to": kind.name}
    if imatrix:
        draft.metadata[IMATRIX_KEY] = text(imatrix.path.name)


def _parse_rule(rule: str) -> tuple[re.Pattern[str], str]:
    pattern, _, name = rule.rpartition("=")
    if not pattern:
        raise UsageError(f"--tensor-type {rule!r} is not REGEX=TYPE. For example: _exps=iq3")
    encodable(name)
    try:
        return re.compile(pattern), name
    except re.error as error:
        raise UsageError(f"--tensor-type {pattern!r} is no regular expression: {error}") from None


def _choose(tensor: Tensor, name: str, literally: bool, notes: Counter[str]) -> TensorType:
    kind, wanted = type_for(tensor, name, literally)
    if not wanted.fits(tensor.width):
        cause = f"{wanted.name} needs rows in multiples of {wanted.block}, not {tensor.width}"
        notes[f"fall back to {kind.name}: {cause}"] += 1
    return kind


def _warn_of_gaps(imatrix: Imatrix, tensors: list[Tensor]) -> None:
    gaps = []
    for tensor in tensors:
        if (sums := imatrix.for_tensor(tensor)) is None or not sums.any():
            gaps.append(tensor.name)
        elif unused := int((~sums.any(axis=1)).sum()):
            gaps.append(f"{unused} experts of {tensor.name}")
    if gaps:
        more = f" and {len(gaps) - 3} more" if gaps[3:] else ""
        log.warning(
            "%s has zeros or nothing for %s%s, where all columns will count alike",
            *(imatrix.path, ", ".join(gaps[:3]), more),
        )
