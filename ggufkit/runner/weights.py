"""A model's weights, decoded when they are used and then let go, so that any size fits."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from ggufkit.container.files import File, OpenFiles, plain_opener
from ggufkit.container.header import Tensor
from ggufkit.container.model import Model
from ggufkit.container.tensors import TABLE, TABLE_SCALE, unfused
from ggufkit.errors import ModelError, UnsupportedError
from ggufkit.kernels import Array
from ggufkit.quant import codec
from ggufkit.quant.codec import Floats
from ggufkit.table.geometry import Geometry, read_geometry
from ggufkit.table.reader import Table, open_table, scale_of

_BLOCK_VALUES = 1 << 22  # of a matrix, decoded at a time


@dataclass
class Weights:
    """Matrices are [output, input], the reverse of ggml's order of dimensions."""

    model: Model
    cache_size: int = 0  # bytes of decoded weights to keep, for generating token by token
    table_from: Model | None = None
    opener: OpenFiles[File] = field(default_factory=plain_opener)
    used: set[str] = field(default_factory=set)
    # Given a tensor's name, a row's number and the rows from there on, what to use in their place.
    alter: Callable[[str, int, Floats], Floats] | None = None

    def __post_init__(self) -> None:
        self.tensors = unfused(self.model)
        self._cache: dict[tuple[str, int, int], Floats] = {}

    @functools.cached_property
    def table(self) -> tuple[Geometry, Table, float]:
        """The hash, the rows, and what they are multiplied by."""
        geometry = read_geometry(self.model)
        self.used |= {TABLE, TABLE_SCALE}
        holder = self.table_from or self.model
        return geometry, open_table(holder, geometry), scale_of(holder)

    def tensor(self, name: str) -> Tensor:
        if not (tensor := self.tensors.get(name)):
            message = f"{self.model.path} lacks the tensor {name}. Convert or download it again"
            raise ModelError("tensor.missing", message)
        if not tensor.type.known:
            raise UnsupportedError(f"the runner cannot decode {name}, a fork's {tensor.type.name}")
        self.used.add(name)
        return tensor

    def rows(self, name: str, start: int = 0, stop: int | None = None) -> Floats:
        tensor = self.tensor(name)
        stop = tensor.rows if stop is None else stop
        if not 0 <= start <= stop <= tensor.rows:
            raise IndexError(f"{name} has no row {stop - 1}")
        if (values := self._cache.get((name, start, stop))) is None:
            data = np.empty((stop - start) * tensor.row_bytes, np.uint8)
            self.opener(tensor.path).read_into(data, tensor.offset + start * tensor.row_bytes)
            values = codec.decode(tensor.type, data).reshape(stop - start, tensor.width)
            if values.nbytes <= self.cache_size:
                self._cache[name, start, stop] = values
                self.cache_size -= values.nbytes
        return self.alter(name, start, values) if self.alter else values

    def vector(self, name: str) -> Floats:
        return self.rows(name).reshape(-1)

    def embed(self, name: str, ids: Array) -> Floats:
        wanted, places = np.unique(ids, return_inverse=True)
        found = np.concatenate([self.rows(name, row, row + 1) for row in wanted.tolist()])
        return found[places.reshape(ids.shape)]

    def linear(self, name: str, x: Floats, expert: int | None = None, outputs: int = 0) -> Floats:
        """x times the matrix `name.weight`, or one expert's slab of it, with any scale and bias.
        `outputs` counts a slab's rows, where the tensor's shape does not."""
        tensor, flat = self.tensor(f"{name}.weight"), x.reshape(-1, x.shape[-1])
        outputs = outputs or (tensor.rows if expert is None else tensor.shape[1])
        first, step = (expert or 0) * outputs, max(_BLOCK_VALUES // tensor.width, 1)
        y = np.empty((len(flat), outputs), np.float32)
        for start in range(0, outputs, step):
            block = self.rows(tensor.name, first + start, first + min(start + step, outputs))
            np.matmul(flat, block.T, out=y[:, start : start + step])
        if f"{name}.scale" in self.tensors:
            scales = self.vector(f"{name}.scale")
            y *= scales if expert is None else scales[expert % len(scales)]
        if f"{name}.bias" in self.tensors:
            y += self.rows(f"{name}.bias")[expert or 0]
        return y.reshape(*x.shape[:-1], outputs)
