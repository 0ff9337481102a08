"""A Windows Python under Wine, with ggufkit's dependencies, and with this repository on its path.

    python -m oracles.wine -m pytest -q tests/container

It needs Debian's `wine` and `wine64`, and `micromamba`. Wine shows behaviour, and not speed.
"""

import functools
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from ggufkit.bridge.compiling import zig_for
from oracles import CACHE, REPOSITORY, requirements, run

PREFIX = CACHE / "wine"
DRIVE_C = PREFIX / "drive_c"
PYTHON = DRIVE_C / "python" / "python.exe"
_VERSION = "3.12"
# Wine's drive Z: is the whole Linux tree, whose /proc a Windows program must not see. So the
# folders that tests run in have drives of their own.
_DRIVES = {"r:": REPOSITORY, "t:": Path(tempfile.gettempdir()), "o:": CACHE}
_VARIABLES = {
    "WINEPREFIX": str(PREFIX),
    "WINEDEBUG": "-all",
    "WINEPATH": r"C:\python;C:\python\Library\bin;C:\python\Scripts",
    # A crash would wait for the debugger, the mount manager triples the time of a `stat`, and
    # NumPy needs Microsoft's own C runtime.
    "WINEDLLOVERRIDES": "mscoree=;mshtml=;winedbg.exe=d;mountmgr.sys=d;ucrtbase=n,b",
    "LC_ALL": "C.UTF-8",
    "HF_HUB_ETAG_TIMEOUT": "60",  # Windows refuses a very long one that Linux takes.
}
# Wine 8 lacks this function, which every wheel that is written in Rust imports.
_PROCESS_PRNG = """
unsigned char SystemFunction036(void *buffer, unsigned long size);
__declspec(dllexport) int ProcessPrng(void *buffer, unsigned long long size) {
    return SystemFunction036(buffer, size);
}
"""


def command(*words: object) -> list[str]:
    """Return the Linux command that runs a Windows one. Its output must go to pipes."""
    _set_up()
    return _under_wine(*words)


def python(*words: object) -> list[str]:
    return command(PYTHON, *words)


def windows_path(path: Path) -> str:
    """Return the name under which a Windows program finds a file."""
    for drive, folder in ({"c:": DRIVE_C} | _DRIVES | {"z:": Path("/")}).items():
        if path.absolute().is_relative_to(folder):
            return "\\".join((drive.upper(), *path.absolute().relative_to(folder).parts))
    raise AssertionError(path)


def compile_c(*arguments: object) -> None:
    """Compile for Windows, with the compiler that builds the bridge."""
    run(*zig_for("win-amd64"), "-O2", *arguments)


def powershell() -> Path:
    """PowerShell for Linux, which reads a line as the one for Windows does."""
    prefix = CACHE / "powershell"
    if not (prefix / "bin" / "pwsh").exists():
        run("micromamba", "create", "-y", "-p", prefix, "-c", "conda-forge", "powershell")
    return prefix / "bin" / "pwsh"


def _under_wine(*words: object) -> list[str]:
    return ["env", *map("=".join, _VARIABLES.items()), "wine", *map(str, words)]


@functools.cache
def _set_up() -> None:
    packages = PYTHON.parent / "Lib" / "site-packages"
    wanted = "\n".join((*requirements("win32", _VERSION), "colorama", "pytest-xdist"))
    installed = PREFIX / "requirements.txt"
    if not installed.exists() or installed.read_text() != wanted:
        shutil.rmtree(PREFIX, ignore_errors=True)
        CACHE.mkdir(parents=True, exist_ok=True)
        run(*_under_wine("winecfg", "-v", "win10"))
        _install_python()
        run(sys.executable, "-m", "pip", "install", "--platform", "win_amd64",
            "--only-binary=:all:", "--python-version", _VERSION, "--no-compile", "--upgrade",
            "--target", packages, *wanted.split())  # fmt: skip
        installed.write_text(wanted)
    for drive, folder in _DRIVES.items():
        link = PREFIX / "dosdevices" / drive
        if link.resolve() != folder.resolve():
            link.unlink(missing_ok=True)
            link.symlink_to(folder)
    # Wine 8 has only a stub of CopyFile2, which `shutil` can do without.
    (packages / "wine.pth").write_text("R:\\\nimport _winapi; del _winapi.CopyFile2\n")


def _install_python() -> None:
    folder = PYTHON.parent
    run("micromamba", "create", "-y", "--platform", "win-64", "--always-copy", "-p", folder,
        "-c", "conda-forge", f"python={_VERSION}", "ucrt", "vc14_runtime")  # fmt: skip
    for name in ("lib", "bin"):  # micromamba makes these for Linux, and `lib` hides `Lib`.
        shutil.rmtree(folder / name, ignore_errors=True)
    (folder / "DLLs" / "_wmi.pyd").unlink()  # It hangs under Wine.
    (source := PREFIX / "prng.c").write_text(_PROCESS_PRNG)
    library = DRIVE_C / "windows" / "system32" / "bcryptprimitives.dll"
    compile_c("-shared", source, "-o", library, "-ladvapi32")


if __name__ == "__main__":
    pipe = subprocess.PIPE
    with subprocess.Popen(
        python(*sys.argv[1:]), stdin=pipe, stdout=pipe, stderr=subprocess.STDOUT
    ) as process:
        while output := os.read(process.stdout.fileno(), 1 << 16):
            os.write(1, output)
    sys.exit(process.returncode)
