"""Linux for ARM64 under qemu: a Python with ggufkit's dependencies, and C programs.

It needs Debian's `qemu-user-static`, and `micromamba`. It shows results, and not speed.
"""

import functools
import sys
from pathlib import Path

from ggufkit.bridge.compiling import zig_for
from oracles import CACHE, REPOSITORY, requirements, run

_PREFIX, _VERSION = CACHE / "arm64", "3.12"
_SYSTEM_ROOT = _PREFIX / "aarch64-conda-linux-gnu" / "sysroot"


def command(*words: object) -> list[str]:
    """Return the command that runs an ARM64 program."""
    _set_up()
    # LLVM would take the processor's name from the host's /proc/cpuinfo.
    variables = ("NUMBA_CPU_NAME=generic", f"PYTHONPATH={REPOSITORY}:{_PREFIX / 'packages'}")
    variables += (f"NUMBA_CACHE_DIR={_PREFIX / 'kernels'}", f"LD_LIBRARY_PATH={_PREFIX / 'lib'}")
    emulator = ("qemu-aarch64-static", "-cpu", "neoverse-n1", "-L", _SYSTEM_ROOT)
    return ["env", *variables, *map(str, (*emulator, *words))]


def python(*words: object) -> list[str]:
    return command(_PREFIX / "bin" / f"python{_VERSION}", *words)


def compile_c(output: Path, *arguments: object) -> Path:
    """Compile with the compiler and the target of the bridge that ships for ARM64."""
    run(*zig_for("linux-aarch64"), "-O2", *arguments, "-o", output)
    return output


@functools.cache
def _set_up() -> None:
    if not (_PREFIX / "packages" / "numba").exists():
        run("micromamba", "create", "-y", "--platform", "linux-aarch64", "-p", _PREFIX, "-c",
            "conda-forge", f"python={_VERSION}", "sysroot_linux-aarch64>=2.28",
            "libstdcxx")  # fmt: skip
        platforms = (f"--platform=manylinux_2_{minor}_aarch64" for minor in range(17, 29))
        run(sys.executable, "-m", "pip", "install", *platforms, "--platform=manylinux2014_aarch64",
            "--only-binary=:all:", "--python-version", _VERSION, "--target", _PREFIX / "packages",
            *requirements("linux", _VERSION))  # fmt: skip
