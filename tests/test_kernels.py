import subprocess
import sys
from pathlib import Path

from tests.helpers import put

SOURCES = {
    "__init__": "",
    "constants": "FACTOR = 2\n",
    "helpers": (
        "from numba.extending import register_jitable\n"
        "from package.constants import (\n    FACTOR,\n)\n"
        "@register_jitable\n"
        "def scaled(x):\n    return FACTOR * x\n"
    ),
    "policy": "CHOICE = 1\n",
    "hot": (
        "from ggufkit.kernels import kernel\n"
        "from package import helpers as h, policy\n"
        "@kernel\n"
        "def compute(x):\n    return h.scaled(x)\n"
    ),
}
SCRIPT = "from package import hot; print(hot.compute(10), len(hot.compute.stats.cache_hits))"


def result_and_cache_hits():
    done = subprocess.run([sys.executable, "-B", "-c", SCRIPT], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return tuple(map(int, done.stdout.split()))


def test_the_cache_follows_the_sources_that_a_kernel_can_use_and_no_others(monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", "cache")
    for name, source in SOURCES.items():
        put(f"package/{name}.py", source)
    assert result_and_cache_hits() == (20, 0)
    first = set(Path("cache").rglob("*.nb?"))

    put("package/constants.py", "FACTOR = 3\n")
    assert result_and_cache_hits() == (30, 0)
    second = set(Path("cache").rglob("*.nb?"))
    assert len(second) == len(first) == 2 and not first & second

    put("package/policy.py", SOURCES["policy"].replace("1", "2"))
    assert result_and_cache_hits() == (30, 1)

    put("package/helpers.py", SOURCES["helpers"].replace("* x", "+ x"))
    assert result_and_cache_hits() == (13, 0)
