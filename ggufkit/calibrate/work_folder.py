"""The hidden folder that holds a calibration's checkpoints, so that a killed run can resume."""

import contextlib
import os
import shutil
import threading
import zipfile
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from ggufkit import system
from ggufkit.container.atomic import hidden_path
from ggufkit.container.files import File
from ggufkit.container.model import stem_of
from ggufkit.errors import ModelError, OutputError, UsageError

Arrays = dict[str, NDArray[Any]]
MEASURING, ROUNDING = "measuring", "rounding"  # Each pass has a folder of its own.
_LOCK_FILE = "fingerprint"
_PRIVATE = 0o700  # The calibration text could be recovered from the activations.
# NumPy reads an array's header with `ast`, which two threads cannot use at once in Python 3.11.7.
_loading = threading.Lock()


class WorkFolder:
    """A locked directory of saved arrays, emptied on entry if it has a different fingerprint.

    It is kept for a later resume until `clear` is called. A damaged or unsupported model
    (ModelError or UsageError) removes it at once, since resuming could not succeed.
    """

    def __init__(self, path: Path, fingerprint: str) -> None:
        self.path, self._fingerprint = path, fingerprint.encode()

    def __enter__(self) -> Self:
        self.path.mkdir(_PRIVATE, exist_ok=True)
        with contextlib.suppress(OSError):  # Some file systems have no permissions.
            self.path.chmod(_PRIVATE)
        self._lock = File(self.path / _LOCK_FILE, writable=True)
        if not system.try_lock_file(self._lock.fd):
            self._lock.close()
            cause = f"another ggufkit is working in {self.path}"
            raise OutputError(cause, "Wait for it, or choose another -o")
        if self._lock.read(0, self._lock.size) != self._fingerprint:
            self.remove("*.*")
            self._lock.resize(0)
            self._lock.write(self._fingerprint, 0)
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        self._lock.close()
        if kind and issubclass(kind, ModelError | UsageError):
            shutil.rmtree(self.path, ignore_errors=True)

    def save(self, name: str, **arrays: Any) -> None:
        """Write arrays atomically. There is no fsync, as `load` detects a corrupt file."""
        unfinished = self.path / f"{name}.part"
        with open(unfinished, "wb") as file:
            np.savez(file, **arrays)
        os.replace(unfinished, self.path / f"{name}.npz")

    def load(self, name: str) -> Arrays | None:
        """Return saved arrays, or None if their file is missing or fails its checksum."""
        try:
            with _loading, open(self.path / f"{name}.npz", "rb") as file:
                return dict(np.load(file))
        except (FileNotFoundError, EOFError, ValueError, zipfile.BadZipFile):
            return None

    def remove(self, pattern: str) -> None:
        for path in self.path.glob(pattern):
            path.unlink()


def folder_for(output: Path, purpose: str) -> Path:
    """Return the path of the work folder for one pass, normally next to `output`.

    Calibrating may start before the output's directory exists. The work folder is then next to the
    first directory that is missing, and stays there when the job is resumed.
    """
    for parent in reversed(output.absolute().parents[:-1]):
        outer = hidden_path(parent, purpose)
        if not parent.is_dir() or (outer / _LOCK_FILE).is_file():
            return outer
    if output.suffix == ".gguf":  # The number of shards is not known at first.
        output = output.with_name(f"{stem_of(output)}.gguf")
    return hidden_path(output, purpose)


def bytes_in(folder: Path) -> int:
    """Return the disk space in a work folder, which a new calibration either reuses or frees."""
    with contextlib.suppress(FileNotFoundError):
        return sum(map(system.allocated_bytes, folder.iterdir()))
    return 0


def clear(output: Path, purposes: tuple[str, ...] = (MEASURING, ROUNDING)) -> None:
    """Remove the work folders for `output`, unless another process has locked them."""
    for folder in (folder_for(output, purpose) for purpose in purposes):
        if (folder / _LOCK_FILE).is_file():
            with File(folder / _LOCK_FILE, writable=True) as lock:
                free = system.try_lock_file(lock.fd)
            if free:
                shutil.rmtree(folder, ignore_errors=True)
