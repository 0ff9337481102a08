"""The interface between the writer of a model and the tasks that each produce some of its files.

A `Task` declares its `PlannedFile`s and writes them through a `WriteContext`. It keeps its
progress in a `Checkpoint`, which is saved regularly so that an interrupted command can resume.
"""

import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import msgspec
from blake3 import blake3

from ggufkit.container.atomic import Transaction, directory_entry
from ggufkit.container.files import File, InputFiles
from ggufkit.errors import ModelError
from ggufkit.job import Job

UNKNOWN_ID = "x" * 8  # placeholder in a file name, until the table id or digest there is computed


@dataclass
class PagerState:
    """The progress of the external sort that reorders a table's rows (see table/pager.py)."""

    cursors: list[int]  # for each region of the sort, the byte offset for its next unsorted row
    tail_position: int  # the output row at which the next page of unprofiled rows starts
    tail_rows: bytes = b""  # unprofiled rows that do not yet fill that page
    rows_read: int = 0
    regions_sorted: int = 0


@dataclass
class Checkpoint:
    """The progress of writing a model, which is saved as JSON so that the command can resume."""

    written: dict[str, int] = field(default_factory=dict)  # planned file name: bytes written
    digests: dict[str, str] = field(default_factory=dict)  # planned file name: digest, once done
    read: dict[str, tuple[int, str]] = field(default_factory=dict)  # input path: (bytes, digest)
    losses: dict[str, tuple[float, float]] = field(default_factory=dict)  # see `add_squared_error`
    pager: PagerState | None = None
    repaged: dict[str, int] = field(default_factory=dict)  # "hot" or "cold": next row to rewrite
    table_id: str = ""  # set once the table files are written
    late_keys: dict[str, str] = field(default_factory=dict)  # metadata naming those table files


@dataclass(frozen=True)
class PlannedFile:
    """An output file's name, size and location, which are known before it is written."""

    path: Path  # in the folder of the output model
    size: int
    role: str  # shard, hot, cold, undo or manifest
    linked: bool = False  # whether it is a link to an input, and so takes no disk space
    scratch: int = 0  # extra bytes that it occupies only while it is being written
    folder: Path | None = None  # if set, the file is stored there and `path` is a symlink to it
    holds: str = ""  # a description of the contents, if the model was split for a machine
    borrowed: Path | None = None  # if set, `path` is a symlink to this input

    @property
    def named_by_content(self) -> bool:
        """Whether the name contains a table id or digest, so that equal names mean equal bytes."""
        return bool(re.search(r"\.[0-9a-fx]{8}\.(\w+\.ngram|undo\.json)\Z", self.path.name))

    @property
    def home(self) -> Path:
        """The path at which the bytes will be stored: `path`, or a file in `folder`.

        Several models may share `folder`, and none can tell which files the others use. So a name
        there starts with the file's digest, and is never reused for different bytes.
        """
        return self.folder / f"{UNKNOWN_ID}.{self.path.name}" if self.folder else self.path

    @property
    def unfinished(self) -> Path:
        """The path to give the `Transaction`, from which the temporary file's name is derived.

        In a shared `folder` it starts with a hash of `path`, so that two outputs cannot collide.
        """
        if not self.folder:
            return self.path
        owner = blake3(os.fsencode(directory_entry(self.path))).hexdigest(4)
        return self.folder / f"{owner}.{self.path.name}"


class WriteContext:
    """The context in which tasks write a model: its input files, output files and progress.

    With no `transaction` it is a dry run, which computes everything and writes nothing.
    """

    def __init__(
        self,
        job: Job,
        transaction: Transaction | None,
        advance: Callable[[int], object],
        source: InputFiles | None = None,
    ) -> None:
        self.job, self.transaction, self.advance = job, transaction, advance
        self.source = source or InputFiles()
        self.state = msgspec.convert(transaction.state if transaction else {}, Checkpoint)

    def has_done(self, task: "Task") -> bool:
        return all(file.path.name in self.state.digests for file in task.files)

    def final_path(self, planned: Path) -> Path:
        """Replace the UNKNOWN_ID placeholder in a planned file name with the table's id."""
        stem, *ending = planned.name.rsplit(".", 3)  # as in STEM.xxxxxxxx.hot.ngram
        if ending[:1] == [UNKNOWN_ID] and self.state.table_id:
            return planned.with_name(".".join([stem, self.state.table_id[:8], *ending[1:]]))
        return planned

    def final_home(self, file: PlannedFile) -> Path:
        """Return `file.home` with its placeholders filled in."""
        path = self.final_path(file.path)
        if not file.folder:
            return path
        return file.folder / f"{self.state.digests[file.path.name][:8]}.{path.name}"

    def output(self, file: PlannedFile) -> File | None:
        """Open the temporary file for a planned file, or return None in a dry run."""
        return self.transaction.open(file.unfinished) if self.transaction else None

    @property
    def resumable(self) -> bool:
        """Whether a checkpoint is on disk, from which the command could be resumed."""
        return bool(self.transaction and self.transaction.resumable)

    def checkpoint_due(self) -> bool:
        return bool(self.transaction and self.transaction.due())

    def checkpoint(self) -> None:
        if self.transaction:
            self.transaction.checkpoint(self.snapshot())

    def snapshot(self) -> dict[str, Any]:
        """Return the state as JSON types, with digests of the input that has been read so far."""
        self.state.read = {str(path.resolve()): read for path, read in self.source.so_far().items()}
        saved: dict[str, Any] = msgspec.to_builtins(self.state)
        return saved

    def reads_the_same(self, inputs: Iterable[Path]) -> bool:
        """Tell whether the input bytes that were read before the checkpoint are still the same.

        They are hashed again, since sizes and mtimes prove nothing. That costs no extra reading,
        because the manifest needs the digest of the whole source anyway.
        """
        named = {str(path.resolve()): path for path in reversed(list(inputs))}
        return all(
            name in named and self.source(named[name]).digest(size) == digest
            for name, (size, digest) in self.state.read.items()
        )


class Task(Protocol):
    """A unit of work that writes some output files and puts their digests in `run.state`."""

    @property
    def files(self) -> tuple[PlannedFile, ...]: ...

    @property
    def signature(self) -> str:
        """A string that identifies the task's settings, so that only an identical task resumes."""

    @property
    def work(self) -> int:
        """The task's share of the progress bar, in bytes: the sum of its `run.advance` calls."""

    def write(self, run: WriteContext) -> None: ...


def add_squared_error(run: WriteContext, tensor: str, signal: float, noise: float) -> None:
    """Add to a tensor's sums of squared weights (`signal`) and squared errors (`noise`)."""
    before = run.state.losses.get(tensor, (0.0, 0.0))
    run.state.losses[tensor] = float(before[0] + signal), float(before[1] + noise)


def not_finite_error(place: str, path: object) -> ModelError:
    remedy = "The file is damaged: download or convert it again"
    return ModelError("tensor.not-finite", f"{place} holds NaN or Inf, in {path}", remedy)
