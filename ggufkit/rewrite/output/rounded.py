"""Tensors that are rounded with feedback before the writing begins, as content for the writer."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ggufkit.calibrate.calibration import Calibration
from ggufkit.calibrate.rounding import RoundingTask
from ggufkit.container.files import Buffer, DigestedFile
from ggufkit.container.header import Tensor
from ggufkit.container.types import TensorType
from ggufkit.errors import OutputError
from ggufkit.rewrite.output.plan import Plan
from ggufkit.rewrite.output.streams import GgufFile, OutTensor
from ggufkit.store.tasks import Run


@dataclass(frozen=True)
class _Rounded:
    order: RoundingTask
    study: Calibration

    def chunks(self, run: Run, skip: int) -> Iterator[Buffer]:
        path, digest, loss = self.study.rounded[self.order.name]
        run.state.losses[self.order.tensor.name] = loss.signal, loss.noise
        with DigestedFile(path) as file:
            if file.digest() != digest:
                raise OutputError(f"{path} was changed while in use", "Run this again")
            yield from file.chunks(skip, file.size - skip)


def rounded(tensor: Tensor, kind: TensorType, study: Calibration) -> OutTensor:
    content, size = _Rounded(RoundingTask(tensor, kind), study), kind.nbytes(tensor.shape)
    return OutTensor(tensor.name, tensor.shape, kind, size, content, study.sample.digest)


def check_room(plans: Sequence[Plan], outputs: Mapping[Path, int]) -> None:
    """Refuse unless there is room to round their tensors, beside files of these sizes."""
    for study, orders in _orders(plans).items():
        study.check_room_to_round(orders, outputs)


@contextlib.contextmanager
def rounding(plans: Sequence[Plan]) -> Iterator[None]:
    """Within this, their rounded tensors are there to be written."""
    with contextlib.ExitStack() as stack:
        for study, orders in _orders(plans).items():
            stack.enter_context(study.rounding(orders))
        yield


def _orders(plans: Sequence[Plan]) -> dict[Calibration, list[RoundingTask]]:
    orders: dict[Calibration, list[RoundingTask]] = defaultdict(list)
    shards = [task for plan in plans for task in plan.tasks if isinstance(task, GgufFile)]
    for content in (tensor.content for shard in shards for tensor in shard.tensors):
        if isinstance(content, _Rounded):
            orders[content.study].append(content.order)
    return orders
