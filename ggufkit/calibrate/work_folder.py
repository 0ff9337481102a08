"""A hidden folder for work in progress, which a killed run finds again."""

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
from ggufkit.container.atomic import hidden
from ggufkit.container.files import File
from ggufkit.errors import ModelError, OutputError, UsageError

Arrays = dict[str, NDArray[Any]]
MEASURING, ROUNDING = "measuring", "rounding"
_OWNER = "fingerprint"
_PRIVATE = 0o700  # The activations would give back the text.
# NumPy reads an array's header with `ast`, which two threads cannot use at once in Python 3.11.7.
_loading = threading.Lock()


class WorkFolder:
    """What another job left in `folder` is thrown away. The folder stays until `clear`, unless the
    model turns out to be damaged, or beyond the runner. Only its owner may read it."""

    def __init__(self, folder: Path, fingerprint: str) -> None:
        self.folder, self._fingerprint = folder, fingerprint.encode()

    def __enter__(self) -> Self:
        self.folder.mkdir(_PRIVATE, exist_ok=True)
        with contextlib.suppress(OSError):  # Some file systems have no permissions.
            self.folder.chmod(_PRIVATE)
        self._lock = File(self.folder / _OWNER, writable=True)
        if not system.try_lock(self._lock.fd):
            self._lock.close()
            raise OutputError(
                f"another ggufkit is working in {self.folder}", "Wait for it, or choose another -o"
            )
        if self._lock.read(0, self._lock.size) != self._fingerprint:
            self.remove("*.*")
            self._lock.resize(0)
            self._lock.write(self._fingerprint, 0)
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        self._lock.close()
        if kind and issubclass(kind, ModelError | UsageError):
            shutil.rmtree(self.folder, ignore_errors=True)

    def save(self, name: str, **arrays: Any) -> None:
        """All or nothing. It is not synced, as `load` would notice what a power cut does."""
        with open(unfinished := self.folder / f"{name}.part", "wb") as file:
            np.savez(file, **arrays)
        os.replace(unfinished, self.folder / f"{name}.npz")

    def load(self, name: str) -> Arrays | None:
        """None if it is missing, or fails its checksum."""
        try:
            with _loading, open(self.folder / f"{name}.npz", "rb") as file:
                return dict(np.load(file))
        except (FileNotFoundError, EOFError, ValueError, zipfile.BadZipFile):
            return None

    def remove(self, pattern: str) -> None:
        for path in self.folder.glob(pattern):
            path.unlink()


def folder_for(output: Path, purpose: str) -> Path:
    """Beside `output`; or beside its folder, where a ladder began before that was made."""
    earlier = hidden(output.absolute().parent, purpose) if output.absolute().parent.name else None
    return (
        earlier
        if earlier and (earlier.is_dir() or not output.parent.is_dir())
        else hidden(output, purpose)
    )


def bytes_in(folder: Path) -> int:
    """The room that an earlier run's work takes. A new run either keeps it or frees it."""
    with contextlib.suppress(FileNotFoundError):
        return sum(map(system.allocated_bytes, folder.iterdir()))
    return 0


def clear(output: Path, purposes: tuple[str, ...] = (MEASURING, ROUNDING)) -> None:
    """Remove the work for `output`, unless some run is busy with it."""
    for folder in (folder_for(output, purpose) for purpose in purposes):
        if (folder / _OWNER).is_file():
            with File(folder / _OWNER, writable=True) as lock:
                free = system.try_lock(lock.fd)
            if free:
                shutil.rmtree(folder, ignore_errors=True)
