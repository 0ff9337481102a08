"""Writing several plans side by side, from one pass over their source.

Each chunk of the source is read once, and encoded once for each type that some plan wants. Chunks
of different tensors share the threads, so one plan by itself gains from this too.
"""

import contextlib
from collections import defaultdict, deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ggufkit.container.files import CHUNK, Buffer
from ggufkit.job import ordered_map
from ggufkit.kernels import Array
from ggufkit.quant.convert import Loss
from ggufkit.rewrite.output.conversion import MEMORY_PER_THREAD, Rows
from ggufkit.rewrite.output.plan import Plan
from ggufkit.rewrite.output.streams import Copied, GgufFile, OutTensor
from ggufkit.store.tasks import Run, note_loss
from ggufkit.table.reader import TensorRows
from ggufkit.units import MIB

_BATCH = 2 * MIB  # of the source; small tensors go to a thread together
_MEMORY_PER_PLAN = 8 * MIB  # on each thread
_Made = tuple[Array, Loss | None]


@dataclass(frozen=True)
class _Served:
    """Content that is handed to the writer, where other content fetches itself."""

    inbox: deque[_Made]
    size: int
    name: str

    def chunks(self, run: Run, skip: int) -> Iterator[Buffer]:
        while skip < self.size:
            data, loss = self.inbox.popleft()
            if loss is not None:
                note_loss(run, self.name, loss.signal, loss.noise)
            skip += len(data)
            yield data


class _Writer:
    """One plan's tasks, carried out as far as the chunks that it was given allow."""

    def __init__(self, plan: Plan, run: Run) -> None:
        self._inbox: deque[_Made] = deque()
        self._plan, self._run = plan, run
        shards = [t for t in plan.tasks if isinstance(t, GgufFile) and not run.has_done(t)]
        self.orders = {
            span: _Order(self, tensor, done)
            for shard in shards
            for tensor, done in shard.unwritten(run)
            if (span := _span_of(tensor)) and span.path in plan.source
        }
        if list(self.orders) != _in_source_order(self.orders, plan):
            self.orders = {}  # it was cut for a machine, and must read for itself
        self.steps = self._steps()

    def _steps(self) -> Generator[None, None, None]:
        for task in self._plan.tasks:
            if self._run.has_done(task):
                self._run.advance(task.work)
            elif isinstance(task, GgufFile):
                yield  # for its first chunk, which a resumed run needs at once
                if self._run.transaction:  # many plans share the limit on open files
                    self._run.transaction.close_oldest(leaving=0)
                served = replace(task, tensors=list(map(self._served, task.tensors)))
                yield from served.steps(self._run)
            else:
                task.write(self._run)

    def _served(self, tensor: OutTensor) -> OutTensor:
        span = _span_of(tensor)
        if span not in self.orders or self.orders[span].tensor is not tensor:
            return tensor
        return replace(tensor, content=_Served(self._inbox, tensor.nbytes, tensor.name))

    def take(self, made: _Made) -> None:
        self._inbox.append(made)
        while self._inbox:
            next(self.steps)


class _Order(NamedTuple):
    """A writer's wish for one tensor."""

    writer: _Writer
    tensor: OutTensor
    done: int  # bytes that an interrupted run wrote

    @property
    def rows(self) -> Rows | None:
        """None for a copy."""
        return self.tensor.content if isinstance(self.tensor.content, Rows) else None

    def place(self, offset: int, span: Copied) -> int:
        """Where in this tensor a chunk goes that starts at `offset` in the source's."""
        return offset * self.tensor.nbytes // span.size


class _Chunk(NamedTuple):
    data: Array
    offset: int  # in its tensor
    span: Copied
    orders: list[_Order]


def write_tasks(plans: Sequence[Plan], runs: Sequence[Run]) -> None:
    """The plans have one source, which their runs read through one `Inputs`."""
    writers = list(map(_Writer, plans, runs))
    orders: dict[Copied, list[_Order]] = defaultdict(list)
    for writer in writers:
        for span, order in writer.orders.items():
            orders[span].append(order)
    job = runs[0].job
    room = job.spare_memory() // 2 // (MEMORY_PER_THREAD + _MEMORY_PER_PLAN * (len(plans) - 1))
    spans = _in_source_order(orders, plans[0])
    chunks = (chunk for span in spans for chunk in _chunks(runs[0], span, orders[span]))
    with contextlib.ExitStack() as stack:
        for writer in writers:
            stack.callback(writer.steps.close)
            stack.callback(writer.orders.clear)  # a cycle would keep the plan's files mapped
            next(writer.steps, None)  # table files come first, and may need all the memory
        batches = ordered_map(_make, _batched(chunks), max(min(job.threads, room), 1))
        for batch in stack.enter_context(contextlib.closing(batches)):
            for writer, made in batch:
                writer.take(made)
        for writer in writers:
            deque(writer.steps, maxlen=0)


def _span_of(tensor: OutTensor) -> Copied | None:
    """The bytes that it is made from, if they lie in one piece."""
    content = tensor.content
    if isinstance(content, Rows) and isinstance(content.source, TensorRows):
        old = content.source.tensor
        return Copied(old.path, old.offset, old.nbytes) if old.type != content.type else None
    return content if isinstance(content, Copied) else None


def _in_source_order(spans: Iterable[Copied], plan: Plan) -> list[Copied]:
    files = {path: number for number, path in enumerate(plan.source)}
    return sorted(spans, key=lambda span: (files[span.path], span.offset, span.size))


def _chunks(run: Run, span: Copied, orders: list[_Order]) -> Iterator[_Chunk]:
    rows = next((order.rows for order in orders if order.rows), None)
    step = rows.step * rows.source.row_bytes if rows else CHUNK
    for offset in range(0, span.size, step):
        end = min(offset + step, span.size)
        if wanting := [order for order in orders if order.done < order.place(end, span)]:
            data = np.empty(end - offset, np.uint8)
            run.source(span.path).read_into(data, span.offset + offset)
            yield _Chunk(data, offset, span, wanting)


def _batched(chunks: Iterable[_Chunk]) -> Iterator[list[_Chunk]]:
    batch, size = [], 0
    for chunk in chunks:
        batch.append(chunk)
        if (size := size + len(chunk.data)) >= _BATCH:
            yield batch
            batch, size = [], 0
    yield batch


def _make(batch: list[_Chunk]) -> list[tuple[_Writer, _Made]]:
    deliveries = []
    for data, offset, span, orders in batch:
        made: dict[object, _Made] = {}
        for order in orders:
            recipe = order.tensor.type, order.tensor.signature
            if recipe not in made:
                made[recipe] = _converted(order.rows, data, offset) if order.rows else (data, None)
            whole, loss = made[recipe]
            had = max(order.done - order.place(offset, span), 0)  # only a copy stops within a chunk
            deliveries.append((order.writer, (whole[had:], loss)))
    return deliveries


def _converted(rows: Rows, data: Array, offset: int) -> _Made:
    size = rows.source.row_bytes
    blocks, loss = rows.convert((offset // size, data.reshape(-1, size)))
    return blocks.reshape(-1), loss
