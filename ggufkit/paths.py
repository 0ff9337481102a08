"""Find local paths in text, and take them out of documents that people share.

An absolute path tells a reader the user's name and what else they work on.
"""

import contextlib
import os
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from ggufkit.units import as_argument

_START = r"(?<![^\s\"'`=(\[,;])"  # A path starts a text, or follows a space, a quote or the like.
_NAME = r"[^\s\"'`/\\,;)\]]+"
_FOLDERS = re.compile(
    rf"""{_START} (?:
        (?: file:// )? (?! /v\d/ | /api/ ) / (?: {_NAME} / )+       # POSIX, but no web route
      | ~ [\w.-]* / (?: {_NAME} / )*                                # below a home folder
      | (?: file:/// )? [A-Za-z] : [/\\]+ (?: {_NAME} [/\\]+ )*     # on a Windows drive
      | \\\\ (?: {_NAME} \\ )+                                      # on a Windows share
    ) (?= {_NAME} )""",
    re.VERBOSE,
)


def has_local_path(text: str) -> bool:
    """Tell whether the text is or contains an absolute path, of any system."""
    return bool(_FOLDERS.search(text) or re.match(r"/[^/\n]+/|\.\.?[/\\]", text))


def folders_of(files: Sequence[str | Path]) -> list[Path]:
    """Return the folders whose removal leaves these files with short names that still differ."""
    paths = list(dict.fromkeys(map(Path, files)))
    if len({path.name for path in paths}) == len(paths):
        return [path.parent for path in paths]
    common = Path(os.path.commonpath([os.path.abspath(path.parent) for path in paths]))
    return [
        folder
        for path in paths
        for folder in path.parents
        if Path(os.path.abspath(folder)) == common
    ]


def without_folders(document: Any, folders: Iterable[Path] = ()) -> Any:
    """Return a copy of a text or a JSON document in which paths no longer start with `folders`.

    Any other absolute path is cut down to its last name. That alone would not do, since a pattern
    cannot tell where a name with spaces ends.
    """
    spellings = {
        os.path.join(form, "")
        for folder in folders
        for form in (folder, folder.absolute(), folder.resolve())
    }
    longest_first = sorted(spellings - {os.path.join(os.curdir, "")}, key=len, reverse=True)
    known = re.compile(f"{_START}(?:{'|'.join(map(re.escape, longest_first))})(?=\\S)")

    def strip(text: str) -> str:
        short = _FOLDERS.sub("", known.sub("", text))
        return text if short == text else as_argument(short)

    return _with_each_text(document, strip)


def with_relative_paths(document: Any) -> Any:
    """Return a copy of a JSON document whose absolute paths lead from the current folder instead.

    This is for commands, which would not run without their files' folders.
    """

    def relative(text: str) -> str:
        with contextlib.suppress(ValueError):  # On Windows, no path leads to another drive.
            if os.path.isabs(text):
                return as_argument(os.path.relpath(text))
        return text

    return _with_each_text(document, relative)


def absolute_paths_in(document: Any) -> list[str]:
    """Return the strings in a JSON document that are absolute paths on this system."""
    texts: list[str] = []
    _with_each_text(document, texts.append)
    return list(filter(os.path.isabs, texts))


def _with_each_text(item: Any, change: Callable[[str], object]) -> Any:
    if isinstance(item, dict):
        return {key: _with_each_text(value, change) for key, value in item.items()}
    if isinstance(item, list | tuple):
        return [_with_each_text(each, change) for each in item]
    return change(item) if isinstance(item, str) else item
