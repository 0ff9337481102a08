"""`--type` and `--tensor-type`: new types for the tensors."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from ggufkit.container.header import Tensor, TensorShape
from ggufkit.container.metadata import Kind, Value, u32
from ggufkit.container.tensors import TABLE, block_of, parts_of
from ggufkit.container.types import TensorType
from ggufkit.llamacpp.floats import needs_float
from ggufkit.quant import prior
from ggufkit.quant.cautions import Cautions, covered, warn_if_too_lossy
from ggufkit.quant.formats import ENCODABLE, file_type_of
from ggufkit.quant.imatrix import KEYS_PREFIX, Imatrix
from ggufkit.quant.policy import Choice, choose_types, needs_imatrix, without_imatrix
from ggufkit.rewrite.draft import Change, Draft
from ggufkit.rewrite.request import Request
from ggufkit.store.manifest import REQUANTIZED_KEY
from ggufkit.table.geometry import has_table
from ggufkit.table.paged import is_paged

_QUANTIZATION_VERSION = 2
_FILE_TYPE_KEY = "general.file_type"
_NEARLY_ALL = 0.95


def convert(draft: Draft, request: Request) -> Draft:
    """A type that is chosen for an n-gram table is left to the table's own step."""
    if not (types := request.types):
        return draft
    imatrix, choices = request.materials.importance, _choices(draft, request)
    review = Cautions(draft, types, choices, imatrix, request.materials.calibrated)
    review.tell()
    refusal = review.lack_of_imatrix()
    if not (request.budget or request.target):  # which may change other tensors
        refusal = refusal or review.lack_of_change()
    draft = replace(draft, refusal=draft.refusal or refusal)
    changed = {choice.tensor.name: choice.type for choice in choices if choice.changes}
    if not (refusal or request.budget) and prior.applies_to(draft):
        warn_if_too_lossy(request.main.name, prior.loss_of_types(draft, changed), measured=False)
    if TABLE in changed and has_table(draft):
        draft = replace(draft, table_type=changed.pop(TABLE).name)
    wanted = [(draft.source.tensors[name], kind) for name, kind in changed.items()]
    draft = with_types(draft, wanted, imatrix)
    lead = sum(math.prod(c.tensor.shape) * (c.changes - c.spared) for c in choices)
    if not types.type or lead <= 0:  # the model is mostly what it was, and keeps its label
        return draft
    return _labelled(draft, types.mix.file_type if types.mix else file_type_of(types.base()))


def table_is_settled(draft: Draft, request: Request) -> bool:
    """Whether the n-gram table's type is beyond the reach of mixes, rules and budgets."""
    table = request.table
    return bool(is_paged(draft) or table.type or table.keep or table.donor)


def _choices(draft: Draft, request: Request) -> list[Choice]:
    """A mix reaches a stock n-gram table as llama-quantize's does, and so does a rule."""
    types, materials = request.types, request.materials
    imatrix, calibrated = materials.importance, materials.calibrated
    reached = types.mix or types.rule_for(TABLE)
    tensors = dict(draft.tensors)
    if has_table(draft) and (table_is_settled(draft, request) or not reached):
        tensors.pop(TABLE, None)
    weighted = bool(imatrix or calibrated)

    def beyond_any_imatrix(choice: Choice) -> bool:
        outside = block_of(choice.tensor.name) is None and needs_imatrix(choice, types)
        return weighted and outside and not covered(choice.tensor, imatrix, calibrated)

    return [
        without_imatrix(choice, request.target) if beyond_any_imatrix(choice) else choice
        for choice in choose_types(draft, tensors.values(), types, weighted, request.target)
    ]


def _labelled(draft: Draft, file_type: int | None) -> Draft:
    draft = draft.with_keys({"general.quantization_version": u32(_QUANTIZATION_VERSION)})
    if file_type is None:
        return draft.without_keys(_FILE_TYPE_KEY)
    return draft.with_keys({_FILE_TYPE_KEY: u32(file_type)})


def labelled_by_content(draft: Draft) -> Draft:
    """Declares a file type only where nearly all weights have one type. No value of the key
    describes any other choice of types, and llama.cpp then says that its own label is a guess."""
    weights = Counter[TensorType]()
    for tensor in _matrices(draft):
        weights[tensor.type] += math.prod(tensor.shape)
    uniform = (kind for kind in ENCODABLE if weights[kind] > _NEARLY_ALL * weights.total())
    return _labelled(draft, next(map(file_type_of, uniform), None))


def with_types(
    draft: Draft, wanted: Sequence[tuple[Tensor, TensorType]], imatrix: Imatrix | None
) -> Draft:
    """Each of these tensors of the source is encoded in its new type."""
    if not wanted:
        return draft
    from ggufkit.rewrite.output.conversion import converted  # brings in numba

    draft = draft.with_tensors(
        (
            converted(t, kind, imatrix.for_tensor(t) if imatrix and kind.quantized else None)
            for t, kind in wanted
        ),
        (Change(tensor.name, tensor.type.name, kind.name) for tensor, kind in wanted),
    )
    return draft.without_keys(KEYS_PREFIX).with_keys(imatrix.keys) if imatrix else draft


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
    return {tensor.name: tensor.type.name for tensor in _matrices(draft)} if draft.changes else {}


def _matrices(draft: Draft) -> list[TensorShape]:
    tensors = (t for t in draft.tensors.values() if t.name != TABLE or not is_paged(draft))
    return [tensor for tensor in tensors if not needs_float(tensor, draft, mixed=True)]
