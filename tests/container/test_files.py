import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from ggufkit.container.metadata import text
from tests.helpers import FIXTURE, cluster, contents, floats, run, write_gguf


def test_a_script_may_end_with_a_model_open():
    script = (
        "import os, ggufkit\n"
        f"os.kept = words = ggufkit.generate({str(FIXTURE)!r}, 'It was')\n"
        "next(words)"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.fixture
def few_descriptors():
    """Let this process open about 120 more files."""
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 120, limits[1]))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_a_model_may_have_more_shards_than_a_process_may_open_files(few_descriptors):
    tensors = {f"part{i}.weight": floats(np.full((8, 32), i + 1)) for i in range(300)}
    model = write_gguf("m.gguf", {"general.architecture": text("toy")}, tensors)
    run("split", model, "--max-size", 1300, "-o", "set.gguf")
    first = "set-00001-of-00300.gguf"
    run("validate", first)
    run("merge", first, "-o", "whole.gguf")
    run("verify", first, "whole.gguf")
    run("restore", "whole.gguf", "-o", "back")
    assert Path("whole.gguf").read_bytes() == model.read_bytes()
    assert len(contents("back")) == 301 and contents("back") == contents(".", "set*")


@pytest.mark.skipif(sys.platform != "linux", reason="other systems forbid such names")
@pytest.mark.parametrize("name", ["a\\b", "a\nb", "caf\udce9", "a[1]*"], ids=ascii)
def test_any_name_that_the_system_allows_serves_for_a_source_and_an_output(toy, name):
    source = toy.rename(f"{name}.gguf")
    run("repack", source, "--set", "a=b", "-o", f"{name}-edited.gguf")
    paged = cluster(f"{name}-edited.gguf", f"{name}-paged.gguf")
    run("verify", f"{name}-edited.gguf", paged, "--skip", "behaviour")
    run("inspect", paged)
    run("restore", paged, "-o", "edited")
    run("restore", f"edited/{name}-edited.gguf", "-o", "first")
    assert contents("first") == {source.name: source.read_bytes()}
