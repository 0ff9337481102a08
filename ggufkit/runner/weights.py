"""A model's weights, dequantized on demand and then discarded, so that a model of any size runs."""

import copy
import functools
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field

import numpy as np

from ggufkit.container.files import File, OpenFiles, plain_opener
from ggufkit.container.header import Tensor
from ggufkit.container.model import Model
from ggufkit.container.tensors import TABLE, TABLE_SCALE, block_of, expert_layer, unfused_tensors
from ggufkit.errors import ModelError, UnsupportedError
from ggufkit.kernels import Array
from ggufkit.llamacpp.rotation import Rotation, rotation_of
from ggufkit.quant import codec
from ggufkit.quant.codec import Floats
from ggufkit.table.geometry import Geometry, read_geometry
from ggufkit.table.reader import RowSource, open_table, scale_of

_DECODED_AT_ONCE = 1 << 22  # values of a matrix


def _multiply(x: Floats, rows: Floats, out: Floats) -> None:
    np.matmul(x, rows.T, out=out)


@dataclass
class Weights:
    """Reads tensors by name as floats, and records in `used` which ones were asked for.

    Fused tensors appear as their separate parts. Matrices are [output, input], which is the reverse
    of ggml's order of dimensions. `rows` and `decode` give rotated weights as they are stored,
    whereas `linear` and `embed` take and give activations in the model's own basis."""

    model: Model
    cache_size: int = 0  # bytes of decoded weights to keep, for generating token by token
    table_from: Model | None = None  # a file whose n-gram table replaces the model's
    opener: OpenFiles[File] = field(default_factory=plain_opener)
    multiply: Callable[[Floats, Floats, Floats], object] = _multiply

    def __post_init__(self) -> None:
        self.tensors = unfused_tensors(self.model)
        self.used: set[str] = set()
        self._cache: dict[tuple[str, int, int], Floats] = {}
        self._alter: Callable[[str, int, Floats], Floats] = lambda name, start, rows: rows
        self._skipped: Collection[str] = ()

    def altered(self, alter: Callable[[str, int, Floats], Floats]) -> "Weights":
        """Return a copy whose rows are replaced by `alter(tensor name, first row, rows)`."""
        other = copy.copy(self)
        other._alter = alter
        return other

    def replaced(self, tensors: Mapping[str, Tensor], rotation: Rotation) -> "Weights":
        """Return a copy that reads these tensors in place of its own, and has this rotation."""
        other = copy.copy(self)
        other.tensors, other.rotation, other._cache = self.tensors | dict(tensors), rotation, {}
        return other

    def skipping(self, names: Collection[str] | None = None) -> "Weights":
        """Return a copy in which the products of these matrices are zeros, and nothing is read for
        them. By default that is all matrices, which makes a dry run."""
        other = copy.copy(self)
        other._skipped = self.tensors if names is None else names
        return other

    @functools.cached_property
    def rotation(self) -> Rotation:
        return rotation_of(self.model)

    @property
    def widest_activation(self) -> int:
        """The most values that one token has in the input or output of a block's matrix."""
        # Experts run one at a time, but per-head matrices have all their outputs alive together.
        widths = (
            max(tensor.shape[:2] if expert_layer(name) is not None else (tensor.width, tensor.rows))
            for name, tensor in self.tensors.items()
            if block_of(name) is not None and tensor.shape
        )
        return max(widths, default=1)

    @functools.cached_property
    def table(self) -> tuple[Geometry, RowSource, float]:
        """Open the n-gram table, and return its geometry, its reader and the scale of its rows."""
        geometry = read_geometry(self.model)
        self.used |= {TABLE, TABLE_SCALE}
        holder = self.table_from or self.model
        return geometry, open_table(holder, geometry), scale_of(holder)

    def tensor(self, name: str) -> Tensor:
        if not (tensor := self.tensors.get(name)):
            cause = f"{self.model.path} lacks the tensor {name}"
            raise ModelError("tensor.missing", cause, "Convert or download it again")
        if not tensor.type.known:
            raise UnsupportedError(f"the runner cannot decode {name}, a fork's {tensor.type.name}")
        self.used.add(name)
        return tensor

    def decode(self, tensor: Tensor, start: int, stop: int) -> Floats:
        data = np.empty((stop - start) * tensor.row_bytes, np.uint8)
        self.opener(tensor.path).read_into(data, tensor.offset + start * tensor.row_bytes)
        return codec.decode(tensor.type, data).reshape(stop - start, tensor.width)

    def rows(self, name: str, start: int = 0, stop: int | None = None) -> Floats:
        tensor = self.tensor(name)
        stop = tensor.rows if stop is None else stop
        if not 0 <= start <= stop <= tensor.rows:
            raise IndexError(f"{name} has no row {stop - 1}")
        if (values := self._cache.get((name, start, stop))) is None:
            values = self.decode(tensor, start, stop)
            if values.nbytes <= self.cache_size:
                self._cache[name, start, stop] = values
                self.cache_size -= values.nbytes
        return self._alter(name, start, values)

    def vector(self, name: str) -> Floats:
        return self.rows(name).reshape(-1)

    def embed(self, name: str, ids: Array) -> Floats:
        wanted, inverse = np.unique(ids, return_inverse=True)
        found = np.concatenate([self.rows(name, row, row + 1) for row in wanted.tolist()])
        return self.rotation.undo(name, found)[inverse.reshape(ids.shape)]

    def linear(self, name: str, x: Floats, slab: int | None = None, outputs: int = 0) -> Floats:
        """Return the `product` of `name.weight`, with `name.scale` and `name.bias` if any."""
        y = self.product(f"{name}.weight", x, slab, outputs)
        if f"{name}.scale" in self.tensors:
            scales = self.vector(f"{name}.scale")
            y *= scales if slab is None else scales[slab % len(scales)]
        if f"{name}.bias" in self.tensors:
            y += self.rows(f"{name}.bias")[slab or 0]
        return y

    def product(self, name: str, x: Floats, slab: int | None = None, outputs: int = 0) -> Floats:
        """Multiply the last axis of `x` by a matrix.

        `slab` selects one expert's or head's rows. `outputs` is the number of rows in a slab, and
        is needed only if the tensor's shape does not give it."""
        tensor = self.tensor(name)
        outputs = outputs or (tensor.rows if slab is None else tensor.shape[1])
        if name in self._skipped:
            return np.zeros((*x.shape[:-1], outputs), np.float32)
        flat = self.rotation.apply(name, x.reshape(-1, x.shape[-1]))
        first, step = (slab or 0) * outputs, max(_DECODED_AT_ONCE // tensor.width, 1)
        y = np.empty((len(flat), outputs), np.float32)
        for start in range(0, outputs, step):
            block = self.rows(name, first + start, first + min(start + step, outputs))
            self.multiply(flat, block, y[:, start : start + step])
        return y.reshape(*x.shape[:-1], outputs)

    def require_finite(self, values: Floats) -> Floats:
        if not np.isfinite(values).all():
            cause = f"{self.model.path} computes NaN or Inf"
            raise ModelError("tensor.not-finite", cause, "Find the cause with `ggufkit validate`")
        return values
