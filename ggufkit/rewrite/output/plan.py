"""A plan says which files to write and how. Every writing command makes one."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ggufkit.container.model import stem_of
from ggufkit.llamacpp.targets import Use
from ggufkit.store.manifest import manifest_path
from ggufkit.store.tasks import UNKNOWN_ID, PlannedFile, Task
from ggufkit.table.format import PARTS
from ggufkit.table.paged import RecordedDigest


def table_paths(main: Path, table_id: str = UNKNOWN_ID) -> dict[str, Path]:
    return {part: main.with_name(f"{stem_of(main)}.{table_id[:8]}.{part}.ngram") for part in PARTS}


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
    seals: tuple[RecordedDigest, ...] = ()  # and those that inputs must have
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
