import ast
import gc
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from ggufkit.calibrate.work_folder import WorkFolder
from ggufkit.job import ordered_map


@pytest.fixture
def restless():
    """A thread that builds a syntax tree is interrupted, as by a finalizer, and others go on."""

    def give_way(phase, details):
        if sys._getframe(1).f_code is ast.parse.__code__:
            time.sleep(1e-4)

    thresholds = gc.get_threshold()
    gc.set_threshold(1, 10**6, 10**6)
    gc.callbacks.append(give_way)
    yield
    gc.callbacks.remove(give_way)
    gc.set_threshold(*thresholds)


def test_threads_load_from_one_desk_at_once(restless):
    x = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
    with WorkFolder(Path("desk"), "") as desk:
        desk.save("state", x=x)
        loaded = list(ordered_map(desk.load, ["state"] * 200, 4))
    assert all(np.array_equal(arrays["x"], x) for arrays in loaded)
