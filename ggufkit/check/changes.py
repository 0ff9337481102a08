"""How an output differs from its original, and which of that it declares.

Every limit follows from the types that the output's tensors have. What its keys and its manifest
say only tells a deliberate change from an accident, such as a shard from another quant. ggufkit
lists the tensors that it requantized in a key. Another quantizer shows only in `general.file_type`
and `quantize.*`, and may have changed any tensor's type.
"""

from dataclasses import dataclass

from ggufkit.container.model import Model
from ggufkit.container.tensors import TABLE, is_table_only, unfused
from ggufkit.container.types import TensorType
from ggufkit.rewrite.assignments import key_of
from ggufkit.store.manifest import REQUANTIZED_KEY, Manifest, requantized, steering_keys
from ggufkit.table.paged import is_paged, open_table_files


@dataclass(frozen=True)
class Changes:
    types: dict[str, TensorType]  # of each tensor that may differ, by its unfused name
    declared: set[str]  # the keys that the manifest says were set or unset
    steered: list[str]  # those of them by which the logits may differ

    @property
    def exact(self) -> bool:
        return not self.types and not self.steered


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
    before, types = unfused(original), {}
    for name, tensor in unfused(output).items():
        if not (old := before.get(name)) or not (tensor.type.known and old.type.known):
            continue
        if name == TABLE and name in listed:
            # A table may get other rows in the same type: from --table-from, or by paging anew.
            paged = is_paged(output)
            types[name] = open_table_files(output).paging.cold_type if paged else tensor.type
        elif tensor.type != old.type and (foreign or name in listed):
            types[name] = tensor.type
    edited = declared & output.metadata.keys() if is_table_only(output) else declared
    return Changes(types, declared, steering_keys(original, output, sorted(edited)))


def _declared_keys(manifest: Manifest | None) -> set[str]:
    if not manifest:
        return set()
    keys = set(manifest.changed_keys)
    for step in manifest.steps:
        if isinstance(options := step.get("options"), dict):
            keys |= {key_of(str(edit)) for edit in options.get("set", ())}
            keys |= set(map(str, options.get("unset", ())))
    return keys
