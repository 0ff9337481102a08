"""Compiling the small C programs that lie beside these tests."""

import subprocess
from pathlib import Path

from ggufkit.bridge.compiling import SOURCES

STRICT = ("-std=c11", "-Wall", "-Wextra", "-Wpedantic", "-Werror")
CACHE_SOURCES = [f"experts/{name}" for name in ("cache", "pool", "reads", "governor", "scoreboard")]


def sanitized(kinds):
    return f"-fsanitize={kinds}", "-fno-sanitize-recover=all", "-g", "-O1"


def compiled(name, folder, *sources, flags=()):
    """`sources` are the bridge's. Nothing else of it is linked, and nothing of ggml."""
    files = [Path(__file__).with_name(f"{name}.c"), *(SOURCES / f"{each}.c" for each in sources)]
    command = ["cc", *STRICT, *flags, "-pthread", f"-I{SOURCES}", *files, "-o", folder / name]
    subprocess.run([*command, "-lm"], check=True)
    return folder / name
