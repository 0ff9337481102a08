"""Converting tensors to new types while they are written. It is slow to import, through numba.

There are two paths. Usually `write_in_one_pass` writes one or more output models, each described by
a `Plan`, from a single reading of their source. It encodes each chunk once for each type that some
output needs, with chunks of different tensors in parallel, and pushes the results to each output's
`_PlanWriter`. That writer takes exactly one queued chunk at each step, and is advanced only while
its queue is not empty. A tensor that cannot be read in the source's order takes the other path, and
reads its own rows in `EncodedRows.chunks`.
"""

import contextlib
from collections import defaultdict, deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from blake3 import blake3
from threadpoolctl import threadpool_limits

from ggufkit.container.files import CHUNK, Buffer
from ggufkit.container.header import Tensor
from ggufkit.container.rows import TensorRows
from ggufkit.container.tensors import describe_row
from ggufkit.container.types import TensorType
from ggufkit.job import ordered_map
from ggufkit.kernels import Array
from ggufkit.llamacpp.rotation import UNROTATED, Rotation
from ggufkit.quant import codec
from ggufkit.quant.codec import (
    EQUAL_IMPORTANCE,
    SAFE_SQUARES,
    Importance,
    Loss,
    NotFiniteError,
    convert_rows,
    require_in_range,
)
from ggufkit.quant.imatrix import Imatrix
from ggufkit.quant.rotated import round_rotated
from ggufkit.rewrite.draft import GgufFile, OutTensor, SourceRange
from ggufkit.rewrite.plan import Plan
from ggufkit.store.tasks import WriteContext, add_squared_error, not_finite_error
from ggufkit.table.reader import PagedTable, RowSource
from ggufkit.units import MIB

CHUNK_VALUES = 1 << 21
_BATCH_BYTES = 2 * MIB  # Small chunks are batched for a thread until they reach this size.
_MEMORY_PER_THREAD = 24 * MIB
_MEMORY_PER_PLAN = 8 * MIB  # on each thread, for each plan after the first
_Encoded = tuple[Array, Loss | None]  # a chunk's bytes and quantization error; None for a copy


@dataclass(frozen=True, eq=False)
class EncodedRows:
    """Tensor content made by converting the rows of a source tensor or paged table to `type`."""

    source: RowSource
    type: TensorType
    importance: Array | None = None  # [expert, column]
    rotation: Rotation = UNROTATED  # It is applied to the rows before they are converted.

    @property
    def is_copy(self) -> bool:
        return self.type == self.source.row_type and self.source.name not in self.rotation

    @property
    def rows_per_chunk(self) -> int:
        return max(CHUNK_VALUES // self.source.width, 1)

    def chunks(self, run: WriteContext, skip: int) -> Iterator[Buffer]:
        """Yield the encoded bytes after the first `skip`. Reading and encoding share the memory."""
        source = self.source
        held = source.paging.index_bytes if isinstance(source, PagedTable) else 0
        memory = run.job.spare_memory(held, "the table's index")
        start, step = skip // self.type.nbytes([source.width]), self.rows_per_chunk
        chunks = source.scan(run.source, start, step, memory // 2)
        if self.is_copy:
            yield from chunks
            return
        numbered = zip(range(start, source.rows, step), chunks, strict=True)
        threads = max(min(run.job.threads, memory // 2 // _MEMORY_PER_THREAD), 1)
        for encoded, loss in ordered_map(lambda work: self.encode(*work), numbered, threads):
            add_squared_error(run, source.name, loss.signal, loss.noise)
            yield encoded

    def encode(self, first: int, rows: Array) -> tuple[Array, Loss]:
        """Encode `rows`, which start at row number `first`, using each expert's own importance."""
        source, importance = self.source, self.importance
        per_expert = source.rows // (1 if importance is None else len(importance))
        out, total = np.empty((len(rows), self.type.nbytes([source.width])), np.uint8), Loss()
        rest_of_expert = per_expert - first % per_expert
        ends = range(rest_of_expert, len(rows), per_expert)  # where each expert's rows end
        for part, target in zip(np.split(rows, ends), np.split(out, ends), strict=True):
            sums = None if importance is None else importance[first // per_expert]
            try:
                loss = self._convert(part, sums, target)
            except NotFiniteError as error:
                row = first + error.row
                place = f"table row {row:,}"
                if isinstance(source, TensorRows):
                    place = describe_row(source.tensor, row)
                raise not_finite_error(place, source.paths[-1]) from None
            # `signal` is the sum of squared values. If it is small, none can be out of range.
            if loss.signal > SAFE_SQUARES:
                require_in_range(self.type, self._values(part), source.name)
            first, total = first + len(part), total + loss
        return out, total

    def _convert(self, rows: Array, sums: Array | None, out: Array) -> Loss:
        """Encode rows of one expert into `out`, given its imatrix entry."""
        if self.source.name not in self.rotation:
            weights = EQUAL_IMPORTANCE if sums is None else Importance.of(sums)
            return convert_rows(self.source.row_type, rows, self.type, weights, out)[1]
        codec.require_finite(values := self._values(rows))
        if sums is None:
            codec.encode(self.type, values, out=out.ravel())
        else:
            out[:] = round_rotated(self.type, values, sums, self.rotation.block)
        return codec.loss_between(values.ravel(), codec.decode(self.type, out))

    def _values(self, rows: Array) -> Array:
        values = codec.decode(self.source.row_type, rows).reshape(len(rows), -1)
        return self.rotation.apply(self.source.name, values)


def encoded_tensor(
    tensor: Tensor, qtype: TensorType, imatrix: Imatrix | None, rotation: Rotation = UNROTATED
) -> OutTensor:
    importance = imatrix.for_tensor(tensor) if imatrix and qtype.quantized else None
    content = EncodedRows(TensorRows(tensor), qtype, importance, rotation)
    # Outputs share an encoded chunk only if their types and these signatures are equal.
    signature = "" if importance is None else blake3(importance.tobytes()).hexdigest()
    if tensor.name in rotation:
        signature += f"rotated in blocks of {rotation.block}"
    return OutTensor(
        tensor.name, tensor.shape, qtype, qtype.nbytes(tensor.shape), content, signature
    )


def write_in_one_pass(plans: Sequence[Plan], runs: Sequence[WriteContext]) -> None:
    """Write the files of several plans for the same source, reading that source only once."""
    writers = list(map(_PlanWriter, plans, runs))
    consumers: dict[SourceRange, list[_Consumer]] = defaultdict(list)  # by range of the source
    for writer in writers:
        for span, consumer in writer.consumers.items():
            consumers[span].append(consumer)
    job = runs[0].job
    per_thread = _MEMORY_PER_THREAD + _MEMORY_PER_PLAN * (len(plans) - 1)
    threads = max(min(job.threads, job.spare_memory() // 2 // per_thread), 1)
    spans = _in_source_order(consumers, plans[0])
    chunks = (chunk for span in spans for chunk in _read_chunks(runs[0], span, consumers[span]))
    with threadpool_limits(1, "blas"), contextlib.ExitStack() as stack:
        for writer in writers:
            stack.callback(writer.steps.close)
            stack.callback(writer.consumers.clear)  # A cycle would keep the source's header mapped.
            # The first step runs the tasks before the first GGUF file. Those write a paged table,
            # which may need all the memory, so no encoding has started yet.
            next(writer.steps, None)
        batches = ordered_map(_encode_batch, _in_batches(chunks), threads)
        for batch in stack.enter_context(contextlib.closing(batches)):
            for writer, encoded in batch:
                writer.push(encoded)
        for writer in writers:
            deque(writer.steps, maxlen=0)  # Run it to its end.


@dataclass(frozen=True)
class _QueuedContent:
    """Tensor content that is taken from the queue which `write_in_one_pass` fills with chunks."""

    queue: deque[_Encoded]
    size: int
    name: str

    def chunks(self, run: WriteContext, skip: int) -> Iterator[Buffer]:
        while skip < self.size:
            data, loss = self.queue.popleft()
            if loss is not None:
                add_squared_error(run, self.name, loss.signal, loss.noise)
            skip += len(data)
            yield data


class _PlanWriter:
    """Writes one plan's files as a coroutine, which advances each time a chunk is pushed to it."""

    def __init__(self, plan: Plan, run: WriteContext) -> None:
        self._queue: deque[_Encoded] = deque()
        shards = [t for t in plan.tasks if isinstance(t, GgufFile) and not run.has_done(t)]
        self.consumers = {
            span: _Consumer(self, tensor, done)
            for shard in shards
            for tensor, done in shard.unwritten(run)
            if (span := _source_span(tensor)) and span.path in plan.source
        }
        if list(self.consumers) != _in_source_order(self.consumers, plan):
            # After `split --ram-gib` has reordered them, the tensors read the source themselves.
            self.consumers = {}
        self.steps = self._steps(plan, run)

    def push(self, encoded: _Encoded) -> None:
        self._queue.append(encoded)
        while self._queue:
            next(self.steps)

    def _steps(self, plan: Plan, run: WriteContext) -> Generator[None, None, None]:
        for task in plan.unfinished_tasks(run):
            if isinstance(task, GgufFile):
                yield  # Wait for a queued chunk, since a resumed file may need one at once.
                # Close the finished files, or many outputs would exceed the limit of descriptors.
                if run.transaction:
                    run.transaction.close_oldest(leaving=0)
                queued = replace(task, tensors=list(map(self._from_queue, task.tensors)))
                yield from queued.write_in_steps(run)
            else:
                task.write(run)

    def _from_queue(self, tensor: OutTensor) -> OutTensor:
        span = _source_span(tensor)
        if span not in self.consumers or self.consumers[span].tensor is not tensor:
            return tensor
        return replace(tensor, content=_QueuedContent(self._queue, tensor.nbytes, tensor.name))


class _Consumer(NamedTuple):
    """An output tensor that is waiting for the chunks of one source tensor."""

    writer: _PlanWriter
    tensor: OutTensor
    done: int  # how many of its bytes an interrupted run has written already

    @property
    def rows(self) -> EncodedRows | None:
        """How the tensor is encoded, or None if it is a copy."""
        return self.tensor.content if isinstance(self.tensor.content, EncodedRows) else None

    def output_offset(self, source_offset: int, span: SourceRange) -> int:
        """Scale a byte offset within the source tensor `span` to the same row of the output."""
        return source_offset * self.tensor.nbytes // span.size


class _SourceChunk(NamedTuple):
    data: Array
    offset: int  # within `span`
    span: SourceRange
    consumers: list[_Consumer]


def _source_span(tensor: OutTensor) -> SourceRange | None:
    """Return the source's byte range that a tensor is copied or converted from, or None if the
    tensor makes its bytes in another way."""
    content = tensor.content
    if isinstance(content, EncodedRows) and isinstance(content.source, TensorRows):
        old = content.source.tensor
        return None if content.is_copy else SourceRange(old.path, old.offset, old.nbytes)
    return content if isinstance(content, SourceRange) else None


def _in_source_order(spans: Iterable[SourceRange], plan: Plan) -> list[SourceRange]:
    files = {path: number for number, path in enumerate(plan.source)}
    return sorted(spans, key=lambda span: (files[span.path], span.offset, span.size))


def _read_chunks(
    run: WriteContext, span: SourceRange, consumers: list[_Consumer]
) -> Iterator[_SourceChunk]:
    """Read the chunks of a source tensor, skipping those that all its consumers have written."""
    rows = next((consumer.rows for consumer in consumers if consumer.rows), None)
    step = rows.rows_per_chunk * rows.source.row_bytes if rows else CHUNK
    for offset in range(0, span.size, step):
        end = min(offset + step, span.size)
        if lacking := [each for each in consumers if each.done < each.output_offset(end, span)]:
            data = np.empty(end - offset, np.uint8)
            run.source(span.path).read_into(data, span.offset + offset)
            yield _SourceChunk(data, offset, span, lacking)


def _in_batches(chunks: Iterable[_SourceChunk]) -> Iterator[list[_SourceChunk]]:
    batch, size = [], 0
    for chunk in chunks:
        batch.append(chunk)
        if (size := size + len(chunk.data)) >= _BATCH_BYTES:
            yield batch
            batch, size = [], 0
    yield batch


def _encode_batch(batch: list[_SourceChunk]) -> list[tuple[_PlanWriter, _Encoded]]:
    """Encode each chunk once for each distinct type and importance that its consumers have."""
    results = []
    for data, offset, span, consumers in batch:
        encoded: dict[object, _Encoded] = {}
        for consumer in consumers:
            key = consumer.tensor.type, consumer.tensor.signature
            if key not in encoded and (rows := consumer.rows):
                row_bytes = rows.source.row_bytes
                blocks, block_loss = rows.encode(offset // row_bytes, data.reshape(-1, row_bytes))
                encoded[key] = blocks.reshape(-1), block_loss
            whole, loss = encoded.get(key, (data, None))  # A copy has no entry.
            # A copied tensor may have been interrupted in the middle of one of these chunks.
            written = max(consumer.done - consumer.output_offset(offset, span), 0)
            results.append((consumer.writer, (whole[written:], loss)))
    return results
