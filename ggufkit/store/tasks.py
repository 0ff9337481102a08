"""What the tasks that write a model's files share: the planned files, and the state of the run.

The state is saved at checkpoints, so that a run that was killed can resume.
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

UNKNOWN_ID = "x" * 8  # in a file's name, for a table's id or a digest that is not yet known


@dataclass
class PagerState:
    """How far table/pager.py has come with putting rows in a new order."""

    cursors: list[int]  # for each region, where its next row is staged
    tail_position: int  # of the next page of unprofiled rows
    tail_rows: bytes = b""  # too few yet to fill that page
    rows_read: int = 0
    regions_sorted: int = 0


@dataclass
class Checkpoint:
    """How far a run has come. Outputs are keyed by planned name, and inputs by real path."""

    written: dict[str, int] = field(default_factory=dict)  # bytes, from the front
    digests: dict[str, str] = field(default_factory=dict)  # of finished outputs
    read: dict[str, tuple[int, str]] = field(default_factory=dict)  # see InputFiles.so_far
    losses: dict[str, tuple[float, float]] = field(default_factory=dict)  # squares: signal, noise
    pager: PagerState | None = None
    repaged: dict[str, int] = field(default_factory=dict)  # by part, the next position
    table_id: str = ""  # once the table files are written
    late_keys: dict[str, str] = field(default_factory=dict)  # the trunk's keys that name them


@dataclass(frozen=True)
class PlannedFile:
    path: Path  # beside the main file
    size: int
    role: str  # shard, hot, cold, undo or manifest
    linked: bool = False  # shares an input's blocks, and so takes no space
    scratch: int = 0  # bytes past its end that it needs while it is written
    folder: Path | None = None  # where it really lies, if `path` is only a symlink
    holds: str = ""  # in words, for a shard that was cut for a machine
    borrowed: Path | None = None  # the input that it is a symlink to

    @property
    def named_by_content(self) -> bool:
        """Whether the name has a table's id or a digest in it, which fixes the file's bytes."""
        return bool(re.search(r"\.[0-9a-fx]{8}\.(\w+\.ngram|undo\.json)\Z", self.path.name))

    @property
    def home(self) -> Path:
        """The path at which the file will really lie.

        Other models may share `folder`, and nothing there tells which. So a name there starts with
        the file's digest, and always means the same bytes.
        """
        return self.folder / f"{UNKNOWN_ID}.{self.path.name}" if self.folder else self.path

    @property
    def unfinished(self) -> Path:
        """The path that its temporary file is named after. No run for another output has it."""
        if not self.folder:
            return self.path
        owner = blake3(os.fsencode(directory_entry(self.path))).hexdigest(4)
        return self.folder / f"{owner}.{self.path.name}"


class Run:
    """The inputs, outputs and state that tasks share. Without a transaction nothing is written."""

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
        """Put the table's id into a planned name that has a placeholder for it."""
        stem, *ending = planned.name.rsplit(".", 3)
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
        return self.transaction.open(file.unfinished) if self.transaction else None

    @property
    def resumable(self) -> bool:
        """Whether a checkpoint exists, on which a later run would rely."""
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
        """Tell whether the bytes that an interrupted run read from its inputs are unchanged.

        Sizes and times cannot prove that, and the whole source has to be digested anyway.
        """
        named = {str(path.resolve()): path for path in reversed(list(inputs))}
        return all(
            name in named and self.source(named[name]).digest(size) == digest
            for name, (size, digest) in self.state.read.items()
        )


class Task(Protocol):
    """Writes some of a plan's files, and leaves their digests in `run.state.digests`."""

    @property
    def files(self) -> tuple[PlannedFile, ...]: ...

    @property
    def signature(self) -> str:
        """A text that differs between tasks that write different bytes from the same inputs."""

    @property
    def work(self) -> int:
        """The total that the task reports through `run.advance`, for the progress bar."""

    def write(self, run: Run) -> None: ...


def note_loss(run: Run, tensor: str, signal: float, noise: float) -> None:
    """Add to a tensor's sums of squared values and of squared encoding errors."""
    before = run.state.losses.get(tensor, (0.0, 0.0))
    run.state.losses[tensor] = float(before[0] + signal), float(before[1] + noise)


def not_finite_error(place: str, path: object) -> ModelError:
    remedy = "The file is damaged: download or convert it again"
    return ModelError("tensor.not-finite", f"{place} holds NaN or Inf, in {path}", remedy)
