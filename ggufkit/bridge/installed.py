"""The llama.cpp on the user's PATH: how its server is started, its flags, and the GPUs it sees."""

import contextlib
import functools
import re
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ggufkit.units import MIB

_SERVERS = (("llama-server",), ("llama", "serve"))  # the second is the installer's one program
_SECONDS = 20  # a GPU's driver may be slow to start


@dataclass(frozen=True)
class Engine:
    """By default, a current build that is not installed yet."""

    server: tuple[str, ...] = _SERVERS[0]
    path: str | None = None
    flags: frozenset[str] | None = None

    def takes(self, flag: str) -> bool:
        return self.flags is None or flag in self.flags

    def lacks(self, architecture: str) -> bool:
        """Whether its libllama can be found, and nowhere spells that name."""
        name = f"{architecture}\0".encode(errors="replace")
        return self._library is not None and name not in self._library.read_bytes()

    @functools.cached_property
    def _library(self) -> Path | None:
        linked = _output("ldd", self.path) if self.path else ""
        found = re.search(r"libllama\.so\S* => (/.*) \(0x", linked)
        return Path(found[1]) if found else None

    def devices(self) -> list[tuple[str, int]] | None:
        """The name and memory of each GPU. None if this build cannot be asked."""
        if not self.path or not self.takes("--list-devices"):
            return None
        answer = _output(self.path, *self.server[1:], "--list-devices")
        if "Available devices" not in answer:
            return None
        found = re.findall(r"^ +(\S+: .*) \((\d+) MiB, \d+ MiB free\)", answer, re.M)
        return [(name, int(size) * MIB) for name, size in found if int(size)]


def installed_engine() -> Engine:
    for server in _SERVERS:
        if path := shutil.which(server[0]):
            usage = _output(path, *server[1:], "--help")
            flags = frozenset(re.findall(r"(?<![\w-])--?[a-z][\w-]*", usage))
            if "--ctx-size" in flags:  # other programs are called llama too
                return Engine(server, path, flags)
    return Engine()


def as_installed(command: Sequence[str]) -> list[str]:
    """With llama-server's name as the user has it."""
    usual = _SERVERS[0][0]
    server = (
        _SERVERS[0] if usual not in command or shutil.which(usual) else installed_engine().server
    )
    return [part for word in command for part in (server if word == usual else (word,))]


def _output(*command: str) -> str:
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        return subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace",
            timeout=_SECONDS,
        ).stdout  # fmt: skip
    return ""
