"""A hidden folder for work in progress, which a killed run finds again."""

import os
import shutil
import zipfile
from pathlib import Path
from typing import Any, Self

import numpy as np

from ggufkit import system
from ggufkit.container.files import File
from ggufkit.errors import OutputError
from ggufkit.kernels import Array

Arrays = dict[str, Array]
_OWNER = "fingerprint"


class Desk:
    """What another job left in `folder` is thrown away. The folder goes when the work ends, unless
    that is by an interruption or by a failure of the drive."""

    def __init__(self, folder: Path, fingerprint: str) -> None:
        self.folder, self._fingerprint = folder, fingerprint.encode()

    def __enter__(self) -> Self:
        self.folder.mkdir(exist_ok=True)
        self._lock = File(self.folder / _OWNER, writable=True)
        if not system.try_lock(self._lock.fd):
            self._lock.close()
            raise OutputError(
                f"another ggufkit is working in {self.folder}. Wait for it, or choose another -o"
            )
        if self._lock.read(0, self._lock.size) != self._fingerprint:
            self.remove("*.*")
            self._lock.resize(0)
            self._lock.write(self._fingerprint, 0)
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        self._lock.close()
        if not (kind and issubclass(kind, OSError | KeyboardInterrupt)):
            shutil.rmtree(self.folder, ignore_errors=True)

    def save(self, name: str, **arrays: Any) -> None:
        """All or nothing. It is not synced, as `load` would notice what a power cut does."""
        with open(unfinished := self.folder / f"{name}.part", "wb") as file:
            np.savez(file, **arrays)
        os.replace(unfinished, self.folder / f"{name}.npz")

    def load(self, name: str) -> Arrays | None:
        return load(self.folder, name)

    def remove(self, pattern: str) -> None:
        for path in self.folder.glob(pattern):
            path.unlink()


def load(folder: Path, name: str) -> Arrays | None:
    """None if it is missing, or fails its checksum."""
    try:
        with open(folder / f"{name}.npz", "rb") as file:
            return dict(np.load(file))
    except (FileNotFoundError, EOFError, ValueError, zipfile.BadZipFile):
        return None
