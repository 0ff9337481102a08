"""The first level of `verify`: the same tensors and keys, apart from changes that are known."""

import re
from collections.abc import Iterator

from ggufkit.check.changes import Changes
from ggufkit.check.seals import check_stub
from ggufkit.container.model import Model
from ggufkit.container.tensors import TABLE, TABLE_SCALE, is_table_only, unfused
from ggufkit.errors import Finding
from ggufkit.table.paged import is_paged, open_table_files

# Keys about the files rather than the model, and those that quantizers rewrite.
_FREE_KEYS = re.compile(
    r"(split|ggufkit|quantize)\..*|general\.(file_type|quantization_version|alignment)", re.DOTALL
)


def compare_structure(original: Model, output: Model, changes: Changes) -> Iterator[Finding]:
    yield from _compare_keys(original, output, changes.declared)
    before, after = shapes_of(original), shapes_of(output)
    for name in after if is_table_only(output) else {**before, **after}:
        if name == TABLE_SCALE and TABLE in changes.types:
            continue  # new rows may have it folded in
        if name not in after:
            yield Finding("structure.tensor", f"{output.path} lacks the tensor {name}")
        elif name not in before:
            yield Finding(
                "structure.tensor", f"{unfused(output)[name].path} adds the tensor {name}"
            )
        elif before[name] != after[name]:
            message = f"{name} is {list(after[name])}, and in the original {list(before[name])}"
            yield Finding("structure.shape", message)
    if is_paged(output):
        yield from check_stub(output)


def shapes_of(model: Model) -> dict[str, tuple[int, ...]]:
    """Unfused, less the trailing 1s that llama-quantize drops; and for a stub, its table's."""
    shapes = {}
    for name, tensor in unfused(model).items():
        shape = tensor.shape
        while shape[-1:] == (1,):
            shape = shape[:-1]
        shapes[name] = shape
    if is_paged(model):
        paging = open_table_files(model).paging
        shapes[TABLE] = paging.width, paging.rows
    return shapes


def _compare_keys(original: Model, output: Model, declared: set[str]) -> Iterator[Finding]:
    for key in (
        output.metadata if is_table_only(output) else {**original.metadata, **output.metadata}
    ):
        old, new = original.metadata.get(key), output.metadata.get(key)
        if old == new or _FREE_KEYS.fullmatch(key):
            continue
        # The old value is never shown, as it may be what the publisher removed.
        now = f"{new.type_name} {new.brief()!r}" if new else "absent"
        if key in declared:
            deed = f"set to {now}" if new else "unset"
            yield Finding("structure.declared", f"{key} was {deed}", "note")
        else:
            yield Finding("structure.key", f"{output.path}: {key} is {now}, unlike the original's")
