"""Compiling the bridge on first use, and preloading it. Installing ggufkit needs no compiler."""

import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import platformdirs
from blake3 import blake3

from ggufkit.errors import BridgeError

LIBRARY = "libggufkit-bridge.so"
SOURCES = Path(__file__).parent
_FLAGS = ("-std=c11", "-O2", "-shared", "-fPIC", "-fvisibility=hidden", "-DGGUFKIT_PRELOAD")


def obstacle() -> str | None:
    """Return why this machine cannot run the bridge, with a remedy; or None if it can."""
    if sys.platform != "linux":
        return (
            f"the bridge needs Linux, and this is {platform.system()}. Run the model under Linux "
            "or WSL; or if it is paged, get a standard one back with `ggufkit restore`"
        )
    if not _library_path().exists() and not _compiler():
        return (
            "the bridge is compiled on first use, and no C compiler was found. Install gcc or "
            "clang, or set CC; or run `ggufkit exec --build-bridge DIR` on a machine that has one, "
            "and set GGUFKIT_BRIDGE to the library"
        )
    return None


def cached_bridge() -> Path:
    """Return the library that GGUFKIT_BRIDGE names, or else the cached one, compiled if need be."""
    library = _library_path()
    if not library.exists() and "GGUFKIT_BRIDGE" in os.environ:
        raise BridgeError(f"GGUFKIT_BRIDGE names {library}, which does not exist", "Unset it")
    return library if library.exists() else build_bridge(library.parent)


def build_bridge(folder: str | os.PathLike[str]) -> Path:
    """Compile the library into `folder`, and return its path."""
    if sys.platform != "linux" or not (compiler := _compiler()):
        raise BridgeError(obstacle() or "no C compiler was found. Install gcc or clang, or set CC")
    library = Path(folder, LIBRARY).absolute()
    try:
        library.parent.mkdir(parents=True, exist_ok=True)
        temporary = tempfile.TemporaryDirectory(dir=library.parent)
    except OSError as error:
        raise BridgeError(
            f"the bridge cannot be compiled into {library.parent}: {error.strerror}",
            "Set XDG_CACHE_HOME to a folder that can be written, or GGUFKIT_BRIDGE to a compiled "
            "one",
        ) from None
    with temporary as scratch:
        built = Path(scratch, LIBRARY)
        command = [*compiler, *_FLAGS, *map(str, sorted(SOURCES.rglob("*.c"))), "-o", str(built)]
        command += ["-pthread", "-ldl"]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if done.returncode or not built.exists():
            cause = next((line for line in done.stderr.splitlines() if "error" in line), "")
            raise BridgeError(
                f"{compiler[0]} could not compile the bridge ({cause or done.returncode})",
                "Install the system's headers (libc6-dev, glibc-devel or linux-headers), or set CC",
            )
        built.replace(library)
    return library


def _compiler() -> list[str] | None:
    """Return the argv of $CC if that is set, or else of a common compiler; None if not found."""
    names = [os.environ["CC"]] if os.environ.get("CC") else ["cc", "gcc", "clang"]
    return next((argv for argv in map(shlex.split, names) if argv and shutil.which(argv[0])), None)


def _library_path() -> Path:
    """Return $GGUFKIT_BRIDGE, or else the cache path for these sources, which may not exist yet."""
    if given := os.environ.get("GGUFKIT_BRIDGE"):
        return Path(given).absolute()
    # A home folder may be shared by machines with different processors or C libraries.
    hasher = blake3(repr((_FLAGS, platform.machine(), platform.libc_ver())).encode())
    for source in sorted(SOURCES.rglob("*.[ch]")):
        hasher.update(source.read_bytes())
    cache = platformdirs.user_cache_path("ggufkit").absolute()
    return cache / f"bridge-{hasher.hexdigest(8)}" / LIBRARY


def bridge_environment(
    *,
    stats: bool = False,
    record: str | os.PathLike[str] | None = None,
    stream: str = "off",
    cache_bytes: int = 0,
) -> dict[str, str]:
    """Return the environment variables that preload the bridge, compiling it if necessary.

    `stream` selects how experts are read: "cache" (into the bridge's cache of `cache_bytes`),
    "hints" (by prefetching into the page cache) or "off".
    """
    library = str(cached_bridge())
    if " " in library or ":" in library:
        raise BridgeError(
            f"LD_PRELOAD cannot name {library}, because of its space or colon",
            "Set XDG_CACHE_HOME to a folder that has neither",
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
            raise BridgeError(f"the folder {record.parent} does not exist", "Create it first")
        variables["GGUFKIT_RECORD"] = str(record.absolute())
    return variables
