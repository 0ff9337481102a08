"""Hadamard-rotated weights, which llama.cpp reads from the `prism.hadamard.*` keys.

A rotation flips the signs of some columns, and then multiplies each block of columns by a
normalized Hadamard matrix. That spreads a large value over its block, so that quantizing loses
less. The file stores rotated rows, and llama.cpp rotates each matrix's input in the same way. The
rotation is orthogonal, so the product does not change.
"""

import functools
import itertools
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace

import numpy as np
from blake3 import blake3
from numpy.typing import NDArray

from ggufkit.container.header import TensorShape
from ggufkit.container.metadata import Kind, Value, text, u32
from ggufkit.container.model import Structure, block_counts
from ggufkit.container.tensors import block_of
from ggufkit.container.types import TYPES
from ggufkit.errors import ModelError, UsageError
from ggufkit.llamacpp import keys
from ggufkit.llamacpp.keys import Fault, KeyType, fault_in
from ggufkit.llamacpp.kinds import is_rotated, kind_of

Floats = NDArray[np.float32]
PREFIX = "prism.hadamard."
ARCHITECTURES = ("llama", "qwen3", "qwen3moe", "qwen35", "qwen35moe", "qwen3next")
# Builds that predate the keys ignore them, and write nonsense. Most also predate this type, so one
# tensor of it, the guard, makes them refuse the file.
GUARD_TYPE, _GUARD_SUFFIX = TYPES["F8_E4M3"], ".input_scale"
_EMBEDDINGS, _OUTPUT = "token_embd.weight", "output.weight"
_TRANSFORM, _AXIS = "normalized-sylvester-walsh-hadamard", "input-last-dimension"
_ALLOWED = re.compile(  # llama.cpp rotates the inputs of no other matrices.
    r"(output|blk\.\d+\.(attn_([qkv]|qkv|gate|output)|ffn_(gate|up|down)(_exps|_shexp)?"
    r"|ffn_gate_up_exps|ssm_out))\.weight"
)
_KEY_TYPES = {
    keys.U32: "version block_size",
    keys.BOOL: "tied_output gdn_v_grouped",
    keys.STRING: "transform axis sign_mode",
    keys.STRINGS: "weight_names inverse_weight_names",
    KeyType("i32[]", items=(Kind.I32, Kind.U32)): "sign_widths sign_values",
}
_VALUES_AT_ONCE = 1 << 15  # These stay in the processor's cache through all steps of a transform.

# The block size of --rotate. On SmolLM2-135M, blocks of 32 did worse with an imatrix and as well
# with a calibration. Larger ones fit fewer widths, and blocks of 1,024 can lose to no rotation.
BLOCK = 64


@dataclass(frozen=True)
class Rotation:
    """The tensors that are stored rotated, and how. It is false if there are none."""

    names: frozenset[str] = frozenset()
    block: int = 0
    # The sign of each column, by the width of a row. If this is empty, no sign is flipped.
    signs: Mapping[int, tuple[int, ...]] = field(default_factory=dict, hash=False, repr=False)
    tied: bool = False  # whether the embeddings are rotated, and are also the output matrix
    # For `gdn_v_grouped`: the numbers of value heads per key head, and of key heads. The columns of
    # ssm_out are then sorted by key head before they are rotated.
    heads: tuple[int, int] | None = None

    def __bool__(self) -> bool:
        return bool(self.names)

    def __contains__(self, name: str) -> bool:
        return name in self.names

    def apply(self, name: str, values: Floats) -> Floats:
        """Rotate the last axis of a tensor's rows, or of its inputs, into the stored basis.

        For a tensor that is not rotated, this returns `values` itself."""
        if name not in self:
            return values
        if heads := self._heads_of(name):
            values = _swap_heads(values, *heads)
        return hadamard(values * self._signs_for(values), self.block)

    def undo(self, name: str, values: Floats) -> Floats:
        """Take the last axis from the stored basis back to the model's own."""
        if name not in self:
            return values
        values = hadamard(values, self.block) * self._signs_for(values)
        heads = self._heads_of(name)
        return _swap_heads(values, *reversed(heads)) if heads else values

    def importance(self, name: str, sums: Floats) -> Floats:
        """Return an imatrix entry for a tensor's stored columns.

        Each rotated column takes an equal share of every column of its block, so it gets their
        mean. That mean is the same whether the imatrix was made before or after rotating."""
        if name not in self:
            return sums
        means = sums.reshape(-1, self.block).mean(axis=1, dtype=np.float64)
        return np.repeat(means.astype(np.float32), self.block).reshape(sums.shape)

    def basis(self, name: str, width: int) -> object:
        """Return a value that is equal for two rotations if they store a tensor alike."""
        if name not in self:
            return None
        return self.block, self.signs.get(width, (1,) * width), self._heads_of(name)

    def rebase(self, old: "Rotation", name: str, rows: Floats) -> Floats:
        """Take a tensor's rows from the basis in which `old` stores them to this one's."""
        if self.basis(name, rows.shape[-1]) == old.basis(name, rows.shape[-1]):
            return rows
        return self.apply(name, old.undo(name, rows))

    def only(self, names: Iterable[str]) -> "Rotation":
        """Return the rotation of just these tensors. llama.cpp refuses one of embeddings alone."""
        if (kept := self.names.intersection(names)) <= {_EMBEDDINGS}:
            return UNROTATED
        return replace(self, names=kept, tied=self.tied and _EMBEDDINGS in kept)

    @property
    def keys(self) -> dict[str, Value]:
        """The metadata that describes the rotation to llama.cpp."""
        if not self:
            return {}
        found = {
            "version": u32(2 if self.tied else 1),
            "block_size": u32(self.block),
            "transform": text(_TRANSFORM),
            "axis": text(_AXIS),
            "sign_mode": text("explicit" if self.signs else "identity"),
            "weight_names": Value.array(Kind.STRING, sorted(self.names - {_EMBEDDINGS})),
        }
        if self.signs:
            found["sign_widths"] = Value.array(Kind.I32, self.signs)
            found["sign_values"] = Value.array(Kind.I32, itertools.chain(*self.signs.values()))
        if _EMBEDDINGS in self:
            found["inverse_weight_names"] = Value.array(Kind.STRING, [_EMBEDDINGS])
        flags = {"tied_output": self.tied, "gdn_v_grouped": self.heads}
        found |= {key: Value.of(Kind.BOOL, True) for key, is_set in flags.items() if is_set}
        return {PREFIX + key: value for key, value in found.items()}

    @functools.cached_property
    def _sign_arrays(self) -> dict[int, Floats]:
        return {width: np.array(signs, np.float32) for width, signs in self.signs.items()}

    def _signs_for(self, values: Floats) -> Floats:
        return self._sign_arrays.get(values.shape[-1], np.ones(1, np.float32))

    def _heads_of(self, name: str) -> tuple[int, int] | None:
        return self.heads if ".ssm_out." in name else None


UNROTATED = Rotation()


def _swap_heads(values: Floats, outer: int, inner: int) -> Floats:
    """Reorder the last axis from [outer, inner, value] to [inner, outer, value]."""
    heads = values.reshape(*values.shape[:-1], outer, inner, -1)
    return heads.swapaxes(-3, -2).reshape(values.shape)


@np.errstate(all="ignore")
def hadamard(values: Floats, block: int) -> Floats:
    """Multiply each block of values by the normalized Hadamard matrix, which is its own inverse.

    This is the fast Walsh-Hadamard transform. Unlike a matrix product, it gives the same bits for
    any number of rows or threads."""
    blocks = values.reshape(-1, block)
    out, step = np.empty(blocks.shape, np.float32), max(_VALUES_AT_ONCE // block, 1)
    for start in range(0, len(blocks), step):
        x = blocks[start : start + step].ravel() * np.float32(block**-0.5)
        # Each step moves the index's lowest bit to the top, so the result is [column, block].
        for _ in range(block.bit_length() - 1):
            x = np.concatenate([x[::2] + x[1::2], x[::2] - x[1::2]])
        out[start : start + step] = x.reshape(block, -1).T
    return out.reshape(values.shape)


def is_guard(model: Structure, tensor: TensorShape) -> bool:
    """Tell whether a tensor serves only to make older builds refuse a rotated model."""
    is_unused = tensor.name.endswith(_GUARD_SUFFIX) and math.prod(tensor.shape) == 1
    return is_rotated(model) and tensor.type == GUARD_TYPE and is_unused


def missing_guard(model: Structure) -> str | None:
    """If a model is rotated and older builds would load it, return a name for its guard.

    llama.cpp loads an input scale for any plain matrix of a block, and never uses it."""
    types = {tensor.type for tensor in model.tensors.values()}
    if not is_rotated(model) or any(each == GUARD_TYPE or not each.known for each in types):
        return None
    plain = (n for n in model.tensors if _ALLOWED.fullmatch(n) and "_exps" not in n)
    names = (name.removesuffix(".weight") + _GUARD_SUFFIX for name in plain if block_of(name) == 0)
    return next((name for name in names if name not in model.tensors), None)


def rotation_of(model: Structure) -> Rotation:
    """Read a model's rotation from its keys. Raise ModelError if llama.cpp would refuse them."""
    for fault in check_rotation(model):
        if fault.severity == "error":
            raise ModelError(fault.rule, fault.cause, fault.remedy)
    return _read(model) if is_rotated(model) else UNROTATED


def differing_rotations(first: Structure, second: Structure) -> tuple[Rotation, Rotation]:
    """Return the rotations of two models, or two empty ones if the keys for them are the same."""
    if rotation_keys(first) == rotation_keys(second):
        return UNROTATED, UNROTATED
    return rotation_of(first), rotation_of(second)


def _read(model: Structure) -> Rotation:
    given = model.keys.under(PREFIX.rstrip("."))
    names = frozenset(given.texts("weight_names") + given.texts("inverse_weight_names", []))
    signs, heads = {}, None
    if given.text("sign_mode") == "explicit":
        values = iter(given.integers("sign_values"))
        signs = {
            n: tuple(itertools.islice(values, max(n, 0))) for n in given.integers("sign_widths")
        }
    if given.flag("gdn_v_grouped", False) and any(".ssm_out." in name for name in names):
        of_values, of_keys = map(
            model.parameters.integer, ("ssm.time_step_rank", "ssm.group_count")
        )
        heads = (of_values // of_keys if of_keys and not of_values % of_keys else 0), of_keys
    tied = given.flag("tied_output", False)
    return Rotation(names, given.integer("block_size"), signs, tied, heads)


def check_rotation(model: Structure) -> Iterator[Fault]:
    """Report the first of llama.cpp's rules for the keys that a model breaks, if there is one."""
    return itertools.islice(_faults(model), 1)


def _faults(model: Structure) -> Iterator[Fault]:
    """Yield the faults in an order in which each rule may assume that the earlier ones hold."""
    given = model.keys.under(PREFIX.rstrip("."))

    def require(holds: object, cause: str) -> Iterator[Fault]:
        if not holds:
            yield fault_in(model, "key.value", cause, "Rotate the original model again")

    if not is_rotated(model):
        yield from require(not rotation_keys(model), f"{PREFIX}version is missing")
        return
    yield from keys.check_types(model, keys.types_by_key(_KEY_TYPES), PREFIX)
    required = ["block_size", "transform", "axis", "sign_mode", "weight_names"]
    if explicit := given.text("sign_mode", "") == "explicit":
        required += ["sign_widths", "sign_values"]
    yield from keys.check_present(model, required, PREFIX)
    choices = {"transform": (_TRANSFORM,), "axis": (_AXIS,), "sign_mode": ("identity", "explicit")}
    for key, allowed in choices.items():
        yield from keys.check_choice(model, PREFIX + key, allowed)
    architecture = model.architecture
    yield from require(architecture in ARCHITECTURES, f"llama.cpp cannot rotate {architecture}")

    rotation, matrices = _read(model), given.texts("weight_names")
    block, tables = rotation.block, given.texts("inverse_weight_names", [])
    yield from require(block.bit_count() == 1, f"{PREFIX}block_size is no power of two")
    is_tied = _EMBEDDINGS in tables and _OUTPUT not in model.tensors
    yield from require(
        (given.integer("version"), rotation.tied) == (1 + is_tied, is_tied),
        f"{PREFIX}version must be 2, with tied_output, if rotated embeddings are also the output "
        "matrix, and otherwise 1",
    )
    yield from require(
        matrices and len(rotation.names) == len(matrices) + len(tables),
        f"{PREFIX}weight_names is empty, or a tensor is listed twice",
    )
    if explicit:
        widths, values = given.integers("sign_widths"), given.integers("sign_values")
        yield from require(
            0 < len(widths) == len(rotation.signs)
            and all(width > 0 and width % block == 0 for width in widths)
            and (sum(widths) == len(values) and set(values) <= {-1, 1}),
            f"{PREFIX}sign_values must be 1 or -1 for each column of each of sign_widths, which "
            "must be different multiples of block_size",
        )
    for name in (*matrices, *tables):
        can_rotate = name == _EMBEDDINGS if name in tables else _ALLOWED.fullmatch(name)
        yield from require(
            can_rotate, f"{name} is listed as rotated, which llama.cpp does not allow"
        )
        yield from require(name in model.tensors, f"{name} is listed as rotated, but is missing")
        width = (*model.tensors[name].shape, 1)[0]
        yield from require(
            width % block == 0 and (width in rotation.signs or not explicit),
            f"{PREFIX}block_size or sign_widths does not fit the {width:,} columns of {name}",
        )
        if rotation.heads and ".ssm_out." in name:
            heads = rotation.heads[0] * rotation.heads[1]
            yield from require(heads and width % heads == 0, f"{name} does not fit its heads")
    layers = block_counts(model)[1]
    if kind_of(model) != "draft" and any((block_of(name) or 0) >= layers for name in matrices):
        cause = "an MTP block is rotated, so llama.cpp refuses the file unless it uses that block"
        yield fault_in(model, "key.value", cause, "Run it with --spec-type draft-mtp", "warning")


def rotation_keys(model: Structure) -> dict[str, Value]:
    return {key: value for key, value in model.metadata.items() if key.startswith(PREFIX)}


def choose_rotation(model: Structure) -> Rotation:
    """Return the rotation that --rotate gives a model, or raise UsageError if it can have none.

    It covers every matrix that llama.cpp allows, since leaving out any kind raised SmolLM2-135M's
    loss. Embeddings count only if they are also the output matrix."""
    remedy = "Leave out --rotate"
    if is_rotated(model):
        raise UsageError(f"{model.path} is rotated already", f"{remedy}: the output stays rotated")
    if model.architecture not in ARCHITECTURES or kind_of(model) not in ("model", "embedder"):
        cause = f"llama.cpp rotates only models of {', '.join(ARCHITECTURES)}, and {model.path}"
        raise UsageError(f"{cause} is none", remedy)
    # llama.cpp loads multi-token prediction (MTP) blocks only on request, and otherwise refuses a
    # file that lists them as rotated. Some of those blocks also cannot read rotated embeddings.
    blocks, layers = block_counts(model)
    can_tie = _OUTPUT not in model.tensors and blocks == layers
    widths = {
        name: tensor.shape[0]
        for name, tensor in model.tensors.items()
        if (_ALLOWED.fullmatch(name) or (name == _EMBEDDINGS and can_tie))
        and (block_of(name) or 0) < layers
        and tensor.type.known
        and (*tensor.shape, 1)[0] % BLOCK == 0
    }
    if not widths.keys() - {_EMBEDDINGS}:
        raise UsageError(f"{model.path} has no matrix whose width is a multiple of {BLOCK}", remedy)
    signs = {width: _random_signs(width) for width in sorted(set(widths.values()))}
    return Rotation(frozenset(widths), BLOCK, signs, tied=_EMBEDDINGS in widths)


def _random_signs(width: int) -> tuple[int, ...]:
    """Return signs that look random, and are the same on every machine."""
    return tuple(1 - 2 * (byte & 1) for byte in blake3(b"%d" % width).digest(width))
