"""Where a model's headers are read from: whole files, unfinished downloads, or a server."""

import logging
from collections.abc import Sequence
from pathlib import Path

from ggufkit.container import diagnose
from ggufkit.container.header import Header, read_header
from ggufkit.errors import GgufkitError
from ggufkit.units import format_size

# What browsers and download programs add to a name until the file is whole.
_UNFINISHED = (".part", ".partial", ".crdownload", ".downloadInProgress")
log = logging.getLogger(__name__)


class Shelf:
    """Whole files on this machine. Only a model on this plain shelf has data that may be read."""

    remote = False

    def has(self, path: Path) -> bool:
        return path.exists()

    def missing(self, path: Path) -> GgufkitError:
        return diagnose.missing(path)

    def fetch(self, paths: Sequence[Path]) -> None:
        """These will be asked for, and a slow shelf may get them all at once."""

    def header(self, path: Path) -> Header:
        return read_header(path)

    def beside(self, path: Path, name: str) -> Path | None:
        """Next to the file as it was named, or else next to the file that it links to."""
        places = (path.with_name(name), path.resolve().with_name(name))
        return next(filter(self.has, places), None)

    def download(self, paths: Sequence[Path]) -> list[str]:
        """The command that brings these files here, if they need one."""
        return []


class Unfinished(Shelf):
    """Files of which only the header need have arrived. Each goes by its final name and size."""

    def has(self, path: Path) -> bool:
        return _so_far(path).exists()

    def header(self, path: Path) -> Header:
        header = read_header(present := _so_far(path), as_finished=path)
        if (size := present.stat().st_size) < header.file_size:
            log.warning(
                "%s is cut off, at %s of %s. This goes by its header: finish the download before "
                "you run it",
                *(present, format_size(size), format_size(header.file_size)),
            )
        return header


def final_name(path: Path) -> Path:
    """Of a download, once it is finished."""
    stem = path.with_name(path.stem) if path.suffix in _UNFINISHED else path
    return stem if stem.suffix == ".gguf" and _so_far(stem) == path else path


def downloads_in(folder: Path, pattern: str) -> list[Path]:
    """The final names of the files that match, whether they are finished or not."""
    found = (path for suffix in ("", *_UNFINISHED) for path in folder.glob(pattern + suffix))
    return sorted({final_name(path) for path in found if not path.is_dir()})


def _so_far(path: Path) -> Path:
    """Firefox keeps the final name with an empty file."""
    unfinished = (path.with_name(path.name + suffix) for suffix in _UNFINISHED)
    begun = path.is_file() and path.stat().st_size
    return path if begun else next(filter(Path.exists, unfinished), path)


DISK = Shelf()
