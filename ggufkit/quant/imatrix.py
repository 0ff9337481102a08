"""Importance matrices: llama-imatrix's files, and the measurements that `--calibrate` makes.

An imatrix file is either a GGUF file, or has llama.cpp's legacy format:

    i32 entries | for each: i32 n | n bytes of name | i32 calls | i32 n | f32[n]

Newer legacy files end with:  i32 chunks | i32 n | n bytes of the dataset's name
"""

import itertools
import math
import re
import struct
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from ggufkit.container.files import mapped_bytes
from ggufkit.container.header import (
    MAGIC,
    Tensor,
    TensorShape,
    alignment_of,
    encode_header,
    read_header,
)
from ggufkit.container.metadata import Kind, Metadata, Value, text, u32, value_or
from ggufkit.container.model import Model, Structure
from ggufkit.container.tensors import names_with_same_input
from ggufkit.container.types import F32
from ggufkit.errors import InputError, ModelError
from ggufkit.llamacpp.rotation import UNROTATED, Rotation
from ggufkit.store.manifest import IMATRIX_KEY
from ggufkit.units import ceil_div

Array = NDArray[Any]
KEYS_PREFIX = "quantize.imatrix"
# llama.cpp's tools record the paths of the user's imatrix and dataset. ggufkit writes these fixed
# names instead, so that a published file reveals no local path.
_FILE_NAME, DATASET, AUTO_DATASET = "imatrix.gguf", "calibration", "ggufkit-auto"
CHUNK_TOKENS = 512  # the length of the sequences that a calibration runs, as in llama-imatrix
_BY_HEAD = re.compile(r"blk\.\d+\.attn_[kv]_b\.weight")  # the matrices of latent attention
_SUMS, _COUNTS = ".in_sum2", ".counts"
_REMEDY = "Use the one published with this model, or make one with llama-imatrix"


@dataclass(frozen=True)
class Imatrix:
    """An importance matrix, with its entries by tensor name. A file's arrays are mmapped."""

    path: Path
    sums: Mapping[str, Array]  # sums of squared activations, for each expert and column
    counts: Mapping[str, Array]  # tokens seen by each expert; a legacy file has none
    chunks: int = 0  # chunks of calibration text, or 0 if the file does not say
    rotation: Rotation = UNROTATED  # that of the source, if its tensors are rotated already
    _checked: set[str] = field(default_factory=set, init=False, repr=False, compare=False)

    @property
    def keys(self) -> Metadata:
        return imatrix_keys(len(self.sums), self.chunks)

    def for_tensor(self, tensor: TensorShape) -> Array | None:
        """Return a tensor's sums as [expert, column], or None if it has no entry. The entry of
        another tensor with the same input also serves, such as that of fused QKV for Q."""
        names = names_with_same_input(tensor.name)
        name = next((name for name in names if name in self.sums), None)
        if name is None:
            return None
        sums, sizes = self.sums[name], _sizes_for(tensor)
        if sums.size not in sizes:
            if name == "token_embd.weight":  # llama-imatrix may have counted it as an output
                return None
            cause = f"it has {sums.size:,} values for {name}, which needs {sizes[0]:,}"
            raise InputError(f"{self.path} was made for another model: {cause}", _REMEDY)
        if name not in self._checked and not _are_sums_of_squares(sums):
            raise InputError(f"{self.path} holds NaN, Inf or negative sums for {name}", _REMEDY)
        self._checked.add(name)
        return self.rotation.importance(tensor.name, sums.reshape(-1, tensor.shape[0]))


def imatrix_keys(entries: int, chunks: int, dataset: str = DATASET) -> dict[str, Value]:
    """Return the metadata keys with which llama-quantize records an imatrix in its output."""
    keys = {
        IMATRIX_KEY: text(_FILE_NAME),
        f"{KEYS_PREFIX}.dataset": text(dataset),
        f"{KEYS_PREFIX}.entries_count": u32(entries),
    }
    return keys | ({f"{KEYS_PREFIX}.chunks_count": u32(chunks)} if chunks else {})


def read_imatrix(path: Path, model: Model) -> Imatrix:
    """Open an imatrix file, and raise InputError if it is damaged, empty or made for another model.
    The values of an entry are checked only when it is first used."""
    if not path.is_file() or not path.stat().st_size:
        raise InputError(f"{path} is missing or empty", _REMEDY)
    data = mapped_bytes(path)
    try:
        imatrix = _from_gguf(path, data) if bytes(data[:4]) == MAGIC else _from_legacy(path, data)
    except (ValueError, struct.error, ModelError) as error:
        raise InputError(f"{path} is not a whole importance matrix ({error})", _REMEDY) from None
    sizes = {
        (name, size)
        for tensor in model.tensors.values()
        for name in names_with_same_input(tensor.name)
        for size in _sizes_for(tensor)
    }
    fitting = [sums for name, sums in imatrix.sums.items() if (name, len(sums)) in sizes]
    if 2 * len(fitting) <= len(imatrix.sums):
        cause = f"only {len(fitting)} of its {len(imatrix.sums)} entries fit {model.path}"
        raise InputError(f"{path} was made for another model: {cause}", _REMEDY)
    if not any(sums.any() for sums in fitting):
        raise InputError(f"{path} holds only zeros", _REMEDY)
    return imatrix


def _are_sums_of_squares(values: Array) -> bool:
    return bool((np.isfinite(values) & (values >= 0)).all())


def _sizes_for(tensor: TensorShape) -> tuple[int, ...]:
    """Return the valid lengths of a tensor's imatrix entry. A latent-attention matrix has two:
    older versions of llama-imatrix stored one row for all heads, instead of one for each."""
    width = math.prod(tensor.shape[:1])
    whole = width * math.prod(tensor.shape[2:])
    return (whole, width) if _BY_HEAD.fullmatch(tensor.name) else (whole,)


def _from_gguf(path: Path, data: Array) -> Imatrix:
    header = read_header(path)
    sums: dict[str, Array] = {}
    counts: dict[str, Array] = {}
    for tensor in header.tensors:
        for suffix, entries in ((_SUMS, sums), (_COUNTS, counts)):
            if tensor.type == F32 and tensor.name.endswith(suffix):
                values = data[tensor.offset : tensor.end].view("<f4")
                entries[tensor.name.removesuffix(suffix)] = values
    if not sums:
        raise ValueError("it is another kind of GGUF file")
    chunks = value_or(header.metadata, "imatrix.chunk_count", 0)
    return Imatrix(path, sums, counts, chunks if 0 < chunks < 1 << 32 else 0)


def _from_legacy(path: Path, data: Array) -> Imatrix:
    sums, at = {}, 4
    for _ in range(struct.unpack_from("<I", data.data)[0]):
        length = struct.unpack_from("<I", data.data, at)[0]
        name, _, count = struct.unpack_from(f"<4x{length}sII", data.data, at)
        at += 12 + length
        if not length or at + 4 * count > len(data):
            raise ValueError("it is cut off, or another kind of file")
        sums[name.decode()] = data[at : at + 4 * count].view("<f4")
        at += 4 * count
    return Imatrix(path, sums, {}, int.from_bytes(bytes(data[at : at + 4]), "little"))


def encode_imatrix(imatrix: Imatrix, tokens: int) -> Iterator[bytes]:
    """Yield a GGUF imatrix file for a sample of `tokens`. The sums must be [expert, column]."""
    metadata = {
        "general.type": text("imatrix"),
        "imatrix.datasets": Value.array(Kind.STRING, [DATASET]),
        "imatrix.chunk_count": u32(imatrix.chunks),
        "imatrix.chunk_size": u32(min(tokens, CHUNK_TOKENS)),
    }
    arrays: dict[str, Array] = {}
    for name in sorted(imatrix.sums):
        arrays |= {name + _SUMS: imatrix.sums[name], name + _COUNTS: imatrix.counts[name][:, None]}
    tensors = [
        Tensor(name, each.shape[::-1], F32, 4 * each.size, imatrix.path, 0)
        for name, each in arrays.items()
    ]
    parts = (each.astype("<f4").tobytes() for each in arrays.values())
    for part in itertools.chain([encode_header(metadata, tensors)], parts):
        yield part + bytes(-len(part) % alignment_of(metadata))


_Amount = Annotated[float, msgspec.Meta(ge=0, le=1e30)]
_Count = Annotated[int, msgspec.Meta(ge=1, le=1 << 31)]


class MeasuredMatrix(msgspec.Struct, frozen=True):
    """The calibration results for one matrix, from which a size budget predicts its loss."""

    shape: tuple[int, ...]
    sensitivity: _Amount  # KL divergence for each unit of relative squared error
    remainder: _Amount  # GPTQ's error as a fraction of that of plain rounding
    input: str | None = None  # the key of its activations in `Measurements.inputs`
    # By block length, the relative squared error from llama.cpp rounding those activations.
    input_errors: dict[int, _Amount] = {}


class _Summary(msgspec.Struct):
    """The part of `Measurements` that a profile stores as JSON."""

    tokens: _Count
    matrices: dict[str, MeasuredMatrix]
    inputs: dict[str, tuple[_Count, _Count]]  # each input's numbers of experts and columns


def _parsed(summary: Any) -> _Summary:
    return msgspec.convert(summary, _Summary, str_keys=True)  # JSON's keys are strings.


@dataclass(frozen=True)
class Measurements:
    """The results of calibration: each matrix's sensitivity, and the statistics of its input
    activations. A profile file can store them, so that later commands need not run the model."""

    tokens: int
    matrices: Mapping[str, MeasuredMatrix]
    # Each is [expert, 1 + column]: a token count, then each column's sum of squared activations.
    inputs: Mapping[str, NDArray[np.float32]]

    @property
    def sensitivities(self) -> dict[str, float]:
        return {name: matrix.sensitivity for name, matrix in self.matrices.items()}

    def imatrix(self, path: Path) -> Imatrix:
        """Return the activation statistics as an imatrix. `path` only names it in messages."""
        found = {name: self.inputs[m.input] for name, m in self.matrices.items() if m.input}
        return Imatrix(
            path,
            {name: each[:, 1:] for name, each in found.items()},
            {name: each[:, 0] for name, each in found.items()},
            ceil_div(self.tokens, CHUNK_TOKENS),
        )

    def require_fit(self, model: Structure, origin: object) -> "Measurements":
        """Return self, or raise InputError if a measured matrix is missing from `model` or has
        another shape. `origin` names the source of the measurements in the message."""
        for name, matrix in self.matrices.items():
            if name not in model.tensors or model.tensors[name].shape != matrix.shape:
                raise InputError(
                    f"{origin} was made for another model: {model.path} has no {name} of that "
                    "shape",
                    "Measure this one with `ggufkit profile --calibrate`",
                )
        return self

    def to_json(self) -> Any:
        """Return the JSON that a profile stores. The arrays are stored separately: see `data`."""
        shapes = {name: (len(each), each.shape[1] - 1) for name, each in self.inputs.items()}
        return msgspec.to_builtins(_Summary(self.tokens, dict(self.matrices), shapes))

    def data(self) -> Iterator[bytes]:
        return (each.astype("<f4").tobytes() for each in self.inputs.values())

    @staticmethod
    def size_of_data(summary: Any) -> int:
        """Return how many bytes `data` yielded, given the JSON from `to_json`."""
        shapes = _parsed(summary).inputs.values()
        return sum(4 * experts * (1 + columns) for experts, columns in shapes)

    @classmethod
    def from_json(cls, summary: Any, data: bytes) -> "Measurements":
        """Parse the output of `to_json` and `data`. Raise ValueError if it is damaged."""
        parsed, rest, inputs = _parsed(summary), np.frombuffer(data, "<f4"), {}
        if not _are_sums_of_squares(rest):
            raise ValueError("a sum of squares is not one")
        for name, (experts, columns) in parsed.inputs.items():
            values, rest = np.split(rest, [experts * (1 + columns)])
            inputs[name] = values.reshape(experts, 1 + columns)
        if any(each.input and each.input not in inputs for each in parsed.matrices.values()):
            raise ValueError("a matrix has no input")
        return cls(parsed.tokens, parsed.matrices, inputs)
