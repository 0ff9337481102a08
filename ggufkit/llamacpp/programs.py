"""The llama.cpp on the user's PATH: how its server is started, its flags, and the GPUs it sees."""

import contextlib
import functools
import mmap
import os
import re
import shutil
import signal
import struct
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from ggufkit.errors import BridgeError
from ggufkit.llamacpp.flags import SUBCOMMANDS
from ggufkit.units import MIB

_SERVERS = (("llama-server",), ("llama", "serve"))  # the second is the installer's one program
_SECONDS = 20  # a GPU's driver may be slow to start


@dataclass(frozen=True)
class Installation:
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


def find_installation() -> Installation:
    for server in _SERVERS:
        if path := shutil.which(server[0]):
            usage = _output(path, *server[1:], "--help")
            flags = frozenset(re.findall(r"(?<![\w-])--?[a-z][\w-]*", usage))
            if "--ctx-size" in flags:  # other programs are called llama too
                return Installation(server, path, flags)
    return Installation()


def as_installed(command: Sequence[str]) -> list[str]:
    """With llama-server's name as the user has it."""
    usual = _SERVERS[0][0]
    server = (
        _SERVERS[0] if usual not in command or shutil.which(usual) else find_installation().server
    )
    return [part for word in command for part in (server if word == usual else (word,))]


def _output(*command: str) -> str:
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        return subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace",
            timeout=_SECONDS,
        ).stdout  # fmt: skip
    return ""


# What llama-server keeps beside the model: further slots, checkpoints and a cache of prompts.
#
# Left to itself it would give them 8 GiB and more, and push the experts out for that.


SLOTS, PROMPT_CACHE_MIB, CHECKPOINTS = 4, 8192, 32  # its defaults
LEAST_CHECKPOINTS = 2  # for each slot; with fewer, every turn of a chat reads its prompt again


@dataclass(frozen=True)
class Server:
    slots: int = SLOTS
    checkpoints: int = CHECKPOINTS  # for each slot
    prompt_cache_mib: int = PROMPT_CACHE_MIB
    size: int = 0  # of all that, the first slot aside

    @property
    def flags(self) -> list[tuple[str, int]]:
        """Those that hold it to these figures."""
        settings = (
            ("--parallel", self.slots, SLOTS),
            ("--ctx-checkpoints", self.checkpoints, CHECKPOINTS),
            ("--cache-ram", self.prompt_cache_mib, PROMPT_CACHE_MIB),
        )
        return [(flag, value) for flag, value, default in settings if value != default]


def server_within(room: int, more_slots: int, checkpoint: int) -> Server:
    """`more_slots` is what the default slots take beyond one, and `checkpoint` what one takes."""
    several = more_slots + SLOTS * LEAST_CHECKPOINTS * checkpoint <= room
    slots, size = (SLOTS, more_slots) if several else (1, 0)
    count = CHECKPOINTS
    if checkpoint:
        possible = (room - size) // (slots * checkpoint)
        count = min(max(possible // 2, LEAST_CHECKPOINTS), possible, CHECKPOINTS)
    size += slots * count * checkpoint
    prompts = min((room - size) // MIB, PROMPT_CACHE_MIB)
    return Server(slots, count, prompts, size + prompts * MIB)


_PT_INTERP = 3
_STATIC_GGML = (b"gguf_init_from_file", b"invalid magic characters")  # only in gguf.cpp itself


def require_preloadable(command: Sequence[str]) -> None:
    if command and (program := shutil.which(command[0])) and _is_static(Path(program)):
        origin = ", as llama.cpp's installer gives it" * (Path(program).name == "llama")
        raise BridgeError(
            f"{program} has ggml linked in statically{origin}, so the bridge cannot be preloaded",
            "Use a llama.cpp that has libggml as a shared library: an archive from its GitHub "
            "releases, conda-forge's, or one built with -DBUILD_SHARED_LIBS=ON",
        )


def replace_process(command: Sequence[str], variables: Mapping[str, str]) -> NoReturn:
    """Become `command`, so that signals, stdin and the exit code are its own."""
    program = shutil.which(command[0])
    if not program:
        words = SUBCOMMANDS.get(command[0])
        other = f". If you have the one program `llama`, run `llama {words[0]}`" if words else ""
        raise BridgeError(
            f"{command[0]} was not found, or is not executable",
            f"Install llama.cpp, or give the program's full path{other}",
        )
    for name in ("SIGPIPE", "SIGXFSZ"):  # Python ignores these, and a child would inherit that
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_DFL)
    os.execve(program, list(command), {**os.environ, **variables})


def _is_static(program: Path) -> bool:
    """Whether a 64-bit ELF program has no dynamic loader, or holds ggml's own code."""
    try:
        with (
            open(program, "rb") as file,
            mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as elf,
        ):
            if elf[:6] != b"\x7fELF\x02\x01":
                return False
            table, entry_size, entries = struct.unpack_from("<32xQ14xHH", elf)
            kinds = [
                struct.unpack_from("<I", elf, table + i * entry_size)[0] for i in range(entries)
            ]
            return _PT_INTERP not in kinds or all(elf.find(text) >= 0 for text in _STATIC_GGML)
    except (OSError, ValueError, struct.error):
        return False  # let the system judge it; without the bridge the model is refused anyway
