from dataclasses import replace
from pathlib import Path

import pytest

from ggufkit.calibrate import cost
from ggufkit.calibrate.activations import Workers
from oracles import random_models


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    """Return the path of a random model that is 64 wide and has 3 blocks, two with experts."""
    return random_models.write(
        random_models.deepseek2(), Path(tmp_path_factory.mktemp("small"), "small.gguf")
    )


@pytest.fixture
def limit_workers(monkeypatch):
    """Return a function that overrides `batch_tokens` or `input_memory` in later calibrations."""

    def limit(**limits):
        def limited(*planned):
            return replace(Workers(*planned), **limits)

        monkeypatch.setattr(cost, "Workers", limited)

    return limit
