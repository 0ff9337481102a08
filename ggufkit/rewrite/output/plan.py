"""A plan says which files to write and how. Every writing command makes one."""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import msgspec
from blake3 import blake3

from ggufkit.container.atomic import Transaction, identity
from ggufkit.container.files import File, Inputs
from ggufkit.container.model import stem_of
from ggufkit.container.uses import Use
from ggufkit.job import Job
from ggufkit.ngram.format import PARTS
from ggufkit.ngram.seals import Seal
from ggufkit.rewrite.output.checkpoint import Checkpoint
from ggufkit.store.manifest import manifest_path

UNKNOWN_ID = "x" * 8  # in a file's name, for a table's id or a digest that is not yet known


def table_paths(main: Path, table_id: str = UNKNOWN_ID) -> dict[str, Path]:
    return {part: main.with_name(f"{stem_of(main)}.{table_id[:8]}.{part}.ngram") for part in PARTS}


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
        """With a table's id or a digest in it, the name means the same bytes to every model."""
        return bool(re.search(r"\.[0-9a-fx]{8}\.(\w+\.ngram|undo\.json)\Z", self.path.name))

    @property
    def home(self) -> Path:
        """Other models may share `folder`, and nothing there tells which. So its name will start
        with its digest, and a name there always means the same bytes."""
        return self.folder / f"{UNKNOWN_ID}.{self.path.name}" if self.folder else self.path

    @property
    def unfinished(self) -> Path:
        """What its hidden file is named after, which no run for another output shares."""
        if not self.folder:
            return self.path
        owner = blake3(os.fsencode(identity(self.path))).hexdigest(4)
        return self.folder / f"{owner}.{self.path.name}"


class Run:
    """What tasks share while a plan is carried out. With no transaction, nothing is kept."""

    def __init__(
        self,
        job: Job,
        transaction: Transaction | None,
        advance: Callable[[int], object],
        source: Inputs | None = None,
    ) -> None:
        self.job, self.transaction, self.advance = job, transaction, advance
        self.source = source or Inputs()
        self.state = msgspec.convert(transaction.state if transaction else {}, Checkpoint)

    def has_done(self, task: "Task") -> bool:
        return all(file.path.name in self.state.digests for file in task.files)

    def final_path(self, planned: Path) -> Path:
        stem, *ending = planned.name.rsplit(".", 3)
        if ending[:1] == [UNKNOWN_ID] and self.state.table_id:
            return planned.with_name(".".join([stem, self.state.table_id[:8], *ending[1:]]))
        return planned

    def final_home(self, file: PlannedFile) -> Path:
        path = self.final_path(file.path)
        if not file.folder:
            return path
        return file.folder / f"{self.state.digests[file.path.name][:8]}.{path.name}"

    def output(self, file: PlannedFile) -> File | None:
        return self.transaction.open(file.unfinished) if self.transaction else None

    def checkpoint_due(self) -> bool:
        return bool(self.transaction and self.transaction.due())

    def checkpoint(self) -> None:
        if self.transaction:
            self.transaction.checkpoint(self.snapshot())

    def snapshot(self) -> dict[str, Any]:
        """The state as JSON, with digests of the input that it was made from."""
        self.state.read = {str(path.resolve()): read for path, read in self.source.so_far().items()}
        saved: dict[str, Any] = msgspec.to_builtins(self.state)
        return saved

    def reads_the_same(self, inputs: Iterable[Path]) -> bool:
        """Whether all that an interrupted run read is still there. Sizes and times cannot tell,
        and the whole source has to be digested anyway."""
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
        """Differs between tasks that would write different bytes from the same inputs."""

    @property
    def work(self) -> int:
        """What its calls of `run.advance` add up to."""

    def write(self, run: Run) -> None: ...


@dataclass(frozen=True)
class Plan:
    command: str
    kind: str  # standard or paged
    exact: bool
    main: Path  # the file that llama.cpp is given
    tasks: tuple[Task, ...]
    source: tuple[Path, ...] = ()  # the files that the manifest keeps digests of
    inputs: tuple[Path, ...] = ()  # every other file that must not be overwritten
    record: Mapping[str, Any] | None = None  # for the manifest; None writes no manifest
    launch: tuple[str, ...] = ()  # the command that runs it, if it is not the usual one
    placement: Mapping[str, Any] | None = None  # on the machine that it was cut for
    new_folder: bool = False  # the main file's folder is made if it is not there
    expected: Mapping[str, str] = field(default_factory=dict)  # digests that outputs must have
    seals: tuple[Seal, ...] = ()  # and those that inputs must have
    refusal: str = ""  # why it is good only for its sizes, and cannot be written
    choice: Mapping[str, Any] | None = None  # what a budget came to; docs/api.md lists its keys
    types: Mapping[str, str] = field(default_factory=dict)  # of the matrices, if it encodes any
    use: Use = field(default_factory=Use)  # what kind of file it is, and what reads it
    root: Path | None = None  # of a release: `new_folder` makes it and the folders below it too
    private: bool = False  # Its table is ordered by private text, so it is not for publishing.

    @property
    def encodes(self) -> bool:
        return bool(self.record and self.record.get("changed_tensors"))

    @property
    def needs_merging(self) -> bool:
        """It is cut into shards, and whatever reads this kind of file takes only one."""
        return not self.use.takes_shards and sum(f.role == "shard" for f in self.files) > 1

    @property
    def needs_bridge_to_start_quickly(self) -> bool:
        """Its cold experts lie apart from its stock table. Of a model's files, llama.cpp pre-faults
        all but the one that holds a lazy table."""
        placement = self.placement or {}
        cold = placement.get("streamed") and "table" in placement["bytes"]
        return bool(cold) and self.kind == "standard"

    @property
    def named(self) -> Path:
        """`main` without a shard's number."""
        return self.main.with_name(f"{stem_of(self.main)}.gguf")

    @property
    def calibrated(self) -> bool:
        return bool(self.record and self.record.get("options", {}).get("calibrate"))

    @property
    def targets(self) -> list[Path]:
        """Every name that it writes under, the manifest's too."""
        paths = [path for file in self.files for path in (file.path, file.unfinished)]
        manifest = [] if self.record is None else [manifest_path(self.main)]
        return list(dict.fromkeys(paths + manifest))

    @property
    def private_targets(self) -> list[Path]:
        """The targets that only their owner may read. An undo file always is one."""
        if self.private:
            return self.targets
        return [file.unfinished for file in self.files if file.role == "undo"]

    @property
    def files(self) -> list[PlannedFile]:
        """Shards first, as a reader would list them."""
        files = [file for task in self.tasks for file in task.files]
        shards = sorted((file for file in files if file.role == "shard"), key=lambda f: f.path)
        return shards + [file for file in files if file.role != "shard"]
