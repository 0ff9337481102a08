"""Starting a program with the bridge preloaded."""

import mmap
import os
import shutil
import signal
import struct
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NoReturn

from ggufkit.bridge.arguments import SUBCOMMANDS
from ggufkit.bridge.build import cached_bridge
from ggufkit.errors import BridgeError

_PT_INTERP = 3
_STATIC_GGML = (b"gguf_init_from_file", b"invalid magic characters")  # only in gguf.cpp itself


def bridge_environment(
    *,
    stats: bool = False,
    record: str | os.PathLike[str] | None = None,
    stream: str = "off",
    cache_bytes: int = 0,
) -> dict[str, str]:
    """The variables to add to a program's environment. The bridge is compiled if need be.

    `stream` is cache, hints or off."""
    library = str(cached_bridge())
    if " " in library or ":" in library:
        raise BridgeError(
            f"LD_PRELOAD cannot name {library}, because of its space or colon. "
            "Set XDG_CACHE_HOME to a folder that has neither"
        )
    others = os.environ.get("LD_PRELOAD", "").replace(":", " ").split()
    variables = {"LD_PRELOAD": ":".join(dict.fromkeys([*others, library]))}
    if stream != "off" or "GGUFKIT_STREAM" in os.environ:
        variables["GGUFKIT_STREAM"] = stream
    if stream == "cache":
        variables["GGUFKIT_CACHE_BYTES"] = str(cache_bytes)
    if stats:
        variables["GGUFKIT_STATS"] = "1"
    if record:
        record = Path(record)
        if not record.parent.is_dir():
            raise BridgeError(f"the folder {record.parent} does not exist. Create it first")
        variables["GGUFKIT_RECORD"] = str(record.absolute())
    return variables


def require_preloadable(command: Sequence[str]) -> None:
    if command and (program := shutil.which(command[0])) and _is_static(Path(program)):
        origin = ", as llama.cpp's installer gives it" * (Path(program).name == "llama")
        raise BridgeError(
            f"{program} has ggml linked in statically{origin}, so the bridge cannot be preloaded. "
            "Use a llama.cpp that has libggml as a shared library: an archive from its GitHub "
            "releases, conda-forge's, or one built with -DBUILD_SHARED_LIBS=ON"
        )


def replace_process(command: Sequence[str], variables: Mapping[str, str]) -> NoReturn:
    """Become `command`, so that signals, stdin and the exit code are its own."""
    program = shutil.which(command[0])
    if not program:
        words = SUBCOMMANDS.get(command[0])
        other = f". If you have the one program `llama`, run `llama {words[0]}`" if words else ""
        raise BridgeError(
            f"{command[0]} was not found, or is not executable. Install llama.cpp, or give the "
            f"program's full path{other}"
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
