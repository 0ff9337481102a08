"""Find the installed llama.cpp, query its flags and GPUs, and tell whether the bridge suits it."""

import functools
import mmap
import os
import re
import shutil
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ggufkit.errors import BridgeError, InputError
from ggufkit.hardware import output_of
from ggufkit.llamacpp import survey
from ggufkit.llamacpp.flags import FIT, Flag

_SERVERS = (("llama-server",), ("llama", "serve"))  # llama.cpp's installer provides only `llama`.
PROGRAM_FOLDERS = (".", "bin", "build/bin")  # in a release archive, a prefix, a source tree
# Where `ldd` cannot say, as on Windows and macOS, libllama lies here beside a program.
_LIBRARY_NAMES = ("llama.dll", "libllama.dll", "libllama.dylib", "../lib/libllama.dylib")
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
        """Tell whether it has a flag. ik_llama.cpp's --fit does not count, being off by default."""
        return self.flags is None or (flag.name in self.flags and not (self.is_ik and flag is FIT))

    @property
    def is_ik(self) -> bool:
        """Whether this is the fork ik_llama.cpp, whose programs have the same names."""
        return "--run-time-repack" in (self.flags or ())

    def require_bridge(self) -> None:
        """Raise BridgeError if the bridge cannot get into this build."""
        if self.is_ik:
            raise BridgeError(
                f"{self.path} is ik_llama.cpp, whose ggml the bridge does not work with",
                "It runs standard models, and `ggufkit pin` serves it. For streaming or a paged "
                "model, use llama.cpp itself",
            )
        require_shared_ggml([self.path or self.server[0]])

    def lacks(self, name: str) -> bool:
        """Tell whether libllama was found, and lacks the name of an architecture or of a key."""
        string = f"{name}\0".encode(errors="replace")
        return self._library is not None and string not in self._library

    @functools.cached_property
    def _library(self) -> bytes | None:
        found = self.path and libraries_of(Path(self.path))
        return found.llama.read_bytes() if found else None

    def gpus(self) -> list[survey.Device] | None:
        """Return the GPUs that it would use, or None if it cannot say."""
        if not self.path or not self.takes(Flag("--list-devices")):
            return None
        server = [self.path, *self.server[1:]]
        if not (listed := survey.list_devices(server)):
            return None
        return listed.devices and survey.devices_in_use(server, listed.devices)


class Libraries(NamedTuple):
    """The shared libraries of a llama.cpp."""

    llama: Path
    folder: Path  # of its programs, where a release also has its backends


def libraries_of(program: Path) -> Libraries | None:
    """Find the libllama that one of llama.cpp's programs uses, unless it is linked statically."""
    folder = program.resolve().parent
    linked = re.findall(r"libllama\.so\S* => (/.*) \(0x", output_of("ldd", str(program)))
    beside = (folder / each for each in _LIBRARY_NAMES)
    found = next((each for each in (*map(Path, linked), *beside) if each.is_file()), None)
    return Libraries(found.resolve(), folder) if found else None


def libraries_in(folder: Path) -> Libraries:
    """Find the libraries of the llama.cpp that --engine names, or raise InputError."""
    programs = (each for sub in PROGRAM_FOLDERS for each in sorted((folder / sub).glob("llama*")))
    usable = (each for each in programs if each.suffix in ("", ".exe") and each.is_file())
    if found := next(filter(None, map(libraries_of, usable)), None):
        return found
    raise InputError(
        f"--engine {folder} has no program of llama.cpp's that uses a shared libllama",
        "Name the folder of an archive from its GitHub releases, of conda-forge's build, or of one "
        "built with -DBUILD_SHARED_LIBS=ON",
    )


def libraries_on_path() -> Libraries | None:
    installation = find_installation()
    return libraries_of(Path(installation.path)) if installation.path else None


def find_installation() -> Installation:
    """Find the llama.cpp server on the PATH."""
    return next(filter(None, map(installation_of, _SERVERS)), Installation())


def installation_of(launcher: Sequence[str]) -> Installation | None:
    """Return the build whose program these words start, or None if it is not llama.cpp's."""
    if not (path := shutil.which(launcher[0])):
        return None
    status = os.stat(path)
    flags = _listed_flags((path, *launcher[1:]), (status.st_mtime_ns, status.st_size))
    # Other programs are called llama too.
    return Installation(tuple(launcher), path, flags) if "--ctx-size" in flags else None


@functools.cache
def _listed_flags(server: tuple[str, ...], version: tuple[int, int]) -> frozenset[str]:
    """Return the flags in --help. `version` is only a cache key, so an upgrade is noticed."""
    return frozenset(re.findall(r"(?<![\w-])--?[a-z][\w-]*", output_of(*server, "--help")))


def as_installed(command: Sequence[str]) -> list[str]:
    """Replace `llama-server` in a command with `llama serve`, if that is what the user has."""
    argv = list(command)
    if "llama-server" in argv and not shutil.which("llama-server"):
        index = argv.index("llama-server")
        argv[index : index + 1] = find_installation().server
    return argv


def require_shared_ggml(command: Sequence[str]) -> None:
    """Raise BridgeError if the program links ggml statically, so that the bridge cannot get in."""
    if command and (program := shutil.which(command[0])) and _is_static(program):
        origin = ", as llama.cpp's installer gives it" if Path(program).name == "llama" else ""
        raise BridgeError(
            f"{program} has ggml linked in statically{origin}, so the bridge cannot get into it",
            "Use a llama.cpp that has libggml as a shared library: an archive from its GitHub "
            "releases, conda-forge's, or one built with -DBUILD_SHARED_LIBS=ON",
        )


def _is_static(program: str) -> bool:
    """Tell whether a program has ggml linked into it, or is an ELF one with no dynamic loader."""
    try:
        with open(program, "rb") as f, mmap.mmap(f.fileno(), 0, access=mmap.ACCESS_READ) as data:
            if all(data.find(text) >= 0 for text in _GGML_STRINGS):
                return True
            if data[:6] != b"\x7fELF\x02\x01":
                return False
            # The ELF header's e_phoff, e_phentsize and e_phnum locate the program headers.
            table, stride, count = struct.unpack_from("<32xQ14xHH", data)
            starts = range(table, table + count * stride, stride)
            return all(struct.unpack_from("<I", data, at)[0] != _PT_INTERP for at in starts)
    except (OSError, ValueError, struct.error):
        return False  # Running it is safe: without the bridge, llama.cpp rejects a paged model.
