"""What running a model over a text showed of its matrices. A profile can store it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from ggufkit.container.model import Outline
from ggufkit.errors import InputError
from ggufkit.quant.imatrix import Imatrix

_Amount = Annotated[float, msgspec.Meta(ge=0, le=1e30)]
_Count = Annotated[int, msgspec.Meta(ge=1, le=1 << 31)]


class Matrix(msgspec.Struct, frozen=True):
    shape: tuple[int, ...]
    sensitivity: _Amount  # KL divergence for each unit of relative squared error
    remainder: _Amount  # the share of that which rounding with feedback leaves
    input: str | None = None  # its name in `Measured.inputs`


class _Facts(msgspec.Struct):
    tokens: _Count
    matrices: dict[str, Matrix]
    inputs: dict[str, tuple[_Count, _Count]]  # experts, and columns


@dataclass(frozen=True)
class Measured:
    tokens: int
    matrices: Mapping[str, Matrix]
    # [expert, 1 + column]: a count of tokens, and then the sums of their squares
    inputs: Mapping[str, NDArray[np.float32]]

    @property
    def sensitivities(self) -> dict[str, float]:
        return {name: matrix.sensitivity for name, matrix in self.matrices.items()}

    def imatrix(self, path: Path) -> Imatrix:
        found = {name: self.inputs[m.input] for name, m in self.matrices.items() if m.input}
        return Imatrix(
            path,
            {name: each[:, 1:] for name, each in found.items()},
            {name: each[:, 0] for name, each in found.items()},
        )

    def require_fit(self, model: Outline, origin: object) -> "Measured":
        for name, matrix in self.matrices.items():
            if name not in model.tensors or model.tensors[name].shape != matrix.shape:
                raise InputError(
                    f"{origin} was made for another model: {model.path} has no {name} of that "
                    "shape. Measure this one with `ggufkit profile --calibrate`"
                )
        return self

    def to_json(self) -> Any:
        """All but the arrays, which `data` gives."""
        shapes = {name: (len(each), each.shape[1] - 1) for name, each in self.inputs.items()}
        return msgspec.to_builtins(_Facts(self.tokens, dict(self.matrices), shapes))

    def data(self) -> Iterator[bytes]:
        return (each.astype("<f4").tobytes() for each in self.inputs.values())

    @staticmethod
    def size_of_data(facts: Any) -> int:
        shapes = msgspec.convert(facts, _Facts).inputs.values()
        return sum(4 * experts * (1 + columns) for experts, columns in shapes)

    @classmethod
    def from_json(cls, facts: Any, data: bytes) -> "Measured":
        """Raises ValueError if they make no sense."""
        known, rest, inputs = msgspec.convert(facts, _Facts), np.frombuffer(data, "<f4"), {}
        if not (np.isfinite(rest) & (rest >= 0)).all():
            raise ValueError("a sum of squares is not one")
        for name, (experts, columns) in known.inputs.items():
            own, rest = np.split(rest, [experts * (1 + columns)])
            inputs[name] = own.reshape(experts, 1 + columns)
        if any(each.input and each.input not in inputs for each in known.matrices.values()):
            raise ValueError("a matrix has no input")
        return cls(known.tokens, known.matrices, inputs)
