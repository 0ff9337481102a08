import re
import shutil
from pathlib import Path

import pytest

import ggufkit
from ggufkit.calibrate import activations, work_folder
from ggufkit.errors import OutputError
from ggufkit.units import as_size
from tests.helpers import CALIBRATION, FIXTURE, HELD_OUT, refusal, run

CALIBRATING = ("--calibrate", CALIBRATION, "--calibrate-tokens")
COMMANDS = {
    "type": ("quantize", "Q4_0", "-o", "out.gguf"),
    "budget": ("quantize", "--bpw", 6, "-o", "out.gguf"),
    "ladder": ("quantize", "Q4_0", "--bpw", 6, "-o", "out"),
    "profile": ("profile", "-o", "profile"),
}


def announced(said):
    return max(map(as_size, re.findall(r"calibrating takes up to (.+) of disk", said)))


@pytest.fixture
def free(monkeypatch):
    """Return a function that sets how much room every drive has."""
    usage = shutil.disk_usage(".")
    return lambda size: monkeypatch.setattr(
        shutil, "disk_usage", lambda _: usage._replace(free=size)
    )


@pytest.fixture
def sizes_on_disk(monkeypatch):
    """Record the size of the hidden folders each time before something in them is deleted."""
    sizes = []

    def watched(remove):
        def measure_first(*arguments):
            files = [path for path in Path().glob(".*/*") if path.is_file()]
            sizes.append(sum(path.stat().st_size for path in files))
            return remove(*arguments)

        return measure_first

    monkeypatch.setattr(work_folder.WorkFolder, "remove", watched(work_folder.WorkFolder.remove))
    monkeypatch.setattr(activations.SpillFile, "close", watched(activations.SpillFile.close))
    return sizes


@pytest.mark.parametrize(
    ("source", "command", "in_memory"),
    [
        ("fixture", "type", True),
        ("small", "profile", False),
        pytest.param("fixture", "profile", False, marks=pytest.mark.long),
        pytest.param("deepseek", "type", False, marks=pytest.mark.long),
    ],
)
def test_the_announced_disk_is_a_close_bound_on_what_is_used(
    request, small, sizes_on_disk, limit_workers, source, command, in_memory
):
    if not in_memory:
        limit_workers(input_memory=0)
    paths = {"small": small, "fixture": FIXTURE}
    path = paths.get(source) or request.getfixturevalue("synthetic")[source]
    verb, *options = COMMANDS[command]
    bound = announced(run(verb, path, *options, *CALIBRATING, 512).stderr)
    assert 0.75 * bound < max(sizes_on_disk) <= 1.005 * bound  # The message rounds it.


@pytest.mark.parametrize("command", COMMANDS)
def test_a_calibration_without_room_is_refused_before_any_work(model, free, command):
    free(1 << 28)
    verb, *options = COMMANDS[command]
    said = refusal(verb, model, *options, *CALIBRATING, 32768, "--max-memory", "600MiB")
    assert announced(said) > 1 << 28 and "will take" not in said
    assert "fewer --calibrate-tokens or more --max-memory" in said


def test_there_must_be_room_for_the_calibration_and_the_output_together(model, free):
    words = ("quantize", model, "Q4_0", *CALIBRATING, 128, "-o", "out.gguf")
    scratch = announced(run(*words, "--dry-run").stderr)
    options = ggufkit.Options(type="Q4_0", calibrate=CALIBRATION, calibrate_tokens=128)
    plan = ggufkit.plan_repack(model, "out.gguf", options)
    both = scratch + sum(file.size for file in plan.files)
    free(int(0.98 * both))
    assert "for calibrating" in run(*words, "--dry-run").stderr
    with pytest.raises(OutputError, match="for calibrating"):
        ggufkit.write(plan)
    free(int(1.02 * both))
    ggufkit.write(plan)


def test_every_rung_of_a_ladder_counts_before_the_first_is_measured(model, free):
    free(model.stat().st_size * 3)
    rungs = [word for bpw in (5, 5.5, 6, 6.5, 7, 7.5) for word in ("--bpw", bpw)]
    said = refusal("quantize", model, *rungs, *CALIBRATING, 128, "-o", "out")
    assert "for calibrating" in said and "will take" not in said


def test_counting_ngrams_stops_short_of_a_full_drive(toy, free):
    free(1000)
    said = refusal("repack", toy, "--cluster-ngrams", "--corpus", HELD_OUT)
    assert "1000 B free" in said and "give less text" in said
