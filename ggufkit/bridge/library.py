"""Finding the bridge, and the environment variables that make a program load it.

ggufkit comes with the library for the common platforms. On another Linux, such as one with musl,
it is compiled on first use.
"""

import os
import platform
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Mapping
from pathlib import Path

from ggufkit import system
from ggufkit.bridge import compiling
from ggufkit.errors import BridgeError

SYSTEMS = ("linux", "windows")  # that have a bridge
READY_VARIABLE = "GGUFKIT_READY"  # names an event that the bridge sets on Windows once it is in
_NO_COMPILER = "Install gcc or clang, or set CC"


def obstacle_on(name: str) -> str | None:
    """Return why a system, such as "macos", has no bridge, with a remedy; or None if it has one."""
    if name in SYSTEMS:
        return None
    return (
        "the bridge needs Linux or Windows. Run the model there; or if it is paged, get a standard "
        "one back with `ggufkit restore`"
    )


def obstacle() -> str | None:
    """Return why this machine cannot run the bridge, with a remedy; or None if it can."""
    return obstacle_on(system.name()) or _obstacle_to_getting(_library_path())


def _obstacle_to_getting(library: Path) -> str | None:
    """Return why a library neither exists nor can be compiled, with a remedy; or else None."""
    if library.exists() or _compiler():
        return None
    if system.name() == "windows":
        return "the bridge for Windows is for x64. Install ggufkit again, with a Python for x64"
    return (
        "ggufkit has no bridge that was built for this system, and no C compiler was found. "
        f"{_NO_COMPILER}; or run `ggufkit exec --build-bridge DIR` on a machine that has one, and "
        "set GGUFKIT_BRIDGE to the library"
    )


def find_bridge() -> Path:
    """Return the library that GGUFKIT_BRIDGE names, or else ggufkit's own, compiled if need be."""
    library = _library_path()
    if problem := obstacle_on(system.name()) or _obstacle_to_getting(library):
        raise BridgeError(problem)
    if not library.exists() and "GGUFKIT_BRIDGE" in os.environ:
        raise BridgeError(f"GGUFKIT_BRIDGE names {library}, which does not exist", "Unset it")
    return library if library.exists() else build_bridge(library.parent)


def build_bridge(folder: str | os.PathLike[str]) -> Path:
    """Put the library into `folder`, and return its path. It is compiled only if $CC is set, or if
    ggufkit came with none for this system."""
    folder, shipped, compiler = Path(folder).absolute(), _shipped(), _compiler()
    try:
        if shipped and not (compiler and os.environ.get("CC")):
            return _copy(shipped, folder)
        if not compiler:
            raise BridgeError(obstacle() or f"no C compiler was found. {_NO_COMPILER}")
        return compiling.compile_bridge(compiler, sysconfig.get_platform(), folder)
    except OSError as error:
        raise BridgeError(
            f"the bridge cannot be put into {folder}: {error.strerror}",
            "Set XDG_CACHE_HOME to a folder that can be written, or GGUFKIT_BRIDGE to the library",
        ) from None
    except subprocess.CalledProcessError as error:
        cause = next((line for line in error.stderr.splitlines() if "error" in line), "")
        raise BridgeError(
            f"{error.cmd[0]} could not compile the bridge ({cause or error.returncode})",
            "Install the system's headers (libc6-dev, glibc-devel or linux-headers), or set CC",
        ) from None


def _copy(library: Path, folder: Path) -> Path:
    """Copy by renaming, since a running program may have mapped an earlier copy."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        return Path(shutil.copy(library, scratch)).replace(folder / library.name)


def _shipped() -> Path | None:
    if sys.platform == "linux" and platform.libc_ver()[0] != "glibc":
        return None
    return compiling.built_for(sysconfig.get_platform())


def _compiler() -> list[str] | None:
    """Return the argv of $CC if that is set, or else of a common compiler; None if not found."""
    if system.name() != "linux":
        return None
    names = [os.environ["CC"]] if os.environ.get("CC") else ["cc", "gcc", "clang"]
    return next((argv for argv in map(shlex.split, names) if argv and shutil.which(argv[0])), None)


def _library_path() -> Path:
    """Return $GGUFKIT_BRIDGE, the shipped library, or a cache path, which may not exist yet."""
    if given := os.environ.get("GGUFKIT_BRIDGE"):
        return Path(given).absolute()
    return _shipped() or _cache_folder() / compiling.library_name(sysconfig.get_platform())


def _cache_folder() -> Path:
    # A home folder may be shared by machines with different processors or C libraries.
    kind = "-".join((sysconfig.get_platform(), *platform.libc_ver()))
    return system.cache_folder() / f"bridge-{kind}-{compiling.digest_of_sources()[:16]}"


def _loading_variables() -> dict[str, str]:
    library = find_bridge()
    if system.name() == "windows":
        name = system.ansi_path(library)  # ggml reads the variable in the ANSI code page.
        if (other := os.environ.get("GGML_BACKEND_PATH", name)) != name:
            cause = f"the bridge needs GGML_BACKEND_PATH for itself, and that names {other}"
            raise BridgeError(cause, "Unset it, and put that backend beside llama.cpp's own")
        return {"GGML_BACKEND_PATH": name}
    separators = set(" :")
    if separators & set(str(library)):
        library = _copy(library, _cache_folder())
    if separators & set(str(library)):
        raise BridgeError(
            f"LD_PRELOAD cannot name {library}, because of its space or colon",
            "Set XDG_CACHE_HOME to a folder that has neither",
        )
    others = os.environ.get("LD_PRELOAD", "").replace(":", " ").split()
    return {"LD_PRELOAD": ":".join(dict.fromkeys([*others, str(library)]))}


def loads_bridge(variables: Mapping[str, str]) -> bool:
    """Tell whether these variables include a `bridge_environment`."""
    return "LD_PRELOAD" in variables or "GGML_BACKEND_PATH" in variables


def bridge_environment(
    *,
    stats: bool = False,
    record: str | os.PathLike[str] | None = None,
    stream: str = "off",
    cache_bytes: int = 0,
) -> dict[str, str]:
    """Return the environment variables that make llama.cpp load the bridge.

    `stream` selects how experts are read: "cache" (into the bridge's cache of `cache_bytes`),
    "hints" (by prefetching into the page cache), "off", or "auto" (into a cache that follows the
    free memory, for a model that does not fit).
    """
    variables = _loading_variables()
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
