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


def test_a_model_may_have_more_shards_than_a_process_may_open_files():
    tensors = {f"part{i}.weight": floats(np.full((8, 32), i + 1)) for i in range(300)}
    model = write_gguf("m.gguf", {"general.architecture": text("toy")}, tensors)
    script = """ulimit -n 128 &&
        "$@" split m.gguf --max-size 1300 -o set.gguf && "$@" validate set-00001-* &&
        "$@" merge set-00001-* -o whole.gguf && "$@" verify set-00001-* whole.gguf &&
        "$@" restore whole.gguf -o back"""
    command = ["bash", "-c", script, "-", sys.executable, "-m", "ggufkit"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert Path("whole.gguf").read_bytes() == model.read_bytes()
    assert len(contents("back")) == 301 and contents("back") == contents(".", "set*")


@pytest.mark.skipif(sys.platform != "linux", reason="other systems forbid such names")
@pytest.mark.parametrize("name", ["a\\b", "a\nb", os.fsdecode(b"caf\xe9"), "a[1]*"], ids=ascii)
def test_any_name_that_the_system_allows_serves_for_a_source_and_an_output(toy, name):
    source = toy.rename(f"{name}.gguf")
    run("repack", source, "--set", "a=b", "-o", f"{name}-edited.gguf")
    paged = cluster(f"{name}-edited.gguf", f"{name}-paged.gguf")
    run("verify", f"{name}-edited.gguf", paged, "--skip", "behaviour")
    run("inspect", paged)
    run("restore", paged, "-o", "edited")
    run("restore", f"edited/{name}-edited.gguf", "-o", "first")
    assert contents("first") == {source.name: source.read_bytes()}
