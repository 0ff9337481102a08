"""The files that a corpus's folder holds, and the names of those that are passed over."""

import os
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path


class FolderListing:
    """Links are followed, and a folder that several of them lead to is read once."""

    def __init__(self) -> None:
        self.passed_over: defaultdict[str, list[Path]] = defaultdict(list)  # by kind
        self._seen: set[Path] = set()

    def files(self, root: Path) -> Iterator[Path]:
        """Each folder's files in name order, and then its subfolders. An unreadable one raises."""
        self._seen.add(root.resolve())
        pending = [root]
        while pending:
            subfolders = []
            for path in (pending[-1] / name for name in sorted(os.listdir(pending[-1]))):
                if kind := self._unwanted(path, root):
                    self.passed_over[kind].append(path)
                elif path.is_dir():
                    self._seen.add(path.resolve())
                    subfolders.append(path)
                else:
                    yield path
            pending[-1:] = reversed(subfolders)

    def _unwanted(self, path: Path, root: Path) -> str | None:
        if path.name.startswith("."):
            return "hidden files and folders"
        if not path.exists():
            return "links that lead nowhere"
        if not path.is_dir():
            return None if path.is_file() else "pipes, sockets and devices"
        if (target := path.resolve()) in self._seen or target in root.resolve().parents:
            return "further ways into a folder"
        return None
