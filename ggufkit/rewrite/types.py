"""The types phase, for types given explicitly: a mix such as Q4_K_M, --tensor-type and --target.

This module also has the steps that follow any choice of types, including a budget's: rotating,
scheduling GPTQ, and recording the new types in the metadata.
"""

import logging
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from ggufkit.container.header import Tensor, TensorShape
from ggufkit.container.metadata import Kind, Value, u32, value_or
from ggufkit.container.model import Model
from ggufkit.container.tensors import TABLE, block_of, group_of, parts_of, unfused_tensors
from ggufkit.container.types import TensorType
from ggufkit.errors import UsageError
from ggufkit.llamacpp.kinds import is_rotated
from ggufkit.llamacpp.loader import review
from ggufkit.llamacpp.rotation import GUARD_TYPE, missing_guard, rotation_of
from ggufkit.llamacpp.targets import Target, unknown_names
from ggufkit.llamacpp.tensors import needs_float
from ggufkit.quant import prior
from ggufkit.quant.cautions import Cautions, first_few, has_importance, warn_if_too_lossy
from ggufkit.quant.formats import ENCODABLE, file_type_of, saves_nothing
from ggufkit.quant.imatrix import AUTO_DATASET, DATASET, KEYS_PREFIX, Imatrix, imatrix_keys
from ggufkit.quant.policy import (
    KEEP,
    Choice,
    TypeRequest,
    choose_types,
    needs_imatrix,
    type_for_target,
    without_imatrix,
)
from ggufkit.rewrite.draft import Change, Draft, GptqContent, OutTensor, literal
from ggufkit.rewrite.inputs import SharedInputs
from ggufkit.rewrite.options import Options
from ggufkit.rewrite.table import mix_covers_table, require_loadable_table
from ggufkit.store.manifest import GPTQ_KEY, REQUANTIZED_KEY
from ggufkit.table.model import is_hashed_table, is_paged, without_hashed_table, without_stub

if TYPE_CHECKING:
    from ggufkit.calibrate.calibration import Calibration

_QUANTIZATION_VERSION = 2
_FILE_TYPE_KEY = "general.file_type"
_GUARD_VALUE = b"\x38"  # 1.0 as F8_E4M3
_UNIFORM_SHARE = 0.95  # A model is named after a type that more than this share of its weights has.
log = logging.getLogger(__name__)


class NamedTypes(NamedTuple):
    """The result of `apply_named_types`."""

    draft: Draft
    table_type: str | None = None  # chosen for the n-gram table; the table phase applies it
    refusal: UsageError | None = None  # why the output can be planned but not written


def apply_named_types(
    draft: Draft, types: TypeRequest, options: Options, inputs: SharedInputs, output: str
) -> NamedTypes:
    """Give each tensor its type by the mix and --tensor-type. `output` is a name for warnings."""
    if not types:
        return NamedTypes(draft)
    choices = _choose(draft, types, options, inputs)
    cautions = Cautions(draft, types, choices, inputs.importance, inputs.calibrated)
    cautions.log_warnings()
    refusal = cautions.missing_imatrix()
    if not (options.has_budget or inputs.target or inputs.rotation):  # These may change more.
        refusal = refusal or cautions.nothing_changes()
    changed = {choice.tensor.name: choice.type for choice in choices if choice.changes}
    if not (refusal or options.has_budget) and prior.applies_to(draft):
        warn_if_too_lossy(output, prior.loss_of_types(draft, changed), measured=False)
    table_type, wanted = None, []
    for name, qtype in changed.items():
        if is_hashed_table(draft, name):
            table_type = qtype.name
        else:
            wanted.append((draft.source.tensors[name], qtype))
    draft = with_types(draft, wanted, inputs.importance)
    # `general.file_type` changes only if more weights are converted than are spared.
    majority = sum(math.prod(c.tensor.shape) * (c.changes - c.spared) for c in choices)
    if types.type and majority > 0:
        file_type = types.mix.file_type if types.mix else file_type_of(types.base())
        draft = _with_file_type(draft, file_type)
    elif inputs.type_donor and majority > 0:
        draft = _with_file_type(draft, value_or(inputs.type_donor.metadata, _FILE_TYPE_KEY, -1))
    return NamedTypes(draft, table_type, refusal)


def types_from(donor: Model | None, source: Model) -> dict[str, str]:
    """Return the type that `donor`, the model of --types-from, has for each tensor of `source`.

    A fused tensor gets the finer type of its parts. A tensor that the donor lacks is left out.
    """
    if not donor:
        return {}
    theirs, copied, lacking = unfused_tensors(donor), {}, []
    if is_paged(donor):  # Its table's tensor is only a placeholder.
        del theirs[TABLE]
    for tensor in without_stub(source):
        parts = parts_of(source, source.tensors[tensor.name])
        if not (twins := [theirs[part.name] for part in parts if part.name in theirs]):
            lacking.append(tensor.name)
        elif sum(math.prod(twin.shape) for twin in twins) != math.prod(tensor.shape):
            cause = f"{donor.path} is another model: its {tensor.name} has another shape"
            raise UsageError(cause, "Give --types-from a quant of this model")
        elif (qtype := max((twin.type for twin in twins), key=lambda t: t.bits)) == tensor.type:
            copied[tensor.name] = KEEP
        else:
            copied[tensor.name] = qtype.name
    if len(lacking) > len(copied):
        cause = f"{donor.path} is another model: it lacks most tensors of {source.path}"
        raise UsageError(cause, "Give --types-from a quant of this model")
    if lacking:
        log.warning("%s lacks %s, so that keeps its type", donor.path, first_few(lacking))
    return copied


def _choose(
    draft: Draft, types: TypeRequest, options: Options, inputs: SharedInputs
) -> list[Choice]:
    """Choose the types. As in llama-quantize, this may include an unpaged n-gram table's."""
    tensors = without_hashed_table(draft)
    if mix_covers_table(draft, types, options):
        tensors = list(draft.tensors.values())
    weighted = bool(inputs.importance or inputs.calibrated)

    def lacks_importance(choice: Choice) -> bool:
        # llama-imatrix skips tensors outside the blocks, so those get a type that needs no imatrix.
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
        (encoded_tensor(tensor, qtype, imatrix) for tensor, qtype in wanted),
        (Change(tensor.name, tensor.type.name, qtype.name) for tensor, qtype in wanted),
    )
    return draft.without_keys(KEYS_PREFIX).with_keys(imatrix.keys) if imatrix else draft


def convert_for_target(
    draft: Draft, target: Target, options: Options, imatrix: Imatrix | None
) -> Draft:
    """Convert or unfuse each tensor that the target engine cannot load.

    That includes tensors that were just given a new type. Those are converted from the source's
    data again, so that nothing is quantized twice.
    """
    for _, message in unknown_names(target, draft):
        raise UsageError(message)
    require_loadable_table(draft, target)
    tensors, wanted, redone = [], [], set()
    for name, planned in draft.tensors.items():
        if not (original := draft.source.tensors.get(name)):
            tensors.append(planned)
            continue
        parts = [original] if target.fused else parts_of(draft, original)
        if len(parts) == 1 and target.accepts(planned.type):
            tensors.append(planned)
            continue
        qtype = type_for_target(planned, target)
        if target.accepts(original.type) and saves_nothing(original.type, qtype):
            qtype = original.type
        tensors += map(OutTensor.copy_of, parts)
        wanted += [(part, qtype) for part in parts if qtype != part.type]
        redone.add(name)
    if redone or not options.has_budget:  # A budget has chosen among the target's types already.
        log.info("%d tensors need converting for %s", len(redone), target.name)
    changes = tuple(change for change in draft.changes if change.tensor not in redone)
    draft = replace(draft, tensors={tensor.name: tensor for tensor in tensors}, changes=changes)
    draft = with_types(draft, wanted, imatrix)
    if 2 * _weights_outside_table(part for part, _ in wanted) > _weights_outside_table(tensors):
        draft = with_file_type_of_content(draft)
    if errors := review(draft).errors:  # These are in the header, so no conversion fixes them.
        more = f" (and for {len(errors) - 1} more, which `validate` lists)" if errors[1:] else ""
        cause = f"{target.name} would refuse the output for this{more}: {errors[0].cause}"
        raise UsageError(cause, errors[0].remedy)
    return draft


def _weights_outside_table(tensors: Iterable[TensorShape]) -> int:
    return sum(math.prod(tensor.shape) for tensor in tensors if group_of(tensor.name) != "table")


def with_file_type_of_content(draft: Draft) -> Draft:
    """Set `general.file_type` if nearly all weights have one type, and otherwise remove it.

    The key has no value for an arbitrary mix. Without it, llama.cpp reports a guessed file type.
    """
    weights = Counter[TensorType]()
    for tensor in quantizable(draft):
        weights[tensor.type] += math.prod(tensor.shape)
    uniform = (qtype for qtype in ENCODABLE if weights[qtype] > _UNIFORM_SHARE * weights.total())
    return _with_file_type(draft, next(map(file_type_of, uniform), None))


def _with_file_type(draft: Draft, file_type: int | None) -> Draft:
    draft = draft.with_keys({"general.quantization_version": u32(_QUANTIZATION_VERSION)})
    if file_type is None or file_type < 0:
        return draft.without_keys(_FILE_TYPE_KEY)
    return draft.with_keys({_FILE_TYPE_KEY: u32(file_type)})


def quantizable(draft: Draft) -> list[TensorShape]:
    """Return the tensors that llama-quantize would choose a type for."""
    return [t for t in without_stub(draft) if not needs_float(t, draft, mixed=True)]


def with_rotation(draft: Draft, inputs: SharedInputs) -> Draft:
    """Apply --rotate to the tensors that are in float or get a new type.

    One that is quantized and keeps its type is copied, as rounding it again would double its error.
    """
    old, new = draft.source.tensors, draft.tensors
    kept = [name for name in inputs.rotation.names if old[name].type == new[name].type]
    copied = {name for name in kept if old[name].type.quantized}
    if rotation := inputs.rotation.only(inputs.rotation.names - copied):
        from ggufkit.rewrite.encode import encoded_tensor  # This imports numba.

        types = {name: new[name].type for name in old if name in rotation}
        draft = draft.with_keys(rotation.keys).with_tensors(
            (encoded_tensor(old[n], types[n], inputs.importance, rotation) for n in types),
            (
                Change(n, qtype.name, qtype.name)
                for n, qtype in types.items()
                if qtype == old[n].type
            ),
        )
    return with_guard(draft, inputs.target) if draft.changes else draft


def with_guard(draft: Draft, target: Target | None) -> Draft:
    """Give a rotated model the tensor that makes older builds refuse it, if `target` loads that."""
    if not (name := missing_guard(draft)) or (target and not target.accepts(GUARD_TYPE)):
        return draft
    return draft.with_tensors([OutTensor(name, (1,), GUARD_TYPE, 1, literal(_GUARD_VALUE))])


def check_rotation_is_used(draft: Draft, output: str) -> None:
    if not is_rotated(draft):
        cause = f"--rotate has no effect, as {output} would keep the quantized matrices as they are"
        raise UsageError(cause, "Start from an F16 or BF16 release, or ask for smaller types")


def with_gptq(draft: Draft, calibration: "Calibration", inputs: SharedInputs) -> Draft:
    """Schedule sequential rounding for each matrix that gets a new type below 8 bits.

    GPTQ gains nothing in a finer type. But from the first block with such a matrix on, one in Q8_0
    still makes up for the errors before it. The calibration is recorded in the keys that
    llama-quantize writes for an imatrix.
    """
    from ggufkit.calibrate.sequential import Mix  # This imports numba.

    source, types = draft.source, {}
    for whole in calibration.matrices.values():
        for old in [whole] if whole.name in draft.tensors else parts_of(source, whole):
            if (new := draft.tensors[old.name].type) != old.type and new.quantized:
                types[old] = new
    stage_of = calibration.inference.stage_of
    if not (stages := [stage_of(t.name) or 0 for t, qtype in types.items() if qtype.bits < 8]):
        return draft
    first = min(stages)
    types = {t: qtype for t, qtype in types.items() if (stage_of(t.name) or 0) >= first}
    rounded = [part.name for tensor in types for part in parts_of(source, tensor)]
    mix = Mix(types, rotation_of(draft))
    signature = calibration.sample.digest + calibration.inference.identity + mix.name
    tensors = [
        replace(new, content=GptqContent(new.name, mix, calibration), signature=signature)
        for new in (draft.tensors[tensor.name] for tensor in mix.types)
    ]
    dataset = DATASET if inputs.options.own_calibration else AUTO_DATASET
    keys = imatrix_keys(len(calibration.matrices), len(calibration.sample.windows), dataset)
    keys[GPTQ_KEY] = Value.array(Kind.STRING, [*draft.keys.texts(GPTQ_KEY, []), *rounded])
    return draft.with_tensors(tensors).without_keys(KEYS_PREFIX).with_keys(keys)


def check_gptq_is_used(draft: Draft, inputs: SharedInputs, output: str) -> None:
    """Refuse --calibrate if GPTQ has no matrix to quantize. For a budget or ladder, only log it."""
    if not any(isinstance(tensor.content, GptqContent) for tensor in draft.tensors.values()):
        reason = f"{output} gets no new type below 8 bits"
        if inputs.options.type:
            raise UsageError(f"--calibrate has no effect, as {reason}", "Leave it out")
        log.info("%s, so GPTQ rounds nothing in it", reason)


def with_changes_listed(draft: Draft) -> Draft:
    """Record the new types in a key, so `verify` can tell them from a shard of another quant."""
    if not draft.changes:
        return draft
    entries = draft.keys.texts(REQUANTIZED_KEY, [])
    for name, _, new_type in draft.changes:
        original = draft.source.tensors.get(name)
        names = [part.name for part in parts_of(draft, original)] if original else [name]
        entries += [f"{each}={new_type}" for each in names]
    return draft.with_keys({REQUANTIZED_KEY: Value.array(Kind.STRING, entries)})
