"""Tests against other people's programs. None skips: an oracle that cannot be had is a failure."""

import numpy as np
import pytest

from ggufkit.container.model import open_model
from ggufkit.text.tokenizer import Tokenizer
from oracles import llama_cpp
from tests.helpers import FIXTURE, HELD_OUT


@pytest.fixture(autouse=True, scope="session")
def built():
    llama_cpp.probe()


@pytest.fixture(scope="session")
def tokens():
    """Held-out text for the built-in vocabulary, with EOS first, alone and twice in a row."""
    ids = Tokenizer(open_model(FIXTURE)).encode(HELD_OUT.read_text()[:3000])[:600]
    return np.insert(ids, [0, 17, 40, 40], 0)[:600]
