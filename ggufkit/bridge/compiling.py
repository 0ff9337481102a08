"""Compiling the bridge. A wheel's build runs this file alone, so it imports nothing of ggufkit."""

import hashlib
import importlib.resources
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SOURCES = Path(__file__).parent
BUILT = SOURCES / "built"  # holds a folder for each of TARGETS
_STAMP = BUILT / "sources.sha256"
# The platforms that a wheel has a bridge for, as `sysconfig` names them, and as zig does.
TARGETS = {
    "linux-x86_64": "x86_64-linux-gnu.2.17",
    "linux-aarch64": "aarch64-linux-gnu.2.17",
    "win-amd64": "x86_64-windows-gnu",
}
_FLAGS = ("-std=c11", "-O2", "-shared", "-fvisibility=hidden")
_SYSTEM_FLAGS = {"linux": ("-fPIC", "-pthread", "-ldl", "-lm"), "windows": ("-ladvapi32",)}


def system_of(platform: str) -> str:
    """Return the name of the folder that holds a platform's own sources."""
    return "windows" if platform.startswith("win") else "linux"


def library_name(platform: str) -> str:
    return "ggufkit-bridge.dll" if system_of(platform) == "windows" else "libggufkit-bridge.so"


def sources_for(platform: str) -> list[Path]:
    others = set(_SYSTEM_FLAGS) - {system_of(platform)}
    return sorted(path for path in SOURCES.rglob("*.c") if path.parent.name not in others)


def digest_of_sources() -> str:
    hasher = hashlib.sha256(repr((_FLAGS, _SYSTEM_FLAGS)).encode())
    for source in sorted(SOURCES.rglob("*.[ch]"), key=Path.as_posix):
        hasher.update(source.read_bytes())
    return hasher.hexdigest()


def compile_bridge(compiler: list[str], platform: str, folder: Path) -> Path:
    """Compile the library into `folder`, and return its path. It may raise CalledProcessError."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        built = Path(scratch, library_name(platform))
        sources, more = map(str, sources_for(platform)), _SYSTEM_FLAGS[system_of(platform)]
        command = [*compiler, *_FLAGS, *sources, "-o", str(built), *more]
        subprocess.run(command, check=True, capture_output=True, text=True, errors="replace")
        return built.replace(folder / built.name)


def zig_for(platform: str) -> list[str]:
    """Return the command of PyPI's `ziglang` that compiles C for a platform's oldest processors."""
    return [sys.executable, "-m", "ziglang", "cc", "-target", TARGETS[platform], "-s"]


def built_for(platform: str) -> Path | None:
    """Return the library that came with ggufkit, unless the sources were edited since."""
    library = BUILT / platform / library_name(platform)
    is_current = library.exists() and _STAMP.exists() and _STAMP.read_text() == digest_of_sources()
    return library if is_current else None


def build_all() -> None:
    """Cross-compile the library for every target, if it is not current."""
    if all(map(built_for, TARGETS)):
        return
    shutil.rmtree(BUILT, ignore_errors=True)
    try:
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda each: compile_bridge(zig_for(each), each, BUILT / each), TARGETS))
    except subprocess.CalledProcessError as error:
        raise RuntimeError(f"the bridge does not compile:\n{error.stderr}") from None
    _credit_mingw(BUILT / "win-amd64" / "LICENSES.txt")
    _STAMP.write_text(digest_of_sources())


def _credit_mingw(path: Path) -> None:
    """Write the licences of mingw-w64's start-up code and threads, which the DLL contains."""
    libc = Path(str(importlib.resources.files("ziglang")), "lib", "libc")
    threads = (libc / "mingw" / "winpthreads" / "thread.h").read_bytes().partition(b"#")[0]
    path.write_bytes((libc / "mingw" / "COPYING").read_bytes() + threads)


if __name__ == "__main__":
    build_all()
