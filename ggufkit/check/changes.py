"""Which tensors an output may hold other values for, going by what its keys say was done.

ggufkit lists them in a key. Another quantizer shows only in `general.file_type` and `quantize.*`,
and may have changed any tensor's type. With neither sign the output is exact, so that a shard from
another quant cannot pass for a deliberate change.
"""

import re
from dataclasses import dataclass

from ggufkit.container.fused import unfused
from ggufkit.container.header import Tensor
from ggufkit.container.model import Model
from ggufkit.container.roles import TABLE, is_table_only
from ggufkit.container.types import TensorType
from ggufkit.ngram.paged import is_paged, open_table_files
from ggufkit.quant.table_types import table_type_by_name
from ggufkit.rewrite.assignments import key_of
from ggufkit.store.manifest import Manifest
from ggufkit.store.provenance import (
    FEEDBACK_KEY,
    IMATRIX_KEY,
    REQUANTIZED_KEY,
    requantized,
    steering_keys,
)


@dataclass(frozen=True)
class Changes:
    bits: dict[str, float]  # per weight, of each tensor that may differ; by its unfused name
    via: dict[str, set[TensorType]]  # the types that it had in steps between the two models
    weighted: bool  # whether an importance matrix had a part
    fed_back: set[str]  # the tensors that were rounded with feedback in those steps
    declared: set[str]  # the keys that the manifest says were set or unset
    steered: list[str]  # those of them by which the logits may differ

    @property
    def exact(self) -> bool:
        return not self.bits and not self.steered


def changes_between(original: Model, output: Model, manifest: Manifest | None) -> Changes:
    earlier = len(original.keys.texts(REQUANTIZED_KEY, []))
    if is_table_only(output):  # which lists only the table's changes
        earlier = len(requantized(original).get(TABLE, []))
    listed = requantized(output, skip=earlier)
    keys, declared = {*original.metadata, *output.metadata}, _declared_keys(manifest)
    if manifest and manifest.steps[0].get("source") == original.path.name:
        keys -= declared  # ggufkit made every step, so its own edits are no other program's sign
    signs = (key for key in keys if key == "general.file_type" or key.startswith("quantize."))
    foreign = not (listed or is_table_only(output)) and any(
        original.metadata.get(k) != output.metadata.get(k) for k in signs
    )
    before, bits = unfused(original), {}
    for name, tensor in unfused(output).items():
        if not (old := before.get(name)) or not (tensor.type.known and old.type.known):
            continue
        if name in listed or (foreign and tensor.type != old.type):
            paged = name == TABLE and is_paged(output)
            bits[name] = (open_table_files(output).paging.cold_type if paged else tensor.type).bits
    via = {name: _types_in(steps[:-1], output.tensors.get(name)) for name, steps in listed.items()}
    for name in bits.keys() & via.keys():
        bits[name] = min([bits[name], *(kind.bits for kind in via[name])])
    edited = declared & output.metadata.keys() if is_table_only(output) else declared
    steered = steering_keys(original, output, sorted(edited))
    fed_back = output.keys.texts(FEEDBACK_KEY, [])[len(original.keys.texts(FEEDBACK_KEY, [])) :]
    weighted = IMATRIX_KEY in output.metadata or IMATRIX_KEY in declared  # it may have been unset
    return Changes(bits, via, weighted, set(fed_back), declared, steered)


def _types_in(steps: list[str], tensor: Tensor | None) -> set[TensorType]:
    words, width = re.findall(r"\w+", " ".join(steps)), max(tensor.width if tensor else 0, 1)
    return {kind for word in words if (kind := table_type_by_name(word, width))}


def _declared_keys(manifest: Manifest | None) -> set[str]:
    if not manifest:
        return set()
    keys = set(manifest.changed_keys)
    for step in manifest.steps:
        if isinstance(options := step.get("options"), dict):
            keys |= {key_of(str(edit)) for edit in options.get("set", ())}
            keys |= set(map(str, options.get("unset", ())))
    return keys
