"""Command lines that paste into the user's shell: a POSIX one, or on Windows cmd.exe or PowerShell.

On Windows a word is written so that both shells read it alike wherever that can be done. Only a
word with $, `, % or a double quote depends on the shell that ggufkit was started from.
"""

import contextlib
import functools
import glob
import os
import re
import shlex
import sys
from collections.abc import Iterable, Sequence

# The kinds of shell, by their programs. OLD_POWERSHELL is version 5, which comes with Windows.
POSIX, CMD, POWERSHELL, OLD_POWERSHELL = "sh", "cmd", "pwsh", "powershell"
_WINDOWS_SHELLS = {f"{kind}.exe": kind for kind in (CMD, POWERSHELL, OLD_POWERSHELL)}
_WINDOWS_WORD = re.compile(r"'((?:''|[^'])*)'(?!\S)|((?:\"(?:\"\"|[^\"])*\"|\S)+)")
# PowerShell cuts a word that starts with one dash at a dot or a colon.
_PLAIN_ON_WINDOWS = re.compile(r"-[\w=-]*|(--|(?!-))[\w./\\:=+-]+")
_EXPANDED_BY_POWERSHELL = re.compile(
    "[$`\u201c-\u201e]"
)  # It takes curly quotes for straight ones.


@functools.cache
def current() -> str:
    """Return the kind of shell that started this process. Windows's default is PowerShell."""
    if sys.platform != "win32":
        return POSIX
    import psutil

    with contextlib.suppress(psutil.Error, OSError):
        for parent in psutil.Process().parents():
            if kind := _WINDOWS_SHELLS.get(parent.name().lower()):
                return kind
    return POWERSHELL


def quote(word: str, shell: str | None = None) -> str:
    if (shell := shell or current()) == POSIX:
        return shlex.quote(word)
    if _PLAIN_ON_WINDOWS.fullmatch(word):
        return word
    if shell == OLD_POWERSHELL and '"' in word:  # It passes quotes on without escaping them.
        return _literal_in_powershell(re.sub(r'(\\*)"', r'\1\1\\"', word))
    if shell != CMD and _EXPANDED_BY_POWERSHELL.search(word):
        return _literal_in_powershell(word)
    # cmd.exe expands %NAME% even within quotes. With quotes inside it, it is no variable's name.
    parts = word.split("%") if shell == CMD else [word]
    return "%".join(map(_in_double_quotes, parts))


def _in_double_quotes(text: str) -> str:
    """Quote as a program's C runtime reads it. Backslashes before a quote must be doubled."""
    return '"' + re.sub(r'(\\+)(?="|\Z)', r"\1\1", text).replace('"', '""') + '"'


def _literal_in_powershell(text: str) -> str:
    return "'" + re.sub("['\u2018-\u201b]", r"\g<0>\g<0>", text) + "'"


def join(argv: Iterable[str], shell: str | None = None) -> str:
    return " ".join(quote(word, shell) for word in argv)


def split(line: str) -> list[str]:
    """Split a command line. On Windows, a backslash is part of a path, and escapes nothing."""
    if sys.platform != "win32":
        return shlex.split(line)
    return [
        literal.replace("''", "'") or re.sub(r'"((?:""|[^"])*)"', _unquoted, other)
        for literal, other in _WINDOWS_WORD.findall(line)
    ]


def _unquoted(match: re.Match[str]) -> str:
    return match[1].replace('""', '"')


def assignment(name: str, value: str) -> str:
    """Return the line that sets an environment variable. The POSIX one suits systemd too."""
    if current() in (POWERSHELL, OLD_POWERSHELL):
        return f"$env:{name} = {_literal_in_powershell(value)}"
    return f'set "{name}={value}"' if current() == CMD else f"{name}={shlex.quote(value)}"


def expand_paths(arguments: Sequence[str]) -> list[str]:
    """Do for paths what the shells of Windows leave undone: expand ~, and patterns of GGUF files.

    Nothing else changes, so that a value such as `100% in %OS%` stays text.
    """
    expanded = []
    for word in arguments:
        if word.startswith(("~/", "~\\")):
            word = os.path.expanduser(word)
        is_pattern = word.endswith(".gguf") and "=" not in word and not os.path.exists(word)
        expanded += (sorted(glob.glob(word)) if is_pattern else []) or [word]
    return expanded
