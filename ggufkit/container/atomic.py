"""Replacing a set of files so that no mix of old and new can load, and resuming after a crash.

Files are written under hidden names. A journal beside them records the job's fingerprint and its
last checkpoint; a lock file keeps a second run out. Committing moves the old main file aside,
renames the companions, and renames the new main file last.
"""

import contextlib
import json
import os
import shutil
import time
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any, Self

from ggufkit import system
from ggufkit.container.files import OPEN_FILES, File
from ggufkit.errors import OutputError
from ggufkit.units import format_size

CHECKPOINT_SECONDS = 15.0


def hidden_path(path: Path, suffix: str = "part") -> Path:
    return path.with_name(f".{path.name}.ggufkit-{suffix}")


def directory_entry(path: Path) -> Path:
    """Resolve the folders of a path, but not a symlink at its end."""
    return path.parent.resolve() / path.name


def link_chain(path: Path) -> set[Path]:
    """Return the directory entry of a path, and those of all symlinks and the file it leads to."""
    chain, entry = set(), directory_entry(path)
    while entry not in chain:
        chain.add(entry)
        if entry.is_symlink():
            entry = directory_entry(entry.parent / entry.readlink())
    return chain


def check_targets(targets: Iterable[Path], inputs: Collection[Path], force: bool) -> None:
    """Refuse targets that are inputs or folders, or that exist and may not be replaced."""
    protected = set().union(*map(link_chain, inputs))
    for target in targets:
        if not target.parent.is_dir():
            raise OutputError(f"the folder {target.parent} does not exist", "Create it first")
        if directory_entry(target) in protected:
            raise OutputError(f"{target} is an input, and inputs never change", "Choose another -o")
        if target.is_dir():
            raise OutputError(f"{target} is a folder", "Give -o the name of a file")
        if os.path.lexists(target) and not force:
            raise OutputError(f"{target} exists", "Add --force to replace it, or choose another -o")


def check_space(sizes: Mapping[Path, int]) -> None:
    """Refuse unless each drive has room for the files about to be written to it."""
    drives: dict[int, list[Path]] = {}
    for path in sizes:
        drives.setdefault(path.parent.stat().st_dev, []).append(path)
    for paths in drives.values():
        begun = [hidden_path(path) for path in paths if hidden_path(path).exists()]
        needed = sum(sizes[path] for path in paths) - sum(map(system.allocated_bytes, begun))
        if needed > (free := shutil.disk_usage(paths[0].parent).free):
            raise OutputError(
                f"{paths[0].parent.resolve()} has {format_size(free)} free, and the output needs "
                f"{format_size(needed)}",
                "Free some space, or put -o on another drive",
            )


def require_room(folder: Path, size: int, purpose: str, remedy: str) -> None:
    """Refuse to write `size` more bytes to `folder`, unless its drive has room for them."""
    if size > (free := shutil.disk_usage(folder).free):
        raise OutputError(
            f"{folder.resolve()} has {format_size(free)} free, and {purpose} needs "
            f"{format_size(size)} more",
            remedy,
        )


def stamp_of(path: Path | str) -> str:
    """Return a file's size and time, which writing changes and renaming or linking does not."""
    try:
        status = os.stat(path)
    except FileNotFoundError:
        return ""
    return f"{status.st_size} {status.st_mtime_ns}"


def died_while_renaming(anchor: Path) -> bool:
    """Tell whether a run that was aimed at `anchor` died while it renamed its files."""
    return "renames" in _read_journal(anchor)


def _read_journal(anchor: Path) -> dict[str, Any]:
    try:
        journal = json.loads(hidden_path(anchor, "journal").read_bytes())
    except (FileNotFoundError, ValueError):
        return {}
    return journal if isinstance(journal, dict) else {}


class Transaction:
    """Writes a set of files under a lock. `state` is the JSON that a run needs to resume.

    `anchor` is a name that every run aimed at this output shares, and `targets` are the files
    that this one will write. Only their owner may read those that are also in `private`. The run
    resumes an earlier one if that had the same `fingerprint`, and its files are still there.
    """

    def __init__(
        self,
        anchor: Path,
        targets: Collection[Path],
        fingerprint: str,
        private: Collection[Path] = (),
    ) -> None:
        self._anchor, self._fingerprint, self._private = anchor, fingerprint, private
        self._temporaries = [hidden_path(target) for target in targets]
        self._files: dict[Path, File] = {}
        self._saved_at = time.monotonic()
        self.resumable = False  # whether a checkpoint exists, on which a later run would rely
        self._pending: dict[str, Any] = {}
        self.state: dict[str, Any] = {}

    def __enter__(self) -> Self:
        self._lock = self._take_lock()
        journal = _read_journal(self._anchor)
        kept = [Path(name) for name in journal.get("begun", [])]
        intact = all(map(os.path.lexists, kept))
        if "renames" in journal:
            intact = all(
                stamp in (stamp_of(old), stamp_of(new)) for old, new, stamp in journal["renames"]
            )
        if journal.get("fingerprint") == self._fingerprint and intact:
            self.state, self.resumable = journal["state"], True
            self._pending = {key: journal[key] for key in ("renames", "retired") if key in journal}
        else:
            self._discard(path for path in kept if path.name.endswith(".ggufkit-part"))
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        for file in self._files.values():
            file.close()
        worth_resuming = kind is not None and issubclass(kind, OSError | KeyboardInterrupt)
        if not (self.resumable and worth_resuming):
            self._discard([])
        with contextlib.suppress(OSError):
            self._lock.path.unlink()
        self._lock.close()

    @property
    def committing(self) -> bool:
        """Whether an earlier run wrote everything, and only `finish` is left to do."""
        return bool(self._pending)

    def start_again(self) -> None:
        """Forget what an earlier run left."""
        self._discard([])
        self.state, self._pending, self.resumable = {}, {}, False

    def mode_of(self, target: Path) -> int:
        """Return the permissions to create a target with, before the umask applies."""
        return 0o600 if target in self._private else 0o666

    def open(self, target: Path) -> File:
        """Return the temporary file that becomes `target` when the transaction commits."""
        if target not in self._files:
            self.close_oldest(leaving=OPEN_FILES - 1)
            with contextlib.suppress(FileExistsError):  # A resumed run finds the file there.
                hidden_path(target).touch(self.mode_of(target), exist_ok=False)
            self._files[target] = File(hidden_path(target), writable=True)
        return self._files[target]

    def close_oldest(self, leaving: int) -> None:
        """Sync and close the files that were opened first, until only `leaving` are open."""
        while len(self._files) > leaving:
            with self._files.pop(next(iter(self._files))) as oldest:
                oldest.sync()

    def due(self) -> bool:
        """Tell whether it is time for another checkpoint."""
        return time.monotonic() - self._saved_at >= CHECKPOINT_SECONDS

    def checkpoint(self, state: dict[str, Any]) -> None:
        """Make everything written so far durable, and then `state`."""
        self.state = state
        for file in self._files.values():
            file.sync()
        begun = [str(directory_entry(path)) for path in self._temporaries if os.path.lexists(path)]
        journal = {"fingerprint": self._fingerprint, "state": self.state, "begun": begun}
        with File(hidden_path(self._anchor, "journal-part"), writable=True) as file:
            file.resize(0)
            file.write(json.dumps(journal | self._pending).encode(), 0)
            file.sync()
        os.replace(file.path, hidden_path(self._anchor, "journal"))
        system.sync_folder(self._anchor.parent)
        self._saved_at, self.resumable = time.monotonic(), True

    def commit(
        self, state: dict[str, Any], names: Mapping[Path, Path], retired: Iterable[Path]
    ) -> None:
        """Give each target its final name, the first one last, and delete `retired` files."""
        renames = [
            (hidden_path(directory_entry(target)), directory_entry(name))
            for target, name in names.items()
        ]
        self._pending = {
            "renames": [[str(old), str(new), stamp_of(old)] for old, new in renames],
            "retired": [str(directory_entry(path)) for path in retired],
        }
        self.checkpoint(state)
        self.finish()

    def finish(self) -> None:
        """Do the renames and deletions of a commit. It is safe to repeat after a crash."""
        for file in self._files.values():
            file.close()
        main, *companions = [(Path(old), Path(new)) for old, new, _ in self._pending["renames"]]
        aside = hidden_path(main[1], "old")
        if os.path.lexists(main[0]):
            if companions and os.path.lexists(main[1]):
                os.replace(main[1], aside)
                system.sync_folder(aside.parent)
            for batch in (companions, [main]):
                for old, new in batch:
                    if os.path.lexists(old):
                        os.replace(old, new)
                for folder in {new.parent for _, new in batch}:
                    system.sync_folder(folder)
        for path in (aside, *map(Path, self._pending["retired"])):
            path.unlink(missing_ok=True)

    def _take_lock(self) -> File:
        while True:
            lock = File(hidden_path(self._anchor, "lock"), writable=True)
            if not system.try_lock(lock.fd):
                lock.close()
                raise OutputError(
                    f"another ggufkit is writing {self._anchor}",
                    "Wait for it, or choose another -o",
                )
            with contextlib.suppress(FileNotFoundError):  # its last holder has just deleted it
                if os.path.samestat(os.fstat(lock.fd), lock.path.stat()):
                    return lock
            lock.close()

    def _discard(self, others: Iterable[Path]) -> None:
        journals = [hidden_path(self._anchor, name) for name in ("journal", "journal-part")]
        for path in (*journals, *self._temporaries, *others):
            path.unlink(missing_ok=True)


def write_file(
    path: Path,
    chunks: Iterable[bytes],
    inputs: Collection[Path],
    force: bool,
    private: bool = False,
) -> None:
    """Write one small file, such as a profile or a report, all or nothing."""
    check_targets([path], inputs, force)
    fingerprint = os.urandom(8).hex()  # No later run resumes this one.
    with Transaction(path, [path], fingerprint, [path] if private else []) as transaction:
        file, offset = transaction.open(path), 0
        for chunk in chunks:
            file.write(chunk, offset)
            offset += len(chunk)
        file.sync()
        file.close()
        os.replace(file.path, path)
        system.sync_folder(path.parent)
