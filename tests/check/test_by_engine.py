import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
from ggufkit.check.by_engine import ByEngine

from ggufkit.container.model import open_model
from ggufkit.errors import InputError, OutputError
from ggufkit.text.corpus import Corpus
from tests.helpers import FIXTURE, HELD_OUT


def prepared(text):
    """No engine is needed before the first run."""
    return ByEngine(None, open_model(FIXTURE), Corpus((text,)), 4096, 512)


def test_room_for_the_probabilities_is_checked_before_they_are_written(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=100_000))
    with pytest.raises(OutputError, match=r"the original's probabilities needs .* Set TMPDIR"):
        prepared(HELD_OUT)


def test_a_doubtful_text_does_not_reach_llama_perplexity():
    Path("a.txt").write_bytes(b"\xff" + "Un café. ".encode() * 99)
    with pytest.raises(InputError, match=r"a\.txt: the byte at offset 0 .* --encoding"):
        prepared(Path("a.txt"))
