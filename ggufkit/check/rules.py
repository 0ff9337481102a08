"""What `validate` asks of headers, beyond what opening a model and `store.loader` enforce."""

from collections.abc import Iterator

from ggufkit.check.findings import finding_of
from ggufkit.check.seals import check_stub
from ggufkit.container.header import DEFAULT_ALIGNMENT, alignment_of
from ggufkit.container.model import SPLIT_KINDS, Model
from ggufkit.container.tensors import TABLE, unfused
from ggufkit.errors import Finding, InputError, ModelError
from ggufkit.experts.usage import embedded_usage
from ggufkit.plan.planner import embedded_machine
from ggufkit.store.manifest import requantized
from ggufkit.table.geometry import faults_of_heads, has_table, read_geometry
from ggufkit.table.paged import is_paged, stored_curve
from ggufkit.table.profile import embedded_profile
from ggufkit.table.reader import open_table, scale_of
from ggufkit.units import format_size


def check_files(model: Model) -> Iterator[Finding]:
    for shard in model.shards:
        if (alignment := alignment_of(shard.metadata)) != DEFAULT_ALIGNMENT:
            message = f"{shard.path} is aligned to {alignment}, and llama.cpp's tools assume 32"
            yield Finding("file.unusual-alignment", message, "warning")
        if (extra := shard.file_size - shard.end) > 0:
            message = f"{shard.path} has {format_size(extra)} after its last tensor"
            yield Finding("file.trailing", message, "warning")
        for key, kind in SPLIT_KINDS.items():
            if key in shard.metadata and shard.metadata[key].kind is not kind:
                yield Finding("key.type", f"{shard.path}: {key} must be {kind.name.lower()}")


def check_own_keys(model: Model) -> Iterator[Finding]:
    """Reading what ggufkit embeds shows whether it is whole."""
    for read in (embedded_usage, embedded_machine, stored_curve, _read_profile):
        try:
            read(model)
        except (ModelError, InputError) as error:
            yield finding_of(error)


def _read_profile(model: Model) -> None:
    if profile := embedded_profile(model):
        for _ in profile.entries():
            pass


def check_types(model: Model) -> Iterator[Finding]:
    listed = requantized(model)
    for name, tensor in unfused(model).items():
        if not tensor.type.known:
            yield Finding("tensor.type", f"{name} has a fork's {tensor.type.name}", "warning")
        if name != TABLE and name in listed and listed[name][-1] != tensor.type.name:
            message = (
                f"{name} in {tensor.path} is {tensor.type.name}, but was written as "
                f"{listed[name][-1]}. Is the shard from another quant?"
            )
            yield Finding("shard.foreign", message)


def check_table(model: Model) -> Iterator[Finding]:
    if not model.tensors or not (has_table(model) or is_paged(model)):
        return
    geometry = read_geometry(model)
    if TABLE not in model.tensors:
        yield Finding("table.absent", f"{model.path} has no table, and needs --ple", "warning")
        return
    if model.tensors[TABLE].type.known:
        open_table(model, geometry)
    for cause in faults_of_heads(model, geometry):
        yield Finding("table.keys", f"{model.path}: {cause}")
    if model.architecture == "qwen4exp":
        if model.tensors[TABLE].type.name == "F8_E4M3" and scale_of(model) == 1:
            yield Finding("table.scale", f"{model.path}: its FP8 table has no scale", "warning")
    if is_paged(model):
        yield from check_stub(model)
