"""Files that are written from front to back: GGUF files, plain copies and links."""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Protocol

from blake3 import blake3

from ggufkit import system
from ggufkit.container.atomic import check_space, hidden
from ggufkit.container.files import Buffer, as_bytes
from ggufkit.container.header import Header, Tensor, alignment_of, encode_header
from ggufkit.container.metadata import Metadata, Value, text
from ggufkit.container.types import TensorType
from ggufkit.job import Job
from ggufkit.store.tasks import PlannedFile, Run, Task
from ggufkit.units import round_up


class Content(Protocol):
    def chunks(self, run: Run, skip: int) -> Iterator[Buffer]:
        """The bytes after the first `skip`, where an earlier run stopped between two chunks."""


@dataclass(frozen=True)
class Copied:
    path: Path
    offset: int
    size: int

    def chunks(self, run: Run, skip: int) -> Iterator[Buffer]:
        return run.source(self.path).chunks(self.offset + skip, self.size - skip)


@dataclass(frozen=True)
class Joined:
    parts: Sequence[Copied]

    def chunks(self, run: Run, skip: int) -> Iterator[Buffer]:
        for part in self.parts:
            yield from part.chunks(run, min(skip, part.size))
            skip = max(skip - part.size, 0)


@dataclass(frozen=True)
class Computed:
    """A few bytes that may depend on what has been written before them."""

    compute: Callable[[Run], bytes]

    def chunks(self, run: Run, skip: int) -> Iterator[Buffer]:
        yield self.compute(run)[skip:]


def literal(data: bytes) -> Computed:
    return Computed(lambda run: data)


@dataclass(frozen=True)
class OutTensor:
    name: str
    shape: tuple[int, ...]
    type: TensorType
    nbytes: int
    content: Content
    signature: str = ""  # of what its bytes depend on, beside the source

    @classmethod
    def copy_of(cls, tensor: Tensor) -> "OutTensor":
        content = Copied(tensor.path, tensor.offset, tensor.nbytes)
        return cls(tensor.name, tensor.shape, tensor.type, tensor.nbytes, content)


Piece = tuple[int, Content]  # a size, and the bytes that fill it


def stream(run: Run, planned: PlannedFile, pieces: Sequence[Piece]) -> None:
    for _ in _streaming(run, planned, pieces):
        pass


def _streaming(run: Run, planned: PlannedFile, pieces: Sequence[Piece]) -> Iterator[None]:
    """Write and digest the pieces on a second thread, while this one reads or encodes. It pauses
    after each chunk, before it asks for the next."""
    file, hasher = run.output(planned), blake3()
    offsets = run.state.written
    offset = offsets.get(planned.path.name, 0)
    for chunk in file.chunks(0, offset) if file else ():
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
            for chunk in content.chunks(run, offset - start) if offset < end else ():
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


@dataclass(frozen=True)
class GgufFile:
    """`gaps` replaces padding and adds trailing bytes, by offset. Only restoring needs it."""

    path: Path
    metadata: Metadata
    tensors: Sequence[OutTensor]
    version: int = 3
    role: str = "shard"
    folder: Path | None = None
    holds: str = ""
    gaps: Mapping[int, bytes] = field(default_factory=dict)
    # Values that are worked out as the header is written, in place of those in `metadata`.
    computed_keys: Mapping[str, Callable[[Run], Value]] = field(default_factory=dict)

    @functools.cached_property
    def _pieces(self) -> list[Piece]:
        header = encode_header(self.metadata, self.tensors, self.version)
        copy = replace(self)  # A cycle through `self` would keep its inputs mapped.
        parts: list[Piece] = [(len(header), Computed(copy._header))]
        parts += [(tensor.nbytes, tensor.content) for tensor in self.tensors]
        pieces: list[Piece] = []
        end, alignment = 0, alignment_of(self.metadata)
        for size, content in parts:
            end += size
            gap = self.gaps.get(end, bytes(round_up(end, alignment) - end)) if size else b""
            pieces += [(size, content), (len(gap), literal(gap))]
            end += len(gap)
        return pieces

    def _header(self, run: Run) -> bytes:
        """Keys that name the table files get their values only once those are written."""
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

    def write(self, run: Run) -> None:
        stream(run, self.files[0], self._pieces)

    def steps(self, run: Run) -> Iterator[None]:
        """`write`, a chunk at a time."""
        return _streaming(run, self.files[0], self._pieces)

    def unwritten(self, run: Run) -> Iterator[tuple[OutTensor, int]]:
        """The tensors that `run` has yet to finish, each with the bytes that it has of it."""
        written = run.state.written.get(self.path.name, 0)
        ends = list(itertools.accumulate(size for size, _ in self._pieces))
        for tensor, start in zip(self.tensors, ends[1::2], strict=False):
            if (done := max(written - start, 0)) < tensor.nbytes:
                yield tensor, done

    def or_link(self, candidates: Sequence[Header], job: Job) -> Task:
        """A link instead, if one of `candidates` already is this file."""
        for old in candidates:
            same_keys = list(old.metadata.items()) == list(self.metadata.items())
            if same_keys and list(map(OutTensor.copy_of, old.tensors)) == list(self.tensors):
                return linked(old.path, self.files[0], job)
        return self


@dataclass(frozen=True)
class PlainFile:
    planned: PlannedFile
    content: Content
    signature: str = ""

    @property
    def files(self) -> tuple[PlannedFile, ...]:
        return (self.planned,)

    @property
    def work(self) -> int:
        return self.planned.size

    def write(self, run: Run) -> None:
        stream(run, self.planned, [(self.planned.size, self.content)])


@dataclass(frozen=True)
class _Link(PlainFile):
    """The input is never opened for writing, through either name."""

    content: Copied

    def write(self, run: Run) -> None:
        source, temporary = self.content.path, hidden(self.planned.unfinished)
        if run.transaction and not self.planned.borrowed:  # the writer makes symlinks last
            temporary.unlink(missing_ok=True)
            mode = run.transaction.mode_of(self.planned.unfinished)
            if not system.share_file(source.resolve(), temporary, mode):
                check_space({self.planned.unfinished: self.planned.size})
                run.state.written.pop(self.planned.path.name, None)
                return super().write(run)
        for chunk in self.content.chunks(run, 0):
            run.advance(len(chunk))
        run.state.digests[self.planned.path.name] = run.source(source).digest()


def linked(source: Path, planned: PlannedFile, job: Job) -> Task:
    """`source` under another name: linked where `job.link` and the drives allow, else copied."""
    status = source.stat()
    home = next(folder for folder in planned.home.absolute().parents if folder.exists())
    same_drive = home.stat().st_dev == status.st_dev  # a folder that is yet to be made is there too
    borrowed = source if job.link == "symlink" and not planned.folder else None
    link = bool(borrowed) or (job.link == "auto" and same_drive)
    planned = replace(planned, size=status.st_size, linked=link, borrowed=borrowed)
    content = Copied(source, 0, status.st_size)
    return _Link(planned, content, job.link) if link else PlainFile(planned, content)
