"""A command closes what it opened before it returns, and leaves nothing to the collector."""

import gc
from pathlib import Path

import pytest

from ggufkit.container.files import File
from ggufkit.container.model import open_model
from tests.descriptors import open_here
from tests.helpers import FIXTURE, HELD_OUT, cluster, imatrix_for, patch, run

BRIEFLY = ("--calibrate", HELD_OUT, "--calibrate-tokens", 128)
EXPERTS = ("--experts", "--expert-tokens", 64)
COMMANDS = {
    "split": ("split", "model.gguf", "--max-size", "11M"),
    "ladder": ("quantize", "model.gguf", "Q8_0", "Q4_0", "--imatrix", "imatrix.gguf", "-o", "out"),
    "calibration": ("quantize", "model.gguf", "Q4_0", *BRIEFLY),
    "measuring": ("profile", "model.gguf", *BRIEFLY, "-o", "profile"),
    "clustering": ("repack", "model.gguf", "--cluster-ngrams", "--corpus", HELD_OUT),
    "profile": ("profile", "model.gguf", "--corpus", HELD_OUT, *EXPERTS, "-o", "profile"),
    "validate": ("validate", "model.gguf"),
    "verify": ("verify", "model.gguf", FIXTURE, "--tokens", 64),
    "generate": ("generate", "model.gguf", "-p", "It was", "-n", 2),
}


@pytest.fixture
def uncollected(monkeypatch):
    """Keeps every `File` alive and the collector off, so that only `close` can close one."""
    files, initialise = [], File.__init__

    def keeping(file, *arguments, **options):
        initialise(file, *arguments, **options)
        files.append(file)

    monkeypatch.setattr(File, "__init__", keeping)
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("name", COMMANDS)
def test_a_command_leaves_no_file_open(model, uncollected, name):
    imatrix_for(model)
    run(*COMMANDS[name])
    assert open_here() == []


@pytest.mark.parametrize("name", ["calibration", "measuring", "profile", "generate"])
def test_a_command_that_fails_midway_leaves_no_file_open(model, uncollected, name):
    patch(model, open_model(model).tensors["blk.1.ffn_up_shexp.weight"].offset, b"\xff" * 64)
    failure = run(*COMMANDS[name], code=2)  # which holds the traceback, as a caller might
    assert "NaN" in failure.stderr and open_here() == []


def test_the_files_of_a_paged_model_are_closed_too(toy, uncollected):
    paged = cluster(toy)
    run("verify", toy, paged, "--skip", "behaviour")
    run("restore", paged, "-o", "back")
    assert Path("back", toy).exists() and open_here() == []
