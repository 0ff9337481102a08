"""Find the installed llama.cpp, query its flags and GPUs, and start its programs."""

import functools
import mmap
import os
import re
import shutil
import signal
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from ggufkit.errors import BridgeError
from ggufkit.hardware import output_of
from ggufkit.llamacpp.flags import SUBCOMMANDS, Command, Flag
from ggufkit.units import MIB

_SERVERS = (("llama-server",), ("llama", "serve"))  # llama.cpp's installer provides only `llama`.
# Matches the device names of integrated GPUs, which share system RAM.
_INTEGRATED = re.compile(
    r"Apple M\d|Intel.*(HD|Iris\S*( Xe| Plus)?|Arc\S*|Intel\(R\)) Graphics|Arc\S* 1\d0[TV]"
    r"|Radeon\S* (Vega \d+ )?Graphics|Radeon\S* (\d{3}M|80\d0S)|GB10|Orin|Thor|Tegra|Mali|Adreno"
    r"|llvmpipe"
)
_PT_INTERP = 3  # the ELF segment that names a dynamic loader
# A binary contains both of these strings only if ggml's gguf.cpp is linked into it.
_GGML_STRINGS = (b"gguf_init_from_file", b"invalid magic characters")


@dataclass(frozen=True)
class Installation:
    """An installed llama.cpp. If `path` is None, none was found and a current build is assumed."""

    server: tuple[str, ...] = _SERVERS[0]  # argv that starts it
    path: str | None = None
    flags: frozenset[str] | None = None  # those in its --help; None assumes that it has all flags

    def takes(self, flag: Flag) -> bool:
        return self.flags is None or flag.name in self.flags

    def lacks(self, architecture: str) -> bool:
        """Tell whether libllama was found and does not contain the architecture's name."""
        name = f"{architecture}\0".encode(errors="replace")
        return self._library is not None and name not in self._library

    @functools.cached_property
    def _library(self) -> bytes | None:
        linked = output_of("ldd", self.path) if self.path else ""
        found = re.search(r"libllama\.so\S* => (/.*) \(0x", linked)
        return Path(found[1]).read_bytes() if found else None

    def devices(self) -> list[tuple[int, bool]] | None:
        """Return (memory in bytes, is integrated) per GPU, or None if --list-devices fails."""
        if not self.path or not self.takes(Flag("--list-devices")):
            return None
        answer = output_of(self.path, *self.server[1:], "--list-devices")
        if "Available devices" not in answer:
            return None
        found = re.findall(r"^ +(\S+: .*) \((\d+) MiB, \d+ MiB free\)", answer, re.M)
        return [(int(mib) * MIB, bool(_INTEGRATED.search(name))) for name, mib in found if int(mib)]


def find_installation() -> Installation:
    """Find the llama.cpp server on the PATH."""
    for server in _SERVERS:
        if path := shutil.which(server[0]):
            status = os.stat(path)
            flags = _listed_flags((path, *server[1:]), (status.st_mtime_ns, status.st_size))
            if "--ctx-size" in flags:  # Other programs are called llama too.
                return Installation(server, path, flags)
    return Installation()


@functools.cache
def _listed_flags(server: tuple[str, ...], version: tuple[int, int]) -> frozenset[str]:
    """Return the flags in --help. `version` is only a cache key, so an upgrade is noticed."""
    return frozenset(re.findall(r"(?<![\w-])--?[a-z][\w-]*", output_of(*server, "--help")))


def installation_of(command: Command) -> Installation | None:
    """Return the build that a command runs, if it is llama-server, -cli or -completion."""
    if not (command.argv and command.generates and (path := shutil.which(command.argv[0]))):
        return None
    return Installation(tuple(command.argv[: 2 if Path(path).name == "llama" else 1]), path)


def as_installed(command: Sequence[str]) -> list[str]:
    """Replace `llama-server` in a command with `llama serve`, if that is what the user has."""
    argv = list(command)
    if "llama-server" in argv and not shutil.which("llama-server"):
        index = argv.index("llama-server")
        argv[index : index + 1] = find_installation().server
    return argv


def require_preloadable(command: Sequence[str]) -> None:
    """Raise BridgeError if the program links ggml statically, which defeats LD_PRELOAD."""
    if command and (program := shutil.which(command[0])) and _is_static(program):
        origin = ", as llama.cpp's installer gives it" if Path(program).name == "llama" else ""
        raise BridgeError(
            f"{program} has ggml linked in statically{origin}, so the bridge cannot be preloaded",
            "Use a llama.cpp that has libggml as a shared library: an archive from its GitHub "
            "releases, conda-forge's, or one built with -DBUILD_SHARED_LIBS=ON",
        )


def _is_static(program: str) -> bool:
    """Tell whether a 64-bit ELF program has no dynamic loader, or has ggml linked into it."""
    try:
        with open(program, "rb") as f, mmap.mmap(f.fileno(), 0, access=mmap.ACCESS_READ) as elf:
            if elf[:6] != b"\x7fELF\x02\x01":
                return False
            # The ELF header's e_phoff, e_phentsize and e_phnum locate the program headers.
            table, stride, count = struct.unpack_from("<32xQ14xHH", elf)
            segments = [struct.unpack_from("<I", elf, table + i * stride)[0] for i in range(count)]
            return _PT_INTERP not in segments or all(elf.find(text) >= 0 for text in _GGML_STRINGS)
    except (OSError, ValueError, struct.error):
        return False  # Running it is safe: without the bridge, llama.cpp rejects a paged model.


def replace_process(command: Sequence[str], variables: Mapping[str, str]) -> NoReturn:
    """Exec `command` with extra environment variables, so it gets signals and stdin directly."""
    program = shutil.which(command[0])
    if not program:
        subcommands = SUBCOMMANDS.get(command[0])
        other = (
            f". If you have the one program `llama`, run `llama {subcommands[0]}`"
            if subcommands
            else ""
        )
        raise BridgeError(
            f"{command[0]} was not found, or is not executable",
            f"Install llama.cpp, or give the program's full path{other}",
        )
    for name in ("SIGPIPE", "SIGXFSZ"):  # Python ignores these, and a child would inherit that.
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_DFL)
    os.execve(program, list(command), {**os.environ, **variables})
