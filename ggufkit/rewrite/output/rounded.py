"""Tensors that are rounded with feedback before the writing begins, as content for the writer."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ggufkit.calibration.rounding import Order
from ggufkit.calibration.study import Study
from ggufkit.container.files import Buffer, DigestedFile
from ggufkit.container.header import Tensor
from ggufkit.container.types import TensorType
from ggufkit.errors import OutputError
from ggufkit.rewrite.output.plan import Plan, Run
from ggufkit.rewrite.output.streams import GgufFile, OutTensor


@dataclass(frozen=True)
class _Rounded:
    order: Order
    study: Study

    def chunks(self, run: Run, skip: int) -> Iterator[Buffer]:
        path, digest, loss = self.study.rounded[self.order.name]
        run.state.losses[self.order.tensor.name] = loss.signal, loss.noise
        with DigestedFile(path) as file:
            if file.digest() != digest:
                raise OutputError(f"{path} was changed while in use. Run this again")
            yield from file.chunks(skip, file.size - skip)


def rounded(tensor: Tensor, kind: TensorType, study: Study) -> OutTensor:
    content, size = _Rounded(Order(tensor, kind), study), kind.nbytes(tensor.shape)
    return OutTensor(tensor.name, tensor.shape, kind, size, content, study.sample.digest)


@contextlib.contextmanager
def rounding(plans: Sequence[Plan]) -> Iterator[None]:
    """Within this, their rounded tensors are there to be written."""
    orders: dict[Study, list[Order]] = defaultdict(list)
    shards = [task for plan in plans for task in plan.tasks if isinstance(task, GgufFile)]
    for content in (tensor.content for shard in shards for tensor in shard.tensors):
        if isinstance(content, _Rounded):
            orders[content.study].append(content.order)
    sizes = {file.unfinished: file.size for shard in shards for file in shard.files}
    with contextlib.ExitStack() as stack:
        for study, own in orders.items():
            stack.enter_context(study.rounding(own, sizes))
        yield
