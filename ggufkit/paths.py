"""Detect local paths in strings, and shorten them in reports and JSON that people may share.

An absolute path reveals the user's name and what else they work on.
"""

import contextlib
import os
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from ggufkit.units import as_argument

# A path can begin at the start of the string, or after whitespace or one of " ' ` = ( [ , ;
_START = r"(?<![^\s\"'`=(\[,;])"
# One component of a path. It ends at a slash, whitespace, a quote or one of , ; ) ]
_NAME = r"[^\s\"'`/\\,;)\]]+"
# The folder part of an absolute path, up to but not including the last component.
_ABSOLUTE_FOLDER = re.compile(
    rf"""{_START} (?:
        (?: file:// )? (?! /v\d/ | /api/ ) / (?: {_NAME} / )+       # /a/b/, but not /v1/ or /api/
      | ~ [\w.-]* / (?: {_NAME} / )*                                # ~/a/ or ~user/a/
      | (?: file:/// )? [A-Za-z] : [/\\]+ (?: {_NAME} [/\\]+ )*     # on a Windows drive
      | \\\\ (?: {_NAME} \\ )+                                      # on a Windows network share
    ) (?= {_NAME} )""",
    re.VERBOSE,
)


def has_local_path(text: str) -> bool:
    """Tell whether a string contains an absolute POSIX or Windows path, or starts with ./ or ../"""
    return bool(_ABSOLUTE_FOLDER.search(text) or re.match(r"/[^/\n]+/|\.\.?[/\\]", text))


def folders_to_strip(files: Sequence[str | Path]) -> list[Path]:
    """Choose the folder prefixes that `without_folders` should strip from these paths.

    If the file names all differ, these are the files' parents, so that bare names remain. Otherwise
    it is the files' common ancestor, so that a/m.gguf and b/m.gguf can still be told apart.
    """
    paths = list(dict.fromkeys(map(Path, files)))
    if len({path.name for path in paths}) == len(paths):
        return [path.parent for path in paths]
    common = Path(os.path.commonpath([os.path.abspath(path.parent) for path in paths]))
    # Return that ancestor as each path spells it, which may be relative.
    ancestors = (folder for path in paths for folder in path.parents)
    return [folder for folder in ancestors if Path(os.path.abspath(folder)) == common]


def without_folders(document: Any, folders: Iterable[Path] = ()) -> Any:
    """Return a copy of a string or JSON document with the folders stripped from its paths.

    Each of `folders` is removed where it starts a path. Any absolute path that remains is found by
    a regex and reduced to its last component. The regex stops at whitespace, so pass the folders
    that are known: their names may contain spaces.
    """
    spellings = {
        os.path.join(form, "")
        for folder in folders
        for form in (folder, folder.absolute(), folder.resolve())
    }
    longest_first = sorted(spellings - {os.path.join(os.curdir, "")}, key=len, reverse=True)
    known = re.compile(f"{_START}(?:{'|'.join(map(re.escape, longest_first))})(?=\\S)")

    def strip(text: str) -> str:
        short = _ABSOLUTE_FOLDER.sub("", known.sub("", text))
        # If the whole string was a path such as /a/-b.gguf, keep it from looking like an option.
        return text if short == text else as_argument(short)

    return _map_strings(document, strip)


def with_relative_paths(document: Any) -> Any:
    """Return a copy of a JSON document with its absolute paths made relative to the current folder.

    Use this where the document contains command lines, which bare file names would break.
    """

    def relative(text: str) -> str:
        with contextlib.suppress(ValueError):  # Windows has no relative path to another drive.
            if os.path.isabs(text):
                return as_argument(os.path.relpath(text))
        return text

    return _map_strings(document, relative)


def absolute_paths_in(document: Any) -> list[str]:
    """Return the strings in a JSON document that are absolute paths on this system."""
    if isinstance(document, dict):
        document = list(document.values())
    if isinstance(document, list | tuple):
        return [path for item in document for path in absolute_paths_in(item)]
    return [document] if isinstance(document, str) and os.path.isabs(document) else []


def _map_strings(item: Any, change: Callable[[str], str]) -> Any:
    if isinstance(item, dict):
        return {key: _map_strings(value, change) for key, value in item.items()}
    if isinstance(item, list | tuple):
        return [_map_strings(each, change) for each in item]
    return change(item) if isinstance(item, str) else item
