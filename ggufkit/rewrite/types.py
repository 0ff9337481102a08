"""The types phase, for types that are named: a mix, rules for tensors, and `--target`.

It also holds what follows any choice of types, a budget's too: GPTQ, and the keys that record it.
"""

import logging
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from ggufkit.container.header import Tensor, TensorShape
from ggufkit.container.metadata import Kind, Value, u32
from ggufkit.container.tensors import TABLE, block_of, parts_of
from ggufkit.container.types import TensorType
from ggufkit.errors import UsageError
from ggufkit.llamacpp.loader import review
from ggufkit.llamacpp.targets import Target, unknown_names
from ggufkit.llamacpp.tensors import needs_float
from ggufkit.quant import prior
from ggufkit.quant.cautions import Cautions, has_importance, warn_if_too_lossy
from ggufkit.quant.formats import ENCODABLE, file_type_of, saves_nothing
from ggufkit.quant.imatrix import KEYS_PREFIX, Imatrix
from ggufkit.quant.policy import (
    Choice,
    TypeRequest,
    choose_types,
    needs_imatrix,
    type_for_target,
    without_imatrix,
)
from ggufkit.rewrite.draft import Change, Draft, GptqContent, OutTensor
from ggufkit.rewrite.inputs import SharedInputs
from ggufkit.rewrite.options import Options
from ggufkit.rewrite.table import require_loadable_table, table_type_is_fixed
from ggufkit.store.manifest import GPTQ_KEY, REQUANTIZED_KEY
from ggufkit.table.model import is_hashed_table, without_hashed_table, without_stub

if TYPE_CHECKING:
    from ggufkit.calibrate.calibration import Calibration

_QUANTIZATION_VERSION = 2
_FILE_TYPE_KEY = "general.file_type"
_NEARLY_ALL = 0.95
log = logging.getLogger(__name__)


class NamedTypes(NamedTuple):
    """The result of applying a mix and rules."""

    draft: Draft
    table_type: str | None = None  # what they chose for the n-gram table, which its phase applies
    refusal: UsageError | None = None  # why the output can be planned but not written


def apply_named_types(
    draft: Draft, types: TypeRequest, options: Options, inputs: SharedInputs, output: str
) -> NamedTypes:
    """Give each tensor the type that the mix and the rules say. Warnings call it `output`."""
    if not types:
        return NamedTypes(draft)
    choices = _choose(draft, types, options, inputs)
    cautions = Cautions(draft, types, choices, inputs.importance, inputs.calibrated)
    cautions.log_warnings()
    refusal = cautions.missing_imatrix()
    if not (options.has_budget or inputs.target):  # Those may still change other tensors.
        refusal = refusal or cautions.nothing_changes()
    changed = {choice.tensor.name: choice.type for choice in choices if choice.changes}
    if not (refusal or options.has_budget) and prior.applies_to(draft):
        warn_if_too_lossy(output, prior.loss_of_types(draft, changed), measured=False)
    table_type, wanted = None, []
    for name, kind in changed.items():
        if is_hashed_table(draft, name):
            table_type = kind.name
        else:
            wanted.append((draft.source.tensors[name], kind))
    draft = with_types(draft, wanted, inputs.importance)
    # A model that stays mostly what it was keeps its file type.
    majority = sum(math.prod(c.tensor.shape) * (c.changes - c.spared) for c in choices)
    if types.type and majority > 0:
        file_type = types.mix.file_type if types.mix else file_type_of(types.base())
        draft = _with_file_type(draft, file_type)
    return NamedTypes(draft, table_type, refusal)


def _choose(
    draft: Draft, types: TypeRequest, options: Options, inputs: SharedInputs
) -> list[Choice]:
    """Choose the types. As in llama-quantize, a mix or a rule also covers a stock n-gram table."""
    covers_table = (types.mix or types.rule_for(TABLE)) and not table_type_is_fixed(draft, options)
    tensors = list(draft.tensors.values()) if covers_table else without_hashed_table(draft)
    weighted = bool(inputs.importance or inputs.calibrated)

    def lacks_importance(choice: Choice) -> bool:
        # llama-imatrix measures nothing outside the blocks, so no imatrix could cover those.
        if block_of(choice.tensor.name) is not None or not needs_imatrix(choice, types):
            return False
        return weighted and not has_importance(choice.tensor, inputs.importance, inputs.calibrated)

    return [
        without_imatrix(choice, inputs.target) if lacks_importance(choice) else choice
        for choice in choose_types(draft, tensors, types, weighted, inputs.target)
    ]


def with_types(
    draft: Draft, wanted: Sequence[tuple[Tensor, TensorType]], imatrix: Imatrix | None
) -> Draft:
    """Return the draft with each of these source tensors encoded in its new type."""
    if not wanted:
        return draft
    from ggufkit.rewrite.encode import encoded_tensor  # This imports numba.

    draft = draft.with_tensors(
        (encoded_tensor(tensor, kind, imatrix) for tensor, kind in wanted),
        (Change(tensor.name, tensor.type.name, kind.name) for tensor, kind in wanted),
    )
    return draft.without_keys(KEYS_PREFIX).with_keys(imatrix.keys) if imatrix else draft


def convert_for_target(
    draft: Draft, target: Target, options: Options, imatrix: Imatrix | None
) -> Draft:
    """Convert or unfuse each tensor that the target engine cannot load, new types included.

    Such a tensor starts again from the source's, so that it is never encoded twice.
    """
    for _, message in unknown_names(target, draft):
        raise UsageError(message)
    require_loadable_table(draft, target)
    tensors, wanted, redone = [], [], set()
    for name, planned in draft.tensors.items():
        whole = draft.source.tensors.get(name)
        parts = [] if not whole else [whole] if target.fused else parts_of(draft, whole)
        if not whole or (len(parts) == 1 and target.accepts(planned.type)):
            tensors.append(planned)
            continue
        kind = type_for_target(planned, target)
        if target.accepts(whole.type) and saves_nothing(whole.type, kind):
            kind = whole.type
        tensors += map(OutTensor.copy_of, parts)
        wanted += [(part, kind) for part in parts if kind != part.type]
        redone.add(name)
    if redone or not options.has_budget:  # A budget has chosen among the target's types already.
        log.info("%d tensors need converting for %s", len(redone), target.name)
    changes = tuple(change for change in draft.changes if change.tensor not in redone)
    draft = replace(draft, tensors={tensor.name: tensor for tensor in tensors}, changes=changes)
    draft = with_types(draft, wanted, imatrix)
    if 2 * _trunk_weights(part for part, _ in wanted) > _trunk_weights(tensors):
        draft = with_file_type_of_content(draft)
    if errors := review(draft).errors:  # No type can mend a fault of the header.
        more = f" (and for {len(errors) - 1} more, which `validate` lists)" if errors[1:] else ""
        cause = f"{target.name} would refuse the output for this{more}: {errors[0].cause}"
        raise UsageError(cause, errors[0].remedy)
    return draft


def _trunk_weights(tensors: Iterable[TensorShape]) -> int:
    return sum(math.prod(tensor.shape) for tensor in tensors if tensor.name != TABLE)


def with_file_type_of_content(draft: Draft) -> Draft:
    """Set `general.file_type` if nearly all weights have one type, and otherwise remove it.

    No value describes any other choice of types. Without the key, llama.cpp says that it guessed.
    """
    weights = Counter[TensorType]()
    for tensor in quantizable(draft):
        weights[tensor.type] += math.prod(tensor.shape)
    uniform = (kind for kind in ENCODABLE if weights[kind] > _NEARLY_ALL * weights.total())
    return _with_file_type(draft, next(map(file_type_of, uniform), None))


def _with_file_type(draft: Draft, file_type: int | None) -> Draft:
    draft = draft.with_keys({"general.quantization_version": u32(_QUANTIZATION_VERSION)})
    if file_type is None:
        return draft.without_keys(_FILE_TYPE_KEY)
    return draft.with_keys({_FILE_TYPE_KEY: u32(file_type)})


def quantizable(draft: Draft) -> list[TensorShape]:
    """Return the tensors that llama-quantize would choose a type for."""
    return [t for t in without_stub(draft) if not needs_float(t, draft, mixed=True)]


def with_gptq(draft: Draft, calibration: "Calibration") -> Draft:
    """Have GPTQ round each matrix that gets a new type below 8 bits. Finer types gain nothing."""
    from ggufkit.calibrate.gptq import RoundingTask  # This imports numba.

    tensors, names = [], draft.keys.texts(GPTQ_KEY, [])
    for whole in calibration.matrices.values():
        for old in [whole] if whole.name in draft.tensors else parts_of(draft.source, whole):
            new = draft.tensors[old.name]
            if new.type != old.type and new.type.bits < 8:
                content = GptqContent(RoundingTask(old, new.type), calibration)
                tensors.append(replace(new, content=content, signature=calibration.sample.digest))
                names += [part.name for part in parts_of(draft.source, old)]
    if not tensors:
        return draft
    return draft.with_tensors(tensors).with_keys({GPTQ_KEY: Value.array(Kind.STRING, names)})


def check_gptq_is_used(draft: Draft, inputs: SharedInputs, output: str) -> None:
    """Refuse a calibration that rounds nothing, unless a budget or another rung may need it."""
    if not any(isinstance(tensor.content, GptqContent) for tensor in draft.tensors.values()):
        reason = f"{output} gets no new type below 8 bits"
        if inputs.options.type:
            raise UsageError(f"--calibrate has no effect, as {reason}", "Leave it out")
        log.info("%s, so GPTQ rounds nothing in it", reason)


def with_changes_listed(draft: Draft) -> Draft:
    """List each new type in a key, by which `verify` tells it from a mixed-up shard."""
    if not draft.changes:
        return draft
    entries = draft.keys.texts(REQUANTIZED_KEY, [])
    for name, _, new_type in draft.changes:
        whole = draft.source.tensors.get(name)
        names = [part.name for part in parts_of(draft, whole)] if whole else [name]
        entries += [f"{each}={new_type}" for each in names]
    return draft.with_keys({REQUANTIZED_KEY: Value.array(Kind.STRING, entries)})
