import ast
import gc
import stat
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from ggufkit.calibrate.work_folder import WorkFolder, folder_for
from ggufkit.job import ordered_map


@pytest.fixture
def frequent_switches():
    """Pause any thread that builds a syntax tree, as a finalizer might, so that others run."""

    def give_way(phase, details):
        if sys._getframe(1).f_code is ast.parse.__code__:
            time.sleep(1e-4)

    thresholds = gc.get_threshold()
    gc.set_threshold(1, 10**6, 10**6)
    gc.callbacks.append(give_way)
    yield
    gc.callbacks.remove(give_way)
    gc.set_threshold(*thresholds)


def test_threads_load_from_one_folder_at_once(frequent_switches):
    x = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
    with WorkFolder(Path("folder"), "") as folder:
        folder.save("state", x=x)
        loaded = list(ordered_map(folder.load, ["state"] * 200, 4))
    assert all(np.array_equal(arrays["x"], x) for arrays in loaded)


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no such permissions")
@pytest.mark.parametrize("left_by_an_earlier_run", [False, True])
def test_only_its_owner_may_read_the_hidden_folder(left_by_an_earlier_run):
    folder = Path("work")
    if left_by_an_earlier_run:
        folder.mkdir(0o755)
    with WorkFolder(folder, "job"):
        assert stat.S_IMODE(folder.stat().st_mode) == 0o700


def test_a_shard_set_has_the_work_folder_of_its_stem():
    assert folder_for(Path("m-00001-of-00003.gguf"), "x") == folder_for(Path("m.gguf"), "x")
