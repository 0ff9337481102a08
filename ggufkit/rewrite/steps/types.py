"""`--type` and `--tensor-type`: new types for all tensors but the table."""

import math
from collections.abc import Sequence
from dataclasses import replace

from ggufkit.container.floats import needs_float
from ggufkit.container.fused import parts_of
from ggufkit.container.header import Tensor
from ggufkit.container.roles import TABLE
from ggufkit.container.types import TensorType
from ggufkit.container.values import Kind, Value, text, u32
from ggufkit.ngram.geometry import has_table
from ggufkit.ngram.paged import is_paged
from ggufkit.quant.cautions import Review
from ggufkit.quant.formats import file_type_of
from ggufkit.quant.imatrix import Imatrix
from ggufkit.quant.policy import choose_types
from ggufkit.rewrite.draft import Change, Draft
from ggufkit.rewrite.request import Request
from ggufkit.store.provenance import IMATRIX_KEY, REQUANTIZED_KEY

_QUANTIZATION_VERSION = 2


def convert(draft: Draft, request: Request) -> Draft:
    """A mix chooses a type for a stock table too, and leaves that to the table's own step."""
    if not (types := request.types):
        return draft
    hashed = TABLE if has_table(draft) else None
    table = request.table
    settled = is_paged(draft) or table.type or table.keep or table.donor
    others = [tensor for tensor in draft.tensors.values() if tensor.name != hashed]
    open_to_a_mix = others if settled else list(draft.tensors.values())
    tensors = open_to_a_mix if types.mix else others
    imatrix, calibrated = request.materials.importance, request.materials.calibrated
    choices = list(choose_types(draft, tensors, types, bool(imatrix or calibrated)))
    review = Review(draft, types, choices, imatrix, open_to_a_mix, calibrated)
    review.tell()
    changed = {choice.tensor.name: choice.type for choice in choices if choice.changes}
    draft = replace(draft, refusal=review.refusal())
    if hashed in changed:
        draft = replace(draft, table_type=changed[TABLE].name)
    wanted = [(draft.source.tensors[n], kind) for n, kind in changed.items() if n != hashed]
    draft = with_types(draft, wanted, imatrix)
    lead = sum(math.prod(c.tensor.shape) * (c.changes - c.spared) for c in choices)
    if not types.type or lead <= 0:  # the model is mostly what it was, and keeps its label
        return draft
    return labelled(draft, types.mix.file_type if types.mix else file_type_of(types.base()))


def labelled(draft: Draft, file_type: int) -> Draft:
    version = u32(_QUANTIZATION_VERSION)
    return draft.with_keys(
        {"general.quantization_version": version, "general.file_type": u32(file_type)}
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


def of_matrices(draft: Draft) -> dict[str, str]:
    """The type of every tensor that llama-quantize would choose one for."""
    if not draft.changes:
        return {}
    tensors = (t for t in draft.tensors.values() if t.name != TABLE or not is_paged(draft))
    return {t.name: t.type.name for t in tensors if not needs_float(t, draft, mixed=True)}
