"""Which files in an output's folder other models need, so that none is replaced or deleted."""

import contextlib
from collections.abc import Collection, Iterator
from pathlib import Path

from ggufkit.container.atomic import hidden, link_chain
from ggufkit.container.files import is_bare_name
from ggufkit.container.header import read_header
from ggufkit.container.model import first_shard, open_model
from ggufkit.errors import GgufkitError
from ggufkit.store.manifest import manifest_of, manifest_path
from ggufkit.table.format import PARTS, PREFIX

_LENT = ".ggufkit-lent"


def lend(path: Path, digest: str) -> Path:
    """What a symlink to `path` should point at: a hidden symlink beside it.

    A link from another folder cannot be seen from here, but that one can. It is named after the
    bytes, so that a link which has lost its file never leads to another.
    """
    real = path.resolve()
    marker = hidden(real.with_name(f"{real.name}.{digest[:8]}"), "lent")
    with contextlib.suppress(OSError):  # it is there already, or the folder is read-only
        marker.symlink_to(real.name)
    return marker if marker.is_symlink() else real


def is_marker(path: Path) -> bool:
    return path.name.endswith(_LENT)


def users(folder: Path, own: Collection[Path]) -> dict[Path, Path]:
    """For each of `own` that something else in the folder needs, one such file. Both go by
    `identity`."""
    present = any(path.exists() for path in own)  # or else only a symlink can be misled
    found: dict[Path, Path] = {}
    for entry in sorted(folder.resolve().iterdir()):
        if entry in own or (entry.name.startswith(".") and not is_marker(entry)):
            continue
        if (present or entry.is_symlink()) and not _is_alias(entry, own):
            for needed in (entry, *_companions(entry)):
                found |= {path: entry for path in link_chain(needed) if path in own}
    return found


def _is_alias(entry: Path, own: Collection[Path]) -> bool:
    """A user's second name for the output, such as latest.gguf, which is meant to follow it."""
    first = first_shard(entry)
    linked = first.is_symlink() and not link_chain(first).isdisjoint(own)
    return linked and not is_marker(entry) and not manifest_path(first).exists()


def _companions(entry: Path) -> Iterator[Path]:
    """The table files and undo files of a model whose first file is `entry`."""
    if entry != first_shard(entry) or is_marker(entry) or not entry.is_file():
        return
    with contextlib.suppress(GgufkitError, OSError):
        keys = read_header(entry).keys.under(PREFIX)
        names = (keys.text(f"{part}_file", "") for part in PARTS)
        yield from map(entry.with_name, filter(is_bare_name, names))
        if manifest := manifest_of(open_model(entry)):
            yield from (entry.with_name(f.name) for f in manifest.files if f.role == "undo")
