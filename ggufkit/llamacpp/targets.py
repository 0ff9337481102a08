"""Check a model against a target: a preset that lists what one inference engine can load."""

import fnmatch
import functools
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from ggufkit import shell
from ggufkit.container.model import Model, Structure
from ggufkit.container.tensors import part_names, parts_of
from ggufkit.container.types import TensorType, type_by_name
from ggufkit.errors import InputError, UsageError
from ggufkit.llamacpp.keys import string_or_empty
from ggufkit.llamacpp.kinds import IntendedUse, intended_use, is_rotated, kind_of
from ggufkit.llamacpp.rotation import is_guard
from ggufkit.llamacpp.vocabulary import pre_tokenizer_of
from ggufkit.presets import PresetName, convert_fields, read_preset
from ggufkit.units import as_argument

# The newest llama.cpp that ggufkit knows, and an older build, such as apps bundle.
NEWEST, OLDER = "llama.cpp", "llama.cpp-b9222"


@dataclass(frozen=True)
class Target:
    """What an engine can load.

    An empty list of architectures or tokenizers allows all. An empty `types` allows every tensor
    type of mainline llama.cpp.
    """

    name: str
    description: str = ""
    types: tuple[str, ...] = ()
    rejected_types: tuple[str, ...] = ()
    rejected_architectures: tuple[str, ...] = ()
    fused: bool = True  # whether it loads fused tensors, which store two matrices as one
    paged: bool = False  # whether it loads an n-gram table in ggufkit's paged format
    rotated: bool = False  # whether it reads the keys of Hadamard-rotated weights
    shards: bool = True  # whether it loads a model that is split into several files
    architectures: tuple[str, ...] = ()
    tokenizers: tuple[str, ...] = ()
    pre_tokenizers: tuple[str, ...] = ()
    # Shell patterns of ARCHITECTURE/TENSOR that it cannot load, each with the way out.
    rejected_tensors: dict[str, str] = field(default_factory=dict, hash=False)

    @property
    def loads_mtp(self) -> bool:
        """Whether every model's multi-token prediction (MTP) blocks load."""
        return not any(".nextn." in pattern for pattern in self.rejected_tensors)

    def accepts(self, tensor_type: TensorType) -> bool:
        listed = tensor_type.name in self.types if self.types else tensor_type.known
        return listed and tensor_type.name not in self.rejected_types


def load_target(name: PresetName) -> Target:
    """Load a built-in target by name, or a user's target by path."""
    path, fields = read_preset(name, "target")
    target = convert_fields(Target, path, {"name": path.stem} | fields)
    try:
        types = tuple(type_by_name(each).name for each in target.types)
        rejected = tuple(type_by_name(each).name for each in target.rejected_types)
    except UsageError as error:
        raise InputError(f"{path}: {error.cause}", error.remedy) from None
    return replace(target, types=types, rejected_types=rejected)


_shipped_target = functools.cache(load_target)


def oldest_engine_for(model: Structure) -> Target:
    """Return the target for llama.cpp b9222, or the newest if b9222 predates the architecture."""
    older, newest = _shipped_target(OLDER), _shipped_target(NEWEST)
    is_new = model.architecture in {*newest.architectures} - {*older.architectures}
    return newest if is_new else older


def checked_use(model: Structure) -> IntendedUse:
    """Return the model's intended use, with its features that b9222 and the newest build lack."""
    older, newest = _shipped_target(OLDER), _shipped_target(NEWEST)
    return replace(
        intended_use(model),
        too_new=_unsupported_features(older, model),
        unknown=_unsupported_features(newest, model),
    )


def _unsupported_features(target: Target, model: Structure) -> tuple[str, ...]:
    tensors = [tensor for tensor in model.tensors.values() if not is_guard(model, tensor)]
    found = [f"the {noun} {name}" for noun, name, _ in _unknown_names(target, model)]
    if is_rotated(model) and not target.rotated:
        found.append("rotated weights")
    found += sorted({tensor.type.name for tensor in tensors if not target.accepts(tensor.type)})
    if not target.fused and any(part_names(tensor.name) for tensor in tensors):
        found.append("fused tensors")
    return tuple(found)


def _unknown_names(target: Target, model: Structure) -> Iterator[tuple[str, str, str]]:
    """Yield (noun, name, metadata key) for each architecture or tokenizer that `target` lacks."""
    if kind_of(model) == "imatrix":  # It belongs to no architecture.
        return
    name = string_or_empty(model, "general.architecture") or "unknown"
    is_unlisted = target.architectures and name not in target.architectures
    if is_unlisted or name in target.rejected_architectures:
        yield "architecture", name, "general.architecture"
    name = string_or_empty(model, "tokenizer.ggml.model")
    if name and target.tokenizers and name not in target.tokenizers:
        yield "tokenizer", name, "tokenizer.ggml.model"
    name = pre_tokenizer_of(model)
    if name and target.pre_tokenizers and name not in target.pre_tokenizers:
        yield "pre-tokenizer", name, "tokenizer.ggml.pre"


def unknown_names(target: Target, model: Structure) -> Iterator[tuple[str, str]]:
    """Yield (category, message) for an architecture, tokenizer, tensor or rotation that the target
    lacks.

    Unlike other obstacles, these cannot be removed by converting tensors.
    """
    for noun, name, key in _unknown_names(target, model):
        remedy = f"Use a newer engine or another program, or correct {key} in {model.path}"
        yield noun.removeprefix("pre-"), f"{target.name} lacks the {noun} {name}. {remedy}"
    if is_rotated(model) and not target.rotated:
        cause = f"{target.name} cannot run the rotated weights of {model.path}"
        yield "layout", f"{cause}. Quantize the original model without --rotate"
    for pattern, remedy in target.rejected_tensors.items():
        architecture = string_or_empty(model, "general.architecture")
        if found := fnmatch.filter((f"{architecture}/{name}" for name in model.tensors), pattern):
            name = found[0].removeprefix(f"{architecture}/")
            yield "layout", f"{target.name} cannot load {architecture} with {name}. {remedy}"


def obstacles(target: Target, model: Model, paged: bool) -> Iterator[tuple[str, str]]:
    """Yield (category, message) for everything that stops the target from loading the model."""
    yield from unknown_names(target, model)
    if paged and not target.paged:
        yield "layout", f"{target.name} cannot load a paged table"
    if len(model.shards) > 1 and not target.shards:
        merge = shell.join(["ggufkit", "merge", as_argument(model.path)])
        yield "layout", f"{target.name} cannot load a model in shards. Join them: {merge}"
    for tensor in model.tensors.values():
        if not (target.accepts(tensor.type) or (is_guard(model, tensor) and not target.rotated)):
            yield "type", f"{tensor.name} is {tensor.type.name}, which {target.name} cannot load"
        if not target.fused and len(parts_of(model, tensor)) > 1:
            yield "layout", f"{tensor.name} is two matrices in one, which {target.name} cannot load"
