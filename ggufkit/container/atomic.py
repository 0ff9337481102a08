"""Replace a set of files atomically, and resume writing them after a crash.

Each target is first written to a hidden temporary file. A journal records the job's fingerprint and
its last checkpoint, and a lock file keeps a second process out. A commit moves the old main file
(the GGUF that llama.cpp is given) out of the way, renames the other files, and renames the new main
file last. So llama.cpp can never load a mix of old and new files.
"""

import contextlib
import json
import os
import shutil
import time
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self

from ggufkit import system
from ggufkit.container.files import OPEN_FILES, File
from ggufkit.errors import OutputError
from ggufkit.units import format_size

CHECKPOINT_SECONDS = 15.0


def hidden_path(path: Path, suffix: str = "part") -> Path:
    """Return the path of a hidden file next to `path`, by default its temporary file."""
    return path.with_name(f".{path.name}.ggufkit-{suffix}")


def directory_entry(path: Path) -> Path:
    """Make a path absolute and resolve its parent, but do not follow a symlink at its end."""
    return path.parent.resolve() / path.name


def existing_parent(path: Path) -> Path:
    """Return the nearest ancestor of `path` that exists. Writing `path` creates those below it."""
    return next(filter(os.path.lexists, path.parents), path)


def link_chain(path: Path) -> set[Path]:
    """Return the absolute paths of `path`, of each symlink it goes through, and of the target."""
    chain, entry = set(), directory_entry(path)
    while entry not in chain:
        chain.add(entry)
        if entry.is_symlink():
            entry = directory_entry(entry.parent / entry.readlink())
    return chain


def check_targets(targets: Iterable[Path], inputs: Collection[Path], force: bool) -> None:
    """Refuse an output path that is an input or a folder, or that exists without `force`."""
    protected = set().union(*map(link_chain, inputs))
    for target in targets:
        if not (home := existing_parent(target)).is_dir():
            raise OutputError(f"{home} is no folder", "Choose another -o")
        if directory_entry(target) in protected:
            raise OutputError(f"{target} is an input, and inputs never change", "Choose another -o")
        if target.is_dir():
            raise OutputError(f"{target} is a folder", "Give -o the name of a file")
        if os.path.lexists(target) and not force:
            raise OutputError(f"{target} exists", "Add --force to replace it, or choose another -o")
        if system.is_in_use(target):
            cause = f"{target} is open in another program, so it cannot be replaced"
            raise OutputError(cause, "Stop that program, or choose another -o")


def check_space(
    sizes: Mapping[Path, int], purpose: str = "the output", remedy: str = "put -o on another drive"
) -> None:
    """Raise OutputError unless each drive has room for these files, given as {path: bytes}.

    Space that an interrupted job's temporary files already occupy is not counted again.
    """
    drives: dict[int, list[Path]] = {}
    for path in sizes:
        drives.setdefault(existing_parent(path).stat().st_dev, []).append(path)
    for paths in drives.values():
        partial = filter(Path.exists, map(hidden_path, paths))
        needed = sum(sizes[path] for path in paths) - sum(map(system.allocated_bytes, partial))
        folder = existing_parent(paths[0]).resolve()
        if needed > (free := shutil.disk_usage(folder).free):
            raise OutputError(
                f"{folder} has {format_size(free)} free, and {purpose} needs {format_size(needed)}",
                f"Free some space, or {remedy}",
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
    """Return a file's size and mtime as a string, or "" if the file does not exist.

    Writing changes the stamp, but renaming and linking do not.
    """
    try:
        status = os.stat(path)
    except FileNotFoundError:
        return ""
    return f"{status.st_size} {status.st_mtime_ns}"


def died_while_committing(anchor: Path) -> bool:
    """Tell whether the journal next to `anchor` shows a `Transaction` that died mid-commit."""
    return "renames" in _read_journal(anchor)


def _read_journal(anchor: Path) -> dict[str, Any]:
    try:
        journal = json.loads(hidden_path(anchor, "journal").read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return {}
    return journal if isinstance(journal, dict) else {}


@contextlib.contextmanager
def locked(anchor: Path) -> Iterator[None]:
    """Keep other processes from writing `anchor`, by a lock file. Its folder is created."""
    anchor.parent.mkdir(parents=True, exist_ok=True)
    while True:
        lock = File(hidden_path(anchor, "lock"), writable=True)
        if not system.try_lock_file(lock.fd):
            lock.close()
            cause = f"another ggufkit is writing {anchor}"
            raise OutputError(cause, "Wait for it, or choose another -o")
        # The previous holder may have deleted the file since it was opened here. If so, retry.
        with contextlib.suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(lock.fd), lock.path.stat()):
                break
        lock.close()
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            lock.path.unlink()
        lock.close()


class Transaction:
    """A context manager that writes a set of files all or nothing, with resumable checkpoints.

    The lock file and the journal are named after `anchor`, so every job for one output must pass
    the same path. `targets` are the files to write; those in `private` are for their owner alone.
    If an interrupted job had the same `fingerprint` and its temporary files still exist, it is
    resumed: `state` is then the JSON that it passed to its last `checkpoint`.
    """

    def __init__(
        self,
        anchor: Path,
        targets: Collection[Path],
        fingerprint: str,
        private: Collection[Path] = (),
    ) -> None:
        self._anchor, self._fingerprint, self._private = anchor, fingerprint, private
        self._temporary_paths = [hidden_path(target) for target in targets]
        self._files: dict[Path, File] = {}
        self._saved_at = time.monotonic()
        self._commit_record: dict[str, Any] = {}  # the renames and deletions, once a commit begins
        self.resumable = False  # whether a checkpoint is on disk
        self.state: dict[str, Any] = {}

    def __enter__(self) -> Self:
        self._lock = contextlib.ExitStack()
        self._lock.enter_context(locked(self._anchor))
        journal = _read_journal(self._anchor)
        partial = [Path(name) for name in journal.get("begun", [])]
        if renames := journal.get("renames"):  # Each file may have either of its two names.
            intact = all(stamp in (stamp_of(old), stamp_of(new)) for old, new, stamp in renames)
        else:
            intact = all(map(os.path.lexists, partial))
        if journal.get("fingerprint") == self._fingerprint and intact:
            self.state, self.resumable = journal["state"], True
            self._commit_record = {k: journal[k] for k in ("renames", "retired") if k in journal}
        else:
            self._discard(path for path in partial if path.name.endswith(".ggufkit-part"))
        return self

    def __exit__(self, raised: type[BaseException] | None, *details: object) -> None:
        for file in self._files.values():
            file.close()
        worth_resuming = raised and issubclass(raised, OSError | KeyboardInterrupt)
        if not (self.resumable and worth_resuming):
            self._discard()
        self._lock.close()

    @property
    def committing(self) -> bool:
        """Whether the resumed job had begun to commit, so that only `finish` is left to call."""
        return bool(self._commit_record)

    def start_again(self) -> None:
        """Delete the checkpoint and the temporary files of the interrupted job."""
        self._discard()
        self.state, self._commit_record, self.resumable = {}, {}, False

    def is_private(self, target: Path) -> bool:
        return target in self._private

    def open(self, target: Path) -> File:
        """Return the temporary file that becomes `target` when the transaction commits."""
        if target not in self._files:
            self.close_oldest(leaving=OPEN_FILES - 1)
            with contextlib.suppress(FileExistsError):  # It exists if the job was resumed.
                system.create(hidden_path(target), self.is_private(target))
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
        """Sync the open files to disk, and then atomically save `state` in the journal."""
        self.state = state
        for file in self._files.values():
            file.sync()
        begun = [str(directory_entry(p)) for p in self._temporary_paths if os.path.lexists(p)]
        journal = {"fingerprint": self._fingerprint, "state": self.state, "begun": begun}
        with File(hidden_path(self._anchor, "journal-part"), writable=True) as file:
            file.resize(0)
            file.write(json.dumps(journal | self._commit_record).encode(), 0)
            file.sync()
        os.replace(file.path, hidden_path(self._anchor, "journal"))
        system.sync_folder(self._anchor.parent)
        self._saved_at, self.resumable = time.monotonic(), True

    def commit(
        self, state: dict[str, Any], names: Mapping[Path, Path], retired: Iterable[Path]
    ) -> None:
        """Rename the temporary files into place, and delete the `retired` files.

        `names` maps each target to its final path. Its first entry must be the main file.
        """
        renames = [
            (hidden_path(directory_entry(target)), directory_entry(name))
            for target, name in names.items()
        ]
        self._commit_record = {
            "renames": [[str(old), str(new), stamp_of(old)] for old, new in renames],
            "retired": [str(directory_entry(path)) for path in retired],
        }
        self.checkpoint(state)
        self.finish()

    def finish(self) -> None:
        """Do the renames and deletions of a commit. It is safe to repeat after a crash."""
        for file in self._files.values():
            file.close()
        renames = [(Path(old), Path(new)) for old, new, _ in self._commit_record["renames"]]
        (main_temporary, main_path), *companions = renames
        old_main = hidden_path(main_path, "old")
        if os.path.lexists(main_temporary):  # It is renamed last, so otherwise all are done.
            if companions and os.path.lexists(main_path):
                os.replace(main_path, old_main)
                system.sync_folder(old_main.parent)
            for batch in (companions, renames[:1]):
                for old, new in batch:
                    if os.path.lexists(old):
                        os.replace(old, new)
                for folder in {new.parent for _, new in batch}:
                    system.sync_folder(folder)
        for path in (old_main, *self._commit_record["retired"]):
            Path(path).unlink(missing_ok=True)

    def _discard(self, others: Iterable[Path] = ()) -> None:
        journals = [hidden_path(self._anchor, name) for name in ("journal", "journal-part")]
        for path in (*journals, *self._temporary_paths, *others):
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
    fingerprint = os.urandom(8).hex()  # Being random, it is never resumed.
    with Transaction(path, [path], fingerprint, [path] if private else []) as transaction:
        file, offset = transaction.open(path), 0
        for chunk in chunks:
            file.write(chunk, offset)
            offset += len(chunk)
        file.sync()
        file.close()
        os.replace(file.path, path)
        system.sync_folder(path.parent)
