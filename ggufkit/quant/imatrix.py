"""Importance matrices from llama-imatrix, in GGUF form or the legacy one.

The legacy form:  i32 entries | for each: i32 n | n bytes of name | i32 calls | i32 n | f32[n]
"""

import struct
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggufkit.container.header import MAGIC, Tensor, read_header
from ggufkit.container.model import Model
from ggufkit.container.types import F32
from ggufkit.errors import InputError, ModelError

Array = NDArray[Any]
_SUMS, _COUNTS = ".in_sum2", ".counts"


@dataclass(frozen=True)
class Imatrix:
    """By tensor name. The arrays are mapped, not read."""

    path: Path
    sums: Mapping[str, Array]  # of squared inputs, flat: a row's worth for each expert
    counts: Mapping[str, Array]  # of tokens, for each expert; a legacy file has none

    def for_tensor(self, tensor: Tensor) -> Array | None:
        """[expert, column], or one row for a plain matrix."""
        sums = self.sums.get(tensor.name)
        return None if sums is None else sums.reshape(-1, tensor.width)


def read_imatrix(path: Path, model: Model) -> Imatrix:
    """Refuses one that is damaged, empty or made for another model."""
    remedy = "Use the one published with this model, or make one with llama-imatrix"
    if not path.is_file() or not path.stat().st_size:
        raise InputError(f"{path} is missing or empty. {remedy}")
    data = np.asarray(np.memmap(path, np.uint8, "r"))
    try:
        imatrix = _from_gguf(path, data) if bytes(data[:4]) == MAGIC else _from_legacy(path, data)
    except (ValueError, struct.error, ModelError) as error:
        raise InputError(f"{path} is not a whole importance matrix ({error}). {remedy}") from None
    known = [name for name in imatrix.sums if name in model.tensors]
    if 2 * len(known) <= len(imatrix.sums):
        cause = f"only {len(known)} of its {len(imatrix.sums)} entries are tensors of {model.path}"
        raise InputError(f"{path} was made for another model: {cause}. {remedy}")
    for name in known:
        tensor, sums = model.tensors[name], imatrix.sums[name]
        if len(sums) != (wanted := tensor.width * int(np.prod(tensor.shape[2:]))):
            cause = f"it has {len(sums):,} values for {name}, which needs {wanted:,}"
            raise InputError(f"{path} was made for another model: {cause}. {remedy}")
        if not (np.isfinite(sums) & (sums >= 0)).all():
            raise InputError(f"{path} holds NaN, Inf or negative sums for {name}. {remedy}")
    if not any(imatrix.sums[name].any() for name in known):
        raise InputError(f"{path} holds only zeros. {remedy}")
    return imatrix


def _from_gguf(path: Path, data: Array) -> Imatrix:
    tensors = [tensor for tensor in read_header(path).tensors if tensor.type == F32]
    sums, counts = (
        {
            t.name.removesuffix(end): data[t.offset : t.end].view("<f4")
            for t in tensors
            if t.name.endswith(end)
        }
        for end in (_SUMS, _COUNTS)
    )
    if not sums:
        raise ValueError("it is another kind of GGUF file")
    return Imatrix(path, sums, counts)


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
    return Imatrix(path, sums, {})
