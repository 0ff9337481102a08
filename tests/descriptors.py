"""The files that this process holds open."""

import contextlib
from pathlib import Path

import pytest


def open_here():
    """Only those under the test's own folder, as other tests and libraries open files too."""
    if not Path("/proc/self/fd").is_dir():
        pytest.skip("this system does not list a process's open files")
    found = []
    for descriptor in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):  # it has been closed meanwhile
            found.append(descriptor.readlink())
    return sorted(path for path in found if path.is_relative_to(Path.cwd()))
