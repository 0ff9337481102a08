"""Rounding a model's matrices with feedback, layer by layer, into files on the desk.

Every layer gets the inputs that it has in the source. They are the same whatever types the layers
before it get, so one pass serves a whole ladder.
"""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ggufkit.calibrate.activations import (
    Inputs,
    LayerPass,
    head_of,
    multiplied,
    names_in_runner,
    shares_pool,
    slabs_in,
)
from ggufkit.calibrate.hessian import hessian_of, moments_of, spans_of
from ggufkit.calibrate.work_folder import Arrays
from ggufkit.container.files import File, digest_of
from ggufkit.container.header import Tensor
from ggufkit.container.model import Model
from ggufkit.container.types import TensorType
from ggufkit.kernels import Array
from ggufkit.quant import codec
from ggufkit.quant.codec import require_in_range
from ggufkit.quant.convert import Loss, loss_between
from ggufkit.quant.gptq import Hessian, round_rows
from ggufkit.quant.policy import TOKENS

_CHUNK_VALUES = 1 << 19
# Embeddings that serve as the output matrix are looked up too, and there feedback only adds error.
_TIED_DAMPING = 0.05


class RoundingTask(NamedTuple):
    tensor: Tensor  # of the source, or a part of one
    type: TensorType

    @property
    def name(self) -> str:
        """Of its file. It is made from the tensor's place, as a name may hold anything."""
        place = f"{self.tensor.path.name}-{self.tensor.offset}-{self.tensor.rows}"
        return f"{place}.{self.type.name}"


class Rounded(NamedTuple):
    path: Path
    digest: str
    loss: Loss


class _Chunk(NamedTuple):
    tensor: Tensor
    rows: range
    spans: list[Hessian]


def damping_of(model: Model, tensor: Tensor) -> float:
    return _TIED_DAMPING if tensor.name == TOKENS == head_of(model) else 0.0


class RoundingPass:
    def __init__(self, walk: LayerPass, orders: Iterable[RoundingTask]) -> None:
        self._walk, self._model = walk, walk.runner.model
        self._types: dict[Tensor, list[TensorType]] = defaultdict(list)
        for tensor, kind in dict.fromkeys(orders):
            self._types[tensor].append(kind)
        self._stages = multiplied(self._model, self._types)

    def run(self, advance: Callable[[int], object]) -> dict[str, Rounded]:
        """By the name of the order. `advance` is told how many stages are done."""
        walk, found = self._walk, dict[str, Rounded]()
        for stage in walk.stages(self._intact):
            advance(stage)
            tensors = [tensor for tensor in self._types if self._stages[tensor.name] == stage]
            with walk.inputs(stage) as inputs:
                losses = self._round(tensors, inputs, stage)
            facts = {
                name: [digest_of(walk.desk.folder / name), loss.signal, loss.noise]
                for name, loss in losses.items()
            }
            walk.finish(stage, {"facts": np.array(json.dumps(facts))})
        for stage in range(walk.last + 1):
            found |= self._rounded(walk.results(stage))
        return found

    def _rounded(self, results: Arrays) -> dict[str, Rounded]:
        return {
            name: Rounded(self._walk.desk.folder / name, digest, Loss(*loss))
            for name, (digest, *loss) in json.loads(str(results["facts"])).items()
        }

    def _intact(self, results: Arrays) -> bool:
        files = self._rounded(results).values()
        return all(path.is_file() and digest_of(path) == digest for path, digest, _ in files)

    def _round(self, tensors: list[Tensor], inputs: Inputs, stage: int) -> dict[str, Loss]:
        workers, pooled = self._walk.workers, self._walk.pooled(inputs, stage)
        users = defaultdict(list)
        for tensor in tensors:
            name = names_in_runner(self._model, tensor)[0]
            users[inputs.names.get(name, name)].append(tensor)

        def chunks(work: tuple[str, int]) -> list[_Chunk]:
            (name, expert), first = work, users[work[0]][0]
            spans = hessian_of(
                moments_of(inputs.of(name, expert), first.width),
                pooled if shares_pool(first) else None,
                damping_of(self._model, first),
            )
            return [_Chunk(t, rows, spans) for t in users[name] for rows in _cut(t, expert)]

        work = ((name, e) for name, each in users.items() for e in range(slabs_in(each[0])))
        losses: dict[str, Loss] = defaultdict(Loss)
        ready = (chunk for each in workers.map(chunks, work) for chunk in each)
        for results in workers.map(self._round_chunk, ready):
            for order, first, data, loss in results:
                with File(self._walk.desk.folder / order.name, writable=True) as file:
                    file.write(data, first * data.shape[1])
                losses[order.name] += loss
        return losses

    def _round_chunk(self, chunk: _Chunk) -> list[tuple[RoundingTask, int, Array, Loss]]:
        tensor, rows, spans = chunk
        start, size = tensor.offset + rows.start * tensor.row_bytes, len(rows) * tensor.row_bytes
        data = self._walk.runner.weights.opener(tensor.path).read(start, size)
        values = codec.decode(tensor.type, np.frombuffer(data, np.uint8)).reshape(len(rows), -1)
        self._walk.runner.require_finite(values)  # an expert that no token picked was never run
        results = []
        for kind in self._types[tensor]:
            require_in_range(kind, values, tensor.name)
            parts = zip(spans_of(tensor.width), spans, strict=True)
            blocks = np.hstack([round_rows(kind, values[:, at], span) for at, span in parts])
            loss = loss_between(values.ravel(), codec.decode(kind, blocks))
            results.append((RoundingTask(tensor, kind), rows.start, blocks, loss))
        return results


def _cut(tensor: Tensor, expert: int) -> Iterator[range]:
    rows = range(expert * tensor.shape[1], (expert + 1) * tensor.shape[1])
    step = max(_CHUNK_VALUES // tensor.width // 64, 1) * 64
    return (rows[start : start + step] for start in range(0, len(rows), step))
