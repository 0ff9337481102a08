"""Descriptions of tensors, models and files that are yet to be written.

An output tensor holds no data, only a `Content` that produces it on demand, such as "copy this byte
range" or "these rows as Q4_K". An output file is a task that writes its contents sequentially.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Protocol, Self

from blake3 import blake3

from ggufkit import system
from ggufkit.container.atomic import check_space, hidden_path
from ggufkit.container.files import Buffer, DigestedFile, as_bytes
from ggufkit.container.header import Tensor, alignment_of, encode_header
from ggufkit.container.metadata import Metadata, Value, text
from ggufkit.container.model import Model, Structure
from ggufkit.container.types import TensorType
from ggufkit.errors import OutputError
from ggufkit.job import Job
from ggufkit.store.tasks import PlannedFile, Task, WriteContext
from ggufkit.units import round_up

if TYPE_CHECKING:
    from ggufkit.calibrate.calibration import Calibration
    from ggufkit.calibrate.sequential import Mix


class Content(Protocol):
    """A lazy source of the bytes of a tensor or a file."""

    def chunks(self, run: WriteContext, skip: int) -> Iterator[Buffer]:
        """Yield the bytes in chunks, from offset `skip`: 0, or the chunk boundary to resume at."""


@dataclass(frozen=True)
class SourceRange:
    """A byte range of an input file. As a tensor's content, it is copied unchanged."""

    path: Path
    offset: int
    size: int

    def chunks(self, run: WriteContext, skip: int) -> Iterator[Buffer]:
        return run.source(self.path).chunks(self.offset + skip, self.size - skip)


@dataclass(frozen=True)
class Computed:
    """Short content that is computed at write time, as it may depend on files written earlier."""

    compute: Callable[[WriteContext], bytes]

    def chunks(self, run: WriteContext, skip: int) -> Iterator[Buffer]:
        yield self.compute(run)[skip:]


def literal(data: bytes) -> Computed:
    return Computed(lambda run: data)


@dataclass(frozen=True)
class GptqContent:
    """Content read from the temporary file in which GPTQ saves a tensor before writing starts."""

    name: str
    mix: "Mix"
    calibration: "Calibration"

    def chunks(self, run: WriteContext, skip: int) -> Iterator[Buffer]:
        path, digest, loss = self.calibration.rounded[self.mix.name][self.name]
        run.state.losses[self.name] = loss.signal, loss.noise
        with DigestedFile(path) as file:
            if file.digest() != digest:
                raise OutputError(f"{path} was changed while in use", "Run this again")
            yield from file.chunks(skip, file.size - skip)


@dataclass(frozen=True)
class OutTensor:
    """A tensor to be written: its header entry, and the source of its data."""

    name: str
    shape: tuple[int, ...]
    type: TensorType
    nbytes: int
    content: Content
    signature: str = ""  # a digest of any inputs other than the source, such as imatrix weights

    @classmethod
    def copy_of(cls, tensor: Tensor) -> Self:
        content = SourceRange(tensor.path, tensor.offset, tensor.nbytes)
        return cls(tensor.name, tensor.shape, tensor.type, tensor.nbytes, content)


class Change(NamedTuple):
    """A lossy change to a tensor. The types are strings, such as "Q8_0/IQ3_S" for a paged table."""

    tensor: str
    old_type: str
    new_type: str


@dataclass(frozen=True)
class Draft(Structure):
    """The output model as planned so far. It can be passed to any function that reads a header."""

    source: Model
    metadata: Metadata
    tensors: Mapping[str, OutTensor]
    changes: tuple[Change, ...] = ()
    lossy_keys: tuple[str, ...] = ()  # the edited keys that may change the logits

    @classmethod
    def copy_of(cls, source: Model) -> Self:
        tensors = {name: OutTensor.copy_of(tensor) for name, tensor in source.tensors.items()}
        return cls(source, source.metadata, tensors)

    @property
    def path(self) -> Path:
        """The source's path, which messages use as the model's name."""
        return self.source.path

    @property
    def exact(self) -> bool:
        return not self.changes and not self.lossy_keys

    def with_keys(self, keys: Metadata) -> Self:
        """Set these keys. An existing key keeps its place, and a new one goes last."""
        return replace(self, metadata={**self.metadata, **keys})

    def without_keys(self, prefix: str) -> Self:
        """Remove the key `prefix`, and all keys under it."""
        kept = {k: v for k, v in self.metadata.items() if not f"{k}.".startswith(f"{prefix}.")}
        return replace(self, metadata=kept)

    def with_tensors(self, tensors: Iterable[OutTensor], changes: Iterable[Change] = ()) -> Self:
        by_name = {**self.tensors, **{tensor.name: tensor for tensor in tensors}}
        return replace(self, tensors=by_name, changes=(*self.changes, *changes))


_Pieces = Sequence[tuple[int, Content]]  # the consecutive parts of a file, each with its bytes


@dataclass(frozen=True)
class GgufFile:
    """A task that writes one GGUF file."""

    path: Path
    metadata: Metadata
    tensors: Sequence[OutTensor]
    version: int = 3
    role: str = "shard"
    folder: Path | None = None  # If set, the file is stored there, and `path` is a symlink to it.
    holds: str = ""  # a label such as "hot tensors", if it is a shard of `split --ram-gib`
    # For `restore`: the original's nonstandard padding and trailing bytes, by file offset.
    gaps: Mapping[int, bytes] = field(default_factory=dict)
    # These values are computed when the header is written, and replace those in `metadata`.
    computed_keys: Mapping[str, Callable[[WriteContext], Value]] = field(default_factory=dict)

    @functools.cached_property
    def _pieces(self) -> _Pieces:
        """The header and each tensor, each followed by its padding."""
        header = encode_header(self.metadata, self.tensors, self.version)
        copy = replace(self)  # A reference cycle through `self` would keep the inputs open.
        parts: list[tuple[int, Content]] = [(len(header), Computed(copy._header))]
        parts += [(tensor.nbytes, tensor.content) for tensor in self.tensors]
        pieces, end, alignment = [], 0, alignment_of(self.metadata)
        for size, content in parts:
            end += size
            gap = self.gaps.get(end, bytes(round_up(end, alignment) - end)) if size else b""
            pieces += [(size, content), (len(gap), literal(gap))]
            end += len(gap)
        return pieces

    def _header(self, run: WriteContext) -> bytes:
        """Encode the header, filling in the values that depend on the table files just written."""
        late = {key: text(item) for key, item in run.state.late_keys.items()}
        late |= {key: compute(run) for key, compute in self.computed_keys.items()}
        metadata = {key: late.get(key, value) for key, value in self.metadata.items()}
        return encode_header(metadata, self.tensors, self.version)

    @property
    def files(self) -> tuple[PlannedFile, ...]:
        return (PlannedFile(self.path, self.work, self.role, folder=self.folder, holds=self.holds),)

    @property
    def signature(self) -> str:
        header = encode_header(self.metadata, self.tensors, self.version)
        return blake3(header + "".join(t.signature for t in self.tensors).encode()).hexdigest()

    @property
    def work(self) -> int:
        return sum(size for size, _ in self._pieces)

    def write(self, run: WriteContext) -> None:
        for _ in self.write_in_steps(run):
            pass

    def write_in_steps(self, run: WriteContext) -> Iterator[None]:
        """Return a generator that writes one more chunk of the file at each step."""
        return _stream(run, self.files[0], self._pieces)

    def unwritten(self, run: WriteContext) -> Iterator[tuple[OutTensor, int]]:
        """Yield each unfinished tensor, with the number of its bytes that are already written."""
        written = run.state.written.get(self.path.name, 0)
        ends = list(itertools.accumulate(size for size, _ in self._pieces))
        # Every second piece is padding, and a tensor starts where that ends.
        for tensor, start in zip(self.tensors, ends[1::2], strict=False):
            if (done := max(written - start, 0)) < tensor.nbytes:
                yield tensor, done


@dataclass(frozen=True)
class PlainFile:
    """A task that writes one file whose bytes all come from a single `Content`."""

    planned: PlannedFile
    content: Content
    signature: str = ""

    @property
    def files(self) -> tuple[PlannedFile, ...]:
        return (self.planned,)

    @property
    def work(self) -> int:
        return self.planned.size

    def write(self, run: WriteContext) -> None:
        for _ in _stream(run, self.planned, [(self.planned.size, self.content)]):
            pass


@dataclass(frozen=True)
class _Link(PlainFile):
    """A task that links an input file into the output, or copies it if linking fails.

    Neither name of a linked file is ever opened for writing.
    """

    content: SourceRange

    def write(self, run: WriteContext) -> None:
        source, temporary = self.content.path, hidden_path(self.planned.unfinished)
        if run.transaction and not self.planned.borrowed:  # Symlinks are made at commit instead.
            temporary.unlink(missing_ok=True)
            private = run.transaction.is_private(self.planned.unfinished)
            if not system.reflink_or_link(source.resolve(), temporary, private):
                check_space({self.planned.unfinished: self.planned.size})
                run.state.written.pop(self.planned.path.name, None)
                return super().write(run)
        for chunk in self.content.chunks(run, 0):
            run.advance(len(chunk))
        run.state.digests[self.planned.path.name] = run.source(source).digest()


def copy_file(source: Path, planned: PlannedFile) -> PlainFile:
    """Return a task that copies the whole file `source`. `planned.size` must be its size."""
    return PlainFile(planned, SourceRange(source, 0, planned.size))


def files_of_tasks(tasks: Iterable[Task]) -> list[PlannedFile]:
    return [file for task in tasks for file in task.files]


def total_size(tasks: Iterable[Task]) -> int:
    return sum(file.size for file in files_of_tasks(tasks))


def link_if_possible(task: Task, job: Job) -> Task:
    """Turn a `copy_file` task into a link, if `job.link` and the file systems allow one."""
    if not (isinstance(task, PlainFile) and isinstance(task.content, SourceRange)):
        return task
    source, planned = task.content.path, task.planned
    # A directory that does not exist yet will be on the file system of its nearest ancestor.
    home = next(folder for folder in planned.home.absolute().parents if folder.exists())
    same_drive = home.stat().st_dev == source.stat().st_dev
    borrowed = source if job.link == "symlink" and not planned.folder else None
    if borrowed or (job.link == "auto" and same_drive):
        return _Link(replace(planned, linked=True, borrowed=borrowed), task.content, job.link)
    return task


def _stream(run: WriteContext, planned: PlannedFile, pieces: _Pieces) -> Iterator[None]:
    """Write and hash the pieces on a second thread, while this one reads or encodes the next chunk.

    This resumes where an interrupted run stopped, and yields after each chunk.
    """
    file, hasher = run.output(planned), blake3()
    offsets = run.state.written
    offset = offsets.get(planned.path.name, 0)
    if file:
        for chunk in file.chunks(0, offset):
            hasher.update(chunk)
    run.advance(offset)

    def store(data: memoryview, at: int) -> None:
        hasher.update(data)
        if file:
            file.write(data, at)

    with ThreadPoolExecutor(1) as worker:
        pending: Future[None] = worker.submit(lambda: None)
        end = 0
        for size, content in pieces:
            start, end = end, end + size
            if offset >= end:
                continue
            for chunk in content.chunks(run, offset - start):
                data = as_bytes(chunk)
                pending.result()
                pending = worker.submit(store, data, offset)
                offsets[planned.path.name] = offset = offset + len(data)
                run.advance(len(data))
                if run.checkpoint_due():
                    pending.result()
                    run.checkpoint()
                yield
            assert offset >= end, "a piece is shorter than planned"
        pending.result()
    assert offset == planned.size, "a file differs in size from its plan"
    run.state.digests[planned.path.name] = hasher.hexdigest()
