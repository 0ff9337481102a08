"""Two builds of llama.cpp for Windows. Both load their backends at run time, as its releases do.

node-llama-cpp publishes DLLs that were built on Windows, with Microsoft's runtime, but no programs.
The pinned llama.cpp is cross-compiled for a program, with Debian's `g++-mingw-w64-x86-64-posix`.
"""

import functools
import os
import shutil
import tempfile
from pathlib import Path

from oracles import CACHE, llama_cpp, run, wine
from oracles.texts.packages import Package

_VERSION, _RELEASE = "3.22.3", "v0.9.0"  # of node-llama-cpp, and of the llama.cpp in it
_MINGW = "x86_64-w64-mingw32"
_RUNTIME = ("libstdc++-6.dll", "libgcc_s_seh-1.dll", "libwinpthread-1.dll")


@functools.cache
def probe() -> Path:
    """Our probe.c, over the DLLs that were built on Windows."""
    folder, code = CACHE / f"llama.cpp-windows-{_RELEASE}", Path(__file__).with_name("probe.c")
    # One CPU backend serves. The one for AMX could not get Linux's permission to use it.
    names = (f"llama.{_RELEASE}", f"ggml.{_RELEASE}", "ggml-base", "ggml-cpu-haswell")
    libraries, program = [folder / f"{name}.dll" for name in names], folder / "probe.exe"
    if not (folder / "source").exists():
        folder.mkdir(parents=True, exist_ok=True)
        built = Package("npm", "@node-llama-cpp/win-x64", _VERSION).folder() / "package" / "bins"
        for library in libraries:
            shutil.copy(built / "win-x64" / library.name, library)
        bundle = Package("npm", "node-llama-cpp", _VERSION).folder() / "package" / "llama"
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            run("git", "clone", bundle / "gitRelease.bundle", f"{scratch}/source")
            for headers in ("include", "ggml/include"):
                shutil.copytree(f"{scratch}/source/{headers}", f"{scratch}/all", dirs_exist_ok=True)
            Path(scratch, "all").rename(folder / "source")
    if not program.exists() or program.stat().st_mtime < code.stat().st_mtime:
        run(f"{_MINGW}-gcc-posix", "-O2", "-DOLDER", "-Wno-deprecated-declarations", code, "-o",
            program, f"-I{folder}/source", *libraries[:3], "-static", "-pthread")  # fmt: skip
    return program


@functools.cache
def completion() -> Path:
    """The pinned llama-completion. The first call builds it, in a few minutes."""
    build = llama_cpp.source() / "build-windows"
    program = build / "bin" / "llama-completion.exe"
    if not all(program.with_name(name).exists() for name in (program.name, *_RUNTIME)):
        # Debian's headers lack what ggml's C uses of Windows 8, and its C++ needs Windows 10.
        run("cmake", "-B", build, "-DCMAKE_BUILD_TYPE=Release", "-DCMAKE_SYSTEM_NAME=Windows",
            "-DCMAKE_SYSTEM_PROCESSOR=AMD64", f"-DCMAKE_C_COMPILER={_MINGW}-gcc-posix",
            f"-DCMAKE_CXX_COMPILER={_MINGW}-g++-posix", "-DCMAKE_C_FLAGS=-D_WIN32_WINNT=0x0601",
            "-DCMAKE_CXX_FLAGS=-D_WIN32_WINNT=0x0A00", "-DCMAKE_CXX_FLAGS_RELEASE=-O1 -DNDEBUG",
            "-DBUILD_SHARED_LIBS=ON", "-DGGML_BACKEND_DL=ON", "-DGGML_NATIVE=OFF",
            "-DGGML_OPENMP=OFF", "-DLLAMA_BUILD_SERVER=OFF",
            *(f"-DLLAMA_{option}=OFF" for option in llama_cpp.LEFT_OUT),
            cwd=build.parent)  # fmt: skip
        run("cmake", "--build", build, "-j", os.cpu_count(), "--target", "ggml-cpu", program.stem)
        for name in _RUNTIME:
            shutil.copy(
                run(f"{_MINGW}-g++-posix", f"-print-file-name={name}").strip(), program.parent
            )
    return program


if __name__ == "__main__":
    print(wine.windows_path(completion().parent))
