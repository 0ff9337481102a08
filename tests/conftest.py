import math
import os
import shutil
import sys
from pathlib import Path

import platformdirs
import pytest
from hypothesis import HealthCheck, settings

from ggufkit import job
from ggufkit.bridge import compiling
from ggufkit.container import atomic
from tests.helpers import FIXTURE, cluster, put, run, toy_model

NO_PRIVILEGE = 1314  # Windows's error number

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--interop", action="store_true", help="run tests/interop instead")


def pytest_configure(config):
    """With a worker on every core, BLAS's own threads would only spin and wait for each other."""
    if config.getoption("numprocesses", None):
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


def pytest_ignore_collect(collection_path, config):
    if collection_path.name.startswith("test_"):
        return ("interop" in collection_path.parent.name) != config.getoption("--interop")


def pytest_runtest_setup(item):
    if sys.platform == "win32" and item.get_closest_marker("posix"):
        pytest.skip("it needs what only a POSIX system has")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """A test that needs a symlink for its set-up is skipped where none can be made."""
    report = yield
    if call.excinfo and getattr(call.excinfo.value, "winerror", None) == NO_PRIVILEGE:
        report.outcome, report.longrepr = "skipped", (str(item.path), 0, "it needs symlinks")
    return report


@pytest.fixture(autouse=True, scope="session")
def as_an_ordinary_account():
    """On Windows one may make no symlinks. Wine would claim to, and make nothing."""

    def denied(*_, **__):
        raise OSError(0, "A required privilege is not held by the client", None, NO_PRIVILEGE)

    if sys.platform == "win32":
        os.symlink = denied


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    shutil.rmtree(tmp_path, ignore_errors=True)


@pytest.fixture(autouse=True)
def nothing_by_the_clock(monkeypatch):
    """On a slow machine, checkpoints would add writes and leave files behind a job that fails, and
    progress would add lines to stderr."""
    monkeypatch.setattr(job, "PROGRESS_LOG_SECONDS", math.inf)
    monkeypatch.setattr(atomic, "CHECKPOINT_SECONDS", math.inf)


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    """zig keeps its own cache, in which it has built the systems' C libraries."""
    if sys.platform == "linux":
        os.environ.setdefault("ZIG_GLOBAL_CACHE_DIR", str(platformdirs.user_cache_path("zig")))
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def install(monkeypatch):
    """Empties the PATH, and gives a function that puts a shell script on it."""
    monkeypatch.setenv("PATH", str(Path("bin").absolute()))

    def install(name, script):
        if sys.platform == "win32":
            pytest.skip("it needs a POSIX shell")
        put(f"bin/{name}", f"#!/bin/sh\n{script}\n")
        Path("bin", name).chmod(0o755)

    return install


@pytest.fixture
def remove_bridge(monkeypatch):
    """Return a function that makes this a system with no shipped bridge, and no compiler."""

    def remove():
        monkeypatch.setattr(compiling, "BUILT", Path("nothing"))
        monkeypatch.setenv("XDG_CACHE_HOME", str(Path().absolute()))
        monkeypatch.setenv("CC", "no-such-compiler")
        monkeypatch.delenv("GGUFKIT_BRIDGE", raising=False)

    return remove


@pytest.fixture
def model():
    """The trained fixture, as model.gguf."""
    return Path(shutil.copy(FIXTURE, "model.gguf"))


@pytest.fixture
def toy():
    return toy_model("toy.gguf")


@pytest.fixture
def paged(toy):
    return cluster(toy)


@pytest.fixture(scope="session")
def synthetic(tmp_path_factory):
    """Runnable models with the real row widths, by name. Do not change them."""
    folder = tmp_path_factory.mktemp("synthetic")
    kinds = {
        "qwen": ("--rows-per-head", 20_000),
        "qwen-fp8": ("--rows-per-head", 4000, "--table-type", "F8_E4M3"),
        "deepseek": ("--arch", "deepseek41", "--rows-per-head", 3000),
    }
    for name, options in kinds.items():
        run("synth", "-o", folder / f"{name}.gguf", *options)
    return {"fixture": FIXTURE} | {name: folder / f"{name}.gguf" for name in kinds}
