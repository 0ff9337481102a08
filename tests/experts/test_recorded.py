"""Recordings are written here from docs/format.md; the interop tests have the bridge's own."""

import struct
from pathlib import Path

import numpy as np
import pytest

from ggufkit.table.profile import read_profile
from tests.helpers import csv_trace, moe_model, refusal, run, skewed_picks


def recording(picks, step=1, model=(b"toy", 3, 8, 0)):
    data = b"GKRECORD" + struct.pack("<II64x32sIII", 2, 0, *model)
    for start in range(0, len(picks), step):
        for block in range(picks.shape[1]):
            own = picks[start : start + step, block].astype("<u2")
            data += struct.pack("<III", block, len(own), own.nbytes) + own.tobytes()
    Path("seen").write_bytes(data)
    return Path("seen")


def merged(path):
    run("profile", "moe.gguf", "--merge", path, "-o", "p", "--force")
    return read_profile(Path("p")).experts


@pytest.fixture(autouse=True)
def experts():
    moe_model()


@pytest.mark.parametrize("step", [1, 512])
def test_prompts_and_decoding_give_the_profile_of_the_same_trace(step):
    picks = skewed_picks(stickiness=0.5)
    run("profile", "moe.gguf", "--trace", csv_trace(picks), "-o", "traced")
    assert (
        merged(recording(picks, step)).to_json() == read_profile(Path("traced")).experts.to_json()
    )


def test_no_expert_and_an_unfinished_chunk_are_left_out():
    picks = skewed_picks(tokens=10)
    picks[0, 0, 0] = -1
    path = recording(picks)
    path.write_bytes(path.read_bytes()[:-1])
    assert merged(path).counts.sum(axis=1).tolist() == [19, 20, 18]


@pytest.mark.parametrize("model", [(b"other", 3, 8, 0), (b"toy", 3, 16, 0), (b"toy", 3, 8, 50)])
def test_another_models_recording_is_refused(model):
    path = recording(skewed_picks(tokens=10), model=model)
    assert "recorded with another model" in refusal("profile", "moe.gguf", "--merge", path, "-op")


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda data: data[:100], "is cut off"),
        (lambda data: data[:124], "holds no traffic"),
        (lambda data: data[:8] + b"\3" + data[9:], "Upgrade ggufkit"),
        (lambda data: data + struct.pack("<IIIH", 0, 1, 2, 8), "is damaged"),
        (lambda data: data + struct.pack("<IIIH", 7, 1, 2, 0), "is damaged"),
        (lambda data: data + struct.pack("<IIIH", 0, 0, 2, 0), "is damaged"),
        (lambda data: data + struct.pack("<III", 0, 1, 1 << 31), "is damaged"),
    ],
)
def test_a_damaged_recording_is_refused(damage, words):
    path = recording(np.zeros((2, 3, 2)))
    path.write_bytes(damage(path.read_bytes()))
    assert words in refusal("profile", "moe.gguf", "--merge", path, "-o", "p")
