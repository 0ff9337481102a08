"""`--type` and `--tensor-type`: new types for all tensors but the table."""

import logging
from collections import Counter
from collections.abc import Sequence

from ggufkit.container.fused import parts_of
from ggufkit.container.header import Tensor
from ggufkit.container.roles import TABLE
from ggufkit.container.types import TensorType
from ggufkit.container.values import Kind, Value, text, u32
from ggufkit.errors import UsageError
from ggufkit.ngram.geometry import has_table
from ggufkit.quant.formats import encodable, file_type_of
from ggufkit.quant.imatrix import Imatrix
from ggufkit.quant.policy import EMBEDDINGS, choose_types
from ggufkit.rewrite.draft import Change, Draft
from ggufkit.rewrite.request import Request
from ggufkit.store.provenance import IMATRIX_KEY, REQUANTIZED_KEY

_QUANTIZATION_VERSION = 2
log = logging.getLogger(__name__)


def convert(draft: Draft, request: Request) -> Draft:
    if not (types := request.types):
        return draft
    tensors = [t for t in draft.tensors.values() if not (t.name == TABLE and has_table(draft))]
    for pattern, _ in types.rules:
        if not any(pattern.search(tensor.name) for tensor in tensors):
            raise UsageError(
                f"--tensor-type {pattern.pattern!r} matches no tensor; the table goes by "
                "--table-type. `ggufkit inspect --tensors` lists the names"
            )
    choices = list(choose_types(tensors, types))
    for note, count in Counter(choice.note for choice in choices if choice.note).items():
        log.info("%d tensors %s", count, note)
    changed = [(draft.source.tensors[t.name], kind) for t, kind, _ in choices if kind != t.type]
    if request.imatrix:
        _warn_of_gaps(request.imatrix, [t for t, _ in changed if t.name != EMBEDDINGS[0]])
    draft = with_types(draft, changed, request.imatrix)
    if not (types.type and changed):
        return draft
    return draft.with_keys(
        {
            "general.quantization_version": u32(_QUANTIZATION_VERSION),
            "general.file_type": u32(file_type_of(encodable(types.type))),
        }
    )


def with_types(
    draft: Draft, wanted: Sequence[tuple[Tensor, TensorType]], imatrix: Imatrix | None
) -> Draft:
    """Each of these tensors of the source is encoded in its new type."""
    if not wanted:
        return draft
    from ggufkit.rewrite.output.conversion import converted  # brings in numba

    draft = draft.with_tensors(
        (converted(t, kind, imatrix.for_tensor(t) if imatrix else None) for t, kind in wanted),
        (Change(tensor.name, tensor.type.name, kind.name) for tensor, kind in wanted),
    )
    return draft.with_keys({IMATRIX_KEY: text(imatrix.path.name)}) if imatrix else draft


def declare(draft: Draft, request: Request) -> Draft:
    """List every change in a key, so that with no manifest the gates can still tell it from a
    mixed-up shard."""
    if not draft.changes:
        return draft
    entries = draft.keys.texts(REQUANTIZED_KEY, [])
    for name, _, now in draft.changes:
        whole = draft.source.tensors.get(name)
        names = [part.name for part in parts_of(draft, whole)] if whole else [name]
        entries += [f"{each}={now}" for each in names]
    return draft.with_keys({REQUANTIZED_KEY: Value.array(Kind.STRING, entries)})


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
