"""The step of `repack` that chooses a type for each tensor but the table."""

import logging
from collections import Counter

from ggufkit.container.header import Tensor
from ggufkit.container.roles import TABLE
from ggufkit.container.types import TensorType
from ggufkit.container.values import text, u32
from ggufkit.errors import UsageError
from ggufkit.ngram.geometry import has_table
from ggufkit.quant.formats import encodable, file_type_of
from ggufkit.quant.imatrix import Imatrix
from ggufkit.quant.policy import EMBEDDINGS, Rule, TypeRequest, choose_types
from ggufkit.rewrite.draft import Draft
from ggufkit.rewrite.output.conversion import converted
from ggufkit.store.provenance import IMATRIX_KEY

_QUANTIZATION_VERSION = 2
log = logging.getLogger(__name__)


def plan_types(draft: Draft, imatrix: Imatrix | None) -> None:
    options, model = draft.options, draft.model
    rules = tuple(map(Rule.parse, options.tensor_type))
    tensors = [t for t in model.tensors.values() if not (t.name == TABLE and has_table(model))]
    for pattern, _ in rules:
        if not any(pattern.search(tensor.name) for tensor in tensors):
            raise UsageError(
                f"--tensor-type {pattern.pattern!r} matches no tensor; the table goes by "
                "--table-type. `ggufkit inspect --tensors` lists the names"
            )
    notes: Counter[str] = Counter()
    changed = []
    for tensor, kind, note in choose_types(tensors, TypeRequest(options.type, rules, options.pure)):
        notes[note] += bool(note)
        if kind != tensor.type:
            changed.append(model.tensors[tensor.name])
            change_type(draft, changed[-1], kind, imatrix)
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
